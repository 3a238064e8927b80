//! The changes that a shard's log records besides messages.

use super::{ShardState, Tries};
use crate::model::clock::Reading;
use crate::model::{
    GroupId, GroupRules, Level, PartitionId, Seek, Start, TopicId, TopicLimits, WhenFull,
};

/// One group in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneKey {
    pub partition: PartitionId,
    pub group: GroupId,
}

/// A decision of the leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ControlRecord {
    /// Ids are given out with this number in their high bits from now on.
    Era(u64),
    /// The catalog's command with this serial.
    Command(u64, Command),
    /// Ranges of acknowledged messages, each as its first and how many more follow.
    Acked(LaneKey, Vec<(u64, u64)>),
    Tried(LaneKey, u64, Tries),
    /// The message's copy is in the dead-letter topic, by a batch of the same entry.
    DeadLettered(LaneKey, u64),
    /// A dead letter is given up.
    Discarded(LaneKey, u64),
    /// The settled messages up to here may leave the disk.
    Trim(PartitionId, u64),
    /// The messages up to here go, settled or not.
    Expire(PartitionId, u64),
    /// The messages from one sequence to another are damaged, and given up.
    Abandon(PartitionId, u64, u64),
    /// Producers that have been silent since before this time are forgotten.
    ForgetProducers(u64),
    /// A dead letter is copied back to `sequence`, by a batch of the same entry, for one group.
    Redriven {
        letter: u64,
        lane: LaneKey,
        sequence: u64,
    },
    /// What the shard's clock said on this node.
    Clock(u64, Reading),
    /// Each dedup window of the partition keeps only this many runs in memory.
    ShortenWindows(PartitionId, u32),
}

impl ControlRecord {
    /// The one partition whose floor it can move, if it is not a command.
    pub fn settles_in(&self) -> Option<PartitionId> {
        match *self {
            Self::Acked(lane, _)
            | Self::DeadLettered(lane, _)
            | Self::Discarded(lane, _)
            | Self::Redriven { lane, .. } => Some(lane.partition),
            Self::Expire(partition, _) | Self::Abandon(partition, ..) => Some(partition),
            Self::Era(_)
            | Self::Command(..)
            | Self::Tried(..)
            | Self::Trim(..)
            | Self::ForgetProducers(_)
            | Self::ShortenWindows(..)
            | Self::Clock(..) => None,
        }
    }
}

/// What the catalog tells a shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Create these of a topic's `total` partitions, and the same of its dead-letter topic.
    CreateTopic {
        topic: TopicId,
        numbers: Vec<u16>,
        total: u16,
    },
    DeleteTopic(TopicId),
    CreateGroup {
        topic: TopicId,
        group: GroupId,
        name: String,
        start: Start,
    },
    DeleteGroup(GroupId),
    Purge(TopicId),
    ConfigureTopic(TopicId, TopicLimits),
    ConfigureGroup(GroupId, GroupRules),
    Seek(GroupId, Seek),
    /// Give up what the leader knows to be damaged. Its `Abandon` records come first.
    Salvage(TopicId),
    /// The entries that follow may be of this level.
    Level(Level),
    /// As `ConfigureTopic`, which has no room for what a full topic does.
    LimitTopic(TopicId, TopicLimits, WhenFull),
}

impl Command {
    /// The declared topic for which nothing may be assumed while the command is being committed.
    pub fn unsettles(&self, state: &ShardState) -> Option<TopicId> {
        let topic = match self {
            // Nobody knows of a topic before it exists, and a level changes none.
            Self::CreateTopic { .. } | Self::Level(_) => return None,
            Self::DeleteTopic(topic)
            | Self::CreateGroup { topic, .. }
            | Self::Purge(topic)
            | Self::ConfigureTopic(topic, _)
            | Self::LimitTopic(topic, ..)
            | Self::Salvage(topic) => topic,
            // A group that is not committed yet has unsettled its topic already.
            Self::DeleteGroup(group) | Self::ConfigureGroup(group, _) | Self::Seek(group, _) => {
                &state.groups.get(group)?.topic
            }
        };
        Some(topic.declared())
    }

    /// The command of the lowest level that gives a topic these limits.
    pub fn configure_topic(topic: TopicId, limits: TopicLimits) -> Self {
        let first_level = TopicLimits { when_full: WhenFull::Drop, ..limits };
        match limits.when_full {
            WhenFull::Drop => Self::ConfigureTopic(topic, limits),
            when_full => Self::LimitTopic(topic, first_level, when_full),
        }
    }
}
