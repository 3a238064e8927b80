//! Who leads what in a spread cluster, as one node has heard it from the leaders themselves.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{GroupName, ShardId, Tier};

/// The leader of each Raft group. It is empty unless the cluster is spread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Map {
    /// The catalog's leader, if it is within reach.
    pub catalog: Option<Lead>,
    /// Each shard's leader, if it is within reach.
    pub shards: Vec<Option<Lead>>,
}

/// The leader of a Raft group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lead {
    /// Its node.
    pub node_id: u64,
    /// A shard's leader epoch, or the catalog's term. Of two leaders, the later has the higher.
    pub leader_epoch: u64,
    /// How well this group's writes are protected.
    pub tier: Tier,
}

/// What each node of a spread cluster tells every other of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The groups that it leads.
    pub leads: Vec<(GroupName, Lead)>,
    /// The groups that it could lead, and vote in after a restart.
    pub ready: BTreeSet<GroupName>,
    /// The groups in which it cannot read some messages.
    pub repairing: BTreeSet<GroupName>,
    /// Whether it hears a leader of every group.
    pub sees_all: bool,
}

impl Map {
    /// A shard's leader.
    #[inline]
    pub fn lead(&self, shard: ShardId) -> Option<Lead> {
        *self.shards.get(usize::from(shard.0))?
    }

    pub(crate) fn get(&self, group: GroupName) -> Option<Lead> {
        match group {
            GroupName::Catalog => self.catalog,
            GroupName::Shard(shard) => self.lead(shard),
        }
    }

    /// The catalog, and then each shard.
    pub(crate) fn groups(&self) -> impl Iterator<Item = GroupName> + use<> {
        let shards = (0..self.shards.len() as u16).map(ShardId).map(GroupName::Shard);
        [GroupName::Catalog].into_iter().chain(shards)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.catalog.is_some() && !self.shards.contains(&None)
    }
}
