//! Answers an operator's queries about a partition: its messages, their standing, and redrives.

mod redrive;
mod repeat;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mortarmq_storage::record::Batch;

use self::redrive::{Redrive, Redriver};
use super::cache::{Purpose, Read, ReadResult};
use super::dispatch::Dispatcher;
use super::lane::Lane;
use super::proposal::Proposal;
use crate::mail::{Census, Page, Query, QueryAnswer, Stage, Standing};
use crate::model::{GroupId, Now, PartitionId, Refusal, TopicId};
use crate::state::{LaneKey, Partition, ShardState};

const PAGE_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Queries {
    reads: VecDeque<Read>,
    /// Those that wait for a read, by ticket.
    redrives: BTreeMap<u64, Redrive>,
    /// The tickets of those that a step-down has ended.
    interrupted: BTreeSet<u64>,
    redriver: Redriver,
}

/// What a query may use of its shard.
pub struct QueryContext<'a> {
    pub state: &'a ShardState,
    pub dispatcher: &'a Dispatcher,
    /// Where a redrive's copies go, or why there can be none now.
    pub proposal: Result<&'a mut Proposal, Refusal>,
    pub now: Now,
}

/// What a query has come to.
pub enum Reply {
    Now(QueryAnswer),
    /// The answer is true once the next entry is committed.
    OnCommit(QueryAnswer),
    /// It goes on in [`Queries::loaded`].
    Reading,
}

impl Queries {
    pub fn begin(
        &mut self,
        ticket: u64,
        id: PartitionId,
        query: Query,
        context: QueryContext<'_>,
    ) -> Result<Reply, Refusal> {
        let partition = context.state.partitions.get(&id).ok_or(Refusal::UnknownTopic)?;
        Ok(Reply::Now(match query {
            Query::Read(from) => match partition.readable_from(from) {
                Some(from) => return Ok(self.read(ticket, id, from)),
                None => page(Some(partition), from, Vec::new()),
            },
            Query::Explain(sequence) => {
                let exists = (1..=partition.last).contains(&sequence);
                let standings = partition.groups.keys().map(|&group| {
                    (group, standing(LaneKey { partition: id, group }, sequence, &context))
                });
                QueryAnswer::Standings(exists.then(|| standings.collect()))
            }
            Query::SeekEffect(group, next) => {
                let (again, skipped) = partition.seek_effect(group, next);
                QueryAnswer::Effect(again, skipped)
            }
            Query::Repeat(origin, extras) => {
                repeat::answer(id, (origin, extras), context.state, context.now.unix_ms())
            }
            Query::Census(group) => QueryAnswer::Census(census(id.topic(), group, &context)),
            Query::Redrive(letters) => {
                return self.redrive(ticket, Redrive::new(id, letters), &[], context);
            }
            Query::Scheduled { .. } | Query::Cancel(_) => {
                unreachable!("the scheduler answers these")
            }
            Query::Confirm
            | Query::Commit(..)
            | Query::Begin(..)
            | Query::Committed(_)
            | Query::Truncate(_)
            | Query::Abandoned { .. } => {
                unreachable!("the shard itself answers these")
            }
            Query::Locate(_) => unreachable!("the driver answers this from the log's index"),
        }))
    }

    pub fn poll_read(&mut self) -> Option<Read> {
        self.reads.pop_front()
    }

    pub fn loaded(
        &mut self,
        ticket: u64,
        read: Read,
        result: ReadResult,
        context: QueryContext<'_>,
    ) -> Result<Reply, Refusal> {
        if self.interrupted.remove(&ticket) {
            return Err(context.proposal.err().unwrap_or(Refusal::Busy));
        }
        match (result, self.redrives.remove(&ticket)) {
            (Ok(batches), None) => {
                let partition = context.state.partitions.get(&read.partition);
                Ok(Reply::Now(page(partition, read.from, batches)))
            }
            (Ok(batches), Some(redrive)) if !batches.is_empty() => {
                self.redrive(ticket, redrive, &batches, context)
            }
            (Err(Some((first, last))), _) => Err(Refusal::Damaged(first, last)),
            _ => Err(Refusal::Busy),
        }
    }

