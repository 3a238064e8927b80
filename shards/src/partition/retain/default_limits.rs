//! Lifts Kafka's default age limit from a topic once other protocols use it.
//!
//! The catalog lifts it for all shards. Until its command arrives, a shard that has seen such use
//! drops no message by that limit.

use super::ages::DefaultAge;
use crate::messages::FromShard;
use crate::model::TopicId;
use crate::partition::state::Partition;
use crate::shard::{Outgoing, ShardState};

fn any_partition(topic: TopicId, state: &ShardState, is_so: impl Fn(&Partition) -> bool) -> bool {
    state.partitions_of(topic).iter().filter_map(|id| state.partitions.get(id)).any(is_so)
}

/// Tells the controller if a topic's default limit has to end because of who has written to it.
pub fn report(topic: TopicId, state: &ShardState, out: &mut Outgoing) {
    if state.topics.get(&topic).is_some_and(|known| known.limits.default_age == DefaultAge::Limit)
        && any_partition(topic, state, |partition| partition.has_native)
    {
        out.tell_controller(FromShard::WrittenNatively(topic));
    }
}

/// The same for every topic. A failover or a busy catalog can lose a report.
pub fn report_all(state: &ShardState, out: &mut Outgoing) {
    state.topics.keys().for_each(|topic| report(*topic, state, out));
}

/// Whether the topic is still Kafka's alone, as far as this shard can tell.
pub fn may_act(topic: TopicId, state: &ShardState) -> bool {
    !any_partition(topic, state, |partition| {
        partition.has_native || partition.groups.keys().any(|group| !state.is_kafka_group(*group))
    })
}
