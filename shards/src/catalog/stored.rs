//! The bytes of the catalog's entries and of its state.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use mortarmq_storage::layout;

use super::state::{Catalog, CommandQueue, Edit, GroupKey, SharedMap, SharedSet, Topic};
use crate::cluster::Members;
use crate::groups::slots::CoordinatorSlots;
use crate::model::{GroupId, Route, ShardId, TopicId};
use crate::partition::deliver::Properties;
use crate::partition::publish::Keys;
use crate::replication::Configuration;
use crate::shard::Command;
use crate::stored::{Control, decode_state, encode_state, old};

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

impl Catalog {
    pub(crate) fn encode(&self) -> Bytes {
        encode_state(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        decode_state(bytes, old::catalog_state).map(Self::indexed)
    }
}
