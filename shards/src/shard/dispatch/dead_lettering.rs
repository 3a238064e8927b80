//! Moves the messages that have no attempts left to their dead-letter topic.

use crate::content::letter::letter;
use crate::content::message::Messages;
use crate::shard::cache::BatchCache;
use crate::shard::lane::{Lane, LaneContext};
use crate::shard::proposal::Proposal;
use crate::state::{ControlRecord, Partition, ShardState};

/// No more are added while the next entry is this large.
const PROPOSAL_MAX_BYTES: usize = 4 << 20;

/// Adds each copy to the same entry as the record that settles its original, so that a crash can
/// neither lose nor repeat one. A message that is not in memory waits for a read.
pub fn move_dead_letters(
    lane: &mut Lane,
    cache: &mut BatchCache,
    context: &mut LaneContext,
    state: &ShardState,
    proposal: &mut Proposal,
) {
    let key = lane.key;
    let has_inlets = state.partitions.get(&key.partition.dlq()).is_some_and(Partition::has_inlets);
    while let Some(first) = lane.next_dead_letter() {
        if proposal.bytes() >= PROPOSAL_MAX_BYTES {
            lane.status.blocked_until_ms.get_or_insert(context.now.ms() + 1);
            return;
        }
        let cached = cache.in_tail(key.partition, first).or_else(|| lane.read_ahead.find(first));
        let Some(batch) = cached.cloned() else { return cache.request(lane, first) };
        let group = state.groups.get(&key.group).map_or("", |group| &group.name);
        for message in Messages::of(&batch) {
            if lane.next_dead_letter() == Some(message.sequence) {
                let tries = lane.ledger.tries(message.sequence);
                let detail = lane.ledger.details.get(&message.sequence).map_or(&[][..], |own| own);
                let content = letter(&message, group, (tries, detail), context.ahead_us);
                lane.dead_lettered(message.sequence, context);
                if let Some(mut appender) = proposal.appender(key.partition.dlq(), state) {
                    let (letter, _) = appender.push(message.origin, &content);
                    let offer =
                        ControlRecord::Offered(key.partition.dlq(), letter, lane.rules.letters_to);
                    proposal.record(has_inlets.then_some(offer));
                    // Any shared group can be a queue, whose worker may yet delete the message.
                    let lettered = ControlRecord::Lettered(key, message.sequence, letter);
                    proposal.record(lane.rules.shared.then_some(lettered));
                }
            }
        }
        assert_ne!(lane.next_dead_letter(), Some(first), "a batch has what its header names");
    }
}
