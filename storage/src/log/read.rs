//! Reading applied batches and entries back, with their checksums verified.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::files::Files;
use super::segment::ENTRIES;
use super::streams::{Span, StreamTable};
use crate::disk::{BLOCK_BYTES, padded};
use crate::format::commit::decode_entry;
use crate::format::index::Extent;
use crate::ids::FileId;
use crate::record::{Batch, StreamId, batches};
use crate::{Damage, Entry, Error, Log, Range, Result};

/// Extents further apart than this are never fetched by one read.
const GAP_BYTES: u64 = 32 << 10;
const READ_MAX_BYTES: u64 = 1 << 20;
/// How many reads one call has in flight.
pub(super) const READS: usize = 16;

/// The streams as they were at one moment. Their files stay for as long as it lives.
pub struct View {
    files: Rc<Files>,
    streams: StreamTable,
}

impl View {
    /// What each stream retains.
    pub fn ranges(&self) -> Vec<Range> {
        self.streams.batch_ranges()
    }

    /// As [`Log::read`].
    pub fn read(
        &self,
        stream: StreamId,
        from: u64,
        max_bytes: usize,
    ) -> impl Future<Output = Result<Vec<Batch>>> + use<> {
        read(self.files.clone(), locate(&self.files, &self.streams, stream, from), max_bytes)
    }
}

/// The first retained item at or after some sequence, and the span that holds it.
struct FirstItem {
    stream: StreamId,
    from: u64,
    span: Span,
}

impl Log {
    /// Freezes what is retained now.
    pub fn view(&self) -> View {
        View { files: self.files.clone(), streams: self.state.borrow().streams.clone() }
    }

    /// Consecutive batches, from the one that holds the first retained item at or after `from`:
    /// about `max_bytes` of them, and none only if there is no such item. They share one buffer.
    pub fn read(
        &self,
        stream: StreamId,
        from: u64,
        max_bytes: usize,
    ) -> impl Future<Output = Result<Vec<Batch>>> + use<> {
        read(self.files.clone(), self.locate(stream, from), max_bytes)
    }

    /// Consecutive applied entries from `from`, about `max_bytes` of them; none if `from` is gone.
    /// Damage gives up the entries up to it, so that it is met only once.
    pub async fn read_entries(&self, from: u64, max_bytes: usize) -> Result<Vec<Entry>> {
        let read = async {
            let Some(start) = self.locate(ENTRIES, from)?.filter(|start| start.from == from) else {
                return Ok(Vec::new());
            };
            fetch(&self.files, &start, max_bytes, |extent, bytes| {
                let place = self.files.place(start.span.file.id, extent.offset.into());
                let (entry, _) = decode_entry(&bytes, place)?;
                (entry.is_intact() && entry.index == extent.first).then_some(entry)
            })
            .await
        };
        let resets = self.resets();
        let entries = read.await;
        if self.resets() != resets {
            return Ok(Vec::new());
        }
        if let Err(Error::Corrupt(Damage { items: Some(lost), .. })) = &entries {
            self.trim(ENTRIES, lost.last);
        }
        entries
    }

    /// When an item was appended, if it is retained.
    pub async fn appended_us(&self, stream: StreamId, sequence: u64) -> Result<Option<u64>> {
        let Some(start) = self.locate(stream, sequence)? else { return Ok(None) };
        let extents = self.files.extents(&start.span.file, stream, start.from).await?;
        Ok(extents.first().map(|extent| extent.appended_us))
    }

    pub fn last(&self, stream: StreamId) -> u64 {
        self.state.borrow().streams.0.get(&stream).map_or(0, |held| held.last)
    }

    /// What each stream retains.
    pub fn ranges(&self) -> Vec<Range> {
        self.state.borrow().streams.batch_ranges()
    }

    fn locate(&self, stream: StreamId, from: u64) -> Result<Option<FirstItem>> {
        locate(&self.files, &self.state.borrow().streams, stream, from)
    }
}

fn locate(
    files: &Files,
    streams: &StreamTable,
    stream: StreamId,
    from: u64,
) -> Result<Option<FirstItem>> {
    let Some(held) = streams.0.get(&stream) else { return Ok(None) };
    let from = from.max(held.trimmed + 1);
    match held.span_from(from) {
        _ if from > held.last => Ok(None),
        Some(span) if span.first <= from => {
            Ok(Some(FirstItem { stream, from, span: span.clone() }))
        }
        next => {
            let last = next.map_or(held.last, |span| span.first - 1);
            let items = Some(Range { stream, first: from, last });
            Err(Error::Corrupt(Damage { path: files.disk.path(""), offset: 0, items }))
        }
    }
}

