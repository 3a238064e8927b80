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
use crate::replication::{Machine, restore};
use crate::shard::Shard;

/// What a walk comes across.
#[allow(missing_docs, reason = "the variants' comments describe their fields")]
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
    let executor = executor()?;
    let data_dir = DataDir::lock(path)?;
    let superblock = data_dir.superblock()?;
    let membership = superblock
        .as_ref()
        .and_then(|(found, _)| Some((found.node_id, found.lineage.members.clone()?)));
    let holds = |shard: ShardId| {
        membership.as_ref().is_none_or(|(id, members)| {
            members.completed(shard.0 + 1).hosts(GroupName::Shard(shard), *id)
        })
    };
    let Some((Phase::Bootstrapped(identity), both_copies)) =
        superblock.map(|(superblock, both)| (superblock.phase, both))
    else {
        return Err(NodeError::Host(format!(
            "{} has no stamp of a formed node; give the path of a data_dir",
            path.display()
        )));
    };
    if !both_copies {
        visit(Inspected::Damage(format!(
            "one copy of the stamp in {} is damaged; the next start mends it",
            path.display()
        )));
    }
    executor.run(async {
        let (mut catalog, mut shards) = (Catalog::default(), Vec::new());
        replay(data_dir.group(GroupName::Catalog), &mut catalog, visit).await?;
        for id in (0..identity.shards).map(ShardId).filter(|id| holds(*id)) {
            let mut shard = Shard::new(id, Policy::default(), 0, 0);
            if let Some(log) =
                replay(data_dir.group(GroupName::Shard(id)), &mut shard, visit).await?
            {
                visit(Inspected::Log {
                    bytes: log.ranges().iter().map(|range| log.stream_bytes(range.stream)).sum(),
                });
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
        executor()?.run(replay(log, &mut catalog, &mut |_| true))?;
    }
    Ok(catalog.names.keys().map(ToString::to_string).collect())
}

fn executor() -> Result<glommio::LocalExecutor, NodeError> {
    host::check_memlock()?;
    host::check_io_uring()?;
    let executor = glommio::LocalExecutorBuilder::default().io_memory(64 << 10).make();
    executor.map_err(|error| NodeError::Host(format!("cannot start an executor: {error}")))
}

/// Applies every entry that is stored, committed or not.
async fn replay(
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
    let (log, recovered) = match Log::open(Rc::new(DirectDisk::read_only(path.clone())), options)
        .await
    {
        Err(error @ (Error::Version { .. } | Error::Unknown { .. })) => return Err(error.into()),
        Err(error) => {
            visit(Inspected::Damage(error.to_string()));
            return Ok(None);
        }
        Ok(opened) => opened,
    };
    restore(machine, &recovered.state, &log)?;
    for entry in &recovered.entries {
        log.apply(entry.index);
        machine.apply(entry, &log, true)?;
    }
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
            Ok(batches)
                if let Some(partition) = number
                    && !batches
                        .iter()
                        .all(|batch| visit(Inspected::Batch { topic, partition, batch })) =>
            {
                return Ok(false);
            }
            Ok(batches) => next = batches.last().map_or(u64::MAX, |batch| batch.header.last() + 1),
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
