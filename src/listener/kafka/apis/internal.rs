//! `__consumer_offsets`, which clients expect to see listed. Commits are kept with their partitions
//! here, so there is nothing behind the name, and to read it is an error.

use mortarmq_shards::catalog::Topic;
use mortarmq_shards::catalog::settings::TopicLimits;
use mortarmq_shards::model::names::OFFSETS_TOPIC;
use mortarmq_shards::model::{Route, ShardId, TopicId};
use mortarmq_shards::partition::compact::Cleanup;

use crate::listener::kafka::fault::{Code, Fault};

pub fn offsets_topic() -> Topic {
    let (topic, shards) = (TopicId(u64::MAX), [ShardId(0)].into());
    let route = Route { topic, wire_id: 0, name: OFFSETS_TOPIC.into(), shards };
    let limits = TopicLimits { cleanup: Cleanup::Compact, ..TopicLimits::default() };
    Topic { limits, stands_alone: true, ..Topic::new(route, 0) }
}

/// Every client gives this code to its user. With most others it would retry in silence.
pub fn unreadable() -> Fault {
    Code::TopicAuthorizationFailed.because("commits are not kept in a topic; use OffsetFetch")
}

pub fn unchangeable() -> Fault {
    Code::InvalidTopic.because("an internal topic cannot be written, changed or deleted")
}
