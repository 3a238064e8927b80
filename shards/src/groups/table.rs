//! What the catalog's leader knows of Kafka's groups, from their coordinators' news. Reports, owners
//! and expiry rest on it; no member does.

use std::collections::{BTreeMap, BTreeSet};

use super::idle::{CatalogTime, IdleClocks};
use super::messages::{GroupNews, GroupSummary};
use crate::catalog::{Catalog, Edit};
use crate::model::ShardId;

/// A group with no members and no offsets is forgotten after this long, and its name is free again.
const UNUSED_MS: u64 = 600_000;

#[derive(Debug, Default)]
pub struct GroupTable {
    /// A shard is here from its first complete news on.
    shards: BTreeMap<ShardId, BTreeMap<String, GroupSummary>>,
    idle: IdleClocks,
    /// Since when each unused name has been so. A new leader counts from when it first looks.
    unused_since_ms: BTreeMap<String, u64>,
}

impl GroupTable {
    pub fn on_news(&mut self, shard: ShardId, news: GroupNews, catalog: &Catalog) {
        if news.is_complete {
            self.shards.insert(shard, BTreeMap::new());
            // Its groups could not commit while it had no leader, so they are awaited afresh.
            for (name, _, group) in catalog.kafka_groups() {
                if catalog.slots.shard_of(name) == Some(shard) {
                    self.idle.forget(group);
                }
            }
        }
        let Some(groups) = self.shards.get_mut(&shard) else { return };
        for (name, summary) in news.groups {
            let Some(summary) = summary else {
                groups.remove(&name);
                continue;
            };
            let subscribed = summary.subscriptions.iter().flat_map(|topic| catalog.named(topic));
            for group in subscribed.filter_map(|topic| topic.kafka_group(&name)) {
                self.idle.used(group);
            }
            if summary.was_left && !news.is_complete {
                for group in catalog.topics.values().filter_map(|topic| topic.kafka_group(&name)) {
                    self.idle.left(group);
                }
            }
            groups.insert(name, summary);
        }
        for group in news.committed {
            self.idle.used(group);
        }
    }

    /// The group as its coordinator last reported it.
    pub fn get(&self, name: &str, catalog: &Catalog) -> Option<&GroupSummary> {
        self.shards.get(&catalog.slots.shard_of(name)?)?.get(name)
    }

    /// Whether [`Self::expire_offsets`] has something to record that a stop must not lose.
    pub fn has_news(&self) -> bool {
        self.idle.has_news()
    }

    /// Whether it can tell if a group is in use.
    fn is_heard(&self, name: &str, catalog: &Catalog) -> bool {
        catalog.slots.shard_of(name).is_none_or(|shard| self.shards.contains_key(&shard))
    }

    /// The edits that take groups off the topics which they have not used for `retention_ms`, and
    /// that record since when a group is idle.
    pub fn expire_offsets(
        &mut self,
        catalog: &Catalog,
        retention_ms: u64,
        time: CatalogTime,
    ) -> Vec<Edit> {
        let (mut edits, mut reviewed) = (Vec::new(), BTreeSet::new());
        for (name, topic, group) in catalog.kafka_groups() {
            if !self.is_heard(name, catalog) {
                continue;
            }
            // Members that are not consumers do not say what they read, so it may be anything.
            let reads_it = |GroupSummary { is_empty, subscriptions, .. }: &GroupSummary| {
                !is_empty
                    && (subscriptions.is_empty() || subscriptions.contains(&*topic.route.name))
            };
            if self.get(name, catalog).is_some_and(reads_it) {
                self.idle.used(group);
            }
            edits.extend(self.idle.review(topic, group, retention_ms, time));
            reviewed.insert(group);
        }
        self.idle.end_round(|group| reviewed.contains(&group));
        edits
    }

    /// The names that have had no members and no offsets for long enough, and that the catalog or a
    /// coordinator still knows.
    pub fn expire_names(
        &mut self,
        catalog: &Catalog,
        retention_ms: u64,
        now_ms: u64,
    ) -> Vec<String> {
        let known = self.shards.values().flat_map(BTreeMap::keys);
        let mut unused: BTreeSet<_> = catalog.owned_kafka_groups().chain(known).collect();
        unused.retain(|name| {
            self.is_heard(name, catalog)
                && self.get(name, catalog).is_none_or(|group| group.is_empty)
        });
        if !unused.is_empty() {
            for (name, ..) in catalog.kafka_groups() {
                unused.remove(name);
            }
        }
        let since =
            |name: &String| (name.clone(), *self.unused_since_ms.get(name).unwrap_or(&now_ms));
        self.unused_since_ms = unused.into_iter().map(since).collect();
        let is_due =
            |_: &String, since_ms: &mut u64| now_ms - *since_ms >= UNUSED_MS.min(retention_ms);
        self.unused_since_ms.extract_if(.., is_due).map(|(name, _)| name).collect()
    }

    /// The shards whose coordinators know a name.
    pub fn holders(&self, name: &str) -> impl Iterator<Item = ShardId> {
        self.shards.iter().filter(move |(_, groups)| groups.contains_key(name)).map(|(id, _)| *id)
    }
}
