//! The members of the cluster, as this node sees them.

use std::collections::BTreeMap;

use super::catalog_log::CatalogLog;
use super::levels::{Levels, level_in_force};
use super::shard_views::ShardViews;
use crate::mail::{ClusterStatus, MemberStatus};
use crate::model::Role;

/// A view of the parts that know something of the members.
pub struct Cluster<'a> {
    pub node_id: u64,
    pub role: Role,
    pub log: &'a CatalogLog,
    pub levels: &'a Levels,
    pub shards: &'a ShardViews,
}

impl Cluster<'_> {
    /// Whether a peer is linked; and, since only a leader expects answers, whether it gives them.
    pub fn is_up(&self, peer: u64) -> bool {
        self.levels.known_by(peer).is_some()
            && (self.role != Role::Leader || self.log.replica().hears(peer))
    }

    /// Whether the level is about to rise, with nothing left to wait for but commits.
    pub fn is_switching(&self) -> bool {
        self.levels.common_stamp(self.log.replica().peers())
            > level_in_force(self.log.catalog(), self.shards)
    }

    pub fn status(&self) -> ClusterStatus {
        let replica = self.log.replica();
        let peers = replica.peers().map(|peer| (peer, self.levels.version_of(peer)));
        let own = (self.node_id, Some(self.levels.own_version()));
        let versions: BTreeMap<_, _> = peers.chain([own]).collect();
        let member = |(node_id, version)| {
            let statuses = self.shards.statuses().flatten();
            let leads = statuses.filter(|shard| shard.leader_id == Some(node_id)).count();
            let up = node_id == self.node_id || self.is_up(node_id);
            MemberStatus { node_id, up, version, leads: if up { leads } else { 0 } }
        };
        let counts = |peer: &u64| match self.role {
            Role::Leader => replica.is_in_sync(*peer),
            Role::Follower => self.is_up(*peer),
            Role::Candidate => false,
        };
        ClusterStatus {
            level: level_in_force(self.log.catalog(), self.shards),
            shards: self.shards.count(),
            may_fail: replica.peers().filter(counts).count().saturating_sub(versions.len() / 2),
            members: versions.into_iter().map(member).collect(),
        }
    }
}
