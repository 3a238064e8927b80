//! The broker's side of Amazon SQS's JSON protocol.
//!
//! [`SqsSession`] gives hyper the connection's bytes. `http` checks who sent each request and reads
//! it, and a function in `calls` answers it. Those reach the shards through a port.

mod access;
mod attributes;
mod calls;
mod fault;
#[cfg(any(test, fuzzing))]
pub mod fixtures;
mod gather;
mod handle;
mod http;
mod json;
mod letter;
mod message;
mod mover;
mod names;
mod pipe;
mod queue;
mod session;
#[cfg(test)]
mod tests;
mod writes;

pub use self::mover::move_messages;
pub use self::session::SqsSession;
