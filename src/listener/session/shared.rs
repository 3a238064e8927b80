//! The settings and the connection table that the listeners of all executors share.

use std::sync::Arc;
use std::time::Instant;

use mortarmq_shards::model::Health;
use mortarmq_shards::runtime::Tls;

use super::table::ConnectionTable;
use crate::auth::{Token, Tokens};
use crate::config::Addresses;
use crate::observe::NodeFacts;

pub struct Shared {
    pub node_id: u64,
    pub started: Instant,
    pub addresses: Addresses,
    pub tokens: Option<Tokens>,
    pub tls: Option<Arc<dyn Tls>>,
    pub credit_initial_count: u16,
    pub poll_max_wait_ms: u64,
    /// The memory for the input and output of all connections. The executors get equal shares.
    pub buffer_bytes: usize,
    pub connections: ConnectionTable,
}

impl Shared {
    /// The token that has this secret. Without a `tokens_file`, any secret may do anything.
    pub fn authenticate(&self, secret: &[u8]) -> Option<Arc<Token>> {
        self.tokens.as_ref().map_or_else(|| Some(Token::anonymous()), |tokens| tokens.find(secret))
    }

    pub fn facts(&self, health: Health) -> NodeFacts {
        NodeFacts {
            node_id: self.node_id,
            uptime_s: self.started.elapsed().as_secs(),
            connections: self.connections.count() as u64,
            health,
        }
    }
}
