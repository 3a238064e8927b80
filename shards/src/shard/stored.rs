//! The bytes of a shard's control records and of its state.

use std::collections::BTreeMap;

use bytes::Bytes;
use fnv::FnvHashMap;
use mortarmq_storage::layout;
use mortarmq_storage::record::StreamId;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::record::{Command, ControlRecord, CursorKey, GroupReading};
use super::state::{ShardGroup, ShardState, ShardTopic};
use crate::catalog::settings::TopicLimits;
use crate::groups::messages::GenerationId;
use crate::groups::state::{GroupChange, GroupStates};
use crate::model::clock::{Reading, Readings};
use crate::model::{BucketId, DedupId, GroupId, PartitionId, TopicId};
use crate::partition::compact::{Layers, Step};
use crate::partition::dedup::DedupIds;
use crate::partition::deliver::{
    CommittedOffset, GroupKind, GroupRules, LeaseChanges, Seek, Start, Tries,
};
use crate::partition::schedule::{Schedule, Slot};
use crate::partition::{Partition, Timelines};
use crate::queues::Queues;
use crate::replication::Configuration;
use crate::stored::{decode_state, encode_state, old};

layout! { enum ControlRecord {
    0 => LeaderEpoch(leader_epoch: u64),
    1 => Command(serial: u64, command: Command),
    2 => Acked(cursor: CursorKey, ranges: Vec<(u64, u64)>),
    3 => Tried(cursor: CursorKey, sequence: u64, tries: Tries),
    4 => DeadLettered(cursor: CursorKey, sequence: u64),
    5 => Discarded(cursor: CursorKey, sequence: u64),
    6 => Trim(partition: PartitionId, through: u64),
    7 => Expire(partition: PartitionId, through: u64),
    8 => Abandon(stream: StreamId, first: u64, last: u64),
    9 => ForgetWindows(before_ms: u64),
    10 => Redriven { letter: u64, cursor: CursorKey, sequence: u64 },
    11 => Clock(node_id: u64, reading: Reading),
    12 => ShortenWindows(partition: PartitionId, kept_runs: u32),
    13 => OpenBucket(bucket: BucketId, topic: TopicId, slot: Slot),
    14 => Drained(bucket: BucketId, through: u64),
    15 => Cancelled(bucket: BucketId, sequences: Vec<u64>),
    16 => Remembered(partition: PartitionId, at_ms: u64, receipts: Vec<(DedupId, u64)>),
    17 => ForgetIds(topic: TopicId, before_ms: u64),
    18 => Detail(cursor: CursorKey, sequence: u64, detail: Bytes),
    19 => Committed(cursor: CursorKey, committed_offset: Option<CommittedOffset>),
    20 => Offered(partition: PartitionId, letter: u64, dlq_subscription: Option<GroupId>),
    21 => Outlived(cursor: CursorKey, through: u64),
    22 => Unwanted(cursor: CursorKey, sequence: u64),
    23 => Compacted(step: Step),
    24 => Used(topic: TopicId),
    25 => Lettered(cursor: CursorKey, sequence: u64, letter: u64),
    26 => LetterWithdrawn(cursor: CursorKey, sequence: u64),
    27 => ForgetProducers(before_ms: u64),
    28 => ForgetProducerStates(before_ms: u64),
    29 => NewTimeline(number: u32),
    30 => CommittedReading(cursor: CursorKey, committed_offset: CommittedOffset, reading: GroupReading),
    31 => KeepUnread,
    32 => Misplaced(partition: PartitionId, count: u32),
    40 => Began(cursor: CursorKey, start: u64),
    41 => CommitGeneration(cursor: CursorKey, generation: GenerationId),
    42 => Coordinated(group: String, change: GroupChange),
    43 => Leased(cursor: CursorKey, changes: LeaseChanges),
    64 => Configuration(configuration: Configuration),
} }
layout! { enum Command {
    0 => CreateTopic { topic: TopicId, numbers: Vec<u16>, total: u16 },
    1 => DeleteTopic(topic: TopicId),
    2 => CreateGroup { topic: TopicId, group: GroupId, name: String, start: Start },
    3 => DeleteGroup(group: GroupId),
    4 => Purge(topic: TopicId),
    7 => Seek(group: GroupId, to: Seek),
    8 => Salvage(topic: TopicId),
    12 => PurgeGroup(group: GroupId),
    13 => ConfigureTopic(topic: TopicId, limits: TopicLimits),
    14 => ConfigureGroup(group: GroupId, rules: GroupRules),
    15 => Noop,
    16 => SetExclusive(topic: TopicId, is_exclusive: bool),
    17 => BuryQueue(group: GroupId),
    18 => ForgetQueueIds(group: GroupId),
    19 => PurgeUnread(topic: TopicId),
    20 => DeleteSource(topic: TopicId),
    21 => ExtendDlq { topic: TopicId, numbers: Vec<u16>, total: u16 },
} old {
    5 => old::configure_topic,
    6 => old::configure_group,
    9 => old::level_command,
    10 => old::limit_topic,
    11 => old::rule_group,
} }

layout! {
    struct ShardState {
        leader_epoch: u64,
        serial: u64,
        topics: BTreeMap<TopicId, ShardTopic>,
        groups: BTreeMap<GroupId, ShardGroup>,
        partitions: FnvHashMap<PartitionId, Partition>,
        clock: Readings,
        schedule: Schedule,
        ids: DedupIds,
        layers: Layers,
        keeps_unread: bool,
        timelines: Timelines,
        queues: Queues,
        configuration: Option<Configuration>,
        coordinated: GroupStates,
    } skip { producers }
}

/// The rules are stored as they were in format 2, where two flags stand for the kind.
impl Serialize for GroupRules {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self {
            kind,
            lease_ms,
            max_attempts,
            backoff_ms,
            ordered,
            paused,
            max_backoff_ms,
            max_age_ms,
            letters_to,
        } = *self;
        let (shared, kafka) = (kind == GroupKind::Shared, kind == GroupKind::Kafka);
        let head = (lease_ms, max_attempts, backoff_ms, ordered, paused);
        let tail = (shared, max_backoff_ms, kafka, max_age_ms, letters_to);
        (head, tail).serialize(out)
    }
}

impl<'de> Deserialize<'de> for GroupRules {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(input).map(|(head, tail)| old::rules(head, tail))
    }
}

impl ShardState {
    pub fn encode(&self) -> Bytes {
        encode_state(self)
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut state = decode_state(bytes, old::shard_state)?;
        for partition in state.partitions.values() {
            state.producers.replace(Default::default(), partition.footprint());
        }
        state.coordinated.recount();
        Some(state)
    }
}
