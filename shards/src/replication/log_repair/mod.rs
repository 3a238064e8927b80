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
use std::task::{Context, Poll};

use mortarmq_storage::record::{Batch, batches};
use mortarmq_storage::{Entry, HardState, Remains};
use raft::eraftpb::{Message, MessageType};

use self::evidence::{Evidence, Mark, quorums};
use self::round::{EntryPool, Finding, RepairRound, patch};
use super::checkpoints::Checkpoints;
use super::fetcher::Fetcher;
use super::node::{Packets, RaftNode};
use super::offer::Offer;
use super::options::SALVAGE_TERMS;
use super::packet::Holdings;
use super::rejoin::{COMPLAINT_TICKS, Rejoin, complain};
use super::tasks::Task;
use crate::model::TICK_MS;

const ROUND_TICKS: u64 = 100 / TICK_MS;
/// The others get this long to elect a leader, before this replica moves them to a later term.
const FENCE_TICKS: u64 = 1000 / TICK_MS;
/// A salvage first waits this long, in case the peers can repair the log with no loss.
const SALVAGE_TICKS: u64 = 3000 / TICK_MS;

pub(super) struct LogRepair {
    pool: EntryPool,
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
    /// The way back in by a leader's admission.
    pub admission: Rejoin,
    stage: RepairStage,
    complain_at_tick: u64,
}

enum RepairStage {
    /// Waiting until this tick to start the next round.
    Resting(u64),
    /// A round, which also gives what each peer reported in it.
    Asking(Task<(Finding, BTreeMap<u64, Holdings>)>),
    /// These will replace the log's tail, once no write is under way.
    Decided(Vec<Entry>, HardState),
    Writing,
    /// Waiting for a checkpoint, after which replay starts past the damage.
    Saving,
}

/// What the replica has to do next for the repair.
pub(super) enum RepairStep {
    /// Raft has restarted with these entries. The replica may still have to rejoin after them.
    Append(Vec<Entry>, Option<Rejoin>),
    Done,
}

impl LogRepair {
    pub fn new(remains: Remains, hard_state: HardState, node: &RaftNode) -> Self {
        let hard_state_lost = remains.hard_state_lost;
        let mut pool: BTreeMap<Mark, Entry> = BTreeMap::new();
        for entry in remains.entries().cloned() {
            let copies: Vec<_> = batches(&entry.payload).map(|(_, batch)| batch).collect();
            patch(pool.entry((entry.term, entry.index)).or_insert(entry), &copies);
        }
        let entries_term = pool.keys().next_back().map_or(0, |(term, _)| *term);
        Self {
            pool: EntryPool::new(pool.into()),
            remains: Rc::new(remains.into()),
            stored_term: hard_state.term,
            last_term: (!hard_state_lost).then_some(hard_state.term),
            hard_state_lost,
            highest_term: hard_state.term.max(entries_term),
            leader_tick: 0,
            leader: None,
            admission: Rejoin::new(node),
            stage: RepairStage::Resting(0),
            complain_at_tick: SALVAGE_TICKS,
        }
    }

    /// As [`RaftNode::holdings`], with what remains of the damaged part.
    pub fn holdings(&self, node: &RaftNode, rejoining: bool) -> Holdings {
        let (whole, remains, pool) =
            (node.holdings(rejoining), self.remains.borrow(), self.pool.borrow());
        Holdings {
            runs: whole.runs.iter().cloned().chain(remains.runs()).collect(),
            written: remains.written.max(whole.written),
            is_repairing: true,
            forgetful: whole.forgetful || remains.is_open_ended(),
            voters: node.voters_through(pool.values().filter(|entry| entry.index > node.applied())),
            ..whole
        }
    }

    pub fn entry(&self, index: u64, term: u64) -> Option<Entry> {
        self.pool.borrow().get(&(term, index)).cloned()
    }

    /// Learns the term and the leader from a message, which Raft never sees. Returns any answer.
    pub fn overhear(&mut self, message: &Message, node: &RaftNode) -> Option<Message> {
        if !matches!(message.msg_type, MessageType::MsgHeartbeat | MessageType::MsgAppend) {
            return None;
        }
        if message.term >= self.stored_term {
            (self.leader, self.leader_tick) = (Some(message.from), node.ticks);
            return None;
        }
        // That leader can admit nobody from a later term, so it has to step down, as in Raft.
        let (msg_type, to, term) = (MessageType::MsgAppendResponse, message.from, self.stored_term);
        Some(Message { msg_type, to, term, ..Message::new() })
    }

    /// If a hard state is lost, none is written, or the next start could not tell that it is.
    pub fn may_write_hard_state(&self) -> bool {
        !self.hard_state_lost
            && matches!(self.stage, RepairStage::Resting(_) | RepairStage::Asking(_))
    }

    /// Starts a round, if one is due.
    pub fn tick(&mut self, node: &RaftNode, rejoining: bool, fetcher: &Fetcher) {
        if !matches!(self.stage, RepairStage::Resting(until) if until <= node.ticks) {
            return;
        }
        let leaderless_ticks = node.ticks - self.leader_tick;
        let fence = self.last_term.filter(|_| leaderless_ticks >= FENCE_TICKS).map(|term| term + 1);
        let (node_id, local) = (node.options.node_id, self.holdings(node, rejoining));
        let round = RepairRound {
            fetcher: fetcher.clone(),
            pool: self.pool.clone(),
            remains: self.remains.clone(),
            peers: node.peers().collect(),
            evidence: Evidence { node_id, local, peers: BTreeMap::new(), fence },
            base: (node.applied_term(), node.applied()),
            salvage: node.options.salvage && leaderless_ticks >= SALVAGE_TICKS,
        };
        self.stage = RepairStage::Asking(Box::pin(round.run()));
    }

