//! Partitions, delivery, the catalog and their replication, and the executors that run them.
//!
//! Everything outside [`runtime`] is a state machine: mail and the time go in, effects come out.

mod admin;
mod clock;
mod driver;
pub mod fence;
pub mod forming;
pub mod health;
pub mod ids;
mod lane;
mod latency;
pub mod mail;
mod replica;
pub mod report;
pub mod runtime;
pub mod settings;
mod shard;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
mod state;
pub mod stored;
mod tasks;
pub mod time;

pub use stored::message;
pub use stored::peer::parse_untrusted;
