//! An index file's bytes: an enveloped directory of rows, then each row's extents.
//!
//! There is one extent for each batch, not each message. A lookup reads the directory and one row.

use std::collections::BTreeMap;

use super::Enveloped;
use super::layout::{decode, encode};
use crate::ids::{FileId, StreamId};
use crate::{Range, layout};

/// Keeps a row within about one block.
const ROW_EXTENTS: usize = 192;

/// Where a batch, or an entry, lies in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub first: u64,
    pub count: u32,
    pub offset: u32,
    pub bytes: u32,
    pub appended_us: u64,
}

impl Extent {
    pub fn last(&self) -> u64 {
        self.first.saturating_add(self.count.into()).saturating_sub(1)
    }
}

/// The extents of one file, in the order of their streams' sequences.
pub(crate) type Extents = BTreeMap<StreamId, Vec<Extent>>;

/// Consecutive extents of one stream.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub range: Range,
    /// The size of its batches.
    pub bytes: u64,
    pub newest_us: u64,
    /// Where its extents are, counted from the end of the directory.
    pub at: u32,
    pub length: u32,
    crc: u32,
}

impl Row {
    pub fn decode(&self, bytes: &[u8]) -> Option<Vec<Extent>> {
        decode(bytes).filter(|_| crc32fast::hash(bytes) == self.crc)
    }
}

#[derive(Debug)]
pub(crate) struct IndexHead {
    pub salt: u64,
    pub file: FileId,
    /// The entries that were indexed. If the checkpoint says otherwise, the index is rebuilt.
    pub entries: Option<(u64, u64)>,
    /// By stream, then by sequence.
    pub rows: Vec<Row>,
}

layout! {
    struct IndexHead {
        salt: u64,
        file: FileId,
        entries: Option<(u64, u64)>,
        rows: Vec<Row>,
    }
}
layout! { struct Row { range: Range, bytes: u64, newest_us: u64, at: u32, length: u32, crc: u32 } }
layout! { struct Extent { first: u64, count: u32, offset: u32, bytes: u32, appended_us: u64 } }

impl Enveloped for IndexHead {
    const MAGIC: &[u8; 8] = b"MORTIDX\n";
}

/// Splits extents into rows, and returns those with the bytes that follow the directory.
pub(crate) fn rows(extents: &Extents) -> (Vec<Row>, Vec<u8>) {
    let (mut rows, mut out) = (Vec::new(), Vec::new());
    for (&stream, extents) in extents {
        let runs = extents.chunk_by(|before, after| before.last() + 1 == after.first);
        for chunk in runs.flat_map(|run| run.chunks(ROW_EXTENTS)) {
            let at = out.len();
            out = encode(&chunk, out);
            rows.push(Row {
                range: Range { stream, first: chunk[0].first, last: chunk[chunk.len() - 1].last() },
                bytes: chunk.iter().map(|extent| u64::from(extent.bytes)).sum(),
                newest_us: chunk.iter().map(|extent| extent.appended_us).max().unwrap_or(0),
                at: at as u32,
                length: (out.len() - at) as u32,
                crc: crc32fast::hash(&out[at..]),
            });
        }
    }
    (rows, out)
}
