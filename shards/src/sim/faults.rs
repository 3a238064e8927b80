//! What goes wrong, and when.

use mortarmq_storage::disk::SimDisk;

use super::World;
use crate::health::Role;

pub struct Faults {
    /// A fault starts at one step in this many.
    odds: u64,
    /// Stored data is lost either by wiping nodes in turn, or by flipping bits on one node. More
    /// than that could take every copy of an entry, which no cluster survives.
    flips_on: Option<usize>,
    wiped: Option<usize>,
}

impl Faults {
    pub fn new(rng: &mut fastrand::Rng) -> Self {
        Self {
            odds: [25, 50, 100][rng.usize(..3)],
            flips_on: rng.bool().then(|| rng.usize(..3)),
            wiped: None,
        }
    }

    pub fn inject(&mut self, world: &mut World) {
        self.wiped.take_if(|at| world.nodes[*at].is_whole());
        if !world.one_in(self.odds) {
            return;
        }
        let (count, leader) = (
            world.nodes.len(),
            world.nodes.iter().position(|node| node.health.role == Role::Leader),
        );
        let at = leader.filter(|_| world.rng.bool()).unwrap_or_else(|| world.rng.usize(..count));
        let (id, other) = (at as u64 + 1, world.rng.u64(1..=count as u64));
        let disk = world.nodes[at].disks[world.rng.usize(..world.nodes[at].disks.len())].clone();
        let what = match world.rng.u8(..22) {
            0..3 => {
                world.crash(at);
                "power cut"
            }
            3 => {
                (0..count).for_each(|at| world.crash(at));
                "power cut everywhere"
            }
            4 | 5 => {
                world
                    .network
                    .cut
                    .extend((1..=count as u64).flat_map(|other| [(id, other), (other, id)]));
                "isolated"
            }
            6 => {
                world.network.cut.insert(if world.rng.bool() { (id, other) } else { (other, id) });
                "cut one way"
            }
            7 => {
                (world.network.max_delay_ms, world.network.loss) =
                    (world.rng.u64(..150), [0, 10, 50][world.rng.usize(..3)]);
                "network degraded"
            }
            8 => {
                world.nodes[at].paused_until_ms = world.ms + world.rng.u64(..2500);
                "frozen"
            }
            9 => {
                disk.set_faults(|faults| faults.stalled = true);
                "disk stalled"
            }
            10 => {
                disk.set_faults(|faults| faults.fail_next_write = true);
                "write failed"
            }
            11 => {
                disk.set_faults(|faults| faults.capacity_bytes = world.rng.u64(..400_000));
                "disk full"
            }
            12 => {
                disk.set_faults(|faults| faults.max_polls = 25);
                "disk slowed"
            }
            13..16 if count > 1 && self.flips_on.is_none() && self.wiped.is_none() => {
                world.crash(at);
                world.nodes[at]
                    .disks
                    .iter_mut()
                    .for_each(|disk| *disk = SimDisk::new(world.rng.u64(..)));
                self.wiped = Some(at);
                "wiped"
            }
            13..16 if count > 1 && self.flips_on.is_some_and(|at| flip(world, at)) => "bit flipped",
            _ => {
                heal(world);
                "healed"
            }
        };
        world.count(what);
    }
}

/// Spares the newest segments: damage that nothing vouches for yet cannot be told from a torn
/// write.
fn flip(world: &mut World, at: usize) -> bool {
    let disk = &world.nodes[at].disks[world.rng.usize(..world.nodes[at].disks.len())];
    let (mut names, others): (Vec<_>, Vec<_>) =
        disk.names().into_iter().partition(|name| name.ends_with(".seg"));
    names.truncate(names.len().saturating_sub(3));
    names.extend(others);
    let Some(name) = world.rng.choice(names) else { return false };
    disk.tamper(&name, |bytes| {
        for block in bytes.chunks_mut(4096).filter(|_| world.rng.u8(..3) == 0).collect::<Vec<_>>() {
            block[world.rng.usize(..300)] ^= 1 << world.rng.u8(..8);
        }
    });
    true
}

pub fn heal(world: &mut World) {
    world.network.cut.clear();
    (world.network.max_delay_ms, world.network.loss) = (0, 0);
    for disk in world.nodes.iter().flat_map(|node| &node.disks) {
        disk.set_faults(|faults| *faults = Default::default());
    }
}
