//! Spends one of a member's credit grants, fairly among the cursors that it may take from.

use super::cursors::Cursors;
use super::held_budget::HeldBudget;
use super::members::Turns;
use crate::partition::cache::BatchCache;
use crate::partition::deliver::cursor::{CursorContext, Round};
use crate::partition::deliver::messages::Next;
use crate::shard::ShardState;

/// A cursor's turn is at least this many messages, so that its ACKs can be cumulative.
const SHARE_MIN: u32 = 8;
/// A credit grant starts no more reads than this, so that what they bring is used before it is
/// evicted.
const READS_PER_GRANT: usize = 8;

/// Gives cursors their turns, and says what is left. `Idle` leaves out reads that earlier credit
/// grants began.
pub fn spend(
    round: &mut Round,
    turns: &mut Turns,
    cursors: &mut Cursors,
    cache: &mut BatchCache,
    held: &mut HeldBudget,
    context: &mut CursorContext,
    state: &ShardState,
) -> Next {
    let (turns, mut reads) = (&mut turns.0, 0);
    while !round.is_spent() && reads < READS_PER_GRANT {
        let share = round.credit_grant.count.div_ceil(turns.len().max(1) as u32).max(SHARE_MIN);
        let Some(key) = turns.pop_front() else { break };
        let Some(partition) = state.partitions.get(&key.partition) else { continue };
        let Some(cursor) = cursors.touch(key) else { continue };
        let cached = |sequence| cache.tail.find_native(key.partition, sequence).cloned();
        // Other cursors may have taken the room that this one was last told of.
        held.account(cursor);
        let stop = cursor.deliver(round, share, partition.last, cached, context);
        held.account(cursor);
        match stop {
            Next::Idle => {}
            Next::More => turns.push_back(key),
            Next::Loading => {
                cache.request(cursor, cursor.next_sequence());
                reads += 1;
            }
            // It keeps its turn, or a large message would never get one. And it reads no further,
            // which could evict the very message that it waits to deliver, again and again.
            Next::Wants(_) | Next::Alone => {
                turns.push_front(key);
                return stop;
            }
        }
        if let Some(next) = cursor.prefetch().filter(|next| *next <= partition.last)
            && cache.tail.find_native(key.partition, next).is_none()
        {
            cache.request(cursor, next);
        }
    }
    match reads {
        ..READS_PER_GRANT if !turns.is_empty() => Next::More,
        0 => Next::Idle,
        _ => Next::Loading,
    }
}
