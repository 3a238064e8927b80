//! A shard: a fixed set of partitions, their consumer groups, and one log.
//!
//! Applying an entry to its `state` reads no configuration, clock or disk. Every decision is already
//! in the entry, as a `record` whose `effects` are fixed, so replicas cannot differ.
//!
//! The `machine` joins the parts in [`crate::partition`], [`crate::groups`] and [`crate::queues`].
//! Each part owns its fields and is handed only the others that it needs. `replicated` joins the
//! machine to a Raft replica and a disk.
//!
//! | Part | Job |
//! |---|---|
//! | `leadership` | Whether the shard can commit, and if not, which error says why |
//! | `waitlist` | Messages that have to wait for a command or for disk space |
//! | `memory` | What each part holds of the executor's pool, and may hold |
//! | `upkeep` | Paces retention, compaction, repacking and scrubbing |

mod effects;
#[cfg(test)]
pub(crate) mod fixtures;
mod leadership;
mod machine;
mod memory;
mod outgoing;
mod record;
mod replicated;
mod state;
#[cfg(test)]
mod state_tests;
mod stored;
#[cfg(test)]
mod tests;
mod upkeep;
mod waitlist;

pub use self::leadership::Leadership;
pub use self::machine::Shard;
pub use self::outgoing::Outgoing;
pub use self::record::{Command, ControlRecord, CursorKey, GroupReading};
pub use self::replicated::ReplicatedShard;
pub use self::state::{Change, ShardGroup, ShardState, ShardTopic, Tally};
