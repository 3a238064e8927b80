//! One node's part in a Raft group: raft-rs, joined to a log and a state machine.
//!
//! [`Replica`] is the whole. Every other file is one of its parts, or a value that they share.

mod appends;
mod checkpoints;
mod configuration;
mod copy;
mod disk_fit;
mod election;
mod fetch_server;
mod fetcher;
#[cfg(test)]
pub(crate) mod fixtures;
mod followers;
mod log_repair;
mod machine;
mod node;
mod offer;
mod open;
mod options;
mod pace;
mod packet;
mod recovery;
mod rejoin;
mod repair;
mod replica;
mod snapshot;
mod store;
mod tasks;
#[cfg(test)]
mod tests;
mod voters;

pub(crate) use self::election::ElectionPolicy;
pub(crate) use self::machine::{Machine, replay, unknown_state};
pub(crate) use self::offer::page;
pub(crate) use self::open::{create_log, found_log, open_or_set_aside};
pub(crate) use self::options::{ReplicaOptions, SALVAGE_TERMS};
pub use self::packet::parse_untrusted;
pub(crate) use self::packet::{
    BadFrame, CatalogLease, Following, MAX_FRAME_BYTES, NodeProgress, Packet, PeerMessage, Room,
};
#[cfg(test)]
pub(crate) use self::packet::{Holdings, PinnedHead, RaftMessage, Want};
pub(crate) use self::replica::{Replica, STALLED_MS};
pub(crate) use self::tasks::{Background, Task, Tasks};
pub(crate) use self::voters::{Configuration, GroupStatus};
