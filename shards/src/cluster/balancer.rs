//! What the catalog's leader changes next, on the way to the layout that the settings call for.

use std::cell::Cell;
use std::collections::BTreeSet;

use super::members::{Member, Members};
use super::placement::{self, Conditions, Site};
use super::scale::MemberPhase::{Active, Joining, Leaving};
use super::scale::{ReplicaAssignment, ReplicaAssignments};
use super::view::{ClusterView, Outlook};
use crate::model::{GroupName, ShardId};

/// How many replicas a node copies at once.
const ARRIVALS_MAX: usize = 4;

#[derive(Default)]
pub struct Balancer {
    /// Kept until the sites or the number of replicas or shards change, so that moves get finished.
    plan: Option<PlacementPlan>,
    pub outlook: Outlook,
}

struct PlacementPlan {
    sites: Vec<Site>,
    replicas: usize,
    /// The nodes that the catalog belongs on, and then those of each shard.
    targets: Vec<BTreeSet<u64>>,
    /// By shard.
    leaders: Vec<Option<u64>>,
}

impl PlacementPlan {
    fn new(sites: Vec<Site>, replicas: usize, before: &ReplicaAssignments) -> Self {
        let mut targets =
            placement::targets(&sites, std::slice::from_ref(&before.catalog), replicas);
        targets.extend(placement::targets(&sites, &before.shards, replicas));
        let leaders: Vec<_> = before.shards.iter().map(|assignment| assignment.leader).collect();
        Self { leaders: placement::leaders(&targets[1..], &leaders), sites, replicas, targets }
    }

    /// Takes each Raft group one step towards its nodes, if it is ready for one.
    fn step(&self, cluster: &ClusterView<'_>, members: &Members) -> (ReplicaAssignments, Outlook) {
        let (mut assignments, leader_table) =
            (members.assignments.clone(), &cluster.agent.leader_table);
        let (mut arrivals, mut moves, cramped) =
            (Vec::from_iter(members.arrivals()), 0, Cell::new(None));
        let shards = (0..).map(ShardId).map(GroupName::Shard);
        let groups = [GroupName::Catalog].into_iter().chain(shards).zip(&self.targets);
        for ((group, target), assignment) in groups.zip(assignments.all_mut()) {
            let status = cluster.group_status(group);
            let status =
                status.filter(|status| status.configuration.revision >= assignment.revision);
            let is_on_target =
                status.as_ref().is_some_and(|status| status.configuration.voters == *target)
                    && assignment.phases.keys().eq(target)
                    && assignment.retired.is_empty();
            let missing = target.iter().filter(|id| assignment.phases.get(id) != Some(&Active));
            moves += missing.count().max((!is_on_target).into());
            let Some(group_status) = &status else { continue };
            let bytes = match group {
                GroupName::Shard(id) => {
                    cluster.shards.status(id).map_or(0, |status| status.held_bytes)
                }
                GroupName::Catalog => 0,
            };
            let holders = assignment.phases.keys().copied();
            let repairing: Vec<_> =
                holders.filter(|id| leader_table.is_repairing(*id, group)).collect();
            let arrival = assignment.step(&Conditions {
                target,
                replicas: self.replicas,
                group_status,
                is_ready: &|id| leader_table.is_ready(id, group),
                is_dismissed: &|id| members.phase(id) == Some(Leaving),
                is_needed: &|id| cluster.is_up(id) && repairing.iter().any(|other| *other != id),
                has_room: &|id| {
                    let count = 1 + arrivals.iter().filter(|to| **to == id).count();
                    // Assumes that the replicas already moving to the node are of the same size.
                    let fits = cluster.agent.disk.has_room(id, bytes * count as u64);
                    if !fits {
                        cramped.set(Some(id));
                    }
                    cluster.is_up(id) && count <= ARRIVALS_MAX && fits
                },
            });
            arrivals.extend(arrival);
        }
        // A former voter of the catalog stays on as a learner, so it is never retired.
        assignments.catalog.retired.clear();
        for (assignment, leader) in assignments.shards.iter_mut().zip(&self.leaders) {
            assignment.prefer(*leader);
            assignment.leader.take_if(|_| !members.spreads_leaders());
        }
        (assignments, Outlook { revision: members.revision, moves, cramped: cramped.get() })
    }
}

