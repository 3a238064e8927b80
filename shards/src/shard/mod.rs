//! A shard: a fixed set of partitions, their consumer groups, and one log.
//!
//! [`Shard`] is a state machine made of the parts below. Each part owns its fields and is handed
//! only the others that it needs. [`ReplicatedShard`] joins it to a Raft replica and a disk.
//!
//! | Part | Job |
//! |---|---|
//! | `leadership` | Whether the shard can commit, and if not, which error says why |
//! | `waitlist` | Messages that have to wait for a command or for disk space |
//! | `intake` | Takes publishes in, and answers requests once they are committed |
//! | `quota` | Whether a topic that refuses when it is full has room |
//! | `proposal` | The next log entry, while it is being filled |
//! | `scheduler` | Keeps scheduled messages in buckets, and moves them on in time |
//! | `dispatch` | Hands messages to the members of groups |
//! | `cursor` | One group's leases and retries in one partition. Only `dispatch` and `cache` change it |
//! | `fetches` | Reads with no group, and who waits for more |
//! | `cache` | Batches in memory, and the reads that fetch the others |
//! | `queries` | An operator's questions about a partition, and redrives |
//! | `exclusive` | Whether anything but its queue has used a topic |
//! | `crate::groups` | Coordinates the Kafka groups of the shard's slots |
//! | `upkeep` | Retention, repacking and scrubbing |

mod cache;
mod cursor;
mod default_limits;
mod dispatch;
mod exclusive;
mod fetches;
mod figures;
#[cfg(test)]
mod fixtures;
mod intake;
mod leadership;
mod machine;
mod outgoing;
mod pieces;
mod proposal;
mod queries;
mod quota;
mod readers;
mod replicated;
mod salvage;
mod scheduler;
#[cfg(test)]
mod tests;
mod upkeep;
mod waitlist;

pub use self::machine::Shard;
pub use self::replicated::ReplicatedShard;
