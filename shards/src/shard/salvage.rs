//! Which damaged messages a salvage gives up.

use mortarmq_storage::Range;

use super::Shard;
use crate::model::{PartitionId, TopicId};
use crate::state::ControlRecord;

impl Shard {
    /// Whether some of these messages are still wanted.
    pub(super) fn wants(&self, range: &Range) -> bool {
        let partition = self.state.partitions.get(&PartitionId(range.stream.0));
        partition.is_some_and(|partition| {
            !partition.is_abandoned(range.first, range.last.min(partition.last))
        })
    }

    /// The control records that give up a topic's damaged messages, each once.
    pub(super) fn abandonments(&self, topic: TopicId) -> Vec<ControlRecord> {
        let (mut records, mut covered) = (Vec::new(), (PartitionId(0), 0));
        for range in self.damaged.iter().filter(|range| self.wants(range)) {
            let id = PartitionId(range.stream.0);
            let first = if covered.0 == id { range.first.max(covered.1 + 1) } else { range.first };
            if id.topic() == topic && first <= range.last {
                records.push(ControlRecord::Abandon(id, first, range.last));
                covered = (id, range.last);
            }
        }
        records
    }
}
