//! What connections, shards and the controller say to each other.
//!
//! Messages from one sender to one receiver arrive in the order sent. Within a node none is
//! dropped. Across nodes they can be, and the RPC client then answers each in-flight request
//! itself.
//!
//! Their bytes between nodes are derived, and go by position: add a variant last.

mod ask;
mod connection;
mod control;
pub(crate) mod driver;
pub(crate) mod internal;
pub(crate) mod remote;
mod wire;

pub use self::ask::{ReplyTo, ShardAnswer, ShardRequest};
pub use self::connection::{Disconnect, Event, ToConnection, ToController, ToShard};
pub(crate) use self::control::{
    Assignment, ControllerMessage, Figures, FromReplica, FromShard, Inventory, NodeStatus, Rest,
    Scope, ShardMessage, ShardStatus, SnapshotMessage, Subscriber, TopicFigures,
};
pub(crate) use self::wire::{batches, bulk, parse_batch};
