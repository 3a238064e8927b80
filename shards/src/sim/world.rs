//! The nodes and the network between them, and what a client may know of those.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_storage::Error;

use super::network::Network;
use super::node::Node;
use super::oracle::Oracle;
use super::settings::STEP_MS;
use crate::cluster::placement::{self, Site};
use crate::cluster::{Member, MemberPhase, Members, Role, Tier};
use crate::model::{GroupName, PartitionId, ShardId};
use crate::replication::Replica;
use crate::stored::encode;
use crate::stored::superblock::Superblock;

const NODES_MAX: usize = 9;
/// How long the costs of an idle cluster are counted for.
const IDLE_S: u64 = 10;

/// What happened in a run, by kind. Equal seeds give equal counts.
pub type EventCounts = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, Default)]
pub enum RunPhase {
    /// Faults happen, and clients misbehave.
    #[default]
    Storm,
    /// Until every node is healthy again.
    Lull,
    /// A minority is broken, and the rest must go on.
    Limping,
    /// From this time, until all the work is done.
    Calm(u64),
}

/// A change of members, with the id of the node.
pub enum Recruitment {
    Add(u64),
    Remove(u64),
}

#[derive(Default)]
pub struct World {
    pub rng: fastrand::Rng,
    pub ms: u64,
    /// The members, and any removed node that has not heard so yet.
    pub nodes: Vec<Node>,
    /// How many nodes formed the cluster, and the last id that has been given out.
    pub(super) founders: usize,
    pub(super) last_id: u64,
    /// The members never become fewer than this.
    pub(super) fewest: usize,
    /// `--replicas` never falls below this.
    pub(super) copies: usize,
    /// The nodes that have ever had an RPC link.
    callers: BTreeSet<u64>,
    /// The last node that was told to leave.
    leaver: Option<u64>,
    pub(super) network: Network,
    pub oracle: Oracle,
    pub(super) phase: RunPhase,
    /// The highest index that any node has applied, for each Raft group.
    pub(super) applied: BTreeMap<GroupName, u64>,
    /// Whether no copy of anything is damaged, so that a node can safely lose all its files.
    pub(super) may_wipe: bool,
    pub(super) clocks_differed: bool,
    /// The topics that the operator is to salvage.
    pub hopeless: BTreeSet<String>,
    pub(super) tally: EventCounts,
}

impl World {
    pub(super) fn new(founders: usize, mut rng: fastrand::Rng) -> Self {
        let voters: Vec<_> = (1..=founders as u64).collect();
        let spreads_leaders = rng.u8(..3) > 0;
        let found = |id: &u64| Node::found(*id, voters.clone(), spreads_leaders, &mut rng);
        Self {
            nodes: voters.iter().map(found).collect(),
            rng,
            founders,
            last_id: founders as u64,
            fewest: founders,
            copies: founders,
            ..Self::default()
        }
    }

