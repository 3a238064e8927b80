//! The parts of the states that level 1 has no bytes for. They follow the rest.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use mortarmq_storage::layout;
use roaring::RoaringTreemap;

use crate::model::clock::Readings;
use crate::model::{Bookmark, GroupId, GroupRules, PartitionId, Seats, TopicId, TopicLimits};
use crate::state::catalog::Catalog;
use crate::state::{
    Bucket, LaneKey, LaterLimits, LaterRules, Layer, Layers, Producers, Purge, Receipt, Series,
    ShardState, Slot, Stack,
};

/// Those of the topics and groups that are not the default.
#[derive(Default)]
pub struct LaterSettings {
    limits: BTreeMap<TopicId, LaterLimits>,
    rules: BTreeMap<GroupId, LaterRules>,
}

#[derive(Default)]
pub struct LaterState {
    clock: Readings,
    settings: LaterSettings,
    buckets: BTreeMap<PartitionId, Bucket>,
    scheduling: BTreeMap<PartitionId, Producers>,
    ids: Vec<(PartitionId, Vec<(u64, Receipt)>)>,
    details: BTreeMap<LaneKey, BTreeMap<u64, Bytes>>,
    series: BTreeMap<PartitionId, (BTreeMap<i64, Series>, u64)>,
    bookmarks: BTreeMap<LaneKey, Bookmark>,
    seats: Option<Seats>,
    inlets: BTreeSet<LaneKey>,
    claimed: BTreeMap<PartitionId, RoaringTreemap>,
    purges: BTreeMap<TopicId, BTreeMap<GroupId, Purge>>,
    layers: (BTreeMap<PartitionId, Stack>, PartitionId),
}

layout! {
    struct LaterSettings {
        limits: BTreeMap<TopicId, LaterLimits>,
        rules: BTreeMap<GroupId, LaterRules>,
    }
}
layout! {
    struct LaterState {
        clock: Readings,
        settings: LaterSettings,
        buckets: BTreeMap<PartitionId, Bucket>,
        scheduling: BTreeMap<PartitionId, Producers>,
        ids: Vec<(PartitionId, Vec<(u64, Receipt)>)>,
        details: BTreeMap<LaneKey, BTreeMap<u64, Bytes>>,
        series: BTreeMap<PartitionId, (BTreeMap<i64, Series>, u64)>,
        bookmarks: BTreeMap<LaneKey, Bookmark>,
        seats: Option<Seats>,
        inlets: BTreeSet<LaneKey>,
        claimed: BTreeMap<PartitionId, RoaringTreemap>,
        purges: BTreeMap<TopicId, BTreeMap<GroupId, Purge>>,
        layers: (BTreeMap<PartitionId, Stack>, PartitionId),
    }
}
layout! { struct Stack { new: Option<(Layer, u64)>, old: Option<Layer> } }
layout! { struct Purge { serial: u64, left: u64 } }
layout! { struct Series { epoch: i16, written_ms: u64, batches: Vec<(i32, u32, u64)> } }
layout! {
    struct Bucket {
        topic: TopicId,
        slot: Slot,
        last: u64,
        drained: u64,
        cancelled: RoaringTreemap,
        bytes: u64,
    }
}

