//! Writes one connection's replies in the order of its requests, although shards answer in any
//! order and some replies are known at once.

use std::collections::VecDeque;

use mortarmq::protocol::{
    self, DURABILITY_QUORUM, KeyHash, Op, Published, PublishedOptions, Reply,
};
use mortarmq_shards::cluster::Tier;
use mortarmq_shards::model::{ConnectionId, ShardId};
use mortarmq_shards::partition::publish::Outcome;

use crate::commands::Rejected;
use crate::listener::session::{Context, Outbox, WriteBuffer};
use crate::observe::error_code;

/// The size of the OK frame for a PUB.
const PUBLISHED_BYTES: usize = 36;

#[derive(Debug, Default)]
pub struct Replies {
    pub connection: ConnectionId,
    /// Frames that answer no request, such as MSG, are appended here, and so skip the queue.
    pub output: WriteBuffer,
    /// The replies that are not in `output` yet, oldest first.
    order: VecDeque<ReplySlot>,
    /// Encoded replies that wait behind one from a shard.
    held: VecDeque<u8>,
    /// Indexed by shard.
    shards: Vec<Option<Box<ShardAnswers>>>,
    /// The sum of every shard's `batch_bytes`.
    batch_bytes: usize,
    /// The shards that refused a publish, and so may hold a retry fence for this connection.
    refusers: Vec<ShardId>,
}

#[derive(Clone, Copy, Debug)]
enum ReplySlot {
    /// Consecutive requests with the same op and key hash, which one shard will answer.
    Shard { shard: ShardId, op: Op, hash: KeyHash, count: u32 },
    /// A reply that takes this many bytes of `held`.
    Held(usize),
}

#[derive(Debug, Default)]
struct ShardAnswers {
    /// The memory that each unanswered batch takes.
    batch_bytes: VecDeque<usize>,
    /// The outcomes that have arrived but are not written yet.
    outcomes: VecDeque<std::vec::IntoIter<Outcome>>,
}

impl Replies {
    pub fn new(connection: ConnectionId) -> Self {
        Self { connection, ..Self::default() }
    }

    /// Answers the latest request with OK.
    pub fn ok(&mut self, reply: Reply<'_>) {
        self.push(|output| reply.encode(output));
    }

    /// Answers the latest request with ERR.
    #[cold]
    pub fn reject(&mut self, op: Op, rejected: Rejected) {
        self.push(|output| encode_error(output, op, rejected));
    }

    /// Reserves a reply slot for the latest request, which has been added to this shard's batch.
    /// The receipt of a publish names the `hash` that chose its partition.
    #[inline]
    pub fn expect(&mut self, shard: ShardId, op: Op, hash: KeyHash) {
        match self.order.back_mut() {
            Some(ReplySlot::Shard { shard: last, op: last_op, hash: last_hash, count })
                if (*last, *last_op, *last_hash) == (shard, op, hash) =>
            {
                *count += 1
            }
            _ => self.order.push_back(ReplySlot::Shard { shard, op, hash, count: 1 }),
        }
    }

    /// Seals the outbox's batches, and counts their memory until they are answered.
    pub fn seal_batches(&mut self, outbox: &mut Outbox) {
        outbox.seal(self.connection, |shard, bytes| {
            self.batch_bytes += bytes;
            self.shard(shard).batch_bytes.push_back(bytes);
        });
    }

    /// Takes a shard's answer to its oldest unanswered batch.
    pub fn handle_outcomes(&mut self, shard: ShardId, outcomes: Vec<Outcome>) {
        let from = self.shard(shard);
        debug_assert!(!from.batch_bytes.is_empty(), "a shard answers each batch once");
        from.outcomes.push_back(outcomes.into_iter());
        self.batch_bytes -= from.batch_bytes.pop_front().unwrap_or(0);
    }

    /// Writes every reply that no earlier request is holding up.
    pub fn write_ready(&mut self, context: &Context) {
        let (output, health) = (self.output.end(), context.health);
        while let Some(slot) = self.order.front_mut() {
            let (shard, op, hash, count) = match slot {
                ReplySlot::Shard { shard, op, hash, count } => (*shard, *op, *hash, count),
                ReplySlot::Held(bytes) => {
                    output.extend(self.held.drain(..*bytes));
                    self.order.pop_front();
                    continue;
                }
            };
            let Some(Some(from)) = self.shards.get_mut(usize::from(shard.0)) else { return };
            let Some(outcomes) = from.outcomes.front_mut() else { return };
            // The flag agrees with `/healthz`, unless another shard makes the node read-only.
            let tier = match context.map.lead(shard) {
                Some(lead) if !health.tier.takes_writes() => lead.tier,
                _ => health.tier,
            };
            let flags = PublishedOptions::NONE.key_hash(hash).follower_lag(tier == Tier::Soft);
            let receipt = |sequence, commit_seq, options| {
                let (durability, leader_epoch) = (DURABILITY_QUORUM, health.leader_epoch);
                Published { sequence, durability, leader_epoch, commit_seq, options }
            };
            let taken = outcomes.len().min(*count as usize);
            output.reserve(PUBLISHED_BYTES * taken);
            for outcome in outcomes.by_ref().take(taken) {
                match outcome {
                    Outcome::Stored { sequence, commit_sequence, deduplicated } => {
                        receipt(sequence, commit_sequence, flags.deduplicated(deduplicated))
                            .encode(output)
                    }
                    Outcome::Scheduled { deduplicated } => {
                        receipt(0, 0, flags.deduplicated(deduplicated).scheduled(true))
                            .encode(output)
                    }
                    Outcome::Appended { .. } => {
                        unreachable!("a native client sends no record batch")
                    }
                    Outcome::Recorded => Reply::Empty(op).encode(output),
                    Outcome::Refused(error) => {
                        encode_error(output, op, error.into());
                        if error.is_fencing() && !self.refusers.contains(&shard) {
                            self.refusers.push(shard);
                        }
                    }
                }
            }
            *count -= taken as u32;
            from.outcomes.pop_front_if(|outcomes| outcomes.len() == 0);
            self.order.pop_front_if(|slot| matches!(slot, ReplySlot::Shard { count: 0, .. }));
        }
        debug_assert!(self.held.is_empty() && self.batch_bytes == 0, "every request has a slot");
        self.order.shrink_to(1024);
        self.held.shrink_to(1024);
    }

