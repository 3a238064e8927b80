//! Breaks a minority and leaves it broken, to see that the rest go on.

use std::collections::{BTreeMap, BTreeSet};

use super::node::Node;
use super::world::World;
use crate::model::GroupName;

/// How long the others get to notice, and to commit a few messages.
const PATIENCE_MS: u64 = 30_000;
/// Receipts count only after this long, by when a broken leader has stopped giving them.
const NOTICE_MS: u64 = 700;
const RECEIPTS: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ailment {
    Dead,
    Isolated,
    /// One of the node's disks stalls, on the leader and on as many followers as may fail.
    Stalled,
    FilesVanish,
    /// Every link is so slow that some entries take longer to arrive than the election timeout.
    SlowLinks,
}

#[derive(Debug)]
pub struct Limp {
    ailment: Ailment,
    broken: Vec<usize>,
    since_ms: u64,
    receipts: u64,
    terms: BTreeMap<GroupName, u64>,
}

impl Limp {
    /// Every node must be healthy.
    pub fn begin(world: &mut World) -> Self {
        use Ailment::{Dead, FilesVanish, Isolated, SlowLinks, Stalled};
        let (count, leader) = (world.nodes.len(), world.leader());
        let mut broken: Vec<_> = (0..count).collect();
        world.rng.shuffle(&mut broken);
        if world.rng.u8(..4) > 0 {
            broken.sort_by_key(|at| Some(*at) != leader);
        }
        broken.truncate((world.members().scale.replicas_among(count) - 1) / 2);
        let ailment =
            [Dead, Isolated, Stalled, Stalled, FilesVanish, SlowLinks][world.rng.usize(..6)];
        for &at in &broken {
            let logs: Vec<_> = world.nodes[at].disks.values().collect();
            // The catalog's disk comes first, and may be the only one.
            let disk = logs[world.rng.usize(usize::from(logs.len() > 1)..logs.len())].clone();
            match ailment {
                Dead => {
                    world.nodes[at].power_cut(u64::MAX);
                    world.network.calls.reset(world.nodes[at].id);
                }
                Isolated => world.network.isolate(world.nodes[at].id, world.last_id),
                Stalled => disk.set_faults(|faults| faults.stalled = true),
                // Only where no other copy of anything may be damaged already.
                FilesVanish if world.may_wipe => {
                    disk.names().iter().for_each(|name| disk.lose(name))
                }
                FilesVanish => disk.set_faults(|faults| faults.fail_next_write = true),
                SlowLinks => world.network.bytes_per_ms = Some(2),
            }
        }
        Self { ailment, broken, since_ms: world.ms, receipts: 0, terms: terms(world) }
    }

    /// Whether the cluster has shown that it still makes progress.
    pub fn is_over(&mut self, world: &mut World) -> bool {
        let receipts = world.tally.get("receipt").copied().unwrap_or(0);
        if world.ms - self.since_ms < NOTICE_MS {
            self.receipts = receipts;
        }
        assert!(
            world.ms - self.since_ms < PATIENCE_MS,
            "no progress: {self:?}\n{}",
            world.describe()
        );
        if receipts < self.receipts + RECEIPTS {
            return false;
        }
        if self.ailment == Ailment::SlowLinks {
            assert_eq!(terms(world), self.terms, "slow links caused an election");
            world.count("slow links");
        }
        self.broken.iter().for_each(|at| world.nodes[*at].paused_until_ms = 0);
        world.count("went on without a minority");
        true
    }
}

/// Each Raft group's highest term on any node, since the nodes that hold a group can change.
fn terms(world: &World) -> BTreeMap<GroupName, u64> {
    let replicas = world.nodes.iter().flat_map(Node::replicas);
    let ascending: BTreeSet<_> = replicas.map(|(group, replica)| (group, replica.term())).collect();
    ascending.into_iter().collect()
}
