//! What goes wrong, and when.

use super::calls::End;
use super::damage::DamagePlan;
use super::world::World;

pub const HOUR_MS: i64 = 3_600_000;

pub struct FaultPlan {
    /// A fault starts at one step in this many.
    odds: u64,
    pub damage: DamagePlan,
    steps_clocks: bool,
}

impl FaultPlan {
    pub fn new(nodes: usize, rng: &mut fastrand::Rng) -> Self {
        let (odds, damage) = ([25, 50, 100][rng.usize(..3)], DamagePlan::choose(nodes, rng));
        Self { odds, damage, steps_clocks: rng.bool() }
    }

    pub fn inject(&mut self, world: &mut World) {
        if !world.one_in(self.odds) {
            return;
        }
        let (count, leader) = (world.nodes.len(), world.leader());
        let at = leader.filter(|_| world.rng.bool()).unwrap_or_else(|| world.rng.usize(..count));
        let (id, other) = (world.nodes[at].id, world.nodes[world.rng.usize(..count)].id);
        let Some(disk) = world.rng.choice(world.nodes[at].disks.values()).cloned() else { return };
        let what = match world.rng.u8(..30) {
            0..3 => {
                world.crash(at);
                "power cut"
            }
            3 => {
                (0..count).for_each(|at| world.crash(at));
                "power cut everywhere"
            }
            4 | 5 => {
                world.network.isolate(id, world.last_id + 2);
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
            13 => {
                world.network.bytes_per_ms = Some(world.rng.u64(2..40));
                "links slowed"
            }
            14 | 15 if self.steps_clocks => {
                let skew_ms = [0, 0, 400, -HOUR_MS, HOUR_MS, 2 * HOUR_MS][world.rng.usize(..6)];
                let all = world.rng.bool();
                let stepped =
                    world.nodes.iter_mut().enumerate().filter(|(index, _)| all || *index == at);
                stepped.for_each(|(_, node)| node.skew_ms = skew_ms);
                world.clocks_differed |= skew_ms != 0;
                "clock stepped"
            }
            24 | 25 => {
                world.nodes[at].begin_stop(world.ms);
                "told to stop"
            }
            26 => {
                world.network.heal();
                "network healed"
            }
            27 => {
                disk.set_faults(|faults| faults.hold_next_read = true);
                "read held"
            }
            // With nobody else to lead meanwhile, the same node is likely to be elected again.
            28 if world.rng.bool() => {
                for disk in world.nodes[at].disks.values() {
                    disk.set_faults(|faults| faults.hold_next_read = true);
                }
                for node in &world.nodes {
                    world.network.isolate(node.id, world.last_id + 2);
                }
                "reads held, and all isolated"
            }
            29 => {
                world.network.calls.hang_up(End::RpcClient, id, other);
                "RPC link lost"
            }
            17..22 if let Some(what) = self.damage.strike(world, at) => what,
            _ => {
                heal(world);
                "healed"
            }
        };
        tracing::info!(ms = world.ms, node = id, "fault: {what}");
        world.count(what);
    }
}

pub fn heal(world: &mut World) {
    world.network.heal();
    for disk in world.nodes.iter().flat_map(|node| node.disks.values()) {
        disk.set_faults(|faults| *faults = Default::default());
    }
}
