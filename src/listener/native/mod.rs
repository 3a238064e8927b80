//! The broker's side of the native protocol. The frames themselves are in `mortarmq::protocol`.
//!
//! [`NativeSession`] splits the input into requests, and hands each to the part that owns its
//! state.

mod call;
mod consumer;
mod credit;
mod dlq;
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

use mortarmq_shards::runtime::BoxedStream;

pub use self::session::NativeSession;
use super::session::traits::{Protocol, Transport};

/// The native protocol directly over TCP or TLS.
pub struct Native;

impl Protocol for Native {
    type Session = NativeSession;

    const NAME: &str = "native";

    const HAS_HANDSHAKE: bool = false;

    async fn handshake(&self, stream: BoxedStream) -> Option<Transport> {
        Some(Transport { stream, framing: None })
    }
}
