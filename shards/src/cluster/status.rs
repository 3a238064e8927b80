//! What `cluster status` says, and what `cluster wait` waits for.

use super::health::Role;
use super::hello::Release;
use super::members::Members;
use super::messages::{ClusterStatus, MemberStatus, Wait};
use super::scale::{MemberPhase, Scale};
use super::view::Cluster;
use crate::model::GroupName;
use crate::replication::GroupStatus;

/// Each Raft group, and its status if that is known.
type GroupStatuses = [(GroupName, Option<GroupStatus>)];

impl Cluster<'_> {
    pub fn status(&self) -> ClusterStatus {
        let list = &*self.members();
        let groups = self.shards.ids().map(GroupName::Shard).chain([GroupName::Catalog]);
        let statuses: Vec<_> = groups.map(|group| (group, self.group_status(group))).collect();
        let group_statuses = self.group_statuses();
        let is_led = self.role == Role::Leader;
        let mut waits = Vec::from_iter((!is_led).then_some(Wait::Leader));
        let member = |id: &u64| self.member(*id, list, &statuses, is_led, &mut waits);
        let members: Vec<_> = list.nodes.keys().map(member).collect();
        if is_led {
            waits.extend(self.layout_waits(list));
        }
        let margins = group_statuses
            .iter()
            .flatten()
            .map(|group_status| group_status.margin_without(|_| false));
        let may_fail = margins.min().unwrap_or(0).max(0) as usize;
        ClusterStatus {
            scale: Scale { shards: list.scale.shards.max(self.shards.count()), ..list.scale },
            may_fail,
            // One node's size is the measure of another's only if both hold everything.
            held_bytes: self
                .report(self.node_id)
                .filter(|_| list.is_fully_replicated())
                .map_or(0, |report| report.held_bytes),
            members,
            waits,
        }
    }

    fn member(
        &self,
        node_id: u64,
        list: &Members,
        statuses: &GroupStatuses,
        is_led: bool,
        waits: &mut Vec<Wait>,
    ) -> MemberStatus {
        let hosted = || statuses.iter().filter(|(group, _)| list.hosts(*group, node_id));
        let everywhere = |holds: &dyn Fn(&GroupStatus) -> bool| {
            hosted().all(|(_, status)| status.as_ref().is_some_and(holds))
        };
        let (up, report) = (self.is_up(node_id), self.report(node_id));
        let votes = |status: &GroupStatus| status.configuration.voters.contains(&node_id);
        let lacks_vote = |(group, status): &(GroupName, Option<GroupStatus>)| {
            list.phase_in(*group, node_id) != Some(MemberPhase::Active)
                || status.as_ref().is_some_and(|status| !votes(status))
        };
        let phase = match list.nodes[&node_id].phase {
            // A member that is to hold everything has not joined until it votes everywhere.
            MemberPhase::Active
                if list.is_fully_replicated() && statuses.iter().any(lacks_vote) =>
            {
                MemberPhase::Joining
            }
            phase => phase,
        };
        // If a shard has no leader, no replica of it is known to be behind.
        let keeps_up = |status: &Option<GroupStatus>| {
            status.as_ref().map_or(is_led, |status| status.in_sync.contains(&node_id))
        };
        let in_sync = up
            && hosted().all(|(_, status)| keeps_up(status))
            && report.is_none_or(|report| report.is_whole);
        waits.extend(match phase {
            MemberPhase::Leaving => Some(Wait::Leaving(node_id)),
            MemberPhase::Joining if !up => Some(Wait::Absent(node_id)),
            MemberPhase::Active if !up => Some(Wait::Down(node_id)),
            _ if phase == MemberPhase::Joining || (is_led && !in_sync) => {
                Some(Wait::Behind(node_id))
            }
            _ => report.filter(|report| report.is_repairing).map(|_| Wait::Repairing(node_id)),
        });
        let is_spare = |status: &GroupStatus| {
            !votes(status)
                || status.margin_without(|_| false) >= i64::from(status.in_sync.contains(&node_id))
        };
        let leads = self
            .leader_table
            .map()
            .shards
            .iter()
            .flatten()
            .filter(|lead| lead.node_id == node_id)
            .count();
        let release = match node_id == self.node_id {
            true => Some(Release::own()),
            false => self.releases.last_of(node_id),
        };
        MemberStatus {
            node_id,
            phase,
            up,
            in_sync,
            may_stop: everywhere(&is_spare),
            lacks_join: report.is_some_and(|report| report.lacks_join),
            held_bytes: report.map(|report| report.held_bytes),
            version: release.map(|release| release.version),
            shards: hosted().filter(|(group, _)| *group != GroupName::Catalog).count(),
            leads,
        }
    }

    /// The shards, replicas and leaders that do not match the settings yet.
    fn layout_waits(&self, list: &Members) -> Vec<Wait> {
        let mut waits =
            Vec::from_iter((list.scale.shards > self.shards.count()).then_some(Wait::NewShards));
        let leaders = self
            .shards
            .ids()
            .map(|shard| (shard, self.leader_table.map().lead(shard).map(|lead| lead.node_id)));
        let leaders: Vec<_> = leaders.collect();
        waits.extend(
            leaders
                .iter()
                .find(|(_, leader)| leader.is_none())
                .map(|(shard, _)| Wait::Leaderless(shard.0)),
        );
        let moves = self.outlook.moves.max((self.outlook.revision != list.revision).into());
        let strays = leaders
            .iter()
            .filter(|(shard, leader)| *leader != list.preferred_leader(*shard, Some(self.node_id)))
            .count();
        if leaders.iter().any(|(_, leader)| leader.is_none()) {
            return waits;
        }
        waits.extend(self.outlook.cramped.map(Wait::Cramped));
        waits.extend((moves > 0).then_some(Wait::Moves(moves)));
        waits.extend((strays > 0).then_some(Wait::Leaders(strays)));
        waits
    }
}
