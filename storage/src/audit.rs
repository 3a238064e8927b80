//! Checks the files that reading the batches does not: heads, indexes, and the checkpoint's copies.

use crate::format::Enveloped;
use crate::format::checkpoint::{COPIES, Checkpoint};
use crate::format::commit::SegmentHead;
use crate::segment::if_present;
use crate::{Log, Result};

impl Log {
    /// The paths of the files that are damaged or missing, but hold nothing that is only there.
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
