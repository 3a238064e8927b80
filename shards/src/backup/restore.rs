//! Turns a backup into the data of a single node.

use std::path::Path;

use mortarmq_storage::{Log, OnDamage, Options};

use super::contents::{BackupError, Progress, Summary};
use super::folder::{Folder, fault, names};
use super::manifest::Manifest;
use super::new_cluster;
use crate::model::GroupName;
use crate::runtime::{DataDir, NodeError, RESTORING, host, random};

/// The size of the packs, and of a log's first segment. The node's own size applies from the
/// second.
const PACK_BYTES: u64 = 16 << 20;
const SEGMENT_BYTES: u64 = 256 << 10;

impl From<NodeError> for BackupError {
    fn from(error: NodeError) -> Self {
        Self(error.to_string())
    }
}

impl From<mortarmq_storage::Error> for BackupError {
    fn from(error: mortarmq_storage::Error) -> Self {
        Self(error.to_string())
    }
}

/// Writes node 1 of a new cluster into a folder that is empty or missing, or leaves it empty.
pub fn restore(
    path: &Path,
    data_dir: &Path,
    progress: Progress<'_>,
) -> Result<Summary, BackupError> {
    let folder = Folder::open(path)?;
    let manifest = folder.whole_manifest()?;
    let is_free =
        |names: Vec<String>| names.is_empty() || names.iter().any(|name| name == RESTORING);
    let taken =
        fault(data_dir, "is not empty, and is left as it is; give an empty or missing folder");
    if data_dir.exists() && !is_free(names(data_dir)?) {
        return Err(taken);
    }
    let target = host::prepare(data_dir)?;
    // Another restore may have ended while this one waited for the lock.
    if target.has_logs() && !target.is_restoring() {
        return Err(taken);
    }
    let executor = host::executor()?;
    target.set_restoring(true)?;
    target.clear()?;
    let written = executor.run(write(&folder, &manifest, &target, progress));
    if written.is_err() {
        target.clear()?;
    }
    target.set_restoring(false)?;
    written.map(|()| Summary::of(&manifest))
}

async fn write(
    folder: &Folder,
    manifest: &Manifest,
    target: &DataDir,
    progress: Progress<'_>,
) -> Result<(), BackupError> {
    let (snapshot, total, mut done) = (&manifest.snapshot, Summary::of(manifest).bytes, 0);
    for (group, state) in snapshot.logs() {
        let options = Options {
            segment_bytes: SEGMENT_BYTES,
            salt: random(),
            on_damage: OnDamage::Refuse,
            open_files: 2,
            read_only: false,
        };
        let (log, _) = Log::open(target.disk(group)?, options).await?;
        let mut packs = log.no_packs();
        for part in manifest.parts.iter().filter(|part| GroupName::Shard(part.shard) == group) {
            let mut pack = log.pack().sealed_at(PACK_BYTES);
            for batch in folder.read(part)? {
                if batch.header.range().meets(&state.ranges) {
                    pack.add(&batch).await?;
                }
            }
            packs.append(pack.finish().await?);
            done += part.bytes;
            progress(done, total);
        }
        new_cluster::restore(group, &log, state, packs).await?;
    }
    let superblock = new_cluster::restored_superblock(random(), snapshot.shards.len() as u16);
    Ok(target.set_superblock(&superblock)?)
}
