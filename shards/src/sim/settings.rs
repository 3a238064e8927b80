//! The sizes and times that every simulated node and history has.

use crate::model::Policy;

pub const STEP_MS: u64 = 10;
pub const FAULTS_MS: u64 = 8000;
/// How long the cluster gets to recover and finish the work, once the faults have stopped.
pub const RECOVERY_MS: u64 = 90_000;
/// How many shards a cluster starts with.
pub const SHARDS: u16 = 2;

pub fn policy() -> Policy {
    Policy {
        retention_ms: 300,
        memory_max_bytes: 16 * 24_000,
        delivery_lease_ms: 600,
        delivery_max_attempts: 3,
        delivery_backoff_ms: 20,
        ..Policy::default()
    }
}

/// Only a name: the simulated network goes by ids.
pub fn peer_address(node_id: u64) -> String {
    format!("node-{node_id}:7001")
}
