//! Takes in the publishes that have a delay or a dedup id, or go to a dead-letter topic.

use bytes::Bytes;

use super::{Destination, Intake, repeat_of};
use crate::content::message::Content;
use crate::content::sqs::Extension;
use crate::model::{PartitionId, RequestError};
use crate::partition::dedup::Receipt;
use crate::partition::publish::messages::{Extras, Outcome, Publish};
use crate::partition::schedule::envelope::Delayed;
use crate::partition::state::Partition;
use crate::shard::ControlRecord;

/// About what a bucket adds to a message.
const ENVELOPE_BYTES: usize = 14;
/// No sequence is this high, and every Unix time in nanoseconds since 2006 is.
const TIMES_FROM: u64 = 1 << 60;

impl Intake {
    pub(super) fn job(
        &mut self,
        publish: &Publish,
        &Extras { delay_ms, id, queue, .. }: &Extras,
        content: (&Bytes, &[u8]),
        to: &mut Destination<'_>,
    ) -> Result<Outcome, RequestError> {
        let (partition, state, now_ms) = (publish.partition, to.state, to.now.unix_ms());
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
                Some(0) => return Ok(Outcome::Scheduled { deduplicated: true }),
                Some(TIMES_FROM..) if queue.is_none() => {
                    return Ok(Outcome::Scheduled { deduplicated: true });
                }
                Some(sequence) => return Ok(repeat_of(sequence)),
                None if state.ids.has_room(self.pending_ids.len(), self.producer_budget_bytes) => {}
                None => return Err(RequestError::TooManyIds),
            }
        }
        let outcome = match delay_ms {
            0 => self.publish(publish, content, to)?,
            _ => self.schedule(publish, delay_ms, content.1, to)?,
        };
        let sequence = match outcome {
            Outcome::Stored { sequence, deduplicated: false, .. } => Some(sequence),
            Outcome::Scheduled { deduplicated: false } if queue.is_some() => {
                Some(sent_ns(content.1))
            }
            Outcome::Scheduled { deduplicated: false } => Some(0),
            _ => None,
        };
        if let Some(letter) = sequence
            && partition.topic().is_dlq()
            && state.partitions.get(&partition).is_some_and(Partition::has_dlq_subscriptions)
        {
            // No queue has failed it, so no queue's dead-letter queue gets it.
            to.proposal.record([ControlRecord::Offered(partition, letter, None)]);
        }
        if let Some((id, sequence)) = id.zip(sequence) {
            self.pending_ids.insert((partition, id), sequence);
            to.proposal.remember(partition, now_ms, (id, sequence));
        }
        Ok(outcome)
    }

    fn schedule(
        &self,
        &Publish { partition, origin, .. }: &Publish,
        delay_ms: u64,
        content: &[u8],
        to: &mut Destination<'_>,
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
        to.scheduler.schedule(partition.topic(), origin, delay_ms, &envelope, to.proposal);
        Ok(Outcome::Scheduled { deduplicated: false })
    }

    /// The state has these ids from now on.
    pub fn ids_committed(&mut self, partition: PartitionId, receipts: &[Receipt]) {
        receipts.iter().for_each(|(id, _)| _ = self.pending_ids.remove(&(partition, *id)));
    }
}

/// A queue's delayed message has no sequence yet, and is known by when it was sent. A repeat is
/// answered with that time, so that its sender gets the first message's id.
fn sent_ns(mut content: &[u8]) -> u64 {
    let sent_ns = Content::take(&mut content)
        .and_then(|content| Extension::decode(content.extension).sent_ns);
    sent_ns.filter(|sent_ns| *sent_ns >= TIMES_FROM).unwrap_or(0)
}
