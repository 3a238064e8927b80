//! Copies dead letters back to their partition, each once and for the group that failed it.

use std::collections::BTreeSet;

use mortarmq_storage::record::Batch;

use super::messages::QueryAnswer;
use crate::content::message::Messages;
use crate::model::{Origin, PartitionId};
use crate::partition::deliver::letter::original;
use crate::partition::publish::Proposal;
use crate::shard::{ControlRecord, CursorKey, ShardState};

/// One request to redrive.
#[derive(Debug)]
pub struct Redrive {
    dlq: PartitionId,
    /// The sequences that are still to be copied.
    letters: BTreeSet<u64>,
    copied: u64,
    repeated: u64,
}

impl Redrive {
    pub fn new(dlq: PartitionId, letters: Vec<u64>) -> Self {
        Self { dlq, letters: letters.into_iter().collect(), copied: 0, repeated: 0 }
    }

    pub fn answer(&self) -> QueryAnswer {
        QueryAnswer::Redriven(self.copied, self.repeated)
    }
}

#[derive(Debug, Default)]
pub struct Redriver {
    /// Letters whose copies are not committed yet, which a second request must not copy again.
    uncommitted: BTreeSet<(PartitionId, u64)>,
}

impl Redriver {
    /// Copies the letters that `batches` hold. Returns the next one that has to be read, if any.
    pub fn copy(
        &mut self,
        redrive: &mut Redrive,
        batches: &[Batch],
        state: &ShardState,
        proposal: &mut Proposal,
    ) -> Option<(PartitionId, u64)> {
        let dlq = redrive.dlq;
        let source = state.source_of(dlq);
        let (letters, target) = (state.partitions.get(&dlq)?, state.partitions.get(&source)?);
        let mut messages = batches.iter().flat_map(Messages::of);
        while let Some(&letter) = redrive.letters.first() {
            if letters.redriven.contains(letter) || self.uncommitted.contains(&(dlq, letter)) {
                redrive.repeated += 1;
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
                    self.uncommitted.insert((dlq, letter));
                    redrive.copied += 1;
                }
            }
            redrive.letters.pop_first();
        }
        None
    }

    pub fn committed(&mut self, dlq: PartitionId, letter: u64) {
        self.uncommitted.remove(&(dlq, letter));
    }
}
