//! Checks one connection's PUB requests, and adds each to the batch for its partition's shard.

use mortarmq::protocol::{self, ANY_PARTITION, ErrorCode, Op, Publish, PublishOptions};
use mortarmq_shards::content::message::Content;
use mortarmq_shards::mail::{Extras, Fence};
use mortarmq_shards::model::{DedupId, Origin, Refusal, Route, TopicId};

use super::replies::Replies;
use crate::auth::{Grant, Token};
use crate::commands::Rejected;
use crate::listener::session::context::Context;

/// The cap on the fence's memory, in the units of [`Fence::weight`].
const FENCE_MAX: usize = 65_536;

#[derive(Default)]
pub struct Publisher {
    /// The last topic for which the token was checked. No topic has the default id.
    permitted: TopicId,
    /// The publishes that were refused before they reached a shard, by topic. No shard knows of
    /// them, so it is here that their producers' later seqs are kept from overtaking them.
    fence: Fence<u16>,
}

impl Publisher {
    /// Batches a publish or refuses it. Returns `false`, having done nothing, if the topic's route
    /// is not cached.
    #[inline(always)]
    pub fn publish(
        &mut self,
        publish: &Publish<'_>,
        token: &Token,
        replies: &mut Replies,
        context: &mut Context,
    ) -> bool {
        let Some(route) = context.routes.get(publish.topic_id) else { return false };
        let origin = Origin { producer: publish.producer_id, seq: publish.producer_seq };
        // The usual publish passes every check, which these comparisons are enough to show.
        let is_usual = route.topic == self.permitted
            && self.fence.is_open()
            && origin.producer != 0
            && publish.partition == ANY_PARTITION
            && publish.options.delay_ms <= Extras::DELAY_MAX_MS;
        if !is_usual && let Err(rejected) = self.check(publish, route, token) {
            let rejected = context.leadership.redirection().map_or(rejected, Rejected::from);
            replies.reject(Op::Publish, rejected, context);
            return true;
        }
        let partitions = route.shards.len() as u16;
        let number = match publish.partition {
            ANY_PARTITION => {
                protocol::route(publish.routing_key(), origin.producer, origin.seq, partitions)
                    .unwrap_or_else(|| context.round_robin.next_partition(route))
            }
            number => number,
        };
        let shard = route.shards[usize::from(number)];
        let headers = publish.options.headers.as_bytes();
        let content = Content::new(publish.key, headers, publish.value);
        let PublishOptions { delay_ms, dedup_id, .. } = publish.options;
        let id = (!dedup_id.is_empty()).then(|| DedupId::of(dedup_id));
        let extras = (delay_ms > 0 || id.is_some()).then_some(Extras { delay_ms, id, queue: None });
        context.outbox.publish(shard, route.topic.partition(number), origin, content, extras);
        replies.expect(shard, Op::Publish);
        true
    }

    /// Refuses the producer's later seqs until this refused publish has been sent again.
    pub fn fence(&mut self, publish: &Publish<'_>) {
        let room = self.fence.weight() < FENCE_MAX;
        self.fence.raise(publish.topic_id, publish.producer_id, publish.producer_seq, room);
    }

    fn check(
        &mut self,
        publish: &Publish<'_>,
        route: &Route,
        token: &Token,
    ) -> Result<(), Rejected> {
        if route.topic != self.permitted {
            if route.topic.is_dlq() {
                let message = "only the broker writes to a dead-letter topic; publish to its topic";
                return Err(Rejected::invalid(ErrorCode::INVALID_TOPIC, message));
            }
            token.check(Grant::Publish, &route.name)?;
            self.permitted = route.topic;
        }
        let &Publish { topic_id, partition, producer_id, producer_seq, .. } = publish;
        if partition != ANY_PARTITION && usize::from(partition) >= route.shards.len() {
            return Err(Refusal::UnknownPartition.into());
        } else if producer_id == 0 && producer_seq > 0 {
            let message = "a producer_seq needs a producer_id; set both, or neither";
            return Err(Rejected::invalid(ErrorCode::PRODUCER_SEQ_INVALID, message));
        } else if publish.options.delay_ms > Extras::DELAY_MAX_MS {
            let message = "the delay is over 400 days; give a shorter one, or an earlier time";
            return Err(Rejected::invalid(ErrorCode::QUOTA_EXCEEDED, message));
        } else if self.fence.is_open() {
            return Ok(());
        }
        let passed = self.fence.pass(topic_id, producer_id, producer_seq);
        Ok(passed.inspect_err(|_| self.fence(publish))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::listener::native::fixtures::{publish, route};

    fn code(result: Result<(), Rejected>) -> Option<ErrorCode> {
        result.err().map(|rejected| rejected.code())
    }

    #[test]
    fn each_bad_publish_gets_its_code() {
        let (anyone, nobody) = (Token::anonymous(), Token::default());
        let dlq = Route { topic: route().topic.dlq(), ..route() };
        let (no_partition, no_producer) =
            (Publish { partition: 2, ..publish(1) }, Publish { producer_id: 0, ..publish(1) });
        for (publish, route, token, expected) in [
            (publish(1), route(), &*anyone, None),
            (publish(1), route(), &nobody, Some(ErrorCode::NOT_PERMITTED)),
            (publish(1), dlq, &anyone, Some(ErrorCode::INVALID_TOPIC)),
            (no_partition, route(), &anyone, Some(ErrorCode::UNKNOWN_PARTITION)),
            (no_producer, route(), &anyone, Some(ErrorCode::PRODUCER_SEQ_INVALID)),
        ] {
            assert_eq!(code(Publisher::default().check(&publish, &route, token)), expected);
        }
    }

    #[test]
    fn a_later_seq_cannot_overtake_a_refused_one() {
        let (mut publisher, token) = (Publisher::default(), Token::anonymous());
        publisher.fence(&publish(1));
        let passed = [2, 1, 3, 2, 3].map(|seq| publisher.check(&publish(seq), &route(), &token));
        assert_eq!(passed.map(|result| result.is_ok()), [false, true, false, true, true]);
    }
}
