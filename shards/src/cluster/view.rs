//! The members of the cluster as this node sees them, and what its leader may do about them.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::health::Role;
use super::members::{Members, Order};
use super::scale::MemberPhase;
use crate::catalog::CatalogLog;
use crate::controller::{Agent, ShardViews};
use crate::model::{GroupName, RequestError};
use crate::replication::{GroupStatus, NodeProgress};

/// The work that was left at one revision of the member list.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outlook {
    pub revision: u64,
    pub moves: usize,
    /// A node that lacks the room for a replica.
    pub cramped: Option<u64>,
}

/// The parts that know something of the members.
pub struct ClusterView<'a> {
    pub agent: &'a Agent,
    pub log: &'a CatalogLog,
    pub shards: &'a ShardViews,
}

impl ClusterView<'_> {
    pub fn is_leader(&self) -> bool {
        self.agent.monitor.health().role == Role::Leader
    }

    /// Whether a peer is connected. On the leader, which alone expects answers, it must also
    /// answer.
    pub fn is_up(&self, id: u64) -> bool {
        let answers = !self.is_leader() || self.log.replica.hears(id);
        id == self.agent.node_id || (self.agent.nodes.is_linked(id) && answers)
    }

    /// Whether each member that counts as in sync has been heard from since `since_ms`. One that
    /// has just stopped would otherwise count for another second.
    pub fn is_confirmed(&self, since_ms: u64) -> bool {
        let mut in_sync =
            self.group_statuses().into_iter().flatten().flat_map(|status| status.in_sync);
        in_sync.all(|id| id == self.agent.node_id || self.log.replica.has_heard_since(id, since_ms))
    }

    pub fn members(&self) -> Cow<'_, Members> {
        self.agent.nodes.newest(self.log.catalog())
    }

    pub fn group_status(&self, group: GroupName) -> Option<GroupStatus> {
        match group {
            GroupName::Catalog => self.log.replica.group_status(),
            GroupName::Shard(shard) => self.shards.group_status(shard).cloned(),
        }
    }

    pub fn groups(&self) -> impl Iterator<Item = GroupName> {
        self.shards.ids().map(GroupName::Shard).chain([GroupName::Catalog])
    }

    /// `None` if some Raft group's status is not known, or it is changing its configuration.
    pub fn group_statuses(&self) -> Option<Vec<GroupStatus>> {
        self.groups().map(|group| self.group_status(group)).collect()
    }

    pub fn report(&self, id: u64) -> Option<NodeProgress> {
        let Agent { nodes, replicas, .. } = self.agent;
        match id == self.agent.node_id {
            true => Some(nodes.own_report(self.log.replica.is_rejoining(), replicas)),
            false => nodes.report(id),
        }
    }

    /// The member list after an order, or `None` if the order has been carried out already.
    pub fn after(&self, id: u64, order: &Order) -> Result<Option<Members>, RequestError> {
        let (members, options) = (self.members(), &self.agent.nodes.options);
        let Some(mut next) = members.after(id, order, &options.configured)? else {
            return Ok(None);
        };
        let goes = |other| next.phase(other) != Some(MemberPhase::Active);
        match order {
            Order::Add { .. } => {
                let listening = options.own_peer.clone().ok_or(RequestError::NotJoinable)?;
                // This node may have had no peer listener when the list was first written.
                if let Some(own) = next.nodes.get_mut(&self.agent.node_id) {
                    own.peer.get_or_insert(listening);
                }
            }
            Order::Remove => {
                let group_statuses = self.group_statuses().ok_or(RequestError::Busy)?;
                let is_needed = |status: &GroupStatus| {
                    status.configuration.voters.contains(&id) && status.margin_without(goes) < 0
                };
                let is_lost = |voters: &BTreeSet<u64>| {
                    voters.iter().filter(|voter| !goes(**voter)).count() <= voters.len() / 2
                };
                if group_statuses.iter().any(is_needed) || members.planned.iter().any(is_lost) {
                    return Err(RequestError::NeededVote(id));
                }
            }
            Order::SetAddress { .. } => {}
        }
        Ok(Some(next))
    }

    /// Whom to hand over to, if this node leads and is leaving.
    pub fn heir(&self) -> Option<u64> {
        let members = self.agent.nodes.known();
        let phase = |id| members.phase_in(GroupName::Catalog, id);
        phase(self.agent.node_id).filter(|phase| *phase == MemberPhase::Leaving)?;
        let is_fit = |id: &u64| {
            phase(*id) == Some(MemberPhase::Active)
                && self.agent.leader_table.is_ready(*id, GroupName::Catalog)
        };
        self.log.replica.successors().filter(is_fit).min()
    }
}
