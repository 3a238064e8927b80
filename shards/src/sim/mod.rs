//! A deterministic simulator: the real shard, catalog, replication and log code, on a simulated
//! clock, network and disk. One seed replays one history exactly, and a broken promise panics.

mod clients;
mod consumer;
mod faults;
mod network;
mod node;
mod operator;
mod oracle;
mod producer;

use std::collections::BTreeMap;

use self::clients::{Client, Line};
use self::consumer::{Consumer, GROUPS};
use self::faults::Faults;
use self::network::Network;
use self::node::Node;
use self::operator::Operator;
use self::oracle::Oracle;
use self::producer::Producer;
use crate::health::Tier;
use crate::time::Now;

const STEP_MS: u64 = 10;
const FAULTS_MS: u64 = 8000;
/// How long the cluster gets to recover and finish the work, once the faults have stopped.
const RECOVERY_MS: u64 = 90_000;
const SHARDS: u16 = 2;
const PARTITIONS: u16 = 3;
const TOPIC: &str = "t";

/// What happened in a run, by kind. Equal seeds give equal counts.
pub type Tally = BTreeMap<&'static str, u64>;

struct World {
    rng: fastrand::Rng,
    ms: u64,
    nodes: Vec<Node>,
    network: Network,
    oracle: Oracle,
    /// Whether faults still happen, and clients still misbehave.
    stormy: bool,
    tally: Tally,
}

impl World {
    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn one_in(&mut self, odds: u64) -> bool {
        self.rng.u64(..odds) == 0
    }

    fn step_nodes(&mut self) {
        for at in 0..self.nodes.len() {
            let now =
                Now { uptime_us: self.ms * 1000, unix_us: 1_800_000_000_000_000 + self.ms * 1000 };
            if let Err(error) = self.nodes[at].step(now, &mut self.network, &mut self.rng) {
                assert!(
                    matches!(error, mortarmq_storage::Error::Io { .. }),
                    "node {}: {error}",
                    at + 1
                );
                self.count("stopped by its disk");
                self.crash(at);
            }
        }
    }

    fn crash(&mut self, at: usize) {
        self.nodes[at].power_cut(self.ms + self.rng.u64(..2500));
        self.network.reset(at as u64 + 1, self.ms);
    }

    fn has_recovered(&self) -> bool {
        self.nodes.iter().all(|node| node.health.tier == Tier::Healthy && node.is_whole())
            && self.oracle.is_drained()
            && oracle::have_converged(&self.nodes)
    }
}

/// Runs one history.
pub fn run(seed: u64) -> Tally {
    let mut rng = fastrand::Rng::with_seed(seed);
    let voters: Vec<u64> = (1..=[3, 3, 3, 3, 3, 3, 1, 5][rng.usize(..8)]).collect();
    let nodes = voters.iter().map(|id| Node::found(*id, voters.clone(), &mut rng)).collect();
    let (mut faults, network) = (Faults::new(&mut rng), Network::default());
    let mut world = World {
        rng,
        ms: 0,
        nodes,
        network,
        oracle: Oracle::default(),
        stormy: true,
        tally: Tally::new(),
    };
    let mut clients: Vec<Box<dyn Client>> =
        vec![Box::new(Operator::default()), Box::new(Producer::new(1)), Box::new(Producer::new(2))];
    clients.extend(
        GROUPS
            .iter()
            .chain(&GROUPS[1..])
            .map(|group| Box::new(Consumer::new(group)) as Box<dyn Client>),
    );
    let mut lines: Vec<_> = (0..clients.len()).map(Line::new).collect();
    loop {
        world.ms += STEP_MS;
        if world.stormy {
            faults.inject(&mut world);
        }
        if world.stormy && world.ms >= FAULTS_MS {
            world.stormy = false;
            faults::heal(&mut world);
        }
        world.step_nodes();
        for (client, line) in clients.iter_mut().zip(&mut lines) {
            line.step(&mut **client, &mut world);
        }
        if world.ms.is_multiple_of(20 * STEP_MS) {
            oracle::check_replicas(&world.nodes);
            if !world.stormy
                && clients.iter().all(|client| client.is_done())
                && world.has_recovered()
                && world.oracle.is_stored(&mut world.nodes)
            {
                break;
            }
        }
        assert!(
            world.ms < FAULTS_MS + RECOVERY_MS,
            "no recovery: {}",
            oracle::describe(&world.nodes)
        );
    }
    world.tally.insert("simulated ms", world.ms);
    world.tally
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_fault_breaks_a_promise() {
        let mut total = Tally::new();
        for seed in 0..500 {
            let tally = std::panic::catch_unwind(|| run(seed))
                .unwrap_or_else(|_| panic!("seed {seed} failed"));
            tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
        }
        for what in [
            "power cut",
            "wiped",
            "bit flipped",
            "stopped by its disk",
            "deduplicated",
            "redriven",
            "ordered delivery",
        ] {
            assert!(total.contains_key(what), "no run had {what}: {total:?}");
        }
    }

    #[test]
    fn a_seed_replays_exactly() {
        (0..5).for_each(|seed| assert_eq!(run(seed), run(seed)));
    }
}
