//! Notices files that vanish or change beneath a log that is in use.
//!
//! An open file takes writes and syncs even after it has lost its name, so nothing else would fail.

use std::ops::Bound;
use std::rc::Rc;

use super::segment::{FirstSeen, Segment};
use crate::disk::BLOCK_BYTES;
use crate::format::checkpoint::COPIES;
use crate::format::commit::Head;
use crate::{Error, Log, Result};

/// How many of the older files one look covers. The next goes on from there.
const FILES_PER_LOOK: usize = 2048;

impl Log {
    /// Fails if a file that holds messages was removed, replaced or cut short, or the last commit
    /// written over. Otherwise says whether both copies of the checkpoint are still there.
    pub async fn watch(&self) -> Result<bool> {
        let files = self.next_to_watch();
        let names = files.iter().map(|file| file.id.name()).chain(COPIES.map(String::from));
        let stats = self.files.disk.stat(names.collect()).await?;
        for (file, stat) in files.iter().zip(&stats) {
            let how = match (file.seen.get(), *stat) {
                (FirstSeen::Missing, _) => continue,
                (_, None) => "removed",
                (FirstSeen::As(was), Some(is)) if was.inode != is.inode => "replaced",
                (FirstSeen::As(was), Some(is)) if was.bytes > is.bytes => "cut short",
                (_, Some(is)) => {
                    file.seen.set(FirstSeen::As(is));
                    continue;
                }
            };
            return Err(Error::Changed { path: self.files.disk.path(&file.id.name()), how });
        }
        self.read_back().await?;
        Ok(stats[files.len()..].iter().all(|copy| copy.is_some_and(|copy| copy.bytes > 0)))
    }

    /// The files that are written to, and some of the others. Holding them keeps their names.
    fn next_to_watch(&self) -> Vec<Rc<Segment>> {
        let state = &mut *self.state.borrow_mut();
        let (all, watched) = (&state.segments, state.watched);
        let later = all.range((Bound::Excluded(watched), Bound::Unbounded));
        let turn = later.chain(all.range(..=watched)).take(FILES_PER_LOOK);
        let mut files: Vec<_> = turn.map(|(_, file)| file.clone()).collect();
        state.watched = files.last().map_or(watched, |last| last.id);
        let open = state.writer.spare.iter().chain([&state.writer.active]);
        files.extend(open.map(|open| open.segment.clone()));
        files
    }

    /// An older copy of the segment, written over it, has the same name, inode and size.
    async fn read_back(&self) -> Result<()> {
        let (last, file, _held) = {
            let writer = &self.state.borrow().writer;
            let last = writer.last_commit.filter(|last| last.file == writer.active.segment.id);
            let Some(last) = last else { return Ok(()) };
            (last, writer.active.file.clone(), writer.active.segment.clone())
        };
        let block = file.read(last.offset, BLOCK_BYTES as usize).await?;
        match Head::decode(&block, self.files.place(last.file, last.offset)) {
            Some(_) => Ok(()),
            None => {
                let path = self.files.disk.path(&last.file.name());
                Err(Error::Changed { path, how: "written over" })
            }
        }
    }
}
