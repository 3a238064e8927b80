//! The configured values that a leader decides by.

use crate::partition::deliver::GroupRules;

/// The most shards that a node can have.
pub const MAX_SHARDS: u16 = 256;

/// A backoff grows no further than this. Only a group's own can start above it.
pub(crate) const BACKOFF_MAX_MS: u64 = 30_000;

/// The rules that a leader decides by. Applying an entry never reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, smart_default::SmartDefault)]
pub struct Policy {
    /// How long a settled message stays replayable.
    #[default(86_400_000)]
    pub retention_ms: u64,
    /// How long a silent producer is remembered.
    #[default(900_000)]
    pub dedup_retention_ms: u64,
    /// The quota that a new topic gets.
    pub topic_max_bytes: Option<u64>,
    /// A cap on the data directory.
    pub disk_max_bytes: Option<u64>,
    /// The budget for the node's buffers and caches.
    #[default(512 << 20)]
    pub memory_max_bytes: u64,
    /// The partitions of a topic created with none, if that is set.
    pub partition_default_count: Option<u16>,
    /// How long a delivery may stay unsettled.
    #[default(30_000)]
    pub delivery_lease_ms: u64,
    /// The attempt whose failure dead-letters a message.
    #[default(5)]
    pub delivery_max_attempts: u16,
    /// The wait before the first retry.
    #[default(1000)]
    pub delivery_backoff_ms: u64,
    /// The least time between two small commits of a shard.
    pub commit_interval_ms: u64,
    /// How long a Kafka group outlives its last member and its last commit.
    #[default(7 * 86_400_000)]
    pub kafka_group_retention_ms: u64,
    /// Whether the time from append to ACK is measured.
    pub e2e_latency_enabled: bool,
}

impl Policy {
    /// The partitions of a topic that is declared with none, or made for a queue.
    pub fn native_partitions(&self) -> u16 {
        self.partition_default_count.unwrap_or(4)
    }

    /// The default partition count for Kafka's clients, who count on a new topic to keep all its
    /// records in order.
    pub fn kafka_partitions(&self) -> u16 {
        self.partition_default_count.unwrap_or(1)
    }

    /// A group's rules, with the node's defaults where it sets none.
    pub fn rules(&self, rules: GroupRules) -> GroupRules {
        GroupRules {
            lease_ms: rules.lease_ms.or(Some(self.delivery_lease_ms)),
            max_attempts: rules.max_attempts.or(Some(self.delivery_max_attempts)),
            backoff_ms: rules.backoff_ms.or(Some(self.delivery_backoff_ms.min(BACKOFF_MAX_MS))),
            ..rules
        }
    }

    /// What one of so many shards may have under way: entries for a follower, or to replay.
    pub fn shard_bytes(&self, shards: u16) -> u64 {
        self.memory_max_bytes / u64::from(shards)
    }

    /// The memory that the definitions of topics and groups may take.
    pub fn definition_bytes(&self) -> u64 {
        self.memory_max_bytes / 4 * 3
    }
}
