//! The bytes of a shard's control records and of its state.

use std::collections::BTreeMap;

use bytes::Bytes;
use fnv::FnvHashMap;
use mortarmq_storage::layout;
use roaring::RoaringTreemap;

use super::later::LaterState;
use super::window::level_1_weight;
use super::{Control, decode_state, encode_state};
use crate::model::clock::{Reading, Readings};
use crate::model::report::Counters;
use crate::model::{
    Bookmark, Cleanup, DedupId, Failure, GroupId, GroupRules, Lags, Level, PartitionId, Seats,
    Seek, ShardId, Start, TopicId, TopicLimits, Tries, WhenFull,
};
use crate::state::{
    Command, ControlRecord, Group, LaneKey, LaterLimits, LaterRules, Layer, Ledger, Partition,
    Producers, Ranges, ShardState, Slot, Step, Topic,
};

layout! { struct TopicId(u64) }
layout! { struct PartitionId(u64) }
layout! { struct GroupId(u64) }
layout! { struct ShardId(u16) }

layout! { enum ControlRecord {
    0 => Era(era: u64),
    1 => Command(serial: u64, command: Command),
    2 => Acked(lane: LaneKey, ranges: Vec<(u64, u64)>),
    3 => Tried(lane: LaneKey, sequence: u64, tries: Tries),
    4 => DeadLettered(lane: LaneKey, sequence: u64),
    5 => Discarded(lane: LaneKey, sequence: u64),
    6 => Trim(partition: PartitionId, through: u64),
    7 => Expire(partition: PartitionId, through: u64),
    8 => Abandon(partition: PartitionId, first: u64, last: u64),
    9 => ForgetProducers(before_ms: u64),
    10 => Redriven { letter: u64, lane: LaneKey, sequence: u64 },
    11 => Clock(node_id: u64, reading: Reading) since 2,
    12 => ShortenWindows(partition: PartitionId, kept_runs: u32) since 2,
    13 => OpenBucket(bucket: PartitionId, topic: TopicId, slot: Slot) since 2,
    14 => Drained(bucket: PartitionId, through: u64) since 2,
    15 => Cancelled(bucket: PartitionId, sequences: Vec<u64>) since 2,
    16 => Remembered(partition: PartitionId, at_ms: u64, receipts: Vec<(DedupId, u64)>) since 2,
    17 => ForgetIds(topic: TopicId, before_ms: u64) since 2,
    18 => Detail(lane: LaneKey, sequence: u64, detail: Bytes) since 2,
        19 => Committed(lane: LaneKey, bookmark: Option<Bookmark>) since 2,
        20 => Offered(partition: PartitionId, letter: u64, inlet: Option<GroupId>) since 2,
        21 => Outlived(lane: LaneKey, through: u64) since 2,
        22 => Unwanted(lane: LaneKey, sequence: u64) since 2,
        23 => Compacted(step: Step) since 2,
        64 => Seats(seats: Seats) since 2,
} }
layout! { enum Command {
    0 => CreateTopic { topic: TopicId, numbers: Vec<u16>, total: u16 },
    1 => DeleteTopic(topic: TopicId),
    2 => CreateGroup { topic: TopicId, group: GroupId, name: String, start: Start },
    3 => DeleteGroup(group: GroupId),
    4 => Purge(topic: TopicId),
    5 => ConfigureTopic(topic: TopicId, limits: TopicLimits),
    6 => ConfigureGroup(group: GroupId, rules: GroupRules),
    7 => Seek(group: GroupId, to: Seek),
    8 => Salvage(topic: TopicId),
    // It is the switch itself, which comes only once every node's stamp allows it.
    9 => Level(level: Level),
    10 => LimitTopic(topic: TopicId, limits: TopicLimits, later: LaterLimits) since 2,
    11 => RuleGroup(group: GroupId, rules: GroupRules, later: LaterRules) since 2,
        12 => PurgeGroup(group: GroupId) since 2,
} }
layout! { struct LaneKey { partition: PartitionId, group: GroupId } }
layout! { struct Tries { attempts: u16, losses: u8, at_ms: u64, dead_letter: Option<Failure> } }
layout! { enum Failure { 0 => Nack, 1 => Terminal, 2 => Poison, 3 => Lease, 4 => Disconnect } }
layout! { enum Start { 0 => Earliest, 1 => Latest, 2 => Floor since 2, 3 => Offered since 2 } }
layout! { struct Seek(Vec<(u16, u64)>) }
layout! {
    struct TopicLimits {
        retention_ms: Option<u64>,
        max_age_ms: Option<u64>,
        max_bytes: Option<u64>,
    } skip { when_full, dedup_window_ms, firm_retention, cleanup, lags }
}
layout! { enum WhenFull { 0 => Drop, 1 => Refuse } }
layout! {
    struct GroupRules {
        lease_ms: Option<u64>,
        max_attempts: Option<u16>,
        backoff_ms: Option<u64>,
        ordered: bool,
        paused: bool,
    } skip { shared, max_backoff_ms, kafka, max_age_ms, letters_to }
}
layout! {
    struct LaterLimits {
        when_full: WhenFull,
        dedup_window_ms: Option<u64>,
        firm_retention: bool,
        cleanup: Cleanup,
        lags: Lags,
    }
}
layout! { enum Cleanup { 0 => Delete, 1 => Compact, 2 => Both } }
layout! { struct Lags { min_ms: u64, max_ms: Option<u64>, tombstone_ms: Option<u64> } }
layout! {
    struct Step { partition: PartitionId, layer: Layer, end: u64, removed: Vec<(u64, u64)> }
}
layout! { struct Layer { id: PartitionId, last: u64, tombstone_ms: Option<u64> } }
layout! {
    struct LaterRules {
        shared: bool,
        max_backoff_ms: Option<u64>,
        kafka: bool,
        max_age_ms: Option<u64>,
        letters_to: Option<GroupId>,
    }
}
layout! { struct Bookmark { offset: i64, epoch: i32, metadata: String } }
layout! { struct DedupId([u8; 16]) }
layout! { struct Slot { depth: u8, number: u64 } }
layout! { struct Reading { time_us: u64, ahead_us: i64 } }

