//! The cluster as this node sees it: which changes are safe, and what `cluster status` says.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::health::Role;
use super::hello::Release;
use super::members::{Members, Order};
use super::messages::{ClusterStatus, MemberStatus, Wait};
use super::scale::{MemberPhase, Scale};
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

/// Each Raft group, and its status if that is known.
type GroupStatuses = [(GroupName, Option<GroupStatus>)];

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

    /// `None` if some Raft group's status is not known, or it is changing its configuration.
    pub fn group_statuses(&self) -> Option<Vec<GroupStatus>> {
        GroupName::all(self.shards.count()).map(|group| self.group_status(group)).collect()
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

    pub fn status(&self, outlook: Outlook) -> ClusterStatus {
        let list = &*self.members();
        let statuses: Vec<_> = GroupName::all(self.shards.count())
            .map(|group| (group, self.group_status(group)))
            .collect();
        let members: Vec<_> =
            list.nodes.keys().map(|id| self.member(*id, list, &statuses)).collect();
        let mut waits = Vec::from_iter((!self.is_leader()).then_some(Wait::Leader));
        waits.extend(members.iter().filter_map(|member| self.member_wait(member)));
        if self.is_leader() {
            waits.extend(self.layout_waits(list, outlook));
        }
        let known = self.group_statuses().unwrap_or_default();
        let margin = known.iter().map(|status| status.margin_without(|_| false)).min();
        // One node's size is the measure of another's only if both hold everything.
        let own_report = self.report(self.agent.node_id).filter(|_| list.is_fully_replicated());
        ClusterStatus {
            scale: Scale { shards: list.scale.shards.max(self.shards.count()), ..list.scale },
            may_fail: margin.unwrap_or(0).max(0) as usize,
            held_bytes: own_report.map_or(0, |report| report.held_bytes),
            members,
            waits,
        }
    }

    fn member(&self, node_id: u64, list: &Members, statuses: &GroupStatuses) -> MemberStatus {
        let hosted = || statuses.iter().filter(|(group, _)| list.hosts(*group, node_id));
        let (up, report) = (self.is_up(node_id), self.report(node_id));
        let votes = |status: &GroupStatus| status.configuration.voters.contains(&node_id);
        let lacks_vote = |(group, status): &(GroupName, Option<GroupStatus>)| {
            list.phase_in(*group, node_id) != Some(MemberPhase::Active)
                || status.as_ref().is_some_and(|status| !votes(status))
        };
        let mut phase = list.nodes[&node_id].phase;
        // A member that is to hold everything has not joined until it votes everywhere.
        if phase == MemberPhase::Active
            && list.is_fully_replicated()
            && statuses.iter().any(lacks_vote)
        {
            phase = MemberPhase::Joining;
        }
        // If a shard has no leader, no replica of it is known to be behind.
        let keeps_up = |status: &Option<GroupStatus>| {
            status.as_ref().map_or(self.is_leader(), |status| status.in_sync.contains(&node_id))
        };
        let in_sync = up
            && hosted().all(|(_, status)| keeps_up(status))
            && report.is_none_or(|report| report.is_whole);
        let is_spare = |status: &GroupStatus| {
            !votes(status)
                || status.margin_without(|_| false) >= i64::from(status.in_sync.contains(&node_id))
        };
        let leaders = self.agent.map().shards.iter().flatten();
        let release = match node_id == self.agent.node_id {
            true => Some(Release::own()),
            false => self.agent.nodes.release(node_id),
        };
        MemberStatus {
            node_id,
            phase,
            up,
            in_sync,
            may_stop: hosted().all(|(_, status)| status.as_ref().is_some_and(is_spare)),
            lacks_join: report.is_some_and(|report| report.lacks_join),
            held_bytes: report.map(|report| report.held_bytes),
            version: release.map(|release| release.version),
            shards: hosted().filter(|(group, _)| *group != GroupName::Catalog).count(),
            leads: leaders.filter(|lead| lead.node_id == node_id).count(),
        }
    }

    fn member_wait(&self, member: &MemberStatus) -> Option<Wait> {
        let id = member.node_id;
        match member.phase {
            MemberPhase::Leaving => Some(Wait::Leaving(id)),
            MemberPhase::Joining if !member.up => Some(Wait::Absent(id)),
            MemberPhase::Joining => Some(Wait::Behind(id)),
            MemberPhase::Active if !member.up => Some(Wait::Down(id)),
            MemberPhase::Active if self.is_leader() && !member.in_sync => Some(Wait::Behind(id)),
            MemberPhase::Active => self.report(id)?.is_repairing.then_some(Wait::Repairing(id)),
        }
    }

    /// The shards, replicas and leaders that do not match the settings yet.
    fn layout_waits(&self, list: &Members, outlook: Outlook) -> Vec<Wait> {
        let lacks_shards = list.scale.shards > self.shards.count();
        let mut waits = Vec::from_iter(lacks_shards.then_some(Wait::NewShards));
        let leader = |shard| self.agent.map().lead(shard).map(|lead| lead.node_id);
        if let Some(shard) = self.shards.ids().find(|shard| leader(*shard).is_none()) {
            waits.push(Wait::Leaderless(shard.0));
            return waits;
        }
        let moves = outlook.moves.max((outlook.revision != list.revision).into());
        let preferred = |shard| list.preferred_leader(shard, Some(self.agent.node_id));
        let strays = self.shards.ids().filter(|shard| leader(*shard) != preferred(*shard)).count();
        waits.extend(outlook.cramped.map(Wait::Cramped));
        waits.extend((moves > 0).then_some(Wait::Moves(moves)));
        waits.extend((strays > 0).then_some(Wait::Leaders(strays)));
        waits
    }
}
