//! Moves the messages that have no attempts left to their dead-letter topic.

use crate::content::message::Messages;
use crate::partition::cache::BatchCache;
use crate::partition::deliver::cursor::{Cursor, CursorContext};
use crate::partition::deliver::letter::letter;
use crate::partition::publish::Proposal;
use crate::partition::state::Partition;
use crate::shard::{ControlRecord, ShardState};

/// No more are added while the next entry is this large.
const PROPOSAL_MAX_BYTES: usize = 4 << 20;

/// Adds each copy to the same entry as the record that settles its original, so that a crash can
/// neither lose nor repeat one. A message that is not in memory waits for a read.
pub fn move_dead_letters(
    cursor: &mut Cursor,
    cache: &mut BatchCache,
    context: &mut CursorContext,
    state: &ShardState,
    proposal: &mut Proposal,
) {
    let (key, dlq, rules) = (cursor.key, cursor.key.partition.dlq(), cursor.rules());
    let has_dlq_subscriptions =
        state.partitions.get(&dlq).is_some_and(Partition::has_dlq_subscriptions);
    while let Some(first) = cursor.next_dead_letter() {
        if proposal.bytes() >= PROPOSAL_MAX_BYTES {
            return cursor.read_ahead.block(context.now.ms() + 1);
        }
        let cached =
            cache.tail.find_native(key.partition, first).or_else(|| cursor.read_ahead.find(first));
        let Some(batch) = cached.cloned() else { return cache.request(cursor, first) };
        let group = state.groups.get(&key.group).map_or("", |group| &group.name);
        for message in Messages::of(&batch) {
            if cursor.next_dead_letter() != Some(message.sequence) {
                continue;
            }
            let content = letter(&message, group, cursor.ack_state(), context.ahead_us);
            cursor.dead_lettered(message.sequence, context);
            let Some(mut appender) = proposal.appender(dlq, state) else { continue };
            let letter = appender.push(message.origin, &content);
            let offer = ControlRecord::Offered(dlq, letter, rules.letters_to);
            proposal.record(has_dlq_subscriptions.then_some(offer));
            // Any shared group can be a queue, whose worker may yet delete the message.
            let lettered = ControlRecord::Lettered(key, message.sequence, letter);
            proposal.record(rules.is_shared().then_some(lettered));
        }
        assert_ne!(cursor.next_dead_letter(), Some(first), "a batch has what its header names");
    }
}
