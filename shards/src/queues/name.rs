//! A queue is a shared group whose leases belong to no connection.
//!
//! It can also take other queues' dead letters. Those stay in their own dead-letter topic, and
//! reach it through a *dead-letter subscription*: a group of that topic, which is named after the
//! queue.

use serde::{Deserialize, Serialize};

use crate::partition::deliver::Start;

/// No client can give a group a name that starts with `$`, or that holds `>`.
const DLQ_SUBSCRIPTION: &str = "$for>";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueName {
    pub topic: String,
    pub group: String,
}

impl QueueName {
    /// The group of a topic's default queue. It never has an owner.
    pub const DEFAULT_GROUP: &str = "000000000000";

    /// The name of its dead-letter subscriptions.
    pub(crate) fn dlq_subscription(&self) -> String {
        format!("{DLQ_SUBSCRIPTION}{}>{}", self.group, self.topic)
    }

    /// The queue that a group of this name leads to, if it is a dead-letter subscription.
    pub fn of_dlq_subscription(name: &str) -> Option<Self> {
        let (group, topic) = name.strip_prefix(DLQ_SUBSCRIPTION)?.split_once('>')?;
        Some(Self { topic: topic.to_owned(), group: group.to_owned() })
    }
}

impl Start {
    /// Where a group restarts after a salvage has lost it.
    pub(crate) fn after_loss(name: &str) -> Self {
        if name.starts_with(DLQ_SUBSCRIPTION) { Self::Offered } else { Self::Earliest }
    }
}
