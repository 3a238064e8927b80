//! Checks one connection's PUB requests, and adds each to the batch for its partition's shard.

use mortarmq::protocol::{self, ANY_PARTITION, ErrorCode, Op, Publish, PublishOptions};
use mortarmq_shards::content::message::Content;
use mortarmq_shards::model::{DedupId, Origin, PartitionId, RequestError, Route, TopicId};
use mortarmq_shards::partition::deliver::letter::original;
use mortarmq_shards::partition::publish::{Extras, Fence, KeyEvent};
use mortarmq_shards::partition::query::{Query, QueryAnswer};

use super::replies::Replies;
use crate::auth::{Grant, Token};
use crate::commands::Rejected;
use crate::listener::session::keys::{self, Keyed, Placed, Retries, for_writer, partition_of};
use crate::listener::session::{Context, Destination, Port};

/// The cap on the fence's memory, in the units of [`Fence::weight`].
const FENCE_MAX: usize = 65_536;

/// What a publish has to wait for.
pub enum Lacks {
    Catalog,
    /// The catalog's record of what its key shows about the topic's hash.
    Decision(Box<(Route, KeyEvent)>),
    /// The answers to the search for an earlier try in another partition.
    Search(Vec<(PartitionId, Query)>),
}

impl Lacks {
    /// Waits for it. The result goes to [`Publisher::supplied`].
    pub async fn supply(self, port: &Port) -> Result<Option<Vec<QueryAnswer>>, RequestError> {
        match self {
            Self::Catalog => _ = port.catalog().await,
            Self::Decision(about) => keys::decide_for_snapshot(port, &about.0, about.1).await?,
            Self::Search(queries) => return port.query(queries).await.map(Some),
        }
        Ok(None)
    }
}

#[derive(Default)]
pub struct Publisher {
    /// The last topic for which the token was checked. No topic has the default id.
    permitted: TopicId,
    /// The publishes that were refused before they reached a shard, by topic. No shard knows of
    /// them, so it is here that their producers' later seqs are kept from overtaking them.
    fence: Fence<u16>,
    retries: Retries,
    /// Why what the next publish waited for has failed.
    unsupplied: Option<RequestError>,
}

impl Publisher {
    /// Batches a publish or refuses it. If it lacks something for that, it does nothing.
    #[inline(always)]
    pub fn publish(
        &mut self,
        publish: &Publish<'_>,
        token: &Token,
        replies: &mut Replies,
        context: &mut Context,
    ) -> Result<(), Lacks> {
        let found = match self.unsupplied.take() {
            Some(error) => Err(error),
            None if !context.destinations.is_usable(context.now_ms) => return Err(Lacks::Catalog),
            None => context.destinations.get(publish.topic_id, context.now_ms),
        };
        let Destination { route, keys, stands_alone } = match found {
            Ok(destination) => destination,
            Err(error) => return self.refuse(publish, error, replies),
        };
        let origin = Origin { producer: publish.producer_id, seq: publish.producer_seq };
        // The usual publish passes every check, which these comparisons are enough to show.
        let is_usual = route.topic == self.permitted
            && self.fence.is_open()
            && origin.producer != 0
            && publish.partition == ANY_PARTITION
            && publish.options.delay_ms <= Extras::DELAY_MAX_MS;
        let PublishOptions { delay_ms, dedup_id, .. } = publish.options;
        let mut id = (!dedup_id.is_empty()).then(|| DedupId::of(dedup_id));
        let checked = if is_usual { Ok(()) } else { self.check(publish, route, token) };
        let is_dead_letter = !is_usual && checked.is_ok() && route.topic.is_dlq();
        if is_dead_letter {
            if !*stands_alone {
                return self.refuse(publish, RequestError::DeadLetterTopic, replies);
            }
            id = id.or_else(|| dead_letter_id(origin));
        }
        let placed = match publish.partition {
            // A publish that is refused here must not decide the topic's key hash.
            _ if checked.is_err() => Placed::default(),
            ANY_PARTITION if !publish.key.is_empty() => {
                let undecided = |event| Lacks::Decision((route.clone(), event).into());
                match partition_of(route, keys, publish.key).map_err(undecided)? {
                    placed if placed.is_new_hash => {
                        let extras = Extras { id, ..Extras::default() };
                        let message = Keyed { key: publish.key, origin, extras };
                        let unix_ms = context.unix_ns / 1_000_000;
                        let placed = self.retries.place(route, keys, message, placed, unix_ms);
                        placed.map_err(Lacks::Search)?
                    }
                    placed => placed,
                }
            }
            ANY_PARTITION => {
                let partitions = route.shards.len() as u16;
                let partition = protocol::route(dedup_id, origin.producer, origin.seq, partitions)
                    .unwrap_or_else(|| context.round_robin.next_partition(route));
                Placed { partition, ..Placed::default() }
            }
            partition => Placed { partition, ..Placed::default() },
        };
        if !is_usual && let Err(rejected) = checked.and_then(|()| self.pass(publish)) {
            replies.reject(Op::Publish, rejected);
            return Ok(());
        }
        let Placed { partition: number, hash, misplaced, .. } = placed;
        let shard = route.shards[usize::from(number)];
        let origin = placed.origin(origin, publish.key, route);
        let headers = publish.options.headers.as_bytes();
        let content = Content::new(publish.key, headers, publish.value);
        let extras = (delay_ms > 0 || id.is_some() || misplaced.count > 0 || is_dead_letter)
            .then_some(Extras { delay_ms, id, misplaced, ..Extras::default() });
        context.outbox.publish(shard, route.topic.partition(number), origin, content, extras);
        replies.expect(shard, Op::Publish, hash);
        Ok(())
    }

