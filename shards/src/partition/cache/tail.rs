//! The newest batches of the partitions that are being consumed.

use std::collections::VecDeque;

use fnv::FnvHashMap;
use mortarmq_storage::record::Batch;

use crate::content::kafka::record_batch;
use crate::model::PartitionId;

/// A batch keeps its whole entry in memory, so whole entries are counted, and evicted.
#[derive(Debug, Default)]
pub struct Tail {
    batches: FnvHashMap<PartitionId, VecDeque<Batch>>,
    /// Each entry's weight, and how many of `order` it holds.
    entries: VecDeque<(u64, usize)>,
    order: VecDeque<PartitionId>,
    unsealed: usize,
    bytes: u64,
}

impl Tail {
    /// Adds a batch of the entry that is being applied.
    pub fn insert(&mut self, partition: PartitionId, batch: Batch) {
        self.batches.entry(partition).or_default().push_back(batch);
        self.order.push_back(partition);
        self.unsealed += 1;
    }

    /// Ends an entry, and evicts older ones until the rest fit the budget.
    pub fn seal(&mut self, payload_bytes: usize, budget_bytes: u64) {
        let count = std::mem::take(&mut self.unsealed);
        if count == 0 {
            return;
        }
        let weight =
            (payload_bytes + payload_bytes / 8 + 128 + 2 * count * size_of::<Batch>()) as u64;
        self.bytes += weight;
        while let Some((old, count)) = self.entries.pop_front_if(|_| self.bytes > budget_bytes) {
            self.bytes -= old;
            for partition in self.order.drain(..count) {
                let Some(batches) = self.batches.get_mut(&partition) else { continue };
                batches.pop_front();
                if batches.is_empty() {
                    self.batches.remove(&partition);
                }
            }
        }
        self.entries.push_back((weight, count));
    }

    /// No reader may be given what a partition had up to here.
    pub fn forget_through(&mut self, partition: PartitionId, through: u64) {
        let oldest = self.batches.get(&partition).and_then(VecDeque::front);
        if oldest.is_some_and(|batch| batch.header.first <= through) {
            *self = Self::default();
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
