//! Who leads what, as one node has heard it from the leaders themselves.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::health::{Reason, Tier};
use crate::model::{GroupName, ShardId};

/// The leader of each Raft group. It is empty until the node has opened its catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Map {
    /// The catalog's leader, if it is within reach.
    pub catalog: Option<Lead>,
    /// Each shard's leader, if it is within reach.
    pub shards: Vec<Option<Lead>>,
    /// For a group that has lost its majority, the node whose replica serves reads meanwhile.
    pub stand_ins: BTreeMap<GroupName, u64>,
    /// The groups whose last leader gave them up, and did not just vanish.
    pub handed_over: BTreeSet<GroupName>,
    /// The nodes that it hears, itself included.
    pub heard: BTreeSet<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lead {
    pub node_id: u64,
    /// A shard's leader epoch, or the catalog's term. Of two leaders, the later has the higher.
    pub leader_epoch: u64,
    /// How well this group's writes are protected.
    pub tier: Tier,
}

/// What each node tells every other of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub leads: Vec<(GroupName, Lead)>,
    /// Those of its groups that the last leader handed over to it.
    pub took_over: BTreeSet<GroupName>,
    /// The groups that it could lead, and vote in after a restart.
    pub ready: BTreeSet<GroupName>,
    /// The groups in which it cannot read some messages.
    pub repairing: BTreeSet<GroupName>,
    /// The groups of which it hears no leader.
    pub leaderless: BTreeSet<GroupName>,
    /// The groups in which it offers to stand in, each with the index that it has applied.
    pub offers: BTreeMap<GroupName, u64>,
}

impl Lead {
    /// The leader epoch of a stand-in, which is below that of any leader.
    pub(crate) const STAND_IN_EPOCH: u64 = 0;
}

impl Map {
    #[inline]
    pub fn lead(&self, shard: ShardId) -> Option<Lead> {
        *self.shards.get(usize::from(shard.0))?
    }

    /// Whether a shard has no leader, and has not been without one for long.
    pub fn is_electing(&self, shard: ShardId) -> bool {
        self.server(GroupName::Shard(shard)).is_none()
    }

    pub(crate) fn get(&self, group: GroupName) -> Option<Lead> {
        match group {
            GroupName::Catalog => self.catalog,
            GroupName::Shard(shard) => self.lead(shard),
        }
    }

    /// Where a group's requests go: to its leader, or else to its stand-in.
    pub(crate) fn server(&self, group: GroupName) -> Option<Lead> {
        let (leader_epoch, tier) = (Lead::STAND_IN_EPOCH, Tier::ReadOnly(Reason::NoQuorum));
        let stand_in = || Some(Lead { node_id: *self.stand_ins.get(&group)?, leader_epoch, tier });
        self.get(group).or_else(stand_in)
    }

    /// The catalog, and then each shard.
    pub(crate) fn groups(&self) -> impl Iterator<Item = GroupName> + use<> {
        let shards = (0..self.shards.len() as u16).map(ShardId).map(GroupName::Shard);
        [GroupName::Catalog].into_iter().chain(shards)
    }
}
