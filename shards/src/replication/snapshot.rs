//! Brings a replica up to date when the entries that it needs are gone.
//!
//! The replica fetches the messages of a peer's snapshot that it lacks, swaps everything in with
//! one checkpoint, and only then acknowledges.

use std::rc::Rc;
use std::task::{Context, Poll};

use mortarmq_storage::record::{Batch, batches};
use mortarmq_storage::{Entry, HardState, Packs, Range, Result, Run};

use super::copy::SnapshotCopy;
use super::disk_fit::Allowance;
use super::fetcher::Fetcher;
use super::machine::{Machine, restore};
use super::node::RaftNode;
use super::offer::Offer;
use super::options::SALVAGE_TERMS;
use super::packet::{Holdings, Want};
use super::repair::Repairs;
use super::tasks::Task;
use crate::stored::decode;

#[derive(Default)]
pub(super) struct SnapshotReceiver(Option<SnapshotPhase>);

enum SnapshotPhase {
    /// The flag says whether all of it arrived.
    Fetching(Task<(Offer, Result<bool>)>),
    /// Waiting for the writes in flight.
    Draining(Offer, Packs),
    Saving(Task<Result<Offer>>),
}

impl SnapshotReceiver {
    pub fn is_idle(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the log is being replaced, so that Raft must not run.
    pub fn is_installing(&self) -> bool {
        matches!(self.0, Some(SnapshotPhase::Draining(..) | SnapshotPhase::Saving(_)))
    }

    /// Replaces the log with an empty one.
    pub fn start_blank(&mut self, node: &RaftNode) {
        self.0 = Some(SnapshotPhase::Draining(Offer::default(), node.log().no_packs()));
    }

    /// `spares` are batches of the snapshot that lie here unapplied.
    pub fn fetch(
        &mut self,
        mut offer: Offer,
        spares: Vec<Batch>,
        node: &RaftNode,
        fetcher: Fetcher,
        allowance: Rc<Allowance>,
    ) {
        let (log, term) = (node.log().clone(), offer.index_term);
        let (missing, local_log) = match may_differ(&offer, node) {
            true => (offer.ranges.clone(), None),
            false => (log.prepare_snapshot(&offer.ranges), Some(log.clone())),
        };
        let left = log.resume_fetching(&missing, |before| before.abs_diff(term) < SALVAGE_TERMS);
        let messages = |ranges: &[Range]| ranges.iter().map(Range::count).sum::<u64>();
        tracing::info!(
            log = node.path(),
            from = offer.from,
            messages = messages(&left),
            fetched_before = messages(&missing) - messages(&left),
            "fetching a snapshot"
        );
        let unapplied = node.unapplied_entries().take_while(|entry| entry.index <= offer.index);
        let unapplied: Vec<_> = unapplied.cloned().collect();
        let (from, budget_bytes) =
            ((offer.from, offer.index), node.options.share_bytes as usize / 8);
        self.0 = Some(SnapshotPhase::Fetching(Box::pin(async move {
            let mut spares = [spares, shared_batches(&fetcher, &offer, &unapplied).await].concat();
            spares.sort_by_key(|batch| (batch.header.stream, batch.header.first));
            let copy = SnapshotCopy { fetcher, local_log, spares, from, budget_bytes, allowance };
            let is_whole = copy.all(left, || log.pack_fetched(term)).await;
            if !matches!(is_whole, Ok(true)) {
                return (offer, is_whole);
            }
            let Some(state) = copy.fetcher.state(offer.from, &offer.head).await else {
                return (offer, Ok(false));
            };
            offer.state = state;
            (offer, Ok(true))
        })));
    }

    /// A snapshot that is all here. Unless it is then installed, it is given up.
    pub fn take_fetched(&mut self) -> Option<(Offer, Packs)> {
        let phase = self.0.take_if(|phase| matches!(phase, SnapshotPhase::Draining(..)))?;
        if let SnapshotPhase::Draining(offer, packs) = phase { Some((offer, packs)) } else { None }
    }

    /// Swaps a fetched snapshot in. No write and no checkpoint may be under way.
    pub fn install(
        &mut self,
        (offer, packs): (Offer, Packs),
        hard_state: HardState,
        node: &mut RaftNode,
        machine: &mut impl Machine,
    ) -> Result<()> {
        restore(machine, &offer.state, node.log())?;
        if may_differ(&offer, node) {
            node.log().forget_all();
        }
        let hard_state = HardState { commit: offer.index, ..hard_state };
        node.log().install(offer.index, offer.index_term, &offer.ranges, packs, hard_state);
        node.restart_at(offer.index_term, hard_state, machine);
        node.raw.raft.leader_id = offer.term.map_or(raft::INVALID_ID, |_| offer.from);
        let checkpoint = node.log().checkpoint(offer.state.clone());
        self.0 = Some(SnapshotPhase::Saving(Box::pin(async { checkpoint.await.map(|()| offer) })));
        Ok(())
    }

    /// Is ready when a phase has ended. After the last, it gives the snapshot to acknowledge.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        node: &RaftNode,
        repairs: &mut Repairs,
    ) -> Poll<Result<Option<Offer>>> {
        match &mut self.0 {
            Some(SnapshotPhase::Fetching(task)) => {
                task.as_mut().poll(context).map(|(offer, is_whole)| {
                    if let Some(error) = is_whole.as_ref().err().filter(|error| error.is_full()) {
                        tracing::error!("{error}; this node needs as much room as its leader uses");
                        // Nothing else can make room, and a majority has gone on without those files.
                        repairs.remove_aside(node);
                        drop(node.log().take_fetched());
                    }
                    self.0 = None;
                    if repairs.tolerate(is_whole, node)? == Some(true) {
                        self.0 = Some(SnapshotPhase::Draining(offer, node.log().take_fetched()));
                    }
                    Ok(None)
                })
            }
            // Memory already holds the snapshot, so there is no way back from a failure here.
            Some(SnapshotPhase::Saving(task)) => task.as_mut().poll(context).map_ok(|offer| {
                tracing::info!(log = node.path(), index = offer.index, "installed a snapshot");
                self.0 = None;
                Some(offer)
            }),
            Some(SnapshotPhase::Draining(..)) | None => Poll::Pending,
        }
    }
}

/// Whether a salvage may lie between what is applied here and a snapshot. Batches here could then
/// differ from those that have the same sequences there.
fn may_differ(offer: &Offer, node: &RaftNode) -> bool {
    offer.index == 0 || offer.index_term >= node.applied_term() + SALVAGE_TERMS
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
