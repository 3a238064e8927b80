//! One node's part in a Raft group: raft-rs, joined to a log and a state machine.
//!
//! It owns no socket, clock or task. Its driver feeds it packets and ticks, then polls it.

mod checkpoints;
mod configuration;
mod copy;
mod election;
mod fetcher;
mod followers;
mod liveness;
mod log_repair;
mod open;
mod pace;
mod rejoin;
mod repair;
mod snapshot;
mod store;
mod tasks;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::{Entry, HardState, Log, Range, Result};
use raft::eraftpb::{Message, MessageType};
use raft::{RawNode, StateRole};

use self::checkpoints::Checkpoints;
use self::fetcher::Answer;
use self::followers::Follower;
use self::log_repair::LogRepair;
pub use self::open::{ReplicaOptions, SALVAGE_TERMS, open_or_set_aside, restore};
use self::pace::Pace;
use self::rejoin::Rejoin;
use self::repair::Repairs;
use self::snapshot::{Offer, Offered};
use self::store::Store;
pub use self::tasks::Background;
pub(crate) use self::tasks::Task;
pub(crate) use self::tasks::Tasks;
use self::transfer::Transfers;
use crate::model::clock::Clock;
use crate::model::{Configuration, ElectionPolicy, Estimator, Now};
use crate::stored::entry::{from_raft, to_raft};
use crate::stored::peer::{Packet, PeerMessage, RaftMessage, Want};

/// A write that takes this long marks its disk as stalled.
pub const STALLED_MS: u64 = 2000;

/// The state machine that a Raft group replicates.
pub trait Machine {
    /// Applies a committed entry. `suspect` says that its batches' checksums have to be verified.
    fn apply(&mut self, entry: &Entry, log: &Log, suspect: bool) -> Result<()>;
    /// The state after the entries applied so far.
    fn save(&self) -> Bytes;
    /// Replaces the state, unless it is one that this release does not know. An empty slice is the
    /// state before the first entry.
    fn restore(&mut self, state: &[u8]) -> Option<()>;
    /// The Raft configuration from the last applied entry that changed it, if any.
    fn configuration(&self) -> Option<&Configuration>;
    /// Whether some of these items are still wanted.
    fn misses(&self, range: &Range) -> bool;
}

/// Messages, and Raft's `Ready`, that wait until an append and all before it are durable.
struct Unsynced {
    /// The number of Raft's `Ready`, if it is one.
    ready: Option<u64>,
    /// When its append was issued, if it has one.
    issued_us: Option<u64>,
    messages: Vec<Message>,
}

/// One node's replica of a Raft group.
pub struct Replica {
    options: ReplicaOptions,
    node: RawNode<Store>,
    log: Log,
    unsynced: VecDeque<Unsynced>,
    applied: u64,
    /// The last entry that may have damaged batches.
    suspect_through: u64,
    /// Until this entry is applied, stats may be lower than those shown before the restart.
    current_at: u64,
    rejoin: Option<Rejoin>,
    log_repair: Option<LogRepair>,
    /// Whether it gave up entries when it was opened.
    salvaged: bool,
    /// Its term when it was opened.
    opened_term: u64,
    /// Empty unless it leads.
    followers: BTreeMap<u64, Follower>,
    leader_term: u64,
    configuration: Configuration,
    /// The entry that completes its last configuration change, or `None` if that is yet to be
    /// proposed.
    reconfigured_at: Option<u64>,
    /// Set at each tick, so that a busy leader does not check for a configuration change at every
    /// poll.
    may_reconfigure: bool,
    pace: Pace,
    election_policy: ElectionPolicy,
    /// The followers that it has asked to take over.
    tried_successors: Vec<u64>,
    ticks: u64,
    checkpoints: Checkpoints,
    transfers: Transfers,
    repairs: Repairs,
    /// What peers have asked for since the last poll, each with the peer and its serial.
    fetches: Vec<(u64, u64, Want)>,
    /// The snapshots that repairing peers are fetching.
    pinned: BTreeMap<u64, Offered>,
    /// The peers that have sent anything since a rejoiner last said whom it waits for.
    heard: BTreeSet<u64>,
    now: Now,
    /// The group's time.
    pub clock: Clock,
    /// Packets to send, each with its receiver.
    pub outbox: Vec<(u64, Packet)>,
    /// How long appends take.
    pub sync_latency: Estimator,
}

impl Replica {
    /// The log.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The current term.
    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    /// The leader, if one is known.
    pub fn leader(&self) -> Option<u64> {
        Some(self.node.raft.leader_id).filter(|leader| *leader != raft::INVALID_ID)
    }

    /// Its term, if it leads and has applied everything from earlier terms.
    pub fn leading(&self) -> Option<u64> {
        let raft = &self.node.raft;
        (raft.state == StateRole::Leader && raft.raft_log.match_term(self.applied, raft.term))
            .then_some(raft.term)
    }

