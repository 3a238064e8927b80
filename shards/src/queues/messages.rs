//! How queues are kept, and how messages are taken from them.

use serde::{Deserialize, Serialize};

use super::name::QueueName;
use crate::model::{ConnectionId, DedupId, GroupId, TopicId};
use crate::partition::deliver::{Next, Properties, RulesChange, Run};

/// The property of a topic that was made for a queue, and may be deleted with it.
pub const MADE_FOR_QUEUE: &str = "made.for.queue";

/// A change to a queue. Most are answered with [`crate::catalog::AdminAnswer::Done`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum QueueRequest {
    /// Creates a queue on an existing topic, unless the topic has that group. Answered with
    /// [`crate::catalog::AdminAnswer::Group`].
    Create(QueueName, Box<QueueChange>),
    Change(QueueName, Box<QueueChange>),
    /// Drops its messages, and forgets its dedup ids.
    Purge(QueueName),
    /// Deletes it and discards its messages, but leaves its topic.
    Delete(QueueName),
    /// Deletes a topic that only a deleted queue has used. Its shards must have been closed with
    /// [`crate::partition::query::Query::Abandoned`].
    Retire(TopicId),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueueChange {
    /// The rules that any group has.
    pub rules: RulesChange,
    /// How long it keeps a message.
    pub max_age_ms: Option<u64>,
    /// The queue that gets its dead letters.
    pub target: Option<Option<QueueName>>,
    /// The properties to set, or to remove.
    pub properties: Vec<(String, Option<String>)>,
    /// The properties to set only if it lacks them.
    pub first_properties: Properties,
}

/// Asks a shard for a queue's next messages. Their leases are [`crate::model::MemberId::NOBODY`]'s.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Take {
    /// Where the answer goes.
    pub connection: ConnectionId,
    pub topic: TopicId,
    /// The queue's group, or a dead-letter subscription.
    pub group: GroupId,
    /// The most messages.
    pub count: u32,
    /// About the most bytes.
    pub bytes: u64,
    /// Whether the first message goes however large it is.
    pub takes_any: bool,
    pub lease_ms: u64,
    /// Whether, if there is nothing, it is to be told when there is.
    pub waits: bool,
    /// What an earlier take with this id still holds is given back first, since its answer was
    /// lost.
    pub retry_id: Option<DedupId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Taken {
    pub runs: Vec<Run>,
    /// For each of their messages, the Unix time at which it was first handed out.
    pub firsts_ms: Vec<u64>,
    /// What else the shard has. After [`Next::Loading`], it says when to come again.
    pub next: Next,
}

/// How many messages a group has on one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    /// Unsettled, and not hidden.
    pub visible: u64,
    /// Leased, or waiting for the time of a retry.
    pub hidden: u64,
    /// Not due yet.
    pub scheduled: u64,
}
