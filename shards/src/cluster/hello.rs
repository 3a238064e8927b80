//! The bytes with which one node introduces itself to another.

use serde::{Deserialize, Serialize};

use super::bootstrap::Phase;
use super::members::Members;

/// What a node says of itself in a handshake.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub from: u64,
    /// The node that is being called, or 0 in a reply.
    pub to: u64,
    pub voters: Vec<u64>,
    pub phase: Phase,
    pub release: Release,
    pub process: Process,
    pub lineage: Lineage,
}

/// What a node knows of its cluster's nodes, now and before.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    /// The newest member list that it has heard of.
    pub members: Option<Members>,
    /// The clusters that this one was forced out of.
    pub former_clusters: Vec<u64>,
}

/// Tells two processes that have the same node id apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Chosen at random at each start.
    pub id: u64,
    /// In a reply: a process other than the caller answers at the caller's address.
    pub sees_duplicate: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub version: String,
}

impl Release {
    pub fn own() -> Self {
        Self { version: env!("CARGO_PKG_VERSION").to_owned() }
    }
}
