//! Gives messages their sequences, by what a leader assumes of a stream until they commit.

use bytes::Bytes;
use mortarmq_storage::record::StreamId;

use super::slots::StagedStreams;
use crate::model::Origin;

/// The uncommitted end of a partition or a bucket.
#[derive(Debug, Default)]
pub struct PendingEnd {
    /// The last sequence given out.
    pub last: u64,
    /// The number of its slot, if it has messages in the next entry.
    pub slot: Option<u32>,
    /// The highest seq of the producer that wrote last, kept out of the map to save a lookup.
    latest: Origin,
    /// The highest seqs of other producers, where they are not committed.
    others: foldhash::HashMap<u64, u64>,
}

impl PendingEnd {
    pub fn after(last: u64) -> Self {
        Self { last, ..Self::default() }
    }

    /// Forgets the producers whose highest seq is `committed` now, and says whether any are left.
    pub fn prune(&mut self, committed: impl Fn(u64) -> Option<u64>) -> bool {
        self.others.retain(|producer, seq| committed(*producer) != Some(*seq));
        if committed(self.latest.producer) == Some(self.latest.seq) {
            self.others.remove(&std::mem::take(&mut self.latest).producer);
        }
        self.latest.producer != 0 || !self.others.is_empty()
    }
}

/// Adds messages to one partition or bucket.
pub struct Appender<'a> {
    pub(super) stream: StreamId,
    pub(super) end: &'a mut PendingEnd,
    pub(super) slots: &'a mut StagedStreams,
}

impl Appender<'_> {
    /// A producer's highest seq: an uncommitted one, or else the `committed` one.
    #[inline(always)]
    pub fn highest_seq(
        &mut self,
        producer: u64,
        committed: impl FnOnce() -> Option<u64>,
    ) -> Option<u64> {
        if self.end.latest.producer != producer {
            let seq = self.end.others.get(&producer).copied().or_else(committed)?;
            self.take_seq(Origin { producer, seq });
        }
        Some(self.end.latest.seq)
    }

    /// Makes a seq its producer's highest, even if its message goes to a bucket first.
    #[inline]
    pub fn take_seq(&mut self, origin: Origin) {
        if origin.producer == 0 {
            return;
        }
        let before = std::mem::replace(&mut self.end.latest, origin);
        if before.producer != origin.producer && before.producer != 0 {
            self.end.others.insert(before.producer, before.seq);
        }
    }

    /// Adds a message, and returns its sequence.
    #[inline]
    pub fn push(&mut self, origin: Origin, content: &[u8]) -> u64 {
        self.push_from(None, origin, content)
    }

    /// As [`Appender::push`], for a content that need not be copied yet if it has an `owner`.
    #[inline(always)]
    pub fn push_from(&mut self, owner: Option<&Bytes>, origin: Origin, content: &[u8]) -> u64 {
        self.take_seq(origin);
        let (slot, sequence) = self.take_sequences(1);
        self.slots.push(slot, origin, content, owner);
        sequence
    }

    /// Adds the body of a batch of `count` messages, and returns their first sequence.
    pub fn push_whole(&mut self, count: u32, body: Bytes) -> u64 {
        let (slot, first) = self.take_sequences(count);
        self.slots.push_whole(slot, count, body);
        first
    }

    /// Returns the slot for so many messages, and their first sequence.
    #[inline(always)]
    fn take_sequences(&mut self, count: u32) -> (u32, u64) {
        let first = self.end.last + 1;
        self.end.last += u64::from(count);
        (*self.end.slot.get_or_insert_with(|| self.slots.open(self.stream, first)), first)
    }
}
