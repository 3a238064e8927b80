//! The members of the cluster as this node sees them, and what its leader may do about them.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::disk_space::DiskSpace;
use super::health::Role;
use super::leader_table::LeaderTable;
use super::members::{Members, Order};
use super::nodes::Nodes;
use super::releases::Releases;
use super::replicas::Replicas;
use super::scale::{MemberPhase, ScaleChange};
use crate::catalog::CatalogLog;
use crate::controller::ShardViews;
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

/// A view of the parts that know something of the members.
pub struct Cluster<'a> {
    pub node_id: u64,
    pub role: Role,
    pub log: &'a CatalogLog,
    pub releases: &'a Releases,
    pub shards: &'a ShardViews,
    pub nodes: &'a Nodes,
    pub replicas: &'a Replicas,
    pub leader_table: &'a LeaderTable,
    pub disk: &'a DiskSpace,
    pub outlook: Outlook,
}

impl Cluster<'_> {
    /// Whether a peer is connected. On the leader, which alone expects answers, it must also
    /// answer.
    pub fn is_up(&self, id: u64) -> bool {
        let answers = self.role != Role::Leader || self.log.replica().hears(id);
        id == self.node_id || (self.releases.is_linked(id) && answers)
    }

    /// Whether every Raft group's status is known, and none is changing its configuration.
    pub fn is_configured(&self) -> bool {
        self.group_statuses().is_some()
    }

    /// Whether each member that counts as in sync has been heard from since `since_ms`. One that
    /// has just stopped would otherwise count for another second.
    pub fn is_confirmed(&self, since_ms: u64) -> bool {
        let mut in_sync =
            self.group_statuses().into_iter().flatten().flat_map(|status| status.in_sync);
        in_sync.all(|id| id == self.node_id || self.log.replica().has_heard_since(id, since_ms))
    }

    pub fn members(&self) -> Cow<'_, Members> {
        self.nodes.newest(self.log.catalog())
    }

    pub fn group_status(&self, group: GroupName) -> Option<GroupStatus> {
        match group {
            GroupName::Catalog => self.log.replica().group_status(),
            GroupName::Shard(shard) => self.shards.group_status(shard).cloned(),
        }
    }

    pub fn group_statuses(&self) -> Option<Vec<GroupStatus>> {
        self.shards
            .group_statuses()
            .map(|status| status.cloned())
            .chain([self.log.replica().group_status()])
            .collect()
    }

    pub fn report(&self, id: u64) -> Option<NodeProgress> {
        match id == self.node_id {
            true => Some(self.nodes.own_report(self.log.replica().is_rejoining(), self.replicas)),
            false => self.nodes.report(id),
        }
    }

    /// The member list after an order, or `None` if the order has been carried out already.
    pub fn after(&self, id: u64, order: &Order) -> Result<Option<Members>, RequestError> {
        let members = self.members();
        let Some(mut next) = members.after(id, order, &self.nodes.options.configured)? else {
            return Ok(None);
        };
        let goes = |other| next.phase(other) != Some(MemberPhase::Active);
        match order {
            Order::Add { .. } if self.nodes.options.own_peer.is_none() => {
                return Err(RequestError::NotJoinable);
            }
            // This node may have had no peer listener when the list was first written.
            Order::Add { .. } => {
                let listening = self.nodes.options.own_peer.as_ref();
                next.nodes
                    .entry(self.node_id)
                    .and_modify(|member| member.peer = member.peer.take().or(listening.cloned()));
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

    /// The member list with the changed settings, or `None` if nothing changes.
    pub fn configured(&self, change: ScaleChange) -> Result<Option<Members>, RequestError> {
        self.members().configured(change)
    }

    /// Whom to hand over to, if this node leads and is leaving.
    pub fn heir(&self) -> Option<u64> {
        let members = self.nodes.known();
        let phase = |id| members.phase_in(GroupName::Catalog, id);
        phase(self.node_id).filter(|phase| *phase == MemberPhase::Leaving)?;
        let is_fit = |id: &u64| {
            phase(*id) == Some(MemberPhase::Active)
                && self.leader_table.is_ready(*id, GroupName::Catalog)
        };
        self.log.replica().successors().filter(is_fit).min()
    }
}
