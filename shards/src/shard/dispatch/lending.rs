//! Spends one loan of a member's credit, fairly among the lanes that it may take from.

use super::held_budget::HeldBudget;
use super::lanes::Lanes;
use super::members::Turns;
use crate::mail::Next;
use crate::shard::cache::BatchCache;
use crate::shard::lane::{LaneContext, Round, Stop};
use crate::state::ShardState;

/// A lane's turn is at least this many messages, so that its ACKs can be cumulative.
const SHARE_MIN: u32 = 8;
/// A loan starts no more reads than this, so that what they bring is used before it is evicted.
const READS_PER_LOAN: usize = 8;

/// Gives lanes their turns, and says what is left. `Idle` leaves out reads that earlier loans began.
pub fn spend(
    round: &mut Round,
    turns: &mut Turns,
    lanes: &mut Lanes,
    cache: &mut BatchCache,
    held: &mut HeldBudget,
    context: &mut LaneContext,
    state: &ShardState,
) -> Next {
    let (mut reads, mut blocked) = (0, None);
    while !round.is_spent() && reads < READS_PER_LOAN && blocked.is_none() {
        let share = round.loan.count.div_ceil(turns.len().max(1) as u32).max(SHARE_MIN);
        let Some(key) = turns.pop() else { break };
        let Some(partition) = state.partitions.get(&key.partition) else { continue };
        let Some(lane) = lanes.touch(key) else { continue };
        let cached = |sequence| cache.in_tail(key.partition, sequence).cloned();
        // Other lanes may have taken the room that this one was last told of.
        held.account(lane);
        let stop = lane.deliver(round, share, partition.last, cached, context);
        held.account(lane);
        lane.status.used_ms = context.now.ms();
        lane.status.queued = !matches!(stop, Stop::Idle | Stop::Load(_));
        match stop {
            Stop::Idle | Stop::More => {}
            Stop::Load(sequence) => {
                cache.request(lane, sequence);
                reads += 1;
            }
            Stop::Wants(bytes) => blocked = Some(Next::Wants(bytes)),
            Stop::Alone => blocked = Some(Next::Alone),
        }
        if lane.status.queued {
            // A blocked lane keeps its turn, or a large message would never get one.
            turns.give(key, blocked.is_some());
        }
        let is_on_disk =
            |next: &u64| *next <= partition.last && cache.in_tail(key.partition, *next).is_none();
        // Reading on could evict the very message that it waits to deliver, again and again.
        let is_blocked = matches!(stop, Stop::Wants(_) | Stop::Alone);
        if let Some(next) = lane.prefetch().filter(|next| !is_blocked && is_on_disk(next)) {
            cache.request(lane, next);
        }
    }
    match blocked {
        Some(blocked) => blocked,
        None if turns.len() > 0 && reads < READS_PER_LOAN => Next::More,
        None if reads > 0 => Next::Loading,
        None => Next::Idle,
    }
}