impl Balancer {
    /// The next member list, if anything is ready to change.
    pub fn next(&mut self, cluster: &ClusterView<'_>) -> Option<Members> {
        let (members, stored) = (&*cluster.members(), &cluster.log.catalog().members);
        if members.revision > stored.as_ref().map_or(0, |stored| stored.revision) {
            // A salvage has lost the catalog's newest member list, so write it again.
            return Some(members.clone());
        }
        let with_shards = match members.planned.is_empty() {
            true => plan_shards(cluster, members),
            false => start_shards(cluster, members),
        };
        with_shards.or_else(|| self.next_assignments(cluster, members))
    }

    fn next_assignments(
        &mut self,
        cluster: &ClusterView<'_>,
        members: &Members,
    ) -> Option<Members> {
        let (sites, before) = (sites(cluster, members), &members.assignments);
        let replicas = members.scale.replicas_among(sites.len());
        let inputs = (&sites, replicas, before.shards.len());
        self.plan.take_if(|plan| (&plan.sites, plan.replicas, plan.leaders.len()) != inputs);
        let plan = self.plan.get_or_insert_with(|| PlacementPlan::new(sites, replicas, before));
        let mut next = members.clone();
        (next.assignments, self.outlook) = plan.step(cluster, members);

        let catalog = cluster.group_status(GroupName::Catalog);
        for (&id, member) in &members.nodes {
            let has_caught_up = catalog.as_ref().is_some_and(|status| status.in_sync.contains(&id))
                && cluster.agent.leader_table.is_ready(id, GroupName::Catalog);
            let is_in_use = members.is_planned_on(id)
                || before
                    .all()
                    .chain(next.assignments.all())
                    .any(|assignment| assignment.lists(id));
            if member.phase == Joining && has_caught_up {
                next.nodes.insert(id, Member { phase: Active, ..member.clone() });
            } else if member.phase == Leaving && !is_in_use {
                next.retire(id);
            }
        }
        if next == *members {
            return None;
        }
        self.outlook.moves = self.outlook.moves.max(1);
        Some(members.revised(|list| *list = Members { revision: list.revision, ..next }))
    }
}

/// The nodes that may hold replicas.
fn sites(cluster: &ClusterView<'_>, members: &Members) -> Vec<Site> {
    // A move can usually wait for a node that is down, but not while the operator waits for a
    // member to leave.
    let is_urgent = members.nodes.values().any(|member| member.phase == Leaving);
    let eligible = members.nodes.iter().filter(|(id, member)| match member.phase {
        Joining => members.assignments.all().any(|assignment| assignment.phases.contains_key(id)),
        phase => phase == Active,
    });
    let site = |(&node_id, member): (&u64, &Member)| {
        let is_up = !is_urgent || cluster.is_up(node_id);
        Site { node_id, zone: member.zone.clone(), is_up }
    };
    eligible.map(site).collect()
}

/// Chooses the first voters of the shards that the operator has asked for.
fn plan_shards(cluster: &ClusterView<'_>, members: &Members) -> Option<Members> {
    let is_fit = |(id, member): (&u64, &Member)| member.phase == Active && cluster.is_up(*id);
    if members.scale.shards <= members.shards || !members.nodes.iter().all(is_fit) {
        return None;
    }
    let (sites, mut all) = (sites(cluster, members), members.assignments.shards.clone());
    all.resize(members.scale.shards.into(), ReplicaAssignment::default());
    let mut targets = placement::targets(&sites, &all, members.scale.replicas_among(sites.len()));
    Some(members.revised(|next| next.planned = targets.split_off(members.shards.into())))
}

/// Puts the planned shards in force once their first voters have made their logs. None runs before
/// that, so a voter that has lost its log since can never take itself for new.
fn start_shards(cluster: &ClusterView<'_>, members: &Members) -> Option<Members> {
    let total = members.shards + members.planned.len() as u16;
    let mut awaited = members.planned.iter().flatten().filter(|id| match members.phase(**id) {
        Some(Leaving) => cluster.is_up(**id),
        phase => phase == Some(Active),
    });
    if !awaited.all(|id| cluster.report(*id).is_some_and(|report| report.bootstrapped >= total)) {
        return None;
    }
    Some(members.revised(|next| {
        for voters in std::mem::take(&mut next.planned) {
            let remaining = voters.into_iter().filter(|id| members.nodes.contains_key(id));
            let phases = remaining.map(|id| (id, Active)).collect();
            next.assignments.shards.push(ReplicaAssignment { phases, ..Default::default() });
        }
        next.shards = total;
    }))
}
