//! Turns commits into durable writes at the tail of the log, and keeps room ready for them.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_lite::FutureExt;

use super::files::{Files, if_present};
use super::segment::Segment;
use super::sizing::Sizing;
use crate::Result;
use crate::disk::{BLOCK_BYTES, File, Pending, padded, write_all};
use crate::format::Enveloped;
use crate::format::checkpoint::CommitLink;
use crate::format::commit::{
    Commit, Entry, HEAD_BYTES, HardState, LogPoint, SegmentHead, stored_bytes,
};
use crate::ids::FileId;

/// A write to blocks that were only reserved must also update the file system's journal, which
/// doubles the latency of a small one. So zeros are written this far ahead of small commits.
const PREWRITE_AHEAD_BYTES: u64 = 4 << 20;
/// A commit can wait in the disk behind one such write.
const PREWRITE_STEP_BYTES: u64 = 256 << 10;
/// Past this mean size of a commit, the zeros would cost more bandwidth than they save latency.
const SMALL_COMMIT_BYTES: u64 = 16 << 10;

/// A segment that is, or will be, written to.
pub(crate) struct OpenSegment {
    pub segment: Rc<Segment>,
    pub file: Rc<dyn File>,
    pub bytes: u64,
    /// Its blocks before this offset have been written at some time.
    pub written: u64,
}

impl OpenSegment {
    /// Makes a segment, out of a dead one if there is any. It gets its name only once it is whole.
    pub async fn create(
        files: Rc<Files>,
        id: FileId,
        bytes: u64,
        mut dead: Option<Rc<Segment>>,
    ) -> Result<Self> {
        if let Some(large) = dead.take_if(|dead| dead.listing.get().bytes > bytes) {
            if_present(files.disk.discard(&large.id.name()).await)?;
        }
        let name = dead.as_ref().map_or(SCRATCH.to_owned(), |dead| dead.id.name());
        let file = files.named(&name, true).await?;
        if let Err(error) = file.clone().allocate(bytes).await {
            // A failed allocation can keep what it got, and leave none for a checkpoint.
            files.remove(&name).await?;
            return Err(error);
        }
        write_all(&file, &SegmentHead { salt: files.salt, file: id, bytes }.seal()).await?;
        files.disk.rename(&name, &id.name()).await?;
        files.disk.sync().await?;
        files.close(id);
        let written = dead.map_or(0, |dead| padded(dead.listing.get().end));
        let segment = Segment::new(id, bytes);
        files.look_at(std::slice::from_ref(&segment)).await?;
        Ok(Self { segment, file, bytes, written })
    }
}

/// The name of a segment that is being made.
pub(crate) const SCRATCH: &str = "segment.new";

/// A durable entry that has not been applied.
pub(crate) struct Unapplied {
    pub entry: Entry,
    pub segment: Rc<Segment>,
    pub offset: u64,
    pub commit: CommitLink,
}

/// Set while there is damage that is not repaired, so that the next start meets it again.
#[derive(Clone, Copy)]
pub(crate) struct Hold {
    /// Where replay has to start.
    pub replay: CommitLink,
    /// New commits claim no more than this as durable, or a torn write would come to look corrupt.
    pub confirmed: LogPoint,
}

struct PendingWrite {
    start: LogPoint,
    write: Option<Pending<()>>,
    placed: Vec<Unapplied>,
    hard_state: HardState,
    next: CommitLink,
}

pub(crate) struct LogWriter {
    files: Rc<Files>,
    pub sizing: Sizing,
    pub active: OpenSegment,
    pub spare: Option<OpenSegment>,
    /// The spare that is being made, and its size.
    preparing: Option<(u64, Pending<OpenSegment>)>,
    /// The file system had no room for a spare. No other is tried until this is cleared.
    pub starved: bool,
    /// Dead segments, which become spares.
    pub recyclable: Vec<Rc<Segment>>,
    zeroing: Option<(LogPoint, Pending<()>)>,
    mean_commit_bytes: u64,
    pub queued: VecDeque<Commit>,
    in_flight: VecDeque<PendingWrite>,
    tail: CommitLink,
    /// Where the log is durable up to.
    pub durable: CommitLink,
    /// Where the last commit that this writer made durable starts.
    pub last_commit: Option<LogPoint>,
    pub hold: Option<Hold>,
    pub hard_state: HardState,
    pub unapplied: VecDeque<Unapplied>,
    /// Segments that were started since the log last took them.
    pub started: Vec<Rc<Segment>>,
    pub written_bytes: u64,
    failed: bool,
}

