//! The admin and health listeners: hyper on the admin core.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::{AsyncRead, AsyncWrite, FutureExt};
use glommio::net::TcpStream;
use http_body_util::Full;
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use mortarmq_shards::report::Filter;
use mortarmq_shards::runtime::Core;
use mortarmq_shards::runtime::sockets::Acceptor;

use super::{healthz, metrics, stats};
use crate::server::Server;

/// A connection that completes no request for this long is closed.
const IDLE: Duration = Duration::from_secs(60);

const JSON: &str = "application/json";

pub struct Endpoints {
    pub admin: Arc<TcpListener>,
    pub health: Option<Arc<TcpListener>>,
    /// For each listener. Past half of it, those that are idle make way sooner.
    pub max_connections: usize,
    pub metrics_enabled: bool,
    pub server: Arc<Server>,
}

/// A status, a content type and a body.
pub(super) type Page = (StatusCode, &'static str, Vec<u8>);

pub(super) fn json(status: StatusCode, value: &impl serde::Serialize) -> Page {
    let mut body = serde_json::to_vec(value).expect("plain data always encodes");
    body.push(b'\n');
    (status, JSON, body)
}

pub(super) fn error(status: StatusCode, message: &str) -> Page {
    json(status, &serde_json::json!({ "error": message }))
}

impl Endpoints {
    /// Starts serving on the admin core.
    pub fn serve(self: &Arc<Self>, core: &Core) {
        for (listener, full) in
            self.health.iter().map(|health| (health, false)).chain([(&self.admin, true)])
        {
            glommio::spawn_local(self.clone().accept(Acceptor::new(listener), core.clone(), full))
                .detach();
        }
    }

    async fn accept(self: Arc<Self>, acceptor: Acceptor, core: Core, full: bool) {
        let open = Rc::new(Cell::new(0));
        loop {
            let socket = acceptor.accept().await;
            if open.get() < self.max_connections {
                open.update(|count| count + 1);
                glommio::spawn_local(self.clone().converse(
                    socket,
                    core.clone(),
                    full,
                    open.clone(),
                ))
                .detach();
            }
        }
    }

    async fn converse(
        self: Arc<Self>,
        socket: TcpStream,
        core: Core,
        full: bool,
        open: Rc<Cell<usize>>,
    ) {
        _ = socket.set_nodelay(true);
        let active = Cell::new(std::time::Instant::now());
        let service = hyper::service::service_fn(|request| {
            active.set(std::time::Instant::now());
            self.respond(request, &core, full)
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        let served =
            builder.half_close(true).max_buf_size(16 << 10).serve_connection(Io(socket), service);
        let idle = async {
            while active.get().elapsed()
                < if open.get() > self.max_connections / 2 { IDLE / 30 } else { IDLE }
            {
                glommio::timer::sleep(Duration::from_secs(1)).await;
            }
        };
        async { drop(served.await) }.or(idle).await;
        open.update(|count| count - 1);
    }

    async fn respond<B>(
        &self,
        request: Request<B>,
        core: &Core,
        full: bool,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let query: Vec<_> =
            form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect();
        let reads = [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method());
        let (status, content_type, body) = match request.uri().path() {
            path if path != "/healthz" && !full => {
                error(StatusCode::NOT_FOUND, "this port serves only /healthz")
            }
            "/healthz" | "/metrics" | "/stats" if !reads => {
                error(StatusCode::METHOD_NOT_ALLOWED, "nothing here writes; use GET")
            }
            "/healthz" => healthz::page(core.health(), &query),
            "/metrics" | "/stats" if !self.metrics_enabled => error(
                StatusCode::NOT_FOUND,
                "metrics_enabled is false; set it to true and restart the node",
            ),
            "/metrics" => {
                let report = core.survey(Filter::default()).await;
                let facts = self.server.facts(report.health);
                let text = in_background(core, async move {
                    metrics::render(&report, &facts, glommio::yield_if_needed).await
                });
                (StatusCode::OK, metrics::CONTENT_TYPE, text.await.into_bytes())
            }
            "/stats" => match stats::Selection::parse(&query) {
                Ok(selection) => {
                    let report = core.survey(selection.filter.clone()).await;
                    in_background(core, async move {
                        json(StatusCode::OK, &stats::render(&report, &selection))
                    })
                    .await
                }
                Err(page) => page,
            },
            _ => error(
                StatusCode::NOT_FOUND,
                "there is no such page; try /healthz, /metrics or /stats",
            ),
        };
        let mut response = Response::new(Full::from(body));
        *response.status_mut() = status;
        let headers = [
            (CONTENT_TYPE, content_type),
            (CACHE_CONTROL, "no-store"),
            (ALLOW, "GET, HEAD, OPTIONS"),
        ];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        Ok(response)
    }
}

/// Renders where it cannot delay a heartbeat.
async fn in_background<T: 'static>(core: &Core, work: impl Future<Output = T> + 'static) -> T {
    let task = glommio::spawn_local_into(work, core.background_queue()).expect("the queue exists");
    task.detach().await.expect("nothing cancels the task")
}

struct Io(TcpStream);

impl hyper::rt::Read for Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut out: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let mut bytes = [0; 2048];
        let room = out.remaining().min(bytes.len());
        let read = ready!(Pin::new(&mut self.0).poll_read(context, &mut bytes[..room]))?;
        out.put_slice(&bytes[..read]);
        Poll::Ready(Ok(()))
    }
}

impl hyper::rt::Write for Io {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(context)
    }
}
