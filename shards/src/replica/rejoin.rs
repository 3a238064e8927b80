//! The safe return of a replica that may have lost entries or votes.
//!
//! Raft relies on both, so until it is admitted it neither votes nor counts towards a majority. A
//! leader first proves that it is not a deposed one by committing a fresh entry without it. Once
//! the replica has stored that entry, it holds everything that it can have helped to commit before
//! the loss.

use raft::eraftpb::{Message, MessageType};

use super::Replica;
use super::followers::Admission;
use super::log_repair::{LogRepair, complain};
use super::snapshot::Offer;
use super::transfer::Phase;
use crate::model::{MemberPhase, TICK_MS};
use crate::stored::peer::PeerMessage;

/// How often a replica that no leader admits logs that.
const COMPLAINT_TICKS: u64 = 10_000 / TICK_MS;

#[derive(Clone)]
pub(super) struct Rejoin {
    pub nonce: u64,
    admitted: Option<Admitted>,
}

#[derive(Clone, Copy)]
struct Admitted {
    leader: u64,
    term: u64,
    index: u64,
}

impl Rejoin {
    pub fn new(nonce: u64) -> Self {
        Self { nonce, admitted: None }
    }

    /// The term of the last leader that admitted it.
    pub fn admitted_term(&self) -> Option<u64> {
        self.admitted.map(|admitted| admitted.term)
    }
}

impl Replica {
    /// Whether it has yet to win back its vote, or would lose it again by a restart.
    pub fn is_rejoining(&self) -> bool {
        self.rejoin.is_some() || self.log_repair.is_some() || self.log.hard_state().rejoining
    }

    /// Whether a leader's messages may reach Raft. If not, asks that leader for admission.
    pub(super) fn is_admitted_by(&mut self, leader: u64, term: u64) -> bool {
        let Some(rejoin) = &self.rejoin else { return true };
        let admitted = rejoin.admitted.is_some_and(|by| (by.leader, by.term) == (leader, term));
        if !admitted {
            self.outbox.push((leader, PeerMessage::Rejoin { nonce: rejoin.nonce }.into()));
        }
        admitted
    }

    /// Whether a message may reach Raft.
    pub(super) fn screen(&mut self, message: &Message) -> bool {
        match message.msg_type {
            MessageType::MsgHeartbeat | MessageType::MsgAppend => {
                let forgot = message.msg_type == MessageType::MsgHeartbeat
                    && message.term >= self.term()
                    && message.commit > self.last_index();
                if forgot && self.rejoin.is_none() {
                    tracing::error!("this replica lacks entries that it acknowledged; rejoining");
                    self.rejoin = Some(Rejoin::new(self.options.seed ^ self.ticks));
                }
                let entries = message.entries.iter().map(|entry| (entry.index, entry.term));
                let marks = entries.chain([(message.index, message.log_term)]);
                let overruled = message.term >= self.term() && self.gives_way_to(marks);
                self.is_admitted_by(message.from, message.term) && !forgot && !overruled
            }
            MessageType::MsgTimeoutNow => self.may_stand(),
            _ => self.rejoin.is_none(),
        }
    }

    /// Starts again from nothing if some of a leader's entries, each an index and a term,
    /// contradict those that are committed here. Only a salvage while this node was away can cause
    /// that.
    pub(super) fn gives_way_to(&mut self, entries: impl IntoIterator<Item = (u64, u64)>) -> bool {
        let log = &self.node.raft.raft_log;
        let term_at = |index| log.term(index).unwrap_or(0);
        let contradicts = |(index, term): (u64, u64)| match term_at(index) {
            _ if index > log.committed || term == 0 => false,
            0 => term > term_at(log.committed),
            stored => stored != term,
        };
        let contradicted = entries.into_iter().any(contradicts);
        if contradicted && self.transfers.snapshot.is_none() {
            tracing::error!(
                log = self.log.disk().path(""),
                "a salvage gave up entries that this replica holds; fetching the log afresh"
            );
            self.rejoin = Some(Rejoin::new(self.options.seed ^ self.ticks));
            self.transfers.snapshot = Some(Phase::Draining(Offer::default(), self.log.no_packs()));
        }
        contradicted
    }

