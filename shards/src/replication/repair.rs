//! Keeps track of applied batches that cannot be read, and fetches them from any peer.

use std::collections::BTreeSet;
use std::task::Context;

use mortarmq_storage::record::{BatchHeader, batches};
use mortarmq_storage::{Damage, Entry, Error, Packs, Range, Result};

use super::fetcher::Fetcher;
use super::machine::Machine;
use super::node::RaftNode;
use super::tasks::Tasks;
use crate::model::{PartitionId, StreamKind, TICK_MS};

const RETRY_TICKS: u64 = 500 / TICK_MS;
/// How many damaged ranges are remembered. The scrub finds any others again.
const DAMAGED_MAX: usize = 65_536;
/// How many ranges one round takes on. They share their packs and their checkpoint.
const ROUND_RANGES: usize = 256;

#[derive(Default)]
pub(super) struct Repairs {
    damaged: BTreeSet<Range>,
    /// The damaged ranges that no peer could give.
    refused: BTreeSet<Range>,
    /// The last entry that may have damaged batches.
    suspect_through: u64,
    /// At most one. It gives what it has fetched, and the ranges that no peer gave.
    round: Tasks<Result<(Packs, Vec<Range>)>>,
    /// What the last round took on. The next starts after those, so that ranges which no peer has
    /// cannot starve the rest.
    tried: Vec<Range>,
    /// The log's reset count when that round began.
    resets: u64,
    not_before_tick: u64,
    removing: Tasks<Result<()>>,
}

impl Repairs {
    /// Takes over a log that was opened or replaced. `damage` was found in its unapplied entries.
    pub fn start(&mut self, damage: Vec<Damage>, node: &RaftNode, machine: &impl Machine) {
        self.suspect_through = if damage.is_empty() { 0 } else { node.last_index() };
        // Messages that no file holds are reported without waiting for a read to meet them.
        let is_missed = |damage: &Damage| damage.items.is_some_and(|items| machine.misses(&items));
        for damage in damage.into_iter().chain(node.log().missing().into_iter().filter(is_missed)) {
            self.report(damage, node);
        }
    }

    pub fn is_suspect(&self, entry: &Entry) -> bool {
        entry.index <= self.suspect_through
    }

    /// Reports as damaged the batches of an entry that no node had intact.
    pub fn inspect(&mut self, entry: &Entry, node: &RaftNode) {
        for (_, batch) in batches(&entry.payload).filter(|(_, batch)| !batch.is_intact()) {
            let header @ BatchHeader { stream, first, .. } = batch.header;
            self.suspect_through = self.suspect_through.max(entry.index);
            self.report(node.log().gap(Range { stream, first, last: header.last() }), node);
        }
    }

    pub fn report(&mut self, damage: Damage, node: &RaftNode) {
        let Some(range) = damage.items else { return };
        if self.damaged.len() >= DAMAGED_MAX || covers(&self.damaged, range) {
            return;
        }
        self.damaged.retain(|known| {
            known.stream != range.stream || known.first < range.first || known.last > range.last
        });
        self.damaged.insert(range);
        let partition = partition_number(range);
        if !node.is_alone() {
            tracing::error!(partition, "corrupt: {damage}; repairing it from a peer");
        } else {
            tracing::error!(
                partition,
                "corrupt: {damage}; /stats names the topic. Restore the file, or give these \
                 messages up with `mortarmq topics salvage TOPIC`"
            );
        }
    }

    pub fn damage(&self) -> impl Iterator<Item = Range> {
        self.damaged.iter().copied()
    }

    pub fn beyond_repair(&self, node: &RaftNode) -> Vec<Range> {
        self.damage().filter(|range| node.is_alone() || covers(&self.refused, *range)).collect()
    }

    pub fn review(&mut self, node: &RaftNode, machine: &impl Machine) {
        // What replay found may not be applied yet.
        if node.applied() >= self.suspect_through {
            let retained = self.damage().map(|range| node.log().retained(range));
            let missed = |range: &Range| range.first <= range.last && machine.misses(range);
            self.damaged = retained.filter(missed).collect();
        }
    }

