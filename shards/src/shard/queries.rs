//! Answers an operator's queries about a partition, and redrives dead letters.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mortarmq_storage::record::Batch;

use super::Shard;
use super::answers::Waiter;
use super::dead_letter::original;
use super::loading::{Purpose, Read};
use crate::ids::PartitionId;
use crate::mail::internal::FromShard;
use crate::mail::{Finding, Page, Query, Refusal, Stage, Standing};
use crate::message::{Messages, Origin};
use crate::state::{LaneKey, Note};

const PAGE_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Redriving {
    jobs: BTreeMap<u64, Redrive>,
    /// Letters whose copies are not committed yet.
    staged: BTreeSet<(PartitionId, u64)>,
}

#[derive(Debug)]
struct Redrive {
    letters: VecDeque<u64>,
    copied: u64,
    repeated: u64,
}

impl Redriving {
    /// The copies that were staged may never commit.
    pub fn forget_staged(&mut self) {
        self.staged.clear();
    }

    pub fn committed(&mut self, twin: PartitionId, letter: u64) {
        self.staged.remove(&(twin, letter));
    }
}

impl Shard {
    pub(super) fn query(&mut self, ticket: u64, id: PartitionId, query: Query) {
        let Some(partition) = self.state.partitions.get(&id) else {
            return self.tell(FromShard::Found(ticket, Err(Refusal::UnknownTopic)));
        };
        let finding = match query {
            Query::Read(from) => match partition.readable_from(from) {
                Some(from) => return self.read_for(ticket, id, from),
                None => self.page(id, from, Vec::new()),
            },
            Query::Explain(sequence) => {
                let exists = (1..=partition.last).contains(&sequence);
                let groups = partition.groups.keys();
                let standing =
                    |&group| (group, self.standing(LaneKey { partition: id, group }, sequence));
                Finding::Standings(exists.then(|| groups.map(standing).collect()))
            }
            Query::SeekEffect(group, next) => {
                let (again, skipped) = partition.seek_effect(group, next);
                Finding::Effect(again, skipped)
            }
            Query::Redrive(mut letters) => {
                letters.sort_unstable();
                letters.dedup();
                let job = Redrive { letters: letters.into(), copied: 0, repeated: 0 };
                return self.redrive(ticket, id, job, &[]);
            }
            Query::Locate(_) => unreachable!("the driver answers this from the log's index"),
        };
        self.tell(FromShard::Found(ticket, Ok(finding)));
    }

    fn read_for(&mut self, ticket: u64, partition: PartitionId, from: u64) {
        let read = Read { partition, from, max_bytes: PAGE_BYTES, purpose: Purpose::Query(ticket) };
        self.loading.for_queries.push_back(read);
    }

    pub(super) fn query_loaded(
        &mut self,
        ticket: u64,
        read: Read,
        batches: Result<Vec<Batch>, Option<(u64, u64)>>,
    ) {
        let finding = match (batches, self.redriving.jobs.remove(&ticket)) {
            (Ok(batches), None) => Ok(self.page(read.partition, read.from, batches)),
            (Ok(batches), Some(job)) if !batches.is_empty() => {
                return self.redrive(ticket, read.partition, job, &batches);
            }
            (Err(Some((first, last))), _) => Err(Refusal::Damaged(first, last)),
            _ => Err(Refusal::Busy),
        };
        self.tell(FromShard::Found(ticket, finding));
    }

    fn page(&self, id: PartitionId, first: u64, batches: Vec<Batch>) -> Finding {
        let partition = self.state.partitions.get(&id);
        let sequences = first..=batches.last().map_or(0, |batch| batch.header.last());
        let redriven = sequences.filter(|at| partition.is_some_and(|p| p.redriven.contains(*at)));
        let (redriven, last) =
            (redriven.collect(), partition.map_or(0, |partition| partition.last));
        Finding::Page(Page { batches, first, last, redriven })
    }

    fn standing(&self, key: LaneKey, sequence: u64) -> Standing {
        let partition = &self.state.partitions[&key.partition];
        let ledger = &partition.groups[&key.group];
        let elsewhere = partition.addressee(sequence).is_some_and(|group| group != key.group);
        match self.lanes.get(&key) {
            _ if sequence <= ledger.start || elsewhere => {
                Standing { stage: Stage::NotAddressed, attempts: 0 }
            }
            _ if ledger.dropped.contains(sequence) => {
                Standing { stage: Stage::Dropped, attempts: 0 }
            }
            Some(lane) => lane.standing(sequence, self.desk.now),
            None => crate::lane::Lane::new(key, ledger.clone(), Default::default())
                .standing(sequence, self.desk.now),
        }
    }

    /// Copies the letters that `batches` hold, and reads on for the rest.
    fn redrive(&mut self, ticket: u64, twin: PartitionId, mut job: Redrive, batches: &[Batch]) {
        // A command that is under way could delete the partition, or add a group to hide it from.
        let refusal = self
            .write_refusal()
            .or((self.is_waiting() || self.gate_closed).then_some(Refusal::Busy));
        if let Some(refusal) = refusal {
            return self.tell(FromShard::Found(ticket, Err(refusal)));
        }
        let source = twin.topic().declared().partition(twin.number());
        let mut messages = batches.iter().flat_map(Messages::of);
        while let Some(&letter) = job.letters.front() {
            let (Some(letters), Some(target)) =
                (self.state.partitions.get(&twin), self.state.partitions.get(&source))
            else {
                break;
            };
            if letters.redriven.contains(letter) || self.redriving.staged.contains(&(twin, letter))
            {
                job.repeated += 1;
            } else if letters.readable_from(letter) == Some(letter) {
                let Some(message) = messages.find(|message| message.sequence == letter) else {
                    self.redriving.jobs.insert(ticket, job);
                    return self.read_for(ticket, twin, letter);
                };
                let ((original, name), mut content) = (original(&message.content), Vec::new());
                original.encode(&mut content);
                let named = |group: &_| self.state.groups[group].name.as_bytes() == name;
                if let Some(group) = target.groups.keys().copied().find(named)
                    && let Some(sequence) = self.stage(source, Origin::default(), &content)
                {
                    let lane = LaneKey { partition: source, group };
                    self.desk.notes.push(Note::Redriven { letter, lane, sequence });
                    self.redriving.staged.insert((twin, letter));
                    job.copied += 1;
                }
            }
            job.letters.pop_front();
        }
        self.wait(Waiter::Query(ticket, Finding::Redriven(job.copied, job.repeated)));
    }
}
