//! The safe return of a replica whose log is damaged after its checkpoint.
//!
//! It may have acknowledged what it can no longer read, so until that is resolved it neither votes
//! nor takes entries, and destroys nothing. It returns in the first of these ways that works:
//!
//! 1. Its peers give it every entry and batch that it lost.
//! 2. A leader commits a fresh entry without it, so nothing rests on what it lost.
//! 3. Enough peers move on to a later term and show their logs, and it takes the newest.
//! 4. The operator accepts the loss.

mod evidence;
mod round;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use mortarmq_storage::record::batches;
use mortarmq_storage::{Entry, HardState, Range, Remains};
use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use self::evidence::{Mark, quorums};
use self::round::{Outcome, Pool, Round, patch};
use super::election::ELECTION_TICKS;
use super::open::{SALVAGE_TERMS, raft_node};
use super::transfer::Done;
use super::{Rejoin, Replica, Unsynced};
use crate::model::TICK_MS;
use crate::stored::peer::{Holdings, PeerMessage};

const ROUND_TICKS: u64 = 100 / TICK_MS;
/// The others get this long to elect a leader, before this replica moves them to a later term.
const FENCE_TICKS: u64 = 1000 / TICK_MS;
/// A salvage first waits this long, in case the peers can repair the log with no loss.
const SALVAGE_TICKS: u64 = 3000 / TICK_MS;
const COMPLAINT_TICKS: u64 = 10_000 / TICK_MS;

pub(super) struct LogRepair {
    pool: Pool,
    remains: Rc<RefCell<Remains>>,
    /// The last term that it can still read.
    stored_term: u64,
    /// The last term in which it can have acknowledged or voted, once that is known.
    last_term: Option<u64>,
    /// Whether a term or a vote may be lost.
    hard_state_lost: bool,
    /// The highest term of any peer.
    highest_term: u64,
    /// When it last heard of a leader.
    leader_tick: u64,
    /// The leader that it last heard itself.
    leader: Option<u64>,
    admission: Rejoin,
    stage: Stage,
    complain_at_tick: u64,
}

enum Stage {
    /// Waiting until this tick to start the next round.
    Resting(u64),
    Asking,
    /// These will replace the log's tail, once no write is under way.
    Decided(Vec<Entry>, HardState),
    Writing,
    /// Waiting for a checkpoint, after which replay starts past the damage.
    Saving,
}

/// The outcome of a round, and what each peer reported in it.
pub(super) struct Progress(Outcome, BTreeMap<u64, Holdings>);

impl LogRepair {
    pub fn new(remains: Remains, hard_state: HardState, nonce: u64) -> Self {
        let hard_state_lost = remains.hard_state_lost;
        let mut pool: BTreeMap<Mark, Entry> = BTreeMap::new();
        for entry in remains.entries().cloned() {
            let copies: Vec<_> = batches(&entry.payload).map(|(_, batch)| batch).collect();
            patch(pool.entry((entry.term, entry.index)).or_insert(entry), &copies);
        }
        let entries_term = pool.keys().next_back().map_or(0, |(term, _)| *term);
        Self {
            pool: Pool::new(pool.into()),
            remains: Rc::new(remains.into()),
            stored_term: hard_state.term,
            last_term: (!hard_state_lost).then_some(hard_state.term),
            hard_state_lost,
            highest_term: hard_state.term.max(entries_term),
            leader_tick: 0,
            leader: None,
            admission: Rejoin::new(nonce),
            stage: Stage::Resting(0),
            complain_at_tick: SALVAGE_TICKS,
        }
    }

    pub fn admission(&mut self) -> &mut Rejoin {
        &mut self.admission
    }
}

impl Replica {
    /// Describes this replica's log, for a round of log repair.
    pub(super) fn holdings(&self) -> Holdings {
        let (hard_state, run) = (self.log.hard_state(), self.node.store().run());
        let unapplied = (self.applied + 1..).map_while(|index| self.node.store().recent(index));
        let whole = Holdings {
            term: hard_state.term,
            has_leader: self.has_live_leader(),
            applied: self.applied,
            written: run.end(),
            runs: vec![run],
            is_repairing: false,
            forgetful: self.rejoin.is_some() || hard_state.rejoining,
            voters: self.voters_through(unapplied.map(|entry| &entry.payload)),
        };
        let Some(log_repair) = &self.log_repair else { return whole };
        let remains = log_repair.remains.borrow();
        Holdings {
            runs: whole.runs.iter().cloned().chain(remains.runs()).collect(),
            written: remains.written.max(whole.written),
            is_repairing: true,
            forgetful: whole.forgetful || remains.is_open_ended(),
            voters: self.voters_through(
                log_repair
                    .pool
                    .borrow()
                    .values()
                    .filter(|entry| entry.index > self.applied)
                    .map(|entry| &entry.payload),
            ),
            ..whole
        }
    }

