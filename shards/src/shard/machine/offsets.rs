//! The queries behind Kafka's offsets, most of which are answered once an entry is committed.

use super::Shard;
use crate::messages::{ReplyTo, ShardAnswer};
use crate::model::{PartitionId, RequestError};
use crate::partition::publish::Waiter;
use crate::partition::query::{Query, QueryAnswer};
use crate::shard::record::{ControlRecord, CursorKey};

impl Shard {
    pub(super) fn query_offsets(&mut self, reply_to: ReplyTo, id: PartitionId, query: Query) {
        let known = self.state.partitions.get(&id).ok_or(RequestError::UnknownTopic);
        // The catalog has a new group before its shards do.
        let is_early =
            matches!(query, Query::Commit(group, ..) if !self.state.is_kafka_group(group));
        let known = if is_early { Err(RequestError::UnknownGroup) } else { known };
        let partition = match self.leadership.commit_error().map_or(known, Err) {
            Ok(partition) => partition,
            Err(error) => {
                return self.out.answer(reply_to, Err(error));
            }
        };
        let (mut answer, mut generation) = (QueryAnswer::Done, None);
        self.proposal.record(match query {
            Query::Committed(group) => {
                let committed_offset = partition
                    .groups
                    .get(&group)
                    .and_then(|ack_state| ack_state.committed_offset.clone());
                let answer = QueryAnswer::CommittedOffset(id, committed_offset);
                return self.out.answer(reply_to, Ok(ShardAnswer::Query(answer)));
            }
            Query::DeleteOffset(group) => {
                Some(ControlRecord::Committed(CursorKey { partition: id, group }, None))
            }
            Query::Commit(group, committed_offset, committer) => {
                let cursor = CursorKey { partition: id, group };
                match self.commit_fences.pass(cursor, committer.generation, &self.state) {
                    Ok(record) => generation = record,
                    Err(error) => return self.out.answer(reply_to, Err(error)),
                }
                let committed_offset =
                    self.state.timelines.forks(id).correct(committed_offset, partition.last);
                let reading = self.fetches.readers.reading(
                    cursor,
                    (committer, &committed_offset),
                    &self.state,
                );
                if self.fetches.readers.began_late(cursor, &self.state) {
                    answer = QueryAnswer::BeganLate(id, group);
                }
                Some(ControlRecord::CommittedReading(cursor, committed_offset, reading))
            }
            Query::Begin(group, client) => {
                let cursor = CursorKey { partition: id, group };
                let start = self.fetches.readers.start_at_end(cursor, client);
                start.map(|start| ControlRecord::Began(cursor, start))
            }
            Query::Truncate(through) => {
                Some(ControlRecord::Expire(id, through.min(partition.last)))
            }
            // Any entry will do, and this record changes nothing.
            _ => {
                (!self.has_staged()).then_some(ControlRecord::LeaderEpoch(self.state.leader_epoch))
            }
        });
        self.proposal.record(generation);
        self.await_commit(Waiter::Ask(reply_to, ShardAnswer::Query(answer)));
    }
}
