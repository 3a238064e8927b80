use std::collections::BTreeMap;

use super::*;
use crate::replication::{Configuration, GroupStatus};

fn sites(count: u64, zones: u64) -> Vec<Site> {
    let zone = |id: u64| (zones > 0).then(|| (id % zones).to_string());
    (1..=count).map(|node_id| Site { node_id, zone: zone(node_id), is_up: true }).collect()
}

fn assignments(holders: &[BTreeSet<u64>]) -> Vec<ReplicaAssignment> {
    let phases =
        |nodes: &BTreeSet<u64>| nodes.iter().map(|id| (*id, MemberPhase::Active)).collect();
    holders
        .iter()
        .map(|nodes| ReplicaAssignment { phases: phases(nodes), ..ReplicaAssignment::default() })
        .collect()
}

fn scattered(rng: &mut fastrand::Rng, groups: usize, nodes: u64) -> Vec<ReplicaAssignment> {
    let random_nodes = |_| (0..rng.usize(1..6)).map(|_| rng.u64(1..=nodes)).collect();
    assignments(&(0..groups).map(random_nodes).collect::<Vec<_>>())
}

fn spread_of(sites: &[Site], ids: impl Iterator<Item = u64> + Clone) -> usize {
    let loads = sites.iter().map(|site| ids.clone().filter(|id| *id == site.node_id).count());
    loads.clone().max().unwrap() - loads.min().unwrap()
}

/// Pairs that share a zone, pairs that share a node, and copies.
fn score(
    sites: &[Site],
    before: &[ReplicaAssignment],
    after: &[BTreeSet<u64>],
) -> (usize, usize, usize) {
    fn pairs<K: Ord>(keys: impl Iterator<Item = K>) -> usize {
        let mut counts = BTreeMap::<K, usize>::new();
        keys.for_each(|key| *counts.entry(key).or_default() += 1);
        counts.values().map(|count| count * (count - 1) / 2).sum()
    }
    let zone = |id: &u64| sites[*id as usize - 1].zone.clone().ok_or(*id);
    let copies = before
        .iter()
        .zip(after)
        .map(|(assignment, all)| all.iter().filter(|id| !assignment.lists(**id)).count());
    (
        after.iter().map(|nodes| pairs(nodes.iter().map(zone))).sum(),
        pairs(after.iter().flatten()),
        copies.sum(),
    )
}

#[test]
fn any_cluster_ends_even_and_then_stays_as_it_is() {
    for seed in 0..200 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (zones, replicas) = ([0, 3][rng.usize(..2)], [3, 5][rng.usize(..2)]);
        let sites = sites(3 * rng.u64(2..5) + if zones == 0 { rng.u64(..3) } else { 0 }, zones);
        let groups = rng.usize(1..40);
        let before = scattered(rng, groups, 16);
        let after = targets(&sites, &before, replicas);
        assert!(
            after.iter().all(
                |nodes| nodes.len() == replicas && *nodes.last().unwrap() <= sites.len() as u64
            )
        );
        assert!(spread_of(&sites, after.iter().flatten().copied()) <= 1, "seed {seed}");
        let crowded = if (zones, replicas) == (3, 5) { 2 * groups } else { 0 };
        assert_eq!(score(&sites, &before, &after).0, crowded, "seed {seed}");
        assert_eq!(targets(&sites, &assignments(&after), replicas), after, "seed {seed}");

        let leading = leaders(&after, &vec![None; groups]);
        assert!(leading.iter().zip(&after).all(|(leader, nodes)| nodes.contains(&leader.unwrap())));
        assert!(spread_of(&sites, leading.iter().flatten().copied()) <= 1, "seed {seed}");
        assert_eq!(leaders(&after, &leading), leading, "seed {seed}");
    }
}

#[test]
fn no_other_placement_is_better_or_takes_fewer_moves() {
    let sets =
        |bits: u32| (1..=5).filter(|id| bits >> (id - 1) & 1 == 1).collect::<BTreeSet<u64>>();
    let choices: Vec<_> = (0..32u32).filter(|bits| bits.count_ones() == 3).map(sets).collect();
    for seed in 0..100 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (sites, before) = (sites(5, rng.u64(..5)), scattered(rng, 3, 6));
        let all = (0..1000)
            .map(|at| [at % 10, at / 10 % 10, at / 100].map(|choice| choices[choice].clone()));
        let best = all.map(|after| score(&sites, &before, &after)).min().unwrap();
        assert_eq!(score(&sites, &before, &targets(&sites, &before, 3)), best, "seed {seed}");
    }
}

#[test]
fn the_largest_cluster_moves_only_what_a_change_calls_for() {
    let three = assignments(&vec![[1, 2, 3].into(); 256]);
    let mut sites = sites(64, 0);
    let grown = targets(&sites, &three, 3);
    assert_eq!(score(&sites, &three, &grown).2, 61 * 12);
    let even = assignments(&grown);
    sites[63].is_up = false;
    assert_eq!(targets(&sites, &even, 3), grown);
    let evacuated = targets(&sites[..63], &even, 3);
    assert_eq!(score(&sites, &even, &evacuated).2, 12);
    assert!(grown.iter().zip(&evacuated).all(|(old, new)| old.contains(&64) == (old != new)));
}

#[test]
fn a_replica_goes_only_once_its_successor_votes_and_keeps_its_files_until_that_is_committed() {
    let mut assignment = assignments(&[[1, 2, 3].into()]).remove(0);
    let mut step = |voters: &[u64], learners: &[u64], in_sync: &[u64]| {
        let set = |ids: &[u64]| ids.iter().copied().collect();
        let configuration =
            Configuration { revision: 0, voters: set(voters), learners: set(learners) };
        assignment.step(&Conditions {
            target: &[1, 2, 4].into(),
            replicas: 3,
            group_status: &GroupStatus { configuration, in_sync: set(in_sync) },
            is_ready: &|_| true,
            is_dismissed: &|_| false,
            is_needed: &|_| false,
            has_room: &|_| true,
        });
        (
            assignment.phases.get(&3).copied(),
            assignment.phases.get(&4).copied(),
            assignment.retired.len(),
        )
    };
    let [joining, active, leaving] =
        [MemberPhase::Joining, MemberPhase::Active, MemberPhase::Leaving].map(Some);
    assert_eq!(step(&[1, 2, 3], &[], &[1, 3]), (active, None, 0));
    assert_eq!(step(&[1, 2, 3], &[], &[1, 2, 3]), (active, joining, 0));
    assert_eq!(step(&[1, 2, 3], &[4], &[1, 2, 3]), (active, joining, 0));
    assert_eq!(step(&[1, 2, 3], &[4], &[1, 2, 3, 4]), (active, active, 0));
    assert_eq!(step(&[1, 2, 3], &[4], &[1, 2, 3, 4]), (active, active, 0));
    assert_eq!(step(&[1, 2, 3, 4], &[], &[1, 2, 3]), (active, active, 0));
    assert_eq!(step(&[1, 2, 3, 4], &[], &[1, 2, 3, 4]), (leaving, active, 0));
    assert_eq!(step(&[1, 2, 4], &[3], &[1, 2, 3, 4]), (None, active, 1));
    assert_eq!(step(&[1, 2, 4], &[3], &[1, 2, 3, 4]), (None, active, 1));
    assert_eq!(step(&[1, 2, 4], &[], &[1, 2, 4]), (None, active, 0));
}
