//! Where a topic's partitions are.

use std::collections::BTreeSet;
use std::sync::Arc;

use mortarmq_storage::layout;

use super::error::RequestError;
use super::ids::{ShardId, TopicId};

/// How to reach a topic's partitions. It holds until the topic is deleted.
#[derive(Clone, Debug, PartialEq, Eq, Default)]
pub struct Route {
    pub topic: TopicId,
    /// The id that clients use for it.
    pub wire_id: u16,
    /// Its name; a dead-letter topic's ends in `.dlq`.
    pub name: Arc<str>,
    /// The shard of each partition.
    pub shards: Arc<[ShardId]>,
}

layout! { struct Route { topic: TopicId, wire_id: u16, name: Arc<str>, shards: Arc<[ShardId]> } }

impl Route {
    /// Checks the count that a client expects, which is 0 for any.
    pub fn check_partitions(&self, expected: u16) -> Result<(), RequestError> {
        let actual = self.shards.len() as u16;
        let agrees = expected == 0 || expected == actual;
        if agrees { Ok(()) } else { Err(RequestError::PartitionsMismatch(actual)) }
    }

    /// The shards that have some of its partitions, in order.
    pub fn distinct_shards(&self) -> Vec<ShardId> {
        BTreeSet::from_iter(self.shards.iter().copied()).into_iter().collect()
    }

    pub fn numbers_on(&self, shard: ShardId) -> impl Iterator<Item = u16> {
        (0..self.shards.len() as u16).filter(move |number| self.shards[*number as usize] == shard)
    }
}