impl LogWriter {
    pub fn new(files: Rc<Files>, sizing: Sizing, active: OpenSegment, tail: CommitLink) -> Self {
        Self {
            files,
            sizing,
            active,
            spare: None,
            preparing: None,
            starved: false,
            recyclable: Vec::new(),
            zeroing: None,
            mean_commit_bytes: 0,
            queued: VecDeque::new(),
            in_flight: VecDeque::new(),
            tail,
            durable: tail,
            last_commit: None,
            hold: None,
            hard_state: HardState::default(),
            unapplied: VecDeque::new(),
            started: Vec::new(),
            written_bytes: 0,
            failed: false,
        }
    }

    pub fn pending(&self) -> usize {
        self.queued.len() + self.in_flight.len()
    }

    /// Where a replay would have to start now.
    pub fn replay(&self) -> CommitLink {
        let unapplied = self.unapplied.front().map_or(self.durable, |first| first.commit);
        self.hold.map_or(unapplied, |hold| hold.replay)
    }

    /// How far the log is known to have been written whole.
    pub fn confirmed(&self) -> LogPoint {
        self.hold.map_or(self.durable.position, |hold| hold.confirmed)
    }

    /// The size of the files that wait to be written to.
    pub fn reserved_bytes(&self) -> u64 {
        let spare = self.spare.as_ref().map(|spare| spare.bytes);
        let dead = self.recyclable.iter().map(|dead| dead.listing.get().bytes);
        dead.chain(spare).chain(self.preparing.as_ref().map(|(bytes, _)| *bytes)).sum()
    }

    /// Whether to leave the active segment before it is full, so that its room can be reclaimed.
    pub fn is_oversized(&self) -> bool {
        let bytes = self.active.segment.listing.get().bytes;
        // Without a spare the disk may be full, and this segment the only room for ACKs.
        bytes > self.sizing.max_bytes || (self.spare.is_some() && self.sizing.is_wasteful(bytes))
    }

