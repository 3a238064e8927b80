//! What the catalog's leader changes next, on the way to the layout that the settings call for.

use std::collections::{BTreeMap, BTreeSet};

use super::members::Members;
use super::placement::{self, Conditions, Site};
use super::scale::{MemberPhase, ReplicaAssignment, ReplicaAssignments};
use super::view::{Cluster, Outlook};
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
    catalog: BTreeSet<u64>,
    shards: Vec<BTreeSet<u64>>,
    leaders: Vec<Option<u64>>,
}

/// The nodes that may hold replicas.
fn sites(cluster: &Cluster<'_>, members: &Members) -> Vec<Site> {
    // A move can usually wait for a node that is down, but not while the operator waits for a
    // member to leave.
    let is_urgent = members.nodes.values().any(|member| member.phase == MemberPhase::Leaving);
    let eligible = members.nodes.iter().filter(|(id, member)| match member.phase {
        MemberPhase::Joining => {
            members.assignments.all().any(|assignment| assignment.phases.contains_key(id))
        }
        phase => phase == MemberPhase::Active,
    });
    let is_up = |id| !is_urgent || cluster.is_up(id);
    eligible
        .map(|(&node_id, member)| Site {
            node_id,
            zone: member.zone.clone(),
            is_up: is_up(node_id),
        })
        .collect()
}

fn targets(
    sites: &[Site],
    assignments: &[ReplicaAssignment],
    replicas: usize,
) -> Vec<BTreeSet<u64>> {
    placement::after(assignments, &placement::moves(sites, assignments, replicas))
}

impl PlacementPlan {
    fn new(sites: Vec<Site>, replicas: usize, assignments: &ReplicaAssignments) -> Self {
        let catalog =
            targets(&sites, std::slice::from_ref(&assignments.catalog), replicas).remove(0);
        let shards = targets(&sites, &assignments.shards, replicas);
        let before: Vec<_> =
            assignments.shards.iter().map(|assignment| assignment.leader).collect();
        Self { leaders: placement::leaders(&shards, &before), sites, replicas, catalog, shards }
    }
}

impl Balancer {
    /// The next member list, if anything is ready to change.
    pub fn next(&mut self, cluster: &Cluster<'_>) -> Option<Members> {
        let members = &*cluster.members();
        if members.revision
            > cluster.log.catalog().members.as_ref().map_or(0, |stored| stored.revision)
        {
            // A salvage has lost the catalog's newest member list, so write it again.
            return Some(members.clone());
        }
        add_shards(cluster, members).or_else(|| self.next_assignments(cluster, members))
    }

