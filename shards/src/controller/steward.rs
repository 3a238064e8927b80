//! What the catalog's leader changes next, on the way to the layout that the settings call for.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::Cluster;
use crate::model::placement::{self, Conditions, Site};
use crate::model::{GroupName, MemberPhase, Members, Place, Places, ShardId};

/// How many replicas a node copies at once.
const ARRIVALS_MAX: usize = 4;

/// What was left to do when the list had some revision.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outlook {
    pub revision: u64,
    pub moves: usize,
    /// A node that lacks the room for a replica.
    pub cramped: Option<u64>,
}

#[derive(Default)]
pub struct Steward {
    /// It stands for as long as what it was made for does, so that moves are seen through.
    plan: Option<Plan>,
    pub outlook: Outlook,
}

struct Plan {
    sites: Vec<Site>,
    replicas: usize,
    catalog: BTreeSet<u64>,
    shards: Vec<BTreeSet<u64>>,
    leaders: Vec<Option<u64>>,
}

/// The nodes that may hold replicas.
fn sites(cluster: &Cluster<'_>, members: &Members, places: &Places) -> Vec<Site> {
    // Mostly a move can wait for a node that is down. Not so if the operator waits for it.
    let is_urgent = members.nodes.values().any(|own| own.phase == MemberPhase::Leaving);
    let eligible = members.nodes.iter().filter(|(id, own)| match own.phase {
        MemberPhase::Joining => places.all().any(|place| place.seats.contains_key(id)),
        phase => phase == MemberPhase::Active,
    });
    let is_up = |id| !is_urgent || cluster.is_up(id);
    eligible
        .map(|(&node_id, own)| Site { node_id, zone: own.zone.clone(), is_up: is_up(node_id) })
        .collect()
}

fn targets(sites: &[Site], places: &[Place], replicas: usize) -> Vec<BTreeSet<u64>> {
    placement::after(places, &placement::moves(sites, places, replicas))
}

impl Plan {
    fn new(sites: Vec<Site>, replicas: usize, places: &Places) -> Self {
        let catalog = targets(&sites, std::slice::from_ref(&places.catalog), replicas).remove(0);
        let shards = targets(&sites, &places.shards, replicas);
        let before: Vec<_> = places.shards.iter().map(|own| own.leader).collect();
        Self { leaders: placement::leaders(&shards, &before), sites, replicas, catalog, shards }
    }
}

impl Steward {
    /// The next list, if anything is ready to change.
    pub fn next(&mut self, cluster: &Cluster<'_>) -> Option<Members> {
        let members = cluster.members();
        if members.revision > cluster.log.catalog().members.as_ref().map_or(0, |own| own.revision) {
            // A salvage has lost it.
            return Some(members.clone());
        }
        add_shards(cluster, members).or_else(|| match &members.places {
            Some(places) => self.next_places(cluster, members, places),
            None => cluster.next_step(),
        })
    }

