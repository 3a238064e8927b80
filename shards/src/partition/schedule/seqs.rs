//! Puts the seqs of one entry's scheduled messages back in order, for their dedup windows.
//!
//! An entry has a batch for each bucket, so a producer's messages are not in the order in which it
//! sent them. A window would mistake each lower seq for a producer that has restarted.

use mortarmq_storage::record::Batch;

use super::envelope::Delayed;
use crate::content::message::Messages;
use crate::model::{Origin, PartitionId, TopicId};
use crate::shard::ShardState;

#[derive(Debug, Default)]
pub struct ScheduledSeqs {
    seqs: Vec<(PartitionId, Origin)>,
    appended_us: u64,
}

impl ScheduledSeqs {
    /// Takes a batch of one of the topic's buckets, which must not be damaged.
    pub fn gather(&mut self, topic: TopicId, batch: &Batch) {
        self.appended_us = batch.header.appended_us;
        for message in Messages::of(batch).filter(|message| message.origin.producer != 0) {
            if let Some(envelope) = Delayed::of(&message) {
                self.seqs.push((topic.partition(envelope.partition), message.origin));
            }
        }
    }

    /// Adds what it has gathered to the windows. Call it after the entry's last batch.
    #[inline]
    pub fn flush(&mut self, state: &mut ShardState) {
        if self.seqs.is_empty() {
            return;
        }
        self.seqs.sort_by_key(|(id, origin)| (*id, origin.producer, origin.seq));
        for (id, origin) in self.seqs.drain(..) {
            let Some(partition) = state.partitions.get_mut(&id) else { continue };
            let windows = &mut partition.scheduling;
            let before = windows.footprint();
            let count = windows.get(origin.producer).map_or(0, |window| window.newest.1);
            windows.append((count + 1, self.appended_us), [origin].into_iter());
            state.producers.replace(before, windows.footprint());
        }
    }
}