    /// Decides what to do once a round has ended. If that is to fetch a snapshot, returns it with
    /// those of its batches that are intact here.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        node: &RaftNode,
        hard_state: HardState,
        out: &mut Packets,
    ) -> Option<(Offer, Vec<Batch>)> {
        let RepairStage::Asking(round) = &mut self.stage else { return None };
        let Poll::Ready((finding, peers)) = round.as_mut().poll(context) else { return None };
        self.stage = RepairStage::Resting(node.ticks + ROUND_TICKS);
        let awaited = self.learn(&peers, node, hard_state.rejoining);
        let (log, options) = (node.path(), &node.options);
        let (entries, hard_state) = match finding {
            Finding::Snapshot(offer, spares) => return Some((offer, spares)),
            Finding::Restored(entries) => {
                tracing::info!(log, "repaired its log from its peers");
                (entries, hard_state)
            }
            // A blank replica that is told to vote gives up whatever only it and other blanks had.
            Finding::Replaced { entries, gave_up: false, .. }
                if !(hard_state.rejoining && options.salvage) =>
            {
                tracing::info!(log, "took the newest log that is intact among its peers");
                (entries, at_least(self.last_term.unwrap_or(self.highest_term) + 1, hard_state))
            }
            Finding::Replaced { mut entries, stranded, .. } => {
                tracing::error!(
                    log,
                    ?awaited,
                    "salvaged: what no node here has intact is given up"
                );
                // The entries after a gap move down to close it, and so need a new term. No
                // election reaches this one, and no other node picks it.
                let rank = options.members.nodes.range(..options.node_id).count();
                let term = self.highest_term.max(hard_state.term) + SALVAGE_TERMS + rank as u64;
                let moved = (node.applied() + entries.len() as u64 + 1..).zip(stranded);
                entries.extend(moved.map(|(index, payload)| Entry { index, term, payload }));
                (entries, HardState { term, vote: options.node_id, rejoining: false, ..hard_state })
            }
            Finding::Stuck(entries) => {
                let admitted_term = self.admission.admitted_term();
                let Some(term) = admitted_term.filter(|term| *term >= self.stored_term) else {
                    self.await_help(&awaited, node, out);
                    return None;
                };
                tracing::info!(log, "the leader has gone on without what this replica lost");
                let rejoining = hard_state.rejoining || self.hard_state_lost;
                (entries, HardState { rejoining, ..at_least(term, hard_state) })
            }
        };
        self.stage = RepairStage::Decided(entries, hard_state);
        None
    }

    /// Notes the terms and leaders that peers have shown, and returns the voters that were silent.
    fn learn(
        &mut self,
        peers: &BTreeMap<u64, Holdings>,
        node: &RaftNode,
        rejoining: bool,
    ) -> Vec<u64> {
        let local = self.holdings(node, rejoining);
        let mut awaited: BTreeSet<_> =
            quorums(peers.values().chain([&local])).into_iter().flatten().collect();
        awaited.retain(|id| *id != node.options.node_id && !peers.contains_key(id));
        for peer in peers.values() {
            let terms = peer.runs.iter().map(|run| run.end().0);
            self.highest_term = terms.fold(self.highest_term.max(peer.term), u64::max);
            self.leader_tick = if peer.has_leader { node.ticks } else { self.leader_tick };
        }
        // A lost vote for a peer was in a term that the peer has stored. A lost vote for itself can
        // be one term later.
        if awaited.is_empty() {
            self.last_term.get_or_insert(self.highest_term + 1);
        }
        awaited.into_iter().collect()
    }

    fn await_help(&mut self, awaited: &[u64], node: &RaftNode, out: &mut Packets) {
        if let Some(leader) = self.leader.take() {
            self.admission.ask(leader, out);
        }
        if node.ticks >= self.complain_at_tick {
            self.complain_at_tick = node.ticks + COMPLAINT_TICKS;
            complain(&node.path(), awaited);
        }
    }

    /// Takes the next step in replacing the damaged tail, by one commit and then one checkpoint. No
    /// write may be under way.
    pub fn advance(
        &mut self,
        node: &mut RaftNode,
        checkpoints: &mut Checkpoints,
    ) -> Option<RepairStep> {
        match std::mem::replace(&mut self.stage, RepairStage::Writing) {
            RepairStage::Decided(entries, hard_state) => {
                let term = entries.last().map_or(node.applied_term(), |last| last.term);
                let terms = node.raw.store().terms.clone();
                node.restart(at_least(term, hard_state), terms, entries.clone());
                let rejoin = hard_state.rejoining.then(|| self.admission.clone());
                return Some(RepairStep::Append(entries, rejoin));
            }
            RepairStage::Writing => {
                self.stage = RepairStage::Saving;
                node.log().give_up_remains();
                checkpoints.request();
            }
            RepairStage::Saving if !checkpoints.is_requested() => return Some(RepairStep::Done),
            other => self.stage = other,
        }
        None
    }
}

/// A vote holds only in its own term.
fn at_least(term: u64, hard_state: HardState) -> HardState {
    if term > hard_state.term { HardState { term, vote: 0, ..hard_state } } else { hard_state }
}
