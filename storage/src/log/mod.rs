//! The log: appending entries, and indexing those that were applied.

mod audit;
mod checkpoint;
mod fetched;
mod files;
mod pack;
mod read;
mod reclaim;
mod recovery;
mod remains;
mod replay;
mod scan;
mod segment;
mod sizing;
mod snapshot;
mod streams;
mod sweep;
mod times;
mod watch;
mod writer;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::task::Context;

use self::files::Files;
pub use self::pack::{Pack, Packs};
pub use self::read::View;
pub use self::reclaim::Reclaim;
pub use self::recovery::Recovered;
pub use self::remains::Remains;
use self::segment::{ENTRIES, FirstSeen, Segment};
use self::streams::{Span, StreamTable};
pub use self::sweep::{Sweep, Swept};
pub use self::times::Boundary;
use self::writer::{LogWriter, Unapplied};
use crate::disk::Disk;
use crate::format::checkpoint::Terms;
use crate::format::commit::{Commit, Entry, HardState};
use crate::format::index::Row;
use crate::ids::FileId;
use crate::record::StreamId;
use crate::{Damage, Range, Result};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The size of a busy log's segments: whole blocks, at most 2 GiB. A quiet log has smaller
    /// ones. A commit that is larger than a segment gets one to itself.
    pub segment_bytes: u64,
    /// A random number for a new log's checksums.
    pub salt: u64,
    pub on_damage: OnDamage,
    /// How many files and indexes stay open for reading.
    pub open_files: usize,
    /// Change no file. Such a log can only be read.
    pub read_only: bool,
}

/// What opening a log does about damage after its checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDamage {
    /// Trim a torn tail, and refuse to open if entries are lost.
    Refuse,
    /// Trim a torn tail, and leave lost entries out.
    Skip,
    /// Trim nothing, and report [`crate::Remains`] for peers to complete.
    Keep,
    /// As `Keep`, and assume that the log's tail is lost even if nothing shows that.
    Distrust,
}

impl OnDamage {
    pub(crate) fn keeps(self) -> bool {
        matches!(self, Self::Keep | Self::Distrust)
    }
}

/// A handle to a log. Clones share it.
#[derive(Clone)]
pub struct Log {
    pub(crate) files: Rc<Files>,
    pub(crate) state: Rc<RefCell<OpenLog>>,
}

pub(crate) struct OpenLog {
    pub options: Options,
    pub writer: LogWriter,
    /// The files that the next checkpoint will list.
    pub segments: BTreeMap<FileId, Rc<Segment>>,
    /// Files that are no longer needed, with the serial of the first checkpoint that omits them.
    pub retired: Vec<(u64, Rc<Segment>)>,
    pub streams: StreamTable,
    pub terms: Terms,
    pub applied: u64,
    pub next_pack: FileId,
    pub fetched: FetchedPacks,
    pub saved: Saved,
    /// The last file that [`Log::watch`] looked at.
    pub watched: FileId,
    pub resets: u64,
}

/// The packs of a snapshot that is being fetched.
#[derive(Default)]
pub(crate) struct FetchedPacks {
    /// Each pack with its index rows and its snapshot's term.
    packs: Vec<(Rc<Segment>, Vec<Row>, u64)>,
    markers: Vec<(FileId, String)>,
    /// Those that are still being written.
    pub open: Vec<std::rc::Weak<Segment>>,
}

/// What is known of the checkpoints.
pub(crate) struct Saved {
    /// The serial of the last one that was begun.
    pub begun: u64,
    /// The serial of the last one that both copies hold.
    pub durable: u64,
    /// The copy to overwrite first, because the other is known to be good.
    pub first_copy: usize,
    /// The segment in which replay starts, by the last durable checkpoint.
    pub replay: FileId,
    /// What the writer had written when the last checkpoint was begun.
    pub written_bytes: u64,
    /// The size of both copies.
    pub bytes: u64,
}

impl Log {
    /// Queues one durable write. [`Log::poll_durable`] carries it out.
    pub fn append(&self, entries: Vec<Entry>, hard_state: HardState) {
        self.state.borrow_mut().writer.queued.push_back(Commit { entries, hard_state });
    }

    /// Moves the writes on, and returns how many more appends are durable, in order. The context
    /// is woken when there may be more. After an error the log must be dropped.
    pub fn poll_durable(&self, context: &mut Context<'_>) -> Result<usize> {
        let state = &mut *self.state.borrow_mut();
        let finished = state.writer.poll(context)?;
        state.segments.extend(state.writer.started.drain(..).map(|started| (started.id, started)));
        Ok(finished)
    }

    /// The last durable hard state.
    pub fn hard_state(&self) -> HardState {
        self.state.borrow().writer.hard_state
    }

