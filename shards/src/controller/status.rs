//! What `cluster status` says, and what `cluster wait` waits for.

use super::cluster::Cluster;
use crate::messages::{ClusterStatus, MemberStatus, Wait};
use crate::model::{GroupName, MemberPhase, Members, Role, Scale, GroupStatus};
use crate::stored::hello::Release;

/// Each Raft group, and how it stands if that is known.
type Standings = [(GroupName, Option<GroupStatus>)];

impl Cluster<'_> {
    pub fn status(&self) -> ClusterStatus {
        let list = self.members();
        let groups = self.shards.ids().map(GroupName::Shard).chain([GroupName::Catalog]);
        let standings: Vec<_> = groups.map(|group| (group, self.group_status(group))).collect();
        let group_statuses = self.group_statuses();
        let is_led = if list.is_spread() { self.role == Role::Leader } else { group_statuses.is_some() };
        let mut waits = Vec::from_iter((!is_led).then_some(Wait::Leader));
        let member = |id: &u64| self.member(*id, list, &standings, is_led, &mut waits);
        let members: Vec<_> = list.nodes.keys().map(member).collect();
        if is_led {
            waits.extend(self.unplaced(list));
        }
        let margins = group_statuses.iter().flatten().map(|group_status| group_status.margin_without(|_| false));
        let may_fail = margins.min().unwrap_or(0).max(0) as usize;
        ClusterStatus {
            scale: Scale { shards: list.scale.shards.max(self.shards.count()), ..list.scale },
            may_fail,
            // In a spread cluster, no node's size is the measure of another's.
            held_bytes: self
                .report(self.node_id)
                .filter(|_| !list.is_spread())
                .map_or(0, |own| own.held_bytes),
            members,
            waits,
        }
    }

    fn member(
        &self,
        node_id: u64,
        list: &Members,
        standings: &Standings,
        is_led: bool,
        waits: &mut Vec<Wait>,
    ) -> MemberStatus {
        let seated = || standings.iter().filter(|(group, _)| list.hosts(*group, node_id));
        let everywhere = |holds: &dyn Fn(&GroupStatus) -> bool| {
            seated().all(|(_, own)| own.as_ref().is_some_and(holds))
        };
        let (up, report) = (self.is_up(node_id), self.report(node_id));
        let votes = |own: &GroupStatus| own.configuration.voters.contains(&node_id);
        let phase = match list.nodes[&node_id].phase {
            MemberPhase::Active if is_led && !list.is_spread() && !everywhere(&votes) => {
                MemberPhase::Joining
            }
            phase => phase,
        };
        // Of a spread cluster's shard with no leader, nobody is known to be behind.
        let keeps_up = |own: &Option<GroupStatus>| {
            own.as_ref().map_or(is_led && list.is_spread(), |own| own.in_sync.contains(&node_id))
        };
        let in_sync =
            up && seated().all(|(_, own)| keeps_up(own)) && report.is_none_or(|own| own.is_whole);
        waits.extend(match phase {
            MemberPhase::Leaving => Some(Wait::Leaving(node_id)),
            MemberPhase::Joining if !up => Some(Wait::Absent(node_id)),
            MemberPhase::Active if !up => Some(Wait::Down(node_id)),
            _ if phase == MemberPhase::Joining || (is_led && !in_sync) => {
                Some(Wait::Behind(node_id))
            }
            _ => report.filter(|own| own.is_repairing).map(|_| Wait::Repairing(node_id)),
        });
        let is_spare = |own: &GroupStatus| {
            !votes(own)
                || own.margin_without(|_| false) >= i64::from(own.in_sync.contains(&node_id))
        };
        let leads = match list.is_spread() {
            true => self
                .leader_table
                .map()
                .shards
                .iter()
                .flatten()
                .filter(|own| own.node_id == node_id)
                .count(),
            false => self
                .shards
                .statuses()
                .flatten()
                .filter(|own| up && own.leader_id == Some(node_id))
                .count(),
        };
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
            lacks_join: report.is_some_and(|own| own.lacks_join),
            held_bytes: report.map(|own| own.held_bytes),
            version: release.map(|release| release.version),
            shards: seated().filter(|(group, _)| *group != GroupName::Catalog).count(),
            leads,
        }
    }

    /// What is not where the settings would have it.
    fn unplaced(&self, list: &Members) -> Vec<Wait> {
        let mut waits =
            Vec::from_iter((list.scale.shards > self.shards.count()).then_some(Wait::NewShards));
        let Some(assignments) = &list.assignments else { return waits };
        let leaders = self
            .shards
            .ids()
            .map(|shard| (shard, self.leader_table.map().lead(shard).map(|own| own.node_id)));
        let leaders: Vec<_> = leaders.collect();
        waits.extend(
            leaders
                .iter()
                .find(|(_, own)| own.is_none())
                .map(|(shard, _)| Wait::Leaderless(shard.0)),
        );
        let moves = self.outlook.moves.max((self.outlook.revision != list.revision).into());
        let strays = leaders
            .iter()
            .zip(&assignments.shards)
            .filter(|((_, own), assignment)| *own != assignment.leader)
            .count();
        if leaders.iter().any(|(_, own)| own.is_none()) {
            return waits;
        }
        waits.extend(self.outlook.cramped.map(Wait::Cramped));
        waits.extend((moves > 0).then_some(Wait::Moves(moves)));
        waits.extend((strays > 0).then_some(Wait::Leaders(strays)));
        waits
    }
}
