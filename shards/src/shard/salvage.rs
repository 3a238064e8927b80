//! Which damaged messages a salvage gives up.

use mortarmq_storage::Range;

use crate::model::{PartitionId, TopicId};
use crate::state::{ControlRecord, ShardState};

/// Whether some of these messages are neither trimmed nor given up.
pub fn is_wanted(state: &ShardState, range: &Range) -> bool {
    let next = state.readable_from(PartitionId(range.stream.0), range.first);
    next.is_some_and(|next| next <= range.last)
}

/// The control records that give up a topic's share of the `damaged` messages, each once.
pub fn abandonments(state: &ShardState, damaged: &[Range], topic: TopicId) -> Vec<ControlRecord> {
    let (mut records, mut covered) = (Vec::new(), (PartitionId(0), 0));
    for range in damaged.iter().filter(|range| is_wanted(state, range)) {
        let id = PartitionId(range.stream.0);
        let first = if covered.0 == id { range.first.max(covered.1 + 1) } else { range.first };
        if state.topic_of(id) == topic && first <= range.last {
            records.push(ControlRecord::Abandon(id, first, range.last));
            covered = (id, range.last);
        }
    }
    records
}
