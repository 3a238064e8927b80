//! Turns a backup into the data of a single node.

use std::path::Path;
use std::rc::Rc;

use mortarmq_storage::disk::DirectDisk;
use mortarmq_storage::{Log, OnDamage, Options};

use super::contents::{BackupError, Progress, Summary};
use super::folder::{Folder, names, stretch_of};
use super::manifest::Manifest;
use super::new_cluster::restore_log;
use crate::catalog::Catalog;
use crate::cluster::{Identity, Phase};
use crate::model::{GroupName, ShardId};
use crate::runtime::{DataDir, NodeError, RESTORING, host, random};
use crate::shard::ShardState;
use crate::stored::superblock::Superblock;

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
    let taken = || {
        BackupError(format!(
            "{} is not empty, and is left as it is; give an empty or missing folder",
            data_dir.display()
        ))
    };
    if data_dir.exists() && !is_free(names(data_dir)?) {
        return Err(taken());
    }
    let target = host::prepare(data_dir)?;
    // Another restore may have ended while this one waited for the lock.
    if target.has_logs() && !target.is_restoring() {
        return Err(taken());
    }
    let executor = glommio::LocalExecutorBuilder::default().io_memory(64 << 10).make();
    let executor =
        executor.map_err(|error| BackupError(format!("cannot start an executor: {error}")))?;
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
    let open = async |group| -> Result<_, BackupError> {
        let options = Options {
            segment_bytes: SEGMENT_BYTES,
            salt: random(),
            on_damage: OnDamage::Refuse,
            open_files: 2,
            read_only: false,
        };
        Ok(Log::open(Rc::new(DirectDisk::new(target.create_group(group)?)), options).await?.0)
    };
    let (snapshot, total, mut done) = (&manifest.snapshot, Summary::of(manifest).bytes, 0);
    for (id, shard) in (0..).map(ShardId).zip(&snapshot.shards) {
        let log = open(GroupName::Shard(id)).await?;
        let mut packs = log.no_packs();
        for part in manifest.parts.iter().filter(|part| part.shard == id) {
            let mut pack = log.pack().sealed_at(PACK_BYTES);
            for batch in folder.read(part)? {
                if stretch_of(&batch).range.meets(&shard.ranges) {
                    pack.add(&batch).await?;
                }
            }
            packs.append(pack.finish().await?);
            done += part.bytes;
            progress(done, total);
        }
        restore_log::<ShardState>(&log, shard, packs).await?;
    }
    let log = open(GroupName::Catalog).await?;
    restore_log::<Catalog>(&log, &snapshot.catalog, log.no_packs()).await?;
    let phase = Phase::Bootstrapped(Identity {
        cluster_id: random(),
        shards: snapshot.shards.len() as u16,
        spreads_leaders: true,
    });
    Ok(target.set_superblock(&Superblock::new(1, vec![1], phase))?)
}
