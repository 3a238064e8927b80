//! The sockets that a node listens on, and the protocol that clients speak on each.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use mortarmq_shards::runtime::{Core, NodeError, sockets};

use crate::config::Config;
use crate::listener::{
    AcceptLoops, Executor, KafkaSession, NativeSession, Protocol, Shared, SqsSession,
    move_messages, run_errand,
};

/// One socket for each client protocol. Every shard executor accepts from all of them.
pub struct Listeners {
    pub native: Arc<TcpListener>,
    websocket: Option<(Arc<TcpListener>, Protocol)>,
    pub kafka: Option<Arc<TcpListener>>,
    sqs: Option<Arc<TcpListener>>,
}

impl Listeners {
    pub fn bind(config: &Config) -> Result<Self, NodeError> {
        let native = bind("client", config.listen_client)?;
        let websocket = config.listen_ws.map(|address| bind("ws", address)).transpose()?;
        let websocket = websocket.zip(Some(Protocol::WebSocket(config.ws_origins.clone().into())));
        let kafka = config.listen_kafka.map(|address| bind("kafka", address)).transpose()?;
        let sqs = config.listen_sqs.map(|address| bind("sqs", address)).transpose()?;
        Ok(Self { native, websocket, kafka, sqs })
    }

    /// Serves clients on one executor until the node stops and their requests are answered.
    pub async fn serve(self: Arc<Self>, shared: Arc<Shared>, core: Core) {
        // A dedicated admin core serves no clients.
        if core.index() >= core.shard_executors() {
            return core.stopping().await;
        }
        let executor = Executor::start(core.clone(), shared.clone());
        let admission = AcceptLoops::new(executor.clone(), shared);
        admission.listen::<NativeSession>(&self.native, Protocol::Plain("native"));
        if let Some((socket, protocol)) = &self.websocket {
            admission.listen::<NativeSession>(socket, protocol.clone());
        }
        if let Some(socket) = &self.kafka {
            admission.listen::<KafkaSession>(socket, Protocol::Plain("kafka"));
        }
        if let Some(socket) = &self.sqs {
            admission.listen::<SqsSession>(socket, Protocol::Plain("sqs"));
            if core.index() == 0 {
                glommio::spawn_local(run_errand(executor.clone(), move_messages)).detach();
            }
        }
        core.stopping().await;
        executor.drain().await;
    }
}

/// Binds the address of the key `listen_{name}`.
pub fn bind(name: &str, address: SocketAddr) -> Result<Arc<TcpListener>, NodeError> {
    let listener = sockets::bind(address).map_err(|error| {
        let fix = match error.kind() {
            std::io::ErrorKind::AddrInUse => "stop whatever uses that port, or choose another",
            _ => "choose an address of this host, and a port that this user may bind",
        };
        NodeError::Host(format!("cannot listen on {address} (listen_{name}): {error}; {fix}"))
    })?;
    let address = listener.local_addr().unwrap_or(address);
    tracing::info!(listener = %name, %address, "listening");
    Ok(Arc::new(listener))
}
