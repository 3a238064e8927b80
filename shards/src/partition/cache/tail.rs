//! The newest batches of the partitions that are being consumed, or of all if there is much memory.

use std::collections::VecDeque;

use fnv::FnvHashMap;
use mortarmq_storage::record::Batch;

use crate::content::kafka::record_batch;
use crate::model::PartitionId;

/// The newest entries stay up to this size even once they are settled, for slower readers.
const SETTLED_BYTES: u64 = 8 << 20;
/// Only the part of a node's budget beyond this is filled with batches that nobody waits for.
/// With less, few reads would gain, and every write would go to memory that is cold.
const MODEST_BYTES: u64 = 512 << 20;

/// A batch keeps its whole entry in memory, so whole entries are counted, and evicted.
#[derive(Debug, Default)]
pub struct Tail {
    batches: FnvHashMap<PartitionId, VecDeque<Batch>>,
    /// For some of those partitions, the last sequence that compaction has replaced.
    replaced: FnvHashMap<PartitionId, u64>,
    /// Each entry's weight, and how many of `order` it holds.
    entries: VecDeque<(u64, usize)>,
    order: VecDeque<PartitionId>,
    unsealed: usize,
    bytes: u64,
    budget_bytes: u64,
    /// The part of that which is for batches that nobody waits for.
    spare_bytes: u64,
}

/// The leading `batches` that follow each other, if the first holds `sequence`.
#[inline]
pub(super) fn consecutive<'a>(
    batches: impl Iterator<Item = &'a Batch>,
    mut sequence: u64,
) -> impl Iterator<Item = &'a Batch> {
    batches.take_while(move |batch| {
        batch.header.first <= std::mem::replace(&mut sequence, batch.header.last() + 1)
    })
}

impl Tail {
    /// Whether it has so much room that it keeps batches which nobody waits for.
    pub fn is_roomy(&self) -> bool {
        self.spare_bytes > 0
    }

    /// Adds a batch of the entry that is being applied.
    pub fn insert(&mut self, partition: PartitionId, batch: Batch) {
        self.batches.entry(partition).or_default().push_back(batch);
        self.order.push_back(partition);
        self.unsealed += 1;
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Takes its allowance, out of the `node_bytes` of `memory_max_bytes`.
    pub fn set_budget(&mut self, bytes: u64, node_bytes: u64) {
        let spare_share = node_bytes.saturating_sub(MODEST_BYTES) as f64 / node_bytes as f64;
        (self.budget_bytes, self.spare_bytes) = (bytes, (bytes as f64 * spare_share) as u64);
        self.keep_to_budget();
    }

    fn keep_to_budget(&mut self) {
        while self.bytes > self.budget_bytes && self.entries.len() > 1 {
            self.evict_oldest();
        }
    }

    /// Ends an entry. It evicts older ones that do not fit, or that no reader needs any more.
    pub fn seal(&mut self, payload_bytes: usize, is_settled: impl Fn(PartitionId, u64) -> bool) {
        let count = std::mem::take(&mut self.unsealed);
        if count == 0 {
            return;
        }
        let weight =
            (payload_bytes + payload_bytes / 8 + 128 + 2 * count * size_of::<Batch>()) as u64;
        self.bytes += weight;
        self.entries.push_back((weight, count));
        self.keep_to_budget();
        let is_spent = |tail: &Self| {
            let mut oldest = tail.order.range(..tail.entries[0].1);
            oldest.all(|id| is_settled(*id, tail.batches[id][0].header.last()))
        };
        while self.bytes > SETTLED_BYTES + self.spare_bytes
            && self.entries.len() > 1
            && is_spent(self)
        {
            self.evict_oldest();
        }
    }

    fn evict_oldest(&mut self) {
        let Some((weight, count)) = self.entries.pop_front() else { return };
        self.bytes -= weight;
        for partition in self.order.drain(..count) {
            let Some(batches) = self.batches.get_mut(&partition) else { continue };
            batches.pop_front();
            if batches.is_empty() {
                self.batches.remove(&partition);
                self.replaced.remove(&partition);
            }
        }
    }

    pub fn clear(&mut self) {
        *self = Self {
            budget_bytes: self.budget_bytes,
            spare_bytes: self.spare_bytes,
            ..Self::default()
        };
    }

    /// No reader may be given what a partition had up to here.
    pub fn forget_through(&mut self, partition: PartitionId, through: u64) {
        if self.batches.contains_key(&partition) {
            self.replaced.insert(partition, through);
        }
    }

    pub fn find(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        self.onwards(partition, sequence).next()
    }

    /// Consecutive batches, from the one that holds `sequence`.
    #[inline]
    pub fn onwards(&self, partition: PartitionId, sequence: u64) -> impl Iterator<Item = &Batch> {
        let rest = self
            .batches
            .get(&partition)
            .map(|all| all.range(all.partition_point(|batch| batch.header.last() < sequence)..));
        let replaced = self.replaced.get(&partition).copied().unwrap_or(0);
        consecutive(rest.unwrap_or_default(), sequence)
            .take_while(move |it| it.header.first > replaced)
    }

    /// A Kafka batch is left out. It has to go through a read, which converts it in the background.
    #[inline]
    pub fn find_native(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        self.find(partition, sequence).filter(|batch| record_batch(batch).is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard::fixtures::{PARTITION, batch};

    /// Entries of 1 MiB, which every reader has passed.
    fn filled(bytes: u64, node_bytes: u64) -> Tail {
        let mut tail = Tail::default();
        tail.set_budget(bytes, node_bytes);
        for first in 1..=100 {
            tail.insert(PARTITION, batch(first, &[b"v"]));
            tail.seal(1 << 20, |_, _| true);
        }
        tail
    }

    #[test]
    fn only_a_large_budget_keeps_what_nobody_waits_for() {
        assert_eq!(filled(400 << 20, MODEST_BYTES).onwards(PARTITION, 1).count(), 0);
        assert_eq!(filled(400 << 20, 2 * MODEST_BYTES).onwards(PARTITION, 1).count(), 100);
    }

    #[test]
    fn what_compaction_has_replaced_is_hidden_and_the_rest_stays() {
        let mut tail = filled(400 << 20, 2 * MODEST_BYTES);
        tail.forget_through(PARTITION, 60);
        assert_eq!([60, 61].map(|from| tail.onwards(PARTITION, from).count()), [0, 40]);
    }
}
