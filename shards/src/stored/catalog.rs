//! The bytes of the catalog's entries and of its state.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use mortarmq_storage::layout;

use super::{Control, decode_state, encode_state, old};
use crate::groups::CoordinatorSlots;
use crate::model::{
    Configuration, GroupId, GroupRules, Hashes, Keys, Members, Properties, Route, ShardId, Side,
    TopicId, TopicLimits,
};
use crate::state::Command;
use crate::state::catalog::{
    Catalog, CommandQueue, Edit, Group, GroupKey, SharedMap, SharedSet, Topic,
};

layout! { enum Edit {
    0 => Create { route: Route, epoch: u64 },
    1 => Command(topic: TopicId, command: Command),
    2 => Applied(serials: Vec<(ShardId, u64)>),
    5 => All(edits: Vec<Edit>),
    6 => Properties(topic: TopicId, properties: Properties),
    7 => Members(members: Members),
    8 => GroupProperties(topic: TopicId, group: GroupId, properties: Properties),
    9 => Owner(group: GroupKey, owner: Option<String>),
    10 => Timeline(shard: ShardId, timeline: u32),
    11 => Keys(topic: TopicId, keys: Keys),
    12 => StandAlone(dlq: TopicId, stands_alone: bool),
    13 => Slots(slots: CoordinatorSlots),
    64 => Configuration(configuration: Configuration),
} skip { Noop } old {
    3 => old::level_edit,
    4 => old::create_with_quota,
} }
layout! { struct Route { topic: TopicId, wire_id: u16, name: Arc<str>, shards: Arc<[ShardId]> } }

impl Control for Edit {}

layout! {
    struct Catalog {
        topics: SharedMap<TopicId, Topic>,
        names: SharedMap<Arc<str>, TopicId>,
        wire_ids: SharedMap<u16, TopicId>,
        last_dlq: (TopicId, u16),
        last_group: GroupId,
        owners: SharedMap<GroupKey, String>,
        queues: BTreeMap<ShardId, CommandQueue>,
        timelines: BTreeMap<ShardId, u32>,
        members: Option<Members>,
        configuration: Option<Configuration>,
        exclusive: SharedSet<TopicId>,
        slots: CoordinatorSlots,
    } skip { changed_at, dlq_subscribers }
}
layout! {
    struct Topic {
        route: Route,
        created_epoch: u64,
        limits: TopicLimits,
        properties: Properties,
        groups: BTreeMap<String, Group>,
        group_properties: BTreeMap<GroupId, Properties>,
        keys: Keys,
        stands_alone: bool,
        sources: u16,
    }
}
layout! { struct GroupKey { topic: Option<TopicId>, name: String } }
layout! {
    struct Keys {
        version: u32,
        hashes: Hashes,
        is_set: bool,
        has_native: bool,
        is_kafka_first: bool,
        has_moved: bool,
        second: Option<Side>,
        is_unread: bool,
        former: Hashes,
        former_until_ms: u64,
    }
}
layout! { struct Hashes(u8) }
layout! { enum Side { 0 => Kafka, 1 => Native } }
layout! { struct Group { id: GroupId, rules: GroupRules } }
layout! { struct CommandQueue { last_serial: u64, pending: VecDeque<(u64, Command)>, partitions: usize } }

impl Catalog {
    pub(crate) fn encode(&self) -> Bytes {
        encode_state(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        decode_state(bytes, old::catalog).map(Self::indexed)
    }
}
