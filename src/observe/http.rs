//! The admin and health listeners: hyper on the admin core.

use std::cell::Cell;
use std::convert::Infallible;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use glommio::net::TcpStream;
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use mortarmq_shards::runtime::sockets::Acceptor;
use mortarmq_shards::runtime::{Core, sleep};
use smol_hyper::rt::FuturesIo;

use super::bodies::Body;
use super::facts::ReadFacts;
use super::page::{JSON, Page, error};
use super::scrapes::{Scrape, Scrapes};
use super::selection::{Format, Selection};
use super::{exposition, healthz};

/// A connection is closed after this long with no request in progress and no bytes written.
const IDLE: Duration = Duration::from_secs(60);

pub struct Endpoints {
    pub admin: Arc<TcpListener>,
    pub health: Option<Arc<TcpListener>>,
    /// For each listener. Once half are in use, idle connections are closed sooner. At most half
    /// may wait for a scrape, which leaves room for health probes.
    pub max_connections: usize,
    pub metrics_enabled: bool,
    pub facts: ReadFacts,
}

impl Endpoints {
    /// Starts serving on the admin core.
    pub fn serve(self: &Arc<Self>, core: &Core) {
        let scrapes = Rc::new(Scrapes::start(core, &self.facts, self.max_connections.div_ceil(2)));
        let health = self.health.iter().map(|health| (health, None));
        for (listener, scrapes) in health.chain([(&self.admin, Some(scrapes))]) {
            glommio::spawn_local(self.clone().accept(
                Acceptor::new(listener),
                core.clone(),
                scrapes,
            ))
            .detach();
        }
    }

    /// Without `scrapes`, a listener serves only `/healthz`.
    async fn accept(self: Arc<Self>, acceptor: Acceptor, core: Core, scrapes: Option<Rc<Scrapes>>) {
        let open = Rc::new(Cell::new(0));
        // Sending long bodies to many readers must not hold up a heartbeat or a publish.
        let queue = match scrapes {
            Some(_) => core.background_queue(),
            None => glommio::executor().current_task_queue(),
        };
        loop {
            let socket = acceptor.accept().await;
            if open.get() < self.max_connections {
                open.update(|count| count + 1);
                let task = self.clone().serve_connection(
                    socket,
                    core.clone(),
                    scrapes.clone(),
                    open.clone(),
                );
                glommio::spawn_local_into(task, queue).expect("the queue exists").detach();
            }
        }
    }

    async fn serve_connection(
        self: Arc<Self>,
        socket: TcpStream,
        core: Core,
        scrapes: Option<Rc<Scrapes>>,
        open: Rc<Cell<usize>>,
    ) {
        _ = socket.set_nodelay(true);
        // The connection is not idle while it waits for the node's answer.
        let idle_since = Rc::new(Cell::new(Some(Instant::now())));
        let service = hyper::service::service_fn(|request| async {
            idle_since.set(None);
            let response = self.respond(request, &core, scrapes.as_deref()).await;
            idle_since.set(Some(Instant::now()));
            Ok::<_, Infallible>(response.map(|body| body.noting(idle_since.clone())))
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        let io = FuturesIo::new(socket);
        let served = builder.half_close(true).max_buf_size(16 << 10).serve_connection(io, service);
        let idle = async {
            let limit = || if open.get() > self.max_connections / 2 { IDLE / 30 } else { IDLE };
            while idle_since.get().is_none_or(|since| since.elapsed() < limit()) {
                sleep(Duration::from_secs(1)).await;
            }
        };
        async { drop(served.await) }.or(idle).await;
        open.update(|count| count - 1);
    }

    async fn respond<B>(
        &self,
        request: Request<B>,
        core: &Core,
        scrapes: Option<&Scrapes>,
    ) -> Response<Body> {
        let query: Vec<_> =
            form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect();
        let reads = [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method());
        let (status, content_type, body) = match (request.uri().path(), scrapes) {
            (path, None) if path != "/healthz" => {
                error(StatusCode::NOT_FOUND, "this port serves only /healthz")
            }
            ("/healthz" | "/metrics" | "/stats", _) if !reads => {
                error(StatusCode::METHOD_NOT_ALLOWED, "nothing here writes; use GET")
            }
            ("/healthz", _) => healthz::page(core.health(), &query),
            ("/metrics" | "/stats", _) if !self.metrics_enabled => error(
                StatusCode::NOT_FOUND,
                "metrics_enabled is false; set it to true and restart the node",
            ),
            ("/metrics", Some(scrapes)) => {
                scraped(exposition::CONTENT_TYPE, scrapes.body(Scrape::Metrics).await)
            }
            ("/stats", Some(scrapes)) => match Selection::parse(&query) {
                Ok(selection) => {
                    let content_type = match selection.format {
                        Format::Json => JSON,
                        Format::Prometheus => exposition::CONTENT_TYPE,
                    };
                    scraped(content_type, scrapes.body(Scrape::Stats(selection)).await)
                }
                Err(page) => page,
            },
            _ => error(
                StatusCode::NOT_FOUND,
                "there is no such page; try /healthz, /metrics or /stats",
            ),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let headers = [
            (CONTENT_TYPE, content_type),
            (CACHE_CONTROL, "no-store"),
            (ALLOW, "GET, HEAD, OPTIONS"),
        ];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

fn scraped(content_type: &'static str, body: Option<Body>) -> Page {
    let busy = "too many scrapes are waiting; retry shortly, and scrape less often";
    match body {
        Some(body) => (StatusCode::OK, content_type, body),
        None => error(StatusCode::SERVICE_UNAVAILABLE, busy),
    }
}
