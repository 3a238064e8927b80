//! One seed's history: a storm of faults, then a broken minority, and then a calm in which all the
//! work must get done.

use super::damage::DamagePlan;
use super::faults::{self, FaultPlan};
use super::limp::Limp;
use super::node::Node;
use super::settings::{FAULTS_MS, RECOVERY_MS, SHARDS, STEP_MS};
use super::world::{EventCounts, RunPhase, World};
use crate::stored::superblock::Superblock;

/// How often the operator of a ruined cluster looks for what to salvage.
const SALVAGE_MS: u64 = 7000;
/// How long a node may take to notice that its files were changed.
const NOTICING_MS: u64 = 2200;

pub struct History {
    /// Whether an operator is to change the members, and how they share the shards.
    pub recruits: bool,
    pub spreads: bool,
    faults: FaultPlan,
    limp: Option<Limp>,
    skipped_ms: u64,
}

impl History {
    pub fn new(seed: u64) -> (Self, World) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let spreads = rng.u8(..5) < 2;
        let sizes = if spreads { [3, 3, 3, 3, 4, 5, 6, 9] } else { [3, 3, 3, 3, 3, 3, 1, 5] };
        let founders = sizes[rng.usize(..8)];
        let faults = FaultPlan::new(founders, &mut rng);
        let mut world = World::new(founders, rng);
        let is_sound = matches!(faults.damage, DamagePlan::None);
        if spreads {
            world.copies = 3;
        }
        world.fewest = if is_sound { 1 } else { world.copies };
        world.may_wipe = matches!(faults.damage, DamagePlan::Wipes(_) | DamagePlan::None);
        let recruits = world.rng.bool() || is_sound;
        (Self { recruits, spreads, faults, limp: None, skipped_ms: 0 }, world)
    }

    pub fn step(&mut self, world: &mut World) {
        if world.is_stormy() {
            self.faults.inject(world);
        }
        world.step();
    }

    /// Checks the nodes, now and then. Once the history is over, returns what happened in it.
    pub fn check(&mut self, world: &mut World, clients_are_done: bool) -> Option<EventCounts> {
        if !world.ms.is_multiple_of(20 * STEP_MS) {
            return None;
        }
        world.note_topics();
        world.oracle.check_replicas(&world.nodes, world.ms);
        self.advance(world);
        if world.oracle.is_ruined && world.ms == FAULTS_MS + 1000 {
            force_if_stuck(world);
        }
        if world.ms.is_multiple_of(SALVAGE_MS) {
            if world.oracle.is_ruined {
                salvage(world);
                force_if_stuck(world);
            }
            if world.oracle.is_ruined || !world.is_stormy() {
                salvage_topics(world);
            }
        }
        let is_calm = world.is_calm();
        let unfinished = match () {
            () if !is_calm || !world.is_healthy() => "not healthy",
            () if !clients_are_done => "a client waits",
            () if !world.oracle.is_drained() => "not drained",
            () if let Some(lack) = world.oracle.unconverged(&world.nodes) => lack,
            () if !world.oracle.is_stored(&mut world.nodes, true) => "not repaired",
            () => return Some(self.tally(world)),
        };
        // A salvage can lose the record of the clock. Then a wall clock
        // that goes back during a stop of all members can delay a retry by as much.
        let is_unrecorded = world.oracle.time_is_lost && world.oracle.is_ruined;
        if is_calm
            && is_unrecorded
            && self.skipped_ms == 0
            && world.ms > FAULTS_MS + RECOVERY_MS / 3
        {
            self.skipped_ms = 12 * faults::HOUR_MS as u64;
            world.ms += self.skipped_ms;
        }
        let is_late = world.ms - self.skipped_ms > FAULTS_MS + RECOVERY_MS;
        assert!(!is_late, "{unfinished} after {:?}: {}", self.faults.damage, world.describe());
        None
    }

    /// Moves on to the next phase, if this one is over.
    fn advance(&mut self, world: &mut World) {
        let phase = world.phase;
        world.phase = match phase {
            RunPhase::Storm if world.ms >= FAULTS_MS => RunPhase::Lull,
            RunPhase::Lull if world.ms < FAULTS_MS + NOTICING_MS => return,
            RunPhase::Lull if world.nodes.len() < 3 || world.oracle.is_ruined => {
                RunPhase::Calm(world.ms)
            }
            RunPhase::Lull
                if world.is_healthy()
                    && world.oracle.is_set_up
                    && world.oracle.is_stored(&mut world.nodes, false) =>
            {
                (self.limp, world.phase) = (Some(Limp::begin(world)), RunPhase::Limping);
                return;
            }
            _ if self.limp.take_if(|limp| limp.is_over(world)).is_some() => {
                RunPhase::Calm(world.ms)
            }
            _ => return,
        };
        faults::heal(world);
    }

    fn tally(&self, world: &World) -> EventCounts {
        let (first, count) = (&world.nodes[0], world.nodes.len());
        let is_compacted =
            first.shards().any(|(.., shard)| shard.state().layers != Default::default());
        let ends = [
            ("ended compacted", is_compacted),
            ("ended spread", first.members().spreads_leaders()),
            ("ended with more shards", first.shard_count() > SHARDS),
            ("ended on nine nodes", count == 9),
        ];
        let mut tally = world.tally.clone();
        tally.extend(ends.into_iter().filter_map(|(what, is_so)| is_so.then_some((what, 1))));
        tally.insert("simulated ms", world.ms - self.skipped_ms);
        tally
    }
}