    fn next_assignments(&mut self, cluster: &Cluster<'_>, members: &Members) -> Option<Members> {
        let (sites, before) = (sites(cluster, members), &members.assignments);
        let replicas = members.scale.replicas_among(sites.len());
        self.plan.take_if(|plan| {
            (&plan.sites, plan.replicas, plan.shards.len())
                != (&sites, replicas, before.shards.len())
        });
        let plan = self.plan.get_or_insert_with(|| PlacementPlan::new(sites, replicas, before));

        let (mut assignments, mut arrivals, mut moves) =
            (before.clone(), BTreeMap::<u64, usize>::new(), 0);
        let cramped = std::cell::Cell::new(None);
        for id in
            before.shards.iter().flat_map(|assignment| assignment.in_phase(MemberPhase::Joining))
        {
            *arrivals.entry(id).or_default() += 1;
        }
        let shards = (0..)
            .map(|id| GroupName::Shard(ShardId(id)))
            .zip(assignments.shards.iter_mut().zip(&plan.shards));
        for (group, (assignment, target)) in
            [(GroupName::Catalog, (&mut assignments.catalog, &plan.catalog))]
                .into_iter()
                .chain(shards)
        {
            let group_status = cluster
                .group_status(group)
                .filter(|status| status.configuration.revision >= assignment.revision);
            let is_on_target =
                group_status.as_ref().is_some_and(|status| status.configuration.voters == *target)
                    && assignment.phases.keys().eq(target)
                    && assignment.retired.is_empty();
            let missing =
                target.iter().filter(|id| assignment.phases.get(id) != Some(&MemberPhase::Active));
            moves += missing.count().max((!is_on_target).into());
            let Some(group_status) = &group_status else { continue };
            let repairs = |id: &u64| {
                cluster
                    .leader_table
                    .heartbeat(*id)
                    .is_some_and(|heartbeat| heartbeat.repairing.contains(&group))
            };
            let bytes = match group {
                GroupName::Shard(id) => cluster
                    .shards
                    .statuses()
                    .nth(id.0.into())
                    .flatten()
                    .map_or(0, |status| status.held_bytes),
                GroupName::Catalog => 0,
            };
            let holders: Vec<_> = assignment.phases.keys().copied().collect();
            let arrival = assignment.step(&Conditions {
                target,
                replicas,
                group_status,
                is_ready: &|id| cluster.leader_table.is_ready(id, group),
                is_dismissed: &|id| members.phase(id) == Some(MemberPhase::Leaving),
                is_needed: &|id| {
                    cluster.is_up(id) && holders.iter().any(|other| *other != id && repairs(other))
                },
                has_room: &|id| {
                    let count = arrivals.get(&id).map_or(1, |arriving| arriving + 1);
                    // Assumes that the replicas already moving to the node are of the same size.
                    let fits = cluster.disk.has_room(id, bytes * count as u64);
                    if !fits {
                        cramped.set(Some(id));
                    }
                    cluster.is_up(id) && count <= ARRIVALS_MAX && fits
                },
            });
            if let Some(id) = arrival {
                *arrivals.entry(id).or_default() += 1;
            }
        }
        // A former voter of the catalog stays on as a learner, so it is never retired.
        assignments.catalog.retired.clear();
        for (assignment, leader) in assignments.shards.iter_mut().zip(&plan.leaders) {
            assignment.prefer(*leader);
            assignment.leader.take_if(|_| !members.spreads_leaders());
        }

        let mut next = members.clone();
        let in_sync = cluster
            .group_status(GroupName::Catalog)
            .map(|status| status.in_sync)
            .unwrap_or_default();
        for (&id, member) in &members.nodes {
            match member.phase {
                MemberPhase::Joining
                    if in_sync.contains(&id)
                        && cluster.leader_table.is_ready(id, GroupName::Catalog) =>
                {
                    next.nodes.entry(id).and_modify(|member| member.phase = MemberPhase::Active);
                }
                MemberPhase::Leaving
                    if !before
                        .all()
                        .chain(assignments.all())
                        .any(|assignment| assignment.lists(id))
                        && !members.is_planned_on(id) =>
                {
                    next.retire(id)
                }
                _ => {}
            }
        }
        next.assignments = assignments;
        let has_changed = next != *members;
        self.outlook = Outlook {
            revision: members.revision,
            moves: moves.max(has_changed.into()),
            cramped: cramped.get(),
        };
        has_changed
            .then(|| members.revised(|list| *list = Members { revision: list.revision, ..next }))
    }
}

/// Plans new shards, or puts them in force once their first voters have made their logs. None runs
/// before that, so a voter that has lost its log since can never take itself for new.
fn add_shards(cluster: &Cluster<'_>, members: &Members) -> Option<Members> {
    let (count, wanted) = (members.shards, members.scale.shards);
    if members.planned.is_empty() {
        let is_fit = |(id, member): (&u64, &super::members::Member)| {
            member.phase == MemberPhase::Active && cluster.is_up(*id)
        };
        if wanted <= count || !members.nodes.iter().all(is_fit) {
            return None;
        }
        let (sites, mut all) = (sites(cluster, members), members.assignments.shards.clone());
        all.resize(wanted.into(), ReplicaAssignment::default());
        let planned = targets(&sites, &all, members.scale.replicas_among(sites.len()))
            .split_off(count.into());
        return Some(members.revised(|next| next.planned = planned));
    }
    let total = count + members.planned.len() as u16;
    let mut awaited = members.planned.iter().flatten().filter(|id| match members.phase(**id) {
        Some(MemberPhase::Leaving) => cluster.is_up(**id),
        phase => phase == Some(MemberPhase::Active),
    });
    awaited.all(|id| cluster.report(*id).is_some_and(|report| report.bootstrapped >= total)).then(
        || {
            members.revised(|next| {
                let assignment = |voters: BTreeSet<u64>| {
                    let phases = voters.into_iter().filter(|id| members.nodes.contains_key(id));
                    ReplicaAssignment {
                        phases: phases.map(|id| (id, MemberPhase::Active)).collect(),
                        ..ReplicaAssignment::default()
                    }
                };
                let new = std::mem::take(&mut next.planned).into_iter().map(assignment);
                next.assignments.shards.extend(new);
                next.shards = total;
            })
        },
    )
}
