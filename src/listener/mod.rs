//! The client listeners, which run on the shard executors.
//!
//! [`session`] and [`tasks`] are what every protocol needs. Each protocol has a folder of its own,
//! which implements [`session::Session`]. The node binds a socket for it.

pub mod session;

#[expect(clippy::disallowed_types, reason = "it gives the sessions the time")]
mod tasks;

#[cfg(any(test, fuzzing))]
mod mock_node;

mod native;

mod websocket;

pub mod kafka;

mod sqs;

pub use self::kafka::KafkaSession;
#[cfg(fuzzing)]
pub use self::kafka::fixtures::exchange as exchange_kafka;
pub use self::native::NativeSession;
#[cfg(test)]
pub use self::native::fixtures::{run_handler, shared as sample_shared};
pub use self::session::keys::stored as stored_keys;
pub use self::session::{ConnectionTable, Port, Shared, for_each_shard};
#[cfg(fuzzing)]
pub use self::sqs::fixtures::exchange as exchange_sqs;
pub use self::sqs::{SqsSession, move_messages};
pub use self::tasks::{AcceptLoops, Executor, Protocol, run_errand};