    /// Learns the term and the leader from a message that comes while it is repairing. Raft never
    /// sees that message.
    pub(super) fn overhear(&mut self, message: &Message) {
        let from_leader =
            matches!(message.msg_type, MessageType::MsgHeartbeat | MessageType::MsgAppend);
        let Some(log_repair) = self.log_repair.as_mut().filter(|_| from_leader) else { return };
        if message.term >= log_repair.stored_term {
            (log_repair.leader, log_repair.leader_tick) = (Some(message.from), self.ticks);
        } else {
            // That leader can admit nobody from a later term, so it has to step down, as in Raft.
            let (msg_type, to, term) =
                (MessageType::MsgAppendResponse, message.from, log_repair.stored_term);
            self.send(vec![Message { msg_type, to, term, ..Message::new() }]);
        }
    }

    pub(super) fn entry_in_memory(&self, index: u64, term: u64) -> Option<Entry> {
        let pooled = || self.log_repair.as_ref()?.pool.borrow().get(&(term, index)).cloned();
        self.node.store().recent(index).filter(|entry| entry.term == term).cloned().or_else(pooled)
    }

    fn has_live_leader(&self) -> bool {
        let raft = &self.node.raft;
        raft.state == StateRole::Leader
            || (self.leader().is_some() && raft.election_elapsed < ELECTION_TICKS)
    }

    /// Moves on to a term that a repairing peer names, unless that would depose a leader.
    pub(super) fn fence(&mut self, term: u64) {
        // No hard state is written, or the next start could not tell that the last one is lost.
        let may_write = self.log_repair.as_ref().is_none_or(|log_repair| {
            !log_repair.hard_state_lost
                && matches!(log_repair.stage, Stage::Resting(_) | Stage::Asking)
        });
        if term > self.term()
            && may_write
            && !self.has_live_leader()
            && !self.transfers.is_installing()
        {
            self.node.raft.become_follower(term, raft::INVALID_ID);
        }
    }

    pub(super) fn tick_log_repair(&mut self) {
        let is_due = |log_repair: &LogRepair| matches!(log_repair.stage, Stage::Resting(until) if until <= self.ticks);
        if !self.log_repair.as_ref().is_some_and(is_due) || self.transfers.snapshot.is_some() {
            return;
        }
        let (local, base) = (self.holdings(), (self.applied_term(), self.applied));
        let (peers, node_id) = (self.peers().collect(), self.options.node_id);
        let Some(log_repair) = &mut self.log_repair else { return };
        let leaderless_ticks = self.ticks - log_repair.leader_tick;
        let round = Round {
            fetcher: self.transfers.fetcher.clone(),
            pool: log_repair.pool.clone(),
            remains: log_repair.remains.clone(),
            peers,
            node_id,
            local,
            base,
            fence: log_repair
                .last_term
                .filter(|_| leaderless_ticks >= FENCE_TICKS)
                .map(|term| term + 1),
            salvage: self.options.salvage && leaderless_ticks >= SALVAGE_TICKS,
        };
        log_repair.stage = Stage::Asking;
        self.transfers.tasks.push(async {
            let (outcome, peers) = round.run().await;
            Done::LogRepair(Progress(outcome, peers))
        });
    }

    pub(super) fn on_progress(&mut self, Progress(outcome, peers): Progress) {
        let local = self.holdings();
        let voters: BTreeSet<_> =
            quorums(peers.values().chain([&local])).into_iter().flatten().collect();
        let (hard_state, awaited) = (
            self.hard_state(),
            voters.into_iter().filter(|id| *id != self.options.node_id && !peers.contains_key(id)),
        );
        let (awaited, log) = (awaited.collect::<Vec<_>>(), self.log.disk().path(""));
        let Some(log_repair) = &mut self.log_repair else { return };
        log_repair.stage = Stage::Resting(self.ticks + ROUND_TICKS);
        for peer in peers.values() {
            let terms = peer.runs.iter().map(|run| run.end().0);
            log_repair.highest_term = terms.fold(log_repair.highest_term.max(peer.term), u64::max);
            log_repair.leader_tick =
                if peer.has_leader { self.ticks } else { log_repair.leader_tick };
        }
        // A lost vote for a peer was in a term that the peer has stored. A lost vote for itself can
        // be one term later.
        if awaited.is_empty() {
            log_repair.last_term.get_or_insert(log_repair.highest_term + 1);
        }
        let at_least = |term| {
            if term > hard_state.term {
                HardState { term, vote: 0, ..hard_state }
            } else {
                hard_state
            }
        };
        let (entries, hard_state) = match outcome {
            Outcome::Snapshot(offer, spares) => return self.fetch_snapshot(offer, spares),
            Outcome::Restored(entries) => {
                tracing::info!(log, "repaired its log from its peers");
                (entries, hard_state)
            }
            // A blank replica that is told to vote gives up whatever only it and other blanks had.
            Outcome::Replaced { entries, gave_up: false, .. }
                if !(hard_state.rejoining && self.options.salvage) =>
            {
                tracing::info!(log, "took the newest log that is intact among its peers");
                let term = log_repair.last_term.unwrap_or(log_repair.highest_term) + 1;
                (entries, at_least(term))
            }
            Outcome::Replaced { mut entries, stranded, .. } => {
                tracing::error!(
                    log,
                    ?awaited,
                    "salvaged: what no node here has intact is given up"
                );
                // The entries after a gap move down to close it, and so need a new term. No
                // election reaches this one, and no other node picks it.
                let rank = self.options.members.nodes.range(..self.options.node_id).count();
                let term =
                    log_repair.highest_term.max(hard_state.term) + SALVAGE_TERMS + rank as u64;
                let first = self.applied + entries.len() as u64 + 1;
                let moved = (first..).zip(stranded);
                entries.extend(moved.map(|(index, payload)| Entry { index, term, payload }));
                (
                    entries,
                    HardState { term, vote: self.options.node_id, rejoining: false, ..hard_state },
                )
            }
            Outcome::Stuck(entries) => match log_repair.admission.admitted_term() {
                Some(term) if term >= log_repair.stored_term => {
                    tracing::info!(log, "the leader has gone on without what this replica lost");
                    let rejoining = hard_state.rejoining || log_repair.hard_state_lost;
                    (entries, HardState { rejoining, ..at_least(term) })
                }
                _ => return self.await_help(&awaited),
            },
        };
        log_repair.stage = Stage::Decided(entries, hard_state);
    }