    /// Whether every reply so far is in the output.
    pub fn is_caught_up(&self) -> bool {
        self.order.is_empty()
    }

    /// The memory that the unanswered requests take, here and in the shards.
    pub fn unanswered_bytes(&self) -> usize {
        let slots_bytes = self.order.len() * (size_of::<ReplySlot>() + size_of::<Outcome>());
        self.batch_bytes + self.held.len() + slots_bytes
    }

    /// The shards that may hold a retry fence for this connection: those that refused a publish,
    /// and those whose answers have not been seen yet.
    pub fn fencing_shards(&self) -> impl Iterator<Item = ShardId> {
        let busy = |from: &ShardAnswers| !from.batch_bytes.is_empty() || !from.outcomes.is_empty();
        let awaited = (0..)
            .zip(&self.shards)
            .filter(move |(_, from)| from.as_deref().is_some_and(busy))
            .map(|(shard, _)| ShardId(shard));
        self.refusers.iter().copied().chain(awaited)
    }

    fn push(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        let output = self.output.end();
        let start = output.len();
        encode(output);
        if !self.order.is_empty() {
            self.order.push_back(ReplySlot::Held(output.len() - start));
            self.held.extend(output.drain(start..));
        }
    }

    fn shard(&mut self, shard: ShardId) -> &mut ShardAnswers {
        let at = usize::from(shard.0);
        self.shards.resize_with(self.shards.len().max(at + 1), || None);
        self.shards[at].get_or_insert_default()
    }
}

#[cold]
fn encode_error(output: &mut Vec<u8>, request_op: Op, rejected: Rejected) {
    let (code, message) = match rejected {
        Rejected::Refused(error) => (error_code(error), error.to_string()),
        Rejected::Invalid { code, message } => (code, message),
    };
    protocol::Refusal { code, request_op, message: &message }.encode(output);
}

/// An ERR that is a connection's last frame.
pub fn error_frame(op: Op, rejected: Rejected) -> Vec<u8> {
    let mut frame = Vec::new();
    encode_error(&mut frame, op, rejected);
    frame
}

#[cfg(test)]
mod tests {
    use mortarmq_shards::content::message::Content;
    use mortarmq_shards::model::{Origin, PartitionId, RequestError};

    use super::*;
    use crate::listener::native::fixtures::{ID, context, describe, stored};

    fn publish_to(shard: u16, replies: &mut Replies, context: &mut Context) {
        let (shard, content) = (ShardId(shard), Content::default());
        context.outbox.publish(shard, PartitionId(0), Origin::default(), content, None);
        replies.expect(shard, Op::Publish, KeyHash::default());
    }

    #[test]
    fn replies_keep_the_order_of_requests_whichever_shard_answers_first() {
        let (replies, context) = (&mut Replies::new(ID), &mut context());
        publish_to(0, replies, context);
        replies.ok(Reply::Empty(Op::Ping));
        publish_to(1, replies, context);
        publish_to(0, replies, context);
        replies.seal_batches(&mut context.outbox);

        replies.handle_outcomes(ShardId(1), vec![stored(20)]);
        replies.write_ready(context);
        assert!(replies.output.unsent().is_empty() && replies.unanswered_bytes() > 0);

        replies.handle_outcomes(ShardId(0), vec![stored(10), stored(11)]);
        replies.write_ready(context);
        assert_eq!(
            describe(replies.output.unsent()),
            ["stored 10", "Ping", "stored 20", "stored 11"]
        );
        assert!(replies.is_caught_up() && replies.unanswered_bytes() == 0);
    }

    #[test]
    fn a_shard_may_hold_a_fence_if_it_refused_or_has_not_answered() {
        let (replies, context) = (&mut Replies::new(ID), &mut context());
        (0..3).for_each(|shard| publish_to(shard, replies, context));
        replies.seal_batches(&mut context.outbox);
        replies.handle_outcomes(ShardId(0), vec![Outcome::Refused(RequestError::Busy)]);
        replies.handle_outcomes(ShardId(1), vec![stored(1)]);
        replies.write_ready(context);
        assert_eq!(replies.fencing_shards().collect::<Vec<_>>(), [ShardId(0), ShardId(2)]);
    }
}
