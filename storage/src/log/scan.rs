//! Reads a file's commits without the help of its index.

use std::rc::Rc;

use bytes::Bytes;

use super::remains::{BadEntry, Scrap};
use super::segment::extents_of;
use crate::disk::{BLOCK_BYTES, Blocks, File, padded, read_range};
use crate::format::checkpoint::ListedFile;
use crate::format::commit::{
    ENTRY_HEAD_BYTES, Entry, HEAD_BYTES, Head, Place, claimed_bytes, claimed_entry, decode_entry,
    stored_bytes,
};
use crate::format::index::Extents;
use crate::record::batches;
use crate::{Range, Result};

const WINDOW_BYTES: usize = 1 << 20;

/// A commit whose head is intact.
pub(crate) struct ScannedCommit {
    pub head: Head,
    /// Its entries with their offsets, or `None` if they cannot be trusted.
    pub entries: Option<Vec<(u64, Entry)>>,
    /// The batches whose bodies are damaged, with their offsets.
    pub damaged: Vec<(u64, Range)>,
}

impl ScannedCommit {
    pub fn is_intact(&self) -> bool {
        self.entries.is_some() && self.damaged.is_empty()
    }

    pub fn disk_bytes(&self) -> u64 {
        padded(self.head.length.into())
    }
}

pub(crate) struct Scanner {
    pub file: Rc<dyn File>,
    pub bytes: u64,
    start: Place,
    window: Blocks,
    window_at: u64,
}

impl Scanner {
    pub async fn new(file: Rc<dyn File>, start: Place) -> Result<Self> {
        let bytes = file.clone().size().await?;
        Ok(Self { file, bytes, start, window: Box::new(Vec::new()), window_at: 0 })
    }

    fn buffered(&self, offset: u64) -> &[u8] {
        let rest = offset.checked_sub(self.window_at).and_then(|at| self.window.get(at as usize..));
        rest.unwrap_or_default()
    }

    pub async fn head_at(&mut self, offset: u64) -> Result<Option<Head>> {
        if self.buffered(offset).is_empty() && offset < self.bytes {
            self.window = self.file.clone().read(offset, WINDOW_BYTES).await?;
            self.window_at = offset;
        }
        Ok(Head::decode(self.buffered(offset), Place { offset, ..self.start }))
    }

    /// The first intact head at or after `offset`.
    pub async fn next_head(&mut self, mut offset: u64) -> Result<Option<(u64, Head)>> {
        while offset < self.bytes {
            if let Some(head) = self.head_at(offset).await? {
                return Ok(Some((offset, head)));
            }
            offset += BLOCK_BYTES;
        }
        Ok(None)
    }

    pub async fn commit_at(&mut self, offset: u64) -> Result<Option<ScannedCommit>> {
        let Some(head) = self.head_at(offset).await? else { return Ok(None) };
        let bytes = match self.buffered(offset).get(..head.length as usize) {
            Some(bytes) => bytes.to_vec(),
            None => read_range(&self.file, offset, head.length.into()).await?,
        };
        let entries = entries(&bytes.into(), &head, Place { offset, ..self.start });
        let mut damaged = Vec::new();
        for (at, entry) in entries.iter().flatten() {
            let payload_at = at + ENTRY_HEAD_BYTES as u64;
            for (at, batch) in batches(&entry.payload).filter(|(_, batch)| !batch.is_intact()) {
                damaged.push((payload_at + at as u64, batch.header.range()));
            }
        }
        Ok(Some(ScannedCommit { head, entries, damaged }))
    }

    /// The bytes where a head would be.
    pub async fn block_at(&mut self, offset: u64) -> Result<&[u8]> {
        self.head_at(offset).await?;
        Ok(self.buffered(offset))
    }

    /// What can be made of a commit that fails its checks, and where the next can start at the
    /// earliest. `scanned` is its head, if that is intact.
    pub async fn scavenge(
        &mut self,
        offset: u64,
        scanned: Option<&ScannedCommit>,
    ) -> Result<(Vec<Scrap>, u64)> {
        let end = scanned.map_or(self.bytes, |scanned| offset + u64::from(scanned.head.length));
        let (mut at, mut scraps) = (offset + HEAD_BYTES as u64, Vec::new());
        let after_head = self.block_at(offset).await?.iter().skip(HEAD_BYTES);
        let mut head: Vec<_> = after_head.take(ENTRY_HEAD_BYTES).copied().collect();
        while at < end {
            let place = Place { offset: at, ..self.start };
            let claimed = claimed_bytes(&head).filter(|bytes| at + bytes <= end);
            let wanted = claimed.map_or(0, |bytes| bytes + ENTRY_HEAD_BYTES as u64);
            let stored = Bytes::from(read_range(&self.file, at, wanted).await?);
            let bytes = claimed.unwrap_or(end - at);
            scraps.push(match decode_entry(&stored, place) {
                Some((entry, _)) => Scrap::Entry(at, entry),
                // Only a head can say that anything follows here.
                None if scanned.is_none() => break,
                None => {
                    let crc = head.first_chunk().copied().map_or(0, u32::from_le_bytes);
                    let claimed = claimed_entry(&stored).map(|(entry, _)| entry);
                    Scrap::Failed(BadEntry { place, bytes, crc, claimed })
                }
            });
            head = stored.get(bytes as usize..).unwrap_or_default().to_vec();
            at += bytes;
        }
        let is_explained = scraps.iter().any(|scrap| matches!(scrap, Scrap::Failed(_)));
        scraps.extend((!is_explained).then_some(Scrap::Gap));
        Ok((scraps, padded(at)))
    }

