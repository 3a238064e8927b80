//! A shard's state, and the command that switched it from format 1 to 2.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use roaring::RoaringTreemap;
use serde::Deserialize;

use super::head_and_tail;
use super::settings::{Limits, Rules, Tails};
use super::window::Producers;
use crate::model::clock::Readings;
use crate::model::{BucketId, GroupId, PartitionId, TopicId};
use crate::partition::compact::Layers;
use crate::partition::dedup::{DedupIds, ProducerState};
use crate::partition::deliver::{self, CommittedOffset, Tries};
use crate::partition::schedule::{Bucket, Purge, Schedule};
use crate::replication::Configuration;
use crate::reports::Counters;
use crate::shard::{Command, CursorKey, ShardState};

/// The last sequence of each range, by its first.
type Ranges = BTreeMap<u64, u64>;

#[derive(Deserialize)]
struct Head {
    leader_epoch: u64,
    serial: u64,
    topics: BTreeMap<TopicId, HeldTopic>,
    groups: BTreeMap<GroupId, Group>,
    partitions: Vec<(PartitionId, Partition)>,
    _window_bytes: u64,
}

#[derive(Deserialize)]
struct HeldTopic {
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
    groups: BTreeMap<GroupId, AckState>,
    dead_lettered: RoaringTreemap,
    dropped: RoaringTreemap,
    orphaned: Ranges,
    abandoned: Ranges,
    addressed: BTreeMap<GroupId, RoaringTreemap>,
    redriven: RoaringTreemap,
}

#[derive(Deserialize)]
struct AckState {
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
    buckets: BTreeMap<BucketId, Bucket>,
    scheduling: BTreeMap<PartitionId, Producers>,
    ids: DedupIds,
    details: BTreeMap<CursorKey, BTreeMap<u64, Bytes>>,
    /// Each with the partition's `time_lead_ms`.
    producer_states: BTreeMap<PartitionId, (BTreeMap<i64, ProducerState>, u64)>,
    committed_offsets: BTreeMap<CursorKey, CommittedOffset>,
    configuration: Option<Configuration>,
    dlq_subscriptions: BTreeSet<CursorKey>,
    claimed: BTreeMap<PartitionId, RoaringTreemap>,
    purges: BTreeMap<TopicId, BTreeMap<GroupId, Purge>>,
    layers: Layers,
}

impl Tail {
    fn partition(&mut self, id: PartitionId, head: Partition) -> crate::partition::Partition {
        let [produced, delivered, dropped, dlq, bytes, non_idempotent] = head.counters;
        let (producer_states, time_lead_ms) = self.producer_states.remove(&id).unwrap_or_default();
        let ack_state =
            |(group, head)| (group, self.ack_state(CursorKey { partition: id, group }, head));
        let producers: crate::partition::dedup::Producers = head.producers.into();
        crate::partition::Partition {
            groups: head.groups.into_iter().map(ack_state).collect(),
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
            has_native: producers.footprint().windows > 0 || self.scheduling.contains_key(&id),
            producers,
            scheduling: self.scheduling.remove(&id).map(Into::into).unwrap_or_default(),
            producer_states,
            time_lead_ms,
            dead_lettered: head.dead_lettered,
            dropped: head.dropped,
            orphaned: head.orphaned.into_iter().collect(),
            abandoned: head.abandoned.into_iter().collect(),
            addressed: head.addressed,
            redriven: head.redriven,
            claimed: self.claimed.remove(&id).unwrap_or_default(),
        }
    }

    fn ack_state(&mut self, cursor: CursorKey, head: AckState) -> deliver::AckState {
        deliver::AckState {
            start: head.start,
            floor: head.floor,
            settled: head.settled.into_iter().collect(),
            dropped: head.dropped,
            dead_lettered: head.dead_lettered,
            tries: head.tries,
            details: self.details.remove(&cursor).unwrap_or_default(),
            committed_offset: self.committed_offsets.remove(&cursor),
            is_dlq_subscription: self.dlq_subscriptions.contains(&cursor),
            ..deliver::AckState::default()
        }
    }
}

pub fn shard_state(bytes: &[u8]) -> Option<ShardState> {
    let (head, mut tail): (Head, Tail) = head_and_tail(bytes)?;
    let topics = head.topics.into_iter().map(|(id, HeldTopic { numbers, total, limits })| {
        (id, crate::shard::ShardTopic { numbers, total, limits: tail.settings.limits(id, limits) })
    });
    let groups = head.groups.into_iter().map(|(id, Group { name, topic, rules })| {
        (id, crate::shard::ShardGroup { name, topic, rules: tail.settings.rules(id, rules) })
    });
    let (topics, groups) = (topics.collect(), groups.collect());
    let partitions = head.partitions.into_iter().map(|(id, head)| (id, tail.partition(id, head)));
    Some(ShardState {
        leader_epoch: head.leader_epoch,
        serial: head.serial,
        topics,
        groups,
        partitions: partitions.collect(),
        clock: tail.clock,
        schedule: Schedule::new(tail.buckets, tail.purges),
        ids: tail.ids,
        layers: tail.layers,
        configuration: tail.configuration,
        ..ShardState::default()
    })
}

pub fn level_command(_level: u32) -> Command {
    Command::Noop
}
