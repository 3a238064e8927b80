//! Backups: a folder of files, which is written from a running cluster and can become a new node.

pub(crate) mod contents;
mod create;
mod folder;
pub(crate) mod manifest;
pub(crate) mod new_cluster;
mod restore;
mod snapshots;

pub use mortarmq_storage::Range;
pub use mortarmq_storage::record::StreamId;

pub use self::contents::{BackupError, Progress, Summary};
pub use self::create::{Failed, Source, create};
use self::folder::Folder;
pub(crate) use self::manifest::LogSnapshot;
pub use self::restore::restore;
pub(crate) use self::snapshots::{BackupSnapshots, SnapshotContext};

/// Reads every byte of a backup. Returns what it holds, and what is damaged or missing.
pub fn verify(
    path: &std::path::Path,
    progress: Progress<'_>,
) -> Result<(Summary, Vec<BackupError>), BackupError> {
    let folder = Folder::open(path)?;
    let (manifest, mut done) = (folder.whole_manifest()?, 0);
    let summary = Summary::of(&manifest);
    let faults = manifest.parts.iter().filter_map(|part| {
        progress(done, summary.bytes);
        done += part.bytes;
        folder.read(part).err()
    });
    Ok((summary, faults.collect()))
}
