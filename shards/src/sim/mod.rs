//! A deterministic simulator: the real shard, catalog, replication and log code, on a simulated
//! clock, network and disk. One seed replays one history exactly, and a broken promise panics.

mod archivist;
mod arranger;
mod calls;
mod census;
mod clients;
mod consumer;
mod damage;
mod faults;
mod keeper;
mod limp;
mod network;
mod node;
mod operator;
mod oracle;
mod planner;
mod poller;
mod process;
mod producer;
mod recruiter;
mod replica_slot;
mod slot;
mod streamer;
mod tenant;

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_storage::Error;

use self::archivist::Archivist;
use self::arranger::Arranger;
pub use self::census::census;
use self::clients::{Client, Line};
use self::consumer::{Consumer, GROUPS};
use self::damage::Damage;
use self::faults::Faults;
use self::keeper::Keeper;
use self::limp::Limp;
use self::network::Network;
use self::node::Node;
use self::operator::Operator;
use self::oracle::Oracle;
use self::planner::Planner;
use self::poller::Poller;
use self::producer::Producer;
use self::recruiter::Recruiter;
use self::streamer::Streamer;
use self::tenant::Tenant;
use crate::model::{GroupName, Tier};
use crate::replica::Replica;

const STEP_MS: u64 = 10;
const FAULTS_MS: u64 = 8000;
/// How long the cluster gets to recover and finish the work, once the faults have stopped.
const RECOVERY_MS: u64 = 90_000;
/// How often the operator of a ruined cluster looks for what to salvage.
const SALVAGE_MS: u64 = 7000;
/// How long a node may take to notice that its files were changed.
const NOTICING_MS: u64 = 2200;
/// How many shards a cluster starts with.
const SHARDS: u16 = 2;
const PARTITIONS: u16 = 3;
const TOPIC: &str = "t";

/// What happened in a run, by kind. Equal seeds give equal counts.
pub type Tally = BTreeMap<&'static str, u64>;

/// What a run is doing.
enum Phase {
    /// Faults happen, and clients misbehave.
    Storm,
    /// Until every node is healthy again.
    Lull,
    Limping(Limp),
    /// Until all the work is done.
    Calm,
}

struct World {
    rng: fastrand::Rng,
    ms: u64,
    /// The members, and any removed node that has not heard so yet.
    nodes: Vec<Node>,
    /// How many nodes formed the cluster, and the last id that has been given out.
    founders: usize,
    last_id: u64,
    /// The members never become fewer than this.
    fewest: usize,
    /// `--replicas` never falls below this.
    copies: usize,
    /// The nodes that have been spread, and so may have RPC links.
    callers: BTreeSet<u64>,
    /// The last node that was told to leave.
    leaver: Option<u64>,
    network: Network,
    oracle: Oracle,
    phase: Phase,
    /// The highest index that any node has applied, for each Raft group.
    applied: BTreeMap<GroupName, u64>,
    /// Whether no copy of anything is damaged, so that a node can safely lose all its files.
    may_wipe: bool,
    clocks_differed: bool,
    /// The topics that the operator is to salvage.
    hopeless: BTreeSet<String>,
    tally: Tally,
}