    pub fn supplied(&mut self, result: Result<Option<Vec<QueryAnswer>>, RequestError>) {
        self.unsupplied = result.as_ref().err().copied();
        self.retries.searched(result.ok().flatten());
    }

    /// Refuses a publish for which no partition was found.
    #[cold]
    fn refuse(
        &mut self,
        publish: &Publish<'_>,
        error: RequestError,
        replies: &mut Replies,
    ) -> Result<(), Lacks> {
        let error = for_writer(error);
        replies.reject(Op::Publish, error.into());
        if error.is_fencing() {
            self.fence(publish);
        }
        Ok(())
    }

    /// Refuses the producer's later seqs until this refused publish has been sent again.
    fn fence(&mut self, publish: &Publish<'_>) {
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
            token.check(Grant::Publish, &route.name)?;
            if route.topic.is_dlq() {
                check_dead_letter(publish)?;
            } else {
                self.permitted = route.topic;
            }
        }
        let &Publish { partition, producer_id, producer_seq, .. } = publish;
        if partition != ANY_PARTITION && usize::from(partition) >= route.shards.len() {
            return Err(RequestError::UnknownPartition.into());
        } else if producer_id == 0 && producer_seq > 0 {
            let message = "a producer_seq needs a producer_id; set both, or neither";
            return Err(Rejected::invalid(ErrorCode::PRODUCER_SEQ_INVALID, message));
        } else if publish.options.delay_ms > Extras::DELAY_MAX_MS {
            let message = "the delay is over 400 days; give a shorter one, or an earlier time";
            return Err(Rejected::invalid(ErrorCode::QUOTA_EXCEEDED, message));
        }
        Ok(())
    }

    fn pass(&mut self, publish: &Publish<'_>) -> Result<(), Rejected> {
        if self.fence.is_open() {
            return Ok(());
        }
        let passed = self.fence.pass(publish.topic_id, publish.producer_id, publish.producer_seq);
        Ok(passed.inspect_err(|_| self.fence(publish))?)
    }
}

/// The extra rules for a dead-letter topic, which takes publishes once a Kafka client has made it
/// stand alone.
fn check_dead_letter(publish: &Publish<'_>) -> Result<(), Rejected> {
    let content = Content::new(publish.key, publish.options.headers.as_bytes(), publish.value);
    let (_, group) = original(&content);
    let problem = if publish.options.delay_ms > 0 {
        "a dead-letter topic takes no scheduled messages; leave out the delay"
    } else if !group.is_empty() {
        // A redrive would copy it into a topic on which its publisher may have no grant.
        "these `mq-` headers mark the broker's own dead letters; rename or remove them"
    } else {
        return Ok(());
    };
    Err(Rejected::invalid(ErrorCode::INVALID_REQUEST, problem))
}

/// The dedup id by which a retry is recognized. A dead-letter topic keeps no producer state,
/// because dead letters carry their original seqs in any order.
#[cold]
fn dead_letter_id(Origin { producer, seq }: Origin) -> Option<DedupId> {
    (producer != 0).then(|| DedupId::of([producer, seq].map(u64::to_be_bytes).as_flattened()))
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
            (publish(1), dlq, &nobody, Some(ErrorCode::NOT_PERMITTED)),
            (no_partition, route(), &anyone, Some(ErrorCode::UNKNOWN_PARTITION)),
            (no_producer, route(), &anyone, Some(ErrorCode::PRODUCER_SEQ_INVALID)),
        ] {
            assert_eq!(code(Publisher::default().check(&publish, &route, token)), expected);
        }
    }

    #[test]
    fn a_later_seq_cannot_overtake_a_refused_one() {
        let mut publisher = Publisher::default();
        publisher.fence(&publish(1));
        let passed = [2, 1, 3, 2, 3].map(|seq| publisher.pass(&publish(seq)));
        assert_eq!(passed.map(|result| result.is_ok()), [false, true, false, true, true]);
    }
}
