//! The rules of one topic or one group, and the terms that delivery is described in.

use serde::{Deserialize, Serialize};

use super::{Cleanup, DEFAULT_AGE_MS, DefaultAge, GroupId, Lags};

/// A topic's own limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicLimits {
    /// Replaces the node's `retention_ms`, and holds even when disk space is low.
    pub retention_ms: Option<u64>,
    /// Older messages are deleted, settled or not.
    pub max_age_ms: Option<u64>,
    /// The size at which the topic is full.
    pub max_bytes: Option<u64>,
    /// What happens when it is full.
    pub when_full: WhenFull,
    /// How long a dedup id is remembered.
    pub dedup_window_ms: Option<u64>,
    /// What holds where no age is set.
    pub default_age: DefaultAge,
    /// A full topic that drops keeps at least `max_bytes`, and not at most that.
    pub keeps_max_bytes: bool,
    /// Whether it is compacted.
    pub cleanup: Cleanup,
    /// When compaction may act.
    pub lags: Lags,
}

impl TopicLimits {
    /// How long a dedup id is remembered, which is five minutes unless it is set.
    pub fn dedup_ms(&self) -> u64 {
        self.dedup_window_ms.unwrap_or(300_000)
    }

    /// The limits in effect. A topic that only compacts ignores those that would delete messages.
    pub fn acting(self) -> Self {
        match self.cleanup.deletes() {
            true => self,
            false => Self { max_age_ms: None, max_bytes: self.quota_bytes(), ..self }
                .without_default_limit(),
        }
    }

    /// The size of unsettled messages at which publishes are refused, if there is one.
    pub fn quota_bytes(&self) -> Option<u64> {
        self.max_bytes.filter(|_| self.when_full == WhenFull::Refuse)
    }

    /// Whether unsettled messages are deleted at the default age, since no limit is set.
    pub fn has_default_limit(&self) -> bool {
        self.default_age == DefaultAge::Limit
            && self.cleanup.deletes()
            && self.max_age_ms.is_none()
            && self.retention_ms.is_none_or(|retention_ms| retention_ms <= DEFAULT_AGE_MS)
    }

    /// These limits, with the default age deleting only settled messages.
    pub fn without_default_limit(self) -> Self {
        match self.default_age {
            DefaultAge::Limit => Self { default_age: DefaultAge::Retention, ..self },
            DefaultAge::None | DefaultAge::Retention => self,
        }
    }

    /// The age at which a message is deleted, settled or not.
    pub fn age_limit_ms(&self) -> Option<u64> {
        self.acting().max_age_ms.or(self.has_default_limit().then_some(DEFAULT_AGE_MS))
    }

    /// How long a settled message stays even when disk space is low, unless the node's default
    /// holds.
    pub fn firm_retention_ms(&self) -> Option<u64> {
        let default_ms = (self.default_age != DefaultAge::None).then_some(DEFAULT_AGE_MS);
        Some(self.retention_ms.or(default_ms)?.min(self.age_limit_ms().unwrap_or(u64::MAX)))
    }

    /// The age at which a group loses a message, given its own maximum.
    pub fn group_age_ms(&self, max_age_ms: Option<u64>) -> Option<u64> {
        max_age_ms.into_iter().chain(self.acting().max_age_ms).min()
    }
}

/// What a topic does at its `max_bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// The oldest messages are deleted, settled or not, when a partition exceeds its share.
    #[default]
    Drop,
    /// Publishes are refused while the unsettled messages of all partitions take that much.
    Refuse,
}

impl WhenFull {
    /// Its name in commands and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Drop => "drop",
            Self::Refuse => "refuse",
        }
    }
}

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
    /// How it is consumed.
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

#[allow(missing_docs, reason = "`GroupKind` describes them")]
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

