//! Installs a peer's snapshot. Committed batches are the same on every replica, so those that are
//! here already stay where they are.

use super::OpenLog;
use super::segment::ENTRIES;
use super::streams::StreamTable;
use crate::format::checkpoint::ListedFile;
use crate::format::index::Extents;
use crate::{HardState, Log, Packs, Range, Terms};

impl OpenLog {
    /// Streams that retain `ranges`, with the spans that can outlast a snapshot.
    fn reusing(&self, ranges: &[Range]) -> StreamTable {
        // The active segment goes on after the snapshot. Were its index ever rebuilt, entries that
        // never committed would lie among the applied ones, so none of its old ones may count.
        let active = self.writer.active.segment.id;
        let mut streams = StreamTable::retaining(ranges);
        for (stream, span) in self.streams.spans().filter(|(_, span)| span.file.id != active) {
            streams.cover_retained(stream, span);
        }
        streams
    }
}

impl Log {
    /// Gives up what a snapshot of these `ranges` no longer retains, which makes room for it, and
    /// returns the parts of them that have to be fetched.
    pub fn prepare_snapshot(&self, ranges: &[Range]) -> Vec<Range> {
        let state = &mut *self.state.borrow_mut();
        let wanted = state.reusing(ranges);
        for (id, stream) in state.streams.0.iter_mut().filter(|(id, _)| **id != ENTRIES) {
            stream.trim(wanted.0.get(id).map_or(stream.last, |wanted| wanted.trimmed));
        }
        wanted.uncovered()
    }

    /// Makes a stream retain this range again, when a snapshot that was prepared for will never
    /// arrive. What was given up for it is then missing, and its next item follows the range.
    pub fn untrim(&self, Range { stream, first, last }: Range) {
        let mut state = self.state.borrow_mut();
        let stream = state.streams.entry(stream);
        (stream.trimmed, stream.last) = (first - 1, last);
    }

    /// Gives up everything, as a step towards another history. No append may be pending. The next
    /// checkpoint makes this durable.
    pub fn forget_all(&self) {
        let state = &mut *self.state.borrow_mut();
        state.streams = StreamTable::default();
        state.resets += 1;
        let active = state.writer.active.segment.id;
        let kept = state.writer.hold.map_or(active, |hold| hold.replay.position.file);
        let serial = state.saved.begun + 1;
        let old = state.segments.extract_if(.., |id, _| *id < kept || id.is_pack());
        state.retired.extend(old.map(|(_, segment)| (serial, segment)));
    }

    /// How often [`Log::forget_all`] has been called. What was read or copied before one must be
    /// dropped, since other items may have those sequences now.
    pub fn resets(&self) -> u64 {
        self.state.borrow().resets
    }

    /// Moves to a peer's snapshot as of entry `index`: its streams' `ranges`, whose missing batches
    /// are in `packs`. No append may be pending. The next checkpoint makes this durable.
    pub fn install(
        &self,
        index: u64,
        term: u64,
        ranges: &[Range],
        packs: Packs,
        hard_state: HardState,
    ) {
        {
            let state = &mut *self.state.borrow_mut();
            assert_eq!(state.writer.pending(), 0, "an append would land after the snapshot");
            state.writer.unapplied.clear();
            state.writer.hard_state = hard_state;
            state.streams = state.reusing(ranges);
            state.streams.entry(ENTRIES).trim(index);
            (state.applied, state.terms) = (index, Terms::default());
            state.terms.push(index, term);

            let active = &state.writer.active.segment;
            active.extents.replace(Some(Extents::new()));
            active.listing.update(|listing| ListedFile { entries: None, end: 0, ..listing });
        }
        self.adopt(packs);
    }
}
