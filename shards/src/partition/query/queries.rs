//! Answers an operator's queries about a partition: its messages, their delivery status, and
//! redrives.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mortarmq_storage::record::Batch;

use super::messages::{Page, Query, QueryAnswer, Stage, Standing};
use super::redrive::{Redrive, Redriver};
use super::repeat;
use crate::messages::ReplyTo;
use crate::model::{GroupId, Now, PartitionId, RequestError, TopicId};
use crate::partition::cache::{Purpose, Read};
use crate::partition::deliver::{Cursor, Dispatcher, ReadResult};
use crate::partition::publish::Proposal;
use crate::partition::state::Partition;
use crate::queues::Census;
use crate::shard::{CursorKey, ShardState};

const PAGE_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Queries {
    reads: VecDeque<Read>,
    /// Those that wait for a read.
    redrives: BTreeMap<ReplyTo, Redrive>,
    /// Those that a step-down has ended.
    interrupted: BTreeSet<ReplyTo>,
    redriver: Redriver,
}

/// What a query may use of its shard.
pub struct QueryContext<'a> {
    pub state: &'a ShardState,
    pub dispatcher: &'a Dispatcher,
    /// Where a redrive's copies go, or why there can be none now.
    pub proposal: Result<&'a mut Proposal, RequestError>,
    pub now: Now,
}

/// What a query has come to.
pub enum QueryReply {
    Now(QueryAnswer),
    /// The answer is true once the next entry is committed.
    OnCommit(QueryAnswer),
    /// It goes on in [`Queries::loaded`].
    Reading,
}

impl Queries {
    pub fn begin(
        &mut self,
        reply_to: ReplyTo,
        id: PartitionId,
        query: Query,
        context: QueryContext<'_>,
    ) -> Result<QueryReply, RequestError> {
        let partition = context.state.partitions.get(&id).ok_or(RequestError::UnknownTopic)?;
        Ok(QueryReply::Now(match query {
            Query::Read(from) => match partition.readable_from(from) {
                Some(from) => return Ok(self.read(reply_to, id, from)),
                None => page(Some(partition), from, Vec::new()),
            },
            Query::Explain(sequence) => {
                let exists = (1..=partition.last).contains(&sequence);
                let standings = partition.groups.keys().map(|&group| {
                    (group, standing(CursorKey { partition: id, group }, sequence, &context))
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
                return self.redrive(reply_to, Redrive::new(id, letters), &[], context);
            }
            Query::Scheduled { .. }
            | Query::Cancel(_)
            | Query::Confirm
            | Query::Commit(..)
            | Query::DeleteOffset(_)
            | Query::Begin(..)
            | Query::Committed(_)
            | Query::Truncate(_)
            | Query::Abandoned { .. }
            | Query::Locate(_) => unreachable!("other parts answer these"),
        }))
    }

    pub fn poll_read(&mut self) -> Option<Read> {
        self.reads.pop_front()
    }

    pub fn loaded(
        &mut self,
        reply_to: ReplyTo,
        (partition, from): (PartitionId, u64),
        result: ReadResult,
        context: QueryContext<'_>,
    ) -> Result<QueryReply, RequestError> {
        if self.interrupted.remove(&reply_to) {
            return Err(context.proposal.err().unwrap_or(RequestError::Busy));
        }
        match (result, self.redrives.remove(&reply_to)) {
            (Ok(batches), None) => {
                let partition = context.state.partitions.get(&partition);
                Ok(QueryReply::Now(page(partition, from, batches)))
            }
            (Ok(batches), Some(redrive)) if !batches.is_empty() => {
                self.redrive(reply_to, redrive, &batches, context)
            }
            (Err(Some((first, last))), _) => Err(RequestError::Damaged(first, last)),
            _ => Err(RequestError::Busy),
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

    fn read(&mut self, reply_to: ReplyTo, partition: PartitionId, from: u64) -> QueryReply {
        let purpose = Purpose::Query(reply_to, partition);
        self.reads.push_back(Read {
            stream: partition.stream(),
            from,
            max_bytes: PAGE_BYTES,
            purpose,
        });
        QueryReply::Reading
    }

    fn redrive(
        &mut self,
        reply_to: ReplyTo,
        mut redrive: Redrive,
        batches: &[Batch],
        context: QueryContext<'_>,
    ) -> Result<QueryReply, RequestError> {
        match self.redriver.copy(&mut redrive, batches, context.state, context.proposal?) {
            None => Ok(QueryReply::OnCommit(redrive.answer())),
            Some((dlq, letter)) => {
                self.redrives.insert(reply_to, redrive);
                Ok(self.read(reply_to, dlq, letter))
            }
        }
    }
}

fn page(partition: Option<&Partition>, first: u64, batches: Vec<Batch>) -> QueryAnswer {
    let sequences = first..=batches.last().map_or(0, |batch| batch.header.last());
    let redriven = partition
        .into_iter()
        .flat_map(|partition| &partition.redriven)
        .filter(|at| sequences.contains(at));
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
        let (partition, cursor) =
            (&state.partitions[&id], dispatcher.cursor(CursorKey { partition: id, group }));
        let ack_state = cursor.map(|cursor| cursor.ack_state()).or(partition.groups.get(&group));
        let hidden = cursor.map_or(0, Cursor::hidden);
        census.visible += ack_state
            .map_or(0, |ack_state| ack_state.count_unsettled(0, partition.last))
            .saturating_sub(hidden);
        census.hidden += hidden;
    }
    census
}

fn standing(key: CursorKey, sequence: u64, context: &QueryContext<'_>) -> Standing {
    let partition = &context.state.partitions[&key.partition];
    let ack_state = &partition.groups[&key.group];
    let elsewhere = partition.addressee(sequence).is_some_and(|group| group != key.group)
        || (ack_state.is_dlq_subscription
            && sequence > partition.ack_floor
            && !partition.claimed.contains(sequence));
    let stage = match context.dispatcher.cursor(key) {
        _ if ack_state.passes_over(sequence)
            && partition.is_unread(sequence, |group| context.state.is_kafka_group(group)) =>
        {
            Stage::Unread
        }
        _ if ack_state.passes_over(sequence) || elsewhere => Stage::NotAddressed,
        _ if ack_state.dropped.contains(sequence) => Stage::Dropped,
        _ if ack_state.dead_lettered.contains(sequence) => Stage::DeadLettered,
        _ if ack_state.is_settled(sequence) => Stage::Acknowledged,
        Some(cursor) => return cursor.standing(sequence, context.now),
        None => {
            let cursor = Cursor::new(key, ack_state.clone(), Default::default());
            return cursor.standing(sequence, context.now);
        }
    };
    Standing { stage, attempts: 0, detail: None }
}
