//! The bytes with which one node introduces itself to another.

use bytes::Bytes;
use mortarmq_storage::layout;

use super::{decode, encode};
use crate::model::Level;
use crate::model::bootstrap::{Identity, Phase};

/// What a node says of itself in a handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub from: u64,
    /// 0 from an answerer.
    pub to: u64,
    pub voters: Vec<u64>,
    pub phase: Phase,
    pub release: Release,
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

layout! { struct Hello { from: u64, to: u64, voters: Vec<u64>, phase: Phase } skip { release } }
layout! { struct Release { version: String, known: Level, stamped: Level } }
layout! {
    enum Phase { 0 => Blank, 1 => Proposed(identity: Identity), 2 => Bootstrapped(identity: Identity) }
}
layout! { struct Identity { cluster_id: u64, shards: u16 } }

impl Hello {
    /// The release goes last, where the first release does not look.
    pub fn encode(&self) -> Bytes {
        encode(&(self, &self.release))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (hello, rest) = postcard::take_from_bytes::<Self>(bytes).ok()?;
        let release = if rest.is_empty() { Release::default() } else { decode(rest)? };
        Some(Self { release, ..hello })
    }
}
