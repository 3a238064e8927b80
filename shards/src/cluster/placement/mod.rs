//! Decides where replicas and leaders belong. Everything here is a pure function.
//!
//! In this order, a placement keeps a group's replicas in different zones, gives the nodes equal
//! shares, and changes as little as it can. So one that is good already is left as it is.

mod flow;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use self::flow::{COPIED, FlowProblem};
pub use self::steps::Conditions;
use super::scale::{MemberPhase, ReplicaAssignment};

/// What it costs to have a replica where one is being copied to, and where one is. Anywhere else
/// it is [`COPIED`].
const ARRIVING: i64 = 0;
const HELD: i64 = 1;

/// A node that may hold replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub node_id: u64,
    /// Without one, it is a zone of its own.
    pub zone: Option<String>,
    /// A node that is down keeps what it has, and is given nothing.
    pub is_up: bool,
}

/// A change to one group. With only one of its ends, it changes the number of replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// The group's index in the list that was given.
    pub group: usize,
    pub from: Option<u64>,
    pub to: Option<u64>,
}

/// The nodes that have a group, or are about to.
fn holders(assignment: &ReplicaAssignment) -> BTreeSet<u64> {
    assignment
        .in_phase(MemberPhase::Active)
        .chain(assignment.in_phase(MemberPhase::Joining))
        .collect()
}

/// The fewest moves that give each group `replicas` replicas, on these nodes alone.
pub fn moves(sites: &[Site], assignments: &[ReplicaAssignment], replicas: usize) -> Vec<Move> {
    let zone = |(at, site): (usize, &Site)| {
        sites.iter().position(|other| other.zone.is_some() && other.zone == site.zone).unwrap_or(at)
    };
    let cost =
        |assignment: &ReplicaAssignment, site: &Site| match assignment.phases.get(&site.node_id) {
            Some(MemberPhase::Joining) => Some(ARRIVING),
            Some(MemberPhase::Active) => Some(HELD),
            Some(MemberPhase::Leaving) | None => site.is_up.then_some(COPIED),
        };
    let problem = FlowProblem {
        zones: sites.iter().enumerate().map(zone).collect(),
        costs: assignments
            .iter()
            .map(|assignment| sites.iter().map(|site| cost(assignment, site)).collect())
            .collect(),
    };
    let mut moves = Vec::new();
    for (group, (assignment, chosen)) in assignments.iter().zip(problem.solve(replicas)).enumerate()
    {
        let (before, after) =
            (holders(assignment), chosen.iter().map(|at| sites[*at].node_id).collect());
        let (mut from, mut to) = (before.difference(&after), after.difference(&before));
        let all = std::iter::repeat_with(|| Move {
            group,
            from: from.next().copied(),
            to: to.next().copied(),
        });
        moves.extend(all.take_while(|next| next.from.or(next.to).is_some()));
    }
    moves
}

/// Each group's holders after the moves.
pub fn after(assignments: &[ReplicaAssignment], moves: &[Move]) -> Vec<BTreeSet<u64>> {
    let mut all: Vec<_> = assignments.iter().map(holders).collect();
    for &Move { group, from, to } in moves {
        all[group].retain(|id| Some(*id) != from);
        all[group].extend(to);
    }
    all
}

/// One of each group's holders to lead it, with equal shares and the fewest changes.
pub fn leaders(holders: &[BTreeSet<u64>], before: &[Option<u64>]) -> Vec<Option<u64>> {
    let nodes = Vec::from_iter(BTreeSet::from_iter(holders.iter().flatten().copied()));
    let costs = |(group_nodes, leader): (&BTreeSet<u64>, &Option<u64>)| {
        let cost = |id: &u64| {
            group_nodes.contains(id).then_some(if Some(*id) == *leader { HELD } else { COPIED })
        };
        nodes.iter().map(cost).collect()
    };
    let problem = FlowProblem {
        zones: (0..nodes.len()).collect(),
        costs: holders.iter().zip(before).map(costs).collect(),
    };
    problem.solve(1).iter().map(|chosen| chosen.first().map(|at| nodes[*at])).collect()
}
