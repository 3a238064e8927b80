//! The next log entry, while it is being filled with messages and control records.
//!
//! It also remembers the sequences that earlier entries took, until those commit. A shard that
//! stops leading throws all of this away.

mod pending_state;
mod slots;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use bytes::Bytes;
use foldhash::fast::FixedState;
use mortarmq_storage::record::{PayloadWriter, StreamId};

use self::pending_state::PendingState;
use self::slots::StagedStreams;
use crate::model::{BucketId, Origin, PartitionId, StreamKind};
use crate::partition::compact::Step;
use crate::partition::dedup::Receipt;
use crate::shard::{ControlRecord, ShardState};
use crate::stored::Control;

#[derive(Debug, Default)]
pub struct Proposal {
    /// Each with the number of its slot, if it has messages in this entry.
    pending_states: HashMap<StreamId, (PendingState, Option<u32>), FixedState>,
    slots: StagedStreams,
    /// The records that must precede the batches, and those that follow them.
    preface: Vec<ControlRecord>,
    records: Vec<ControlRecord>,
    /// Batches of compacted layers, as they are stored.
    layers: Vec<Bytes>,
}

/// Adds messages to one partition or bucket.
pub struct Appender<'a> {
    stream: StreamId,
    pending_state: &'a mut PendingState,
    slot: &'a mut Option<u32>,
    slots: &'a mut StagedStreams,
}

impl Appender<'_> {
    /// A producer's highest seq: an uncommitted one, or else the `committed` one.
    #[inline(always)]
    pub fn highest_seq(
        &mut self,
        producer: u64,
        committed: impl FnOnce() -> Option<u64>,
    ) -> Option<u64> {
        self.pending_state.highest(producer, committed)
    }

    /// Takes a producer's seq for a message that goes to a bucket first.
    pub fn take_seq(&mut self, origin: Origin) {
        if origin.producer != 0 {
            self.pending_state.raise(origin);
        }
    }

    /// Adds a message. Returns its sequence.
    #[inline]
    pub fn push(&mut self, origin: Origin, content: &[u8]) -> u64 {
        self.push_from(None, origin, content)
    }

    /// Adds the body of a batch of `count` messages, and returns their first sequence.
    pub fn push_whole(&mut self, count: u32, body: Bytes) -> u64 {
        let first = self.pending_state.push_many(count);
        let slot = *self.slot.get_or_insert_with(|| self.slots.open(self.stream, first));
        self.slots.push_whole(slot, count, body);
        first
    }

    /// As [`Appender::push`], for a content that need not be copied yet if it has an `owner`.
    #[inline(always)]
    pub fn push_from(&mut self, owner: Option<&Bytes>, origin: Origin, content: &[u8]) -> u64 {
        let sequence = self.pending_state.push(origin);
        let slot = *self.slot.get_or_insert_with(|| self.slots.open(self.stream, sequence));
        self.slots.push(slot, origin, content, owner);
        sequence
    }
}

