//! The members that a running node knows of, and what it does when they change.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};

use super::core::Parcel;
use super::{Core, NodeError, Superblock};
use crate::messages::internal::{ControllerMessage, Envelope};
use crate::model::{Health, MemberPhase, Members};

/// The warning for a node that would bootstrap a second cluster if it lost its data.
pub const JOIN_NOTICE: &str = "has neither `peers` nor `join`, so with an empty data_dir it would form a \
    second cluster; set `join` to the other members' peer addresses";

/// Where each member is reached, for any thread.
#[derive(Debug, Default)]
pub struct MemberList {
    /// The nodes in `peers`.
    pub(super) configured: Members,
    /// The nodes that a cluster would be formed with: those, or else this one alone.
    founders: Members,
    current: RwLock<Arc<Members>>,
    cluster_id: AtomicU64,
}

impl MemberList {
    /// `alone` lists this node at the addresses that it listens on.
    pub fn new(configured: Members, alone: Members) -> Self {
        let founders = if configured.nodes.is_empty() { alone } else { configured.clone() };
        Self {
            configured,
            current: Arc::new(founders.clone()).into(),
            founders,
            cluster_id: AtomicU64::new(0),
        }
    }

    /// The members, with any address that `peers` overrides.
    pub fn get(&self) -> Arc<Members> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The cluster's id, or 0 until it is formed.
    pub fn cluster_id(&self) -> u64 {
        self.cluster_id.load(Relaxed)
    }

    pub(super) fn founders(&self) -> Vec<u64> {
        self.founders.voters()
    }

    /// The members that a superblock has or implies.
    pub(super) fn of(&self, superblock: &Superblock) -> Members {
        let Some(identity) = superblock.phase.identity() else { return self.founders.clone() };
        match &superblock.lineage.members {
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
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = members.clone();
        members
    }
}

pub(super) fn removed(node_id: u64) -> NodeError {
    NodeError::Mismatch(format!(
        "node {node_id} was removed from its cluster; to use this host again, empty data_dir, give it a new \
         node_id, and `mortarmq cluster add` that"
    ))
}

impl Core {
    /// Adopts a member list from the catalog or from a peer, if it is newer than the superblock's.
    pub(super) fn learn_members(&self, members: &Members) {
        let (shared, node_id) = (&self.0.shared, self.0.shared.settings.node_id);
        let before = shared.settings.members.get();
        if members.revision <= before.revision {
            return;
        }
        let members = &*members.completed(before.shards);
        let recorded = shared.change_superblock(|superblock| {
            if members.revision
                > superblock.lineage.members.as_ref().map_or(0, |known| known.revision)
            {
                superblock.take_members(members);
            }
        });
        if let Err(error) = recorded {
            return shared.end(Err(error));
        }
        let phases: Vec<_> = members.nodes.iter().map(|(id, node)| (id, node.phase)).collect();
        if phases.iter().copied().ne(before.nodes.iter().map(|(id, node)| (id, node.phase))) {
            tracing::info!(revision = members.revision, ?phases, "the members have changed");
        }
        if shared.settings.lacks_join() && members.nodes.len() > before.nodes.len() {
            tracing::warn!("this node {JOIN_NOTICE}");
        }
        self.broadcast(|| Parcel::Members);
        self.route(Envelope::Controller(ControllerMessage::Members(Arc::new(members.clone()))));
        match (members.removed.contains(&node_id), before.phase(node_id)) {
            (false, _) => {}
            (true, Some(MemberPhase::Leaving)) if self.health() != Health::STARTING => {
                tracing::warn!("{}", removed(node_id));
                shared.request_stop();
            }
            (true, _) => shared.end(Err(removed(node_id))),
        }
    }
}
