//! Accepts clients for any protocol: applies `max_connections`, runs the handshakes, and starts a
//! task for each connection.

use std::cell::Cell;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::{AsyncWriteExt, FutureExt};
use glommio::net::TcpStream;
use mortarmq_shards::model::ConnectionId;
use mortarmq_shards::runtime::sockets::Acceptor;
use mortarmq_shards::runtime::{BoxedStream, Tls, sleep};

use super::connection;
use super::executor::Executor;
use super::sockets::Sockets;
use crate::listener::session::shared::Shared;
use crate::listener::session::timeouts::LINGER;
use crate::listener::session::traits::{Ending, Protocol, Session, Transport};
use crate::observe::ConnectionFacts;

/// How long the TLS handshake and the protocol's own may take together.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How many clients over `max_connections` one executor keeps open while they read their error.
/// More would use up the file descriptors that the shards need.
const REFUSING_MAX: usize = 16;

/// The accept loops of one executor.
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

    /// Starts serving `protocol` to the clients of a socket.
    pub fn listen(self: &Rc<Self>, socket: &Arc<TcpListener>, protocol: impl Protocol) {
        glommio::spawn_local(self.clone().accept(socket.clone(), Rc::new(protocol))).detach();
    }

    async fn accept<P: Protocol>(self: Rc<Self>, listener: Arc<TcpListener>, protocol: Rc<P>) {
        let (acceptor, core) = (Acceptor::new(&listener), self.executor.core.index());
        loop {
            let mut socket = acceptor.accept().await;
            if self.executor.is_stopping() {
                continue;
            }
            match self.shared.connections.open(core) {
                Some(id) => {
                    glommio::spawn_local(self.clone().admit(id, socket, protocol.clone())).detach();
                }
                None if self.refusing.get() < REFUSING_MAX => {
                    self.refusing.update(|count| count + 1);
                    glommio::spawn_local(self.clone().refuse(socket, protocol.clone())).detach();
                }
                None => {
                    if !P::HAS_HANDSHAKE && self.shared.tls.is_none() {
                        _ = socket.write_all(&P::Session::too_many_connections()).await;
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

    async fn admit<P: Protocol>(
        self: Rc<Self>,
        id: ConnectionId,
        socket: TcpStream,
        protocol: Rc<P>,
    ) {
        let address =
            socket.peer_addr().map_or_else(|_| String::new(), |address| address.to_string());
        let facts = Arc::new(ConnectionFacts::new(address, P::NAME));
        self.shared.connections.describe(id, facts.clone());
        if let Some(transport) = self.handshake(socket, &*protocol).await {
            connection::serve::<P::Session>(&self.executor, id, &facts, transport).await;
        }
        self.shared.connections.close(id);
    }

    async fn refuse<P: Protocol>(self: Rc<Self>, socket: TcpStream, protocol: Rc<P>) {
        if let Some(Transport { mut stream, framing }) = self.handshake(socket, &*protocol).await {
            framing.inspect(|framing| framing.ending.set(Ending::TooManyConnections));
            _ = stream.write_all(&P::Session::too_many_connections()).await;
            connection::linger(stream, LINGER).await;
        }
        self.refusing.update(|count| count - 1);
    }

    async fn handshake(&self, socket: TcpStream, protocol: &impl Protocol) -> Option<Transport> {
        socket.set_nodelay(true).ok()?;
        let mut stream: BoxedStream = Box::new(self.sockets.adopt(socket).ok()?);
        let handshakes = async {
            if let Some(tls) = &self.shared.tls {
                let secured = tls.accept(stream).await;
                stream =
                    secured.inspect_err(|error| tracing::debug!("TLS failed: {error}")).ok()?;
            }
            protocol.handshake(stream).await
        };
        let timeout = async {
            sleep(HANDSHAKE).await;
            None
        };
        handshakes.or(timeout).await
    }
}