impl LaterSettings {
    fn new<'a>(
        topics: impl Iterator<Item = (TopicId, &'a TopicLimits)>,
        groups: impl Iterator<Item = (GroupId, &'a GroupRules)>,
    ) -> Self {
        let limits = topics.map(|(topic, limits)| (topic, LaterLimits::of(limits)));
        let rules = groups.map(|(group, rules)| (group, LaterRules::of(rules)));
        Self {
            limits: limits.filter(|(_, own)| *own != LaterLimits::default()).collect(),
            rules: rules.filter(|(_, own)| *own != LaterRules::default()).collect(),
        }
    }

    pub fn of(catalog: &Catalog) -> Self {
        let groups = catalog.topics.values().flat_map(|topic| topic.groups.values());
        let topics = catalog.topics.iter().map(|(id, topic)| (*id, &topic.limits));
        Self::new(topics, groups.map(|group| (group.id, &group.rules)))
    }

    pub fn with(self, mut catalog: Catalog) -> Catalog {
        for (id, topic) in &mut catalog.topics {
            self.limit(*id, &mut topic.limits);
            topic.groups.values_mut().for_each(|group| self.rule(group.id, &mut group.rules));
        }
        catalog
    }

    fn limit(&self, topic: TopicId, limits: &mut TopicLimits) {
        *limits = self.limits.get(&topic).copied().unwrap_or_default().with(*limits);
    }

    fn rule(&self, group: GroupId, rules: &mut GroupRules) {
        *rules = self.rules.get(&group).copied().unwrap_or_default().with(*rules);
    }
}

impl LaterState {
    pub fn of(state: &ShardState) -> Self {
        let topics = state.topics.iter().map(|(id, topic)| (*id, &topic.limits));
        let groups = state.groups.iter().map(|(id, group)| (*id, &group.rules));
        let mut later = Self {
            clock: state.clock.clone(),
            seats: state.seats.clone(),
            purges: state.schedule.purges.clone(),
            layers: state.layers.parts(),
            settings: LaterSettings::new(topics, groups),
            buckets: state.schedule.buckets().clone(),
            ids: state.ids.iter().map(|(partition, ids)| (partition, ids.collect())).collect(),
            ..Self::default()
        };
        for (&partition, known) in &state.partitions {
            if !known.scheduling.windows().is_empty() {
                later.scheduling.insert(partition, known.scheduling.clone());
            }
            if !known.claimed.is_empty() {
                later.claimed.insert(partition, known.claimed.clone());
            }
            if !known.series.is_empty() || known.time_lead_ms > 0 {
                later.series.insert(partition, (known.series.clone(), known.time_lead_ms));
            }
            for (&group, ledger) in &known.groups {
                later.inlets.extend(ledger.is_inlet.then_some(LaneKey { partition, group }));
                later
                    .bookmarks
                    .extend(ledger.bookmark.clone().map(|own| (LaneKey { partition, group }, own)));
            }
            for (&group, ledger) in known.groups.iter().filter(|(_, own)| !own.details.is_empty()) {
                later.details.insert(LaneKey { partition, group }, ledger.details.clone());
            }
        }
        later
    }

    pub fn with(self, mut state: ShardState) -> Option<ShardState> {
        (state.clock, state.seats) = (self.clock, self.seats);
        state.topics.iter_mut().for_each(|(id, topic)| self.settings.limit(*id, &mut topic.limits));
        state.groups.iter_mut().for_each(|(id, group)| self.settings.rule(*id, &mut group.rules));
        self.buckets.into_iter().for_each(|(id, bucket)| state.schedule.insert(id, bucket));
        state.schedule.purges = self.purges;
        state.layers = Layers::new(self.layers.0, self.layers.1);
        for LaneKey { partition, group } in self.inlets {
            state.partitions.get_mut(&partition)?.groups.get_mut(&group)?.is_inlet = true;
        }
        for (partition, claimed) in self.claimed {
            state.partitions.get_mut(&partition)?.claimed = claimed;
        }
        for (partition, producers) in self.scheduling {
            state.partitions.get_mut(&partition)?.scheduling = producers;
        }
        for (partition, ids) in self.ids {
            ids.into_iter()
                .for_each(|(at_ms, receipt)| state.ids.insert(partition, at_ms, receipt));
        }
        for (LaneKey { partition, group }, details) in self.details {
            state.partitions.get_mut(&partition)?.groups.get_mut(&group)?.details = details;
        }
        for (partition, series) in self.series {
            let known = state.partitions.get_mut(&partition)?;
            (known.series, known.time_lead_ms) = series;
        }
        for (LaneKey { partition, group }, bookmark) in self.bookmarks {
            state.partitions.get_mut(&partition)?.groups.get_mut(&group)?.bookmark = Some(bookmark);
        }
        Some(state)
    }
}
