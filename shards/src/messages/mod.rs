//! What connections, shards and the controller say to each other.
//!
//! Messages from one sender to one receiver arrive in the order sent. Within a node none is
//! dropped. Across nodes they can be, and the RPC client then answers each in-flight request
//! itself.
//!
//! Their bytes between nodes are derived, and go by position: add a variant last.

mod admin;
mod ask;
mod cluster;
mod connection;
mod control;
mod delivery;
pub(crate) mod driver;
mod fence;
pub(crate) mod fence_table;
mod fetch;
pub(crate) mod internal;
mod owners;
mod query;
mod queues;
pub(crate) mod remote;
mod requests;
mod snapshot;
mod wire;

pub use admin::{AdminAnswer, AdminRequest, Definition, Joined};
pub use ask::{ReplyTo, ShardAnswer, ShardRequest};
pub use cluster::{BackupRequest, ClusterStatus, MemberStatus, Wait};
pub use connection::{Disconnect, Event, ToConnection, ToController, ToShard};
pub use delivery::{CreditGrant, Next, Notice, NoticeKind, Run};
pub use fence::Fence;
pub use fetch::{Fetch, Slice, Slices};
pub use owners::OwnerRequest;
pub use query::{Committer, Page, Query, QueryAnswer, Rank, Scheduled, Stage, Standing};
pub use queues::{Census, MADE_FOR_QUEUE, QueueChange, QueueRequest, Take, Taken};
pub use requests::{AckKind, Disposition, Extras, Op, Outcome, Publish, Requests};

pub use crate::state::catalog::{Catalog, Group, GroupKey, Topic};
pub use snapshot::CatalogSnapshot;
