//! What an executor's sessions read of the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::state::Catalog;
use crate::model::{GroupId, RequestError, TopicId};
use crate::shard::Command;

/// The catalog as one entry left it, and what its node knows besides. It never changes: the node
/// hands its executors a new one.
#[derive(Clone, Debug, Default, derive_more::Deref)]
pub struct CatalogSnapshot {
    #[deref]
    catalog: Arc<Catalog>,
    /// The dead-letter topic of each pair whose shards may still lack a partition or a group.
    creating: Arc<[TopicId]>,
    /// The groups that their shards may not yet know to be shared.
    sharing: Arc<[GroupId]>,
    /// See [`Catalog::bytes`].
    pub bytes: u64,
    /// How many partitions there are, without those of dead-letter topics.
    pub partitions: usize,
    /// That entry's index.
    pub index: u64,
    pub cluster_id: u64,
    /// Where Kafka's clients reach this node, and each other one that is in touch.
    pub kafka_addresses: BTreeMap<u64, String>,
    /// Whether it is as new as any that the node had before it restarted.
    pub is_recovered: bool,
    /// Whether another cluster has this node as a member, and so may have what this catalog lacks.
    pub is_claimed: bool,
    /// Until this uptime, it has every change that any node has answered.
    pub confirmed_until_ms: u64,
    /// After this uptime, requests wait for a newer one. It is the later of the two on a node that
    /// has given up on the catalog's leader, since reads go on without a majority.
    pub usable_until_ms: u64,
}

impl CatalogSnapshot {
    /// Takes the catalog's state after the entry at `index`, without copying its topics.
    pub fn set_catalog(&mut self, catalog: &mut Catalog, index: u64) {
        (self.bytes, self.partitions) = (catalog.bytes(), catalog.partition_count());
        // The shards' pending commands are left out, because a clone would copy them all.
        let queues = std::mem::take(&mut catalog.queues);
        let pending = queues.values().flat_map(|queue| &queue.pending);
        let shared = pending.clone().filter_map(|(_, command)| match command {
            Command::ConfigureGroup(group, rules) if rules.is_shared() => Some(*group),
            _ => None,
        });
        self.sharing = shared.collect();
        let created = pending.filter_map(|(_, command)| match command {
            Command::CreateTopic { topic, .. }
            | Command::ExtendDlq { topic, .. }
            | Command::CreateGroup { topic, .. } => Some(topic.dlq()),
            _ => None,
        });
        self.creating = created.collect();
        (self.catalog, self.index) = (Arc::new(catalog.clone()), index);
        catalog.queues = queues;
    }

    /// The error for what it lacks: `unknown`, or one that clients retry if it may merely be behind.
    pub fn miss(&self, unknown: RequestError, now_ms: u64) -> RequestError {
        match now_ms < self.confirmed_until_ms {
            _ if self.is_claimed => RequestError::Claimed,
            true => unknown,
            false => RequestError::MetadataReadOnly,
        }
    }

    /// Whether a shard may still call this topic, or one of its groups, unknown.
    pub fn is_being_created(&self, topic: TopicId) -> bool {
        let is_its_own =
            |id: &GroupId| self.group(*id).is_some_and(|(it, _)| it.route.topic == topic);
        self.creating.contains(&topic.dlq()) || self.sharing.iter().any(is_its_own)
    }
}
