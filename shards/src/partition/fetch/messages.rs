//! Reading a partition's stored batches with no group, as Kafka's consumers do.

use mortarmq_storage::record::Batch;
use serde::{Deserialize, Serialize};

use crate::content::kafka::Converter;
use crate::model::{ConnectionId, PartitionId, RequestError};
use crate::partition::timelines::Forks;

/// A read of some of one shard's partitions.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fetch {
    /// Where the answer goes.
    pub connection: ConnectionId,
    /// Names the client that is sent the messages, if one is.
    pub client: Option<u64>,
    /// Each with the first sequence that is wanted, and about how many bytes at most.
    pub partitions: Vec<(PartitionId, u64, usize)>,
    /// About the most for all together. Those that come first are served first.
    pub max_bytes: usize,
}

/// What a fetch found in one partition.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Slice {
    /// The last sequence that has left the disk.
    pub trimmed: u64,
    /// The last sequence that is committed.
    pub last: u64,
    /// No record's timestamp is further than this past the wall time of its appending.
    pub time_lead_ms: u64,
    /// From the one that holds the sequence that was wanted, or the next that was not given up.
    #[serde(with = "crate::messages::batches")]
    pub batches: Vec<Batch>,
    /// How those are shown.
    pub converter: Converter,
    /// Where its timelines begin.
    pub forks: Forks,
}

/// One for each partition of a fetch.
pub type Slices = Vec<(PartitionId, Result<Slice, RequestError>)>;
