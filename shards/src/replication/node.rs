//! A replica's raft-rs node, with its log, its configuration and its time. Every other part of a
//! replica is handed this one.

use std::collections::BTreeSet;

use bytes::Bytes;
use mortarmq_storage::{Entry, HardState, Log, Recovered, Result, Terms};
use raft::eraftpb::{ConfChange, ConfChangeType, ConfState, Message, MessageType};
use raft::{Config, Progress, RaftState, RawNode, StateRole};

use super::machine::Machine;
use super::options::ReplicaOptions;
use super::packet::{Holdings, Packet};
use super::store::{Store, to_raft};
use super::tasks::Background;
use super::voters::Configuration;
use crate::backup::LogSnapshot;
use crate::model::Now;

/// How long a leader may be silent, or without a majority, before it loses leadership.
pub(super) const ELECTION_TICKS: usize = 12;
const HEARTBEAT_TICKS: usize = 3;

/// Packets to send, each with its receiver.
pub type Packets = Vec<(u64, Packet)>;

pub struct RaftNode {
    pub(super) options: ReplicaOptions,
    pub(super) raw: RawNode<Store>,
    log: Log,
    pub(super) configuration: Configuration,
    applied: u64,
    pub(super) now: Now,
    pub(super) ticks: u64,
    /// Whether followers hear of each commit at once. A new `raw` has to be told again.
    pub(super) announces: bool,
}

impl RaftNode {
    pub(super) fn new(
        options: ReplicaOptions,
        log: Log,
        recovered: Recovered,
        machine: &impl Machine,
    ) -> Self {
        let Recovered { applied, terms, hard_state, entries, .. } = recovered;
        let configuration = options.configuration(machine);
        let raw = raw_node(&options, &configuration, &log, hard_state, terms, applied, entries);
        Self {
            options,
            raw,
            log,
            configuration,
            applied,
            now: Now::default(),
            ticks: 0,
            announces: false,
        }
    }

    pub fn node_id(&self) -> u64 {
        self.options.node_id
    }

    pub fn background(&self) -> &Background {
        &self.options.background
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn term(&self) -> u64 {
        self.raw.raft.term
    }

    pub fn leader(&self) -> Option<u64> {
        Some(self.raw.raft.leader_id).filter(|leader| *leader != raft::INVALID_ID)
    }

    /// Its term, if it leads and has applied everything from earlier terms.
    pub fn leading(&self) -> Option<u64> {
        (self.is_leader() && self.raw.raft.raft_log.match_term(self.applied, self.term()))
            .then_some(self.term())
    }

    /// The last applied entry.
    pub fn applied(&self) -> u64 {
        self.applied
    }

    pub fn applied_term(&self) -> u64 {
        self.raw.store().terms.at(self.applied)
    }

    pub fn unapplied(&self) -> u64 {
        self.last_index() - self.applied
    }

    /// Whether a proposal would be taken. It is not, while leadership is being handed over.
    pub fn takes_proposals(&self) -> bool {
        self.is_leader() && self.raw.raft.lead_transferee.is_none()
    }

    /// The other nodes.
    pub fn peers(&self) -> impl Iterator<Item = u64> + use<> {
        let ReplicaOptions { node_id, members, .. } = &self.options;
        let all = self.configuration.all().chain(members.nodes.keys().copied());
        BTreeSet::from_iter(all.filter(|id| id != node_id && !members.removed.contains(id)))
            .into_iter()
    }

    pub fn is_alone(&self) -> bool {
        self.options.members.nodes.len() == 1
    }

    pub fn is_voter(&self, id: u64) -> bool {
        self.configuration.voters.contains(&id)
    }

    /// How many appends are not durable yet.
    pub fn writes_in_flight(&self) -> usize {
        self.log.pending_appends()
    }

    /// What is applied, for a backup.
    pub fn snapshot(&self, machine: &impl Machine) -> LogSnapshot {
        let (index, term) = (self.applied, self.applied_term());
        let (ranges, bytes) = (self.log.ranges(), self.log.held_bytes());
        LogSnapshot { index, term, ranges, bytes, state: machine.save() }
    }

    /// Names its log in a message to the operator.
    pub(super) fn path(&self) -> String {
        self.log.disk().path("")
    }

    pub fn is_leader(&self) -> bool {
        self.raw.raft.state == StateRole::Leader
    }

    pub(super) fn has_live_leader(&self) -> bool {
        self.is_leader()
            || (self.leader().is_some() && self.raw.raft.election_elapsed < ELECTION_TICKS)
    }

    pub fn last_index(&self) -> u64 {
        self.raw.raft.raft_log.last_index()
    }

    /// The last entry that a follower is known to have.
    pub(super) fn matched(&self, id: u64) -> u64 {
        self.raw.raft.prs().get(id).map_or(0, |progress| progress.matched)
    }

    /// The next entry to send to a follower.
    pub(super) fn next_index(&self, id: u64) -> Option<u64> {
        Some(self.raw.raft.prs().get(id)?.next_idx)
    }

    pub(super) fn progress_mut(&mut self, id: u64) -> Option<&mut Progress> {
        self.raw.raft.mut_prs().get_mut(id)
    }

    pub(super) fn unapplied_entries(&self) -> impl Iterator<Item = &Entry> {
        (self.applied + 1..).map_while(|index| self.raw.store().recent(index))
    }

    pub(super) fn hard_state(&self, rejoining: bool) -> HardState {
        let raft = &self.raw.raft;
        HardState { term: raft.term, vote: raft.vote, commit: raft.raft_log.committed, rejoining }
    }

    /// Describes the log, for a round of log repair.
    pub(super) fn holdings(&self, rejoining: bool) -> Holdings {
        let (hard_state, run) = (self.log.hard_state(), self.raw.store().run());
        Holdings {
            term: hard_state.term,
            has_leader: self.has_live_leader(),
            applied: self.applied,
            written: run.end(),
            runs: vec![run],
            is_repairing: false,
            forgetful: rejoining || hard_state.rejoining,
            voters: self.voters_through(self.unapplied_entries()),
        }
    }

    /// The voters now, and those that any of these entries would bring.
    pub(super) fn voters_through<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
    ) -> Vec<BTreeSet<u64>> {
        let later = entries.filter_map(|entry| Some(Configuration::of(&entry.payload)?.voters));
        [self.configuration.voters.clone()].into_iter().chain(later).collect()
    }

