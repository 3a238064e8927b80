//! Checks what reading the batches does not: framing, indexes, and the checkpoint's copies.

use super::files::if_present;
use super::segment::Segment;
use crate::disk::BLOCK_BYTES;
use crate::format::Enveloped;
use crate::format::checkpoint::{COPIES, Checkpoint};
use crate::format::commit::SegmentHead;
use crate::{Log, Result};

impl Log {
    /// Names whatever is damaged or missing, other than batches.
    pub async fn audit(&self) -> Result<Vec<String>> {
        let (disk, mut faulty) = (&self.files.disk, Vec::new());
        for name in COPIES {
            let intact = match if_present(disk.open(name, false).await)? {
                Some(file) => Checkpoint::load(&file, disk.path(name)).await?.is_some(),
                None => false,
            };
            faulty.extend((!intact).then(|| disk.path(name)));
        }
        let segments: Vec<_> = self.state.borrow().segments.values().cloned().collect();
        for segment in segments {
            if let Some(file) = self.files.open(segment.id).await? {
                let path = disk.path(&segment.id.name());
                faulty.extend(
                    SegmentHead::load(&file, path.clone())
                        .await?
                        .is_none()
                        .then(|| format!("the head of {path}")),
                );
            }
            faulty.extend(self.first_bad_commit(&segment).await?);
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

    /// Looks at what surrounds a file's batches.
    async fn first_bad_commit(&self, segment: &Segment) -> Result<Option<String>> {
        let Some(mut scanner) = self.files.scanner(segment.id).await? else {
            return Ok(None);
        };
        let mut offset = BLOCK_BYTES;
        while offset < segment.listing.get().end {
            match scanner.commit_at(offset).await?.filter(|scanned| scanned.entries.is_some()) {
                Some(scanned) => offset += scanned.disk_bytes(),
                None => {
                    let path = self.files.disk.path(&segment.id.name());
                    return Ok(Some(format!("the framing at offset {offset} of {path}")));
                }
            }
        }
        Ok(None)
    }
}