    /// Moves every operation on, and returns how many more commits are durable.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Result<usize> {
        assert!(!self.failed, "what a failed write left on the disk is unknown");
        let advanced = self.advance(context);
        self.failed = advanced.is_err();
        advanced
    }

    fn advance(&mut self, context: &mut Context<'_>) -> Result<usize> {
        loop {
            self.poll_spare(context)?;
            self.poll_zeroing(context)?;
            let active = self.active.segment.id;
            while self.issue() {}
            if self.active.segment.id == active {
                break;
            }
        }
        for commit in &mut self.in_flight {
            if let Some(Poll::Ready(written)) =
                commit.write.as_mut().map(|write| write.poll(context))
            {
                written?;
                commit.write = None;
            }
        }
        let mut finished = 0;
        while let Some(commit) = self.in_flight.pop_front_if(|commit| commit.write.is_none()) {
            commit.placed.into_iter().for_each(|placed| place(&mut self.unapplied, placed));
            (self.durable, self.hard_state) = (commit.next, commit.hard_state);
            self.last_commit = Some(commit.start);
            finished += 1;
        }
        Ok(finished)
    }

    fn poll_spare(&mut self, context: &mut Context<'_>) -> Result<()> {
        if self.spare.is_none() && self.preparing.is_none() && !self.starved {
            let (id, dead) = (self.active.segment.id.next(), self.recyclable.pop());
            let bytes = self.sizing.next_bytes();
            let create = OpenSegment::create(self.files.clone(), id, bytes, dead);
            self.preparing = Some((bytes, Box::pin(create)));
        }
        if let Some(Poll::Ready(prepared)) =
            self.preparing.as_mut().map(|(_, create)| create.poll(context))
        {
            self.preparing = None;
            match prepared {
                Err(error) if error.is_full() || error.is_transient() => self.starved = true,
                other => self.spare = Some(other?),
            }
        }
        Ok(())
    }

    fn poll_zeroing(&mut self, context: &mut Context<'_>) -> Result<()> {
        loop {
            if self.zeroing.is_none() && self.mean_commit_bytes <= SMALL_COMMIT_BYTES {
                self.zeroing = self.start_zeroing();
            }
            let Some((_, write)) = &mut self.zeroing else { return Ok(()) };
            let Poll::Ready(written) = write.poll(context) else { return Ok(()) };
            self.zeroing = None;
            written?;
        }
    }

    fn start_zeroing(&mut self) -> Option<(LogPoint, Pending<()>)> {
        let tail = self.tail.position.offset;
        if tail == BLOCK_BYTES && self.active.segment.id == FileId(1) {
            return None;
        }
        let horizon = tail + PREWRITE_AHEAD_BYTES;
        // The gap keeps the next few commits from having to wait for the zeros.
        let from = self.active.written.max(tail + 16 * SMALL_COMMIT_BYTES);
        let (open, from, horizon) = match &mut self.spare {
            _ if from < self.active.bytes => (&mut self.active, from, horizon),
            Some(spare) => {
                let from = spare.written.max(BLOCK_BYTES);
                (spare, from, horizon.saturating_sub(self.active.bytes))
            }
            None => return None,
        };
        if from >= horizon.min(open.bytes) {
            return None;
        }
        open.written = open.bytes.min(from + PREWRITE_STEP_BYTES);
        let length = (open.written - from) as usize;
        let write = open.file.clone().write(from, length, &mut |out| out.fill(0));
        Some((LogPoint { file: open.segment.id, offset: from }, write))
    }

    /// Starts the write of the next queued commit, unless it has to wait for room.
    fn issue(&mut self) -> bool {
        let Some(commit) = self.queued.front() else { return false };
        let length = padded(commit.length() as u64);
        let offset = self.tail.position.offset;
        if offset > BLOCK_BYTES && (offset + length > self.active.bytes || self.is_oversized()) {
            let Some(spare) = self.spare.take() else { return false };
            self.tail.position = LogPoint { file: spare.segment.id, offset: BLOCK_BYTES };
            self.started.push(spare.segment.clone());
            self.active = spare;
        }
        let (link, LogPoint { file, offset }) = (self.tail, self.tail.position);
        let end = LogPoint { file, offset: offset + length };
        if self.zeroing.as_ref().is_some_and(|(from, _)| from.file == file && *from < end) {
            return false;
        }
        let Some(commit) = self.queued.pop_front() else { return false };
        let (place, mut crc) = (self.files.place(file, offset), 0);
        let write = self.active.file.clone().write(offset, length as usize, &mut |out| {
            crc = commit.encode(out, place, link.previous, self.confirmed());
        });
        self.tail = CommitLink { position: end, previous: crc };
        self.written_bytes += length;
        self.sizing.wrote(length);
        self.mean_commit_bytes = (self.mean_commit_bytes * 15 + length) / 16;

        let mut next = offset + HEAD_BYTES as u64;
        let placed = commit.entries.into_iter().map(|entry| {
            let offset = next;
            next += stored_bytes(&entry) as u64;
            Unapplied { entry, segment: self.active.segment.clone(), offset, commit: link }
        });
        let (placed, hard_state) = (placed.collect(), commit.hard_state);
        let (start, next, write) = (link.position, self.tail, Some(write));
        self.in_flight.push_back(PendingWrite { start, write, placed, hard_state, next });
        true
    }
}

/// Adds an entry, which supersedes those at or above its index.
pub(crate) fn place(unapplied: &mut VecDeque<Unapplied>, placed: Unapplied) {
    while unapplied.pop_back_if(|last| last.entry.index >= placed.entry.index).is_some() {}
    unapplied.push_back(placed);
}