    /// Whether a leader's entry differs from the one that is committed here. Only a salvage while
    /// this node was away can cause that.
    pub(super) fn is_contradicted_by(&self, (index, term): (u64, u64)) -> bool {
        let log = &self.raw.raft.raft_log;
        let term_at = |index| log.term(index).unwrap_or(0);
        match term_at(index) {
            _ if index > log.committed || term == 0 => false,
            0 => term > term_at(log.committed),
            stored => stored != term,
        }
    }

    pub(super) fn propose(&mut self, payload: Bytes) -> u64 {
        let entries = vec![to_raft(Entry { index: 0, term: 0, payload })].into();
        let (msg_type, from) = (MessageType::MsgPropose, self.options.node_id);
        let proposal = Message { msg_type, from, entries, ..Message::new() };
        self.raw.raft.step(proposal).expect("the caller checked that proposals are taken");
        self.last_index()
    }

    /// Applies a committed entry, and returns whether it changed the configuration.
    pub(super) fn apply(
        &mut self,
        entry: &Entry,
        suspect: bool,
        machine: &mut impl Machine,
    ) -> Result<bool> {
        self.log.apply(entry.index);
        machine.apply(entry, &self.log, suspect)?;
        self.applied = entry.index;
        let Some(configuration) = Configuration::of(&entry.payload) else { return Ok(false) };
        // A replica that began blank can be several changes away, and raft-rs takes one at a time.
        let gone =
            self.configuration.all().filter(|id| !configuration.all().any(|kept| kept == *id));
        let changes = (configuration.voters.iter().map(|id| (*id, ConfChangeType::AddNode)))
            .chain(configuration.learners.iter().map(|id| (*id, ConfChangeType::AddLearnerNode)))
            .chain(gone.map(|id| (id, ConfChangeType::RemoveNode)));
        for (node_id, change_type) in changes {
            let change = ConfChange { change_type, node_id, ..ConfChange::new() };
            self.raw.apply_conf_change(&change).expect("new voters come first, so one is left");
        }
        // A node can be elected while the entry that demotes it is already in its log.
        let raft = &mut self.raw.raft;
        if raft.state != StateRole::Follower && !configuration.voters.contains(&raft.id) {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
        self.configuration = configuration;
        Ok(true)
    }

    /// Goes on from a snapshot that ends at `hard_state.commit`, and that `machine` has restored.
    pub(super) fn restart_at(&mut self, term: u64, hard_state: HardState, machine: &impl Machine) {
        let mut terms = Terms::default();
        terms.push(hard_state.commit, term);
        self.applied = hard_state.commit;
        self.configuration = self.options.configuration(machine);
        self.restart(hard_state, terms, Vec::new());
    }

    /// Starts Raft afresh, with these `entries` after the last applied one.
    pub(super) fn restart(&mut self, hard_state: HardState, terms: Terms, entries: Vec<Entry>) {
        let Self { options, configuration, log, applied, .. } = self;
        self.raw = raw_node(options, configuration, log, hard_state, terms, *applied, entries);
        self.raw.skip_bcast_commit(!self.announces);
    }
}

fn raw_node(
    options: &ReplicaOptions,
    configuration: &Configuration,
    log: &Log,
    hard_state: HardState,
    terms: Terms,
    applied: u64,
    entries: Vec<Entry>,
) -> RawNode<Store> {
    let last = entries.last().map_or(applied, |entry| entry.index);
    let (term, vote, commit) =
        (hard_state.term, hard_state.vote, hard_state.commit.clamp(applied, last));
    let hard = raft::eraftpb::HardState { term, vote, commit, ..Default::default() };
    let voters = ConfState::from((configuration.voters.clone(), configuration.learners.clone()));
    let mut store = Store::new(log.clone(), RaftState::new(hard, voters), terms, applied);
    entries.into_iter().for_each(|entry| store.push(entry));
    let config = Config {
        id: options.node_id,
        applied,
        election_tick: ELECTION_TICKS,
        heartbeat_tick: HEARTBEAT_TICKS,
        check_quorum: true,
        pre_vote: true,
        skip_bcast_commit: true,
        max_size_per_msg: 1 << 20,
        // Both ends hold these, and one can be a few MiB.
        max_inflight_msgs: (options.share_bytes >> 22).clamp(4, 32) as usize,
        ..Config::default()
    };
    let silent = slog::Logger::root(slog::Discard, slog::o!());
    RawNode::new(&config, store, &silent).expect("the configuration is valid")
}
