//! Runs a replica's disk and peer work, and answers what its peers fetch.

use std::collections::{BTreeSet, VecDeque};
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::record::{Batch, StreamId};
use mortarmq_storage::{Entry, Error, Packs, Range, Result};

use super::fetcher::Fetcher;
use super::log_repair::Progress;
use super::repair::Repaired;
use super::snapshot::Offer;
use super::tasks::Task;
use super::{Machine, Replica};
use crate::model::TICK_MS;
use crate::replica::Tasks;
use crate::stored::peer::{Packet, PeerMessage, Want};

pub(super) const FETCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Transfers {
    pub tasks: Tasks<Done>,
    pub fetcher: Fetcher,
    pub snapshot: Option<Phase>,
    reading: BTreeSet<u64>,
    /// The fetches from a snapshot that wait for their turn, each with its peer and serial.
    waiting: VecDeque<(u64, u64, (u64, StreamId, u64))>,
}

pub(super) enum Phase {
    Fetching,
    /// Waiting for the writes in flight.
    Draining(Offer, Packs),
    Saving,
}

pub(super) enum Done {
    Entries(u64, Result<Vec<Entry>>),
    /// What to answer a peer's fetch with.
    Served(u64, u64, Result<Vec<Bytes>>),
    /// The same, for a read that was paced.
    Copied(u64, u64, Result<Vec<Bytes>>),
    /// A snapshot's fetch has ended. The flag says whether all of it arrived.
    Snapshot(Offer, Result<bool>),
    Installed(Offer, Result<()>),
    Repair(Vec<Range>, Result<Repaired>),
    LogRepair(Progress),
    Tidied(Result<()>),
}

impl Transfers {
    pub fn new(seed: u64) -> Self {
        Self { fetcher: Fetcher::new(seed), ..Self::default() }
    }

    pub fn is_installing(&self) -> bool {
        matches!(self.snapshot, Some(Phase::Draining(..) | Phase::Saving))
    }
}

impl Replica {
    /// Starts as many reads for followers that are behind as the pace allows.
    fn feed_followers(&mut self) {
        // A voter comes first, and is not held to the rate for moves.
        while let Some(at) = (self.transfers.waiting.iter())
            .position(|(peer, ..)| self.is_voter(*peer))
            .or((!self.transfers.waiting.is_empty()).then_some(0))
            && let Some(bytes) =
                self.start_read(!self.is_voter(self.transfers.waiting[at].0), FETCH_BYTES)
        {
            let (peer, serial, (index, stream, from)) =
                self.transfers.waiting.remove(at).expect("there is one");
            let read = match self.pinned(peer, index) {
                Some(view) => records(view.read(stream, from, bytes)),
                None => Box::pin(async { Ok(Vec::new()) }),
            };
            let read = async move { Done::Copied(peer, serial, read.await) };
            self.transfers.tasks.push(self.options.background.run(read));
        }
        let most = (self.options.cache_bytes / 4).clamp(FETCH_BYTES, 4 * FETCH_BYTES);
        // The follower that is nearest comes first, since it may be a voter.
        for low in self.node.store().wanted.take().into_iter().rev() {
            let is_move = self.is_moving_from(low);
            if self.transfers.reading.contains(&low) {
                continue;
            }
            let Some(bytes) = self.start_read(is_move, most) else {
                self.node.mut_store().wanted.get_mut().insert(low);
                continue;
            };
            let log = self.log.clone();
            self.transfers.reading.insert(low);
            let read = async move { Done::Entries(low, log.read_entries(low, bytes).await) };
            self.transfers.tasks.push(self.options.background.run(read));
        }
    }

    fn start_read(&mut self, is_move: bool, most: usize) -> Option<usize> {
        if is_move { self.pace.start_move(most) } else { self.pace.start(most) }
    }

    /// Whether no voter waits for this entry.
    fn is_moving_from(&self, index: u64) -> bool {
        let next = |id: &u64| Some(self.node.raft.prs().get(*id)?.next_idx);
        self.configuration.voters.iter().all(|id| next(id) != Some(index))
    }

    /// Tells peers that their fetches are queued behind the move rate limit, so that they do not
    /// time out.
    pub(super) fn tick_transfers(&mut self) {
        let is_limited = self.options.members.scale.move_rate.is_some();
        if is_limited && self.ticks.is_multiple_of(1000 / TICK_MS) {
            for (peer, serial, (index, ..)) in self.transfers.waiting.clone() {
                self.pinned(peer, index);
                self.outbox.push((peer, PeerMessage::Queued { serial }.into()));
            }
        }
    }

