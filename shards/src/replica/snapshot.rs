//! Brings a replica up to date when the entries that it needs are gone.
//!
//! A peer gives its state and pins its messages. The replica fetches those that it lacks, swaps
//! everything in with one checkpoint, and only then acknowledges.

use bytes::Bytes;
use mortarmq_storage::record::{Batch, batches};
use mortarmq_storage::{Entry, HardState, Packs, Range, Result, Run, Terms, View};
use raft::eraftpb::{Message, MessageType};

use super::copy::Copy;
use super::fetcher::Fetcher;
use super::open::{SALVAGE_TERMS, raft_node, restore};
use super::transfer::{Done, Phase};
use super::{Machine, Replica};
use crate::model::Now;
use crate::stored::backup::LogSnapshot;
use crate::stored::decode;
use crate::stored::peer::{Holdings, Packet, PeerMessage, PinnedHead, Want};

/// An offer is repeated after this long without a fetch, and withdrawn after much longer.
const REPEAT_MS: u64 = 1000;
const ABANDON_MS: u64 = 20_000;
/// A snapshot, at the node that sends it.
pub(super) struct Offered {
    pub index: u64,
    view: View,
    packet: Option<Packet>,
    fetched_ms: u64,
    sent_ms: Option<u64>,
}

impl Offered {
    pub fn is_abandoned(&self, now: Now) -> bool {
        now.ms() - self.fetched_ms > ABANDON_MS
    }
}

/// A snapshot, at the node that receives it.
#[derive(Default)]
pub(super) struct Offer {
    pub from: u64,
    /// The term in which `from` leads. `None` if this node wants it whoever leads.
    pub term: Option<u64>,
    pub index: u64,
    pub index_term: u64,
    pub ranges: Vec<Range>,
    pub state: Bytes,
}

impl Replica {
    pub(super) fn offer(&mut self, id: u64, machine: &impl Machine) {
        let (term, index, now_ms) = (self.term(), self.applied, self.now.ms());
        let index_term = self.applied_term();
        let Some(follower) = self.followers.get_mut(&id).filter(|f| !f.awaits_admission()) else {
            return;
        };
        let offered = follower.offered.get_or_insert_with(|| {
            let view = self.log.view();
            let message = PeerMessage::Offer { term, index, index_term, ranges: view.ranges() };
            let packet = Some(Packet { message, blobs: vec![machine.save()] });
            Offered { index, view, packet, fetched_ms: now_ms, sent_ms: None }
        });
        if offered.sent_ms.is_none_or(|sent| now_ms - sent.max(offered.fetched_ms) >= REPEAT_MS) {
            offered.sent_ms = Some(now_ms);
            self.outbox.extend(offered.packet.clone().map(|packet| (id, packet)));
        }
    }

    /// Pins a snapshot for a peer that is repairing its log. What is applied is committed, so a
    /// replica need not lead for that.
    pub(super) fn pin_snapshot(&mut self, peer: u64, machine: &impl Machine) -> Vec<Bytes> {
        let (index, view) = (self.applied, self.log.view());
        let head = PinnedHead { index, index_term: self.applied_term(), ranges: view.ranges() };
        let fetched_ms = self.now.ms();
        self.pinned.insert(peer, Offered { index, view, packet: None, fetched_ms, sent_ms: None });
        vec![crate::stored::encode(&head), machine.save()]
    }

    /// What is applied, for a backup.
    pub fn snapshot(&self, machine: &impl Machine) -> LogSnapshot {
        let (index, term, log) = (self.applied, self.applied_term(), &self.log);
        LogSnapshot {
            index,
            term,
            ranges: log.ranges(),
            bytes: log.held_bytes(),
            state: machine.save(),
        }
    }

    /// The messages of the snapshot that a peer is fetching.
    pub(super) fn pinned(&mut self, peer: u64, index: u64) -> Option<&View> {
        let offered = self.followers.get_mut(&peer).and_then(|follower| follower.offered.as_mut());
        let both = offered.into_iter().chain(self.pinned.get_mut(&peer));
        let offered = both.into_iter().find(|offered| offered.index == index)?;
        offered.fetched_ms = self.now.ms();
        Some(&offered.view)
    }

    pub(super) fn on_offer(&mut self, offer: Offer, term: u64) {
        if self.transfers.snapshot.is_none()
            && self.log_repair.is_none()
            && self.is_admitted_by(offer.from, term)
            && !(term >= self.term() && self.gives_way_to([(offer.index, offer.index_term)]))
            && self.needs(&offer)
        {
            self.fetch_snapshot(offer, Vec::new());
        }
    }

    /// Whether a salvage may lie between what is applied here and a snapshot. Batches here could
    /// then differ from those that have the same sequences there.
    fn may_differ(&self, offer: &Offer) -> bool {
        offer.index == 0 || offer.index_term >= self.applied_term() + SALVAGE_TERMS
    }

