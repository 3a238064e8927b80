//! The broker's side of Kafka's protocol.
//!
//! [`KafkaSession`] splits the input into requests. Produce requests overlap, and `receipts` keeps
//! their answers in order. Any other request runs alone, as an async function in `apis` that
//! reaches the shards and the controller through a `port`.

mod apis;
pub mod codec;
mod decompress;
mod epochs;
pub mod fault;
#[cfg(any(test, fuzzing))]
pub mod fixtures;
mod output;
mod partitions;
mod produce;
mod receipts;
pub mod request;
mod sasl;
mod session;
#[cfg(test)]
mod tests;

pub use self::session::KafkaSession;
