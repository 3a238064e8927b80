//! The figures that the controller gathers from the shards.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use crate::catalog::settings::TopicLimits;
use crate::cluster::{Health, Role};
use crate::memory::PoolReport;
use crate::model::{MemberId, RequestError, ShardId};
use crate::partition::deliver::{GroupRules, Window};
use crate::partition::publish::Keys;

/// Which topics and groups a report covers. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Filter {
    /// Only this topic (a dead-letter topic's name ends in `.dlq`) and its groups.
    pub topic: Option<String>,
    /// Only groups of this name, and their topics.
    pub group: Option<String>,
    /// Whether to find the ages of the oldest unsettled messages, which may need disk reads.
    pub ages: bool,
}

impl Filter {
    /// This topic, this group or both, with ages if it names either.
    pub fn new(topic: Option<String>, group: Option<String>) -> Self {
        Self { ages: topic.is_some() || group.is_some(), topic, group }
    }

    pub fn is_all(&self) -> bool {
        self.topic.is_none() && self.group.is_none()
    }
}

/// The state of a node. It reflects every answer sent before it was asked for, except that a
/// stalled shard yields its last figures. Each partition is read at one moment, but not all at the
/// same one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub health: Health,
    /// False while the node recovers or catches up from blank. Its epoch and sequences could then
    /// be lower than ones that it showed before, so `topics` and `groups` are empty.
    pub current: bool,
    /// Topics and dead-letter topics, by name.
    pub topics: Vec<TopicReport>,
    /// Groups, by topic and then name.
    pub groups: Vec<GroupReport>,
    /// All the topics of each Kafka group among them, whichever the report covers.
    pub kafka_topics: BTreeMap<String, Vec<Arc<str>>>,
    /// The shards on this node that have reported, in order.
    pub shards: Vec<ShardReport>,
    /// Each shard as its leader has it, wherever that is.
    pub leaders: Vec<ShardReport>,
    /// The bytes that the node has used, as a part of what it may use before publishes are refused.
    pub disk_used_ratio: f64,
    /// From append to ACK over the last minute, if it is measured and there were any.
    pub e2e_latency: Option<Quantiles>,
}

