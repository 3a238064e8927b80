//! How messages reach a member.
//!
//! The connection owns the member's credit. A shard says that it is ready, the connection grants it
//! credit, and the shard at once returns deliveries and what is left. No credit rests at a shard,
//! so none has to be recalled.

use bytes::Bytes;
use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::content::message::{Message, Messages, Position, put_messages};
use crate::messages::parse_batch;
use crate::model::{ConnectionId, GroupId, LEADER_EPOCH_SHIFT, MemberId, PartitionId};

/// Credit for one round of deliveries.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CreditGrant {
    /// Where the deliveries go.
    pub connection: ConnectionId,
    pub member: MemberId,
    /// The most messages.
    pub count: u32,
    /// The most bytes of values.
    pub value_bytes: u64,
    /// The first message goes even if it is over `value_bytes`, as long as it is within this.
    pub first_bytes: u64,
    /// The member has nothing in flight, so any message may go, alone if need be.
    pub idle: bool,
    /// The round ends once the messages, with keys and headers, reach this size. It bounds the
    /// connection's output, and never holds back the first message.
    pub stored_bytes: u64,
}

/// A member asks a shard's new leader to go on with what it had from the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resume {
    pub connection: ConnectionId,
    pub member: MemberId,
    pub group: GroupId,
    /// That of the new leader.
    pub leader_epoch: u64,
    /// The member cannot vouch for its deliveries up to this leader epoch, so those go back.
    pub void_epoch: u64,
    /// The notices by which it owns partitions of the shard, in the order of those.
    pub claims: Vec<Notice>,
}

/// Consecutive messages of a partition, delivered under consecutive ids.
#[derive(Clone, Debug)]
pub struct Run {
    pub partition: PartitionId,
    /// The member's epoch as its owner.
    pub ownership_epoch: u64,
    pub first_delivery_id: u64,
    /// The attempts spent on each, plus one.
    pub attempt: u16,
    pub count: u32,
    pub value_bytes: u64,
    /// The batch that holds them, with their time of appending. It may share a larger allocation.
    pub batch: Batch,
    /// Where in the batch they start.
    pub position: Position,
}

impl Run {
    /// The id and the sequence of each delivery.
    pub fn deliveries(&self) -> impl Iterator<Item = (u64, u64)> + use<> {
        (self.first_delivery_id..)
            .zip(self.position.sequence(&self.batch)..)
            .take(self.count as usize)
    }

    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        Messages::at(&self.batch, self.position).take(self.count as usize)
    }
}

/// A run between nodes, with a batch of only its own messages. The one that it lies in can be far
/// larger.
#[derive(Serialize, Deserialize)]
struct Excerpt {
    ownership_epoch: u64,
    first_delivery_id: u64,
    attempt: u16,
    value_bytes: u64,
    record: Bytes,
}

impl Serialize for Run {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let &Self { ownership_epoch, first_delivery_id, attempt, count, value_bytes, .. } = self;
        let (stream, first) = (self.partition.stream(), self.position.sequence(&self.batch));
        let mut payload = PayloadWriter::default();
        let header = BatchHeader { stream, first, count, ..self.batch.header };
        payload.batch(header, |body| put_messages(body, self.messages()));
        let record = payload.finish();
        Excerpt { ownership_epoch, first_delivery_id, attempt, value_bytes, record }.serialize(out)
    }
}

impl<'de> Deserialize<'de> for Run {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Excerpt { ownership_epoch, first_delivery_id, attempt, value_bytes, record } =
            Excerpt::deserialize(input)?;
        let (batch, position) = (parse_batch(&record)?, Position::default());
        let (partition, count) = (PartitionId(batch.header.stream.0), batch.header.count);
        Ok(Self {
            partition,
            ownership_epoch,
            first_delivery_id,
            attempt,
            count,
            value_bytes,
            batch,
            position,
        })
    }
}

/// What a shard has left for a member after a credit grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Next {
    /// Nothing. It will say when it is ready.
    Idle,
    /// Messages that are being read from disk. It will say that it is ready, whatever the result.
    Loading,
    /// More messages: grant credit again.
    More,
    /// A message whose value has this many bytes, which the credit grant did not cover.
    Wants(u32),
    /// A message that may be what crashes its consumers, and so needs an idle member.
    Alone,
}

/// Tells a member that a partition has come to it, or is being taken from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub member: MemberId,
    pub kind: NoticeKind,
    pub partition: PartitionId,
    /// The member's epoch as its owner.
    pub ownership_epoch: u64,
    /// Rises with each join and leave.
    pub membership_epoch: u32,
    /// Rises with each change that moves a partition.
    pub assignment_epoch: u32,
}

impl Notice {
    pub fn leader_epoch(&self) -> u64 {
        self.ownership_epoch >> LEADER_EPOCH_SHIFT
    }

    /// The notice that undoes it.
    pub fn revoked(self) -> Self {
        Self { kind: NoticeKind::Revoke, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NoticeKind {
    Assign,
    Revoke,
}
