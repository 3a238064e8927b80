//! Moves stored data between peers: old entries, a snapshot's batches, and repairs.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use mortarmq_storage::record::{Batch, StreamId, batches};
use mortarmq_storage::{Damage, Entry, Error, Pack, Packs, Range, Result};

use super::snapshot::Offer;
use super::wire::{Packet, PeerMessage};
use super::{Machine, Replica};
use crate::tasks::Tasks;
use crate::time::TICK_MS;

const FETCH_BYTES: usize = 1 << 20;
const FETCH_TIMEOUT_TICKS: u64 = 3000 / TICK_MS;
/// A snapshot starts over only after this many fetches running get no answer.
const SNAPSHOT_SILENCES: u32 = 3;
const REPAIR_RETRY_TICKS: u64 = 500 / TICK_MS;
/// How many damaged ranges are remembered. The scrub finds any others again.
const DAMAGED_MAX: usize = 65_536;

#[derive(Default)]
pub(super) struct Transfers {
    pub tasks: Tasks<Done>,
    pub fetcher: Fetcher,
    pub snapshot: Option<Phase>,
    reading: BTreeSet<u64>,
    damaged: BTreeSet<Range>,
    repairing: bool,
    repair_at_tick: u64,
    repairs: usize,
}

pub(super) enum Phase {
    Fetching,
    /// Waiting for the writes in flight.
    Draining(Offer, Packs),
    Saving,
}

pub(super) enum Done {
    Entries(u64, Result<Vec<Entry>>),
    Served(u64, u64, Result<Vec<Batch>>),
    Snapshot(Offer, Result<Option<Packs>>),
    Installed(Offer, Result<()>),
    Repair(Range, Result<Option<Packs>>),
}

impl Transfers {
    pub fn is_installing(&self) -> bool {
        matches!(self.snapshot, Some(Phase::Draining(..) | Phase::Saving))
    }

    pub fn fetched(&mut self, serial: u64, lost: Option<u64>, blobs: Vec<Bytes>) {
        if let Some(slot) = self.fetcher.0.borrow_mut().answers.get_mut(&serial) {
            *slot = Some((lost, blobs));
        }
    }
}

/// Lets a task ask a peer for batches. The replica polls its tasks after every packet and tick.
#[derive(Clone, Default)]
pub(super) struct Fetcher(Rc<RefCell<Fetches>>);

/// The items that a peer has lost, or else its batches.
type Answer = (Option<u64>, Vec<Bytes>);

#[derive(Default)]
struct Fetches {
    ticks: u64,
    serial: u64,
    requests: Vec<(u64, Packet)>,
    answers: BTreeMap<u64, Option<Answer>>,
}

impl Fetcher {
    async fn ask(
        &self,
        peer: u64,
        offer: Option<u64>,
        stream: StreamId,
        from: u64,
    ) -> Option<Answer> {
        let (serial, deadline) = {
            let fetches = &mut *self.0.borrow_mut();
            fetches.serial += 1;
            let serial = fetches.serial;
            fetches
                .requests
                .push((peer, PeerMessage::Fetch { serial, offer, stream, from }.into()));
            fetches.answers.insert(serial, None);
            (serial, fetches.ticks + FETCH_TIMEOUT_TICKS)
        };
        let answered = std::future::poll_fn(|_| {
            let fetches = &mut *self.0.borrow_mut();
            if fetches.answers[&serial].is_none() && fetches.ticks < deadline {
                return Poll::Pending;
            }
            Poll::Ready(fetches.answers.remove(&serial).flatten())
        });
        answered.await
    }