    /// Whether the next commit shows that these are all the entries of one whose head is damaged.
    pub async fn lacks_only_head(&mut self, offset: u64, scraps: &[Scrap]) -> Result<bool> {
        let sizes = scraps.iter().map(|scrap| match scrap {
            Scrap::Entry(_, entry) => stored_bytes(entry),
            Scrap::Failed(_) | Scrap::Gap => 0,
        });
        let length = (HEAD_BYTES + sizes.sum::<usize>()) as u64;
        let Some(next) = self.head_at(offset + padded(length)).await? else { return Ok(false) };
        let place = Place { offset, ..self.start };
        Ok(next.follows(self.block_at(offset).await?, place, length as u32))
    }
}

fn entries(commit: &Bytes, head: &Head, place: Place) -> Option<Vec<(u64, Entry)>> {
    let (mut at, mut entries, mut crcs) = (HEAD_BYTES, Vec::new(), crc32fast::Hasher::new());
    while at < commit.len() {
        let (entry, crc) = decode_entry(&commit.slice(at..), place.after(at))?;
        crcs.update(&crc.to_le_bytes());
        let offset = place.after(at).offset;
        at += stored_bytes(&entry);
        entries.push((offset, entry));
    }
    (at == head.length as usize && crcs.finalize() == head.entries_crc).then_some(entries)
}

/// Indexes a file from its commits, and says whether that worked for all of it. What cannot be read
/// is left out, and shows as lost items.
pub(crate) async fn extents(
    scanner: Option<Scanner>,
    listing: ListedFile,
) -> Result<(Extents, bool)> {
    // Each entry's index, term and extents.
    let mut indexed: Vec<(u64, u64, Vec<_>)> = Vec::new();
    let (mut offset, mut complete, mut committed) = (BLOCK_BYTES, true, 0);
    // A lost entry of a later term may have superseded those that were not committed before it.
    let mut certain_through: Option<u64> = None;
    if let Some(mut scanner) = scanner {
        while offset < listing.end.min(scanner.bytes) {
            let scanned = scanner.commit_at(offset).await?;
            let (entries, end) = match &scanned {
                Some(scanned @ ScannedCommit { entries: Some(entries), .. }) => (
                    entries.iter().map(|(at, entry)| Scrap::Entry(*at, entry.clone())).collect(),
                    offset + scanned.disk_bytes(),
                ),
                _ => scanner.scavenge(offset, scanned.as_ref()).await?,
            };
            for entry in entries {
                let Scrap::Entry(at, entry) = entry else {
                    certain_through.get_or_insert(committed);
                    complete = false;
                    continue;
                };
                let same_term = indexed.last().is_some_and(|last| last.1 == entry.term);
                let kept = certain_through.take().filter(|_| !same_term).unwrap_or(u64::MAX);
                if !listing.id.is_pack() {
                    let stays = |index: u64| index < entry.index && index <= kept;
                    indexed.truncate(indexed.partition_point(|(index, ..)| stays(*index)));
                }
                let of_entry = extents_of(listing.id, &entry, at).collect();
                indexed.push((entry.index, entry.term, of_entry));
            }
            committed = scanned.map_or(committed, |scanned| scanned.head.hard_state.commit);
            offset = end;
        }
    }
    let (first, last) = listing.entries.unwrap_or((0, u64::MAX));
    let whole = indexed.last().and_then(|(.., of_entry)| of_entry.first());
    let reaches_end =
        whole.is_some_and(|(_, whole)| u64::from(whole.offset + whole.bytes) == listing.end);
    let last = last.min(certain_through.filter(|_| !reaches_end).unwrap_or(u64::MAX));
    let mut extents = Extents::new();
    let applied = indexed.into_iter().filter(|(index, ..)| (first..=last).contains(index));
    for (stream, extent) in applied.flat_map(|(.., of_entry)| of_entry) {
        extents.entry(stream).or_default().push(extent);
    }
    Ok((extents, complete && offset >= listing.end))
}