impl Command {
    /// The level that a log must be at before it may hold this.
    pub fn needs(&self) -> Level {
        Level(match self {
            Self::CreateGroup { start, .. } => start.since(),
            other => other.since(),
        })
    }
}

impl Control for ControlRecord {
    fn needs(&self) -> Level {
        Level(match self {
            Self::Command(_, command) => command.needs().0,
            other => other.since(),
        })
    }
}

layout! {
    struct ShardState {
        era: u64,
        serial: u64,
        topics: BTreeMap<TopicId, Topic>,
        groups: BTreeMap<GroupId, Group>,
        partitions: FnvHashMap<PartitionId, Partition>,
    } skip { producers, level, clock, schedule, ids, layers, seats }
}
layout! { struct Topic { numbers: Vec<u16>, total: u16, limits: TopicLimits } }
layout! { struct Group { name: String, topic: TopicId, rules: GroupRules } }
layout! {
    struct Partition {
        last: u64,
        trimmed: u64,
        ack_floor: u64,
        counters: Counters,
        producers: Producers,
        groups: BTreeMap<GroupId, Ledger>,
        dead_lettered: RoaringTreemap,
        dropped: RoaringTreemap,
        orphaned: Ranges,
        abandoned: Ranges,
        addressed: BTreeMap<GroupId, RoaringTreemap>,
        redriven: RoaringTreemap,
    } skip { scheduling, series, time_lead_ms, claimed }
}
layout! {
    struct Counters {
        produced: u64,
        delivered: u64,
        dropped: u64,
        dlq: u64,
        bytes: u64,
        non_idempotent: u64,
    }
}
layout! {
    struct Ledger {
        start: u64,
        floor: u64,
        settled: Ranges,
        dropped: RoaringTreemap,
        dead_lettered: RoaringTreemap,
        tries: BTreeMap<u64, Tries>,
    } skip { details, bookmark, is_inlet }
}
layout! { struct Ranges(BTreeMap<u64, u64>) }
layout! { struct Readings { last: Reading, ahead_us: BTreeMap<u64, i64> } }

impl ShardState {
    pub fn encode(&self) -> Bytes {
        let windows = self.partitions.values().flat_map(|own| own.producers.windows().values());
        let weight: u64 =
            if self.level == Level::FIRST { windows.map(level_1_weight).sum() } else { 0 };
        encode_state(&(self, weight), self.level, &LaterState::of(self))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let ((first, _), level, later): ((Self, u64), _, LaterState) = decode_state(bytes)?;
        let mut state = later.with(Self { level, ..first })?;
        for partition in state.partitions.values() {
            state.producers.replace(Default::default(), partition.footprint());
        }
        Some(state)
    }
}