    /// Answers the fetches that have come.
    fn serve_fetches(&mut self, machine: &impl Machine) {
        for (peer, serial, want) in std::mem::take(&mut self.fetches) {
            let ready = |blobs: Vec<Bytes>| -> Task<_> { Box::pin(async { Ok(blobs) }) };
            let blobs = match want {
                Want::Batches { offer: None, stream, from } => {
                    records(self.log.read(stream, from, FETCH_BYTES))
                }
                Want::Batches { offer: Some(index), stream, from } => {
                    self.transfers.waiting.push_back((peer, serial, (index, stream, from)));
                    continue;
                }
                Want::Holdings { term } => {
                    self.fence(term);
                    ready(vec![crate::stored::encode(&self.holdings())])
                }
                Want::Entry { index, term } => match self.entry_in_memory(index, term) {
                    Some(entry) => ready(vec![entry.payload]),
                    None => self.read_entry(index, term),
                },
                Want::Snapshot => ready(self.pin_snapshot(peer, machine)),
            };
            let serve = async move { Done::Served(peer, serial, blobs.await) };
            self.transfers.tasks.push(self.options.background.run(serve));
        }
    }

    /// An entry that cannot be read is no loss in itself, since it is applied.
    fn read_entry(&self, index: u64, term: u64) -> Task<Result<Vec<Bytes>>> {
        let log = self.log.clone();
        Box::pin(async move {
            let entries = log.read_entries(index, 0).await.unwrap_or_default().into_iter();
            Ok(entries.filter(|entry| entry.term == term).map(|entry| entry.payload).collect())
        })
    }

    /// Whether nothing is being written, so that the log can be changed as a whole.
    pub(super) fn is_quiet(&self) -> bool {
        self.unsynced.is_empty() && !self.node.has_ready() && !self.checkpoints.is_saving()
    }

    pub(super) fn poll_transfers(
        &mut self,
        context: &mut Context<'_>,
        machine: &mut impl Machine,
    ) -> Result<()> {
        self.serve_fetches(machine);
        loop {
            let quiet = self.is_quiet();
            let drained = |phase: &mut Phase| quiet && matches!(phase, Phase::Draining(..));
            if let Some(Phase::Draining(offer, packs)) = self.transfers.snapshot.take_if(drained) {
                self.install(offer, packs, machine)?;
            }
            self.feed_followers();
            let finished = self.transfers.tasks.poll(context);
            self.transfers.fetcher.take_requests(&mut self.outbox);
            if finished.is_empty() {
                return Ok(());
            }
            finished.into_iter().try_for_each(|done| self.finish(done))?;
        }
    }

    fn finish(&mut self, done: Done) -> Result<()> {
        match done {
            Done::Entries(low, entries) => {
                self.transfers.reading.remove(&low);
                let bytes = entries.iter().flatten().map(|entry| entry.payload.len()).sum();
                self.pace.finished(bytes);
                self.pace.moved(if self.is_moving_from(low) { bytes } else { 0 });
                let entries = match entries {
                    Err(Error::Corrupt(damage)) => {
                        tracing::error!("corrupt: {damage}; the follower gets a snapshot instead");
                        None
                    }
                    entries => self.tolerate(entries)?,
                };
                if let Some(entries) = entries.filter(|entries| !entries.is_empty()) {
                    self.forward(low, entries);
                }
            }
            Done::Copied(peer, serial, read) => {
                let bytes = read.iter().flatten().map(Bytes::len).sum();
                self.pace.finished(bytes);
                self.pace.moved(if self.is_voter(peer) { 0 } else { bytes });
                self.finish(Done::Served(peer, serial, read))?;
            }
            Done::Served(peer, serial, read) => {
                let lost = match &read {
                    Err(Error::Corrupt(damage)) => damage.items.map(|items| items.last),
                    _ => None,
                };
                let blobs = self.tolerate(read)?.unwrap_or_default();
                let message = PeerMessage::Fetched { serial, lost };
                self.outbox.push((peer, Packet { message, blobs }));
            }
            Done::Snapshot(offer, is_whole) => {
                if let Some(error) = is_whole.as_ref().err().filter(|error| error.is_full()) {
                    tracing::error!("{error}; this node needs as much room as its leader uses");
                    // Nothing else can make room, and a majority has gone on without those files.
                    self.remove_aside();
                    drop(self.log.take_fetched());
                }
                let is_whole = self.tolerate(is_whole)? == Some(true);
                self.transfers.snapshot =
                    is_whole.then(|| Phase::Draining(offer, self.log.take_fetched()));
            }
            // Memory already holds the snapshot, so there is no way back from a failure here.
            Done::Installed(offer, saved) => saved.map(|()| self.installed(&offer))?,
            Done::Repair(ranges, round) => self.repaired(&ranges, round)?,
            Done::LogRepair(progress) => self.on_progress(progress),
            Done::Tidied(removed) => _ = self.tolerate(removed)?,
        }
        Ok(())
    }

    /// Removes the files of a log that could not be opened, now that a new one replaces it.
    pub(super) fn remove_aside(&mut self) {
        let log = self.log.clone();
        self.transfers.tasks.push(async move { Done::Tidied(log.remove_aside().await) });
    }
}

fn records(read: impl Future<Output = Result<Vec<Batch>>> + 'static) -> Task<Result<Vec<Bytes>>> {
    Box::pin(async { Ok(read.await?.iter().map(|batch| batch.record().clone()).collect()) })
}
