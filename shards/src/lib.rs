//! Partitions, delivery, the catalog and their replication, and the executors that run them.
//!
//! Each folder is named for something that the broker does, and holds its values, messages, state
//! and bytes. `shard` and `controller` join those into the two kinds of state machine: messages and
//! the time go in, effects come out. Only [`runtime`] and [`backup`] do I/O.

#![allow(
    missing_docs,
    reason = "only the broker uses this crate, so a plain name needs no comment"
)]

pub mod backup;
pub mod catalog;
pub mod cluster;
pub mod content;
mod controller;
pub mod groups;
pub mod memory;
pub mod messages;
pub mod model;
pub mod partition;
pub mod queues;
mod replication;
pub mod reports;
mod rpc;
#[expect(clippy::disallowed_types, reason = "it gives the state machines the time")]
pub mod runtime;
mod shard;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod sim;
pub mod stored;

pub use mortarmq_storage::FORMAT;

#[doc(hidden)]
pub use self::{
    replication::parse_untrusted as parse_untrusted_packet,
    rpc::parse_untrusted as parse_untrusted_message,
};
