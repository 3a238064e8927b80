//! The rules of one group, and the terms that delivery is described in.

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use crate::model::GroupId;

/// How a group's messages reach its consumers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupKind {
    /// Each partition is assigned to one member.
    #[default]
    Assigned,
    /// Any member takes the next message. Queues and dead-letter subscriptions are of this kind.
    Shared,
    /// Kafka's consumers move it, by committing offsets. It has no native members.
    Kafka,
}

/// A group's own rules. What is not set follows the node's configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupRules {
    pub kind: GroupKind,
    /// Replaces `delivery_lease_ms`.
    pub lease_ms: Option<u64>,
    /// Replaces `delivery_max_attempts`. 0 stands for no limit.
    pub max_attempts: Option<u16>,
    /// Replaces `delivery_backoff_ms`.
    pub backoff_ms: Option<u64>,
    /// At most one message of each key is in flight or waits for a retry.
    pub ordered: bool,
    /// The group gets nothing, and spends no attempts.
    pub paused: bool,
    /// The longest that a backoff grows to.
    pub max_backoff_ms: Option<u64>,
    /// Older messages are dropped, for this group alone.
    pub max_age_ms: Option<u64>,
    /// The dead-letter subscription that is offered its dead letters.
    pub letters_to: Option<GroupId>,
}

impl GroupRules {
    pub fn of(kind: GroupKind) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn is_shared(&self) -> bool {
        self.kind == GroupKind::Shared
    }

    pub fn is_kafka(&self) -> bool {
        self.kind == GroupKind::Kafka
    }
}

/// A change to some of a group's rules. The inner `None` restores the node's default.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RulesChange {
    pub lease_ms: Option<Option<u64>>,
    pub max_attempts: Option<Option<u16>>,
    pub backoff_ms: Option<Option<u64>>,
    pub ordered: Option<bool>,
    pub paused: Option<bool>,
    pub shared: Option<bool>,
    pub max_backoff_ms: Option<Option<u64>>,
}

impl RulesChange {
    pub(crate) fn applied_to(self, old: GroupRules) -> GroupRules {
        GroupRules {
            lease_ms: self.lease_ms.unwrap_or(old.lease_ms),
            max_attempts: self.max_attempts.unwrap_or(old.max_attempts),
            backoff_ms: self.backoff_ms.unwrap_or(old.backoff_ms),
            ordered: self.ordered.unwrap_or(old.ordered),
            paused: self.paused.unwrap_or(old.paused),
            kind: match self.shared {
                Some(true) => GroupKind::Shared,
                Some(false) if old.is_shared() => GroupKind::Assigned,
                Some(false) | None => old.kind,
            },
            max_backoff_ms: self.max_backoff_ms.unwrap_or(old.max_backoff_ms),
            ..old
        }
    }
}

/// Where a group goes on from: a sequence for each of some partitions, in their order. One outside
/// what is retained means the nearest end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seek(pub Vec<(u16, u64)>);

layout! { struct Seek(Vec<(u16, u64)>) }

impl Seek {
    pub(crate) fn next(&self, partition: u16) -> Option<u64> {
        let at = self.0.binary_search_by_key(&partition, |(number, _)| *number).ok()?;
        Some(self.0[at].1)
    }
}

/// What a Kafka consumer has committed for a partition, to be given back as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommittedOffset {
    /// The offset to go on from, which is the sequence of the last message that was handled.
    pub offset: i64,
    /// The leader epoch of that message, or -1.
    pub epoch: i32,
    /// The consumer's own text.
    pub metadata: String,
}

layout! { struct CommittedOffset { offset: i64, epoch: i32, metadata: String } }

impl CommittedOffset {
    /// The floor that it stands for, in a partition that ends at `last`.
    pub(crate) fn floor(&self, last: u64) -> u64 {
        (self.offset.max(0) as u64).min(last)
    }
}

/// The settings of a topic or a queue that only a listener reads, by name.
pub type Properties = std::collections::BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At the oldest retained message.
    Earliest,
    /// At the next new message.
    Latest,
    /// At the oldest message that is not counted yet.
    Floor,
    /// It is a dead-letter subscription, and gets only the dead letters that are offered to it.
    Offered,
}

layout! { enum Start { 0 => Earliest, 1 => Latest, 2 => Floor, 3 => Offered } }

/// The limits on a member's deliveries in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub count: u16,
    /// Bytes of values.
    pub bytes: u32,
}

/// Its name is the value of a dead letter's `mq-reason` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum FailReason {
    /// The consumer asked for a retry.
    Nack,
    /// The consumer gave up.
    Terminal,
    /// The consumer blamed the message.
    Poison,
    /// The lease ended.
    Lease,
    /// The consumer's connection was lost.
    Disconnect,
}

layout! { enum FailReason { 0 => Nack, 1 => Terminal, 2 => Poison, 3 => Lease, 4 => Disconnect } }

/// The history of an unsettled message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tries {
    /// Attempts spent.
    pub attempts: u16,
    /// How many times in a row it was in flight when a connection was lost.
    pub losses: u8,
    /// When it is due again, by the shard's clock, or 0 for at once. For a dead letter, when it
    /// failed.
    pub at_ms: u64,
    /// Its last attempt has failed, so it waits only to be moved to the dead-letter topic.
    pub dead_letter: Option<FailReason>,
}

layout! { struct Tries { attempts: u16, losses: u8, at_ms: u64, dead_letter: Option<FailReason> } }
