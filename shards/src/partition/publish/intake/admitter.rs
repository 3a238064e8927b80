//! Decides whether a publish is new, a repeat or refused, and adds a new one to the proposal.

use std::ops::RangeInclusive;

use bytes::Bytes;
use fnv::FnvHashMap;

use super::recalls::stored_at;
use crate::content::kafka::RecordBatch;
use crate::content::message::Content;
use crate::content::sqs::Extension;
use crate::model::{DedupId, Now, Origin, PartitionId, RequestError};
use crate::partition::dedup::{Lookup, ProducerState, Producers};
use crate::partition::publish::keys::Misplaced;
use crate::partition::publish::messages::{Extras, Outcome, Publish};
use crate::partition::publish::proposal::{Appender, Proposal};
use crate::partition::publish::quota::Quotas;
use crate::partition::schedule::{Delayed, Scheduler, Slot};
use crate::partition::state::Partition;
use crate::shard::{ControlRecord, ShardState};

/// About what a bucket adds to a message.
const ENVELOPE_BYTES: usize = 14;
/// No sequence is this high, and every Unix time in nanoseconds since 2006 is.
const TIMES_FROM: u64 = 1 << 60;

/// What publishes are added to, and checked against.
pub struct PublishTarget<'a> {
    pub state: &'a ShardState,
    pub proposal: &'a mut Proposal,
    pub quotas: &'a mut Quotas,
    pub scheduler: &'a mut Scheduler,
    pub now: Now,
}

impl PublishTarget<'_> {
    /// No queue has failed what is published to a dead-letter topic, so no queue's dead-letter
    /// queue gets it.
    fn offer_to_nobody(&mut self, id: PartitionId, letters: RangeInclusive<u64>) {
        let partition = || self.state.partitions.get(&id);
        if id.topic().is_dlq() && partition().is_some_and(Partition::has_dlq_subscriptions) {
            self.proposal.record(letters.map(|letter| ControlRecord::Offered(id, letter, None)));
        }
    }

    fn count_misplaced(&mut self, id: PartitionId, Misplaced { count, .. }: Misplaced) {
        if count > 0 {
            self.proposal.record([ControlRecord::Misplaced(id, count)]);
        }
    }
}

#[derive(Debug, Default)]
pub struct Admitter {
    /// No new producer is taken once the dedup windows weigh this much.
    pub producer_bytes: u64,
    /// The same for dedup ids.
    pub id_bytes: u64,
    /// The dedup ids that are staged or proposed, each with its sequence.
    pub pending_ids: foldhash::HashMap<(PartitionId, DedupId), u64>,
    /// Kafka's producers that have batches staged or proposed, as they will be after those.
    pub pending_producers: foldhash::HashMap<(PartitionId, i64), ProducerState>,
    /// How many of each partition's publishes were answered as repeats.
    pub deduplicated: FnvHashMap<PartitionId, u64>,
}

impl Admitter {
    /// The outcome is not complete yet. A new message's `commit_sequence` rises to the end of its
    /// entry once that is sealed, and a repeated one's `sequence` is 0 while its original is not
    /// committed.
    #[inline(always)]
    pub fn publish(
        &self,
        &Publish { partition, origin, .. }: &Publish,
        (owner, content): (&Bytes, &[u8]),
        to: &mut PublishTarget<'_>,
    ) -> Result<Outcome, RequestError> {
        let mut appender =
            to.proposal.appender(partition, to.state).ok_or(RequestError::UnknownTopic)?;
        if let Some(repeat) = self.check_seq(partition, origin, &mut appender, to.state)? {
            return Ok(repeat);
        }
        to.quotas.admit(partition.topic(), content.len())?;
        let sequence = appender.push_from(Some(owner), origin, content);
        Ok(Outcome::Stored { sequence, commit_sequence: sequence, deduplicated: false })
    }

