//! Passes each general request to the part of the shard that answers it.

use super::Shard;
use crate::messages::{ReplyTo, ShardRequest};
use crate::model::PartitionId;
use crate::partition::query::Query;

impl Shard {
    /// Each request gets one `self.out.answer`, now or later.
    pub(super) fn ask(&mut self, reply_to: ReplyTo, request: ShardRequest) {
        match request {
            ShardRequest::Group(request) => self.ask_coordinator(reply_to, request),
            ShardRequest::Query(partition, query) => self.begin_query(reply_to, partition, query),
        }
    }

    fn begin_query(&mut self, reply_to: ReplyTo, partition: PartitionId, query: Query) {
        match query {
            Query::Scheduled { .. } | Query::Cancel(_) => match self.leadership.commit_error() {
                Some(error) => self.out.answer(reply_to, Err(error)),
                None => {
                    let (topic, shard) = (partition.topic(), self.out.shard());
                    self.scheduler.search(reply_to, topic, query, shard, self.ahead_us)
                }
            },
            Query::Confirm
            | Query::Commit(..)
            | Query::DeleteOffset(_)
            | Query::Begin(..)
            | Query::Committed(_)
            | Query::Truncate(_) => self.query_offsets(reply_to, partition, query),
            Query::Abandoned { closes } => {
                self.query_abandoned(reply_to, partition.topic(), closes)
            }
            Query::Read(_)
            | Query::Explain(_)
            | Query::SeekEffect(..)
            | Query::Redrive(_)
            | Query::Repeat(..)
            | Query::Census(_) => self.query(reply_to, partition, |queries, shard| {
                queries.begin(reply_to, partition, query, shard)
            }),
            Query::Locate(_) => unreachable!("the driver answers this from the log's index"),
        }
    }
}
