//! How a Kafka request's handler finds partitions, reads them and waits for them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::catalog::{CatalogSnapshot, Topic};
use mortarmq_shards::messages::{ToConnection, ToShard};
use mortarmq_shards::model::names::OFFSETS_TOPIC;
use mortarmq_shards::model::{PartitionId, RequestError, ShardId};
use mortarmq_shards::partition::fetch::{Fetch, Slice};
use mortarmq_shards::partition::query::Query;

use super::apis::internal;
use super::codec::ByTopic;
use super::fault::{Code, Fault, Outcome};
use crate::auth::{Grant, Token};
use crate::listener::session::budget::RESERVE_BYTES;
pub use crate::listener::session::port::Port;

/// A partition, and the shard that has it.
pub type Location = (ShardId, PartitionId);

/// The catalog, as one request's token may use it.
pub struct Found {
    catalog: Rc<CatalogSnapshot>,
    token: Arc<Token>,
    now_ms: u64,
}

impl Found {
    pub fn topic(&self, name: &str, grant: Grant) -> Outcome<&Topic> {
        self.token.check(grant, name)?;
        if name == OFFSETS_TOPIC {
            let writes = matches!(grant, Grant::Publish | Grant::Admin);
            return Err(if writes { internal::unchangeable() } else { internal::unreadable() });
        }
        let missed = |unknown| Fault::of_partition(self.catalog.miss(unknown, self.now_ms));
        self.catalog.named(name).map_err(missed)
    }

    pub fn locate(&self, name: &str, number: i32, grant: Grant) -> Outcome<Location> {
        let route = &self.topic(name, grant)?.route;
        let shard = usize::try_from(number).ok().and_then(|at| route.shards.get(at));
        Ok((*shard.ok_or(Code::UnknownTopicOrPartition)?, route.topic.partition(number as u16)))
    }
}

/// Drops the batches that do not fit, and returns the size of the rest.
fn keep_within<'a>(slices: impl Iterator<Item = &'a mut Slice>, room: usize) -> usize {
    let mut kept = 0;
    for slice in slices {
        let fitting = slice.batches.iter().take_while(|batch| {
            let fits = kept + batch.record().len() <= room;
            kept += if fits { batch.record().len() } else { 0 };
            fits
        });
        slice.batches.truncate(fitting.count());
    }
    kept
}

impl Port {
    /// Confirms that these partitions' leaders still lead. A leader that was frozen may not know
    /// that it has been replaced.
    pub async fn confirm(
        &self,
        locations: impl IntoIterator<Item = Location>,
    ) -> Result<(), RequestError> {
        let one_each: BTreeMap<_, _> = locations.into_iter().collect();
        self.query(one_each.into_values().map(|id| (id, Query::Confirm))).await.map(drop)
    }

    pub async fn find(&self) -> Found {
        let catalog = self.catalog().await;
        Found { catalog, token: self.token(), now_ms: self.now_ms.get() }
    }

    /// Finds each partition that a request names.
    pub async fn locate<'a, T>(
        &self,
        topics: ByTopic<'a, T>,
        grant: Grant,
    ) -> ByTopic<'a, Outcome<(Location, T)>> {
        let found = self.find().await;
        let locate = |name, (number, fields)| {
            (number, found.locate(name, number, grant).map(|location| (location, fields)))
        };
        topics
            .into_iter()
            .map(|(name, all)| {
                (name, all.into_iter().map(|partition| locate(name, partition)).collect())
            })
            .collect()
    }

    /// Reads partitions, each from a sequence and up to a size. While the memory budget is spent it
    /// reads little, and a batch that is larger than that waits for room until the deadline.
    pub async fn read(
        &self,
        wanted: impl IntoIterator<Item = (Location, u64, usize)>,
        max_bytes: usize,
        deadline_ms: u64,
    ) -> BTreeMap<PartitionId, Result<Slice, RequestError>> {
        let mut by_shard: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for ((shard, id), from, bytes) in wanted {
            by_shard.entry(shard).or_default().push((id, from, bytes));
        }
        let mut room = if self.reserve(max_bytes, 0).await { max_bytes } else { RESERVE_BYTES };
        loop {
            for (&shard, partitions) in &by_shard {
                let (partitions, max_bytes) =
                    (partitions.clone(), room.min(max_bytes).div_ceil(by_shard.len()));
                self.tell_shard(
                    shard,
                    ToShard::Fetch(Fetch {
                        connection: self.id,
                        client: self.reader.get(),
                        partitions,
                        max_bytes,
                    }),
                );
            }
            let mut slices = BTreeMap::new();
            for _ in &by_shard {
                if let ToConnection::Fetched(fetched) =
                    self.next_message(|message| matches!(message, ToConnection::Fetched(_))).await
                {
                    slices.extend(fetched);
                }
            }
            let batches = slices.values().flatten().flat_map(|slice| &slice.batches);
            let bytes = batches.map(|batch| batch.record().len()).sum();
            if bytes <= room || self.reserve(bytes, 0).await {
                self.held_bytes.set(bytes);
                return slices;
            }
            let kept = keep_within(slices.values_mut().flatten(), room);
            self.held_bytes.set(kept);
            if kept > 0 || !self.reserve(bytes, deadline_ms).await {
                return slices;
            }
            room = bytes;
        }
    }

    /// Waits until any partition grows past the given sequence. Returns `false` at the deadline.
    pub async fn watch(
        &self,
        seen: impl IntoIterator<Item = (Location, u64)>,
        deadline_ms: u64,
    ) -> bool {
        let mut by_shard: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for ((shard, id), last) in seen {
            by_shard.entry(shard).or_default().push((id, last));
        }
        for (shard, partitions) in by_shard {
            self.tell_shard(shard, ToShard::Watch(self.id, partitions));
        }
        self.inbox.take();
        self.wait(deadline_ms, || !self.inbox.borrow().is_empty()).await
    }
}

/// The request's partitions that were found, skipping those with errors.
pub fn located<'a, T>(topics: &'a ByTopic<'_, Outcome<T>>) -> impl Iterator<Item = &'a T> {
    topics.iter().flat_map(|(_, partitions)| partitions).flat_map(|(_, found)| found)
}
