//! Checks what reading the batches does not: framing, indexes, and the checkpoint's copies.

use super::files::load;
use crate::disk::BLOCK_BYTES;
use crate::format::Enveloped;
use crate::format::checkpoint::{COPIES, Checkpoint};
use crate::format::commit::SegmentHead;
use crate::{Log, Result};

impl Log {
    /// Names whatever is damaged or missing, other than batches.
    pub async fn audit(&self) -> Result<Vec<String>> {
        let (disk, mut faulty) = (self.disk(), Vec::new());
        for name in COPIES {
            if load::<Checkpoint>(disk, name).await?.is_none() {
                faulty.push(disk.path(name));
            }
        }
        let segments: Vec<_> = self.state.borrow().segments.values().cloned().collect();
        for segment in segments {
            if let Some(mut scanner) = self.files.scanner(segment.id).await? {
                let (path, mut offset) = (disk.path(&segment.id.name()), BLOCK_BYTES);
                if SegmentHead::load(&scanner.file, path.clone()).await?.is_none() {
                    faulty.push(format!("the head of {path}"));
                }
                while offset < segment.listing.get().end {
                    let scanned = scanner.commit_at(offset).await?;
                    let Some(sound) = scanned.filter(|scanned| scanned.entries.is_some()) else {
                        faulty.push(format!("the framing at offset {offset} of {path}"));
                        break;
                    };
                    offset += sound.disk_bytes();
                }
            }
            if segment.extents.borrow().is_none() {
                self.files.reopen_index(&segment).await?;
                if segment.unwritten.get() == 0 {
                    segment.extents.take();
                }
            }
            faulty.extend(segment.index_damaged.get().then(|| disk.path(&segment.id.index_name())));
        }
        Ok(faulty)
    }
}
