//! The messages that wait for the next entry, and what the leader assumes until they commit.

use fnv::FnvHashMap;
use mortarmq_storage::record::{BatchHeader, PayloadWriter};

use crate::model::{Origin, PartitionId};

/// A batch is read and checked as a whole, so it is cut at about this size.
const BATCH_BYTES: usize = 64 << 10;
/// The most memory that idle buffers keep.
const POOL_BYTES: usize = 4 << 20;

/// A partition with messages that are not committed yet.
#[derive(Debug)]
pub struct Tip {
    /// The last sequence given out.
    pub last: u64,
    /// The highest seq of the producer that wrote last, kept out of the map to save a lookup.
    pub latest: Origin,
    /// The highest seqs of other producers, where they are not committed.
    others: foldhash::HashMap<u64, u64>,
    slot: Option<u32>,
}

impl Tip {
    /// Makes `producer` the latest, if it has uncommitted messages or a `committed` highest seq.
    #[inline]
    pub fn highest(
        &mut self,
        producer: u64,
        committed: impl FnOnce() -> Option<u64>,
    ) -> Option<u64> {
        if self.latest.producer != producer {
            let seq = self.others.get(&producer).copied().or_else(committed)?;
            self.raise(Origin { producer, seq });
        }
        Some(self.latest.seq)
    }

    #[inline]
    fn raise(&mut self, origin: Origin) {
        let before = std::mem::replace(&mut self.latest, origin);
        if before.producer != origin.producer && before.producer != 0 {
            self.others.insert(before.producer, before.seq);
        }
    }

    /// Forgets the producers whose highest seq is `committed` now.
    fn shed(&mut self, committed: impl Fn(u64) -> Option<u64>) {
        self.others.retain(|producer, seq| committed(*producer) != Some(*seq));
        if committed(self.latest.producer) == Some(self.latest.seq) {
            self.others.remove(&std::mem::take(&mut self.latest).producer);
        }
    }
}

/// One partition's share of the next entry.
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

#[derive(Debug, Default)]
pub struct Staging {
    pub tips: FnvHashMap<PartitionId, Tip>,
    pub slots: Slots,
}

#[derive(Debug, Default)]
pub struct Slots {
    slots: Vec<Slot>,
    pool: Vec<Vec<u8>>,
    pub bytes: usize,
}

impl Slots {
    /// Appends a message, and returns its sequence and the number of its slot.
    #[inline]
    pub fn push(
        &mut self,
        partition: PartitionId,
        tip: &mut Tip,
        origin: Origin,
        content: &[u8],
    ) -> (u64, u32) {
        tip.last += 1;
        if origin.producer != 0 {
            tip.raise(origin);
        }
        let number = *tip.slot.get_or_insert_with(|| {
            let body = self.pool.pop().unwrap_or_default();
            let (first, previous) = (tip.last, Origin::default());
            self.slots.push(Slot { partition, first, count: 0, previous, body, cuts: Vec::new() });
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[number as usize];
        let open = slot.body.len() - slot.cuts.last().map_or(0, |(bytes, _)| *bytes);
        if open > 0 && open + content.len() > BATCH_BYTES {
            slot.cuts.push((slot.body.len(), slot.count));
            slot.previous = Origin::default();
        }
        origin.encode(std::mem::replace(&mut slot.previous, origin), &mut slot.body);
        slot.body.extend_from_slice(content);
        slot.count += 1;
        self.bytes += content.len() + 1;
        (tip.last, number)
    }

    /// The last sequence of a slot.
    #[inline]
    pub fn last(&self, number: u64) -> u64 {
        let slot = &self.slots[number as usize];
        slot.first + u64::from(slot.count) - 1
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }
}

impl Staging {
    /// A partition's tip, which starts from its committed `last` sequence if it has none.
    #[inline]
    pub fn tip(
        tips: &mut FnvHashMap<PartitionId, Tip>,
        partition: PartitionId,
        last: impl FnOnce() -> Option<u64>,
    ) -> Option<&mut Tip> {
        use std::collections::hash_map::Entry;
        Some(match tips.entry(partition) {
            Entry::Occupied(tip) => tip.into_mut(),
            Entry::Vacant(tip) => tip.insert(Tip {
                last: last()?,
                latest: Origin::default(),
                others: Default::default(),
                slot: None,
            }),
        })
    }

    /// Writes the staged batches out.
    pub fn seal(&mut self, appended_us: u64, payload: &mut PayloadWriter) {
        let Slots { slots, pool, bytes } = &mut self.slots;
        let sizes = slots.iter().map(|slot| slot.body.len() + 24 * (slot.cuts.len() + 1));
        payload.reserve(sizes.sum::<usize>() + *bytes / 64);
        let mut pooled: usize = pool.iter().map(Vec::capacity).sum();
        for mut slot in slots.drain(..).rev() {
            let (stream, mut from) = (slot.partition.stream(), (0, 0));
            for to in slot.cuts.iter().copied().chain([(slot.body.len(), slot.count)]) {
                let (first, count) = (slot.first + u64::from(from.1), to.1 - from.1);
                let header = BatchHeader { stream, first, count, appended_us };
                payload.batch(header, |out| out.extend_from_slice(&slot.body[from.0..to.0]));
                from = to;
            }
            self.tips.entry(slot.partition).and_modify(|tip| tip.slot = None);
            if pooled + slot.body.capacity() <= POOL_BYTES {
                pooled += slot.body.capacity();
                slot.body.clear();
                pool.push(slot.body);
            }
        }
        *bytes = 0;
    }

    /// Drops what is assumed about partitions and producers, where the state now says the same.
    pub fn shed(&mut self, state: &crate::state::ShardState) {
        self.tips.retain(|id, tip| {
            let Some(partition) = state.partitions.get(id) else { return false };
            tip.shed(|producer| partition.producers.get(&producer)?.highest());
            tip.last > partition.last
        });
    }
}
