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

/// The nodes among `sites` that each group belongs on, with `replicas` replicas after the fewest
/// moves.
pub fn targets(
    sites: &[Site],
    assignments: &[ReplicaAssignment],
    replicas: usize,
) -> Vec<BTreeSet<u64>> {
    let zone = |(at, site): (usize, &Site)| {
        sites.iter().position(|other| other.zone.is_some() && other.zone == site.zone).unwrap_or(at)
    };
    let costs = |assignment: &ReplicaAssignment| {
        let cost = |site: &Site| match assignment.phases.get(&site.node_id) {
            Some(MemberPhase::Joining) => Some(ARRIVING),
            Some(MemberPhase::Active) => Some(HELD),
            Some(MemberPhase::Leaving) | None => site.is_up.then_some(COPIED),
        };
        sites.iter().map(cost).collect()
    };
    let problem = FlowProblem {
        zones: sites.iter().enumerate().map(zone).collect(),
        costs: assignments.iter().map(costs).collect(),
    };
    let node_ids = |chosen: &BTreeSet<usize>| chosen.iter().map(|at| sites[*at].node_id).collect();
    problem.solve(replicas).iter().map(node_ids).collect()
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
