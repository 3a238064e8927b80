//! Runs the history of each seed, with all the clients. A broken promise panics.

use std::cell::RefCell;
use std::pin::Pin;

use futures_lite::FutureExt;
use mortarmq_shards::sim::workload::{AGED, CAPPED, GROUPS};
use mortarmq_shards::sim::{EventCounts, History};
use parking_lot::Mutex;

use super::census::census;
use super::cluster::{Cluster, poll};
use super::poller::{self, SOURCE, TARGET};
use super::socket::reconnecting;
use super::{consumer, operator, producer, restarts, streamer};

/// What the first seeds must reach between them.
const REACHED: &str = "\
    power cut, stopped as planned, extended, wiped, bit flipped, file lost, damaged on several nodes, salvaged, \
    messages given up, clock stepped, topic deleted, refused at its quota, cumulative ACK, \
    slow links, went on without a minority, stopped by its disk, deduplicated, redriven, \
    figures added up, ordered delivery, called in a shared group, scheduled, scheduled again, \
    read held, record batches, offset commits, cancelled, node added, node removed, \
    dead node removed, forced a new cluster, backup restored, taken dead letter, \
    deleted by its handle, replica deleted, ended compacted, RPC link lost, \
    lost a shard's leader, ended spread, ended with more shards, ended on nine nodes";

/// In the first, a node stops with a full disk. In the second, a stand-in is asked for a change that
/// its catalog has, and the shards do not. In the third, a connection closes while its publishes are
/// bounced.
const RARE_SEEDS: [u64; 3] = [621, 2043, 4414];

pub type ClientFuture<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

fn run(seed: u64) -> EventCounts {
    let (mut history, world) = History::new(seed);
    let (cluster, leases, mut has_spread) = (&Cluster::new(world), &RefCell::default(), false);
    // The history goes on until these have ended.
    let mut working: Vec<ClientFuture<'_>> = vec![
        reconnecting(async || operator::meddle(cluster).await).boxed_local(),
        reconnecting(async || operator::back_up(cluster).await).boxed_local(),
        reconnecting(async || poller::set_up(cluster, leases).await).boxed_local(),
        producer::produce(cluster, 1).boxed_local(),
        producer::produce(cluster, 2).boxed_local(),
        producer::fill_lasting(cluster, AGED).boxed_local(),
        producer::fill_lasting(cluster, CAPPED).boxed_local(),
        producer::fill_and_delete(cluster).boxed_local(),
        producer::keep_keys(cluster).boxed_local(),
        producer::schedule(cluster).boxed_local(),
        streamer::stream(cluster, 1).boxed_local(),
        streamer::stream(cluster, 2).boxed_local(),
    ];
    if history.recruits {
        working.push(reconnecting(async || operator::recruit(cluster).await).boxed_local());
    }
    if history.spreads {
        let arrange = async move || operator::arrange(cluster, &mut has_spread).await;
        working.push(reconnecting(arrange).boxed_local());
    }
    let mut standing = vec![reconnecting(async || operator::attend(cluster).await).boxed_local()];
    for &group in GROUPS.iter().chain(&GROUPS[1..]) {
        standing.push(
            reconnecting(async move || consumer::consume(cluster, group).await).boxed_local(),
        );
    }
    for queue in [SOURCE, TARGET, SOURCE] {
        standing.extend([
            reconnecting(async move || poller::receive(cluster, queue, leases).await).boxed_local(),
            reconnecting(async || poller::send_and_settle(cluster, leases).await).boxed_local(),
        ]);
    }
    loop {
        history.step(&mut cluster.world());
        cluster.serve(|| {
            for clients in [&mut working, &mut standing] {
                clients.retain_mut(|client| poll(client.as_mut()).is_pending());
            }
        });
        let is_done = working.is_empty() && (cluster.is_ruined() || leases.borrow().is_idle());
        if let Some(tally) = history.check(&mut cluster.world(), is_done) {
            return tally;
        }
    }
}

/// Runs seeds on every CPU, and adds up what happened.
pub fn run_all(
    seeds: impl Iterator<Item = u64> + Send,
    run: fn(u64) -> EventCounts,
) -> EventCounts {
    let (seeds, results) = (Mutex::new(seeds), Mutex::new((EventCounts::new(), Vec::new())));
    let next = || seeds.lock().next();
    let work = || {
        for seed in std::iter::from_fn(next) {
            let (tally, (total, failed)) =
                (std::panic::catch_unwind(|| run(seed)), &mut *results.lock());
            if tally.is_err() {
                eprintln!(
                    "seed {seed} failed; replay it with `scripts/simulate.sh {seed} {}`",
                    seed + 1
                );
                failed.push(seed);
            }
            for (what, count) in tally.into_iter().flatten() {
                *total.entry(what).or_default() += count;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let (total, failed) = results.into_inner();
    println!("{total:#?}");
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
    total
}

#[test]
fn no_fault_breaks_a_promise() {
    let total = run_all((0..500).chain(RARE_SEEDS), run);
    for what in REACHED.split(", ") {
        assert!(total.contains_key(what), "no run had {what}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        assert_eq!(run(seed), run(seed));
    }
}

/// A single seed also prints its faults and the nodes' logs.
#[test]
#[ignore = "scripts/simulate.sh runs it, with its arguments in SIMULATE"]
fn simulate() {
    let arguments = std::env::var("SIMULATE").unwrap_or_default();
    let numbers: Result<Vec<u64>, _> =
        arguments.trim_start_matches("--census").split_whitespace().map(str::parse).collect();
    let Ok(&[first, end]) = numbers.as_deref() else {
        panic!("usage: simulate.sh FIRST_SEED END_SEED, or simulate.sh --census NODES SHARDS");
    };
    if arguments.starts_with("--census") {
        return println!("{:#?}", census(first, end as u16));
    } else if end == first + 1 {
        tracing_subscriber::fmt().without_time().with_target(false).init();
    }
    run_all(first..end, run);
    run_all(first..first + (end - first).div_ceil(50), restarts::run);
}