    /// A world that has no faults.
    pub fn calm(founders: usize, seed: u64) -> Self {
        Self { phase: RunPhase::Calm(0), ..Self::new(founders, fastrand::Rng::with_seed(seed)) }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn one_in(&mut self, odds: u64) -> bool {
        self.rng.u64(..odds) == 0
    }

    pub fn is_stormy(&self) -> bool {
        matches!(self.phase, RunPhase::Storm)
    }

    pub fn wants_messages(&self) -> bool {
        matches!(self.phase, RunPhase::Storm | RunPhase::Limping)
    }

    pub fn is_calm(&self) -> bool {
        matches!(self.phase, RunPhase::Calm(_))
    }

    /// Whether nothing has been wrong for this long, with the data or the clocks either.
    pub fn has_been_steady_for(&self, span_ms: u64) -> bool {
        matches!(self.phase, RunPhase::Calm(since_ms) if since_ms + span_ms <= self.ms)
            && !self.oracle.is_ruined
            && !self.oracle.time_is_lost
    }

    pub fn has_slow_links(&self) -> bool {
        self.network.bytes_per_ms.is_some()
    }

    /// Lets one step of time pass on every node.
    pub fn step(&mut self) {
        self.ms += STEP_MS;
        self.start_and_stop_nodes();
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
            if self.nodes[at].has_stopped() {
                self.count("stopped as planned");
                self.crash(at);
            }
            for (group, replica) in self.nodes[at].replicas() {
                let most = self.applied.entry(group).or_default();
                *most = replica.applied().max(*most);
            }
            for what in std::mem::take(&mut self.nodes[at].noted) {
                self.count(what);
            }
            self.oracle.doubtful.extend(self.nodes[at].doubtful.drain(..));
            for group in std::mem::take(&mut self.nodes[at].deleted) {
                self.check_deletion(self.nodes[at].id, group);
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
            if is_heard && other.superblock.revision() > node.superblock.revision() {
                node.learn(other.members());
            }
            let is_linked = is_heard && !node.superblock.has_removed(other.id);
            node.link(other.id, is_linked.then_some(other.incarnation));
            let is_open = is_linked && !self.network.cut.contains(&(node.id, other.id));
            if is_open && node.running().is_some() && self.rng.u8(..8) == 0 {
                self.network.calls.dial(node.id, other.id);
                self.callers.extend([node.id, other.id]);
            }
        }
    }

    /// The place in `nodes` of the catalog's leader.
    pub(super) fn leader(&self) -> Option<usize> {
        self.nodes.iter().position(|node| node.health.role == Role::Leader)
    }

    pub fn crash(&mut self, at: usize) {
        self.nodes[at].power_cut(self.ms + self.rng.u64(..2500));
        self.network.reset(self.nodes[at].id, self.ms);
    }

    pub fn is_healthy(&self) -> bool {
        // A shard that was just added does not show in the health until it has a leader.
        let is_well = |node: &Node| node.health.tier == Tier::Healthy && node.knows_leaders;
        self.nodes.iter().all(|node| is_well(node) && node.is_whole())
            && self.is_active()
            && is_at_rest(&self.nodes, &self.members())
    }

    /// Starts the nodes that have been added, and takes away those that have been removed. A dead
    /// one may come back first, and then runs until a peer tells it.
    fn start_and_stop_nodes(&mut self) {
        if self.nodes.iter().all(|node| node.superblock.revision() == 0) {
            return;
        }
        let members = self.members();
        for &node_id in members.nodes.keys() {
            if self.nodes.iter().all(|node| node.id != node_id) && self.one_in(20) {
                let mut superblock =
                    Superblock::new(node_id, members.voters(), self.nodes[0].superblock.phase);
                superblock.take_members(&members);
                self.nodes.push(Node::blank(superblock));
                self.count("node added");
            }
        }
        let has_witness =
            |id| self.nodes.iter().any(|node| node.id != id && node.superblock.has_removed(id));
        let is_gone = |node: &Node| {
            has_witness(node.id)
                && (node.superblock.has_removed(node.id)
                    || (node.running().is_none() && node.id.is_multiple_of(2)))
        };
        if let Some(at) = self.nodes.iter().position(is_gone) {
            let node = self.nodes.remove(at);
            tracing::info!(ms = self.ms, node = node.id, "removed");
            self.count(if node.running().is_some() { "node removed" } else { "dead node removed" });
            self.network.reset(node.id, self.ms);
            self.nodes.iter_mut().for_each(|other| other.link(node.id, None));
        }
    }

    /// A node may delete its replica only once the shard has committed a configuration in which
    /// that node is not a voter.
    fn check_deletion(&self, id: u64, group: GroupName) {
        let replicas = self.nodes.iter().filter_map(|node| node.replica(group));
        let mut newest =
            replicas.filter(|replica| Some(&replica.applied()) == self.applied.get(&group));
        assert!(
            self.oracle.is_ruined || newest.all(|replica| !replica.is_voter(id)),
            "node {id} deleted {group}, where it votes"
        );
    }

    /// The newest member list that any node has.
    pub fn members(&self) -> Members {
        let newest = self.nodes.iter().max_by_key(|node| node.superblock.revision());
        newest.expect("a cluster has a node").members()
    }

    /// Whether no member is joining or leaving.
    pub fn is_active(&self) -> bool {
        self.members().nodes.values().all(|member| member.phase == MemberPhase::Active)
    }

    /// Chooses a change of members. It may first kill the node that is to go.
    pub fn next_recruitment(&mut self) -> Option<Recruitment> {
        let members = self.members();
        let active = members.nodes.values().filter(|member| member.phase == MemberPhase::Active);
        // An order whose answer was lost may still be carried out, so the same node is named until
        // it has been.
        let stays = |id: &u64| {
            matches!(members.phase(*id), Some(MemberPhase::Joining | MemberPhase::Active))
        };
        if let Some(id) = self.leaver.filter(stays) {
            Some(Recruitment::Remove(id))
        } else if active.count() > self.fewest && !self.one_in(3) {
            let id = *self.rng.choice(members.nodes.keys())?;
            if let Some(at) = self.nodes.iter().position(|node| node.id == id)
                && self.rng.bool()
            {
                self.crash(at);
                self.nodes[at].paused_until_ms = self.ms + 4000;
            }
            Some(Recruitment::Remove(*self.leaver.insert(id)))
        } else if members.nodes.len() < (self.founders + 2).min(NODES_MAX) {
            self.last_id += 1;
            Some(Recruitment::Add(self.last_id))
        } else {
            None
        }
    }

    /// The latest leader epoch of a partition's shard, or `u64::MAX` if no node runs that.
    pub fn leader_epoch(&self, id: PartitionId) -> u64 {
        let states = self.nodes.iter().flat_map(Node::shards).map(|(.., shard)| shard.state());
        let holding = states.filter(|state| state.partitions.contains_key(&id));
        holding.map(|state| state.leader_epoch).max().unwrap_or(u64::MAX)
    }

    /// Tells the oracle of the topics that there are, before a client writes to one.
    pub fn note_topics(&mut self) {
        self.oracle.note_topics(&self.nodes);
    }

    /// The members, each node's health, and each group that is behind on it.
    pub fn describe(&self) -> String {
        let mut lines = vec![format!("\n{:?}", self.members())];
        for node @ Node { id, health, superblock, .. } in &self.nodes {
            let (is_whole, revision) = (node.is_whole(), superblock.revision());
            lines.push(format!("node {id}: {health:?}, whole: {is_whole}, revision {revision}"));
            lines.extend(
                node.catalog().map(|(replica, _)| format!("  catalog {}", replica.describe())),
            );
            for (id, replica, shard) in node.shards() {
                let figures = shard.figures();
                let behind = figures.all_progress().filter(|(_, progress)| progress.lag > 0);
                let behind = Vec::from_iter(behind);
                lines.push(format!("  shard {} {}, behind: {behind:?}", id.0, replica.describe()));
            }
        }
        lines.join("\n")
    }

    /// Lets the cluster idle, and counts its links, its messages and the bytes of its catalog.
    pub fn idle_costs(&mut self) -> EventCounts {
        self.network.start_counting();
        for _ in 0..IDLE_S * 1000 / STEP_MS {
            self.step();
        }
        let (_, catalog) = self.nodes[0].catalog().expect("it is healthy");
        EventCounts::from([
            ("Raft links", self.network.group_links() as u64),
            ("RPC links, with one executor on each node", self.network.calls.len() as u64),
            ("messages a second", self.network.sent.0 / IDLE_S),
            ("bytes a second", self.network.sent.1 / IDLE_S),
            ("catalog bytes", catalog.encode().len() as u64),
            ("bytes of the members and their assignments", encode(&self.members()).len() as u64),
        ])
    }
}

/// Whether the running nodes are exactly the members, and each has all its votes.
fn is_at_rest(nodes: &[Node], members: &Members) -> bool {
    let votes = |(group, replica): (GroupName, &Replica)| {
        let mut ids = members.nodes.keys().chain(&members.removed);
        ids.all(|id| replica.is_voter(*id) == members.phase_in(group, *id).is_some())
    };
    members.nodes.len() == nodes.len()
        && is_arranged(nodes, members)
        && nodes.iter().all(|node| {
            node.superblock.revision() == members.revision && node.replicas().all(votes)
        })
}

/// Whether the cluster is laid out as its settings say: no replica is left over, and every shard is
/// led by its assigned leader.
fn is_arranged(nodes: &[Node], members: &Members) -> bool {
    if members.shards < members.scale.shards {
        return false;
    }
    let assignments = &members.assignments;
    let catalog_leader = nodes.iter().find_map(|node| node.health.leader_id);
    let site = |(&node_id, member): (&u64, &Member)| Site {
        node_id,
        zone: member.zone.clone(),
        is_up: true,
    };
    let sites: Vec<_> = members.nodes.iter().map(site).collect();
    let is_as_assigned = |node: &Node| {
        (0..members.shards).map(ShardId).all(|shard| {
            let group = GroupName::Shard(shard);
            let leads =
                node.replica(group).is_some_and(|replica| replica.leader() == Some(node.id));
            node.disks.contains_key(&group) == members.hosts(group, node.id)
                && leads == (members.preferred_leader(shard, catalog_leader) == Some(node.id))
        })
    };
    let replicas = members.scale.replicas_among(sites.len());
    let targets = placement::targets(&sites, &assignments.shards, replicas);
    targets.iter().zip(&assignments.shards).all(|(target, shard)| shard.phases.keys().eq(target))
        && nodes.iter().all(is_as_assigned)
}
