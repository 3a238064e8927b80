//! The general request to a shard, and the address that every answer goes to.
//!
//! To add a request, add a variant to [`ShardRequest`] and one to [`ShardAnswer`], handle it in the
//! shard's `ask`, and call `Port::ask_shard`. If the leader is lost first, the router answers it
//! with an error, whatever it is.

use serde::{Deserialize, Serialize};

use crate::groups::messages::{GroupAnswer, GroupRequest};
use crate::model::{ConnectionId, PartitionId};
use crate::partition::query::{Query, QueryAnswer};

/// Names a request: who sent it, and which of theirs it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReplyTo {
    pub connection: ConnectionId,
    /// No other unanswered request of the sender has it. A connection chooses one below 2^48, and
    /// the router numbers the requests that come without one.
    pub correlation_id: u64,
}

impl ReplyTo {
    /// The correlation id of a message that is neither a request nor an answer.
    pub(crate) const NO_ID: u64 = 0;
    /// A connection has one request out to the controller at most, so one id serves for all.
    pub(crate) const ADMIN_ID: u64 = u64::MAX;

    pub(crate) fn new(connection: ConnectionId, correlation_id: u64) -> Self {
        Self { connection, correlation_id }
    }
}

/// A request to a shard's leader, which may take as long as it likes to answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum ShardRequest {
    /// Answered with [`ShardAnswer::Query`].
    Query(PartitionId, Query),
    /// For the coordinator of a Kafka group. Answered with [`ShardAnswer::Group`].
    Group(GroupRequest),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ShardAnswer {
    Query(QueryAnswer),
    Group(GroupAnswer),
}
