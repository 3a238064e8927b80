//! A checkpoint's bytes: the state after some entry, and the files that belong to it.

use bytes::Bytes;

use super::Enveloped;
use super::commit::{HardState, LogPoint};
use crate::ids::{FileId, StreamId};
use crate::{Range, layout};

const OLD_TERMS: usize = 64;

/// Two copies are kept, and overwritten one after the other.
pub(crate) const COPIES: [&str; 2] = ["checkpoint.a", "checkpoint.b"];

#[derive(Debug, Default)]
pub(crate) struct Checkpoint {
    /// The copy with the higher serial is the later one.
    pub serial: u64,
    pub salt: u64,
    /// The last entry that `state` includes.
    pub applied: u64,
    pub terms: Terms,
    pub hard_state: HardState,
    /// Where replay starts.
    pub replay: CommitLink,
    /// How far the log was durable.
    pub durable: LogPoint,
    pub files: Vec<ListedFile>,
    /// The retained items of each stream.
    pub streams: Vec<Range>,
    pub state: Bytes,
}

layout! {
    struct Checkpoint {
        serial: u64,
        salt: u64,
        applied: u64,
        terms: Terms,
        hard_state: HardState,
        replay: CommitLink,
        durable: LogPoint,
        files: Vec<ListedFile>,
        streams: Vec<Range>,
        state: Bytes,
    }
}
layout! { struct Terms(Vec<(u64, u64)>) }
layout! { struct Run { terms: Terms, last: u64 } }
layout! { struct HardState { term: u64, vote: u64, commit: u64, rejoining: bool } }
layout! { struct CommitLink { position: LogPoint, previous: u32 } }
layout! { struct LogPoint { file: FileId, offset: u64 } }
layout! { struct FileId(u64) }
layout! { struct ListedFile { id: FileId, bytes: u64, end: u64, entries: Option<(u64, u64)> } }
layout! { struct Range { stream: StreamId, first: u64, last: u64 } }
layout! { struct StreamId(u64) }

impl Enveloped for Checkpoint {
    const MAGIC: &[u8; 8] = b"MORTCKP\n";
}

/// Where a commit goes, and the CRC of the one before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CommitLink {
    pub position: LogPoint,
    pub previous: u32,
}

/// The term of each entry, as the index at which each term starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms(Vec<(u64, u64)>);

impl Terms {
    /// The term of entry `index`, which must not be past the last one. It is 0 before the first.
    pub fn at(&self, index: u64) -> u64 {
        let started = self.0.partition_point(|&(first, _)| first <= index);
        started.checked_sub(1).map_or(0, |last| self.0[last].1)
    }

    /// The first entry that is known to be of `term`.
    pub fn first_of(&self, term: u64) -> Option<u64> {
        self.0.iter().find(|(_, started)| *started == term).map(|(first, _)| *first)
    }

    /// Records an entry, which supersedes those at or above its index.
    pub fn push(&mut self, index: u64, term: u64) {
        self.0.truncate(self.0.partition_point(|&(first, _)| first < index));
        if self.0.last().is_none_or(|&(_, last)| last != term) {
            self.0.push((index, term));
        }
    }

    /// Forgets the terms that ended before `index`, apart from the last few. By those a replica
    /// that takes a snapshot can tell which of its own entries are part of it.
    pub fn forget_before(&mut self, index: u64) {
        let started = self.0.partition_point(|&(first, _)| first <= index);
        self.0.drain(..started.saturating_sub(1 + OLD_TERMS));
    }
}

/// What a checkpoint says of a file.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ListedFile {
    pub id: FileId,
    pub bytes: u64,
    /// Where its indexed entries end.
    pub end: u64,
    /// The first and last entry that were applied from it. Any other in it is superseded or new.
    pub entries: Option<(u64, u64)>,
}

/// Entries that are known to have followed each other in one leader's log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// The term of each, from the first.
    pub terms: Terms,
    /// The index of the last.
    pub last: u64,
}

impl Run {
    /// The term and index of its last entry, by which Raft compares logs.
    pub fn end(&self) -> (u64, u64) {
        (self.terms.at(self.last), self.last)
    }
}
