//! The answers to queries that a shard finds in its memory.

use super::messages::{QueryAnswer, Stage, Standing};
use crate::model::{GroupId, Now, Origin, PartitionId, RequestError, TopicId};
use crate::partition::deliver::{AckState, Cursor, Dispatcher};
use crate::partition::publish::{Extras, first_outcome};
use crate::queues::Census;
use crate::shard::{CursorKey, ShardState};

/// Whether a partition would answer a publish as a repeat.
pub fn repeat(
    id: PartitionId,
    origin: Origin,
    extras: Extras,
    state: &ShardState,
    now_ms: u64,
) -> Result<QueryAnswer, RequestError> {
    let partition = state.partitions.get(&id).ok_or(RequestError::UnknownTopic)?;
    let window_ms = state.topics.get(&id.topic()).map_or(0, |topic| topic.limits.dedup_ms());
    let has_id = extras.id.is_some_and(|given| {
        let stored = extras.queue.map_or(given, |queue| state.queues.stored_id(queue, given));
        state.ids.get(id, stored, now_ms.saturating_sub(window_ms)).is_some()
    });
    let is_known = has_id || first_outcome(partition, origin).is_ok();
    Ok(QueryAnswer::Repeat { is_known, highest_seq: partition.highest_seq(origin.producer) })
}

pub fn census(
    topic: TopicId,
    group: GroupId,
    state: &ShardState,
    dispatcher: &Dispatcher,
) -> QueryAnswer {
    let (mut visible, mut hidden) = (0, 0);
    for id in state.partitions_of(topic) {
        let partition = &state.partitions[&id];
        let cursor = dispatcher.cursor(CursorKey { partition: id, group });
        let ack_state = cursor.map(Cursor::ack_state).or(partition.groups.get(&group));
        let unsettled =
            ack_state.map_or(0, |ack_state| ack_state.count_unsettled(0, partition.last));
        let hidden_here = cursor.map_or(0, Cursor::hidden);
        visible += unsettled.saturating_sub(hidden_here);
        hidden += hidden_here;
    }
    let scheduled = state.schedule.count_for(topic, group);
    QueryAnswer::Census(Census { visible, hidden, scheduled })
}

/// Where a message stands with each group.
pub fn explain(
    id: PartitionId,
    sequence: u64,
    state: &ShardState,
    dispatcher: &Dispatcher,
    now: Now,
) -> Result<QueryAnswer, RequestError> {
    let partition = state.partitions.get(&id).ok_or(RequestError::UnknownTopic)?;
    let is_unread = || partition.is_unread(sequence, |group| state.is_kafka_group(group));
    let was_offered = sequence <= partition.ack_floor || partition.claimed.contains(sequence);
    let standing = |group, ack_state: &AckState| {
        let key = CursorKey { partition: id, group };
        let elsewhere = partition.addressee(sequence).is_some_and(|addressee| addressee != group)
            || (ack_state.is_dlq_subscription && !was_offered);
        let stage = match dispatcher.cursor(key) {
            _ if ack_state.passes_over(sequence) && is_unread() => Stage::Unread,
            _ if ack_state.passes_over(sequence) || elsewhere => Stage::NotAddressed,
            _ if ack_state.dropped.contains(sequence) => Stage::Dropped,
            _ if ack_state.dead_lettered.contains(sequence) => Stage::DeadLettered,
            _ if ack_state.is_settled(sequence) => Stage::Acknowledged,
            Some(cursor) => return cursor.standing(sequence, now),
            None => {
                let cursor = Cursor::new(key, ack_state.clone(), Default::default());
                return cursor.standing(sequence, now);
            }
        };
        Standing { stage, attempts: 0, detail: None }
    };
    let all =
        partition.groups.iter().map(|(&group, ack_state)| (group, standing(group, ack_state)));
    Ok(QueryAnswer::Standings((1..=partition.last).contains(&sequence).then(|| all.collect())))
}