    /// The last applied entry.
    pub fn applied(&self) -> u64 {
        self.applied
    }

    /// That entry's term.
    pub fn applied_term(&self) -> u64 {
        self.node.store().term_at(self.applied)
    }

    /// How many salvages it knows of since it was opened. One on any node makes the term jump.
    pub fn salvages(&self) -> u64 {
        u64::from(self.salvaged) + self.term().saturating_sub(self.opened_term) / SALVAGE_TERMS
    }

    /// Whether its state is at least as new as any that this node showed before.
    pub fn is_current(&self) -> bool {
        self.rejoin.is_none()
            && self.log_repair.is_none()
            && self.applied >= self.current_at.min(self.last_index())
    }

    /// Whether clients keep its log busy.
    pub fn is_busy(&self) -> bool {
        self.pace.is_busy()
    }

    /// Sets whether clients keep any log of its node busy.
    pub fn set_node_busy(&mut self, is_busy: bool) {
        self.pace.node_is_busy = is_busy;
    }

    /// Changes the budget for applied entries that a follower still needs.
    pub fn set_cache_bytes(&mut self, bytes: usize) {
        self.options.cache_bytes = bytes;
    }

    /// Sets whether followers hear of each commit at once, rather than with the next entry or
    /// heartbeat.
    pub fn set_announcing(&mut self, announces: bool) {
        self.node.skip_bcast_commit(!announces);
    }

    /// How many appends are not durable yet.
    pub fn writes_in_flight(&self) -> usize {
        self.log.pending_appends()
    }

    /// How long the oldest unfinished append has taken.
    pub fn stalled_ms(&self) -> u64 {
        let oldest = self.unsynced.iter().find_map(|unsynced| unsynced.issued_us);
        oldest.map_or(0, |issued_us| (self.now.uptime_us - issued_us) / 1000)
    }

    /// How many entries are not applied yet.
    pub fn unapplied(&self) -> u64 {
        self.last_index() - self.applied
    }

    fn last_index(&self) -> u64 {
        self.node.raft.raft_log.last_index()
    }

    /// Whether a proposal would be taken. It is not, while leadership is being handed over.
    pub fn takes_proposals(&self) -> bool {
        self.node.raft.state == StateRole::Leader && self.node.raft.lead_transferee.is_none()
    }

    /// Appends an entry and returns its index. See [`Replica::takes_proposals`].
    pub fn propose(&mut self, payload: Bytes) -> u64 {
        let entries = vec![to_raft(Entry { index: 0, term: 0, payload })].into();
        let (msg_type, from) = (MessageType::MsgPropose, self.options.node_id);
        let proposal = Message { msg_type, from, entries, ..Message::new() };
        self.node.raft.step(proposal).expect("the caller checked that proposals are taken");
        self.last_index()
    }

    /// Takes a packet from a peer.
    pub fn receive(&mut self, from: u64, packet: Packet, now: Now) {
        self.now = now;
        if self.rejoin.is_some() {
            self.heard.insert(from);
        }
        let Packet { message, blobs } = packet;
        match message {
            PeerMessage::Receiving { term } => self.on_receiving(from, term),
            PeerMessage::Raft(message, time_us) => {
                if let Some(time_us) = time_us {
                    self.clock.hear(time_us, now);
                }
                if let Some(message) = message.unpack(blobs, from, self.options.node_id) {
                    self.step(message);
                }
            }
            PeerMessage::Rejoin { nonce } => self.on_rejoin(from, nonce),
            PeerMessage::Admit { nonce, term, index } => self.on_admit(from, nonce, term, index),
            PeerMessage::Offer { term, index, index_term, ranges } => {
                let state = blobs.into_iter().next().unwrap_or_default();
                let offer = Offer { from, term: Some(term), index, index_term, ranges, state };
                self.on_offer(offer, term);
            }
            PeerMessage::Fetch { serial, want } => self.fetches.push((from, serial, want)),
            PeerMessage::Fetched { serial, lost } => {
                self.transfers.fetcher.answered(from, serial, Answer { lost, blobs });
            }
            PeerMessage::Queued { serial } => self.transfers.fetcher.queued(from, serial),
            PeerMessage::Heartbeat(..)
            | PeerMessage::Message
            | PeerMessage::Following(_)
            | PeerMessage::Lease { .. }
            | PeerMessage::Advertised(_) => {}
        }
    }

    /// The link to a peer broke, so what was sent to it may be lost.
    pub fn link_lost(&mut self, peer: u64) {
        self.node.report_unreachable(peer);
        self.transfers.fetcher.set_patience(peer, false);
    }

    fn step(&mut self, message: Message) {
        if self.log_repair.is_some() {
            return self.overhear(&message);
        }
        if self.transfers.is_installing() || !self.screen(&message) {
            return;
        }
        self.suspect(&message.entries.iter().cloned().map(from_raft).collect::<Vec<_>>());
        let from = message.from;
        // Raft refuses only what it has no use for, such as an answer from a stranger.
        _ = self.node.step(message);
        self.heard_from(from);
    }

