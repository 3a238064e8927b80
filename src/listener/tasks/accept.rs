//! Accepts clients for any protocol: applies `max_connections`, runs the handshakes, and starts a
//! task for each connection.

use std::cell::Cell;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use futures_lite::{AsyncWriteExt, FutureExt};
use glommio::net::TcpStream;
use mortarmq_shards::model::ConnectionId;
use mortarmq_shards::runtime::sockets::Acceptor;
use mortarmq_shards::runtime::{BoxedStream, Tls, sleep};

use super::connection;
use super::executor::Executor;
use super::sockets::Sockets;
use crate::listener::session::{LINGER, Session, Shared, Transport};
use crate::listener::websocket;
use crate::observe::ConnectionFacts;

/// How long the TLS handshake and WebSocket's may take together.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How many clients over `max_connections` one executor keeps open while they read their error.
/// More would use up the file descriptors that the shards need.
const REFUSING_MAX: usize = 16;

/// What is spoken on one listening socket.
#[derive(Clone)]
pub enum Protocol {
    /// Straight over TCP or TLS, with its name in `connections list`.
    Plain(&'static str),
    /// Inside a WebSocket, for pages from these origins.
    WebSocket(Arc<[String]>),
}

pub struct AcceptLoops {
    executor: Rc<Executor>,
    shared: Arc<Shared>,
    refusing: Cell<usize>,
    sockets: Rc<Sockets>,
}

impl AcceptLoops {
    pub fn new(executor: Rc<Executor>, shared: Arc<Shared>) -> Rc<Self> {
        let sockets = Sockets::start().expect("descriptors are set aside for each executor");
        Rc::new(Self { executor, shared, refusing: Cell::new(0), sockets })
    }

    /// Starts giving each client of a socket a session of type `S`.
    pub fn listen<S: Session>(self: &Rc<Self>, socket: &Arc<TcpListener>, protocol: Protocol) {
        glommio::spawn_local(self.clone().accept::<S>(socket.clone(), protocol)).detach();
    }

    async fn accept<S: Session>(self: Rc<Self>, listener: Arc<TcpListener>, protocol: Protocol) {
        let (acceptor, core) = (Acceptor::new(&listener), self.executor.core.index());
        loop {
            let mut socket = acceptor.accept().await;
            if self.executor.is_stopping() {
                continue;
            }
            match self.shared.connections.open(core) {
                Some(id) => {
                    let admit = self.clone().admit::<S>(id, socket, protocol.clone());
                    glommio::spawn_local(admit).detach();
                }
                None if self.refusing.get() < REFUSING_MAX => {
                    self.refusing.update(|count| count + 1);
                    glommio::spawn_local(self.clone().refuse::<S>(socket, protocol.clone()))
                        .detach();
                }
                None => {
                    if matches!(protocol, Protocol::Plain(_)) && self.shared.tls.is_none() {
                        _ = socket.write_all(&S::too_many_connections()).await;
                    }
                    drop(socket);
                }
            }
            // All executors accept from one socket, and the kernel does not balance them. One that
            // has too many connections steps aside for a moment.
            if self.shared.connections.is_ahead(core) {
                sleep(Duration::from_millis(1)).await;
            }
        }
    }

    async fn admit<S: Session>(
        self: Rc<Self>,
        id: ConnectionId,
        socket: TcpStream,
        protocol: Protocol,
    ) {
        let address =
            socket.peer_addr().map_or_else(|_| String::new(), |address| address.to_string());
        let name = if let Protocol::Plain(name) = protocol { name } else { "websocket" };
        let facts = Arc::new(ConnectionFacts::new(address, name));
        self.shared.connections.describe(id, facts.clone());
        if let Some(transport) = self.handshake(socket, &protocol).await {
            connection::serve::<S>(&self.executor, id, &facts, transport).await;
        }
        self.shared.connections.close(id);
    }

    async fn refuse<S: Session>(self: Rc<Self>, socket: TcpStream, protocol: Protocol) {
        if let Some(Transport { mut stream, framing }) = self.handshake(socket, &protocol).await {
            framing.inspect(|framing| framing.close_code.set(Some(CloseCode::Again)));
            _ = stream.write_all(&S::too_many_connections()).await;
            connection::linger(stream, LINGER).await;
        }
        self.refusing.update(|count| count - 1);
    }

    async fn handshake(&self, socket: TcpStream, protocol: &Protocol) -> Option<Transport> {
        socket.set_nodelay(true).ok()?;
        let mut stream: BoxedStream = Box::new(self.sockets.adopt(socket).ok()?);
        let handshakes = async {
            if let Some(tls) = &self.shared.tls {
                let secured = tls.accept(stream).await;
                stream =
                    secured.inspect_err(|error| tracing::debug!("TLS failed: {error}")).ok()?;
            }
            match protocol {
                Protocol::Plain(_) => Some(Transport { stream, framing: None }),
                Protocol::WebSocket(origins) => websocket::handshake(stream, origins).await,
            }
        };
        let timeout = async {
            sleep(HANDSHAKE).await;
            None
        };
        handshakes.or(timeout).await
    }
}
