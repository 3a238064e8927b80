//! Reads whole entries in the order in which they were written.
//!
//! A segment mixes the batches of many streams. For a reader of most of them, a few large reads
//! cost far less than a small one for each batch.

use std::rc::Rc;

use futures_util::stream::{self, LocalBoxStream, StreamExt, TryStreamExt};

use super::read::{READS, gather};
use super::segment::{ENTRIES, Segment};
use crate::disk::BLOCK_BYTES;
use crate::format::commit::decode_entry;
use crate::format::index::Extent;
use crate::ids::FileId;
use crate::record::{Batch, StreamId, batches};
use crate::{Error, Log, Result};

/// A sweep ends at an entry that is larger than so many of its steps.
const ENTRY_MAX_STEPS: usize = 4;
/// With less than so many steps of batches to read, a sweep would end before it gained anything.
const LEAST_STEPS: u64 = 4;

/// An item that lies more segments after a sweep's start would wait too long for it.
const REACH_FILES: u64 = 4;
/// This part of the wanted items may lie before a sweep's start, so that a few which are far behind
/// do not keep it from the rest.
const STRAGGLER_SHARE: usize = 16;

/// The rest of a log, step by step. It ends at the last entry that has been applied.
pub struct Sweep(LocalBoxStream<'static, Result<Swept>>);

/// One step of a [`Sweep`].
pub struct Swept {
    /// The batches that are retained. They share one buffer.
    pub batches: Vec<Batch>,
    /// The size of that.
    pub bytes: u64,
}

impl Sweep {
    /// How many steps it reads at once.
    pub const STEPS_IN_FLIGHT: usize = 3;

    pub async fn step(&mut self) -> Result<Option<Swept>> {
        self.0.try_next().await
    }

    /// Whether to sweep `swept_bytes`, to get so many `batches` of `bytes` in all. Each would waste
    /// about a block if it were read by itself.
    pub fn pays(batches: u64, bytes: u64, swept_bytes: u64) -> bool {
        4 * (bytes + batches * BLOCK_BYTES) >= 3 * swept_bytes
    }
}

/// A stream, and the first sequence that is wanted of it.
type Wanted = (StreamId, u64);

/// Where a sweep would begin.
struct Start {
    /// The oldest segment that has any of the wanted items, but for stragglers.
    file: Rc<Segment>,
    /// Those that it has, and the size of its batches from those on.
    in_file: Vec<Wanted>,
    bytes: u64,
    /// Those that are in it, or soon after it.
    carried: Vec<Wanted>,
}

impl Log {
    /// A sweep in steps of about `step_bytes`, if that [pays](Sweep::pays). It comes with those of
    /// the `wanted` items that it is sure to reach.
    pub async fn plan_sweep(
        &self,
        wanted: Vec<Wanted>,
        step_bytes: usize,
    ) -> Result<Option<(Sweep, Vec<Wanted>)>> {
        let Some(Start { file, in_file, bytes, carried }) = self.start(wanted, step_bytes as u64)
        else {
            return Ok(None);
        };
        let first = async |&(stream, from): &Wanted| {
            Ok::<_, Error>(self.files.extents(&file, stream, from).await?.first().copied())
        };
        let Some(sample) = first(&in_file[0]).await? else { return Ok(None) };
        let rest_bytes = file.listing.get().end.saturating_sub(sample.offset.into());
        if !Sweep::pays(bytes / u64::from(sample.bytes), bytes, rest_bytes.max(step_bytes as u64)) {
            return Ok(None);
        }
        let (mut offset, mut firsts) =
            (sample.offset, stream::iter(&in_file).map(first).buffered(READS));
        while let Some(extent) = firsts.try_next().await? {
            offset = extent.map_or(offset, |extent| offset.min(extent.offset));
        }
        drop(firsts);
        let start = Walk { log: self.clone(), file: file.id, index: 0, offset, step_bytes };
        let log = self.clone();
        let steps = stream::try_unfold(start, Walk::step)
            .map_ok(move |(file, entries)| log.clone().read_step(file, entries))
            .try_buffered(Sweep::STEPS_IN_FLIGHT);
        Ok(Some((Sweep(steps.boxed_local()), carried)))
    }

    /// `None` if little is left to read.
    fn start(&self, wanted: Vec<Wanted>, step_bytes: u64) -> Option<Start> {
        let streams = &self.state.borrow().streams.0;
        let mut found = Vec::from_iter(wanted.into_iter().filter_map(|(id, from)| {
            let span = streams.get(&id)?.span_from(from)?;
            (span.first <= from && !span.file.id.is_pack()).then_some(((id, from), span))
        }));
        found.sort_by_key(|(_, span)| span.file.id);
        let file = found.get(found.len() / STRAGGLER_SHARE)?.1.file.clone();
        found.retain(|(_, span)| (file.id.0..=file.id.0 + REACH_FILES).contains(&span.file.id.0));
        let (mut left_bytes, carried) =
            (0, Vec::from_iter(found.iter().map(|(wanted, _)| *wanted)));
        let mut left = carried.iter().flat_map(|&(id, from)| {
            streams[&id].spans_from(from).filter_map(move |span| span.cut(from, u64::MAX))
        });
        left.find(|span| {
            left_bytes += span.bytes;
            left_bytes >= LEAST_STEPS * step_bytes
        })?;
        found.retain(|(_, span)| span.file.id == file.id);
        let bytes = found
            .iter()
            .filter_map(|((_, from), span)| Some(span.cut(*from, u64::MAX)?.bytes))
            .sum();
        let in_file = found.into_iter().map(|(wanted, _)| wanted).collect();
        Some(Start { file, in_file, bytes, carried })
    }

    async fn read_step(self, file: Rc<Segment>, entries: Vec<Extent>) -> Result<Swept> {
        let mut rest = gather(&self.files, file.id, &entries).await?.unwrap_or_default();
        let (streams, bytes) = (&self.state.borrow().streams.0, rest.len() as u64);
        // A repair or a repack may have put a batch elsewhere.
        let is_retained = |batch: &Batch| {
            let span =
                streams.get(&batch.header.stream).and_then(|it| it.span_from(batch.header.last()));
            span.is_some_and(|span| span.file.id == file.id && span.first <= batch.header.last())
        };
        let mut kept = Vec::new();
        for extent in entries {
            let (offset, length) = (extent.offset.into(), rest.len().min(extent.bytes as usize));
            let corrupt = || Error::Corrupt(self.files.damage(file.id, offset, None));
            let (entry, _) =
                decode_entry(&rest.split_to(length), self.files.place(file.id, offset))
                    .ok_or_else(corrupt)?;
            for batch in batches(&entry.payload).map(|(_, batch)| batch).filter(is_retained) {
                kept.push(batch.is_intact().then_some(batch).ok_or_else(corrupt)?);
            }
        }
        Ok(Swept { batches: kept, bytes })
    }
}

/// Goes through the entries in the segments' indexes.
struct Walk {
    log: Log,
    file: FileId,
    index: u64,
    /// The entries of `file` that end before this are passed over.
    offset: u32,
    step_bytes: usize,
}

impl Walk {
    /// The entries of the next step, with their file.
    async fn step(mut self) -> Result<Option<((Rc<Segment>, Vec<Extent>), Self)>> {
        loop {
            let Some(file) = self.next_file() else { return Ok(None) };
            let mut entries = self.log.files.extents(&file, ENTRIES, self.index).await?;
            // A damaged segment can lack entries that it is listed with.
            let Some(last) = entries.last().map(Extent::last) else { return Ok(None) };
            entries.retain(|it| file.id > self.file || it.offset + it.bytes > self.offset);
            let Some(first) = entries.first().copied() else {
                self.index = last + 1;
                continue;
            };
            if first.bytes as usize > ENTRY_MAX_STEPS * self.step_bytes {
                return Ok(None);
            }
            let end = first.offset as usize + self.step_bytes.max(first.bytes as usize);
            entries.retain(|entry| (entry.offset + entry.bytes) as usize <= end);
            self.index = first.first + entries.len() as u64;
            return Ok(Some(((file, entries), self)));
        }
    }

    fn next_file(&self) -> Option<Rc<Segment>> {
        let segments = &self.log.state.borrow().segments;
        let has_more = |file: &&Rc<Segment>| {
            file.listing.get().entries.is_some_and(|(_, last)| last >= self.index)
        };
        segments.range(self.file..FileId::FIRST_PACK).map(|(_, file)| file).find(has_more).cloned()
    }
}