impl Report {
    /// Where a topic's groups are in `groups`.
    pub fn groups_of(&self, topic: &str) -> Range<usize> {
        let first = self.groups.partition_point(|group| *group.topic < *topic);
        first..self.groups.partition_point(|group| *group.topic <= *topic)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicReport {
    pub name: String,
    /// The id that clients use; a dead-letter topic's is even.
    pub wire_id: u16,
    /// The leader epoch in which it was declared.
    pub created_epoch: u64,
    /// Whether every shard concerned has created its partitions.
    pub ready: bool,
    /// The sums over its partitions.
    pub counters: Counters,
    /// Publishes that this node answered from a dedup window since it started.
    pub deduplicated: u64,
    /// The size of its retained messages.
    pub disk_bytes: u64,
    /// The size of those that some group has yet to pass. Without a quota it is an estimate.
    pub unsettled_bytes: u64,
    /// The messages that are not due yet. Their size is part of the two sizes above.
    pub scheduled: u64,
    /// The messages that wait for their first reader, since no group starts before them.
    pub unread: u64,
    pub limits: TopicLimits,
    pub keys: Keys,
    /// False for a dead-letter topic that comes and goes with its source.
    pub stands_alone: bool,
    /// The messages that this node cannot read, as partition, first and last.
    pub damaged: Vec<(u16, u64, u64)>,
    pub partitions: Vec<PartitionReport>,
}

impl TopicReport {
    /// Its word in `/stats` and the ADMIN commands.
    pub fn state(&self) -> &'static str {
        if self.ready { "active" } else { "creating" }
    }

    pub fn depth(&self) -> u64 {
        self.partitions.iter().map(PartitionReport::depth).sum()
    }

    /// Whether it refuses publishes.
    pub fn is_full(&self) -> bool {
        self.limits.quota_bytes().is_some_and(|quota| self.unsettled_bytes >= quota)
    }
}

/// Replicated counts of messages. `produced = delivered + dropped + dlq + depth`, always.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::AddAssign)]
pub struct Counters {
    pub produced: u64,
    /// Passed by the floor, and acknowledged.
    pub delivered: u64,
    /// Passed by the floor, and given up without a copy.
    pub dropped: u64,
    /// Passed by the floor, and dead-lettered by some group.
    pub dlq: u64,
    /// The size of the appended records.
    pub bytes: u64,
    /// Published without a producer id.
    pub non_idempotent: u64,
    /// Stored although Kafka's clients and the topic's key hash disagree on their partition.
    pub misplaced_keys: u64,
}

layout! {
    struct Counters {
        produced: u64,
        delivered: u64,
        dropped: u64,
        dlq: u64,
        bytes: u64,
        non_idempotent: u64,
        misplaced_keys: u64,
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PartitionReport {
    pub number: u16,
    pub shard: ShardId,
    /// The oldest retained sequence; `last_sequence + 1` if there is none.
    pub first_sequence: u64,
    pub last_sequence: u64,
    /// The sequence up to which every message is counted.
    pub ack_floor: u64,
}

impl PartitionReport {
    /// The messages above the ack floor.
    pub fn depth(&self) -> u64 {
        self.last_sequence - self.ack_floor
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupReport {
    pub name: String,
    pub topic: String,
    pub owner: Option<String>,
    /// Its rules, with none left unset.
    pub rules: GroupRules,
    /// Rises with each change that moves a partition.
    pub assignment_epoch: u32,
    /// Its members, oldest first.
    pub members: Vec<MemberReport>,
    /// Its progress in each partition, in order.
    pub partitions: Vec<ProgressReport>,
}

impl GroupReport {
    /// Its word in `/stats` and the ADMIN commands.
    pub fn state(&self) -> &'static str {
        if self.rules.paused {
            "paused"
        } else if self.members.is_empty() {
            "empty"
        } else if self.partitions.iter().any(|partition| partition.moving) {
            "rebalancing"
        } else {
            "stable"
        }
    }

    /// The largest lag of its partitions.
    pub fn lag(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.lag).max().unwrap_or(0)
    }

    /// The messages that it has not settled.
    pub fn backlog(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.backlog).sum()
    }

    /// The age of the oldest of them, if that was asked for.
    pub fn oldest_unsettled_ms(&self) -> Option<u64> {
        self.partitions.iter().filter_map(|partition| partition.oldest_unsettled_ms).max()
    }

    /// Redeliveries by this node since it started.
    pub fn retries(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.retries).sum()
    }

    /// What each member holds, oldest member first.
    pub fn holdings(&self) -> impl Iterator<Item = (&MemberReport, Holding)> {
        let mut holdings: BTreeMap<MemberId, Holding> = BTreeMap::new();
        for partition in &self.partitions {
            let idle_owner = partition.owner.filter(|_| partition.holders.is_empty());
            let idle = idle_owner.map(|owner| (owner, 0, 0));
            for (member, count, bytes) in partition.holders.iter().copied().chain(idle) {
                let holding = holdings.entry(member).or_default();
                holding.partitions.push(partition.number);
                holding.in_flight += count;
                holding.in_flight_bytes += bytes;
            }
        }
        self.members
            .iter()
            .map(move |member| (member, holdings.remove(&member.id).unwrap_or_default()))
    }

    pub fn in_flight(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.in_flight).sum()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub id: MemberId,
    pub address: String,
    /// Its credit.
    pub window: Window,
}

#[derive(Clone, Debug, Default)]
pub struct Holding {
    /// The partitions that it owns.
    pub partitions: Vec<u16>,
    pub in_flight: u64,
    /// The bytes of their values.
    pub in_flight_bytes: u64,
}

/// A group's progress in one partition.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProgressReport {
    pub number: u16,
    /// The sequence up to which the group has settled everything.
    pub floor: u64,
    /// The partition's last sequence, less the floor.
    pub lag: u64,
    /// Messages that the group has not settled.
    pub backlog: u64,
    /// The member that receives its messages.
    pub owner: Option<MemberId>,
    /// That member's epoch as its owner, or 0.
    pub ownership_epoch: u64,
    /// Who has deliveries in flight, with their count and the bytes of their values.
    pub holders: Vec<(MemberId, u64, u64)>,
    /// Whether it has been asked for messages as a queue, within the last minute.
    pub polled: bool,
    /// Whether the owner is handing it over.
    pub moving: bool,
    pub in_flight: u64,
    /// Messages that wait for another attempt.
    pub waiting_retries: u64,
    /// Redeliveries by this node since it started.
    pub retries: u64,
    /// Messages that wait for an earlier one of their key.
    pub held: u64,
    /// Whether it waits at a damaged message.
    pub damaged: bool,
    /// Whether first deliveries pause because too many tried messages are unsettled.
    pub capped: bool,
    /// The age of the oldest unsettled message, once it is known.
    pub oldest_unsettled_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardReport {
    pub shard: ShardId,
    pub node_id: u64,
    /// The CPU that runs it.
    pub core: usize,
    pub role: Role,
    /// Whether these are old figures, because it did not answer in time.
    pub stalled: bool,
    /// Whether this replica is behind, and waits for room on its disk.
    pub lacks_room: bool,
    pub commit_index: u64,
    /// On a leader, how far behind each follower is.
    pub followers: Vec<FollowerReport>,
    /// Durable writes over the last minute, if there were any.
    pub sync_latency: Option<Quantiles>,
    /// How many there were since the node started, and how long they took together.
    pub sync_totals: Totals,
    /// The messages ever appended to those of its partitions that the report covered.
    pub produced: u64,
    pub disk_bytes: u64,
    /// The free space of their file system.
    pub disk_free_bytes: u64,
    /// Requests that it refused since the node started, by kind. Each kind is represented by its
    /// first error.
    pub refusals: Vec<(RequestError, u64)>,
    pub dedup: DedupReport,
    /// The pool of its executor.
    pub memory: PoolReport,
}

/// The resources that a shard spends on deduplication. `/stats` shows the fields by these names.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DedupReport {
    /// Its producers, counted once for each partition that they have written to.
    pub windows: u64,
    /// The memory of those windows.
    pub bytes: u64,
    /// How often this node has searched the disk to answer a retry.
    pub disk_searches: u64,
    /// The dedup ids that it remembers.
    pub ids: u64,
}

/// A follower, as its leader sees it. `/stats` shows the fields by these names.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FollowerReport {
    pub node_id: u64,
    /// Entries that it has not stored yet.
    pub lag_entries: u64,
    /// How long ago it last had everything.
    pub lag_ms: u64,
    /// Whether it is behind, and waits for room on its disk.
    pub lacks_room: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub count: u64,
    pub sum_us: u64,
}

/// The 50th, 90th and 99th percentiles of a latency, each as that number and microseconds.
pub type Quantiles = [(u8, u64); 3];
