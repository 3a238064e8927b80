//! Writes batches into packs: the way in for repacking, repair and snapshots alike.

use std::rc::Rc;

use super::segment::Segment;
use super::streams::Span;
use crate::disk::{BLOCK_BYTES, File, padded, write_all};
use crate::format::Enveloped;
use crate::format::commit::{Commit, HEAD_BYTES, LogPoint, SegmentHead};
use crate::format::index::Row;
use crate::record::{Batch, StreamId};
use crate::{Entry, HardState, Log, Result};

const COMMIT_BYTES: usize = 512 << 10;

/// Packs that are durable, and not yet part of the log. If they are dropped, the next checkpoint
/// removes their files.
pub struct Packs {
    pub(super) log: Log,
    /// Each has rows once it is whole.
    pub(super) files: Vec<(Rc<Segment>, Vec<Row>)>,
}

impl Packs {
    /// Takes over more packs of the same log.
    pub fn append(&mut self, mut more: Self) {
        self.files.append(&mut more.files);
    }
}

impl Drop for Packs {
    fn drop(&mut self) {
        let unused = self.files.drain(..).map(|(segment, _)| (0, segment));
        self.log.state.borrow_mut().retired.extend(unused);
    }
}

/// Writes batches into pack files. Each stream's batches must come in order.
pub struct Pack {
    packs: Packs,
    open: Option<(Rc<Segment>, Rc<dyn File>)>,
    buffer: Vec<u8>,
    /// The size at which a file is sealed.
    file_bytes: u64,
    /// The last item that it has.
    end: Option<(StreamId, u64)>,
    /// The term of the snapshot that it is for, if the log is to keep each file that is whole.
    fetched_for: Option<u64>,
}

impl Pack {
    /// Gives its files this size, in place of a segment's.
    #[must_use]
    pub fn sealed_at(self, file_bytes: u64) -> Self {
        Self { file_bytes, ..self }
    }

    /// Adds a batch, unless that is the one added last.
    pub async fn add(&mut self, batch: &Batch) -> Result<()> {
        let end = Some((batch.header.stream, batch.header.last()));
        if std::mem::replace(&mut self.end, end) == end {
            return Ok(());
        }
        self.buffer.extend_from_slice(batch.record());
        if self.buffer.len() >= COMMIT_BYTES.min(self.file_bytes as usize) {
            self.flush().await?;
            if self.open.as_ref().is_some_and(|(open, _)| open.disk_bytes() >= self.file_bytes) {
                self.seal().await?;
            }
        }
        Ok(())
    }

    /// Makes everything durable.
    pub async fn finish(mut self) -> Result<Packs> {
        self.flush().await?;
        self.seal().await?;
        Ok(self.packs)
    }

    async fn flush(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let (segment, file) = match &self.open {
            Some(open) => open.clone(),
            None => self.start().await?,
        };
        let entry = Entry { index: 0, term: 0, payload: std::mem::take(&mut self.buffer).into() };
        let commit = Commit { entries: vec![entry], hard_state: HardState::default() };
        let (id, offset) = (segment.id, segment.listing.get().bytes);
        let place = self.packs.log.files.place(id, offset);
        let write = file.write(offset, padded(commit.length() as u64) as usize, &mut |out| {
            commit.encode(out, place, 0, LogPoint { file: id, offset });
        });
        write.await?;
        segment.index(&commit.entries[0], offset + HEAD_BYTES as u64, |_, _| ());
        Ok(())
    }

    async fn start(&mut self) -> Result<(Rc<Segment>, Rc<dyn File>)> {
        let Log { files, state } = &self.packs.log;
        let id = state.borrow().next_pack;
        state.borrow_mut().next_pack = id.next();
        let segment = Segment::new(id, BLOCK_BYTES);
        state.borrow_mut().fetched.open.extend(self.fetched_for.map(|_| Rc::downgrade(&segment)));
        self.packs.files.push((segment.clone(), Vec::new()));
        let file = files.named(&id.name(), true).await?;
        let head = SegmentHead { salt: files.salt, file: id, bytes: BLOCK_BYTES };
        write_all(&file, &head.seal()).await?;
        Ok(self.open.insert((segment, file)).clone())
    }

    async fn seal(&mut self) -> Result<()> {
        let Some((segment, _)) = self.open.take() else { return Ok(()) };
        let files = &self.packs.log.files;
        files.save_index(&segment).await?;
        let rows = files.rows(&segment).await?;
        segment.extents.take();
        self.packs.files.pop();
        match self.fetched_for {
            Some(term) => self.packs.log.keep_fetched(segment, rows, term).await?,
            None => self.packs.files.push((segment, rows)),
        }
        Ok(())
    }
}

impl Log {
    pub fn pack(&self) -> Pack {
        let (packs, file_bytes) = (self.no_packs(), self.state.borrow().options.segment_bytes);
        Pack { packs, file_bytes, open: None, buffer: Vec::new(), end: None, fetched_for: None }
    }

    /// Starts writing packs for a snapshot of this term. They wait for [`Log::take_fetched`].
    pub fn pack_fetched(&self, term: u64) -> Pack {
        Pack { fetched_for: Some(term), ..self.pack() }
    }

    pub fn no_packs(&self) -> Packs {
        Packs { log: self.clone(), files: Vec::new() }
    }

    /// Reads the retained items that `packs` hold from them from now on. The next checkpoint makes
    /// this durable.
    pub fn adopt(&self, mut packs: Packs) {
        let state = &mut *self.state.borrow_mut();
        for (segment, rows) in packs.files.drain(..) {
            for row in &rows {
                state.streams.cover_retained(row.range.stream, &Span::of(&segment, row));
            }
            state.segments.insert(segment.id, segment);
        }
    }
}
