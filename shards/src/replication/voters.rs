//! Who votes in one Raft group, and how that follows the cluster's members one step at a time.

use std::collections::BTreeSet;

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use crate::cluster::{MemberPhase, Members};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Configuration {
    /// The revision of the member list that it was derived from. A leader that knows only an older
    /// list changes nothing.
    pub revision: u64,
    pub voters: BTreeSet<u64>,
    pub learners: BTreeSet<u64>,
}

layout! { struct Configuration { revision: u64, voters: BTreeSet<u64>, learners: BTreeSet<u64> } }

/// A Raft group's status, as its leader reports it once the last configuration change is safe.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupStatus {
    pub configuration: Configuration,
    /// The replicas that are in sync, including the leader.
    pub in_sync: BTreeSet<u64>,
}

impl Configuration {
    pub fn all(&self) -> impl Iterator<Item = u64> {
        self.voters.union(&self.learners).copied()
    }
}

impl GroupStatus {
    /// How many voters are in sync beyond a majority, not counting the nodes for which `leave` is
    /// true.
    pub fn margin_without(&self, leave: impl Fn(u64) -> bool) -> i64 {
        let rest = || self.configuration.voters.iter().filter(|id| !leave(**id));
        rest().filter(|id| self.in_sync.contains(id)).count() as i64
            - (rest().count() / 2 + 1) as i64
    }

    /// The next configuration on the way to `members`, unless the group has to wait. It differs by
    /// one voter at most, and a leader never removes itself as a voter.
    pub fn next(&self, members: &Members, leader: u64) -> Option<Configuration> {
        let current @ Configuration { voters, learners, .. } = &self.configuration;
        let mut next = Configuration { revision: members.revision, ..current.clone() };
        let is_active = |id: &u64| members.phase(*id) == Some(MemberPhase::Active);
        let may_go = |id: u64| id != leader && self.margin_without(|other| other == id) >= 0;
        if let Some(id) = learners.intersection(&self.in_sync).find(|id| is_active(id)) {
            next.voters.insert(*id);
        } else if let Some(id) = voters.iter().find(|id| !is_active(id) && may_go(**id)) {
            next.voters.remove(id);
        }
        next.learners =
            members.nodes.keys().copied().filter(|id| !next.voters.contains(id)).collect();
        (members.revision >= current.revision.max(1) && next != *current).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Member;
    use MemberPhase::{Active, Joining, Leaving};

    /// The voters that a group of three ends up with, with node 1 leading.
    fn settle(phases: &[MemberPhase], in_sync: &[u64]) -> Vec<u64> {
        let nodes =
            (1..).zip(phases).map(|(id, &phase)| (id, Member { phase, ..Member::default() }));
        let members = Members { revision: 1, nodes: nodes.collect(), ..Members::default() };
        let configuration = Configuration { voters: [1, 2, 3].into(), ..Configuration::default() };
        let mut status = GroupStatus { configuration, in_sync: in_sync.iter().copied().collect() };
        while let Some(next) = status.next(&members, 1) {
            assert!(next.voters.symmetric_difference(&status.configuration.voters).count() <= 1);
            status.configuration = next;
        }
        status.configuration.voters.into_iter().collect()
    }

    #[test]
    fn a_vote_is_given_only_in_sync_and_taken_only_if_a_majority_is_left() {
        assert_eq!(settle(&[Active, Active, Leaving, Active, Joining], &[1, 2, 4, 5]), [1, 2, 4]);
        assert_eq!(settle(&[Active, Active, Active, Active], &[1, 2, 3]), [1, 2, 3]);
        assert_eq!(settle(&[Active, Active, Leaving], &[1, 3]), [1, 2, 3]);
        assert_eq!(settle(&[Leaving, Leaving, Active], &[1, 2, 3]), [1, 3]);
    }
}
