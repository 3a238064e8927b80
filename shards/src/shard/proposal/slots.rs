//! The messages of the next entry, gathered by partition.

use mortarmq_storage::record::{BatchHeader, PayloadWriter};

use crate::model::{Origin, PartitionId};

/// A batch is read and checked as a whole, so it is cut at about this size.
const BATCH_BYTES: usize = 64 << 10;
/// The most memory that idle buffers keep.
const POOL_BYTES: usize = 4 << 20;

/// One slot for each partition that has messages.
#[derive(Debug, Default)]
pub struct Slots {
    slots: Vec<Slot>,
    pool: Vec<Vec<u8>>,
    bytes: usize,
}

#[derive(Debug)]
struct Slot {
    partition: PartitionId,
    first: u64,
    count: u32,
    previous: Origin,
    body: Vec<u8>,
    /// Where each full batch ends, as bytes and messages.
    cuts: Vec<(usize, u32)>,
}

impl Slots {
    /// Starts a partition's slot at the sequence `first`, and returns its number.
    pub fn open(&mut self, partition: PartitionId, first: u64) -> u32 {
        let (body, previous) = (self.pool.pop().unwrap_or_default(), Origin::default());
        self.slots.push(Slot { partition, first, count: 0, previous, body, cuts: Vec::new() });
        self.slots.len() as u32 - 1
    }

    #[inline]
    pub fn push(&mut self, number: u32, sequence: u64, origin: Origin, content: &[u8]) {
        let slot = &mut self.slots[number as usize];
        assert_eq!(slot.first + u64::from(slot.count), sequence, "a batch has no gaps");
        let open = slot.body.len() - slot.cuts.last().map_or(0, |(bytes, _)| *bytes);
        if open > 0 && open + content.len() > BATCH_BYTES {
            slot.cuts.push((slot.body.len(), slot.count));
            slot.previous = Origin::default();
        }
        origin.encode(std::mem::replace(&mut slot.previous, origin), &mut slot.body);
        slot.body.extend_from_slice(content);
        slot.count += 1;
        self.bytes += content.len() + 1;
    }

    /// The last sequence of a slot.
    #[inline]
    pub fn last(&self, number: u64) -> u64 {
        let slot = &self.slots[number as usize];
        slot.first + u64::from(slot.count) - 1
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.slots.iter().map(|slot| slot.partition)
    }

    /// Writes the messages out as batches, and starts afresh.
    pub fn seal(&mut self, appended_us: u64, payload: &mut PayloadWriter) {
        let sizes = self.slots.iter().map(|slot| slot.body.len() + 24 * (slot.cuts.len() + 1));
        payload.reserve(sizes.sum::<usize>() + self.bytes / 64);
        let mut pooled: usize = self.pool.iter().map(Vec::capacity).sum();
        for mut slot in self.slots.drain(..).rev() {
            let (stream, mut from) = (slot.partition.stream(), (0, 0));
            for to in slot.cuts.iter().copied().chain([(slot.body.len(), slot.count)]) {
                let (first, count) = (slot.first + u64::from(from.1), to.1 - from.1);
                let header = BatchHeader { stream, first, count, appended_us };
                payload.batch(header, |out| out.extend_from_slice(&slot.body[from.0..to.0]));
                from = to;
            }
            if pooled + slot.body.capacity() <= POOL_BYTES {
                pooled += slot.body.capacity();
                slot.body.clear();
                self.pool.push(slot.body);
            }
        }
        self.bytes = 0;
    }
}
