//! Reads everything that a stopped node has stored, and changes nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use mortarmq_storage::disk::DirectDisk;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Error, Log, OnDamage, Options, Range};

use super::data_dir::DataDir;
use super::error::NodeError;
use super::host;
use crate::catalog::Catalog;
use crate::cluster::Phase;
use crate::model::{GroupName, PartitionId, Policy, ShardId};
use crate::replication::{Machine, replay};
use crate::shard::Shard;
use crate::stored::superblock::Superblock;

pub enum Inspected<'a> {
    /// A shard's log, with the size of its retained batches.
    Log { bytes: u64 },
    /// A batch whose checksum holds.
    Batch { topic: &'a str, partition: u16, batch: &'a Batch },
    /// Something that is wrong or missing.
    Damage(String),
}

/// Receives each thing that a walk finds, and returns whether to go on.
pub type Visitor<'a> = &'a mut dyn FnMut(Inspected<'_>) -> bool;

/// Shows `visit` every retained batch, and all damage.
pub fn walk(path: &Path, visit: Visitor<'_>) -> Result<(), NodeError> {
    let (executor, data_dir) = (host::executor()?, DataDir::lock(path)?);
    let (found, path) = (Superblock::read(path)?, path.display());
    let Some((superblock @ Superblock { phase: Phase::Bootstrapped(identity), .. }, both_copies)) =
        found
    else {
        return Err(NodeError::Host(format!(
            "{path} has no stamp of a formed node; give the path of a data_dir"
        )));
    };
    if !both_copies {
        let damage = format!("one copy of the stamp in {path} is damaged; the next start mends it");
        visit(Inspected::Damage(damage));
    }
    let holds = |id: &ShardId| {
        let members = superblock.members().map(|members| members.completed(id.0 + 1));
        members.is_none_or(|members| members.hosts(GroupName::Shard(*id), superblock.node_id))
    };
    executor.run(async {
        let (mut catalog, mut shards) = (Catalog::default(), Vec::new());
        open(data_dir.group(GroupName::Catalog), &mut catalog, visit).await?;
        for id in (0..identity.shards).map(ShardId).filter(holds) {
            let mut shard = Shard::new(id, Policy::default(), 0);
            if let Some(log) = open(data_dir.group(GroupName::Shard(id)), &mut shard, visit).await?
            {
                let bytes = log.ranges().iter().map(|range| log.stream_bytes(range.stream)).sum();
                visit(Inspected::Log { bytes });
                shards.push((log, shard));
            }
        }
        for (log, shard) in &shards {
            let mut ranges = log.ranges();
            // Buckets come last, and a partition's layers just before its own stream.
            let owner =
                |stream| shard.state().partition_of(stream).map_or(stream, PartitionId::stream);
            ranges.sort_by_key(|range| (owner(range.stream), range.first));
            for range in ranges {
                if !read_stream(log, shard, &catalog, range, visit).await? {
                    return Ok(());
                }
            }
        }
        Ok(())
    })
}

/// The names of a node's topics. It takes no lock, so the node may be running.
pub fn topic_names(path: &Path) -> Result<BTreeSet<String>, NodeError> {
    let (log, mut catalog) = (path.join(GroupName::Catalog.to_string()), Catalog::default());
    if log.exists() {
        host::executor()?.run(open(log, &mut catalog, &mut |_| true))?;
    }
    Ok(catalog.names.keys().map(ToString::to_string).collect())
}

/// Applies every entry that is stored, committed or not.
async fn open(
    path: PathBuf,
    machine: &mut impl Machine,
    visit: Visitor<'_>,
) -> Result<Option<Log>, NodeError> {
    let options = Options {
        segment_bytes: 1 << 20,
        salt: 0,
        on_damage: OnDamage::Skip,
        open_files: 2,
        read_only: true,
    };
    let disk = Rc::new(DirectDisk::read_only(path));
    let (log, recovered) = match Log::open(disk, options).await {
        Err(error @ (Error::Version { .. } | Error::Unknown { .. })) => return Err(error.into()),
        Err(error) => {
            visit(Inspected::Damage(error.to_string()));
            return Ok(None);
        }
        Ok(opened) => opened,
    };
    replay(machine, &recovered, &log)?;
    // Damage that names its messages is met again when those are read.
    let lost =
        recovered.damage.iter().filter(|damage| damage.items.is_none()).map(ToString::to_string);
    let cost = match recovered.checkpointed {
        true => "that alone loses no message",
        false => "with no checkpoint left, messages may be lost",
    };
    let files = log.audit().await?.into_iter();
    let files = files.map(|name| format!("{name} is damaged or missing; {cost}"));
    lost.chain(files).for_each(|what| _ = visit(Inspected::Damage(what)));
    Ok(Some(log))
}

async fn read_stream(
    log: &Log,
    shard: &Shard,
    catalog: &Catalog,
    range: Range,
    visit: Visitor<'_>,
) -> Result<bool, NodeError> {
    let (state, mut next) = (shard.state(), range.first);
    let topic = state.topic_of(range.stream).and_then(|id| catalog.topics.get(&id));
    let topic = topic.map_or("(deleted)", |topic| &topic.route.name);
    let number = state.partition_of(range.stream).map(PartitionId::number);
    while let Some(from) = state.readable_from(range.stream, next) {
        match log.read(range.stream, from, 1 << 20).await {
            Ok(batches) => {
                for (batch, partition) in batches.iter().filter_map(|batch| Some((batch, number?)))
                {
                    if !visit(Inspected::Batch { topic, partition, batch }) {
                        return Ok(false);
                    }
                }
                next = batches.last().map_or(u64::MAX, |batch| batch.header.last() + 1);
            }
            Err(Error::Corrupt(damage)) => {
                let place =
                    number.map_or("scheduled".to_owned(), |number| format!("partition {number}"));
                visit(Inspected::Damage(format!("{damage} of topic {topic}, {place}")));
                next = damage.items.map_or(u64::MAX, |lost| lost.last + 1);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(true)
}
