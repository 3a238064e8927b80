//! The segmented direct-I/O log of one shard: Raft's log and the message store in one.
//!
//! [`Log`] starts no task and reads no clock, and reaches files only through [`disk::Disk`], so the
//! same code runs on io_uring and in the simulator. `docs/storage-format.md` describes the files.
//! The modules are listed from the bottom up, and each imports only those before it.

#![allow(
    missing_docs,
    reason = "only the broker uses this crate, so a plain name needs no comment"
)]

mod ids;

mod ranges;

mod error;

pub mod disk;

mod format;

mod log;

pub use error::{Damage, Error, Result};
pub use format::checkpoint::{Run, Terms};
pub use format::commit::{Entry, HardState};
pub use format::{FORMAT, layout, parse_untrusted, record};
pub use log::{
    Boundary, Log, OnDamage, Options, Pack, Packs, Reclaim, Recovered, Remains, Sweep, Swept, View,
};
pub use ranges::Range;
