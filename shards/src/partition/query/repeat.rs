//! Tells whether a partition would answer a publish as a repeat.

use super::messages::QueryAnswer;
use crate::model::{Origin, PartitionId};
use crate::partition::publish::{Extras, first_outcome};
use crate::shard::ShardState;

/// The partition must exist.
pub fn answer(
    id: PartitionId,
    (origin, extras): (Origin, Extras),
    state: &ShardState,
    now_ms: u64,
) -> QueryAnswer {
    let partition = &state.partitions[&id];
    let window_ms = state.topics.get(&id.topic()).map_or(0, |topic| topic.limits.dedup_ms());
    let has_id = extras.id.is_some_and(|given| {
        let stored = extras.queue.map_or(given, |queue| state.queues.stored_id(queue, given));
        state.ids.get(id, stored, now_ms.saturating_sub(window_ms)).is_some()
    });
    QueryAnswer::Repeat {
        is_known: has_id || first_outcome(partition, origin).is_ok(),
        highest_seq: partition.highest_seq(origin.producer),
    }
}
