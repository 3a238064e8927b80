//! A segment's bytes: one block of head, then commits, each padded to whole blocks.
//!
//! ```text
//! commit  crc:u32 | length:u32 | previous:u32 | entries_crc:u32 | durable:(u64, u64)
//!         | term:u64 | vote:u64 | commit:u64 | rejoining:u8 | entry...
//! entry   crc:u32 | length:u32 | index:u64 | term:u64 | payload
//! ```
//!
//! An entry's CRC leaves out the bodies of its batches, whose own CRCs it covers instead. Every
//! byte is thus summed once, and damage to a body leaves the rest of the entry usable.

use std::ops::RangeInclusive;

use bytes::{Buf, BufMut, Bytes};

use super::Enveloped;
use crate::disk::BLOCK_BYTES;
use crate::ids::FileId;
use crate::layout;
use crate::record::{batch_places, batches};

pub(crate) const HEAD_BYTES: usize = 57;
pub(crate) const ENTRY_HEAD_BYTES: usize = 24;

/// One entry of the replicated log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its index, from 1. It supersedes any earlier entry at or above that index.
    pub index: u64,
    pub term: u64,
    /// Records, as [`crate::record`] lays them out.
    pub payload: Bytes,
}

impl Entry {
    /// Whether every batch matches its CRC.
    pub fn is_intact(&self) -> bool {
        batches(&self.payload).all(|(_, batch)| batch.is_intact())
    }
}

/// What a replica must remember about elections. Every commit carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HardState {
    /// The highest term seen.
    pub term: u64,
    /// The node voted for in that term, or 0.
    pub vote: u64,
    /// The highest index known to be committed.
    pub commit: u64,
    /// The replica may have lost entries that it acknowledged, so it must not vote.
    pub rejoining: bool,
}

/// The first block of a segment or pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentHead {
    pub salt: u64,
    pub file: FileId,
    /// The size that the file was given. A shorter file has been truncated.
    pub bytes: u64,
}

layout! { struct SegmentHead { salt: u64, file: FileId, bytes: u64 } }

impl Enveloped for SegmentHead {
    const MAGIC: &[u8; 8] = b"MORTSEG\n";
}

/// A point in the log. Points compare in the order written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogPoint {
    pub file: FileId,
    pub offset: u64,
}

/// The log, file and offset that a CRC is bound to. The salt is secret from clients, so no message
/// can pose as a commit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub salt: u64,
    pub file: FileId,
    pub offset: u64,
}

impl Place {
    fn hasher(self) -> crc32fast::Hasher {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update([self.salt, self.file.0, self.offset].map(u64::to_le_bytes).as_flattened());
        hasher
    }

    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }
}

/// The start of a commit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    pub crc: u32,
    /// The commit's size without padding.
    pub length: u32,
    /// The `crc` of the commit before. It keeps a commit that outlived a torn predecessor from
    /// joining the log once that predecessor's position is written again.
    pub previous: u32,
    pub entries_crc: u32,
    /// How far the log was durable when this commit was issued.
    pub durable: LogPoint,
    pub hard_state: HardState,
}

impl Head {
    pub fn decode(bytes: &[u8], place: Place) -> Option<Self> {
        let mut input = bytes.get(..HEAD_BYTES)?;
        let crc = input.get_u32_le();
        let mut hasher = place.hasher();
        hasher.update(input);
        let head = Self {
            crc,
            length: input.get_u32_le(),
            previous: input.get_u32_le(),
            entries_crc: input.get_u32_le(),
            durable: LogPoint { file: FileId(input.get_u64_le()), offset: input.get_u64_le() },
            hard_state: HardState {
                term: input.get_u64_le(),
                vote: input.get_u64_le(),
                commit: input.get_u64_le(),
                rejoining: input.get_u8() != 0,
            },
        };
        (hasher.finalize() == crc && head.length as usize >= HEAD_BYTES).then_some(head)
    }

    /// Whether bytes that fail their check were nevertheless written as the head of the commit that
    /// follows `previous`, at a time when the log was durable up to one of these points. Either
    /// field is enough, so that damage to one does not hide the commit.
    pub fn resembles(bytes: &[u8], previous: u32, durable: RangeInclusive<LogPoint>) -> bool {
        let Some(mut input) = bytes.get(8..HEAD_BYTES) else { return false };
        let (own_previous, _) = (input.get_u32_le(), input.get_u32_le());
        let claimed = LogPoint { file: FileId(input.get_u64_le()), offset: input.get_u64_le() };
        (previous != 0 && own_previous == previous)
            || (durable.contains(&claimed) && claimed.offset.is_multiple_of(BLOCK_BYTES))
    }

