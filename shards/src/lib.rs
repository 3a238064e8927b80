//! Partitions, delivery, the catalog and their replication, and the executors that run them.
//!
//! The modules are listed from the bottom up, and each imports only those before it. Everything
//! below [`runtime`] is a state machine: mail and the time go in, effects come out.

pub mod model;

pub mod content;

mod state;

pub mod stored;

pub use mortarmq_storage::FORMAT;

pub mod mail;

mod replica;

mod shard;

mod controller;

mod relay;

mod founding;

pub mod runtime;

#[cfg(any(test, feature = "sim"))]
pub mod sim;

#[doc(hidden)]
pub use self::relay::parse_untrusted as parse_untrusted_mail;
