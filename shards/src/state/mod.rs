//! What is replicated: each shard's state, and the catalog.
//!
//! Applying an entry reads no configuration, clock or disk. Every decision is already in the entry,
//! so replicas cannot differ.

mod ack_state;
pub mod catalog;
mod catalog_queues;
mod dedup;
mod dlq_subscriptions;
mod dlqs;
mod ids;
mod layers;
mod letters;
mod partition;
mod producer_states;
mod producers;
mod queue_records;
mod queues;
mod ranges;
mod record;
mod runs;
mod schedule;
mod scheduled_seqs;
mod shard;
#[cfg(test)]
mod tests;
mod timelines;
mod unread;

pub use self::ack_state::AckState;
pub use self::dedup::{DedupWindow, Lookup};
pub use self::ids::{DedupIds, Receipt};
pub use self::layers::{Layer, Layers, Stack, Step};
pub use self::letters::Letters;
pub use self::partition::{Fate, Partition};
pub use self::producer_states::ProducerState;
pub use self::producers::{Footprint, Producers};
pub use self::queues::{Queues, Tombstone};
pub use self::ranges::Ranges;
pub use self::record::{Command, ControlRecord, CursorKey, GroupReading};
pub use self::runs::{Run, RunStack};
pub use self::schedule::{Bucket, Purge, Schedule, Slot};
pub use self::scheduled_seqs::ScheduledSeqs;
pub use self::shard::{Change, Group, ShardState, Tally, Topic};
pub use self::timelines::{Timeline, Timelines};
