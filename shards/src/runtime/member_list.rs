//! The members that a running node knows of.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use crate::cluster::Members;
use crate::stored::superblock::Superblock;

/// The warning for a node that would bootstrap a second cluster if it lost its data.
pub const JOIN_NOTICE: &str = "has neither `peers` nor `join`, so with an empty data_dir it would form a \
    second cluster; set `join` to the other members' peer addresses";

/// Where each member is reached, for any thread.
#[derive(Debug, Default)]
pub struct MemberList {
    /// The nodes in `peers`.
    pub(super) configured: Members,
    /// The nodes that a cluster would be formed with: those, or else this one alone.
    pub(super) founders: Members,
    current: RwLock<Arc<Members>>,
    cluster_id: AtomicU64,
}

impl MemberList {
    /// `alone` lists this node at the addresses that it listens on.
    pub fn new(configured: Members, alone: Members) -> Self {
        let founders = if configured.nodes.is_empty() { alone } else { configured.clone() };
        let current = Arc::new(founders.clone()).into();
        Self { configured, founders, current, cluster_id: AtomicU64::new(0) }
    }

    /// The members, with any address that `peers` overrides.
    pub fn get(&self) -> Arc<Members> {
        self.current.read().clone()
    }

    /// The cluster's id, or 0 until it is formed.
    pub fn cluster_id(&self) -> u64 {
        self.cluster_id.load(Relaxed)
    }

    /// The members that a superblock has or implies.
    pub(super) fn of(&self, superblock: &Superblock) -> Members {
        let Some(identity) = superblock.phase.identity() else { return self.founders.clone() };
        match superblock.members() {
            Some(members) if members.revision == 0 => {
                members.completed(identity.shards).overridden(&self.configured)
            }
            Some(members) => members.completed(identity.shards).into_owned(),
            None => {
                let mut members = self.founders.clone();
                members.nodes.retain(|id, _| superblock.voters.contains(id));
                members.founding(identity)
            }
        }
    }

    pub(super) fn follow(&self, superblock: &Superblock) -> Arc<Members> {
        self.cluster_id
            .store(superblock.phase.identity().map_or(0, |identity| identity.cluster_id), Relaxed);
        let members = Arc::new(self.of(superblock).overridden(&self.configured));
        *self.current.write() = members.clone();
        members
    }
}
