//! The figures about a node that any executor can read without asking another.

use std::sync::Arc;

use mortarmq_shards::model::Health;

#[derive(Clone, Copy, Debug)]
pub struct NodeFacts {
    pub node_id: u64,
    /// The time since the process started.
    pub uptime_s: u64,
    /// Open client connections.
    pub connections: u64,
    /// The tier and the leader.
    pub health: Health,
}

/// Gives the current facts of a node that has this health.
pub type ReadFacts = Arc<dyn Fn(Health) -> NodeFacts + Send + Sync>;