    /// The outcome of a publish whose seq is not new.
    #[inline(always)]
    fn check_seq(
        &self,
        id: PartitionId,
        origin: Origin,
        appender: &mut Appender<'_>,
        state: &ShardState,
    ) -> Result<Option<Outcome>, RequestError> {
        if origin.producer == 0 {
            return Ok(None);
        }
        let committed = || state.partitions.get(&id)?.highest_seq(origin.producer);
        match appender.highest_seq(origin.producer, committed) {
            Some(highest) if origin.seq > highest => Ok(None),
            Some(_) if committed() >= Some(origin.seq) => {
                first_outcome(&state.partitions[&id], origin).map(Some)
            }
            Some(_) => Ok(Some(repeat_of(0))),
            None if state.producers.is_over(self.producer_bytes) => {
                Err(RequestError::TooManyProducers)
            }
            None => Ok(None),
        }
    }

    /// Takes a publish that has a delay or a dedup id, or goes to a queue or a dead-letter topic.
    pub fn job(
        &mut self,
        publish: &Publish,
        &Extras { delay_ms, id, queue, misplaced }: &Extras,
        content: (&Bytes, &[u8]),
        to: &mut PublishTarget<'_>,
    ) -> Result<Outcome, RequestError> {
        let (partition, state, now_ms) = (publish.partition, to.state, to.now.unix_ms());
        check_keys(partition, misplaced, state)?;
        if queue.is_some_and(|queue| !state.groups.contains_key(&queue)) {
            return Err(RequestError::UnknownGroup);
        }
        let id = id.map(|id| queue.map_or(id, |queue| state.queues.stored_id(queue, id)));
        // The id comes before the seq, which a repeat by id has left out of its producer's window.
        if let Some(id) = id {
            let topic = state.topics.get(&partition.topic()).ok_or(RequestError::UnknownTopic)?;
            let committed =
                || state.ids.get(partition, id, now_ms.saturating_sub(topic.limits.dedup_ms()));
            match self.pending_ids.get(&(partition, id)).copied().or_else(committed) {
                Some(sequence) if sequence == 0 || (sequence >= TIMES_FROM && queue.is_none()) => {
                    return Ok(Outcome::Scheduled { deduplicated: true });
                }
                Some(sequence) => return Ok(repeat_of(sequence)),
                None if state.ids.has_room(self.pending_ids.len(), self.id_bytes) => {}
                None => return Err(RequestError::TooManyIds),
            }
        }
        let outcome = match delay_ms {
            0 => self.publish(publish, content, to)?,
            _ => self.schedule(publish, delay_ms, content.1, to)?,
        };
        let sequence = match outcome {
            _ if outcome.is_repeat() => return Ok(outcome),
            Outcome::Stored { sequence, .. } => sequence,
            _ if queue.is_some() => sent_ns(content.1),
            _ => 0,
        };
        to.offer_to_nobody(partition, sequence..=sequence);
        if let Some(id) = id {
            self.pending_ids.insert((partition, id), sequence);
            to.proposal.remember(partition, now_ms, (id, sequence));
        }
        to.count_misplaced(partition, misplaced);
        Ok(outcome)
    }

    fn schedule(
        &self,
        &Publish { partition, origin, .. }: &Publish,
        delay_ms: u64,
        content: &[u8],
        to: &mut PublishTarget<'_>,
    ) -> Result<Outcome, RequestError> {
        let mut appender =
            to.proposal.appender(partition, to.state).ok_or(RequestError::UnknownTopic)?;
        if let Some(repeat) = self.check_seq(partition, origin, &mut appender, to.state)? {
            return Ok(repeat);
        }
        to.quotas.admit(partition.topic(), content.len() + ENVELOPE_BYTES)?;
        appender.take_seq(origin);
        let envelope = Delayed {
            partition: partition.number(),
            due_ms: to.now.unix_us.div_ceil(1000) + delay_ms,
            is_idempotent: origin.producer != 0,
            serial: to.state.serial,
            content,
        };
        let slot = Slot::first(delay_ms, envelope.due_ms);
        to.scheduler.schedule(partition.topic(), slot, origin, &envelope, to.proposal);
        Ok(Outcome::Scheduled { deduplicated: false })
    }