    /// Copies a range from a peer, and says whether that worked. A snapshot goes on past items that
    /// the leader has lost, which are then repaired like any others.
    pub async fn copy(
        &self,
        peer: u64,
        offer: Option<u64>,
        Range { stream, mut first, last }: Range,
        pack: &mut Pack,
    ) -> Result<bool> {
        let mut silences = 0;
        while first <= last {
            let Some((lost, blobs)) = self.ask(peer, offer, stream, first).await else {
                if offer.is_some() && silences < SNAPSHOT_SILENCES {
                    silences += 1;
                    continue;
                }
                return Ok(false);
            };
            silences = 0;
            let before = first;
            first = lost.filter(|_| offer.is_some()).map_or(first, |lost| lost.saturating_add(1));
            for (_, batch) in blobs.iter().flat_map(batches) {
                let header = batch.header;
                let follows =
                    header.stream == stream && (header.first..=header.last()).contains(&first);
                if follows && first <= last && batch.is_intact() {
                    pack.add(&batch).await?;
                    first = header.last() + 1;
                }
            }
            if first <= before {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Replica {
    /// Reports damage, once, and has it repaired if there are peers.
    pub fn damaged(&mut self, damage: Damage) {
        let Some(range) = damage.items else { return };
        let known = |known: &Range| {
            known.stream == range.stream && known.first <= range.first && range.last <= known.last
        };
        if self.transfers.damaged.len() >= DAMAGED_MAX || self.transfers.damaged.iter().any(known) {
            return;
        }
        self.transfers.damaged.insert(range);
        let partition = crate::ids::PartitionId(range.stream.0).number();
        if self.options.voters.len() > 1 {
            tracing::error!(partition, "corrupt: {damage}; repairing it from a peer");
        } else {
            tracing::error!(
                partition,
                "corrupt: {damage}; /stats names the topic. Restore the file, or give these \
                 messages up with `mortarmq topics salvage TOPIC`"
            );
        }
    }

    /// The items that are known to be unreadable here.
    pub fn damage(&self) -> impl Iterator<Item = Range> {
        self.transfers.damaged.iter().copied()
    }

    /// Forgets the damage that no longer matters.
    pub fn retain_damage(&mut self, matters: impl FnMut(&Range) -> bool) {
        self.transfers.damaged.retain(matters);
    }

    /// Deals with the failure of a read, or of a write that nothing depends on yet.
    pub fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Error::Corrupt(damage)) => self.damaged(damage),
            Err(error) if error.is_full() || error.is_transient() => tracing::debug!("{error}"),
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    pub(super) fn fetch_entries(&mut self, low: u64) {
        if self.transfers.reading.insert(low) {
            let log = self.log.clone();
            let read = async move { Done::Entries(low, log.read_entries(low, FETCH_BYTES).await) };
            self.transfers.tasks.push(self.options.background.run(read));
        }
    }

    pub(super) fn on_fetch(
        &mut self,
        peer: u64,
        serial: u64,
        offer: Option<u64>,
        stream: StreamId,
        from: u64,
    ) {
        let offered = self.followers.get_mut(&peer).and_then(|follower| follower.offered.as_mut());
        let read: crate::tasks::Task<_> = match (offer, offered) {
            (None, _) => Box::pin(self.log.read(stream, from, FETCH_BYTES)),
            (Some(index), Some(offered)) if offered.index == index => {
                offered.fetched_ms = self.now.ms();
                Box::pin(offered.view.read(stream, from, FETCH_BYTES))
            }
            (Some(_), _) => Box::pin(async { Ok(Vec::new()) }),
        };
        let serve = async move { Done::Served(peer, serial, read.await) };
        self.transfers.tasks.push(self.options.background.run(serve));
    }

    pub(super) fn tick_transfers(&mut self) {
        self.transfers.fetcher.0.borrow_mut().ticks = self.ticks;
        // No peer can give what has been trimmed or deleted. What replay found may not be applied
        // yet.
        if self.applied >= self.suspect_through {
            let retained =
                self.transfers.damaged.iter().filter_map(|range| self.log.retained(*range));
            self.transfers.damaged = retained.filter(|range| range.first <= range.last).collect();
        }
        self.start_repair();
    }

    fn start_repair(&mut self) {
        let (peers, transfers) = (self.peers().collect::<Vec<_>>(), &mut self.transfers);
        let busy = transfers.repairing || transfers.snapshot.is_some();
        if busy
            || peers.is_empty()
            || transfers.damaged.is_empty()
            || self.ticks < transfers.repair_at_tick
        {
            return;
        }
        // Taking turns keeps a range that no peer has from holding up the others.
        let turn = transfers.repairs / peers.len() % transfers.damaged.len();
        let Some(&range) = transfers.damaged.iter().nth(turn) else { return };
        let peer = peers[transfers.repairs % peers.len()];
        let (mut pack, fetcher) = (self.log.pack(), transfers.fetcher.clone());
        transfers.repairing = true;
        transfers.tasks.push(async move {
            let packs = match fetcher.copy(peer, None, range, &mut pack).await {
                Ok(true) => pack.finish().await.map(Some),
                failed => failed.map(|_| None),
            };
            Done::Repair(range, packs)
        });
    }

    pub(super) fn poll_transfers(
        &mut self,
        context: &mut Context<'_>,
        machine: &mut impl Machine,
    ) -> Result<()> {
        loop {
            let quiet =
                self.unsynced.is_empty() && !self.node.has_ready() && !self.upkeep.is_saving();
            let drained = |phase: &mut Phase| quiet && matches!(phase, Phase::Draining(..));
            if let Some(Phase::Draining(offer, packs)) = self.transfers.snapshot.take_if(drained) {
                self.install(offer, packs, machine);
            }
            let finished = self.transfers.tasks.poll(context);
            self.outbox.append(&mut self.transfers.fetcher.0.borrow_mut().requests);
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
            Done::Served(peer, serial, read) => {
                let lost = match &read {
                    Err(Error::Corrupt(damage)) => damage.items.map(|items| items.last),
                    _ => None,
                };
                let batches = self.tolerate(read)?.unwrap_or_default();
                let blobs = batches.iter().map(|batch| batch.record().clone()).collect();
                let message = PeerMessage::Fetched { serial, lost };
                self.outbox.push((peer, Packet { message, blobs }));
            }
            Done::Snapshot(offer, packs) => {
                if let Some(error) = packs.as_ref().err().filter(|error| error.is_full()) {
                    tracing::error!("{error}; this node needs as much room as its leader uses");
                }
                let packs = self.tolerate(packs)?.flatten();
                self.transfers.snapshot = packs.map(|packs| Phase::Draining(offer, packs));
            }
            // Memory already holds the snapshot, so there is no way back from a failure here.
            Done::Installed(offer, saved) => saved.map(|()| self.installed(&offer))?,
            Done::Repair(range, packs) => {
                self.transfers.repairing = false;
                if let Some(packs) = self.tolerate(packs)?.flatten() {
                    tracing::info!(range.first, range.last, "repaired messages from a peer");
                    self.log.adopt(packs);
                    self.transfers.damaged.remove(&range);
                    self.request_checkpoint();
                    self.start_repair();
                } else {
                    self.transfers.repairs += 1;
                    self.transfers.repair_at_tick = self.ticks + REPAIR_RETRY_TICKS;
                }
            }
        }
        Ok(())
    }
}
