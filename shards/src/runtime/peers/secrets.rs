//! The secrets by which nodes know each other. They can be replaced while the node runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

pub type Secret = Arc<[u8]>;

/// A peer may prove any one of them. Calls try them in order.
pub struct Secrets {
    accepted: RwLock<Vec<Secret>>,
    changes: AtomicU64,
}

impl Secrets {
    /// There must be at least one.
    pub fn new(accepted: Vec<Secret>) -> Self {
        Self { accepted: accepted.into(), changes: AtomicU64::new(0) }
    }

    /// Links that were made with a secret that is left out end, and are made again.
    pub fn replace(&self, accepted: Vec<Secret>) {
        *self.accepted.write() = accepted;
        self.changes.fetch_add(1, Ordering::Release);
    }

    pub(super) fn accepted(&self) -> Vec<Secret> {
        self.accepted.read().clone()
    }

    /// Rises with each replacement. Reading it takes no lock.
    pub(super) fn changes(&self) -> u64 {
        self.changes.load(Ordering::Acquire)
    }
}