    fn await_help(&mut self, awaited: &[u64]) {
        let Some(log_repair) = &mut self.log_repair else { return };
        if let Some(leader) = log_repair.leader.take() {
            self.outbox
                .push((leader, PeerMessage::Rejoin { nonce: log_repair.admission.nonce }.into()));
        }
        if self.ticks >= log_repair.complain_at_tick {
            log_repair.complain_at_tick = self.ticks + COMPLAINT_TICKS;
            complain(&self.log.disk().path(""), awaited);
        }
    }

    /// Replaces the damaged tail with the entries that a round decided on, in one commit and one
    /// checkpoint.
    pub(super) fn finish_log_repair(&mut self) {
        let quiet = self.is_quiet() && !self.checkpoints.is_stopping();
        let Some(log_repair) = self.log_repair.as_mut().filter(|_| quiet) else { return };
        match std::mem::replace(&mut log_repair.stage, Stage::Writing) {
            Stage::Decided(entries, hard_state) => {
                self.rejoin = hard_state.rejoining.then(|| log_repair.admission.clone());
                self.replace_end(entries, hard_state);
            }
            Stage::Writing => {
                log_repair.stage = Stage::Saving;
                self.log.give_up_remains();
                self.request_checkpoint();
            }
            Stage::Saving if !self.checkpoints.is_requested() => self.log_repair = None,
            other => log_repair.stage = other,
        }
    }

    fn replace_end(&mut self, entries: Vec<Entry>, hard_state: HardState) {
        let term = entries.last().map_or(self.applied_term(), |last| last.term);
        let hard_state = if term > hard_state.term {
            HardState { term, vote: 0, ..hard_state }
        } else {
            hard_state
        };
        let (terms, last) = (self.node.store().run().terms, self.applied + entries.len() as u64);
        self.node = raft_node(
            &self.options,
            &self.configuration,
            &self.log,
            hard_state,
            terms,
            self.applied,
            entries.clone(),
        );
        self.current_at = last;
        self.suspect(&entries);
        let issued_us = Some(self.append(entries));
        self.unsynced.push_back(Unsynced { ready: None, issued_us, messages: Vec::new() });
    }

    /// Reports as damaged the batches in these entries that no node had intact.
    pub(super) fn suspect<'a>(&mut self, entries: impl IntoIterator<Item = &'a Entry>) {
        for entry in entries {
            for (_, batch) in batches(&entry.payload).filter(|(_, batch)| !batch.is_intact()) {
                let (stream, first, last) =
                    (batch.header.stream, batch.header.first, batch.header.last());
                self.suspect_through = self.suspect_through.max(entry.index);
                self.damaged(self.log.gap(Range { stream, first, last }));
            }
        }
    }
}

/// Says why a replica that may have lost acknowledged entries does not vote, and what would help.
pub(super) fn complain(log: &str, awaited: &[u64]) {
    let waits = match awaited {
        [] => "no node has them intact, or no majority can elect a leader".to_owned(),
        [one] => format!("it waits for node {one}, which is down or cannot vote either"),
        _ => format!("it waits for nodes {awaited:?}, which are down or cannot vote either"),
    };
    tracing::error!(
        log,
        "this replica may have lost entries that it acknowledged, so it does not vote: {waits}. To \
         accept the loss instead, restart this node once with `mortarmq serve --salvage`"
    );
}
