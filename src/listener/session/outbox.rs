//! The messages that a session produces, held until its executor sends them.
//!
//! The publishes, acks and nacks from one read of a socket are gathered into one batch for each
//! shard.

use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use mortarmq_shards::content::message::Content;
use mortarmq_shards::messages::{ToController, ToShard};
use mortarmq_shards::model::{ConnectionId, Origin, PartitionId, ShardId};
use mortarmq_shards::partition::publish::{Disposition, Extras, Op, Outcome, Publish, Requests};
use mortarmq_shards::reports::{Filter, Report};

pub enum Outbound {
    Shard(ShardId, ToShard),
    Controller(ToController),
    Listing(Filter, ListingRequest),
}

/// A reply that waits for a report. Its connection is then sent `AdminAnswer::Done`.
pub struct ListingRequest {
    pub connection: ConnectionId,
    /// Writes the reply, and says how many bytes it has.
    pub write: Box<dyn FnOnce(Arc<Report>) -> LocalBoxFuture<'static, usize>>,
}

#[derive(Default)]
struct ShardBatch {
    ops: Vec<Op>,
    contents: Vec<u8>,
}

#[derive(Default)]
pub struct Outbox {
    messages: Vec<Outbound>,
    /// Indexed by shard. They belong to the connection that is being read.
    batches: Vec<ShardBatch>,
    /// The shards whose batches are not empty.
    open: Vec<ShardId>,
    read_bytes: usize,
}

impl Outbox {
    /// Gives the size of the input that is about to be parsed, so that batches are allocated once.
    pub fn expect_input(&mut self, bytes: usize) {
        self.read_bytes = bytes;
    }

    /// Adds a publish to its shard's batch. This is the listener's only copy of the message.
    #[inline(always)]
    pub fn publish(
        &mut self,
        shard: ShardId,
        partition: PartitionId,
        origin: Origin,
        content: Content<'_>,
        extras: Option<Extras>,
    ) {
        let share_bytes = self.share_bytes();
        let batch = self.batch(shard);
        if batch.contents.is_empty() {
            batch.contents.reserve(share_bytes);
        }
        let content_bytes = content.encode(&mut batch.contents);
        let publish = Publish { partition, origin, content_bytes };
        batch.ops.push(extras.map_or(Op::Publish(publish), |extras| Op::Job(publish, extras)));
    }

    /// Adds an ack or nack to its shard's batch.
    #[inline]
    pub fn settle(&mut self, shard: ShardId, disposition: Disposition, detail: Option<&[u8]>) {
        let batch = self.batch(shard);
        let Some(detail) = detail else { return batch.ops.push(Op::Disposition(disposition)) };
        batch.contents.extend_from_slice(detail);
        batch.ops.push(Op::Failure(disposition, detail.len() as u16));
    }

    /// Queues the batches for sending, and tells `sealed` how much memory each takes until
    /// answered.
    pub fn seal(&mut self, connection: ConnectionId, mut sealed: impl FnMut(ShardId, usize)) {
        for shard in self.open.drain(..) {
            let ShardBatch { ops, contents } =
                std::mem::take(&mut self.batches[usize::from(shard.0)]);
            let ops_bytes = ops.len() * (size_of::<Op>() + size_of::<Outcome>());
            sealed(shard, 256 + contents.len() + ops_bytes);
            let requests = Requests { connection, ops, contents };
            self.messages.push(Outbound::Shard(shard, ToShard::Requests(requests)));
        }
    }

    /// Queues a message for a shard. It overtakes batches that are not sealed yet.
    pub fn tell_shard(&mut self, shard: ShardId, message: ToShard) {
        self.messages.push(Outbound::Shard(shard, message));
    }

    pub fn tell_controller(&mut self, message: ToController) {
        self.messages.push(Outbound::Controller(message));
    }

    pub fn extend(&mut self, messages: impl IntoIterator<Item = Outbound>) {
        self.messages.extend(messages);
    }

    /// Takes the queued messages, in the order in which they must be sent.
    pub fn drain(&mut self) -> impl Iterator<Item = Outbound> {
        assert!(self.open.is_empty(), "an unsealed batch would go out as the next connection's");
        self.messages.drain(..)
    }

    #[inline(always)]
    fn batch(&mut self, shard: ShardId) -> &mut ShardBatch {
        let at = usize::from(shard.0);
        if self.batches.get(at).is_none_or(|batch| batch.ops.is_empty()) {
            self.batches.resize_with(self.batches.len().max(at + 1), ShardBatch::default);
            self.open.push(shard);
            let ops = self.share_bytes() / 128 + 1;
            self.batches[at].ops.reserve(ops);
        }
        &mut self.batches[at]
    }

    /// One shard's part of the input, if it is spread evenly.
    fn share_bytes(&self) -> usize {
        self.read_bytes / self.batches.len().max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outbox_with_publishes(shards: &[u16]) -> Outbox {
        let mut outbox = Outbox::default();
        for &shard in shards {
            outbox.publish(
                ShardId(shard),
                PartitionId(0),
                Origin::default(),
                Content::default(),
                None,
            );
        }
        outbox
    }

    #[test]
    fn one_read_makes_one_batch_for_each_shard() {
        let (mut outbox, mut sealed) = (outbox_with_publishes(&[2, 0, 2]), Vec::new());
        outbox.seal(ConnectionId::new(0, 0), |shard, _| sealed.push(shard.0));
        let batches = outbox.drain().map(|message| match message {
            Outbound::Shard(shard, ToShard::Requests(batch)) => (shard.0, batch.ops.len()),
            _ => panic!("only batches were queued"),
        });
        assert_eq!((batches.collect::<Vec<_>>(), sealed), (vec![(2, 2), (0, 1)], vec![2, 0]));
    }

    #[test]
    #[should_panic = "an unsealed batch"]
    fn a_batch_cannot_be_left_for_the_next_connection() {
        outbox_with_publishes(&[0]).drain().for_each(drop);
    }
}
