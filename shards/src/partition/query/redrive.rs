//! Copies dead letters back to their partition, each once and for the group that failed it.

use std::collections::BTreeSet;

use mortarmq_storage::record::Batch;

use crate::content::message::Messages;
use crate::model::{Origin, PartitionId};
use crate::partition::deliver::letter::original;
use crate::partition::publish::Proposal;
use crate::shard::{ControlRecord, CursorKey, ShardState};

/// One request to redrive.
#[derive(Debug)]
pub struct PendingRedrive {
    dlq: PartitionId,
    /// The sequences that are still to be copied.
    letters: BTreeSet<u64>,
    pub copied: u64,
    pub repeated: u64,
}

impl PendingRedrive {
    pub fn new(dlq: PartitionId, letters: Vec<u64>) -> Self {
        Self { dlq, letters: letters.into_iter().collect(), copied: 0, repeated: 0 }
    }

    /// Copies the letters that `batches` hold. Returns the next one that has to be read, if any.
    pub fn copy(
        &mut self,
        batches: &[Batch],
        uncommitted: &mut BTreeSet<(PartitionId, u64)>,
        state: &ShardState,
        proposal: &mut Proposal,
    ) -> Option<(PartitionId, u64)> {
        let dlq = self.dlq;
        let source = state.source_of(dlq);
        let (letters, target) = (state.partitions.get(&dlq)?, state.partitions.get(&source)?);
        let mut messages = batches.iter().flat_map(Messages::of);
        while let Some(&letter) = self.letters.first() {
            if letters.redriven.contains(letter) || uncommitted.contains(&(dlq, letter)) {
                self.repeated += 1;
            } else if letters.readable_from(letter) == Some(letter) {
                let Some(message) = messages.find(|message| message.sequence == letter) else {
                    return Some((dlq, letter));
                };
                let ((original, name), mut content) = (original(&message.content), Vec::new());
                original.encode(&mut content);
                // A Kafka group that has since taken the name would never be shown the copy.
                let named = |id: &_| {
                    let group = &state.groups[id];
                    group.name.as_bytes() == name && !group.rules.is_kafka()
                };
                if let Some(group) = target.groups.keys().copied().find(named)
                    && let Some(mut appender) = proposal.appender(source, state)
                {
                    let sequence = appender.push(Origin::default(), &content);
                    let cursor = CursorKey { partition: source, group };
                    proposal.record([ControlRecord::Redriven { letter, cursor, sequence }]);
                    uncommitted.insert((dlq, letter));
                    self.copied += 1;
                }
            }
            self.letters.pop_first();
        }
        None
    }
}