/// A change to some of a topic's limits. The inner `None` removes a limit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `TopicLimits`")]
pub struct LimitsChange {
    pub retention_ms: Option<Option<u64>>,
    pub max_age_ms: Option<Option<u64>>,
    pub max_bytes: Option<Option<u64>>,
    pub when_full: Option<WhenFull>,
    pub dedup_window_ms: Option<Option<u64>>,
    pub default_age: Option<DefaultAge>,
    /// Applies only if `max_bytes` changes too.
    pub keeps_max_bytes: bool,
    pub compacts: Option<bool>,
    /// If it is `None`, a compacted topic deletes for as long as it has a limit that drops.
    pub deletes: Option<bool>,
    pub min_lag_ms: Option<u64>,
    pub max_lag_ms: Option<Option<u64>>,
    pub tombstone_ms: Option<Option<u64>>,
}

impl LimitsChange {
    /// Whether it sets a minimum lag above the maximum lag.
    pub fn has_crossed_lags(&self) -> bool {
        self.min_lag_ms.zip(self.max_lag_ms.flatten()).is_some_and(|(min, max)| min > max)
    }

    pub(crate) fn applied_to(self, old: TopicLimits) -> TopicLimits {
        let compacts = self.compacts.unwrap_or(old.cleanup.compacts());
        if let Some(deletes) = self.deletes {
            return self.set(old, Cleanup::new(compacts, deletes));
        }
        // Turning compaction on clears the limits that delete. A limit that has been inactive must
        // never start deleting unless the change asks for it.
        let is_new = compacts && !old.cleanup.compacts();
        let acting =
            TopicLimits { cleanup: if is_new { Cleanup::Compact } else { old.cleanup }, ..old }
                .acting();
        let outlasts_default = self.retention_ms.flatten().is_some_and(|ms| ms > DEFAULT_AGE_MS);
        let acting = match self.max_age_ms.is_some() || outlasts_default {
            true => acting.without_default_limit(),
            false => acting,
        };
        let new = self.set(acting, Cleanup::new(compacts, true));
        let drops = new.age_limit_ms().is_some() || new.max_bytes != new.quota_bytes();
        let is_given = self.max_age_ms.or(self.max_bytes).is_some() || self.when_full.is_some();
        let stays = old.cleanup == Cleanup::Both && !is_given;
        TopicLimits { cleanup: Cleanup::new(compacts, drops || stays), ..new }
    }

    fn set(self, old: TopicLimits, cleanup: Cleanup) -> TopicLimits {
        TopicLimits {
            cleanup,
            lags: Lags {
                min_ms: self.min_lag_ms.unwrap_or(old.lags.min_ms),
                max_ms: self.max_lag_ms.unwrap_or(old.lags.max_ms),
                tombstone_ms: self.tombstone_ms.unwrap_or(old.lags.tombstone_ms),
            },
            retention_ms: self.retention_ms.unwrap_or(old.retention_ms),
            max_age_ms: self.max_age_ms.unwrap_or(old.max_age_ms),
            max_bytes: self.max_bytes.unwrap_or(old.max_bytes),
            when_full: self.when_full.unwrap_or(old.when_full),
            dedup_window_ms: self.dedup_window_ms.unwrap_or(old.dedup_window_ms),
            default_age: self.default_age.unwrap_or(old.default_age),
            keeps_max_bytes: self.max_bytes.map_or(old.keeps_max_bytes, |_| self.keeps_max_bytes),
        }
    }
}

/// A change to some of a group's rules. The inner `None` restores the node's default.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `GroupRules`")]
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

impl CommittedOffset {
    /// The floor that it stands for, in a partition that ends at `last`.
    pub(crate) fn floor(&self, last: u64) -> u64 {
        (self.offset.max(0) as u64).min(last)
    }
}

/// The settings of a topic or a queue that only a listener reads, by name.
pub type Properties = std::collections::BTreeMap<String, String>;

/// Where a new group starts.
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

/// The limits on a member's deliveries in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// Messages.
    pub count: u16,
    /// Bytes of values.
    pub bytes: u32,
}

/// Why an attempt failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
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

impl Failure {
    /// The value of a dead letter's `mq-reason` header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nack => "nack",
            Self::Terminal => "terminal",
            Self::Poison => "poison",
            Self::Lease => "lease",
            Self::Disconnect => "disconnect",
        }
    }
}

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
    pub dead_letter: Option<Failure>,
}