    pub fn tolerate<T>(&mut self, result: Result<T>, node: &RaftNode) -> Result<Option<T>> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Error::Corrupt(damage)) => self.report(damage, node),
            Err(error) if error.is_full() || error.is_transient() => tracing::debug!("{error}"),
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    /// Removes the files of a log that could not be opened, now that a new one replaces it.
    pub fn remove_aside(&mut self, node: &RaftNode) {
        let log = node.log().clone();
        self.removing.push(async move { log.remove_aside().await });
    }

    /// Starts a round, if one is due.
    pub fn tick(&mut self, node: &RaftNode, fetcher: &Fetcher) {
        let peers: Vec<_> = node.peers().collect();
        if !self.round.is_empty() || node.ticks < self.not_before_tick || peers.is_empty() {
            return;
        }
        let (tried, untried): (Vec<_>, Vec<_>) =
            self.damage().partition(|range| Some(range) <= self.tried.last());
        // A pack takes each stream's batches in order.
        let mut ranges = if untried.is_empty() { tried } else { untried };
        ranges.truncate(ROUND_RANGES);
        if ranges.is_empty() {
            return;
        }
        (self.tried, self.resets) = (ranges.clone(), node.log().resets());
        let (mut pack, fetcher) = (node.log().pack(), fetcher.clone());
        self.round.push(async move {
            let (mut missing, mut done) = (Vec::new(), None::<Range>);
            for range in ranges {
                let passed =
                    done.filter(|done| done.stream == range.stream).map_or(0, |done| done.last);
                let rest = Range { first: range.first.max(passed + 1), ..range };
                missing.extend(fetcher.gather(&peers, rest, &mut pack).await?);
                done = Some(Range { last: range.last.max(passed), ..range });
            }
            Ok((pack.finish().await?, missing))
        });
    }

    /// Returns whether it has repaired anything. That lasts only once a checkpoint names it.
    pub fn poll(&mut self, context: &mut Context<'_>, node: &RaftNode) -> Result<bool> {
        for removed in self.removing.poll(context) {
            self.tolerate(removed, node)?;
        }
        let Some(round) = self.round.poll(context).pop() else { return Ok(false) };
        self.not_before_tick = node.ticks + RETRY_TICKS;
        let round = self.tolerate(round, node)?.filter(|_| self.resets == node.log().resets());
        let Some((packs, missing)) = round else { return Ok(false) };
        for range in missing.iter().filter(|range| !self.refused.contains(range)) {
            tracing::error!(
                log = node.path(),
                partition = partition_number(*range),
                "no peer that answers has sequences {} to {} intact; /stats names the topic. Start \
                 any node that is down, or give them up with `mortarmq topics salvage TOPIC`",
                range.first,
                range.last
            );
        }
        let Self { damaged, tried, .. } = self;
        self.refused.retain(|range| damaged.contains(range) && tried.binary_search(range).is_err());
        self.refused.extend(&missing);
        if missing == *tried {
            return Ok(false);
        }
        let count = |ranges: &[Range]| ranges.iter().map(Range::count).sum::<u64>();
        let messages = count(tried) - count(&missing);
        tracing::info!(log = node.path(), messages, "repaired messages from a peer");
        node.log().adopt(packs);
        tried.iter().for_each(|range| _ = damaged.remove(range));
        damaged.extend(missing);
        self.not_before_tick = 0;
        Ok(true)
    }
}

/// Whether one of `ranges` holds all of `range`.
fn covers(ranges: &BTreeSet<Range>, range: Range) -> bool {
    let earlier = ranges.range(..=Range { last: u64::MAX, ..range }).next_back();
    earlier.is_some_and(|known| known.stream == range.stream && range.last <= known.last)
}

fn partition_number(range: Range) -> Option<u16> {
    StreamKind::of(range.stream).partition().map(PartitionId::number)
}
