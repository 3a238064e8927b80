//! Queues: shared groups that connections take from without joining them, as SQS's clients do.
//!
//! This folder has what they add to the catalog and to a shard's state. Their messages are handed out
//! like any group's, in `partition::deliver`.

mod catalog;
mod dlq_subscriptions;
mod exclusive;
mod letters;
mod messages;
mod name;
mod records;
mod state;

pub(crate) use self::exclusive::Exclusive;
pub use self::messages::{Census, MADE_FOR_QUEUE, QueueChange, QueueRequest, Take, Taken};
pub use self::name::QueueName;
pub(crate) use self::state::Queues;