impl Proposal {
    /// `None` if the shard has no such partition.
    #[inline(always)]
    pub fn appender(&mut self, partition: PartitionId, state: &ShardState) -> Option<Appender<'_>> {
        let (pending_state, slot) = match self.pending_states.entry(partition.stream()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert((PendingState::after(state.partitions.get(&partition)?.last), None))
            }
        };
        Some(Appender { stream: partition.stream(), pending_state, slot, slots: &mut self.slots })
    }

    /// For a bucket of scheduled messages, whose last sequence so far is `last`.
    #[inline]
    pub fn bucket_appender(&mut self, bucket: BucketId, last: u64) -> Appender<'_> {
        let stream = bucket.stream();
        let (pending_state, slot) =
            self.pending_states.entry(stream).or_insert_with(|| (PendingState::after(last), None));
        Appender { stream, pending_state, slot, slots: &mut self.slots }
    }

    pub fn compact(&mut self, step: Step, batches: Bytes) {
        self.layers.push(batches);
        self.records.push(ControlRecord::Compacted(step));
    }

    pub fn record_first(&mut self, record: ControlRecord) {
        self.preface.push(record);
    }

    /// Adds a dedup id, to the last record if that can take it.
    pub fn remember(&mut self, partition: PartitionId, at_ms: u64, receipt: Receipt) {
        match self.records.last_mut() {
            Some(ControlRecord::Remembered(id, ms, all)) if (*id, *ms) == (partition, at_ms) => {
                all.push(receipt)
            }
            _ => self.records.push(ControlRecord::Remembered(partition, at_ms, vec![receipt])),
        }
    }

    pub fn record(&mut self, records: impl IntoIterator<Item = ControlRecord>) {
        self.records.extend(records);
    }

    /// The last sequence of a partition that has messages in this entry.
    #[inline]
    pub fn last_of(&self, partition: PartitionId) -> Option<u64> {
        Some(self.pending_states.get(&partition.stream())?.0.last())
    }

    /// The size of its messages.
    pub fn bytes(&self) -> usize {
        self.slots.bytes()
    }

    /// How many partitions have messages in it.
    pub fn partitions(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.records.is_empty()
    }

    /// Makes the entry's payload, messages first, and starts the next one.
    pub fn seal(&mut self, appended_us: u64) -> Bytes {
        for stream in self.slots.streams() {
            match StreamKind::of(stream) {
                StreamKind::Bucket(_) => _ = self.pending_states.remove(&stream),
                _ => _ = self.pending_states.entry(stream).and_modify(|(_, slot)| *slot = None),
            }
        }
        let mut payload = PayloadWriter::default();
        self.preface.drain(..).for_each(|record| payload.control(|out| record.append(out)));
        self.slots.seal(appended_us, &mut payload);
        self.layers.drain(..).for_each(|batches| payload.records(&batches));
        self.records.drain(..).for_each(|record| payload.control(|out| record.append(out)));
        payload.finish()
    }

    /// Drops what is assumed about partitions and producers, where the state now says the same.
    pub fn prune(&mut self, state: &ShardState) {
        self.pending_states.retain(|stream, (pending_state, _)| {
            let Some(id) = StreamKind::of(*stream).partition() else { return true };
            let Some(partition) = state.partitions.get(&id) else { return false };
            pending_state.prune(|producer| partition.highest_seq(producer));
            // The state has no seqs of a dead-letter topic, so its producers would stay for ever.
            pending_state.last() > partition.last
                || !(pending_state.has_no_producers() || id.topic().is_dlq())
        });
    }

    pub fn forget_stream(&mut self, stream: StreamId) {
        self.pending_states.remove(&stream);
    }
}

#[cfg(test)]
mod tests {
    use mortarmq_storage::record::batches;

    use super::*;
    use crate::shard::fixtures::{PARTITION, commit, content, state};

    fn push(proposal: &mut Proposal, state: &ShardState, seq: u64, value: &[u8]) -> u64 {
        let origin = Origin { producer: 7, seq };
        proposal.appender(PARTITION, state).unwrap().push(origin, &content(value))
    }

    #[test]
    fn sequences_and_seqs_run_on_over_entries_that_are_not_committed() {
        let (mut proposal, mut state) = (Proposal::default(), state());
        push(&mut proposal, &state, 10, b"a");
        let first = proposal.seal(0);
        assert_eq!(push(&mut proposal, &state, 11, b"b"), 2);
        let second = proposal.seal(0);

        commit(&mut state, &first);
        proposal.prune(&state);
        let mut appender = proposal.appender(PARTITION, &state).unwrap();
        assert_eq!(appender.highest_seq(7, || Some(10)), Some(11));

        commit(&mut state, &second);
        proposal.prune(&state);
        assert!(proposal.pending_states.is_empty() && proposal.is_empty());
        assert!(proposal.appender(PartitionId(99), &state).is_none());
    }

    #[test]
    fn a_partition_is_cut_into_batches_of_about_64_kib() {
        let (mut proposal, state) = (Proposal::default(), state());
        (1..=5).for_each(|seq| _ = push(&mut proposal, &state, seq, &[0; 30_000]));
        let payload = proposal.seal(0);
        let ranges = batches(&payload).map(|(_, batch)| (batch.header.first, batch.header.count));
        assert_eq!(ranges.collect::<Vec<_>>(), [(1, 2), (3, 2), (5, 1)]);
    }
}
