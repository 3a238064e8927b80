//! The bytes with which one node introduces itself to another.

use bytes::Bytes;
use mortarmq_storage::layout;

use super::{decode, encode};
use crate::model::bootstrap::{Identity, Phase};
use crate::model::{Level, Members};

/// What a node says of itself in a handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub from: u64,
    /// 0 from an answerer.
    pub to: u64,
    pub voters: Vec<u64>,
    pub phase: Phase,
    pub release: Release,
    pub process: Process,
    /// Empty below level 2.
    pub lineage: Lineage,
}

/// What a node knows of its cluster's nodes, now and before.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    /// The newest list that it has heard of.
    pub members: Option<Members>,
    /// The clusters that this one was forced out of.
    pub former_clusters: Vec<u64>,
}

/// Tells two processes that have the same node id apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Process {
    /// Chosen at random at each start. The first release has none, which reads as 0.
    pub id: u64,
    /// From an answerer: another process than the caller answers at the caller's address.
    pub sees_duplicate: bool,
}

/// What a node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    pub version: String,
    /// The highest level that it knows.
    pub known: Level,
    /// The level of its stamp.
    pub stamped: Level,
}

/// The first release, which says nothing of itself.
impl Default for Release {
    fn default() -> Self {
        Self { version: "0.1.0".to_owned(), known: Level::FIRST, stamped: Level::FIRST }
    }
}

impl Release {
    /// This one.
    pub fn own(stamped: Level) -> Self {
        Self { version: env!("CARGO_PKG_VERSION").to_owned(), known: Level::KNOWN, stamped }
    }
}

layout! { struct Hello { from: u64, to: u64, voters: Vec<u64>, phase: Phase } skip { release, process, lineage } }
layout! { struct Lineage { members: Option<Members>, former_clusters: Vec<u64> } }
layout! { struct Process { id: u64, sees_duplicate: bool } }
layout! { struct Release { version: String, known: Level, stamped: Level } }
layout! {
    enum Phase { 0 => Blank, 1 => Proposed(identity: Identity), 2 => Bootstrapped(identity: Identity) }
}
layout! { struct Identity { cluster_id: u64, shards: u16 } }

impl Hello {
    /// What the first release lacks goes last, where it does not look.
    pub fn encode(&self) -> Bytes {
        encode(&(self, &self.release, self.process, &self.lineage))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (hello, rest) = postcard::take_from_bytes::<Self>(bytes).ok()?;
        let (release, process, lineage) =
            if rest.is_empty() { Default::default() } else { decode(rest)? };
        Some(Self { release, process, lineage, ..hello })
    }
}