    /// Takes one of Kafka's record batches.
    pub fn records(
        &mut self,
        id: PartitionId,
        misplaced: Misplaced,
        body: Bytes,
        to: &mut PublishTarget<'_>,
    ) -> Result<Outcome, RequestError> {
        let state = to.state;
        check_keys(id, misplaced, state)?;
        let partition = state.partitions.get(&id).ok_or(RequestError::UnknownTopic)?;
        let records = RecordBatch::stored(&body).expect("the listener has checked it");
        let (producer, count, trimmed) = (records.producer(), records.count(), partition.trimmed);
        let committed = |producer: i64| partition.producer_states.get(&producer);
        if let Some(producer) = producer {
            let known = self.pending_producers.get(&(id, producer.id)).or(committed(producer.id));
            if known.is_none() && state.producers.is_over(self.producer_bytes) {
                return Err(RequestError::TooManyProducers);
            }
            if let Some(known) = known
                && let Some(first) = known.check(producer, count)?
            {
                *self.deduplicated.entry(id).or_default() += u64::from(count);
                return Ok(Outcome::Appended { first, trimmed });
            }
        }
        to.quotas.admit(id.topic(), body.len())?;
        let mut appender = to.proposal.appender(id, state).ok_or(RequestError::UnknownTopic)?;
        let first = appender.push_whole(count, body);
        to.offer_to_nobody(id, first..=first + u64::from(count) - 1);
        if let Some(producer) = producer {
            let before = || committed(producer.id).cloned().unwrap_or_default();
            let pending = self.pending_producers.entry((id, producer.id)).or_insert_with(before);
            pending.push(producer, count, first);
        }
        to.count_misplaced(id, misplaced);
        Ok(Outcome::Appended { first, trimmed })
    }

    /// The answer to a repeated publish, now that whatever it repeats is committed.
    pub fn repeat(
        &mut self,
        &Publish { partition: id, origin, .. }: &Publish,
        known: Outcome,
        state: &ShardState,
    ) -> Result<Outcome, RequestError> {
        let partition = state.partitions.get(&id).ok_or(RequestError::UnknownTopic)?;
        let mut outcome =
            if known == repeat_of(0) { first_outcome(partition, origin)? } else { known };
        if let Outcome::Stored { commit_sequence, .. } = &mut outcome {
            *commit_sequence = partition.last;
        }
        *self.deduplicated.entry(id).or_default() += 1;
        Ok(outcome)
    }
}

/// Refuses keys that the client's partitioner and the broker's may put in different partitions, if
/// their side came second and the topic relies on order by key.
#[inline]
fn check_keys(id: PartitionId, keys: Misplaced, state: &ShardState) -> Result<(), RequestError> {
    let relies_on_order = || {
        let mut groups =
            state.partitions.get(&id).into_iter().flat_map(|known| known.groups.keys());
        // A FIFO queue is an ordered group too.
        state.is_compacted(id.topic())
            || groups.any(|group| state.groups.get(group).is_some_and(|group| group.rules.ordered))
    };
    let is_refused = keys.count > 0 && keys.came_second && relies_on_order();
    if is_refused { Err(RequestError::KeysDisagree) } else { Ok(()) }
}

/// A queue's delayed message has no sequence yet, and is known by when it was sent. A repeat is
/// answered with that time, so that its sender gets the first message's id.
fn sent_ns(mut content: &[u8]) -> u64 {
    let sent_ns = Content::take(&mut content)
        .and_then(|content| Extension::decode(content.extension).sent_ns);
    sent_ns.filter(|sent_ns| *sent_ns >= TIMES_FROM).unwrap_or(0)
}

fn repeat_of(sequence: u64) -> Outcome {
    Outcome::Stored { sequence, commit_sequence: 0, deduplicated: true }
}

/// What became of a seq that is committed, or that a later committed one has passed.
pub fn first_outcome(
    partition: &Partition,
    Origin { producer, seq }: Origin,
) -> Result<Outcome, RequestError> {
    let lookup = |producers: &Producers| {
        let window = producers.get(producer)?;
        Some(if window.highest() < Some(seq) { Lookup::Gap } else { window.lookup(seq) })
    };
    match (lookup(&partition.scheduling), lookup(&partition.producers)) {
        (Some(Lookup::Stored(_)), _) => Ok(Outcome::Scheduled { deduplicated: true }),
        (Some(Lookup::Expired), None | Some(Lookup::Gap)) | (None, None) => {
            Err(RequestError::SeqExpired)
        }
        (_, plain) => stored_at(plain.unwrap_or(Lookup::Gap)).map(repeat_of),
    }
}
