//! Which damaged messages a salvage gives up.

use mortarmq_storage::{Log, Range};

use crate::model::TopicId;
use crate::replication::SALVAGE_TERMS;
use crate::shard::{ControlRecord, ShardState};

/// Whether a salvage, a restore or a forced cluster lies between a leader epoch and a later term.
/// Each makes the term jump. Half of that is enough, since a leader epoch can be a little ahead of
/// its own term.
pub fn lies_between(leader_epoch: u64, term: u64) -> bool {
    term >= leader_epoch + SALVAGE_TERMS / 2
}

/// Whether some of these messages are neither trimmed nor given up.
pub fn is_wanted(state: &ShardState, range: &Range) -> bool {
    state.readable_from(range.stream, range.first).is_some_and(|next| next <= range.last)
}

/// A replica trims its log to a snapshot before it has fetched that. If a salvage or a forced
/// cluster then goes on from its old state, the log must report the gap, and accept those sequences
/// again.
pub fn untrim(state: &ShardState, log: &Log) {
    for held in log.ranges() {
        let last = state.last_in(held.stream);
        let first = state.readable_from(held.stream, 1).or(last.map(|last| last + 1));
        if let Some(first) = first.filter(|first| *first < held.first) {
            log.untrim(Range { first, last: last.unwrap_or(held.last), ..held });
        }
    }
}

/// The control records that give up a topic's share of the `damaged` messages, each once.
pub fn abandonments(state: &ShardState, damaged: &[Range], topic: TopicId) -> Vec<ControlRecord> {
    let (mut records, mut covered) = (Vec::new(), (None, 0));
    for range in damaged.iter().filter(|range| is_wanted(state, range)) {
        let id = range.stream;
        let first =
            if covered.0 == Some(id) { range.first.max(covered.1 + 1) } else { range.first };
        if state.topic_of(id) == Some(topic) && first <= range.last {
            records.push(ControlRecord::Abandon(id, first, range.last));
            covered = (Some(id), range.last);
        }
    }
    records
}
