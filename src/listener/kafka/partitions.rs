//! How a Kafka request's handler finds partitions, reads them and waits for them.

use std::collections::BTreeMap;

use mortarmq_shards::catalog::{CatalogSnapshot, Topic};
use mortarmq_shards::messages::{ToConnection, ToShard};
use mortarmq_shards::model::names::OFFSETS_TOPIC;
use mortarmq_shards::model::{PartitionId, RequestError, Route, ShardId};
use mortarmq_shards::partition::fetch::{Fetch, Slice};
use mortarmq_shards::partition::query::Query;

use super::codec::{ByTopic, partitions};
use super::fault::{Code, Fault, Outcome};
use crate::auth::Grant;
use crate::listener::session::{Port, RESERVE_BYTES};

/// The most that is read while memory is tight. The reader may be slow, and hold it for long.
const TIGHT_BYTES: usize = 256 << 10;
/// The most that producers put in a batch by default.
const BATCH_BYTES: usize = 1 << 20;

/// A partition, and the shard that has it.
pub type Location = (ShardId, PartitionId);

/// The partitions that a request names, each with its fields or with why it was not found.
pub type Located<'a, T> = ByTopic<'a, Outcome<(Location, T)>>;

/// A topic on which the request's token has the grant.
pub fn granted_topic<'a>(
    port: &Port,
    catalog: &'a CatalogSnapshot,
    name: &str,
    grant: Grant,
) -> Outcome<&'a Topic> {
    port.token.borrow().check(grant, name)?;
    if name == OFFSETS_TOPIC {
        let writes = matches!(grant, Grant::Publish | Grant::Admin);
        return Err(if writes { Fault::unchangeable() } else { Fault::unreadable() });
    }
    let missed = |unknown| Fault::of_partition(catalog.miss(unknown, port.now_ms.get()));
    catalog.named(name).map_err(missed)
}

pub fn location(route: &Route, number: i32) -> Outcome<Location> {
    let shard = usize::try_from(number).ok().and_then(|at| route.shards.get(at));
    Ok((*shard.ok_or(Code::UnknownTopicOrPartition)?, route.topic.partition(number as u16)))
}

/// A stopping node sends clients on to a shard's new leader, though it could pass their requests on.
pub fn check_leader(port: &Port, shard: ShardId) -> Outcome {
    let is_here =
        || port.map.borrow().lead(shard).is_some_and(|lead| lead.node_id == port.shared.node_id);
    match port.health.get().is_stopping && !is_here() {
        true => Err(Code::NotLeaderOrFollower.because("this node is stopping; use the new leader")),
        false => Ok(()),
    }
}

pub async fn locate<'a, T>(port: &Port, topics: ByTopic<'a, T>, grant: Grant) -> Located<'a, T> {
    let catalog = port.catalog().await;
    let locate_topic = |(name, partitions): (_, Vec<_>)| {
        let topic = granted_topic(port, &catalog, name, grant);
        let find = |number| location(&topic.clone()?.route, number);
        let each = |(number, fields)| (number, find(number).map(|found| (found, fields)));
        (name, partitions.into_iter().map(each).collect())
    };
    topics.into_iter().map(locate_topic).collect()
}

/// The partitions that were found, skipping those with errors.
pub fn located<'a, T>(topics: &'a Located<'_, T>) -> impl Iterator<Item = &'a (Location, T)> {
    partitions(topics).flatten()
}

/// Confirms that these partitions' leaders still lead. A leader that was frozen may not know that
/// it has been replaced.
pub async fn confirm(
    port: &Port,
    one_each: BTreeMap<ShardId, PartitionId>,
) -> Result<(), RequestError> {
    port.query(one_each.into_values().map(|id| (id, Query::Confirm))).await.map(drop)
}

pub type SliceMap = BTreeMap<PartitionId, Result<Slice, RequestError>>;

/// Drops the batches that do not fit, and returns the size of the rest. The partitions take turns at
/// coming first. With `keeps_one`, the first batch stays whatever its size.
fn keep_within(slices: &mut SliceMap, room: usize, keeps_one: bool, turn: usize) -> usize {
    let mut all = Vec::from_iter(slices.values_mut().flatten().filter(|it| !it.batches.is_empty()));
    let (first, mut kept) = (turn % all.len().max(1), 0);
    all.rotate_left(first);
    for slice in all {
        let fitting = slice.batches.iter().take_while(|batch| {
            let fits = kept + batch.record().len() <= room || (keeps_one && kept == 0);
            kept += if fits { batch.record().len() } else { 0 };
            fits
        });
        slice.batches.truncate(fitting.count());
    }
    kept
}

/// Reads partitions, each from a sequence and up to a size. While the memory budget is spent it
/// reads little, and a batch that is larger than that waits for room until the deadline.
///
/// `client` is the one that the records are sent to, or `None` if the handler reads for itself.
pub async fn read(
    port: &Port,
    client: Option<u64>,
    wanted: impl IntoIterator<Item = (Location, u64, usize)>,
    max_bytes: usize,
    deadline_ms: u64,
) -> SliceMap {
    let mut by_shard: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ((shard, id), from, bytes) in wanted {
        by_shard.entry(shard).or_default().push((id, from, bytes));
    }
    let (is_tight, turn) = (port.is_tight.get(), port.turn.get());
    let max_bytes = if is_tight { max_bytes.min(TIGHT_BYTES) } else { max_bytes };
    // Each shard gives a whole batch, however little it is asked for.
    let expected = if max_bytes == 0 { 0 } else { max_bytes.max(by_shard.len() * BATCH_BYTES) };
    let mut room = if port.reserve(expected, 0).await { expected } else { RESERVE_BYTES };
    loop {
        let permit =
            if room < expected { Some(port.acquire(&port.unreserved).await) } else { None };
        for (&shard, wanted) in &by_shard {
            let max_bytes = room.min(max_bytes).div_ceil(by_shard.len());
            let fetch =
                Fetch { connection: port.id, client, partitions: wanted.clone(), max_bytes };
            port.tell_shard(shard, ToShard::Fetch(fetch));
        }
        let mut slices = BTreeMap::new();
        for _ in &by_shard {
            if let ToConnection::Fetched(fetched) =
                port.next_message(|message| matches!(message, ToConnection::Fetched(_))).await
            {
                slices.extend(fetched);
            }
        }
        drop(permit);
        let bytes =
            keep_within(&mut slices, if is_tight { max_bytes } else { usize::MAX }, true, turn);
        if bytes <= room || port.reserve(bytes, 0).await {
            port.held_bytes.set(bytes);
            return slices;
        }
        let kept = keep_within(&mut slices, room, false, turn);
        port.held_bytes.set(kept);
        room = bytes.max(expected);
        if kept > 0 || !port.reserve(room, deadline_ms).await {
            return slices;
        }
    }
}

/// Waits until any partition grows past the given sequence. Returns `false` at the deadline, or if
/// the connection is closing.
pub async fn watch(
    port: &Port,
    seen: impl Iterator<Item = (Location, u64)>,
    until_ms: u64,
) -> bool {
    let mut by_shard: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ((shard, id), last) in seen {
        by_shard.entry(shard).or_default().push((id, last));
    }
    for (shard, partitions) in by_shard {
        port.tell_shard(shard, ToShard::Watch(port.id, partitions));
    }
    port.inbox.take();
    let has_news = || !port.inbox.borrow().is_empty();
    port.wait(until_ms, || has_news() || port.is_closing.get()).await && !port.is_closing.get()
}
