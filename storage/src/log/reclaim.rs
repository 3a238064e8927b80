//! Decides which files to give up, and which are worth repacking first.

use fnv::FnvHashMap;
use itertools::Itertools;

use super::OpenLog;
use super::segment::{ENTRIES, Segment};
use crate::ids::FileId;
use crate::record::StreamId;
use crate::{Error, Log, Range, Result};

/// Small packs are merged once there are this many, so that a trickle of writes cannot pile up
/// files.
const SMALL_PACKS: usize = 8;

/// The policy for reclaiming space.
#[derive(Clone, Copy, Debug)]
pub struct Reclaim {
    /// Entries from this one on stay readable, because a follower still needs them.
    pub keep_index: u64,
    /// The disk is short, so a quarter of dead space is worth a repack, rather than a half.
    pub urgent: bool,
    /// Messages are missing, so a file that could not be read whole may be their last trace.
    pub keep_incomplete: bool,
}

impl OpenLog {
    /// The files that may go, oldest first, each with the size of its retained batches.
    fn candidates(&self, reclaim: Reclaim) -> Vec<(&Segment, u64)> {
        let mut live: FnvHashMap<FileId, u64> = FnvHashMap::default();
        for (_, span) in self.streams.spans() {
            *live.entry(span.file.id).or_default() += span.bytes;
        }
        let free = self.segments.values().filter(|segment| {
            let needed =
                segment.listing.get().entries.is_some_and(|(_, last)| last >= reclaim.keep_index);
            (segment.id.is_pack() || (segment.id < self.saved.replay && !needed))
                && !(reclaim.keep_incomplete && segment.incomplete.get())
        });
        free.map(|segment| (&**segment, live.get(&segment.id).copied().unwrap_or(0))).collect()
    }
}

impl Log {
    /// Retires the files that hold no retained data. The next checkpoint removes them.
    pub fn retire_dead(&self, reclaim: Reclaim) {
        let state = &mut *self.state.borrow_mut();
        let candidates = state.candidates(reclaim).into_iter();
        let dead: Vec<_> =
            candidates.filter(|(_, live)| *live == 0).map(|(file, _)| file.id).collect();
        for segment in dead.iter().filter_map(|id| state.segments.remove(id)) {
            if let Some((_, last)) = segment.listing.get().entries {
                state.streams.entry(ENTRIES).trim(last);
            }
            state.retired.push((state.saved.begun + 1, segment));
        }
    }

    /// Whether a checkpoint would free a file, or let one be reclaimed.
    pub fn checkpoint_frees_room(&self) -> bool {
        let state = self.state.borrow();
        state.saved.replay < state.writer.replay().position.file
            || state.retired.iter().any(|(serial, file)| {
                *serial > state.saved.durable || std::rc::Rc::strong_count(file) == 1
            })
    }

    /// The size of the files that will be gone after the next checkpoint.
    pub fn dead_bytes(&self) -> u64 {
        self.state.borrow().retired.iter().map(|(_, file)| file.disk_bytes()).sum()
    }

    /// The items to move so that some mostly dead files retain nothing, in order.
    pub fn plan_repack(&self, reclaim: Reclaim) -> Vec<Range> {
        let state = self.state.borrow();
        let segment_bytes = state.options.segment_bytes;
        let candidates = state.candidates(reclaim);
        let is_small = |segment: &Segment| {
            segment.id.is_pack() && segment.listing.get().bytes < segment_bytes / 8
        };
        let small = candidates.iter().filter(|(segment, _)| is_small(segment)).count();
        let mut victims: Vec<_> = candidates
            .iter()
            .filter(|(segment, live)| match segment.listing.get().bytes {
                _ if is_small(segment) => small >= SMALL_PACKS,
                bytes if reclaim.urgent => *live < bytes / 4 * 3,
                bytes => *live < bytes / 2,
            })
            .filter(|(_, live)| *live > 0)
            .map(|(segment, live)| (*live, segment.id))
            .collect();
        victims.sort_unstable();
        victims.truncate(enough(victims.iter().map(|(live, _)| *live), segment_bytes / 4));
        let chosen = |id: FileId| victims.iter().any(|(_, victim)| *victim == id);
        let spans = state.streams.spans().filter(|(_, span)| chosen(span.file.id));
        spans.map(|(stream, span)| span.range(stream)).sorted().collect()
    }

    /// Copies these items into a pack. Items that cannot be read stay where they are, and the
    /// first such damage is the error.
    pub async fn repack(&self, ranges: Vec<Range>) -> Result<()> {
        let (mut pack, mut outcome, resets) = (self.pack(), Ok(()), self.resets());
        for Range { stream, mut first, last } in ranges {
            while first <= last {
                let batches = match self.read(stream, first, 256 << 10).await {
                    Err(Error::Corrupt(damage)) => {
                        first = damage.items.map_or(last, |items| items.last) + 1;
                        outcome = outcome.and(Err(Error::Corrupt(damage)));
                        continue;
                    }
                    other => other?,
                };
                first = batches.last().map_or(last, |batch| batch.header.last()) + 1;
                for batch in batches.iter().take_while(|batch| batch.header.first <= last) {
                    pack.add(batch).await?;
                }
            }
        }
        let packs = pack.finish().await?;
        if self.resets() != resets {
            return Ok(());
        }
        self.adopt(packs);
        outcome
    }

    /// The part of a range that has not been trimmed, which may be empty.
    pub fn retained(&self, range: Range) -> Range {
        let trimmed =
            self.state.borrow().streams.0.get(&range.stream).map_or(0, |held| held.trimmed);
        Range { first: range.first.max(trimmed + 1), ..range }
    }

    /// Forgets where some items are, so that no file stays for their sake. Reading them is damage.
    pub fn abandon(&self, range: Range) {
        if let Some(stream) = self.state.borrow_mut().streams.0.get_mut(&range.stream) {
            stream.uncover(range.first, range.last);
        }
    }

    /// The trims that free about `bytes`, oldest first, where `limit` gives the last sequence that
    /// each stream may lose.
    pub fn oldest(&self, bytes: u64, limit: impl Fn(StreamId) -> u64) -> Vec<(StreamId, u64)> {
        let state = self.state.borrow();
        let losable = state.streams.spans().filter_map(|(stream, span)| {
            let span = span.cut(0, limit(stream))?;
            Some((span.newest_us, stream, span.last, span.bytes))
        });
        let mut spans: Vec<_> = losable.sorted().collect();
        spans.truncate(enough(spans.iter().map(|(.., bytes)| *bytes), bytes));
        spans.into_iter().map(|(_, stream, last, _)| (stream, last)).collect()
    }
}

/// How many of these sizes it takes to reach `total`, or all of them.
fn enough(sizes: impl Iterator<Item = u64>, total: u64) -> usize {
    let before = sizes.scan(0, |sum, size| Some(std::mem::replace(sum, *sum + size)));
    before.take_while(|before| *before < total).count()
}
