//! Answers an operator's queries about a partition.

use mortarmq_storage::record::Batch;

use super::Shard;
use super::loading::{Purpose, Read};
use crate::mail::internal::FromShard;
use crate::mail::{Page, Query, QueryAnswer, Stage, Standing};
use crate::model::{PartitionId, Refusal};
use crate::shard::lane::Lane;
use crate::state::LaneKey;

const PAGE_BYTES: usize = 256 << 10;

impl Shard {
    pub(super) fn query(&mut self, ticket: u64, id: PartitionId, query: Query) {
        let Some(partition) = self.state.partitions.get(&id) else {
            return self.tell(FromShard::QueryResult(ticket, Err(Refusal::UnknownTopic)));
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
                QueryAnswer::Standings(exists.then(|| groups.map(standing).collect()))
            }
            Query::SeekEffect(group, next) => {
                let (again, skipped) = partition.seek_effect(group, next);
                QueryAnswer::Effect(again, skipped)
            }
            Query::Redrive(letters) => return self.redrive(ticket, id, letters.into(), &[]),
            Query::Locate(_) => unreachable!("the driver answers this from the log's index"),
        };
        self.tell(FromShard::QueryResult(ticket, Ok(finding)));
    }

    pub(super) fn read_for(&mut self, ticket: u64, partition: PartitionId, from: u64) {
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
        self.tell(FromShard::QueryResult(ticket, finding));
    }

    fn page(&self, id: PartitionId, first: u64, batches: Vec<Batch>) -> QueryAnswer {
        let partition = self.state.partitions.get(&id);
        let sequences = first..=batches.last().map_or(0, |batch| batch.header.last());
        let redriven = sequences.filter(|at| partition.is_some_and(|p| p.redriven.contains(*at)));
        let (redriven, last) =
            (redriven.collect(), partition.map_or(0, |partition| partition.last));
        QueryAnswer::Page(Page { batches, first, last, redriven })
    }

    fn standing(&self, key: LaneKey, sequence: u64) -> Standing {
        let partition = &self.state.partitions[&key.partition];
        let ledger = &partition.groups[&key.group];
        let elsewhere = partition.addressee(sequence).is_some_and(|group| group != key.group);
        let stage = match self.lanes.get(&key) {
            _ if sequence <= ledger.start || elsewhere => Stage::NotAddressed,
            _ if ledger.dropped.contains(sequence) => Stage::Dropped,
            _ if ledger.dead_lettered.contains(sequence) => Stage::DeadLettered,
            _ if ledger.is_settled(sequence) => Stage::Acknowledged,
            Some(lane) => return lane.standing(sequence, self.context.now),
            None => {
                let lane = Lane::new(key, ledger.clone(), Default::default());
                return lane.standing(sequence, self.context.now);
            }
        };
        Standing { stage, attempts: 0 }
    }
}
