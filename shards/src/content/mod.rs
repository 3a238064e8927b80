//! The bytes of messages, inside the log's batches. Like those of [`crate::stored`], they belong to
//! a format.

pub mod kafka;
pub mod message;
pub mod sparse;
pub mod sqs;
