//! The figures about a node that any executor can read without asking another.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use mortarmq_shards::cluster::Health;

#[derive(Clone, Copy, Debug)]
pub struct NodeFacts {
    pub node_id: u64,
    pub uptime_s: u64,
    /// Open client connections.
    pub connections: u64,
    pub certificate_expires_unix_s: Option<i64>,
    pub health: Health,
}

/// Gives the current facts of a node that has this health.
pub type ReadNodeFacts = Arc<dyn Fn(Health) -> NodeFacts + Send + Sync>;

/// One client connection. Only its own task writes here.
#[derive(Debug)]
pub struct ConnectionFacts {
    pub address: String,
    pub protocol: &'static str,
    pub opened: Instant,
    /// The name of its token, once it has shown one.
    pub token: OnceLock<String>,
    pub received_bytes: AtomicU64,
    pub sent_bytes: AtomicU64,
}

impl ConnectionFacts {
    pub fn new(address: String, protocol: &'static str) -> Self {
        let (token, received_bytes, sent_bytes) = Default::default();
        Self { address, protocol, opened: Instant::now(), token, received_bytes, sent_bytes }
    }
}
