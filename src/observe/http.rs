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
use super::facts::ReadNodeFacts;
use super::healthz;
use super::page::error;
use super::scrapes::{Scrape, Scrapes};
use super::selection::StatsSelection;

/// A connection is closed after this long with no request in progress and no bytes written.
const IDLE: Duration = Duration::from_secs(60);

pub struct Endpoints {
    pub admin: Arc<TcpListener>,
    pub health: Option<Arc<TcpListener>>,
    /// For each listener. Once half are in use, idle connections are closed sooner. At most half
    /// may wait for a scrape, which leaves room for health probes.
    pub max_connections: usize,
    pub metrics_enabled: bool,
    pub facts: ReadNodeFacts,
}

impl Endpoints {
    /// Starts serving on the admin core.
    pub fn serve(self: &Arc<Self>, core: &Core) {
        let scrapes = Scrapes::start(core, &self.facts, self.max_connections.div_ceil(2));
        let health = self.health.iter().map(|health| (health, None));
        for (socket, scrapes) in health.chain([(&self.admin, Some(scrapes))]) {
            let (endpoints, core) = (self.clone(), core.clone());
            let listener = Rc::new(HttpListener { endpoints, core, scrapes, open: Cell::new(0) });
            glommio::spawn_local(listener.accept(Acceptor::new(socket))).detach();
        }
    }
}

struct HttpListener {
    endpoints: Arc<Endpoints>,
    core: Core,
    /// Without these, it serves only `/healthz`.
    scrapes: Option<Scrapes>,
    open: Cell<usize>,
}

impl HttpListener {
    async fn accept(self: Rc<Self>, acceptor: Acceptor) {
        // Sending long bodies to many readers must not hold up a heartbeat or a publish.
        let queue = match self.scrapes {
            Some(_) => self.core.background_queue(),
            None => glommio::executor().current_task_queue(),
        };
        loop {
            let socket = acceptor.accept().await;
            if self.open.get() < self.endpoints.max_connections {
                self.open.update(|count| count + 1);
                let task = self.clone().serve_connection(socket);
                glommio::spawn_local_into(task, queue).expect("the queue exists").detach();
            }
        }
    }

    async fn serve_connection(self: Rc<Self>, socket: TcpStream) {
        _ = socket.set_nodelay(true);
        // The connection is not idle while it waits for the node's answer.
        let idle_since = Rc::new(Cell::new(Some(Instant::now())));
        let service = hyper::service::service_fn(|request| async {
            idle_since.set(None);
            let response = self.respond(request).await;
            idle_since.set(Some(Instant::now()));
            Ok::<_, Infallible>(response.map(|body| body.noting(idle_since.clone())))
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        let io = FuturesIo::new(socket);
        let served = builder.half_close(true).max_buf_size(16 << 10).serve_connection(io, service);
        let idle = async {
            let is_crowded = || self.open.get() > self.endpoints.max_connections / 2;
            let limit = || if is_crowded() { IDLE / 30 } else { IDLE };
            while idle_since.get().is_none_or(|since| since.elapsed() < limit()) {
                sleep(Duration::from_secs(1)).await;
            }
        };
        async { drop(served.await) }.or(idle).await;
        self.open.update(|count| count - 1);
    }

    async fn respond<B>(&self, request: Request<B>) -> Response<Body> {
        let query = request.uri().query().unwrap_or_default();
        let query: Vec<_> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let not_found = |message| error(StatusCode::NOT_FOUND, message);
        let reads = [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method());
        let (status, content_type, body) = match (request.uri().path(), &self.scrapes) {
            (path, None) if path != "/healthz" => not_found("this port serves only /healthz"),
            ("/healthz" | "/metrics" | "/stats", _) if !reads => {
                error(StatusCode::METHOD_NOT_ALLOWED, "nothing here writes; use GET")
            }
            ("/healthz", _) => healthz::page(self.core.health(), &query),
            ("/metrics" | "/stats", _) if !self.endpoints.metrics_enabled => {
                not_found("metrics_enabled is false; set it to true and restart the node")
            }
            ("/metrics", Some(scrapes)) => scrapes.page(Scrape::Metrics).await,
            ("/stats", Some(scrapes)) => match StatsSelection::parse(&query) {
                Ok(selection) => scrapes.page(Scrape::Stats(selection)).await,
                Err(page) => page,
            },
            _ => not_found("there is no such page; try /healthz, /metrics or /stats"),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD, OPTIONS"));
        response
    }
}
