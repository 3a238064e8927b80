//! How a cluster is laid out: what its operator has asked for, and where each Raft group is.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use crate::model::GroupName;

/// The most members of a cluster in which each holds everything.
const FULL_MEMBERS_MAX: usize = 7;
const MEMBERS_MAX: usize = 64;

/// The settings of `cluster configure`. They are policies of placement, and nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scale {
    /// How many nodes hold each shard, unless all do.
    pub replicas: Option<u8>,
    /// Whether leaders are spread even while every node holds everything.
    pub spreads_leaders: bool,
    /// How many shards there are to be, or 0 if that was never set.
    pub shards: u16,
    /// The bytes a second that all moves together may copy.
    pub move_rate: Option<u64>,
}

layout! { struct Scale { replicas: Option<u8>, spreads_leaders: bool, shards: u16, move_rate: Option<u64> } }

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScaleChange {
    pub replicas: Option<Option<u8>>,
    pub spreads_leaders: Option<bool>,
    pub shards: Option<u16>,
    pub move_rate: Option<Option<u64>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaAssignments {
    /// The catalog's voters. Every other member follows it as a learner.
    pub catalog: ReplicaAssignment,
    pub shards: Vec<ReplicaAssignment>,
}

layout! { struct ReplicaAssignments { catalog: ReplicaAssignment, shards: Vec<ReplicaAssignment> } }

/// The nodes that hold one Raft group's replicas.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaAssignment {
    /// The revision of the member list in which `phases` last changed.
    pub revision: u64,
    /// The nodes that run a replica, which go through the same phases as a cluster's members.
    pub phases: BTreeMap<u64, MemberPhase>,
    /// Former replicas, which keep their files until the group has committed a configuration
    /// without them.
    pub retired: BTreeSet<u64>,
    /// The node that is to lead whenever it can.
    pub leader: Option<u64>,
}

layout! {
    struct ReplicaAssignment { revision: u64, phases: BTreeMap<u64, MemberPhase>, retired: BTreeSet<u64>, leader: Option<u64> }
}

/// A member's phase. It only ever advances, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemberPhase {
    /// It is catching up, and has no vote.
    Joining,
    /// It has a vote in each Raft group, or is about to.
    #[default]
    Active,
    /// It is giving up its votes.
    Leaving,
}

layout! { enum MemberPhase { 0 => Joining, 1 => Active, 2 => Leaving } }

impl Scale {
    pub(super) fn members_max(&self) -> usize {
        if self.replicas.is_some() { MEMBERS_MAX } else { FULL_MEMBERS_MAX }
    }

    /// Whether each of so many members is to lead a share of the shards.
    pub fn spreads(&self, nodes: usize) -> bool {
        self.spreads_leaders || self.replicas_among(nodes) < nodes
    }

    /// How many of so many nodes hold each shard.
    pub(crate) fn replicas_among(&self, nodes: usize) -> usize {
        self.replicas.map_or(nodes, |replicas| nodes.min(replicas.into()))
    }
}

impl ReplicaAssignments {
    pub(crate) fn get(&self, group: GroupName) -> Option<&ReplicaAssignment> {
        match group {
            GroupName::Catalog => Some(&self.catalog),
            GroupName::Shard(shard) => self.shards.get(usize::from(shard.0)),
        }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &ReplicaAssignment> + Clone {
        [&self.catalog].into_iter().chain(&self.shards)
    }

    pub(super) fn all_mut(&mut self) -> impl Iterator<Item = &mut ReplicaAssignment> {
        [&mut self.catalog].into_iter().chain(&mut self.shards)
    }

    /// Sets `revision` on each assignment whose phases differ from those in `before`.
    pub(super) fn revise(&mut self, before: &Self, revision: u64) {
        let mut earlier = before.all();
        for assignment in self.all_mut() {
            if earlier.next().is_none_or(|previous| previous.phases != assignment.phases) {
                assignment.revision = revision;
            }
        }
    }
}

impl ReplicaAssignment {
    pub(crate) fn in_phase(&self, phase: MemberPhase) -> impl Iterator<Item = u64> + Clone {
        self.phases.iter().filter(move |(_, current)| **current == phase).map(|(id, _)| *id)
    }

    /// Whether a node may have files of it.
    pub(crate) fn lists(&self, id: u64) -> bool {
        self.phases.contains_key(&id) || self.retired.contains(&id)
    }
}
