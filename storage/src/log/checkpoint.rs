//! Saving a checkpoint, and disposing of the files that it frees.

use std::rc::Rc;

use bytes::Bytes;

use super::files::if_present;
use crate::disk::write_all;
use crate::format::Enveloped;
use crate::format::checkpoint::{COPIES, Checkpoint};
use crate::ids::FileId;
use crate::{HardState, Log, Result};

/// A copy grows in steps of this size, so that most checkpoints need no new room on the disk.
const GROWTH_BYTES: u64 = 32 << 10;
/// How many dead segments wait to be written again. The rest are removed.
const RECYCLED: usize = 1;

impl Log {
    /// Records `state` as the result of the applied entries, and returns the work of saving it.
    /// One checkpoint must end before the next begins. It is safe to go on after one that failed.
    pub fn checkpoint(&self, state: Bytes) -> impl Future<Output = Result<()>> + use<> {
        let checkpoint = self.capture(state);
        let segments = &self.state.borrow().segments;
        let dirty = segments.values().filter(|segment| segment.unwritten.get() > 0);
        let indexes: Vec<_> = dirty.map(|segment| self.files.save_index(segment)).collect();
        let log = self.clone();
        async move {
            for index in indexes {
                // An index can be rebuilt, and the checkpoint is what frees room on a full disk.
                index.await.or_else(|error| if error.is_full() { Ok(()) } else { Err(error) })?;
            }
            let replay = checkpoint.replay.position.file;
            log.save(checkpoint).await?;
            log.release_indexes(replay);
            log.remove_markers().await?;
            log.dispose().await
        }
    }

    /// Replaces the hard state that the next checkpoint records. No append may be pending.
    pub fn set_hard_state(&self, hard_state: HardState) {
        self.state.borrow_mut().writer.hard_state = hard_state;
    }

    fn capture(&self, machine: Bytes) -> Checkpoint {
        let first_index = self.first_index();
        let state = &mut *self.state.borrow_mut();
        let writer = &state.writer;
        state.saved.begun += 1;
        state.saved.written_bytes = writer.written_bytes;
        state.terms.forget_before(first_index - 1);
        Checkpoint {
            serial: state.saved.begun,
            salt: self.files.salt,
            applied: state.applied,
            terms: state.terms.clone(),
            hard_state: writer.hard_state,
            replay: writer.replay(),
            durable: writer.confirmed(),
            files: state.segments.values().map(|segment| segment.listing.get()).collect(),
            streams: state.streams.ranges(),
            state: machine,
        }
    }

    /// Overwrites one copy and then the other, so that a crash can tear only one.
    async fn save(&self, mut checkpoint: Checkpoint) -> Result<()> {
        let (disk, bytes) = (&self.files.disk, checkpoint.seal());
        checkpoint.state = Bytes::new();
        let room = (bytes.len() as u64).next_multiple_of(GROWTH_BYTES);
        let first = self.state.borrow().saved.first_copy;
        let mut copies = Vec::new();
        for copy in [first, 1 - first] {
            let file = self.files.named(COPIES[copy], true).await?;
            let size = file.clone().size().await?;
            if size < room {
                file.clone().allocate(room).await?;
            }
            copies.push((copy, file, size.max(room)));
        }
        // The checkpoint names packs, so their names must be durable first.
        disk.sync().await?;
        let mut total = 0;
        for (copy, file, size) in copies {
            self.state.borrow_mut().saved.first_copy = copy;
            write_all(&file, &bytes).await?;
            // A state that has shrunk gives its room back.
            let kept = if size > 2 * room { room } else { size };
            if kept < size {
                file.truncate(kept).await?;
            }
            total += kept;
        }
        let saved = &mut self.state.borrow_mut().saved;
        (saved.durable, saved.bytes) = (checkpoint.serial, total);
        saved.replay = checkpoint.replay.position.file;
        Ok(())
    }

    /// Drops from memory the indexes that are on disk and can no longer grow.
    fn release_indexes(&self, replay: FileId) {
        for segment in self.state.borrow().segments.values() {
            let is_saved = segment.unwritten.get() == 0 && !segment.incomplete.get();
            if (segment.id < replay || segment.id.is_pack()) && is_saved {
                segment.extents.take();
            }
        }
    }

    /// Recycles or removes the retired files that no checkpoint lists and no reader holds.
    async fn dispose(&self) -> Result<()> {
        loop {
            let segment = {
                let state = &mut *self.state.borrow_mut();
                let free = state.retired.iter().position(|(serial, segment)| {
                    *serial <= state.saved.durable && Rc::strong_count(segment) == 1
                });
                let Some(free) = free else { return Ok(()) };
                state.retired.swap_remove(free).1
            };
            self.files.close(segment.id);
            self.files.remove(&segment.id.index_name()).await?;
            let reusable = {
                let state = self.state.borrow();
                !segment.id.is_pack()
                    && !segment.incomplete.get()
                    && segment.listing.get().bytes == state.writer.sizing.next_bytes()
                    && state.writer.recyclable.len() < RECYCLED
            };
            if reusable {
                let writer = &mut self.state.borrow_mut().writer;
                writer.recyclable.push(segment);
                writer.starved = false;
            } else {
                if_present(self.files.disk.discard(&segment.id.name()).await)?;
            }
        }
    }
}
