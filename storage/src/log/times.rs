//! Finds the position in a stream that a time or a size stands for, from the indexes alone.
//!
//! A lost item counts as before the boundary only if a later item is, so no answer depends on what
//! cannot be read.

use crate::format::index::Extent;
use crate::record::StreamId;
use crate::{Log, Range, Result};

/// A position between two items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Boundary {
    /// The last item that is known to lie before it.
    pub last: u64,
    /// The lost items that follow that one, any of which may lie before it too.
    pub unknown: Option<Range>,
}

/// Where a batch lies, seen from a boundary.
enum BatchSide {
    Before,
    After,
    /// Its time makes no sense, so its neighbours decide.
    Unclear,
}

impl Log {
    /// Where the batches that were appended before `time_us` end. A batch from after `now_us` got
    /// its time from a wrong clock, and counts as no later than the one that follows it.
    pub fn before(
        &self,
        stream: StreamId,
        time_us: u64,
        now_us: u64,
    ) -> impl Future<Output = Result<Boundary>> + use<> {
        let side = move |extent: &Extent| match extent.appended_us {
            appended_us if appended_us < time_us => BatchSide::Before,
            appended_us if appended_us > now_us => BatchSide::Unclear,
            _ => BatchSide::After,
        };
        self.walk(stream, self.surely_before(stream, time_us), side)
    }

    /// A quick and cautious [`Log::before`], which passes only whole files.
    pub fn surely_before(&self, stream: StreamId, time_us: u64) -> u64 {
        let state = self.state.borrow();
        let spans = state.streams.0.get(&stream).into_iter().flat_map(|stream| &stream.spans);
        spans.rev().find(|span| span.newest_us < time_us).map_or(0, |span| span.last)
    }

    /// The last sequence to give up so that the whole batches after it fit in `bytes`.
    pub fn last_beyond(
        &self,
        stream: StreamId,
        bytes: u64,
    ) -> impl Future<Output = Result<u64>> + use<> {
        let (mut excess, mut passed) = (self.stream_bytes(stream).saturating_sub(bytes), 0);
        let walk = (excess > 0).then(|| {
            for (last, size) in self.file_sizes(stream, 0) {
                if size >= excess {
                    break;
                }
                (excess, passed) = (excess - size, last);
            }
            self.walk(stream, passed, move |extent| {
                let side = if excess > 0 { BatchSide::Before } else { BatchSide::After };
                excess = excess.saturating_sub(extent.bytes.into());
                side
            })
        });
        async move {
            let Some(walk) = walk else { return Ok(0) };
            Ok(walk.await?.last)
        }
    }

    /// The last sequence and the size of each file's part of a stream, after item `passed`. The
    /// size of a part that is cut is in proportion to its items.
    pub fn file_sizes(&self, stream: StreamId, passed: u64) -> Vec<(u64, u64)> {
        let state = self.state.borrow();
        let spans = state.streams.0.get(&stream).into_iter().flat_map(|stream| &stream.spans);
        let rest = spans.filter_map(|span| span.cut(passed + 1, u64::MAX));
        rest.map(|span| (span.last, span.bytes)).collect()
    }

    /// Gives `each` the first and last sequence and the size of every batch that holds some of the
    /// items after `passed`, up to item `last`.
    pub async fn batch_sizes(
        &self,
        stream: StreamId,
        (passed, last): (u64, u64),
        mut each: impl FnMut(u64, u64, u64),
    ) -> Result<()> {
        let side = |extent: &Extent| {
            if extent.first > last {
                return BatchSide::After;
            }
            each(extent.first, extent.last(), extent.bytes.into());
            BatchSide::Before
        };
        self.walk(stream, passed, side).await.map(drop)
    }

    /// Goes on from item `passed` of the stream as it is now, up to the first batch that lies after
    /// the boundary.
    fn walk<F: FnMut(&Extent) -> BatchSide>(
        &self,
        stream: StreamId,
        passed: u64,
        mut side: F,
    ) -> impl Future<Output = Result<Boundary>> + use<F> {
        let held = self.state.borrow().streams.0.get(&stream).cloned().unwrap_or_default();
        let files = self.files.clone();
        async move {
            let mut boundary = Boundary { last: passed.max(held.trimmed), unknown: None };
            let mut seen = boundary.last;
            let gap = |seen: u64, last: u64| {
                (seen < last).then_some(Range { stream, first: seen + 1, last })
            };
            while let Some(span) = held.span_from(seen + 1).filter(|_| seen < held.last) {
                let extents = files.extents(&span.file, stream, span.first.max(seen + 1)).await?;
                let before = seen;
                for extent in extents.iter().take_while(|extent| extent.first <= span.last) {
                    boundary.unknown = boundary.unknown.or(gap(seen, extent.first - 1));
                    seen = extent.last();
                    match side(extent) {
                        BatchSide::Before => boundary = Boundary { last: seen, unknown: None },
                        BatchSide::After => return Ok(boundary),
                        BatchSide::Unclear => {}
                    }
                }
                if seen == before {
                    (boundary.unknown, seen) =
                        (boundary.unknown.or(gap(seen, span.last)), span.last);
                }
            }
            Ok(Boundary { unknown: boundary.unknown.or(gap(seen, held.last)), ..boundary })
        }
    }
}
