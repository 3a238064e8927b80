//! Reads a file's commits without the help of its index.

use std::rc::Rc;

use bytes::Bytes;

use crate::disk::{BLOCK_BYTES, Blocks, File, padded, read_range};
use crate::format::commit::{Entry, HEAD_BYTES, Head, Place, decode_entry, stored_bytes};
use crate::format::index::Extents;
use crate::record::batches;
use crate::segment::{FileId, Files, Listing, extents_of};
use crate::{Range, Result};

const WINDOW_BYTES: usize = 1 << 20;

/// A commit whose head is intact.
pub(crate) struct Found {
    pub head: Head,
    /// Its entries with their offsets, or `None` if they cannot be trusted.
    pub entries: Option<Vec<(u64, Entry)>>,
    /// The batches whose bodies are damaged, with their offsets.
    pub damaged: Vec<(u64, Range)>,
}

impl Found {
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
    /// `None` if the file is missing.
    pub async fn open(files: &Files, id: FileId) -> Result<Option<Self>> {
        let Some(file) = files.open(id).await? else { return Ok(None) };
        let bytes = file.clone().size().await?;
        let window = Box::new(Vec::new());
        Ok(Some(Self { file, bytes, start: files.place(id, 0), window, window_at: 0 }))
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

    pub async fn commit_at(&mut self, offset: u64) -> Result<Option<Found>> {
        let Some(head) = self.head_at(offset).await? else { return Ok(None) };
        let bytes = match self.buffered(offset).get(..head.length as usize) {
            Some(bytes) => bytes.to_vec(),
            None => read_range(&self.file, offset, head.length.into()).await?,
        };
        let entries = entries(&bytes.into(), &head, Place { offset, ..self.start });
        let mut damaged = Vec::new();
        for (at, entry) in entries.iter().flatten() {
            let payload_at = at + (stored_bytes(entry) - entry.payload.len()) as u64;
            for (at, batch) in batches(&entry.payload).filter(|(_, batch)| !batch.is_intact()) {
                let (header, last) = (batch.header, batch.header.last());
                let range = Range { stream: header.stream, first: header.first, last };
                damaged.push((payload_at + at as u64, range));
            }
        }
        Ok(Some(Found { head, entries, damaged }))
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

/// Indexes a file from its commits. What cannot be read is left out, and shows as lost items.
pub(crate) async fn extents(files: &Files, listing: Listing) -> Result<Extents> {
    let mut indexed: Vec<(u64, Vec<_>)> = Vec::new();
    let mut offset = BLOCK_BYTES;
    if let Some(mut scanner) = Scanner::open(files, listing.id).await? {
        while offset < listing.end.min(scanner.bytes) {
            let Some(found) = scanner.commit_at(offset).await? else {
                offset += BLOCK_BYTES;
                continue;
            };
            offset += found.disk_bytes();
            for (at, entry) in found.entries.into_iter().flatten() {
                if !listing.id.is_pack() {
                    indexed.truncate(indexed.partition_point(|(index, _)| *index < entry.index));
                }
                indexed.push((entry.index, extents_of(listing.id, &entry, at).collect()));
            }
        }
    }
    let applied = |index: u64| listing.entries.is_none_or(|(a, b)| (a..=b).contains(&index));
    let mut extents = Extents::new();
    for (stream, extent) in indexed.into_iter().filter(|e| applied(e.0)).flat_map(|e| e.1) {
        extents.entry(stream).or_default().push(extent);
    }
    Ok(extents)
}
