//! The bytes of the catalog's entries and of its state.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use mortarmq_storage::layout;

use super::later::LaterSettings;
use super::{Control, decode_state, encode_state};
use crate::model::{
    GroupId, GroupRules, Level, Members, Notes, Route, Seats, ShardId, TopicId, TopicLimits,
};
use crate::state::Command;
use crate::state::catalog::{Catalog, CommandQueue, Edit, Group, Topic};

layout! { enum Edit {
    0 => Create { route: Route, epoch: u64 },
    1 => Command(topic: TopicId, command: Command),
    2 => Applied(serials: Vec<(ShardId, u64)>),
    // It is the switch itself, which comes only once every node's stamp allows it.
    3 => Level { level: Level, shards: u16 },
    4 => CreateWithQuota { route: Route, epoch: u64, max_bytes: u64 } since 2,
    5 => All(edits: Vec<Edit>) since 2,
        6 => Notes(topic: TopicId, notes: Notes) since 2,
        7 => Members(members: Members) since 2,
        8 => GroupNotes(topic: TopicId, group: GroupId, notes: Notes) since 2,
        64 => Seats(seats: Seats) since 2,
} }
layout! { struct Route { topic: TopicId, wire_id: u16, name: Arc<str>, shards: Arc<[ShardId]> } }

impl Control for Edit {
    fn needs(&self) -> Level {
        Level(match self {
            Self::Command(_, command) => command.needs().0,
            other => other.since(),
        })
    }
}

layout! {
    struct Catalog {
        topics: BTreeMap<TopicId, Topic>,
        names: BTreeMap<Arc<str>, TopicId>,
        wire_ids: BTreeMap<u16, TopicId>,
        last_dlq: (TopicId, u16),
        last_group: GroupId,
        queues: BTreeMap<ShardId, CommandQueue>,
    } skip { level, members, seats, deleted }
}
layout! {
    struct Topic {
        route: Route,
        created_epoch: u64,
        limits: TopicLimits,
        groups: BTreeMap<String, Group>,
    } skip { notes, group_notes }
}
layout! { struct Group { id: GroupId, rules: GroupRules } }
layout! { struct CommandQueue { last_serial: u64, pending: VecDeque<(u64, Command)>, partitions: usize } }

impl Catalog {
    pub fn encode(&self) -> Bytes {
        let noted = self
            .topics
            .iter()
            .filter(|(_, topic)| !topic.notes.is_empty() || !topic.group_notes.is_empty());
        let notes: BTreeMap<_, _> =
            noted.map(|(id, topic)| (id, (&topic.notes, &topic.group_notes))).collect();
        encode_state(
            self,
            self.level,
            &(LaterSettings::of(self), notes, &self.members, &self.seats),
        )
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        type Noted = (Notes, BTreeMap<GroupId, Notes>);
        type Later = (LaterSettings, BTreeMap<TopicId, Noted>, Option<Members>, Option<Seats>);
        let (mut first, level, (settings, notes, members, seats)): (Self, _, Later) =
            decode_state(bytes)?;
        for (id, notes) in notes {
            let topic = first.topics.get_mut(&id)?;
            (topic.notes, topic.group_notes) = notes;
        }
        Some(settings.with(Self { level, members, seats, ..first }))
    }
}
