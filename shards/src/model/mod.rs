//! Plain values that every layer shares. Nothing here knows of logs, messages between state
//! machines, or peers.

mod access;
mod ages;
mod assignments;
pub mod bootstrap;
pub(crate) mod clock;
mod compaction;
mod configuration;
mod election;
mod error;
mod forks;
mod health;
mod ids;
mod keys;
mod latency;
mod map;
mod members;
pub mod names;
pub(crate) mod placement;
mod policy;
mod queue;
pub mod report;
mod route;
mod rules;
mod scale;
pub mod settings;
mod time;

pub use self::access::{Denied, Grant, Ownership, Principal};
pub use self::ages::{AGE_IS_DEFAULT, DEFAULT_AGE_MS, DefaultAge};
pub use self::compaction::{Cleanup, Lags};
pub(crate) use self::configuration::{Configuration, GroupStatus};
pub(crate) use self::election::ElectionPolicy;
pub use self::error::{Limit, RequestError};
pub use self::forks::Forks;
pub use self::health::{Health, Reason, Role, Tier};
pub(crate) use self::ids::{BucketId, LayerId, StreamKind};
pub use self::ids::{
    ConnectionId, DedupId, GroupId, GroupName, LEADER_EPOCH_SHIFT, MAX_PARTITIONS, MemberId,
    Origin, PartitionId, ShardId, TopicId,
};
pub use self::keys::{Hashes, KeyEvent, Keys, Misplaced, Side};
pub(crate) use self::latency::Estimator;
pub use self::members::{Member, Members, Order};
pub(crate) use self::policy::BACKOFF_MAX_MS;
pub use self::policy::{MAX_SHARDS, Policy};
pub use self::queue::QueueName;
pub use self::route::Route;
pub use self::rules::{
    CommittedOffset, Failure, GroupKind, GroupRules, Properties, RulesChange, Seek, Start, Tries,
    Window,
};
pub use self::settings::{LimitsChange, TopicLimits, WhenFull};
pub use self::time::{Now, TICK_MS};

pub use self::map::{Heartbeat, Lead, Map};
pub use self::scale::{MemberPhase, ReplicaAssignment, ReplicaAssignments, Scale, ScaleChange};
