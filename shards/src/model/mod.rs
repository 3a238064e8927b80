//! Plain values that every folder shares: ids, errors, time, policy and access.

mod access;
pub(crate) mod clock;
mod error;
mod ids;
pub mod names;
mod policy;
mod route;
mod time;

pub use self::access::{Denied, Grant, Ownership, Principal};
pub use self::error::{Limit, RequestError};
pub(crate) use self::ids::{BucketId, LayerId, StreamKind};
pub use self::ids::{
    ConnectionId, DedupId, GroupId, GroupName, LEADER_EPOCH_SHIFT, MAX_PARTITIONS, MemberId,
    Origin, PartitionId, ShardId, TopicId,
};
pub(crate) use self::policy::BACKOFF_MAX_MS;
pub use self::policy::{MAX_SHARDS, Policy};
pub use self::route::Route;
pub use self::time::{Now, TICK_MS};
