//! Keeps track of applied batches that cannot be read, and fetches them from any peer.

use std::collections::BTreeSet;

use mortarmq_storage::{Damage, Error, Packs, Range, Result};

use super::transfer::Done;
use super::{Machine, Replica};
use crate::model::{PartitionId, TICK_MS};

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
    running: bool,
    not_before_tick: u64,
    /// The next round starts after this range, so that ranges which no peer has cannot starve the
    /// rest.
    last_tried: Option<Range>,
}

/// What a round fetched, and what it left of the ranges that it took on.
pub(super) struct Repaired {
    packs: Packs,
    missing: Vec<Range>,
    /// The log's reset count when the round began.
    resets: u64,
}

impl Replica {
    /// Reports damage, once, and has it repaired if there are peers.
    pub fn damaged(&mut self, damage: Damage) {
        let (Some(range), damaged) = (damage.items, &mut self.repairs.damaged) else { return };
        let mut earlier = damaged.range(..=Range { last: u64::MAX, ..range }).rev();
        let is_known =
            earlier.next().is_some_and(|k| k.stream == range.stream && range.last <= k.last);
        if damaged.len() >= DAMAGED_MAX || is_known {
            return;
        }
        damaged
            .retain(|k| k.stream != range.stream || k.first < range.first || k.last > range.last);
        damaged.insert(range);
        let partition = PartitionId(range.stream.0).number();
        if !self.is_alone() {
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
        self.repairs.damaged.iter().copied()
    }

    /// The damaged items that no peer could give.
    pub fn damage_beyond_repair(&self) -> Vec<Range> {
        let is_refused = |range: &Range| {
            let mut earlier = self.repairs.refused.range(..=Range { last: u64::MAX, ..*range });
            earlier
                .next_back()
                .is_some_and(|known| known.stream == range.stream && range.last <= known.last)
        };
        self.damage().filter(|range| self.is_alone() || is_refused(range)).collect()
    }

    /// Forgets the damage that no longer matters: no peer can give what is trimmed or deleted.
    pub fn review_damage(&mut self, machine: &impl Machine) {
        // What replay found may not be applied yet.
        if self.applied >= self.suspect_through {
            let retained = self.damage().map(|range| self.log.retained(range));
            let missed = |range: &Range| range.first <= range.last && machine.misses(range);
            self.repairs.damaged = retained.filter(missed).collect();
        }
    }

    /// Handles the result of a read, or of a write that nothing depends on yet. Damage, a full disk
    /// and transient errors give `None`.
    pub fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Error::Corrupt(damage)) => self.damaged(damage),
            Err(error) if error.is_full() || error.is_transient() => tracing::debug!("{error}"),
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    pub(super) fn tick_repairs(&mut self) {
        let (peers, repairs) = (self.peers().collect::<Vec<_>>(), &mut self.repairs);
        let waits = repairs.running || self.ticks < repairs.not_before_tick;
        if waits || self.transfers.snapshot.is_some() || peers.is_empty() {
            return;
        }
        let (tried, untried): (Vec<_>, Vec<_>) =
            repairs.damaged.iter().partition(|range| Some(**range) <= repairs.last_tried);
        // A pack takes each stream's batches in order.
        let ranges = if untried.is_empty() { tried } else { untried };
        let ranges: Vec<Range> = ranges.into_iter().take(ROUND_RANGES).copied().collect();
        let Some(&last) = ranges.last() else { return };
        (repairs.running, repairs.last_tried) = (true, Some(last));
        let (mut pack, fetcher) = (self.log.pack(), self.transfers.fetcher.clone());
        let resets = self.log.resets();
        self.transfers.tasks.push(async move {
            let repaired = async {
                let (mut missing, mut done) = (Vec::new(), None::<Range>);
                for &range in &ranges {
                    let passed =
                        done.filter(|done| done.stream == range.stream).map_or(0, |d| d.last);
                    let rest = Range { first: range.first.max(passed + 1), ..range };
                    missing.extend(fetcher.gather(&peers, rest, &mut pack).await?);
                    done = Some(Range { last: range.last.max(passed), ..range });
                }
                Ok(Repaired { packs: pack.finish().await?, missing, resets })
            };
            let repaired = repaired.await;
            Done::Repair(ranges, repaired)
        });
    }

    pub(super) fn repaired(&mut self, ranges: &[Range], round: Result<Repaired>) -> Result<()> {
        (self.repairs.running, self.repairs.not_before_tick) = (false, self.ticks + RETRY_TICKS);
        let round = self.tolerate(round)?.filter(|round| round.resets == self.log.resets());
        let Some(Repaired { packs, missing, .. }) = round else { return Ok(()) };
        let Repairs { damaged, refused, .. } = &mut self.repairs;
        for range in missing.iter().filter(|range| !refused.contains(range)) {
            let (log, partition) = (self.log.disk().path(""), PartitionId(range.stream.0).number());
            tracing::error!(
                log,
                partition,
                "no peer that answers has sequences {} to {} intact; /stats names the topic. Start \
                 any node that is down, or give them up with `mortarmq topics salvage TOPIC`",
                range.first,
                range.last
            );
        }
        refused.retain(|range| damaged.contains(range) && ranges.binary_search(range).is_err());
        refused.extend(&missing);
        if missing != ranges {
            let count = |ranges: &[Range]| ranges.iter().map(|r| r.last + 1 - r.first).sum::<u64>();
            let (log, messages) = (self.log.disk().path(""), count(ranges) - count(&missing));
            tracing::info!(log, messages, "repaired messages from a peer");
            self.log.adopt(packs);
            ranges.iter().for_each(|range| _ = self.repairs.damaged.remove(range));
            self.repairs.damaged.extend(missing);
            self.repairs.not_before_tick = 0;
            self.request_checkpoint();
        }
        Ok(())
    }
}
