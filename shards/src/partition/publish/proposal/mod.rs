//! The next log entry, while it is being filled with messages and control records.
//!
//! It also remembers the sequences that earlier entries took, until those commit. A shard that
//! stops leading throws all of this away.

mod appender;
mod slots;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use bytes::Bytes;
use foldhash::fast::FixedState;
use mortarmq_storage::record::{PayloadWriter, StreamId};

pub use self::appender::Appender;
use self::appender::PendingEnd;
use self::slots::StagedStreams;
use crate::model::{BucketId, PartitionId, StreamKind};
use crate::partition::compact::Step;
use crate::partition::dedup::IdReceipt;
use crate::shard::{ControlRecord, ShardState};

#[derive(Debug, Default)]
pub struct Proposal {
    ends: HashMap<StreamId, PendingEnd, FixedState>,
    slots: StagedStreams,
    /// The records that must precede the batches, and those that follow them.
    preface: Vec<ControlRecord>,
    records: Vec<ControlRecord>,
    /// Batches of compacted layers, as they are stored.
    layers: Vec<Bytes>,
}

impl Proposal {
    /// `None` if the shard has no such partition.
    #[inline(always)]
    pub fn appender(&mut self, partition: PartitionId, state: &ShardState) -> Option<Appender<'_>> {
        let end = match self.ends.entry(partition.stream()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(PendingEnd::after(state.partitions.get(&partition)?.last))
            }
        };
        Some(Appender { stream: partition.stream(), end, slots: &mut self.slots })
    }

    /// For a bucket of scheduled messages, whose last sequence so far is `last`.
    #[inline]
    pub fn bucket_appender(&mut self, bucket: BucketId, last: u64) -> Appender<'_> {
        let end = self.ends.entry(bucket.stream()).or_insert_with(|| PendingEnd::after(last));
        Appender { stream: bucket.stream(), end, slots: &mut self.slots }
    }

    pub fn compact(&mut self, step: Step, batches: Bytes) {
        self.layers.push(batches);
        self.records.push(ControlRecord::Compacted(step));
    }

    pub fn record_first(&mut self, record: ControlRecord) {
        self.preface.push(record);
    }

    /// Adds a dedup id, to the last record if that can take it.
    pub fn remember(&mut self, partition: PartitionId, at_ms: u64, receipt: IdReceipt) {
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
        Some(self.ends.get(&partition.stream())?.last)
    }

    /// The size of its messages.
    pub fn bytes(&self) -> usize {
        self.slots.bytes()
    }

    /// How many partitions have messages in it.
    pub fn partitions(&self) -> usize {
        self.slots.streams().len()
    }

    pub fn is_empty(&self) -> bool {
        self.partitions() == 0 && self.records.is_empty()
    }

    /// Makes the entry's payload, messages first, and starts the next one.
    pub fn seal(&mut self, appended_us: u64) -> Bytes {
        for stream in self.slots.streams() {
            match StreamKind::of(stream) {
                StreamKind::Bucket(_) => _ = self.ends.remove(&stream),
                _ => _ = self.ends.entry(stream).and_modify(|end| end.slot = None),
            }
        }
        let mut payload = PayloadWriter::default();
        self.preface.drain(..).for_each(|record| payload.control(&record));
        self.slots.seal(appended_us, &mut payload);
        self.layers.drain(..).for_each(|batches| payload.records(&batches));
        self.records.drain(..).for_each(|record| payload.control(&record));
        payload.finish()
    }

    /// Drops what is assumed about partitions and producers, where the state now says the same.
    pub fn prune(&mut self, state: &ShardState) {
        self.ends.retain(|stream, end| {
            let Some(id) = StreamKind::of(*stream).partition() else { return true };
            let Some(partition) = state.partitions.get(&id) else { return false };
            let has_producers = end.prune(|producer| partition.highest_seq(producer));
            // The state has no seqs of a dead-letter topic, so its producers would stay for ever.
            end.last > partition.last || (has_producers && !id.topic().is_dlq())
        });
    }

    pub fn forget_stream(&mut self, stream: StreamId) {
        self.ends.remove(&stream);
    }
}

#[cfg(test)]
mod tests {
    use mortarmq_storage::record::batches;

    use super::*;
    use crate::model::Origin;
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
        assert!(proposal.ends.is_empty() && proposal.is_empty());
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
