//! The newest batches of the partitions that are being consumed.

use std::collections::VecDeque;

use fnv::FnvHashMap;
use mortarmq_storage::record::Batch;

use crate::content::kafka::record_batch;
use crate::model::PartitionId;

/// The newest entries stay up to this size even once they are settled, for slower readers.
const SETTLED_BYTES: u64 = 8 << 20;

/// A batch keeps its whole entry in memory, so whole entries are counted, and evicted.
#[derive(Debug, Default)]
pub struct Tail {
    batches: FnvHashMap<PartitionId, VecDeque<Batch>>,
    /// Each entry's weight, and how many of `order` it holds.
    entries: VecDeque<(u64, usize)>,
    order: VecDeque<PartitionId>,
    unsealed: usize,
    bytes: u64,
    budget_bytes: u64,
}

impl Tail {
    /// Adds a batch of the entry that is being applied.
    pub fn insert(&mut self, partition: PartitionId, batch: Batch) {
        self.batches.entry(partition).or_default().push_back(batch);
        self.order.push_back(partition);
        self.unsealed += 1;
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.budget_bytes = bytes;
        while self.bytes > bytes && self.entries.len() > 1 {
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
        self.set_budget(self.budget_bytes);
        let is_spent = |tail: &Self| {
            let mut oldest = tail.order.range(..tail.entries[0].1);
            oldest.all(|id| is_settled(*id, tail.batches[id][0].header.last()))
        };
        while self.bytes > SETTLED_BYTES && self.entries.len() > 1 && is_spent(self) {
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
            }
        }
    }

    pub fn clear(&mut self) {
        *self = Self { budget_bytes: self.budget_bytes, ..Self::default() };
    }

    /// No reader may be given what a partition had up to here.
    pub fn forget_through(&mut self, partition: PartitionId, through: u64) {
        let oldest = self.batches.get(&partition).and_then(VecDeque::front);
        if oldest.is_some_and(|batch| batch.header.first <= through) {
            self.clear();
        }
    }

    pub fn find(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        let batches = self.batches.get(&partition)?;
        let at = batches.partition_point(|batch| batch.header.last() < sequence);
        batches.get(at).filter(|batch| batch.header.first <= sequence)
    }

    /// A Kafka batch is left out. It has to go through a read, which converts it in the background.
    #[inline]
    pub fn find_native(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        self.find(partition, sequence).filter(|batch| record_batch(batch).is_none())
    }
}