    pub fn redrive_committed(&mut self, dlq: PartitionId, letter: u64) {
        self.redriver.committed(dlq, letter);
    }

    /// The copies that redrives made may never commit. One that went on would count them as done.
    pub fn step_down(&mut self) {
        self.interrupted.extend(std::mem::take(&mut self.redrives).into_keys());
        self.redriver = Redriver::default();
    }

    fn read(&mut self, ticket: u64, partition: PartitionId, from: u64) -> Reply {
        let purpose = Purpose::Query(ticket);
        self.reads.push_back(Read { partition, from, max_bytes: PAGE_BYTES, purpose });
        Reply::Reading
    }

    fn redrive(
        &mut self,
        ticket: u64,
        mut redrive: Redrive,
        batches: &[Batch],
        context: QueryContext<'_>,
    ) -> Result<Reply, Refusal> {
        match self.redriver.copy(&mut redrive, batches, context.state, context.proposal?) {
            None => Ok(Reply::OnCommit(redrive.answer())),
            Some((dlq, letter)) => {
                self.redrives.insert(ticket, redrive);
                Ok(self.read(ticket, dlq, letter))
            }
        }
    }
}

fn page(partition: Option<&Partition>, first: u64, batches: Vec<Batch>) -> QueryAnswer {
    let sequences = first..=batches.last().map_or(0, |batch| batch.header.last());
    let redriven =
        partition.into_iter().flat_map(|own| &own.redriven).filter(|at| sequences.contains(at));
    let last = partition.map_or(0, |partition| partition.last);
    let withdrawn = partition.map(|partition| partition.withdrawn(first, *sequences.end()));
    QueryAnswer::Page(Page {
        redriven: redriven.collect(),
        withdrawn: withdrawn.unwrap_or_default(),
        batches,
        first,
        last,
    })
}

fn census(
    topic: TopicId,
    group: GroupId,
    QueryContext { state, dispatcher, .. }: &QueryContext<'_>,
) -> Census {
    let mut census =
        Census { scheduled: state.schedule.count_for(topic, group), ..Census::default() };
    for id in state.partitions_of(topic) {
        let (partition, lane) =
            (&state.partitions[&id], dispatcher.lane(LaneKey { partition: id, group }));
        let ledger = lane.map(|lane| &lane.ledger).or(partition.groups.get(&group));
        let hidden = lane.map_or(0, Lane::hidden);
        census.visible +=
            ledger.map_or(0, |own| own.count_unsettled(0, partition.last)).saturating_sub(hidden);
        census.hidden += hidden;
    }
    census
}

fn standing(key: LaneKey, sequence: u64, context: &QueryContext<'_>) -> Standing {
    let partition = &context.state.partitions[&key.partition];
    let ledger = &partition.groups[&key.group];
    let elsewhere = partition.addressee(sequence).is_some_and(|group| group != key.group)
        || (ledger.is_inlet
            && sequence > partition.ack_floor
            && !partition.claimed.contains(sequence));
    let stage = match context.dispatcher.lane(key) {
        _ if ledger.passes_over(sequence)
            && partition.is_unread(sequence, |group| context.state.is_kafka_group(group)) =>
        {
            Stage::Unread
        }
        _ if ledger.passes_over(sequence) || elsewhere => Stage::NotAddressed,
        _ if ledger.dropped.contains(sequence) => Stage::Dropped,
        _ if ledger.dead_lettered.contains(sequence) => Stage::DeadLettered,
        _ if ledger.is_settled(sequence) => Stage::Acknowledged,
        Some(lane) => return lane.standing(sequence, context.now),
        None => {
            let lane = Lane::new(key, ledger.clone(), Default::default());
            return lane.standing(sequence, context.now);
        }
    };
    Standing { stage, attempts: 0, detail: None }
}
