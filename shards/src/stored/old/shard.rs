//! A shard's state, and the command that switched it from format 1 to 2.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use roaring::RoaringTreemap;
use serde::Deserialize;

use super::head_and_tail;
use super::settings::{Limits, Rules, Tails};
use super::window::Producers;
use crate::model::clock::Readings;
use crate::model::report::Counters;
use crate::model::{Bookmark, GroupId, PartitionId, Seats, TopicId, Tries};
use crate::state::{
    self, Bucket, Command, DedupIds, LaneKey, Layers, Purge, Ranges, Schedule, Series, ShardState,
};

#[derive(Deserialize)]
struct Head {
    era: u64,
    serial: u64,
    topics: BTreeMap<TopicId, Topic>,
    groups: BTreeMap<GroupId, Group>,
    partitions: Vec<(PartitionId, Partition)>,
    _window_bytes: u64,
}

#[derive(Deserialize)]
struct Topic {
    numbers: Vec<u16>,
    total: u16,
    limits: Limits,
}

#[derive(Deserialize)]
struct Group {
    name: String,
    topic: TopicId,
    rules: Rules,
}

#[derive(Deserialize)]
struct Partition {
    last: u64,
    trimmed: u64,
    ack_floor: u64,
    counters: [u64; 6],
    producers: Producers,
    groups: BTreeMap<GroupId, Ledger>,
    dead_lettered: RoaringTreemap,
    dropped: RoaringTreemap,
    orphaned: Ranges,
    abandoned: Ranges,
    addressed: BTreeMap<GroupId, RoaringTreemap>,
    redriven: RoaringTreemap,
}

#[derive(Deserialize)]
struct Ledger {
    start: u64,
    floor: u64,
    settled: Ranges,
    dropped: RoaringTreemap,
    dead_lettered: RoaringTreemap,
    tries: BTreeMap<u64, Tries>,
}

#[derive(Default, Deserialize)]
struct Tail {
    clock: Readings,
    settings: Tails,
    buckets: BTreeMap<PartitionId, Bucket>,
    scheduling: BTreeMap<PartitionId, Producers>,
    ids: DedupIds,
    details: BTreeMap<LaneKey, BTreeMap<u64, Bytes>>,
    /// Each with the partition's `time_lead_ms`.
    series: BTreeMap<PartitionId, (BTreeMap<i64, Series>, u64)>,
    bookmarks: BTreeMap<LaneKey, Bookmark>,
    seats: Option<Seats>,
    inlets: BTreeSet<LaneKey>,
    claimed: BTreeMap<PartitionId, RoaringTreemap>,
    purges: BTreeMap<TopicId, BTreeMap<GroupId, Purge>>,
    layers: Layers,
}

impl Tail {
    fn partition(&mut self, id: PartitionId, head: Partition) -> state::Partition {
        let [produced, delivered, dropped, dlq, bytes, non_idempotent] = head.counters;
        let (series, time_lead_ms) = self.series.remove(&id).unwrap_or_default();
        let ledger = |(group, head)| (group, self.ledger(LaneKey { partition: id, group }, head));
        let producers: state::Producers = head.producers.into();
        state::Partition {
            groups: head.groups.into_iter().map(ledger).collect(),
            last: head.last,
            trimmed: head.trimmed,
            ack_floor: head.ack_floor,
            counters: Counters {
                produced,
                delivered,
                dropped,
                dlq,
                bytes,
                non_idempotent,
                ..Counters::default()
            },
            drops_unread: true,
            // That is the only trace of who wrote it.
            has_native: !producers.windows().is_empty() || self.scheduling.contains_key(&id),
            producers,
            scheduling: self.scheduling.remove(&id).map(Into::into).unwrap_or_default(),
            series,
            time_lead_ms,
            dead_lettered: head.dead_lettered,
            dropped: head.dropped,
            orphaned: head.orphaned,
            abandoned: head.abandoned,
            addressed: head.addressed,
            redriven: head.redriven,
            claimed: self.claimed.remove(&id).unwrap_or_default(),
        }
    }

    fn ledger(&mut self, lane: LaneKey, head: Ledger) -> state::Ledger {
        state::Ledger {
            start: head.start,
            floor: head.floor,
            settled: head.settled,
            dropped: head.dropped,
            dead_lettered: head.dead_lettered,
            tries: head.tries,
            details: self.details.remove(&lane).unwrap_or_default(),
            bookmark: self.bookmarks.remove(&lane),
            is_inlet: self.inlets.contains(&lane),
            passed_over: Ranges::default(),
        }
    }
}

pub fn shard_state(bytes: &[u8]) -> Option<ShardState> {
    let (head, mut tail): (Head, Tail) = head_and_tail(bytes)?;
    let topics = head.topics.into_iter().map(|(id, Topic { numbers, total, limits })| {
        (id, state::Topic { numbers, total, limits: tail.settings.limits(id, limits) })
    });
    let groups = head.groups.into_iter().map(|(id, Group { name, topic, rules })| {
        (id, state::Group { name, topic, rules: tail.settings.rules(id, rules) })
    });
    let (topics, groups) = (topics.collect(), groups.collect());
    let partitions = head.partitions.into_iter().map(|(id, head)| (id, tail.partition(id, head)));
    Some(ShardState {
        era: head.era,
        serial: head.serial,
        topics,
        groups,
        partitions: partitions.collect(),
        producers: Default::default(),
        clock: tail.clock,
        schedule: Schedule::new(tail.buckets, tail.purges),
        ids: tail.ids,
        layers: tail.layers,
        keeps_unread: false,
        timelines: Default::default(),
        queues: Default::default(),
        seats: tail.seats,
    })
}

pub fn level_command(_level: u32) -> Command {
    Command::Noop
}
