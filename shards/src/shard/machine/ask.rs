//! Passes each general request to the part of the shard that answers it.

use super::Shard;
use crate::messages::{ReplyTo, ShardAnswer, ShardRequest};
use crate::model::{PartitionId, RequestError};
use crate::partition::deliver::CommittedOffset;
use crate::partition::publish::Waiter;
use crate::partition::query::{Committer, Query, QueryAnswer, QueryReply, lookups};
use crate::shard::record::{ControlRecord, CursorKey};

impl Shard {
    /// Each request gets one `self.out.answer`, now or later.
    pub(super) fn ask(&mut self, reply_to: ReplyTo, request: ShardRequest) {
        match request {
            ShardRequest::Group(request) => match self.leadership.commit_error() {
                Some(error) => self.out.answer(reply_to, Err(error)),
                None => self.coordinator.ask(reply_to, request, self.now.ms()),
            },
            ShardRequest::Query(partition, query) => {
                let reply = self.query(reply_to, partition, query);
                self.answer_query(reply_to, reply);
            }
        }
    }

    pub(super) fn answer_query(&mut self, to: ReplyTo, reply: Result<QueryReply, RequestError>) {
        match reply {
            Ok(QueryReply::Now(answer)) => self.out.answer(to, Ok(ShardAnswer::Query(answer))),
            Ok(QueryReply::OnCommit(answer)) => {
                self.await_commit(Waiter::Ask(to, ShardAnswer::Query(answer)))
            }
            Ok(QueryReply::Reading) => {}
            Err(error) => self.out.answer(to, Err(error)),
        }
    }

    fn query(
        &mut self,
        reply_to: ReplyTo,
        id: PartitionId,
        query: Query,
    ) -> Result<QueryReply, RequestError> {
        let (state, dispatcher, now) = (&self.state, &self.dispatcher, self.now);
        let cursor = |group| CursorKey { partition: id, group };
        let partition = state.partitions.get(&id).ok_or(RequestError::UnknownTopic);
        // Only a leader takes the queries that write, or whose answers have to be up to date.
        let serving = self.leadership.commit_error().map_or(Ok(()), Err);
        Ok(match query {
            Query::Read(from) => self.queries.read_page(reply_to, id, partition?, from),
            Query::Locate(_) => unreachable!("the driver answers this from the log's index"),
            Query::Explain(sequence) => {
                QueryReply::Now(lookups::explain(id, sequence, state, dispatcher, now)?)
            }
            Query::SeekEffect(group, next) => {
                let (again, skipped) = partition?.seek_effect(group, next);
                QueryReply::Now(QueryAnswer::Effect(again, skipped))
            }
            Query::Repeat(origin, extras) => {
                QueryReply::Now(lookups::repeat(id, origin, extras, state, now.unix_ms())?)
            }
            Query::Census(group) => {
                partition?;
                QueryReply::Now(lookups::census(id.topic(), group, state, dispatcher))
            }
            Query::Redrive(letters) => {
                partition.and(self.may_redrive(id))?;
                self.queries.begin_redrive(reply_to, id, letters, state, &mut self.proposal)
            }
            Query::Scheduled { .. } | Query::Cancel(_) => {
                serving?;
                self.scheduler.search(reply_to, id.topic(), query, self.out.shard(), self.ahead_us);
                QueryReply::Reading
            }
            Query::Confirm => {
                serving.and(partition)?;
                self.confirm_leadership();
                QueryReply::OnCommit(QueryAnswer::Done)
            }
            Query::Commit(group, offset, committer) => {
                serving?;
                QueryReply::OnCommit(self.commit_offset(cursor(group), offset, committer)?)
            }
            Query::Committed(group) => {
                let ack_state = serving.and(partition)?.groups.get(&group);
                let offset = ack_state.and_then(|ack_state| ack_state.committed_offset.clone());
                QueryReply::Now(QueryAnswer::CommittedOffset(id, offset))
            }
            Query::DeleteOffset(group) => {
                serving.and(partition)?;
                self.proposal.record([ControlRecord::Committed(cursor(group), None)]);
                QueryReply::OnCommit(QueryAnswer::Done)
            }
            Query::Begin(group, client) => {
                serving.and(partition)?;
                let start = self.fetches.readers.start_at_end(cursor(group), client);
                self.proposal.record(start.map(|start| ControlRecord::Began(cursor(group), start)));
                QueryReply::OnCommit(QueryAnswer::Done)
            }
            Query::Truncate(through) => {
                let last = serving.and(partition)?.last;
                self.proposal.record([ControlRecord::Expire(id, through.min(last))]);
                QueryReply::OnCommit(QueryAnswer::Done)
            }
            Query::Abandoned { closes } => {
                serving?;
                let is_abandoned = self.exclusive.is_abandoned(id.topic(), state);
                if is_abandoned && closes {
                    self.exclusive.close(id.topic(), now.ms());
                    self.confirm_leadership();
                }
                QueryReply::OnCommit(QueryAnswer::Abandoned(is_abandoned))
            }
        })
    }

    /// Makes sure of a next entry, whose commit proves that no other leader has served since.
    fn confirm_leadership(&mut self) {
        if !self.has_staged() {
            // This record changes nothing.
            self.proposal.record([ControlRecord::LeaderEpoch(self.state.leader_epoch)]);
        }
    }

    /// A redrive cannot be staged behind a command for its topic. That could delete the partition, or
    /// create a group that would see the copy before it is addressed to another.
    pub(super) fn may_redrive(&self, dlq: PartitionId) -> Result<(), RequestError> {
        let is_unsettled = self.waitlist.is_unsettled(dlq.topic(), self.state.serial);
        match self.leadership.write_error() {
            Some(error) => Err(error),
            None if is_unsettled || self.leadership.at_watermark => Err(RequestError::Busy),
            None => self.quotas.check(self.state.source_of(dlq).topic()),
        }
    }

    fn commit_offset(
        &mut self,
        cursor: CursorKey,
        offset: CommittedOffset,
        committer: Committer,
    ) -> Result<QueryAnswer, RequestError> {
        let (state, readers) = (&self.state, &mut self.fetches.readers);
        // The catalog has a new group before its shards do.
        if !state.is_kafka_group(cursor.group) {
            return Err(RequestError::UnknownGroup);
        }
        let last = state.last_of(cursor.partition).ok_or(RequestError::UnknownTopic)?;
        if !self.offset_budget.admits(cursor, &offset, state) {
            return Ok(QueryAnswer::NoRoom(cursor.partition));
        }
        let generation = self.commit_fences.pass(cursor, committer.generation, state)?;
        let offset = state.timelines.forks(cursor.partition).correct(offset, last);
        let reading = readers.reading(cursor, committer, &offset, state);
        self.proposal.record([ControlRecord::CommittedReading(cursor, offset, reading)]);
        self.proposal.record(generation);
        Ok(match readers.began_late(cursor, state) {
            true => QueryAnswer::BeganLate(cursor.partition, cursor.group),
            false => QueryAnswer::Done,
        })
    }
}
