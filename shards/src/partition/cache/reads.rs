//! What a shard asks of its log, and why.

use mortarmq_storage::Error;
use mortarmq_storage::record::StreamId;

use crate::messages::ReplyTo;
use crate::model::{BucketId, ConnectionId, PartitionId, RequestError, TopicId};
use crate::shard::CursorKey;

/// A read from the log, for the shard's driver to carry out.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    /// A partition's stream also stands for its compacted layers.
    pub stream: StreamId,
    pub from: u64,
    pub max_bytes: usize,
    pub purpose: Purpose,
}

impl Read {
    /// What a client is told if this read has failed.
    pub fn refusal<T>(result: &Result<T, Error>) -> RequestError {
        match result {
            Err(Error::Corrupt(damage)) if let Some(lost) = damage.items => {
                RequestError::Damaged(lost.first, lost.last)
            }
            _ => RequestError::Busy,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Cursor(CursorKey),
    /// A page of messages or a redrive, with who asked for it.
    Query(ReplyTo, PartitionId),
    /// The scheduler drains a bucket of this topic. The number is its count of step-downs when the
    /// read began.
    Drain(TopicId, BucketId, u64),
    /// The scheduler's search for this query.
    Search(ReplyTo, BucketId),
    /// This partition of a connection's fetch. Only this kind of read gets batches unconverted.
    Fetch(ConnectionId, usize),
}
