//! Plain values that every layer shares. Nothing here knows of a log, of mail or of a peer.

mod access;
mod ages;
pub mod bootstrap;
pub(crate) mod clock;
mod compaction;
mod election;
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
mod error;
pub mod report;
mod route;
mod rules;
mod scale;
mod configuration;
mod time;

pub use self::access::{Denied, Grant, Ownership, Principal};
pub use self::ages::{AGE_IS_DEFAULT, DEFAULT_AGE_MS, DefaultAge};
pub use self::compaction::{Cleanup, Lags};
pub(crate) use self::election::ElectionPolicy;
pub use self::forks::Forks;
pub use self::health::{Health, Reach, Reason, Role, Tier};
pub use self::ids::{
    ConnectionId, DedupId, LEADER_EPOCH_SHIFT, GroupId, GroupName, MAX_PARTITIONS, MemberId, Origin,
    PartitionId, ShardId, TopicId,
};
pub use self::keys::{Hashes, KeyEvent, Keys, Misplaced, Side};
pub(crate) use self::latency::Estimator;
pub use self::members::{Member, MemberPhase, Members, Order};
pub(crate) use self::policy::BACKOFF_MAX_MS;
pub use self::policy::{MAX_SHARDS, Policy};
pub use self::queue::QueueName;
pub use self::error::{Limit, RequestError};
pub use self::route::Route;
pub use self::rules::{
    CommittedOffset, Failure, GroupRules, LimitsChange, Properties, RulesChange, Seek, Start, TopicLimits,
    Tries, WhenFull, Window,
};
pub(crate) use self::configuration::{GroupStatus, Configuration};
pub use self::time::{Now, TICK_MS};

pub use self::map::{Heartbeat, Lead, Map};
pub use self::scale::{ReplicaAssignment, ReplicaAssignments, Scale, ScaleChange};
