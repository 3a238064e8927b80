//! The simulator's clients, and the listeners that serve them. The clients speak bytes to the real
//! sessions, each under a token of its own. The nodes, their faults and the checks of what they
//! store are in `mortarmq_shards::sim`.

// A cluster, and a connection to it in each protocol.
pub mod cluster;
mod host;
pub mod kafka;
pub mod native;
mod socket;
pub mod sqs;

// What the clients do.
mod consumer;
mod operator;
mod poller;
mod producer;
mod streamer;

mod census;
mod restarts;
mod seeds;

pub use self::socket::Lost;