    /// How many appends are not durable yet.
    pub fn pending_appends(&self) -> usize {
        self.state.borrow().writer.pending()
    }

    /// Makes the batches of the durable entries up to `index` readable. They must be committed.
    pub fn apply(&self, index: u64) {
        let state = &mut *self.state.borrow_mut();
        let is_committed = |placed: &mut Unapplied| placed.entry.index <= index;
        while let Some(placed) = state.writer.unapplied.pop_front_if(is_committed) {
            state.terms.push(placed.entry.index, placed.entry.term);
            state.applied = placed.entry.index;
            placed.segment.index(&placed.entry, placed.offset, |stream, extent| {
                state.streams.entry(stream).cover(Span {
                    file: placed.segment.clone(),
                    first: extent.first,
                    last: extent.last(),
                    bytes: extent.bytes.into(),
                    newest_us: extent.appended_us,
                });
            });
        }
        assert!(state.applied >= index, "entry {index} is applied before it is durable");
    }

    /// Gives up the [`crate::Remains`], once what replaces them is durable. The next checkpoint
    /// makes this durable.
    pub fn give_up_remains(&self) {
        self.state.borrow_mut().writer.hold = None;
    }

    /// The retained items that are known to be lost without reading any.
    pub fn missing(&self) -> Vec<Damage> {
        let streams = &self.state.borrow().streams;
        let gone =
            streams.spans().filter(|(_, span)| matches!(span.file.seen.get(), FirstSeen::Missing));
        let gone = gone.map(|(id, span)| self.files.damage(span.file.id, 0, Some(span.range(id))));
        streams.uncovered().into_iter().map(|gap| self.gap(gap)).chain(gone).collect()
    }

    /// Reports items as lost, with the file that most likely had them.
    pub fn gap(&self, items: Range) -> Damage {
        let state = self.state.borrow();
        let mut suspects = state.segments.values().filter(|file| file.incomplete.get());
        match (suspects.next(), suspects.next()) {
            (Some(only), None) => self.files.damage(only.id, 0, Some(items)),
            _ => Damage { path: self.files.disk.path(""), offset: 0, items: Some(items) },
        }
    }

    /// Whether the segment that is being written is far larger than new ones are. Each append then
    /// helps to leave it behind, so that it can be reclaimed.
    pub fn is_oversized(&self) -> bool {
        self.state.borrow().writer.is_oversized()
    }

    /// Lets time pass, so that a log that has gone quiet gets small segments again.
    pub fn tick(&self, now_ms: u64) {
        if self.state.borrow_mut().writer.sizing.is_due(now_ms) {
            let held_bytes = self.held_bytes();
            self.state.borrow_mut().writer.sizing.halve(held_bytes, now_ms);
        }
        self.retry_spare();
    }

    /// The first entry that [`Log::read_entries`] can still give.
    pub fn first_index(&self) -> u64 {
        self.state.borrow().streams.0.get(&ENTRIES).map_or(1, |entries| entries.trimmed + 1)
    }

    /// Gives up a stream's items up to `through`.
    pub fn trim(&self, stream: StreamId, through: u64) {
        self.state.borrow_mut().streams.entry(stream).trim(through);
    }

    /// Gives up a stream for good.
    pub fn remove_stream(&self, stream: StreamId) {
        self.state.borrow_mut().streams.0.remove(&stream);
    }

    /// The size of a stream's retained batches.
    pub fn stream_bytes(&self, stream: StreamId) -> u64 {
        self.state.borrow().streams.0.get(&stream).map_or(0, |stream| stream.bytes())
    }

    /// The size of all retained batches, with those fetched for a snapshot so far.
    pub fn held_bytes(&self) -> u64 {
        let state = self.state.borrow();
        state.streams.spans().map(|(_, span)| span.bytes).sum::<u64>() + state.fetched.disk_bytes()
    }

    /// Gives up the applied entries, and keeps their batches. The next checkpoint makes this
    /// durable.
    pub fn forget_entries(&self) {
        let applied = self.state.borrow().applied;
        self.trim(ENTRIES, applied);
    }

    pub fn disk_bytes(&self) -> u64 {
        let state = self.state.borrow();
        let files = state.segments.values().chain(state.retired.iter().map(|(_, file)| file));
        files.map(|file| file.disk_bytes()).sum::<u64>()
            + state.writer.reserved_bytes()
            + state.saved.bytes
            + state.fetched.disk_bytes()
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.files.disk
    }

    /// Tries again to make the next segment, if there was no room for it.
    pub fn retry_spare(&self) {
        self.state.borrow_mut().writer.starved = false;
    }

    /// How many bytes a restart would replay, not counting entries that wait to be applied.
    pub fn bytes_since_checkpoint(&self) -> u64 {
        let state = self.state.borrow();
        state.writer.written_bytes - state.saved.written_bytes
    }
}