impl World {
    fn new(founders: usize, mut rng: fastrand::Rng) -> Self {
        let voters: Vec<_> = (1..=founders as u64).collect();
        let spreads_leaders = rng.u8(..3) > 0;
        Self {
            nodes: voters
                .iter()
                .map(|id| Node::found(*id, voters.clone(), spreads_leaders, &mut rng))
                .collect(),
            rng,
            ms: 0,
            leaver: None,
            founders,
            last_id: founders as u64,
            fewest: founders,
            copies: founders,
            callers: BTreeSet::new(),
            network: Network::default(),
            oracle: Oracle::default(),
            phase: Phase::Storm,
            applied: BTreeMap::new(),
            may_wipe: false,
            clocks_differed: false,
            hopeless: BTreeSet::new(),
            tally: Tally::new(),
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn one_in(&mut self, odds: u64) -> bool {
        self.rng.u64(..odds) == 0
    }

    fn is_stormy(&self) -> bool {
        matches!(self.phase, Phase::Storm)
    }

    fn wants_messages(&self) -> bool {
        matches!(self.phase, Phase::Storm | Phase::Limping(_))
    }

    fn step_nodes(&mut self) {
        recruiter::start_and_stop_nodes(self);
        for at in 0..self.nodes.len() {
            let _node = tracing::info_span!("node", id = self.nodes[at].id, ms = self.ms).entered();
            self.link(at);
            if let Err(error) =
                self.nodes[at].step(self.ms, &self.callers, &mut self.network, &mut self.rng)
            {
                tracing::error!("{error}");
                let must_salvage = matches!(error, Error::Corrupt(_)) && self.oracle.is_ruined;
                let is_sick = matches!(error, Error::Io { .. } | Error::Changed { .. });
                assert!(must_salvage || is_sick, "node {}: {error}", self.nodes[at].id);
                self.count(if must_salvage { "salvaged" } else { "stopped by its disk" });
                self.crash(at);
                self.nodes[at].salvage |= must_salvage;
            }
            for (group, replica) in self.nodes[at].replicas() {
                let most = self.applied.entry(group).or_default();
                *most = replica.applied().max(*most);
            }
            self.oracle.doubtful.extend(self.nodes[at].doubtful.drain(..));
            for group in std::mem::take(&mut self.nodes[at].deleted) {
                arranger::check_deletion(self, self.nodes[at].id, group);
                self.count("replica deleted");
            }
        }
        if self.clocks_differed {
            self.watch_clocks();
        }
    }

    fn watch_clocks(&mut self) {
        // Any majority must have a voter that has kept the time.
        let keeps_time = |shard| {
            let replicas =
                || self.nodes.iter().filter_map(|node| Some((node.id, node.replica(shard)?)));
            let is_covered = |(_, replica): (u64, &Replica)| {
                let keepers = replicas()
                    .filter(|(id, other)| replica.is_voter(*id) && other.clock.is_shared());
                keepers.count() > (1..=self.last_id).filter(|id| replica.is_voter(*id)).count() / 2
            };
            replicas().next().is_some() && replicas().all(is_covered)
        };
        let mut shards =
            self.applied.keys().copied().filter(|group| *group != GroupName::Catalog).peekable();
        self.oracle.time_is_lost =
            self.oracle.time_is_lost || shards.peek().is_none() || !shards.all(keeps_time);
    }

    fn link(&mut self, at: usize) {
        for peer in (0..self.nodes.len()).filter(|peer| *peer != at) {
            let [node, other] = self.nodes.get_disjoint_mut([at, peer]).expect("they differ");
            let is_heard =
                other.running().is_some() && !self.network.cut.contains(&(other.id, node.id));
            if is_heard && other.revision() > node.revision() {
                node.learn(other.members());
            }
            let is_linked = is_heard && !node.has_removed(other.id);
            node.link(other.id, is_linked.then_some(other.incarnation));
            let is_open = is_linked && !self.network.cut.contains(&(node.id, other.id));
            if is_open && node.running().is_some() && self.rng.u8(..8) == 0 {
                self.network.calls.dial(node.id, other.id);
                self.callers.extend([node.id, other.id]);
            }
        }
    }

    fn crash(&mut self, at: usize) {
        self.nodes[at].power_cut(self.ms + self.rng.u64(..2500));
        self.network.reset(self.nodes[at].id, self.ms);
    }

    fn wipe(&mut self, at: usize) {
        self.crash(at);
        self.nodes[at].disks.clear();
    }

    fn is_healthy(&self) -> bool {
        self.nodes.iter().all(|node| node.health.tier == Tier::Healthy && node.is_whole())
            && recruiter::is_at_rest(self)
    }

    /// Does what the runbook says about a loss that the cluster cannot repair.
    fn salvage(&mut self) {
        let is_stuck = |node: &Node| node.replicas().any(|(_, replica)| replica.is_rejoining());
        let stuck: Vec<_> = (0..self.nodes.len()).filter(|at| is_stuck(&self.nodes[*at])).collect();
        if let Some(at) = self.rng.choice(stuck) {
            self.count("salvaged");
            self.crash(at);
            self.nodes[at].salvage = true;
        }
    }

    /// Has the operator give up the messages that no node has intact. Even one node's damage leads
    /// to that, if a power cut tore the only other copy. None of them may have had a receipt.
    fn salvage_topics(&mut self) {
        for (node, (_, catalog)) in
            self.nodes.iter().filter_map(|node| Some((node, node.catalog()?)))
        {
            let damaged = node.replicas().flat_map(|(_, replica)| replica.damage_beyond_repair());
            let states = || node.shards().map(|(.., shard)| shard.state());
            let topic = |stream| states().filter_map(move |state| state.topic_of(stream));
            let named = damaged
                .flat_map(|range| topic(range.stream))
                .filter_map(|id| catalog.topics.get(&id));
            self.hopeless.extend(named.map(|topic| topic.route.name.to_string()));
        }
    }

    /// Moves on to the next phase, if this one is over.
    fn advance(&mut self) {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Calm) {
            Phase::Storm if self.ms >= FAULTS_MS => Phase::Lull,
            Phase::Lull if self.ms < FAULTS_MS + NOTICING_MS => return self.phase = Phase::Lull,
            Phase::Lull if self.nodes.len() < 3 || self.oracle.is_ruined => Phase::Calm,
            Phase::Lull
                if self.is_healthy()
                    && self.oracle.is_set_up
                    && self.oracle.is_stored(&mut self.nodes, false) =>
            {
                return self.phase = Phase::Limping(Limp::begin(self));
            }
            Phase::Limping(mut limp) => match limp.is_over(self) {
                true => Phase::Calm,
                false => return self.phase = Phase::Limping(limp),
            },
            same => return self.phase = same,
        };
        faults::heal(self);
    }
}

/// Runs one history.
pub fn run(seed: u64) -> Tally {
    let mut rng = fastrand::Rng::with_seed(seed);
    let spreads = rng.u8(..5) < 2;
    let sizes = if spreads { [3, 3, 3, 3, 4, 5, 6, 9] } else { [3, 3, 3, 3, 3, 3, 1, 5] };
    let founders = sizes[rng.usize(..8)];
    let mut faults = Faults::new(founders, &mut rng);
    let mut world = World::new(founders, rng);
    let is_sound = matches!(faults.damage, Damage::None);
    if spreads {
        world.copies = if is_sound && world.rng.bool() { 1 } else { 3 };
    }
    world.fewest = if is_sound { 1 } else { world.copies };
    world.may_wipe = matches!(faults.damage, Damage::Wipes(_) | Damage::None);
    let mut clients: Vec<Box<dyn Client>> = vec![
        Box::new(Operator::default()),
        Box::new(Producer::new(1)),
        Box::new(Producer::new(2)),
        Box::new(Tenant::steady()),
        Box::new(Tenant::restless()),
        Box::new(Tenant::capped()),
        Box::new(Planner::default()),
        Box::new(Streamer::new(1)),
        Box::new(Streamer::new(2)),
        Box::new(Recruiter::new(world.rng.bool() || is_sound)),
        Box::new(Arranger::new(spreads)),
        Box::new(Archivist::default()),
        Box::new(Keeper::default()),
        Box::new(Poller::default()),
        Box::new(Poller::default()),
    ];
    let consumers = GROUPS.iter().chain(&GROUPS[1..]).map(|group| Consumer::new(group));
    clients.extend(consumers.map(|consumer| Box::new(consumer) as Box<dyn Client>));
    let mut lines: Vec<_> = (0..clients.len()).map(Line::new).collect();
    let mut skipped_ms = 0;
    loop {
        world.ms += STEP_MS;
        if world.is_stormy() {
            faults.inject(&mut world);
        }
        world.step_nodes();
        for (client, line) in clients.iter_mut().zip(&mut lines) {
            line.step(&mut **client, &mut world);
        }
        if !world.ms.is_multiple_of(20 * STEP_MS) {
            continue;
        }
        world.oracle.check_replicas(&world.nodes, world.ms);
        world.advance();
        if world.oracle.is_ruined && world.ms == FAULTS_MS + 1000 {
            recruiter::force_if_stuck(&mut world);
        }
        if world.ms.is_multiple_of(SALVAGE_MS) {
            if world.oracle.is_ruined {
                world.salvage();
                recruiter::force_if_stuck(&mut world);
            }
            if world.oracle.is_ruined || !world.is_stormy() {
                world.salvage_topics();
            }
        }
        let is_calm = matches!(world.phase, Phase::Calm);
        let unfinished = match () {
            () if !is_calm || !world.is_healthy() => "not healthy",
            () if !clients.iter().all(|client| client.is_done()) => "a client waits",
            () if !world.oracle.is_drained() => "not drained",
            () if let Some(lack) = world.oracle.unconverged(&world.nodes) => lack,
            () if !world.oracle.is_stored(&mut world.nodes, true) => "not repaired",
            () => break,
        };
        // A salvage can lose the record of the clock. Then a wall clock
        // that goes back during a stop of all members can delay a retry by as much.
        let is_unrecorded = world.oracle.time_is_lost && world.oracle.is_ruined;
        if is_calm && is_unrecorded && skipped_ms == 0 && world.ms > FAULTS_MS + RECOVERY_MS / 3 {
            skipped_ms = 12 * faults::HOUR_MS as u64;
            world.ms += skipped_ms;
        }
        let is_late = world.ms - skipped_ms > FAULTS_MS + RECOVERY_MS;
        assert!(
            !is_late,
            "{unfinished} after {:?}: {}",
            faults.damage,
            oracle::describe(&world.nodes)
        );
    }
    let (first, count) = (&world.nodes[0], world.nodes.len());
    let is_compacted = first.shards().any(|(.., shard)| !shard.state().layers.parts().0.is_empty());
    let ends = [
        ("ended compacted", is_compacted),
        ("ended spread", first.members().spreads_leaders()),
        ("ended with more shards", first.shard_count() > SHARDS),
        ("ended on nine nodes", count == 9),
    ];
    ends.into_iter().filter(|(_, is_so)| *is_so).for_each(|(what, _)| world.count(what));
    world.tally.insert("simulated ms", world.ms - skipped_ms);
    world.tally
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_fault_breaks_a_promise() {
        let mut total = Tally::new();
        // The last ones have faults that meet only once in thousands of runs.
        for seed in (0..500).chain([1758, 3431, 3804, 5356, 12_687, 18_671, 58_332, 67_206, 76_878])
        {
            let tally = std::panic::catch_unwind(|| run(seed))
                .unwrap_or_else(|_| panic!("seed {seed} failed"));
            for (what, count) in tally {
                *total.entry(what).or_default() += count;
            }
        }
        for what in [
            "power cut",
            "wiped",
            "bit flipped",
            "file lost",
            "damaged on several nodes",
            "salvaged",
            "messages given up",
            "clock stepped",
            "topic deleted",
            "refused at its quota",
            "cumulative ACK",
            "slow links",
            "went on without a minority",
            "stopped by its disk",
            "deduplicated",
            "redriven",
            "ordered delivery",
            "called in a shared group",
            "scheduled",
            "scheduled again",
            "read held",
            "record batches",
            "offset commits",
            "cancelled",
            "node added",
            "node removed",
            "dead node removed",
            "forced a new cluster",
            "backup restored",
            "taken dead letter",
            "deleted by its handle",
            "replica deleted",
            "ended compacted",
            "RPC link lost",
            "lost a shard's leader",
            "ended spread",
            "ended with more shards",
            "ended on nine nodes",
        ] {
            assert!(total.contains_key(what), "no run had {what}: {total:?}");
        }
    }

    #[test]
    fn a_seed_replays_exactly() {
        (0..5).for_each(|seed| assert_eq!(run(seed), run(seed)));
    }
}
