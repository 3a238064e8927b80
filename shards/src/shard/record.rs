//! The changes that a shard's log records besides messages.

use bytes::Bytes;
use mortarmq_storage::layout;
use mortarmq_storage::record::StreamId;

use crate::catalog::settings::TopicLimits;
use crate::groups::messages::GenerationId;
use crate::groups::state::GroupChange;
use crate::model::clock::Reading;
use crate::model::{BucketId, GroupId, PartitionId, TopicId};
use crate::partition::compact::Step;
use crate::partition::dedup::IdReceipt;
use crate::partition::deliver::{CommittedOffset, GroupRules, LeaseChanges, Seek, Start, Tries};
use crate::partition::schedule::Slot;
use crate::replication::Configuration;

/// One group in one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CursorKey {
    pub partition: PartitionId,
    pub group: GroupId,
}

layout! { struct CursorKey { partition: PartitionId, group: GroupId } }

/// What a Kafka group was sent on its way to a commit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupReading {
    /// It began after this sequence, if that is not recorded yet.
    pub start: Option<u64>,
    /// The ranges after its start that it has jumped over.
    pub skipped: Vec<(u64, u64)>,
}

layout! { struct GroupReading { start: Option<u64>, skipped: Vec<(u64, u64)> } }

/// A decision of the leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ControlRecord {
    /// Ids are given out with this number in their high bits from now on.
    LeaderEpoch(u64),
    /// The catalog's command with this serial.
    Command(u64, Command),
    /// Ranges of acknowledged messages, each as its first and how many more follow.
    Acked(CursorKey, Vec<(u64, u64)>),
    /// How often this message has been tried.
    Tried(CursorKey, u64, Tries),
    /// The message's copy is in the dead-letter topic, by a batch of the same entry.
    DeadLettered(CursorKey, u64),
    /// A dead letter is given up.
    Discarded(CursorKey, u64),
    /// The settled messages up to here may leave the disk.
    Trim(PartitionId, u64),
    /// The messages up to here are deleted, settled or not.
    Expire(PartitionId, u64),
    /// The messages from one sequence to another are damaged, and given up.
    Abandon(StreamId, u64, u64),
    /// Producers that have been silent since before this time are forgotten.
    ForgetProducers(u64),
    /// The same for Kafka's producers, which are remembered for longer.
    ForgetProducerStates(u64),
    /// Only older formats have this. Each dedup window or producer state that is this old is
    /// forgotten, regardless of the producer's others.
    ForgetWindows(u64),
    /// Entries may have been lost, so the sequences from here on may have been used before.
    NewTimeline(u32),
    /// A dead letter is copied back to `sequence`, by a batch of the same entry, for one group.
    Redriven { letter: u64, cursor: CursorKey, sequence: u64 },
    /// What the shard's clock said on this node.
    Clock(u64, Reading),
    /// Each dedup window of the partition keeps only this many runs in memory.
    ShortenWindows(PartitionId, u32),
    /// A bucket of scheduled messages begins. It precedes the batches of its entry.
    OpenBucket(BucketId, TopicId, Slot),
    /// A bucket's messages up to here have moved on, by batches of the same entry.
    Drained(BucketId, u64),
    /// These messages of a bucket are cancelled.
    Cancelled(BucketId, Vec<u64>),
    /// These dedup ids came to a partition at this time.
    Remembered(PartitionId, u64, Vec<IdReceipt>),
    /// A topic's dedup ids that came before this time are forgotten.
    ForgetIds(TopicId, u64),
    /// Why a message last failed. An empty text removes the previous one.
    Detail(CursorKey, u64, Bytes),
    /// A Kafka group commits an offset, or deletes the one that it had.
    Committed(CursorKey, Option<CommittedOffset>),
    /// A Kafka group commits an offset, with what it read on the way. Only a deletion is written as
    /// `Committed`.
    CommittedReading(CursorKey, CommittedOffset, GroupReading),
    /// A Kafka group has begun after this sequence, in a partition where it has no commit.
    Began(CursorKey, u64),
    /// A Kafka group's commits here are from this generation, so an earlier one's are refused.
    CommitGeneration(CursorKey, GenerationId),
    /// A change to the Kafka group of this name, which the shard coordinates.
    Coordinated(String, GroupChange),
    /// From here on, where a group starts settles nothing. The entries before it are of an earlier
    /// format, and have to keep their effect, or replicas that replay them would differ from the
    /// others.
    KeepUnread,
    /// The dead letter at this sequence, in a batch of the same entry, is for one dead-letter
    /// subscription or for none.
    Offered(PartitionId, u64, Option<GroupId>),
    /// The messages up to here are past the group's own maximum age.
    Outlived(CursorKey, u64),
    /// The group was purged while this message, in a batch of the same entry, was scheduled.
    Unwanted(CursorKey, u64),
    /// Some more of a partition is compacted, into batches of the same entry.
    Compacted(Step),
    /// Something other than its queue has used a topic that was made for that.
    Used(TopicId),
    /// A queue's message has its dead letter at the second sequence, in a batch of the same entry.
    Lettered(CursorKey, u64, u64),
    /// A queue's message was deleted after all, so its dead letter is taken back.
    LetterWithdrawn(CursorKey, u64),
    /// This many keys, in a batch of the same entry, may have been written to another partition
    /// too.
    Misplaced(PartitionId, u32),
    /// Some of a cursor's leases have begun, been extended or been given back.
    Leased(CursorKey, LeaseChanges),
    /// The Raft group's configuration from now on. It is alone in its entry.
    Configuration(Configuration),
}

