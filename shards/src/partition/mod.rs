//! A partition, and a folder for each thing that is done with its messages.
//!
//! `state` is what is replicated of it, `timelines` says where its sequences were used again,
//! `pieces` finds its batches in the log, and `cache` keeps them in memory.

mod cache;
pub mod compact;
pub(crate) mod dedup;
pub mod deliver;
pub mod fetch;
mod pieces;
pub mod publish;
pub mod query;
mod ranges;
pub mod retain;
pub(crate) mod schedule;
mod state;
mod timelines;

pub(crate) use self::cache::{Purpose, Read, SweepId, SweepResult, SweepingCursors, Sweeps};
pub(crate) use self::pieces::Pieces;
pub(crate) use self::ranges::Ranges;
pub(crate) use self::state::{Fate, Partition, within};
pub use self::timelines::Forks;
pub(crate) use self::timelines::Timelines;
