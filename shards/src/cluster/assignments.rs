//! What the list of members says about each Raft group, and how the operator scales that.

use std::borrow::Cow;

use super::bootstrap::Identity;
use super::members::{Member, Members};
use super::scale::{MemberPhase, ReplicaAssignment, ReplicaAssignments, Scale, ScaleChange};
use crate::model::{GroupName, MAX_SHARDS, RequestError, ShardId};

impl Members {
    /// These nodes as the founders of a cluster.
    pub(crate) fn founding(mut self, identity: Identity) -> Self {
        self.scale.spreads_leaders = identity.spreads_leaders;
        self.completed(identity.shards).into_owned()
    }

    /// A list that has no replica assignments means that every member holds all `shards`. This one
    /// says so.
    pub(crate) fn completed(&self, shards: u16) -> Cow<'_, Self> {
        if !self.assignments.shards.is_empty() {
            return Cow::Borrowed(self);
        }
        let phases = self.nodes.iter().map(|(id, member)| (*id, member.phase)).collect();
        let catalog = ReplicaAssignment { revision: self.revision, phases, ..Default::default() };
        let (voters, shards) = (self.voters(), shards.max(self.shards));
        // Each round starts one node later. Shards go round the cores too, so otherwise a node
        // could get all of its own on one core.
        let turn = |at: usize| voters[(at + at / voters.len()) % voters.len()];
        let shard = |at| ReplicaAssignment {
            leader: self.spreads_leaders().then(|| turn(at)),
            ..catalog.clone()
        };
        let assignments =
            ReplicaAssignments { shards: (0..shards.into()).map(shard).collect(), catalog };
        Cow::Owned(Self { shards, assignments, ..self.clone() })
    }

    /// Whether each member is to lead a share of the shards.
    pub(crate) fn spreads_leaders(&self) -> bool {
        self.nodes.len() > 1 && self.scale.spreads(self.nodes.len())
    }

    /// Whether the settings put every shard on every member.
    pub(crate) fn is_fully_replicated(&self) -> bool {
        self.scale.replicas_among(self.nodes.len()) == self.nodes.len()
    }

    /// The node that is to lead a shard whenever it can. A single leader is whichever node leads
    /// the catalog, so that a failover need not wait for a new list.
    pub(crate) fn preferred_leader(
        &self,
        shard: ShardId,
        catalog_leader: Option<u64>,
    ) -> Option<u64> {
        let assignment = self.assignments.get(GroupName::Shard(shard))?;
        let leader = if self.spreads_leaders() { assignment.leader } else { catalog_leader };
        leader.filter(|id| assignment.phases.get(id) == Some(&MemberPhase::Active))
    }

    /// Whether a node runs a replica of a Raft group.
    pub fn hosts(&self, group: GroupName, id: u64) -> bool {
        match group {
            GroupName::Catalog => self.nodes.contains_key(&id),
            GroupName::Shard(_) => self.phase_in(group, id).is_some(),
        }
    }

    /// The phase of a node's replica in a Raft group. A mere learner of the catalog has none.
    pub(crate) fn phase_in(&self, group: GroupName, id: u64) -> Option<MemberPhase> {
        self.assignments.get(group)?.phases.get(&id).copied()
    }

    /// The nodes that run a replica of a shard.
    pub fn holders(&self, shard: ShardId) -> impl Iterator<Item = u64> {
        self.nodes.keys().copied().filter(move |id| self.hosts(GroupName::Shard(shard), *id))
    }

    /// The members as one Raft group knows them: those that have a replica of it, each in that
    /// replica's phase, and with the group's share of the rate for moves.
    pub(crate) fn of_group(&self, group: GroupName) -> Self {
        let rate = self.scale.move_rate.map(|rate| rate / self.arrivals().count().max(1) as u64);
        let scale = Scale { move_rate: rate, ..self.scale };
        let assignment = self.assignments.get(group).expect("only a listed group is run");
        let hosts = self.nodes.keys().filter(|id| self.hosts(group, **id));
        let phase = |id| assignment.phases.get(id).copied().unwrap_or(MemberPhase::Joining);
        let nodes = hosts.map(|id| (*id, Member { phase: phase(id), ..Member::default() }));
        let (revision, removed) = (assignment.revision, self.removed.clone());
        Self { revision, nodes: nodes.collect(), removed, scale, ..Self::default() }
    }

    /// The node of each replica of a shard that is being copied.
    pub(super) fn arrivals(&self) -> impl Iterator<Item = u64> {
        self.assignments.shards.iter().flat_map(|shard| shard.in_phase(MemberPhase::Joining))
    }

    /// The list with other settings, or `None` if it has those.
    pub(crate) fn configured(&self, change: ScaleChange) -> Result<Option<Self>, RequestError> {
        let (before, least) = (self.scale, self.scale.shards.max(self.shards));
        let scale = Scale {
            replicas: change.replicas.unwrap_or(before.replicas),
            spreads_leaders: change.spreads_leaders.unwrap_or(before.spreads_leaders),
            shards: change.shards.unwrap_or(least),
            move_rate: change.move_rate.unwrap_or(before.move_rate),
        };
        if !(least..=MAX_SHARDS).contains(&scale.shards) {
            return Err(RequestError::FewerShards(least));
        } else if self.nodes.len() > scale.members_max() {
            return Err(RequestError::TooManyForAll);
        }
        let is_new = scale != Scale { shards: least, ..before };
        Ok(is_new.then(|| self.revised(|next| next.scale = scale)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use MemberPhase::{Active, Joining};

    fn members(phases: &[MemberPhase]) -> Members {
        let member = |(id, &phase)| (id, Member { phase, ..Member::default() });
        Members { nodes: (1..).zip(phases).map(member).collect(), ..Members::default() }
    }

    #[test]
    fn a_list_without_assignments_has_every_member_in_every_group_under_one_leader() {
        let stored = Members { revision: 7, ..members(&[Active, Active, Joining]) };
        let list = stored.completed(2);
        for group in [GroupName::Catalog, GroupName::Shard(ShardId(1))] {
            let known = list.of_group(group);
            assert_eq!((known.revision, known.voters(), known.nodes.len()), (7, vec![1, 2], 3));
        }
        let leaders = [2, 3].map(|id| list.preferred_leader(ShardId(1), Some(id)));
        assert_eq!((list.shards, leaders), (2, [Some(2), None]));
    }

    #[test]
    fn founders_lead_even_shares_that_do_not_all_fall_on_one_of_three_cores() {
        let identity = Identity { cluster_id: 1, shards: 9, spreads_leaders: true };
        let list = members(&[Active; 3]).founding(identity);
        let led = |shard| (list.preferred_leader(ShardId(shard), None).unwrap(), shard % 3);
        assert_eq!((0..9).map(led).collect::<BTreeSet<_>>().len(), 9);
    }
}