    pub(super) fn tick_rejoin(&mut self) {
        let is_alone =
            self.rejoin.is_some() && self.log_repair.is_none() && self.leader().is_none();
        if is_alone && self.ticks % COMPLAINT_TICKS == COMPLAINT_TICKS / 2 {
            let silent: Vec<_> = self.peers().filter(|peer| !self.heard.remove(peer)).collect();
            let log = self.log.disk().path("");
            match self.options.members.phase(self.options.node_id) {
                Some(MemberPhase::Joining) => {
                    tracing::warn!(log, ?silent, "waiting for a leader to catch up from")
                }
                _ => complain(&log, &silent),
            }
        }
    }

    pub(super) fn on_rejoin(&mut self, id: u64, nonce: u64) {
        self.track_leadership();
        let Some(follower) = self.followers.get(&id) else { return };
        match follower.admission.filter(|admission| admission.nonce == nonce) {
            Some(admission) if admission.granted => self.admit(id, admission),
            Some(_) => {}
            None => {
                self.node.raft.abort_leader_transfer();
                self.forget_progress(id);
                let index = self.propose(bytes::Bytes::new());
                if let Some(follower) = self.followers.get_mut(&id) {
                    follower.forget_progress();
                    follower.admission = Some(Admission { nonce, index, granted: false });
                }
            }
        }
    }

    fn forget_progress(&mut self, id: u64) {
        let next = self.last_index() + 1;
        if let Some(progress) = self.node.raft.mut_prs().get_mut(id) {
            progress.matched = 0;
            progress.become_probe();
            (progress.next_idx, progress.committed_index) = (next, 0);
        }
    }

    pub(super) fn grant_admissions(&mut self) {
        let committed = self.node.raft.raft_log.committed;
        let due = self.followers.iter_mut().filter_map(|(&id, follower)| {
            let due = follower.admission.as_mut().filter(|a| !a.granted && a.index <= committed)?;
            due.granted = true;
            Some((id, *due))
        });
        for (id, admission) in due.collect::<Vec<_>>() {
            // Messages that were made before the reset still acknowledge entries that it has
            // dropped.
            self.node.raft.msgs.retain(|message| message.to != id);
            self.forget_progress(id);
            self.admit(id, admission);
        }
    }

    fn admit(&mut self, id: u64, Admission { nonce, index, .. }: Admission) {
        self.outbox.push((id, PeerMessage::Admit { nonce, term: self.term(), index }.into()));
    }

    pub(super) fn on_admit(&mut self, leader: u64, nonce: u64, term: u64, index: u64) {
        let pending = self.log_repair.as_mut().map(LogRepair::admission).or(self.rejoin.as_mut());
        if let Some(rejoin) = pending.filter(|rejoin| rejoin.nonce == nonce)
            && rejoin.admitted.is_none_or(|earlier| earlier.term <= term)
        {
            rejoin.admitted = Some(Admitted { leader, term, index });
        }
    }

    pub(super) fn finish_rejoin(&mut self) {
        let Some(admitted) = self.rejoin.as_ref().and_then(|rejoin| rejoin.admitted) else {
            return;
        };
        // An applied entry is committed, so it is the one that the leader named and not a rival at
        // the same index.
        if self.applied >= admitted.index && self.log_repair.is_none() {
            let raft = &mut self.node.raft;
            if raft.term == admitted.term {
                // It may have voted in this term before the loss.
                raft.vote = admitted.leader;
            }
            self.rejoin = None;
            self.remove_aside();
            tracing::info!(log = self.log.disk().path(""), "caught up, and votes again");
        }
    }
}