/// What the catalog tells a shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Create these of a topic's `total` partitions, and the same of its dead-letter topic if
    /// that is not here yet.
    CreateTopic { topic: TopicId, numbers: Vec<u16>, total: u16 },
    /// Delete a topic and its dead-letter topic.
    DeleteTopic(TopicId),
    /// Delete a topic, but not its dead-letter topic.
    DeleteSource(TopicId),
    /// Have these of a dead-letter topic's `total` partitions, creating those that are missing.
    ExtendDlq { topic: TopicId, numbers: Vec<u16>, total: u16 },
    /// Create a group of a topic, in each of its partitions here.
    CreateGroup { topic: TopicId, group: GroupId, name: String, start: Start },
    /// Delete a group, and its ack states.
    DeleteGroup(GroupId),
    /// Drop all messages of a topic, those that are scheduled too.
    Purge(TopicId),
    /// Drop the messages that wait for their first reader.
    PurgeUnread(TopicId),
    /// Replace all of a topic's limits.
    ConfigureTopic(TopicId, TopicLimits),
    /// Replace all of a group's rules.
    ConfigureGroup(GroupId, GroupRules),
    /// Move a group back or forward.
    Seek(GroupId, Seek),
    /// Give up what the leader knows to be damaged. Its `Abandon` records come first.
    Salvage(TopicId),
    /// Does nothing but use up a serial.
    Noop,
    /// Drop all messages for one group, those that are scheduled too.
    PurgeGroup(GroupId),
    /// Whether only a queue has used the topic, which may then go with that queue.
    SetExclusive(TopicId, bool),
    /// A later queue of this group's name is to get none of the messages that there are now.
    BuryQueue(GroupId),
    /// The dedup ids that were sent to this queue no longer count.
    ForgetQueueIds(GroupId),
}

impl Command {
    /// The topic for which nothing may be assumed while the command is being committed.
    pub fn unsettles(&self, topic_of: impl Fn(GroupId) -> Option<TopicId>) -> Option<TopicId> {
        let topic = match self {
            // Nobody knows of a topic before it exists.
            Self::CreateTopic { .. } | Self::Noop => return None,
            Self::SetExclusive(_, false) => return None,
            Self::DeleteTopic(topic)
            | Self::DeleteSource(topic)
            | Self::ExtendDlq { topic, .. }
            | Self::CreateGroup { topic, .. }
            | Self::Purge(topic)
            | Self::PurgeUnread(topic)
            | Self::SetExclusive(topic, true)
            | Self::ConfigureTopic(topic, _)
            | Self::Salvage(topic) => topic,
            // A group that is not committed yet has unsettled its topic already.
            Self::DeleteGroup(group)
            | Self::PurgeGroup(group)
            | Self::BuryQueue(group)
            | Self::ForgetQueueIds(group)
            | Self::ConfigureGroup(group, _)
            | Self::Seek(group, _) => &topic_of(*group)?,
        };
        Some(*topic)
    }
}
