//! What the catalog's leader knows of Kafka's groups, from their coordinators' news. Reports, owners
//! and expiry rest on it; no member does.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::idle::{CatalogTime, IdleClocks};
use super::messages::{GroupNews, GroupSummary};
use crate::catalog::{Catalog, Edit, Topic};
use crate::model::ShardId;

/// A group with no members and no offsets is forgotten after this long, and its name is free again.
const UNUSED_MS: u64 = 600_000;
/// Groups and names are looked at in turns, so many at a time.
const ROUND: usize = 2000;

#[derive(Debug, Default)]
pub struct GroupTable {
    /// A shard is here from its first complete news on.
    shards: BTreeMap<ShardId, BTreeMap<String, GroupSummary>>,
    idle: IdleClocks,
    /// Since when each unused name has been so. A new leader counts from when it first looks.
    unused_since_ms: BTreeMap<String, u64>,
    /// The name whose turn is next.
    next_name: String,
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
                for (_, group) in catalog.kafka_topics(&name) {
                    self.idle.left(group);
                }
            }
            if !summary.is_empty {
                self.unused_since_ms.remove(&name);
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
        self.idle.has_due()
    }

    /// Has [`Self::expire_offsets`] look at some more groups.
    pub fn next_round(&mut self, catalog: &Catalog) {
        self.idle.next_round(catalog, ROUND);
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
        let mut edits = Vec::new();
        for _ in 0..2 * ROUND {
            let Some(group) = self.idle.pop_due() else { break };
            let is_known = |(topic, name): &(&Topic, &String)| {
                topic.kafka_group(name).is_some() && self.is_heard(name, catalog)
            };
            let Some((topic, name)) = catalog.group(group).filter(is_known) else {
                self.idle.forget(group);
                continue;
            };
            // Members that are not consumers do not say what they read, so it may be anything.
            let reads_it = |GroupSummary { is_empty, subscriptions, .. }: &GroupSummary| {
                !is_empty
                    && (subscriptions.is_empty() || subscriptions.contains(&*topic.route.name))
            };
            if self.get(name, catalog).is_some_and(reads_it) {
                self.idle.used(group);
            }
            edits.extend(self.idle.review(topic, group, retention_ms, time));
        }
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
        let first = std::mem::take(&mut self.next_name);
        let known = self.shards.values().map(|groups| groups.range(first.clone()..).map(|it| it.0));
        let names = known.kmerge().merge(catalog.owned_kafka_groups(&first));
        let mut names =
            names.merge(self.unused_since_ms.range(first.clone()..).map(|it| it.0)).dedup();
        let round = Vec::from_iter(names.by_ref().take(ROUND).cloned());
        self.next_name = names.next().cloned().unwrap_or_default();
        drop(names);
        let mut expired = Vec::new();
        for name in round {
            let since_ms = self.unused_since_ms.remove(&name).unwrap_or(now_ms);
            let is_unused = self.is_heard(&name, catalog)
                && self.get(&name, catalog).is_none_or(|group| group.is_empty)
                && catalog.kafka_topics(&name).next().is_none();
            if is_unused && now_ms - since_ms >= UNUSED_MS.min(retention_ms) {
                expired.push(name);
            } else if is_unused {
                self.unused_since_ms.insert(name, since_ms);
            }
        }
        expired
    }

    /// The shards whose coordinators know a name.
    pub fn holders(&self, name: &str) -> impl Iterator<Item = ShardId> {
        self.shards.iter().filter(move |(_, groups)| groups.contains_key(name)).map(|(id, _)| *id)
    }
}
