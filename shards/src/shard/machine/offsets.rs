//! The queries behind Kafka's offsets, most of which are answered once an entry is committed.

use super::Shard;
use crate::mail::internal::FromShard;
use crate::mail::{Query, QueryAnswer};
use crate::model::{PartitionId, Refusal};
use crate::shard::intake::Waiter;
use crate::state::{ControlRecord, LaneKey};

impl Shard {
    pub(super) fn query_offsets(&mut self, ticket: u64, id: PartitionId, query: Query) {
        let known = self.state.partitions.get(&id).ok_or(Refusal::UnknownTopic);
        // The catalog has a new group before its shards do.
        let is_early =
            matches!(query, Query::Commit(group, ..) if !self.state.is_kafka_group(group));
        let known = if is_early { Err(Refusal::UnknownGroup) } else { known };
        let partition = match self.leadership.commit_refusal().map_or(known, Err) {
            Ok(partition) => partition,
            Err(refusal) => {
                return self.out.tell_controller(FromShard::QueryResult(ticket, Err(refusal)));
            }
        };
        let mut answer = QueryAnswer::Done;
        self.proposal.record(match query {
            Query::Committed(group) => {
                let bookmark = partition.groups.get(&group).and_then(|own| own.bookmark.clone());
                let answer = QueryAnswer::Bookmark(id, bookmark);
                return self.out.tell_controller(FromShard::QueryResult(ticket, Ok(answer)));
            }
            Query::Commit(group, None, _) => {
                Some(ControlRecord::Committed(LaneKey { partition: id, group }, None))
            }
            Query::Commit(group, Some(bookmark), committer) => {
                let lane = LaneKey { partition: id, group };
                let bookmark = self.state.timelines.forks(id).correct(bookmark, partition.last);
                let reading =
                    self.fetches.readers.reading(lane, (committer, &bookmark), &self.state);
                if self.fetches.readers.began_late(lane, &self.state) {
                    answer = QueryAnswer::BeganLate(id, group);
                }
                Some(ControlRecord::CommittedReading(lane, bookmark, reading))
            }
            Query::Begin(group, client) => {
                let lane = LaneKey { partition: id, group };
                let start = self.fetches.readers.start_at_end(lane, client);
                start.map(|start| ControlRecord::Began(lane, start))
            }
            Query::Truncate(through) => {
                Some(ControlRecord::Expire(id, through.min(partition.last)))
            }
            // Any entry will do, and this record changes nothing.
            _ => (!self.has_staged()).then_some(ControlRecord::Era(self.state.era)),
        });
        self.await_commit(Waiter::Query(ticket, answer));
    }
}
