//! The requests that a shard answers only once they are committed.

use serde::{Deserialize, Serialize};

use super::keys::Misplaced;
use crate::model::{ConnectionId, DedupId, GroupId, MemberId, Origin, PartitionId, RequestError};

/// What one read of a connection's socket held for one shard.
#[derive(Debug, Serialize, Deserialize)]
pub struct Requests {
    /// Where the answers go.
    pub connection: ConnectionId,
    /// The requests, in the order sent.
    pub ops: Vec<Op>,
    /// The publishes' contents, end to end, from [`crate::content::message::Content::encode`].
    #[serde(with = "crate::messages::bulk")]
    pub contents: Vec<u8>,
}

/// One request.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Append a message.
    Publish(Publish),
    /// Acknowledge, fail, release or renew a delivery.
    Disposition(Disposition),
    /// Append a message later, or unless its id is known, or for a queue.
    Job(Publish, Extras),
    /// Append a batch of Kafka's. Its origin only serves to fence its retries.
    Records(Publish),
    /// The same, for a batch with keys that the topic would have put elsewhere.
    MisplacedRecords(Publish, Misplaced),
    /// Fail a delivery, for a reason that takes this much of [`Requests::contents`].
    Failure(Disposition, u16),
}

impl Op {
    /// The partition that it concerns.
    pub fn partition(&self) -> PartitionId {
        match self {
            Self::Publish(publish)
            | Self::Job(publish, _)
            | Self::Records(publish)
            | Self::MisplacedRecords(publish, _) => publish.partition,
            Self::Disposition(disposition) | Self::Failure(disposition, _) => disposition.partition,
        }
    }

    /// The message that it publishes, if any.
    #[inline]
    pub fn publish(&self) -> Option<&Publish> {
        match self {
            Self::Publish(publish)
            | Self::Job(publish, _)
            | Self::Records(publish)
            | Self::MisplacedRecords(publish, _) => Some(publish),
            Self::Disposition(_) | Self::Failure(..) => None,
        }
    }
}

/// What a publish can ask for besides being stored.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Extras {
    /// How long until it joins its partition, at most [`Extras::DELAY_MAX_MS`].
    pub delay_ms: u64,
    /// What makes it a repeat, whoever sends it.
    pub id: Option<DedupId>,
    /// The queue that it is sent to, if it is not published to the topic itself.
    pub queue: Option<GroupId>,
    /// Whether Kafka's clients may have put its key elsewhere.
    pub misplaced: Misplaced,
}

impl Extras {
    /// 400 days.
    pub const DELAY_MAX_MS: u64 = 400 * 86_400_000;
}

/// A message to append.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Publish {
    /// Where to. A dead-letter topic takes no [`Op::Publish`], and no delay.
    pub partition: PartitionId,
    /// Who from. A producer of 0 has a seq of 0.
    pub origin: Origin,
    /// How much of [`Requests::contents`] it takes.
    pub content_bytes: u32,
}

impl Publish {
    /// What a fence knows it by. A detour must not let it pass a refused seq of its producer.
    pub(crate) fn name(&self) -> (PartitionId, Origin) {
        (self.partition, self.origin.shown())
    }
}

/// A member's ACK, NACK or lease renewal for one delivery.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Disposition {
    /// The member.
    pub member: MemberId,
    /// Its group.
    pub group: GroupId,
    /// The message's partition.
    pub partition: PartitionId,
    /// The message's sequence.
    pub sequence: u64,
    /// The delivery.
    pub delivery_id: u64,
    /// The epoch that it was delivered under.
    pub ownership_epoch: u64,
    /// What became of it.
    pub ack_kind: AckKind,
}

/// What became of a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AckKind {
    /// Handled.
    Ack {
        /// Earlier deliveries of the partition were too.
        cumulative: bool,
    },
    /// Handled, like this many deliveries before it, whose sequences and ids count down by one.
    AckSpan(u8),
    /// Still being handled.
    Progress {
        /// Earlier deliveries of the partition are too.
        cumulative: bool,
    },
    /// Its lease is to end after this many milliseconds. Only a queue's lease can be set so.
    Hold(u32),
    /// Failed, and worth another attempt.
    Retry {
        /// Replaces the backoff.
        delay_ms: Option<u32>,
    },
    /// Failed for good.
    Reject {
        /// The message itself is at fault.
        poison: bool,
    },
    /// Given back untried.
    Release,
}

/// The answer to one [`Op`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The message is on stable storage on a majority.
    Stored {
        /// Its position in the partition.
        sequence: u64,
        /// The partition's committed ceiling.
        commit_sequence: u64,
        /// An earlier publish stored it.
        deduplicated: bool,
    },
    /// The message is as durable, and gets its sequence when it is due.
    Scheduled {
        /// An earlier publish scheduled it.
        deduplicated: bool,
    },
    /// The batch is as durable, by this request or an earlier one.
    Appended {
        /// The sequence of its first record.
        first: u64,
        /// The partition's last sequence that has left the disk.
        trimmed: u64,
    },
    /// The ack or nack is as durable as a publish.
    Recorded,
    /// The request was refused.
    Refused(RequestError),
}
