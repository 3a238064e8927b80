//! Partitions, delivery, the catalog and their replication, and the executors that run them.
//!
//! The modules are listed from the bottom up, and each imports only those before it. The
//! exception is [`groups`], which has its own files at each level. Everything below [`runtime`] is a
//! state machine: messages and the time go in, effects come out.

pub mod model;

pub mod content;

pub mod groups;

mod state;

pub mod stored;

pub use mortarmq_storage::FORMAT;

pub mod messages;

mod replica;

mod shard;

mod controller;

mod rpc;

mod new_cluster;

#[expect(clippy::disallowed_types, reason = "it gives the state machines the time")]
pub mod runtime;

#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod sim;

#[doc(hidden)]
pub use self::rpc::parse_untrusted as parse_untrusted_message;
