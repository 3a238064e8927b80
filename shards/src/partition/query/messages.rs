//! An operator's questions about one partition, which the shard that owns it answers.

use bytes::Bytes;
use mortarmq_storage::record::Batch;
use serde::{Deserialize, Serialize};

use crate::groups::messages::GenerationId;
use crate::model::{GroupId, MemberId, Origin, PartitionId};
use crate::partition::deliver::CommittedOffset;
use crate::partition::publish::Extras;
use crate::queues::Census;

/// A question, or a redrive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    /// Stored messages from a sequence on. Answered with [`QueryAnswer::Page`].
    Read(u64),
    /// The first sequence appended at or after a Unix time in µs. Answered with
    /// [`QueryAnswer::Next`].
    Locate(u64),
    /// What each group has done with a message. Answered with [`QueryAnswer::Standings`].
    Explain(u64),
    /// What a seek to a sequence would do. Answered with [`QueryAnswer::Effect`].
    SeekEffect(GroupId, u64),
    /// Copies these dead letters back, each for the group that failed it. Answered with
    /// [`QueryAnswer::Redriven`] once that is durable.
    Redrive(Vec<u64>),
    /// The topic's next scheduled messages on this shard, whatever their partition: those that rank
    /// `after` this one, and that have the `key`, if one is given.
    Scheduled { key: Option<Vec<u8>>, after: Rank, limit: usize },
    /// Cancels those that have this key.
    Cancel(Vec<u8>),
    /// Proves by a commit that the shard still leads, so that what is asked next is up to date.
    Confirm,
    /// Commits a Kafka group's offset. May be answered with [`QueryAnswer::BeganLate`].
    Commit(GroupId, CommittedOffset, Committer),
    /// Deletes a Kafka group's offset.
    DeleteOffset(GroupId),
    /// Has a Kafka group with no commit here begin where this client did, if that was at the end.
    Begin(GroupId, u64),
    /// What a Kafka group has committed. Answered with [`QueryAnswer::CommittedOffset`].
    Committed(GroupId),
    /// Removes the messages up to this sequence, settled or not.
    Truncate(u64),
    /// Whether a publish would be a repeat here. Answered with [`QueryAnswer::Repeat`].
    Repeat(Origin, Extras),
    /// Counts a group's messages in all of the topic's partitions on this shard.
    Census(GroupId),
    /// Whether only a deleted queue has used the topic on this shard, and no dead letter waits. If
    /// so and it `closes`, other uses are kept off for a while, so that the topic can be deleted.
    Abandoned { closes: bool },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Committer {
    /// A hash of the name that its client gives itself, which its fetches have too.
    pub client: u64,
    pub is_member: bool,
    /// The generation in which the coordinator admitted the commit.
    pub generation: Option<GenerationId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum QueryAnswer {
    Page(Page),
    /// The sequence that was located.
    Next(u64),
    /// One for each group that can see the message, or `None` if it was never appended.
    Standings(Option<Vec<(GroupId, Standing)>>),
    /// How many messages come again, and how many are skipped.
    Effect(u64, u64),
    /// How many messages were copied, and how many had been before.
    Redriven(u64, u64),
    /// In the order of their ranks.
    Scheduled(Vec<Scheduled>),
    Cancelled(u64),
    CommittedOffset(PartitionId, Option<CommittedOffset>),
    /// The commit is the group's first in the partition, which it did not read from the start.
    BeganLate(PartitionId, GroupId),
    /// The commit is not stored, since there is no memory for its metadata.
    NoRoom(PartitionId),
    /// Whether the partition has a publish's seq or dedup id, and its producer's highest seq.
    Repeat {
        is_known: bool,
        highest_seq: Option<u64>,
    },
    Census(Census),
    /// Whether the topic may be deleted.
    Abandoned(bool),
    /// The query has taken effect, durably.
    Done,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    /// They may start before the sequence asked for. None means that there are no more.
    #[serde(with = "crate::messages::batches")]
    pub batches: Vec<Batch>,
    /// The first sequence that was asked for and is retained.
    pub first: u64,
    pub last: u64,
    /// Which of them have been redriven, in order.
    pub redriven: Vec<u64>,
    /// Which are dead letters that were taken back, in order.
    pub withdrawn: Vec<u64>,
}

/// Where a message stands with one group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub stage: Stage,
    /// The attempts spent on it, while it is unsettled.
    pub attempts: u16,
    /// Why it last failed, if its consumer said.
    pub detail: Option<Bytes>,
}

/// What is happening to a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It waits for its turn.
    Waiting,
    /// It waits for this earlier message of its key.
    Held(u64),
    /// A member has it until this Unix time in ms.
    Leased(MemberId, u64),
    /// It is due again at this Unix time in ms.
    Retrying(u64),
    /// It is on its way to the dead-letter topic.
    DeadLettering,
    /// The group's ack or nack of it is not committed yet.
    Settling,
    Acknowledged,
    /// The group failed it, and a copy went to the dead-letter topic.
    DeadLettered,
    /// It was given up for the group: skipped, purged, expired or damaged.
    Dropped,
    /// The group started after it, or it was redriven for another.
    NotAddressed,
    /// Every group started after it, so it waits for its first reader.
    Unread,
}

/// Orders a topic's scheduled messages: by the Unix time in milliseconds at which they are due, and
/// then by where they lie.
pub type Rank = [u64; 4];

/// A message that is not due yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scheduled {
    pub rank: Rank,
    /// The number of the partition that it will join.
    pub partition: u16,
    pub key: Vec<u8>,
    /// The start of its value.
    pub value: Vec<u8>,
    /// The size of its whole value.
    pub value_bytes: usize,
}
