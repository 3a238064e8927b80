//! Brings a follower up to date when the entries that it needs are gone.
//!
//! The leader offers its state and pins its messages. The follower fetches those that it lacks,
//! swaps everything in with one checkpoint, and only then acknowledges.

use bytes::Bytes;
use mortarmq_storage::{Ballot, Packs, Range, Terms, View};
use raft::eraftpb::{Message, MessageType};

use super::open::raft_node;
use super::transfer::{Done, Phase};
use super::wire::{Packet, PeerMessage};
use super::{Machine, Replica};
use crate::time::Now;

/// An offer is repeated after this long without a fetch, and withdrawn after much longer.
const REPEAT_MS: u64 = 1000;
const ABANDON_MS: u64 = 20_000;

/// An offer, at the leader.
pub(super) struct Offered {
    pub index: u64,
    pub view: View,
    packet: Packet,
    pub fetched_ms: u64,
    sent_ms: Option<u64>,
}

impl Offered {
    pub fn is_abandoned(&self, now: Now) -> bool {
        now.ms() - self.fetched_ms > ABANDON_MS
    }
}

/// An offer, at the follower.
pub(super) struct Offer {
    pub from: u64,
    pub term: u64,
    pub index: u64,
    pub index_term: u64,
    pub ranges: Vec<Range>,
    pub state: Bytes,
}

impl Replica {
    pub(super) fn offer(&mut self, id: u64, machine: &impl Machine) {
        let (term, index, now_ms) = (self.term(), self.applied, self.now.ms());
        let Ok(index_term) = self.node.raft.raft_log.term(index) else { return };
        let Some(follower) = self.followers.get_mut(&id).filter(|f| !f.awaits_admission()) else {
            return;
        };
        let offered = follower.offered.get_or_insert_with(|| {
            let view = self.log.view();
            let message = PeerMessage::Offer { term, index, index_term, ranges: view.ranges() };
            let packet = Packet { message, blobs: vec![machine.save()] };
            Offered { index, view, packet, fetched_ms: now_ms, sent_ms: None }
        });
        if offered.sent_ms.is_none_or(|sent| now_ms - sent.max(offered.fetched_ms) >= REPEAT_MS) {
            offered.sent_ms = Some(now_ms);
            self.outbox.push((id, offered.packet.clone()));
        }
    }

    pub(super) fn on_offer(&mut self, offer: Offer) {
        if self.transfers.snapshot.is_some()
            || !self.is_admitted_by(offer.from, offer.term)
            || !self.needs(&offer)
        {
            return;
        }
        tracing::info!(log = self.log.disk().path(""), from = offer.from, "fetching a snapshot");
        self.transfers.snapshot = Some(Phase::Fetching);
        let (mut pack, fetcher) = (self.log.pack(), self.transfers.fetcher.clone());
        let missing = self.log.prepare_snapshot(&offer.ranges);
        self.retire_dead(true);
        self.transfers.tasks.push(async move {
            let packs = async {
                for range in missing {
                    if !fetcher.copy(offer.from, Some(offer.index), range, &mut pack).await? {
                        return Ok(None);
                    }
                }
                pack.finish().await.map(Some)
            };
            let packs = packs.await;
            Done::Snapshot(offer, packs)
        });
    }

    /// Whether an offer is of use. If the log has reached it already, says so to the leader.
    fn needs(&mut self, offer: &Offer) -> bool {
        if offer.term != self.term() {
            return false;
        }
        let log = &self.node.raft.raft_log;
        let reached = offer.index <= log.committed || log.match_term(offer.index, offer.index_term);
        if reached && offer.index <= log.persisted && self.unsynced.is_empty() {
            self.acknowledge(offer);
        }
        !reached
    }

    fn acknowledge(&mut self, offer: &Offer) {
        let (msg_type, to) = (MessageType::MsgAppendResponse, offer.from);
        self.send(vec![Message {
            msg_type,
            to,
            term: offer.term,
            index: offer.index,
            ..Message::new()
        }]);
    }

    /// Swaps a fetched snapshot in. No write and no checkpoint may be under way.
    pub(super) fn install(&mut self, offer: Offer, packs: Packs, machine: &mut impl Machine) {
        if !self.needs(&offer) {
            return;
        }
        let ballot = Ballot { commit: offer.index, ..self.ballot() };
        self.log.install(offer.index, offer.index_term, &offer.ranges, packs, ballot);
        machine.restore(&offer.state);
        let mut terms = Terms::default();
        terms.push(offer.index, offer.index_term);
        self.node = raft_node(&self.options, &self.log, ballot, terms, offer.index, Vec::new());
        self.node.raft.leader_id = offer.from;
        (self.applied, self.suspect_through) = (offer.index, 0);

        self.transfers.snapshot = Some(Phase::Saving);
        let checkpoint = self.log.checkpoint(offer.state.clone());
        self.transfers.tasks.push(async move { Done::Installed(offer, checkpoint.await) });
    }

    pub(super) fn installed(&mut self, offer: &Offer) {
        tracing::info!(log = self.log.disk().path(""), index = offer.index, "installed a snapshot");
        self.transfers.snapshot = None;
        self.acknowledge(offer);
    }
}