/// Does what the runbook says about a loss that the cluster cannot repair.
fn salvage(world: &mut World) {
    let is_stuck = |node: &Node| node.replicas().any(|(_, replica)| replica.is_rejoining());
    let stuck: Vec<_> = (0..world.nodes.len()).filter(|at| is_stuck(&world.nodes[*at])).collect();
    if let Some(at) = world.rng.choice(stuck) {
        world.count("salvaged");
        world.crash(at);
        world.nodes[at].salvage = true;
    }
}

/// Has the operator give up the messages that no node has intact. Even one node's damage leads
/// to that, if a power cut tore the only other copy. None of them may have had a receipt.
fn salvage_topics(world: &mut World) {
    for (node, (_, catalog)) in world.nodes.iter().filter_map(|node| Some((node, node.catalog()?)))
    {
        let damaged = node.replicas().flat_map(|(_, replica)| replica.damage_beyond_repair());
        let states = || node.shards().map(|(.., shard)| shard.state());
        let topic = |stream| states().filter_map(move |state| state.topic_of(stream));
        let named =
            damaged.flat_map(|range| topic(range.stream)).filter_map(|id| catalog.topics.get(&id));
        world.hopeless.extend(named.map(|topic| topic.route.name.to_string()));
    }
}

/// Forces a new cluster if this one is stuck: a salvage can lose the entries that changed the
/// configuration, and leave a log whose voters are gone. Now and then the operator also gives up
/// early.
fn force_if_stuck(world: &mut World) {
    let is_late = world.ms > FAULTS_MS + RECOVERY_MS / 2
        && world.nodes.iter().any(|node| node.superblock.revision() > 0);
    if world.is_stormy()
        || world.is_healthy()
        || world.nodes.len() == 1
        || !(is_late || world.one_in(4))
    {
        return;
    }
    let at = world.leader().unwrap_or_else(|| world.rng.usize(..world.nodes.len()));
    (0..world.nodes.len()).for_each(|at| world.crash(at));
    let mut node = world.nodes.swap_remove(at);
    node.superblock = Superblock::new(node.id, vec![node.id], node.superblock.phase);
    (node.force, world.network) = (true, Default::default());
    tracing::info!(ms = world.ms, node = node.id, "forced");
    world.nodes = vec![node];
    world.count("forced a new cluster");
}
