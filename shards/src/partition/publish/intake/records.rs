//! Takes in Kafka's record batches, each once.

use bytes::Bytes;

use super::{Destination, Intake};
use crate::content::kafka::RecordBatch;
use crate::model::{PartitionId, RequestError};
use crate::partition::publish::messages::Outcome;
use crate::shard::ControlRecord;

impl Intake {
    pub(super) fn records(
        &mut self,
        id: PartitionId,
        body: Bytes,
        to: &mut Destination<'_>,
    ) -> Result<Outcome, RequestError> {
        let state = to.state;
        let partition = state.partitions.get(&id).ok_or(RequestError::UnknownTopic)?;
        let records = RecordBatch::stored(&body).expect("the listener has checked it");
        let (producer, count, trimmed) = (records.producer(), records.count(), partition.trimmed);
        if let Some(producer) = producer {
            match self
                .pending_producer_states
                .get(&(id, producer.id))
                .or(partition.producer_states.get(&producer.id))
            {
                Some(producer_state) => {
                    if let Some(first) = producer_state.check(producer, count)? {
                        *self.deduplicated.entry(id).or_default() += u64::from(count);
                        return Ok(Outcome::Appended { first, trimmed });
                    }
                }
                None if state.producers.is_over(self.producer_budget_bytes) => {
                    return Err(RequestError::TooManyProducers);
                }
                None => {}
            }
        }
        to.quotas.admit(id.topic(), body.len())?;
        let first = to
            .proposal
            .appender(id, state)
            .ok_or(RequestError::UnknownTopic)?
            .push_whole(count, body);
        if id.topic().is_dlq() && partition.has_dlq_subscriptions() {
            // No queue has failed these, so no queue's dead-letter queue gets them.
            let letters = first..first + u64::from(count);
            to.proposal.record(letters.map(|letter| ControlRecord::Offered(id, letter, None)));
        }
        if let Some(producer) = producer {
            let committed =
                || partition.producer_states.get(&producer.id).cloned().unwrap_or_default();
            self.pending_producer_states
                .entry((id, producer.id))
                .or_insert_with(committed)
                .push(producer, count, first);
        }
        Ok(Outcome::Appended { first, trimmed })
    }

    /// The state has a producer's batches from now on, up to the one that starts at `first`.
    pub fn records_committed(&mut self, id: PartitionId, producer: i64, first: u64) {
        let newest = self
            .pending_producer_states
            .get(&(id, producer))
            .and_then(|producer_state| producer_state.batches.last());
        if newest.is_some_and(|(.., newest_first)| *newest_first == first) {
            self.pending_producer_states.remove(&(id, producer));
        }
    }
}