async fn read(
    files: Rc<Files>,
    start: Result<Option<FirstItem>>,
    max_bytes: usize,
) -> Result<Vec<Batch>> {
    let Some(start) = start? else { return Ok(Vec::new()) };
    fetch(&files, &start, max_bytes, |extent, bytes| {
        let (_, batch) = batches(&bytes).next()?;
        let header = batch.header;
        let expected = (start.stream, extent.first, extent.count);
        (batch.is_intact() && (header.stream, header.first, header.count) == expected)
            .then_some(batch)
    })
    .await
}

/// Reads and checks extents from `start` on. Damage is an error only if it comes first.
async fn fetch<T>(
    files: &Files,
    start: &FirstItem,
    max_bytes: usize,
    check: impl Fn(&Extent, Bytes) -> Option<T>,
) -> Result<Vec<T>> {
    let FirstItem { stream, from, ref span } = *start;
    let corrupt = |offset: u32, first: u64, last: u64| {
        let items = Range { stream, first: first.max(span.first), last: last.min(span.last) };
        Error::Corrupt(files.damage(span.file.id, offset.into(), Some(items)))
    };
    let extents = files.extents(&span.file, stream, from).await?;
    match extents.first() {
        Some(extent) if extent.first <= from => {}
        next => return Err(corrupt(0, from, next.map_or(span.last, |extent| extent.first - 1))),
    }
    let (mut total, mut expected) = (0, extents[0].first);
    let wanted = extents.iter().take_while(|extent| {
        let fits = total == 0 || total + extent.bytes as usize <= max_bytes;
        total += extent.bytes as usize;
        fits && extent.first <= span.last
            && std::mem::replace(&mut expected, extent.last() + 1) == extent.first
    });
    let extents = &extents[..wanted.count()];
    let Some(mut bytes) = gather(files, span.file.id, extents).await? else {
        return Err(corrupt(extents[0].offset, from, span.last));
    };
    let checked = extents.iter().map_while(|extent| {
        let length = extent.bytes as usize;
        check(extent, (length <= bytes.len()).then(|| bytes.split_to(length))?)
    });
    let items: Vec<T> = checked.collect();
    if items.is_empty() {
        return Err(corrupt(extents[0].offset, extents[0].first, extents[0].last()));
    }
    Ok(items)
}

/// Copies out the bytes of the leading extents, end to end. `None` if the file is missing.
pub(super) async fn gather(files: &Files, id: FileId, extents: &[Extent]) -> Result<Option<Bytes>> {
    let Some(file) = files.open(id).await? else { return Ok(None) };
    let end = |extent: &Extent| u64::from(extent.offset) + u64::from(extent.bytes);
    // A second read wastes at most a block, so one read spans a wider gap only if it is small
    // beside the bytes wanted.
    let bridged = |next: &Extent| u64::from(next.bytes / 2).clamp(BLOCK_BYTES, GAP_BYTES);
    let (mut groups, mut rest) = (Vec::new(), extents);
    while let Some(first) = rest.first().filter(|_| groups.len() < READS) {
        let at = u64::from(first.offset) / BLOCK_BYTES * BLOCK_BYTES;
        let near = rest.windows(2).take_while(|pair| {
            let gap = u64::from(pair[1].offset).checked_sub(end(&pair[0]));
            gap.is_some_and(|gap| gap <= bridged(&pair[1])) && end(&pair[1]) - at <= READ_MAX_BYTES
        });
        let group;
        (group, rest) = rest.split_at(1 + near.count());
        groups.push((at, group));
    }
    let is_large = u64::from(extents[0].bytes) > 2 * READ_MAX_BYTES;
    let _turn = if is_large { Some(files.large_read.lock().await) } else { None };
    let reads = groups.iter().map(|(at, group)| {
        file.clone().read(*at, padded(end(&group[group.len() - 1]) - at) as usize)
    });
    let read = try_join_all(reads).await?;
    let taken = &extents[..extents.len() - rest.len()];
    let mut out = Vec::with_capacity(taken.iter().map(|extent| extent.bytes as usize).sum());
    'groups: for ((at, group), blocks) in groups.iter().zip(&read) {
        for extent in *group {
            let within = (u64::from(extent.offset) - at) as usize..(end(extent) - at) as usize;
            let Some(bytes) = blocks.get(within) else { break 'groups };
            out.extend_from_slice(bytes);
        }
    }
    Ok(Some(out.into()))
}