    /// Whether this head follows a commit of that length, whose own head fails its check. The
    /// damage may be in that one's CRC or length, or else anywhere but there.
    pub fn follows(&self, damaged: &[u8], place: Place, length: u32) -> bool {
        let Some(mut input) = damaged.get(..HEAD_BYTES) else { return false };
        let claimed = (input.get_u32_le(), input.get_u32_le());
        let mut hasher = place.hasher();
        hasher.update(&length.to_le_bytes());
        hasher.update(input);
        hasher.finalize() == self.previous || claimed == (self.previous, length)
    }
}

/// What one durable write holds.
#[derive(Debug)]
pub(crate) struct Commit {
    pub entries: Vec<Entry>,
    pub hard_state: HardState,
}

impl Commit {
    pub fn length(&self) -> usize {
        HEAD_BYTES + self.entries.iter().map(stored_bytes).sum::<usize>()
    }

    /// Fills `out`, padding included, and returns the commit's CRC.
    pub fn encode(&self, out: &mut [u8], place: Place, previous: u32, durable: LogPoint) -> u32 {
        let (head, mut rest) = out.split_at_mut(HEAD_BYTES);
        let (mut at, mut entries_crc) = (HEAD_BYTES, crc32fast::Hasher::new());
        for entry in &self.entries {
            let crc = entry_crc(entry, place.after(at));
            entries_crc.update(&crc.to_le_bytes());
            rest.put_u32_le(crc);
            rest.put_u32_le(entry.payload.len() as u32);
            rest.put_u64_le(entry.index);
            rest.put_u64_le(entry.term);
            rest.put_slice(&entry.payload);
            at += stored_bytes(entry);
        }
        rest.fill(0);

        let mut fields = &mut head[4..];
        fields.put_u32_le(u32::try_from(at).expect("a commit is under 4 GiB"));
        fields.put_u32_le(previous);
        fields.put_u32_le(entries_crc.finalize());
        let HardState { term, vote, commit, rejoining } = self.hard_state;
        for number in [durable.file.0, durable.offset, term, vote, commit] {
            fields.put_u64_le(number);
        }
        fields.put_u8(rejoining.into());
        let mut hasher = place.hasher();
        hasher.update(&head[4..]);
        let crc = hasher.finalize();
        head[..4].copy_from_slice(&crc.to_le_bytes());
        crc
    }
}

pub(crate) fn stored_bytes(entry: &Entry) -> usize {
    ENTRY_HEAD_BYTES + entry.payload.len()
}

/// The size of the entry at the front of `bytes`, if its head is at all plausible.
pub(crate) fn claimed_bytes(bytes: &[u8]) -> Option<u64> {
    let mut head = bytes.get(4..ENTRY_HEAD_BYTES)?;
    let (length, index, term) = (head.get_u32_le(), head.get_u64_le(), head.get_u64_le());
    ((index | term) >> 48 == 0).then_some(ENTRY_HEAD_BYTES as u64 + u64::from(length))
}

/// Reads the entry at the front of `bytes`, and its CRC. Its batches' bodies are not checked.
pub(crate) fn decode_entry(bytes: &Bytes, place: Place) -> Option<(Entry, u32)> {
    claimed_entry(bytes).filter(|(entry, crc)| entry_crc(entry, place) == *crc)
}

/// The same, with no check at all.
pub(crate) fn claimed_entry(bytes: &Bytes) -> Option<(Entry, u32)> {
    let mut head = bytes.get(..ENTRY_HEAD_BYTES)?;
    let (crc, end) = (head.get_u32_le(), ENTRY_HEAD_BYTES + head.get_u32_le() as usize);
    let payload = (end <= bytes.len()).then(|| bytes.slice(ENTRY_HEAD_BYTES..end))?;
    Some((Entry { index: head.get_u64_le(), term: head.get_u64_le(), payload }, crc))
}

pub(crate) fn entry_crc(entry: &Entry, place: Place) -> u32 {
    let mut hasher = place.hasher();
    let fields = [entry.index, entry.term, entry.payload.len() as u64];
    hasher.update(fields.map(u64::to_le_bytes).as_flattened());
    let mut from = 0;
    for (_, batch) in batch_places(&entry.payload) {
        hasher.update(&entry.payload[std::mem::replace(&mut from, batch.end)..batch.body]);
    }
    hasher.update(&entry.payload[from..]);
    hasher.finalize()
}
