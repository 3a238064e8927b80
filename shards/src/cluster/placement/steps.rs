//! Takes one Raft group towards its nodes, a replica at a time: add, catch up, promote, remove.
//!
//! A step depends only on the replica assignment and the group's status, so any leader can take the
//! next.

use std::collections::BTreeSet;

use crate::cluster::scale::MemberPhase::{Active, Joining, Leaving};
use crate::cluster::scale::ReplicaAssignment;
use crate::replication::GroupStatus;

pub struct Conditions<'a> {
    /// The nodes that the group belongs on.
    pub target: &'a BTreeSet<u64>,
    pub replicas: usize,
    /// The group's status, once it has followed the assignment so far.
    pub group_status: &'a GroupStatus,
    /// Whether a node could vote in it, even after a restart.
    pub is_ready: &'a dyn Fn(u64) -> bool,
    /// Whether the operator has told a node to leave the cluster.
    pub is_dismissed: &'a dyn Fn(u64) -> bool,
    /// Whether a node may have the last good copy of something.
    pub is_needed: &'a dyn Fn(u64) -> bool,
    /// Whether a node can take on one more copy now.
    pub has_room: &'a dyn Fn(u64) -> bool,
}

impl ReplicaAssignment {
    /// Takes the next step, if the group is ready for one. Returns the node that is to start a
    /// copy.
    pub(crate) fn step(&mut self, on: &Conditions<'_>) -> Option<u64> {
        let Conditions { target, replicas, group_status, .. } = *on;
        let (before, votes) =
            (self.phases.clone(), |id| group_status.configuration.voters.contains(&id));
        let is_healthy = |id| group_status.in_sync.contains(&id) && (on.is_ready)(id);
        self.retired.retain(|id| group_status.configuration.all().any(|node_id| node_id == *id));
        for (&id, phase) in &before {
            match phase {
                Joining if !target.contains(&id) => self.retire(id),
                Joining if is_healthy(id) => _ = self.phases.insert(id, Active),
                Active if !target.contains(&id) && !votes(id) => {
                    _ = self.phases.insert(id, Leaving)
                }
                Leaving if !votes(id) && !(on.is_needed)(id) => self.retire(id),
                _ => {}
            }
        }
        // A leaving replica that cannot give up its vote yet may be waiting for the next one to be
        // added, so it must not block that step.
        let is_going = |id| votes(id) && group_status.margin_without(|other| other == id) >= 0;
        let active: Vec<_> = self.in_phase(Active).collect();
        if self.phases != before
            || self.in_phase(Joining).next().is_some()
            || self.in_phase(Leaving).any(is_going)
            || !active.iter().all(|id| votes(*id))
        {
            return None;
        }
        let (surplus, kept): (Vec<u64>, Vec<u64>) =
            active.iter().partition(|id| !target.contains(id));
        if active.len() > replicas {
            let is_spare = active.iter().filter(|id| is_healthy(**id)).count() > replicas;
            let may_go = |id: &u64| is_spare || !is_healthy(*id) || (on.is_dismissed)(*id);
            let going = surplus.into_iter().filter(may_go).min_by_key(|id| is_healthy(*id));
            self.phases.extend(going.map(|id| (id, Leaving)));
            return None;
        }
        // A group that is short of a healthy replica is not moved merely to balance load.
        let is_urgent = active.len() < replicas || surplus.iter().any(|id| (on.is_dismissed)(*id));
        let is_fit = is_urgent || kept.into_iter().all(is_healthy);
        let next =
            target.iter().copied().find(|id| is_fit && !self.lists(*id) && (on.has_room)(*id))?;
        self.phases.insert(next, Joining);
        Some(next)
    }

    /// Makes `leader` the preferred leader once its replica is active. Until then it prefers the
    /// current one if that is active, or else any active replica.
    pub(crate) fn prefer(&mut self, leader: Option<u64>) {
        let mut all = leader.into_iter().chain(self.leader).chain(self.phases.keys().copied());
        let preferred = all.find(|id| self.phases.get(id) == Some(&Active));
        self.leader = preferred;
    }

    fn retire(&mut self, id: u64) {
        self.phases.remove(&id);
        self.retired.insert(id);
    }
}
