//! Deletes that come after a queue's message has run out of receives.
//!
//! The worker was slow, but it did the job. If its dead letter stayed, a redrive would do it again.

use super::cursors::Cursors;
use crate::model::{GroupId, PartitionId, RequestError};
use crate::partition::deliver::ack_state::AckState;
use crate::shard::{CursorKey, ShardState};

/// Whether to withdraw the dead letter of a message that its cursor has settled already.
pub fn withdraws_letter(
    key: CursorKey,
    sequence: u64,
    cursors: &Cursors,
    state: &ShardState,
) -> Result<bool, RequestError> {
    let Some(committed) = state.ack_state(key) else { return Ok(false) };
    let (letters, trimmed) = (&state.queues.letters, state.partitions[&key.partition].trimmed);
    let may_have_lost = sequence <= trimmed && letters.may_have_lost(key, sequence);
    match letters.get(key, sequence) {
        Some(letter) => Ok(!is_received(key.partition.dlq(), letter, cursors, state)),
        // Its letter may be in an entry that is not committed yet, which the withdrawal follows.
        None if !committed.is_settled(sequence) => Ok(true),
        // Success would promise that the job has ended, while its letter may wait.
        None if committed.dead_lettered.contains(sequence) || may_have_lost => {
            Err(RequestError::DeadLettered)
        }
        None => Ok(false),
    }
}

/// Whether a dead letter has been delivered to a consumer that is to process it. One that was
/// offered to a dead-letter subscription still waits in that queue, whoever else has looked at it.
fn is_received(dlq: PartitionId, letter: u64, cursors: &Cursors, state: &ShardState) -> bool {
    let Some(partition) = state.partitions.get(&dlq) else { return false };
    let cursor = |group| cursors.get(CursorKey { partition: dlq, group });
    let waits = |group: GroupId, ack_state: &AckState| match cursor(group) {
        Some(cursor) => cursor.is_untried(letter),
        None => !ack_state.is_settled(letter) && ack_state.tries(letter).attempts == 0,
    };
    let was_offered = partition.claimed.contains(letter)
        || (letter <= partition.ack_floor && partition.has_dlq_subscriptions());
    let mut groups = partition
        .groups
        .iter()
        .filter(|(_, ack_state)| ack_state.is_dlq_subscription == was_offered);
    match was_offered {
        true => !groups.any(|(&group, ack_state)| waits(group, ack_state)),
        false => groups
            .any(|(&group, ack_state)| !ack_state.passes_over(letter) && !waits(group, ack_state)),
    }
}
