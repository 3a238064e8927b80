//! Which file holds which items of each stream.
//!
//! This is all that stays in memory of a sealed file's index: one span for each stream in it.

use std::collections::VecDeque;
use std::rc::Rc;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::segment::{ENTRIES, Segment};
use crate::Range;
use crate::format::index::Row;
use crate::record::StreamId;

/// Consecutive items in one file. It keeps that file from being recycled or removed.
#[derive(Clone)]
pub(crate) struct Span {
    pub file: Rc<Segment>,
    pub first: u64,
    pub last: u64,
    /// Exact until the span is shortened, and then estimated in proportion to its items.
    pub bytes: u64,
    pub newest_us: u64,
}

impl Span {
    pub fn of(file: &Rc<Segment>, row: &Row) -> Self {
        let (first, last) = (row.range.first, row.range.last);
        Self { file: file.clone(), first, last, bytes: row.bytes, newest_us: row.newest_us }
    }

    pub fn range(&self, stream: StreamId) -> Range {
        Range { stream, first: self.first, last: self.last }
    }

    pub fn cut(&self, first: u64, last: u64) -> Option<Self> {
        let (first, last) = (first.max(self.first), last.min(self.last));
        let share = u128::from(last.checked_sub(first)? + 1) * u128::from(self.bytes);
        let bytes = share.div_ceil(u128::from(self.last - self.first + 1)) as u64;
        Some(Self { first, last, bytes, ..self.clone() })
    }
}

/// The retained items of a stream. Those that no span covers are lost.
#[derive(Clone, Default)]
pub(crate) struct Stream {
    pub trimmed: u64,
    pub last: u64,
    pub spans: VecDeque<Span>,
}

impl Stream {
    /// Adds a span, which replaces whatever covered its items.
    pub fn cover(&mut self, span: Span) {
        let Some(span) = span.cut(self.trimmed + 1, u64::MAX) else { return };
        self.last = self.last.max(span.last);
        let at = self.uncover(span.first, span.last);
        match at.checked_sub(1).map(|before| &mut self.spans[before]) {
            Some(before) if before.last + 1 == span.first && before.file.id == span.file.id => {
                before.last = span.last;
                before.bytes += span.bytes;
                before.newest_us = before.newest_us.max(span.newest_us);
            }
            _ => self.spans.insert(at, span),
        }
    }

    /// Cuts these items out of the spans, and returns where a span of them would go.
    pub fn uncover(&mut self, first: u64, last: u64) -> usize {
        if self.spans.back().is_none_or(|back| back.last < first) {
            return self.spans.len();
        }
        let at = self.spans.partition_point(|old| old.last < first);
        let end = self.spans.partition_point(|old| old.first <= last);
        let old: Vec<_> = self.spans.drain(at..end).collect();
        if let Some(after) = old.last().and_then(|old| old.cut(last + 1, u64::MAX)) {
            self.spans.insert(at, after);
        }
        let Some(before) = old.first().and_then(|old| old.cut(0, first - 1)) else { return at };
        self.spans.insert(at, before);
        at + 1
    }

    pub fn trim(&mut self, through: u64) {
        self.trimmed = self.trimmed.max(through);
        self.last = self.last.max(through);
        while let Some(front) = self.spans.pop_front_if(|front| front.first <= through) {
            if let Some(rest) = front.cut(through + 1, u64::MAX) {
                self.spans.push_front(rest);
            }
        }
    }

    /// The span that holds `sequence`, or else the next one.
    pub fn span_from(&self, sequence: u64) -> Option<&Span> {
        self.spans_from(sequence).next()
    }

    pub fn spans_from(&self, sequence: u64) -> impl Iterator<Item = &Span> {
        self.spans.range(self.spans.partition_point(|span| span.last < sequence)..)
    }

    pub fn bytes(&self) -> u64 {
        self.spans.iter().map(|span| span.bytes).sum()
    }
}

#[derive(Clone, Default)]
pub(crate) struct StreamTable(pub FnvHashMap<StreamId, Stream>);

impl StreamTable {
    /// Streams that retain these ranges, and have no spans yet.
    pub fn retaining(ranges: &[Range]) -> Self {
        let stream = |range: &Range| Stream {
            trimmed: range.first.saturating_sub(1),
            last: range.last,
            spans: VecDeque::new(),
        };
        Self(ranges.iter().map(|range| (range.stream, stream(range))).collect())
    }

    pub fn entry(&mut self, stream: StreamId) -> &mut Stream {
        self.0.entry(stream).or_default()
    }

    /// Adds the part of a span that its stream retains, if the stream still exists.
    pub fn cover_retained(&mut self, stream: StreamId, span: &Span) {
        if let Some(stream) = self.0.get_mut(&stream)
            && let Some(span) = span.cut(0, stream.last)
        {
            stream.cover(span);
        }
    }

    /// What each stream retains, in order.
    pub fn ranges(&self) -> Vec<Range> {
        let range =
            |stream, held: &Stream| Range { stream, first: held.trimmed + 1, last: held.last };
        self.0.iter().map(|(id, held)| range(*id, held)).sorted().collect()
    }

    /// The same, without the stream of entries.
    pub fn batch_ranges(&self) -> Vec<Range> {
        self.ranges().into_iter().filter(|range| range.stream != ENTRIES).collect()
    }

    /// The retained batches' items that no span covers, in order.
    pub fn uncovered(&self) -> Vec<Range> {
        Range::uncovered(&self.batch_ranges(), self.spans().map(|(id, span)| span.range(id)))
    }

    /// Every span of a stream of batches, in no order.
    pub fn spans(&self) -> impl Iterator<Item = (StreamId, &Span)> {
        let streams = self.0.iter().filter(|(id, _)| **id != ENTRIES);
        streams.flat_map(|(&id, stream)| stream.spans.iter().map(move |span| (id, span)))
    }
}
