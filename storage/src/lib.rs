//! The segmented direct-I/O log of one shard: Raft's log and the message store in one.
//!
//! [`Log`] starts no task and reads no clock, and reaches files only through [`disk::Disk`], so the
//! same code runs on io_uring and in the simulator. `docs/storage-format.md` describes the files.

mod audit;
mod checkpoint;
pub mod disk;
mod error;
mod format;
mod log;
mod pack;
mod read;
mod reclaim;
mod recovery;
mod remains;
mod replay;
mod scan;
mod segment;
mod snapshot;
mod streams;
mod times;
mod watch;
mod writer;

pub use error::{Damage, Error, Result};
pub use format::checkpoint::Terms;
pub use format::commit::{Ballot, Entry};
pub use format::{FORMAT, layout, parse_untrusted, record};
pub use log::{Log, OnDamage, Options};
pub use pack::{Pack, Packs};
pub use read::View;
pub use reclaim::Reclaim;
pub use recovery::Recovered;
pub use remains::{Remains, Run};
pub use streams::Range;
pub use times::Boundary;
