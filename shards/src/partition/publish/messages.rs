//! The requests that a shard answers only once they are committed.

use serde::{Deserialize, Serialize};

use super::keys::Misplaced;
use crate::model::{ConnectionId, DedupId, GroupId, MemberId, Origin, PartitionId, RequestError};

/// What one read of a connection's socket held for one shard, in the order sent.
#[derive(Debug, Serialize, Deserialize)]
pub struct Requests {
    pub connection: ConnectionId,
    pub ops: Vec<Op>,
    /// The publishes' contents, end to end, from [`crate::content::message::Content::encode`].
    #[serde(with = "crate::messages::bulk")]
    pub contents: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Op {
    Publish(Publish),
    /// Acknowledge, fail, release or renew a delivery.
    Disposition(Disposition),
    /// A publish with extras: a delay, a dedup id, or the queue that it is sent to.
    Job(Publish, Extras),
    /// Append a batch of Kafka's. Its origin only serves to fence its retries.
    Records(Publish, Misplaced),
    /// Fail a delivery, for a reason that takes this much of [`Requests::contents`].
    Failure(Disposition, u16),
}

impl Op {
    pub fn partition(&self) -> PartitionId {
        match self {
            Self::Publish(publish) | Self::Job(publish, _) | Self::Records(publish, _) => {
                publish.partition
            }
            Self::Disposition(disposition) | Self::Failure(disposition, _) => disposition.partition,
        }
    }

    /// The message that it publishes, if any.
    #[inline]
    pub fn publish(&self) -> Option<&Publish> {
        match self {
            Self::Publish(publish) | Self::Job(publish, _) | Self::Records(publish, _) => {
                Some(publish)
            }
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
    pub const DELAY_MAX_MS: u64 = 400 * 86_400_000;
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Publish {
    /// A dead-letter topic takes no [`Op::Publish`], and no delay.
    pub partition: PartitionId,
    /// A producer of 0 has a seq of 0.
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
    pub member: MemberId,
    pub group: GroupId,
    pub partition: PartitionId,
    pub sequence: u64,
    pub delivery_id: u64,
    /// The epoch that it was delivered under.
    pub ownership_epoch: u64,
    pub ack_kind: AckKind,
}

/// What became of a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AckKind {
    /// Handled. If it is `cumulative`, earlier deliveries of the partition were too.
    Ack { cumulative: bool },
    /// Handled, like this many deliveries before it, whose sequences and ids count down by one.
    AckSpan(u8),
    /// Still being handled. If it is `cumulative`, earlier deliveries of the partition are too.
    Progress { cumulative: bool },
    /// Its lease is to end after this many milliseconds. Only a queue's lease can be set so.
    Hold(u32),
    /// Failed, and worth another attempt. A delay replaces the backoff.
    Retry { delay_ms: Option<u32> },
    /// Failed for good. `poison` says that the message itself is at fault.
    Reject { poison: bool },
    /// Given back untried.
    Release,
}

/// The answer to one [`Op`]. `deduplicated` says that an earlier publish stored the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The message is on stable storage on a majority, as is its partition up to `commit_sequence`.
    Stored { sequence: u64, commit_sequence: u64, deduplicated: bool },
    /// The message is as durable, and gets its sequence when it is due.
    Scheduled { deduplicated: bool },
    /// The batch is as durable, by this request or an earlier one, from the sequence `first` on.
    /// The partition's messages up to `trimmed` have left the disk.
    Appended { first: u64, trimmed: u64 },
    /// The ack or nack is as durable as a publish.
    Recorded,
    /// The request failed. It may yet take effect if that was because its leader stepped down.
    Refused(RequestError),
}

impl Outcome {
    #[inline]
    pub(super) fn is_repeat(self) -> bool {
        matches!(self, Self::Stored { deduplicated, .. } | Self::Scheduled { deduplicated } if deduplicated)
    }
}
