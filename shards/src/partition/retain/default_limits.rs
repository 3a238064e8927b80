//! Lifts Kafka's default age limit from a topic once other protocols use it.
//!
//! The catalog lifts it for all shards. Until its command arrives, a shard that has seen such use
//! drops no message by that limit.

use std::collections::BTreeSet;

use super::ages::DefaultAge;
use crate::messages::FromShard;
use crate::model::TopicId;
use crate::shard::{Outgoing, ShardState};

/// Tells the controller if a topic's default limit has to end because of who has written to it.
pub fn report(topic: TopicId, state: &ShardState, out: &mut Outgoing) {
    let is_native = |id| state.partitions.get(id).is_some_and(|partition| partition.has_native);
    if state.topics.get(&topic).is_some_and(|known| known.limits.default_age == DefaultAge::Limit)
        && state.partitions_of(topic).iter().any(is_native)
    {
        out.tell_controller(FromShard::WrittenNatively(topic));
    }
}

/// The same for every topic. A failover or a busy catalog can lose a report.
pub fn report_all(state: &ShardState, out: &mut Outgoing) {
    state.topics.keys().for_each(|topic| report(*topic, state, out));
}

/// The topics that are no longer Kafka's alone, as far as this shard can tell.
pub fn ending(state: &ShardState) -> BTreeSet<TopicId> {
    let written = state.partitions.iter().filter(|(_, partition)| partition.has_native);
    let read = state.groups.values().filter(|group| !group.rules.is_kafka());
    written.map(|(id, _)| id.topic()).chain(read.map(|group| group.topic)).collect()
}
