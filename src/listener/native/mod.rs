//! The broker's side of the native protocol. The frames themselves are in `mortarmq::protocol`.
//!
//! [`NativeSession`] splits the input into requests, and hands each to the part that owns its
//! state.

mod consumer;
mod credit;
#[cfg(any(test, fuzzing))]
pub mod fixtures;
mod notices;
mod publisher;
mod pull;
mod read_pause;
mod replies;
mod session;
mod subscription;
#[cfg(test)]
mod tests;

pub use self::session::NativeSession;
