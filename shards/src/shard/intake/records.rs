//! Takes in Kafka's record batches, each once.

use bytes::Bytes;

use super::{Destination, Intake};
use crate::content::kafka::RecordBatch;
use crate::mail::Outcome;
use crate::model::{PartitionId, Refusal};
use crate::state::ControlRecord;

impl Intake {
    pub(super) fn records(
        &mut self,
        id: PartitionId,
        body: Bytes,
        to: &mut Destination<'_>,
    ) -> Result<Outcome, Refusal> {
        let state = to.state;
        let partition = state.partitions.get(&id).ok_or(Refusal::UnknownTopic)?;
        let records = RecordBatch::stored(&body).expect("the listener has checked it");
        let (producer, count, trimmed) = (records.producer(), records.count(), partition.trimmed);
        if let Some(producer) = producer {
            match self.pending_series.get(&(id, producer.id)).or(partition.series.get(&producer.id))
            {
                Some(series) => {
                    if let Some(first) = series.check(producer, count)? {
                        *self.deduplicated.entry(id).or_default() += u64::from(count);
                        return Ok(Outcome::Appended { first, trimmed });
                    }
                }
                None if state.producers.is_over(self.producer_budget_bytes) => {
                    return Err(Refusal::TooManyProducers);
                }
                None => {}
            }
        }
        to.quotas.admit(id.topic(), body.len())?;
        let first =
            to.proposal.appender(id, state).ok_or(Refusal::UnknownTopic)?.push_whole(count, body);
        if id.topic().is_dlq() && partition.has_inlets() {
            // No queue has failed these, so no queue's dead-letter queue gets them.
            let letters = first..first + u64::from(count);
            to.proposal.record(letters.map(|letter| ControlRecord::Offered(id, letter, None)));
        }
        if let Some(producer) = producer {
            let committed = || partition.series.get(&producer.id).cloned().unwrap_or_default();
            self.pending_series
                .entry((id, producer.id))
                .or_insert_with(committed)
                .push(producer, count, first);
        }
        Ok(Outcome::Appended { first, trimmed })
    }

    /// The state has a producer's batches from now on, up to the one that starts at `first`.
    pub fn records_committed(&mut self, id: PartitionId, producer: i64, first: u64) {
        let newest =
            self.pending_series.get(&(id, producer)).and_then(|series| series.batches.last());
        if newest.is_some_and(|(.., own)| *own == first) {
            self.pending_series.remove(&(id, producer));
        }
    }
}
