//! The catalog's state, and the edits that are no longer written.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::head_and_tail;
use super::settings::{Limits, Rules, Tails};
use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::catalog::{Catalog, CommandQueue, Edit, Group, state};
use crate::cluster::Members;
use crate::model::{GroupId, Route, ShardId, TopicId};
use crate::partition::deliver::Properties;
use crate::replication::Configuration;
use crate::shard::Command;

#[derive(Deserialize)]
struct Head {
    topics: BTreeMap<TopicId, ListedTopic>,
    names: BTreeMap<Arc<str>, TopicId>,
    wire_ids: BTreeMap<u16, TopicId>,
    last_dlq: (TopicId, u16),
    last_group: GroupId,
    queues: BTreeMap<ShardId, CommandQueue>,
}

#[derive(Deserialize)]
struct ListedTopic {
    route: Route,
    created_epoch: u64,
    limits: Limits,
    groups: BTreeMap<String, (GroupId, Rules)>,
}

#[derive(Default, Deserialize)]
struct Tail {
    settings: Tails,
    /// Each topic's properties, and those of its groups.
    properties: BTreeMap<TopicId, (Properties, BTreeMap<GroupId, Properties>)>,
    members: Option<Members>,
    configuration: Option<Configuration>,
}

pub fn catalog_state(bytes: &[u8]) -> Option<Catalog> {
    let (head, Tail { settings, mut properties, members, configuration }) = head_and_tail(bytes)?;
    let Head { topics, names, wire_ids, last_dlq, last_group, queues } = head;
    let topics =
        topics.into_iter().map(|(id, ListedTopic { route, created_epoch, limits, groups })| {
            let group =
                |(name, (id, rules))| (name, Group { id, rules: settings.rules(id, rules) });
            let (limits, groups) =
                (settings.limits(id, limits), groups.into_iter().map(group).collect());
            let (properties, group_properties) = properties.remove(&id).unwrap_or_default();
            let group_properties = group_properties.into_iter().collect();
            let (sources, new) = (id.is_dlq().into(), state::Topic::new(route, created_epoch));
            (id, state::Topic { limits, properties, groups, group_properties, sources, ..new })
        });
    // Nobody knows who has used these topics, so none goes with its queue, and each group goes to
    // the principal that uses it next.
    Some(Catalog {
        topics: topics.collect(),
        names: names.into_iter().collect(),
        wire_ids: wire_ids.into_iter().collect(),
        last_dlq,
        last_group,
        queues,
        members,
        configuration,
        ..Catalog::default()
    })
}

/// The switch from format 1 to 2. All that is left of it is the serial that it took in each shard.
pub fn level_edit((_level, shards): (u32, u16)) -> Edit {
    Edit::Noop { shards }
}

pub fn create_with_quota((route, epoch, max_bytes): (Route, u64, u64)) -> Edit {
    let (topic, max_bytes, when_full) = (route.topic, Some(max_bytes), WhenFull::Refuse);
    let limits = TopicLimits { max_bytes, when_full, ..TopicLimits::default() };
    let quota = Edit::Command(topic, Command::ConfigureTopic(topic, limits));
    Edit::All(vec![Edit::Create { route, epoch }, quota])
}
