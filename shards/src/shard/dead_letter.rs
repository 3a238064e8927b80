//! Moves failed for good messages to the dead-letter topic, each in the same entry as its settling.

use super::Shard;
use super::staging::Staging;
use crate::model::{Origin, PartitionId};
use crate::state::{LaneKey, Tries};
use crate::stored::message::{Content, Message, Messages};

/// The headers that a dead letter gains, in order.
const DEAD_LETTER_HEADERS: [&str; 5] =
    ["mq-group", "mq-sequence", "mq-attempts", "mq-reason", "mq-failed-unix-ms"];

/// No more are staged while this much waits for the next entry.
const STAGED_MAX_BYTES: usize = 4 << 20;

impl Shard {
    pub(super) fn move_dead_letters(&mut self, key: LaneKey) {
        while self.commit_refusal().is_none() {
            let Some(lane) = self.lanes.get_mut(&key) else { return };
            let Some(&sequence) = lane.dead_letters.first() else { return };
            if self.staging.slots.bytes >= STAGED_MAX_BYTES {
                lane.status.blocked_until_ms.get_or_insert(self.context.now.ms() + 1);
                return;
            }
            let cached =
                self.tail.find(key.partition, sequence).or_else(|| lane.read_ahead.find(sequence));
            let Some(batch) = cached.cloned() else { return self.loading.request(lane, sequence) };
            let group = self.state.groups.get(&key.group).map_or("", |group| &group.name);
            let mut letters = Vec::new();
            for message in Messages::of(&batch).filter(|message| message.sequence >= sequence) {
                if lane.dead_letters.first() == Some(&message.sequence) {
                    letters.push((
                        message.origin,
                        letter(&message, group, lane.ledger.tries(message.sequence), self.ahead_us),
                    ));
                    lane.bury(message.sequence, &mut self.context);
                }
            }
            assert!(
                !letters.is_empty(),
                "a batch lacks message {sequence}, which its header names"
            );
            for (origin, content) in letters {
                self.stage(key.partition.dlq(), origin, &content);
            }
        }
    }

    /// Stages a message that no producer waits for, and returns its sequence.
    pub(super) fn stage(
        &mut self,
        partition: PartitionId,
        origin: Origin,
        content: &[u8],
    ) -> Option<u64> {
        let last = || Some(self.state.partitions.get(&partition)?.last);
        let tip = Staging::tip(&mut self.staging.tips, partition, last)?;
        Some(self.staging.slots.push(partition, tip, origin, content).0)
    }
}

fn letter(message: &Message<'_>, group: &str, tries: Tries, ahead_us: i64) -> Vec<u8> {
    let values = [
        group.to_owned(),
        message.sequence.to_string(),
        tries.attempts.to_string(),
        tries.dead_letter.map_or("", |failure| failure.name()).to_owned(),
        tries.at_ms.saturating_add_signed(-ahead_us / 1000).to_string(),
    ];
    let mut headers = message.content.headers.to_vec();
    for (name, value) in DEAD_LETTER_HEADERS.iter().zip(values) {
        headers.push(name.len() as u8);
        headers.extend_from_slice(name.as_bytes());
        headers.extend_from_slice(&(value.len() as u16).to_be_bytes());
        headers.extend_from_slice(value.as_bytes());
    }
    let mut content = Vec::new();
    Content { headers: &headers, ..message.content }.encode(&mut content);
    content
}

/// A dead letter as it was published, and the name of the group that failed it.
pub(super) fn original<'a>(letter: &Content<'a>) -> (Content<'a>, &'a [u8]) {
    let (mut starts, mut at) = (Vec::new(), 0);
    while let Some(&name_bytes) = letter.headers.get(at) {
        starts.push(at);
        at += 1 + usize::from(name_bytes);
        let value_bytes =
            letter.headers.get(at..at + 2).map_or(0, |n| u16::from_be_bytes([n[0], n[1]]));
        at += 2 + usize::from(value_bytes);
    }
    let Some(&[own, after_group, ..]) = starts.last_chunk::<{ DEAD_LETTER_HEADERS.len() }>() else {
        return (*letter, &[]);
    };
    let group = &letter.headers[own + 3 + DEAD_LETTER_HEADERS[0].len()..after_group];
    (Content { headers: &letter.headers[..own], ..*letter }, group)
}