    /// Does the periodic work. Call it every [`crate::model::TICK_MS`], and never to catch up.
    pub fn tick(&mut self, now: Now) {
        self.now = now;
        self.ticks += 1;
        self.may_reconfigure = true;
        self.pace.tick(self.ticks, self.options.members.scale.move_rate);
        self.transfers.fetcher.tick();
        if !self.transfers.is_installing() {
            self.tick_election();
            self.tick_checkpoints();
        }
        self.tick_followers();
        self.tick_transfers();
        self.tick_rejoin();
        self.tick_log_repair();
        self.tick_repairs();
    }

    /// Does all that can be done without waiting. An error is a failed disk, and ends the replica.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        now: Now,
        machine: &mut impl Machine,
    ) -> Result<()> {
        self.now = now;
        loop {
            self.finish_log_repair();
            self.poll_log(context)?;
            if !self.transfers.is_installing() {
                self.lead_followers(machine);
                self.reconfigure();
                self.finish_rejoin();
            }
            self.poll_transfers(context, machine)?;
            if !self.node.has_ready() {
                return self.poll_checkpoints(context, machine);
            }
            self.take_ready(machine)?;
        }
    }

    fn poll_log(&mut self, context: &mut Context<'_>) -> Result<()> {
        let mut durable = self.log.poll_durable(context)?;
        while let Some(done) = self.unsynced.pop_front_if(|u| u.issued_us.is_none() || durable > 0)
        {
            if let Some(issued_us) = done.issued_us {
                durable -= 1;
                self.sync_latency.insert(self.now.uptime_us - issued_us, 1, self.now.ms());
            }
            if let Some(number) = done.ready {
                self.node.on_persist_ready(number);
            }
            self.send(done.messages);
        }
        Ok(())
    }

    fn take_ready(&mut self, machine: &mut impl Machine) -> Result<()> {
        let mut ready = self.node.ready();
        // A leader sends while it writes. Its own copy counts only once that write is durable.
        self.send(ready.take_messages());
        let entries: Vec<_> = ready.take_entries().into_iter().map(from_raft).collect();
        entries.iter().for_each(|entry| self.node.mut_store().push(entry.clone()));
        if !entries.is_empty() {
            self.pace.appended(entries.iter().map(|entry| entry.payload.len()).sum());
            // With a leader's entries coming, what was fetched for a snapshot is of no more use.
            if self.transfers.snapshot.is_none() {
                drop(self.log.take_fetched());
            }
        }
        let issued_us = ready.must_sync().then(|| self.append(entries));
        let (number, messages) = (ready.number(), ready.take_persisted_messages());
        self.unsynced.push_back(Unsynced { ready: Some(number), issued_us, messages });
        let committed = ready.take_committed_entries();
        self.node.advance_append_async(ready);

        for entry in committed.into_iter().map(from_raft) {
            self.log.apply(entry.index);
            machine.apply(&entry, &self.log, entry.index <= self.suspect_through)?;
            self.applied = entry.index;
            if let Some(configuration) = Configuration::of(&entry.payload) {
                self.take_configuration(configuration);
            }
        }
        self.node.advance_apply_to(self.applied);
        let (applied, replicated) = (self.applied, self.replicated());
        self.node.mut_store().release(applied, replicated, self.options.cache_bytes);
        Ok(())
    }

    fn append(&mut self, entries: Vec<Entry>) -> u64 {
        let hard_state = self.hard_state();
        self.checkpoints.appended(!entries.is_empty(), hard_state, self.now);
        self.log.append(entries, hard_state);
        self.now.uptime_us
    }

    /// Writes the hard state alone. That also confirms that the previous write was durable.
    fn append_hard_state(&mut self) {
        // With a `Ready` pending, the hard state could name a commit index past the stored entries.
        if !self.node.has_ready() {
            let issued_us = Some(self.append(Vec::new()));
            self.unsynced.push_back(Unsynced { ready: None, issued_us, messages: Vec::new() });
        }
    }

    fn hard_state(&self) -> HardState {
        let raft = &self.node.raft;
        let (commit, rejoining) = (raft.raft_log.committed, self.rejoin.is_some());
        HardState { term: raft.term, vote: raft.vote, commit, rejoining }
    }

    fn send(&mut self, messages: Vec<Message>) {
        for message in messages {
            let (to, time_us) = (message.to, self.time_for(&message));
            if !self.followers.get(&to).is_some_and(Follower::awaits_admission) {
                self.outbox.extend(RaftMessage::pack(message, time_us).map(|packet| (to, packet)));
            }
        }
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn describe(&self) -> String {
        let (damage, checkpointing) = (self.damage().collect::<Vec<_>>(), self.is_checkpointing());
        format!(
            "{:?}, damaged {damage:?}, checkpointing: {checkpointing}, {:?}",
            self.holdings(),
            self.configuration
        )
    }
}
