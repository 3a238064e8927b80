//! The bytes of a backup's manifest. Its other files are batch records, end to end.
//!
//! ```text
//! manifest  magic:8 | crc:u32 | version:u32 | body
//! ```
//!
//! The CRC covers the version and the body, which is postcard.

use bytes::Bytes;
use mortarmq_storage::{FORMAT, Range, layout};

use crate::model::{GroupName, ShardId};
use crate::stored::{decode, encode};

const MAGIC: &[u8; 8] = b"MORTBAK\n";

/// A snapshot of a cluster's state, without its messages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterSnapshot {
    pub cluster_id: u64,
    /// When it was taken, by the leader's wall clock.
    pub unix_ms: u64,
    pub catalog: LogSnapshot,
    pub shards: Vec<LogSnapshot>,
}

/// A log after its entry with this index and term.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogSnapshot {
    pub index: u64,
    pub term: u64,
    /// What each stream retains.
    pub ranges: Vec<Range>,
    /// About how large that is.
    pub bytes: u64,
    /// The state, as a checkpoint holds it.
    pub state: Bytes,
}

/// Describes a backup's contents. A folder is a backup only if it has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub snapshot: ClusterSnapshot,
    /// The files that hold its messages, and maybe some that it no longer retains.
    pub parts: Vec<Part>,
}

/// A file of one shard's batches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Part {
    /// The number in its file name.
    pub number: u64,
    pub shard: ShardId,
    pub bytes: u64,
    /// What it has, in order.
    pub stretches: Vec<Stretch>,
}

/// Consecutive batches in a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub range: Range,
    /// When the last was appended.
    pub last_us: u64,
    /// The CRC of the last one's head, which tells it from another with the same sequences.
    pub last_crc: u32,
}

layout! { struct ClusterSnapshot { cluster_id: u64, unix_ms: u64, catalog: LogSnapshot, shards: Vec<LogSnapshot> } }
layout! { struct LogSnapshot { index: u64, term: u64, ranges: Vec<Range>, bytes: u64, state: Bytes } }
layout! { struct Manifest { snapshot: ClusterSnapshot, parts: Vec<Part> } }
layout! { struct Part { number: u64, shard: ShardId, bytes: u64, stretches: Vec<Stretch> } }
layout! { struct Stretch { range: Range, last_us: u64, last_crc: u32 } }

impl ClusterSnapshot {
    pub fn numbered_shards(&self) -> impl Iterator<Item = (ShardId, &LogSnapshot)> {
        (0..).map(ShardId).zip(&self.shards)
    }

    /// The shards' logs, and then the catalog's.
    pub fn logs(&self) -> impl Iterator<Item = (GroupName, &LogSnapshot)> {
        let shards = self.numbered_shards().map(|(id, log)| (GroupName::Shard(id), log));
        shards.chain([(GroupName::Catalog, &self.catalog)])
    }
}

impl Manifest {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let covered = [&FORMAT.to_le_bytes()[..], &encode(self)].concat();
        [&MAGIC[..], &crc32fast::hash(&covered).to_le_bytes(), &covered].concat()
    }

    /// `Ok(None)` is damage, and `Err` an intact manifest, of this version, that cannot be read.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Option<Self>, u32> {
        let intact = || {
            let (crc, covered) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            covered.split_first_chunk().filter(|_| *crc == crc32fast::hash(covered).to_le_bytes())
        };
        let Some((version, body)) = intact() else { return Ok(None) };
        let version = u32::from_le_bytes(*version);
        decode(body).filter(|_| version <= FORMAT).map(Some).ok_or(version)
    }
}