    fn next_places(
        &mut self,
        cluster: &Cluster<'_>,
        members: &Members,
        before: &Places,
    ) -> Option<Members> {
        let sites = sites(cluster, members, before);
        let replicas = members.scale.replicas_among(sites.len());
        self.plan.take_if(|own| {
            (&own.sites, own.replicas, own.shards.len()) != (&sites, replicas, before.shards.len())
        });
        let plan = self.plan.get_or_insert_with(|| Plan::new(sites, replicas, before));

        let (mut places, mut arrivals, mut moves) =
            (before.clone(), BTreeMap::<u64, usize>::new(), 0);
        let cramped = std::cell::Cell::new(None);
        for id in before.shards.iter().flat_map(|own| own.in_phase(MemberPhase::Joining)) {
            *arrivals.entry(id).or_default() += 1;
        }
        let shards = (0..)
            .map(|id| GroupName::Shard(ShardId(id)))
            .zip(places.shards.iter_mut().zip(&plan.shards));
        for (group, (place, target)) in
            [(GroupName::Catalog, (&mut places.catalog, &plan.catalog))].into_iter().chain(shards)
        {
            let seating = cluster.seating(group).filter(|own| own.seats.revision >= place.revision);
            let is_there = seating.as_ref().is_some_and(|own| own.seats.voters == *target)
                && place.seats.keys().eq(target)
                && place.retired.is_empty();
            let missing =
                target.iter().filter(|id| place.seats.get(id) != Some(&MemberPhase::Active));
            moves += missing.count().max((!is_there).into());
            let Some(seating) = &seating else { continue };
            let repairs = |id: &u64| {
                cluster.survey.digest(*id).is_some_and(|own| own.repairing.contains(&group))
            };
            let bytes = match group {
                GroupName::Shard(id) => cluster
                    .shards
                    .statuses()
                    .nth(id.0.into())
                    .flatten()
                    .map_or(0, |own| own.held_bytes),
                GroupName::Catalog => 0,
            };
            let holders: Vec<_> = place.seats.keys().copied().collect();
            let arrival = place.step(&Conditions {
                target,
                replicas,
                seating,
                is_ready: &|id| cluster.survey.is_ready(id, group),
                is_dismissed: &|id| members.phase(id) == Some(MemberPhase::Leaving),
                is_needed: &|id| {
                    cluster.is_up(id) && holders.iter().any(|other| *other != id && repairs(other))
                },
                has_room: &|id| {
                    let count = arrivals.get(&id).map_or(1, |own| own + 1);
                    // Those that are on their way are taken to be of the same size.
                    let fits = cluster.disk.has_room(id, bytes * count as u64);
                    if !fits {
                        cramped.set(Some(id));
                    }
                    cluster.is_up(id) && count <= ARRIVALS_MAX && fits
                },
            });
            arrival.into_iter().for_each(|id| *arrivals.entry(id).or_default() += 1);
        }
        // A voter of the catalog goes on as its learner.
        places.catalog.retired.clear();
        places
            .shards
            .iter_mut()
            .zip(&plan.leaders)
            .for_each(|(place, leader)| place.prefer(*leader));

        let mut next = members.clone();
        let in_sync =
            cluster.seating(GroupName::Catalog).map(|own| own.in_sync).unwrap_or_default();
        for (&id, member) in &members.nodes {
            match member.phase {
                MemberPhase::Joining
                    if in_sync.contains(&id) && cluster.survey.is_ready(id, GroupName::Catalog) =>
                {
                    next.nodes.entry(id).and_modify(|own| own.phase = MemberPhase::Active);
                }
                MemberPhase::Leaving
                    if !before.all().chain(places.all()).any(|own| own.lists(id))
                        && !members.is_planned_on(id) =>
                {
                    next.retire(id)
                }
                _ => {}
            }
        }
        let is_whole =
            moves == 0 && members.nodes.values().all(|own| own.phase == MemberPhase::Active);
        next.places = Some(places).filter(|_| members.wants_spread() || !is_whole);
        let has_changed = next != *members;
        self.outlook = Outlook {
            revision: members.revision,
            moves: moves.max(has_changed.into()),
            cramped: cramped.get(),
        };
        has_changed
            .then(|| members.revised(|own| *own = Members { revision: own.revision, ..next }))
    }
}

/// Plans new shards, or puts them in force once their first voters have made their logs. None runs
/// before that, so a voter that has lost its log since can never take itself for new.
fn add_shards(cluster: &Cluster<'_>, members: &Members) -> Option<Members> {
    let (count, wanted) = (members.shards, members.scale.shards);
    if members.planned.is_empty() {
        let is_fit = |(id, own): (&u64, &crate::model::Member)| {
            own.phase == MemberPhase::Active && cluster.is_up(*id)
        };
        if wanted <= count || !members.nodes.iter().all(is_fit) {
            return None;
        }
        let planned = match &members.places {
            Some(places) => {
                let (sites, mut all) = (sites(cluster, members, places), places.shards.clone());
                all.resize(wanted.into(), Place::default());
                targets(&sites, &all, members.scale.replicas_among(sites.len()))
                    .split_off(count.into())
            }
            None => vec![members.nodes.keys().copied().collect(); (wanted - count).into()],
        };
        return Some(members.revised(|next| next.planned = planned));
    }
    let total = count + members.planned.len() as u16;
    let mut awaited = members.planned.iter().flatten().filter(|id| match members.phase(**id) {
        Some(MemberPhase::Leaving) => cluster.is_up(**id),
        phase => phase == Some(MemberPhase::Active),
    });
    awaited.all(|id| cluster.report(*id).is_some_and(|own| own.founded >= total)).then(|| {
        members.revised(|next| {
            let place = |voters: BTreeSet<u64>| {
                let seats = voters.into_iter().filter(|id| members.nodes.contains_key(id));
                Place {
                    seats: seats.map(|id| (id, MemberPhase::Active)).collect(),
                    ..Place::default()
                }
            };
            let new = std::mem::take(&mut next.planned).into_iter().map(place);
            if let Some(places) = &mut next.places {
                places.shards.extend(new);
            }
            next.shards = total;
        })
    })
}