    /// `spares` are batches of the snapshot that lie here unapplied.
    pub(super) fn fetch_snapshot(&mut self, offer: Offer, mut spares: Vec<Batch>) {
        self.transfers.snapshot = Some(Phase::Fetching);
        let (missing, local_log) = match self.may_differ(&offer) {
            true => (offer.ranges.clone(), None),
            false => (self.log.prepare_snapshot(&offer.ranges), Some(self.log.clone())),
        };
        let (term, messages) =
            (offer.index_term, |ranges: &[Range]| ranges.iter().map(Range::count).sum::<u64>());
        let left =
            self.log.resume_fetching(&missing, |before| before.abs_diff(term) < SALVAGE_TERMS);
        let (fetcher, log, budget_bytes) =
            (self.transfers.fetcher.clone(), self.log.clone(), self.options.cache_bytes);
        tracing::info!(
            log = log.disk().path(""),
            from = offer.from,
            messages = messages(&left),
            fetched_before = messages(&missing) - messages(&left),
            "fetching a snapshot"
        );
        self.retire_dead(true);
        let unapplied =
            (self.applied + 1..=offer.index).map_while(|index| self.node.store().recent(index));
        let unapplied: Vec<_> = unapplied.cloned().collect();
        self.transfers.tasks.push(async move {
            spares.extend(shared_batches(&fetcher, &offer, &unapplied).await);
            spares.sort_by_key(|batch| (batch.header.stream, batch.header.first));
            let copy =
                Copy { fetcher, local_log, spares, from: (offer.from, offer.index), budget_bytes };
            Done::Snapshot(offer, copy.all(left, || log.pack_fetched(term)).await)
        });
    }

    /// Whether an offer is of use. If the log has reached it already, says so to the leader.
    fn needs(&mut self, offer: &Offer) -> bool {
        if offer.term != Some(self.term()) {
            return offer.term.is_none();
        }
        let log = &self.node.raft.raft_log;
        let reached = offer.index <= log.committed || log.match_term(offer.index, offer.index_term);
        if reached && offer.index <= log.persisted && self.unsynced.is_empty() {
            self.acknowledge(offer);
        }
        !reached
    }

    fn acknowledge(&mut self, offer: &Offer) {
        let (msg_type, to, index) = (MessageType::MsgAppendResponse, offer.from, offer.index);
        let message =
            offer.term.map(|term| Message { msg_type, to, term, index, ..Message::new() });
        self.send(message.into_iter().collect());
    }

    /// Swaps a fetched snapshot in. No write and no checkpoint may be under way.
    pub(super) fn install(
        &mut self,
        offer: Offer,
        packs: Packs,
        machine: &mut impl Machine,
    ) -> Result<()> {
        if !self.needs(&offer) {
            return Ok(());
        }
        restore(machine, &offer.state, &self.log)?;
        if self.may_differ(&offer) {
            self.log.forget_all();
        }
        let hard_state = HardState { commit: offer.index, ..self.hard_state() };
        self.log.install(offer.index, offer.index_term, &offer.ranges, packs, hard_state);
        let mut terms = Terms::default();
        terms.push(offer.index, offer.index_term);
        self.configuration = self.options.configuration(machine);
        self.node = raft_node(
            &self.options,
            &self.configuration,
            &self.log,
            hard_state,
            terms,
            offer.index,
            Vec::new(),
        );
        self.node.raft.leader_id = offer.term.map_or(raft::INVALID_ID, |_| offer.from);
        (self.applied, self.suspect_through) = (offer.index, 0);
        self.report_missing(machine);

        self.transfers.snapshot = Some(Phase::Saving);
        let checkpoint = self.log.checkpoint(offer.state.clone());
        self.transfers.tasks.push(async move { Done::Installed(offer, checkpoint.await) });
        Ok(())
    }

    pub(super) fn installed(&mut self, offer: &Offer) {
        tracing::info!(log = self.log.disk().path(""), index = offer.index, "installed a snapshot");
        self.transfers.snapshot = None;
        self.acknowledge(offer);
    }
}

/// The intact batches of those unapplied entries that are known to be part of a snapshot.
async fn shared_batches(fetcher: &Fetcher, offer: &Offer, unapplied: &[Entry]) -> Vec<Batch> {
    if unapplied.is_empty() {
        return Vec::new();
    }
    let answer = fetcher.ask(offer.from, Want::Holdings { term: 0 }).await.unwrap_or_default();
    let theirs: Holdings = answer.blobs.first().and_then(|blob| decode(blob)).unwrap_or_default();
    // A log that has a later entry of some term has all of that term's before it.
    let is_shared = |entry: &Entry| {
        let shows = |run: &Run| {
            let index = run.terms.first_of(entry.term).map(|first| first.max(entry.index));
            index.is_some_and(|index| run.terms.at(index) == entry.term)
        };
        entry.term == offer.index_term || theirs.runs.first().is_some_and(shows)
    };
    let shared = &unapplied[..unapplied.iter().rposition(is_shared).map_or(0, |last| last + 1)];
    let all = shared.iter().flat_map(|entry| batches(&entry.payload)).map(|(_, batch)| batch);
    all.filter(Batch::is_intact).collect()
}
