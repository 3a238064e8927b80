//! Deletes that come after a queue's message has run out of receives.
//!
//! The worker was slow, but it did the job. If its dead letter stayed, a redrive would do it again.

use super::Dispatcher;
use crate::model::{GroupId, PartitionId, RequestError};
use crate::partition::deliver::ack_state::AckState;
use crate::shard::{ControlRecord, CursorKey, ShardState};

impl Dispatcher {
    /// Withdraws the dead letter, if there is one, of a message that its cursor has settled
    /// already.
    pub(super) fn delete_late(
        &mut self,
        key: CursorKey,
        sequence: u64,
        state: &ShardState,
    ) -> Result<(), RequestError> {
        let Some(partition) = state.partitions.get(&key.partition) else { return Ok(()) };
        let Some(committed) = partition.groups.get(&key.group) else { return Ok(()) };
        let letters = &state.queues.letters;
        let withdraws = match letters.get(key, sequence) {
            Some(letter) => !self.is_received(key.partition.dlq(), letter, state),
            // Its letter may be in an entry that is not committed yet, which this record follows.
            None if !committed.is_settled(sequence) => true,
            // Success would promise that the job has ended, while its letter may wait.
            None if committed.dead_lettered.contains(sequence)
                || (sequence <= partition.trimmed && letters.may_have_lost(key, sequence)) =>
            {
                return Err(RequestError::DeadLettered);
            }
            None => false,
        };
        if withdraws {
            self.context.records.push(ControlRecord::LetterWithdrawn(key, sequence));
        }
        Ok(())
    }

    /// Whether a dead letter has been delivered to a consumer that is to process it. One that was
    /// offered to a dead-letter subscription still waits in that queue, whoever else has looked at
    /// it.
    fn is_received(&self, dlq: PartitionId, letter: u64, state: &ShardState) -> bool {
        let Some(partition) = state.partitions.get(&dlq) else { return false };
        let waits = |group: GroupId, ack_state: &AckState| match self
            .cursor(CursorKey { partition: dlq, group })
        {
            Some(cursor) => cursor.is_untried(letter),
            None => !ack_state.is_settled(letter) && ack_state.tries(letter).attempts == 0,
        };
        let mut groups = partition.groups.iter();
        if partition.claimed.contains(letter)
            || (letter <= partition.ack_floor && partition.has_dlq_subscriptions())
        {
            !groups
                .any(|(&group, ack_state)| ack_state.is_dlq_subscription && waits(group, ack_state))
        } else {
            groups.any(|(&group, ack_state)| {
                !ack_state.is_dlq_subscription
                    && !ack_state.passes_over(letter)
                    && !waits(group, ack_state)
            })
        }
    }
}
