//! Copies dead letters back to their partition, each once and for the group that failed it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mortarmq_storage::record::Batch;

use super::Shard;
use super::answers::Waiter;
use super::dead_letter::original;
use crate::mail::QueryAnswer;
use crate::mail::internal::FromShard;
use crate::model::{Origin, PartitionId, Refusal};
use crate::state::{ControlRecord, LaneKey};
use crate::stored::message::Messages;

#[derive(Debug, Default)]
pub struct Redriving {
    /// Those that wait for a read, by ticket.
    pub jobs: BTreeMap<u64, Redrive>,
    /// Letters whose copies are not committed yet.
    staged: BTreeSet<(PartitionId, u64)>,
}

#[derive(Debug)]
pub struct Redrive {
    letters: VecDeque<u64>,
    copied: u64,
    repeated: u64,
}

impl From<Vec<u64>> for Redrive {
    fn from(letters: Vec<u64>) -> Self {
        Self { letters: BTreeSet::from_iter(letters).into_iter().collect(), copied: 0, repeated: 0 }
    }
}

impl Redriving {
    /// The copies that were staged may never commit.
    pub fn forget_staged(&mut self) {
        self.staged.clear();
    }

    pub fn committed(&mut self, dlq: PartitionId, letter: u64) {
        self.staged.remove(&(dlq, letter));
    }
}

impl Shard {
    /// Copies the letters that `batches` hold, and reads on for the rest.
    pub(super) fn redrive(
        &mut self,
        ticket: u64,
        dlq: PartitionId,
        mut job: Redrive,
        batches: &[Batch],
    ) {
        // A command that is under way could delete the partition, or add a group to hide it from.
        let refusal = self
            .write_refusal()
            .or((self.is_waiting() || self.gate_closed).then_some(Refusal::Busy));
        if let Some(refusal) = refusal {
            return self.tell(FromShard::QueryResult(ticket, Err(refusal)));
        }
        let source = dlq.topic().declared().partition(dlq.number());
        let mut messages = batches.iter().flat_map(Messages::of);
        while let Some(&letter) = job.letters.front() {
            let (Some(letters), Some(target)) =
                (self.state.partitions.get(&dlq), self.state.partitions.get(&source))
            else {
                break;
            };
            if letters.redriven.contains(letter) || self.redriving.staged.contains(&(dlq, letter)) {
                job.repeated += 1;
            } else if letters.readable_from(letter) == Some(letter) {
                let Some(message) = messages.find(|message| message.sequence == letter) else {
                    self.redriving.jobs.insert(ticket, job);
                    return self.read_for(ticket, dlq, letter);
                };
                let ((original, name), mut content) = (original(&message.content), Vec::new());
                original.encode(&mut content);
                let named = |group: &_| self.state.groups[group].name.as_bytes() == name;
                if let Some(group) = target.groups.keys().copied().find(named)
                    && let Some(sequence) = self.stage(source, Origin::default(), &content)
                {
                    let lane = LaneKey { partition: source, group };
                    self.context.records.push(ControlRecord::Redriven { letter, lane, sequence });
                    self.redriving.staged.insert((dlq, letter));
                    job.copied += 1;
                }
            }
            job.letters.pop_front();
        }
        self.wait(Waiter::Query(ticket, QueryAnswer::Redriven(job.copied, job.repeated)));
    }
}
