//! The replicated list of topics and groups, and the commands that the shards have yet to apply.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use mortarmq_storage::layout;
use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

use super::group_index::GroupIndex;
use super::settings::TopicLimits;
use crate::cluster::Members;
use crate::groups::slots::CoordinatorSlots;
use crate::model::names::{DLQ_SUFFIX, is_reserved};
use crate::model::{GroupId, Limit, MAX_PARTITIONS, RequestError, Route, ShardId, TopicId};
use crate::partition::deliver::{GroupRules, Properties};
use crate::partition::publish::Keys;
use crate::replication::Configuration;
use crate::shard::Command;

const PARTITIONS_MAX: usize = 131_072;

/// A map whose clones share all that has not changed, so that a snapshot copies no topic.
pub type SharedMap<K, V> = RedBlackTreeMapSync<K, V>;
pub type SharedSet<T> = RedBlackTreeSetSync<T>;

/// A topic or a dead-letter topic.
#[derive(Clone, Debug, PartialEq, Default)]
pub struct Topic {
    pub route: Route,
    /// The catalog's term when it was created.
    pub created_epoch: u64,
    /// The settings that its shards act on.
    pub limits: TopicLimits,
    /// The settings that only a listener reads.
    pub properties: Properties,
    pub groups: SharedMap<String, Group>,
    /// The names of those that are not Kafka's. It is not stored.
    pub native_names: SharedSet<String>,
    /// Their settings that only a listener reads.
    pub group_properties: SharedMap<GroupId, Properties>,
    /// What decides where its keys go.
    pub keys: Keys,
    /// False for a dead-letter topic that comes and goes with its source.
    pub stands_alone: bool,
    /// How many sources a dead-letter topic has had.
    pub sources: u16,
}

layout! {
    struct Topic {
        route: Route,
        created_epoch: u64,
        limits: TopicLimits,
        properties: Properties,
        groups: SharedMap<String, Group>,
        group_properties: SharedMap<GroupId, Properties>,
        keys: Keys,
        stands_alone: bool,
        sources: u16,
    } skip { native_names }
}

impl Topic {
    pub fn group(&self, name: &str) -> Result<Group, RequestError> {
        self.groups.get(name).copied().ok_or(RequestError::UnknownGroup)
    }

    /// Its group of this name, if that is Kafka's.
    pub fn kafka_group(&self, name: &str) -> Option<GroupId> {
        self.groups.get(name).filter(|group| group.rules.is_kafka()).map(|group| group.id)
    }

    /// A topic with default settings. It may come from an older format or a salvage, and so may
    /// hold keys already.
    pub fn new(route: Route, created_epoch: u64) -> Self {
        Self {
            stands_alone: !route.topic.is_dlq(),
            route,
            created_epoch,
            keys: Keys::unread(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    /// Its id, which no other group has had.
    pub id: GroupId,
    pub rules: GroupRules,
}

layout! { struct Group { id: GroupId, rules: GroupRules } }

/// Names a group that can have an owner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupKey {
    /// `None` for a Kafka group, which is one group in all its topics, and may have none yet.
    pub topic: Option<TopicId>,
    pub name: String,
}

layout! { struct GroupKey { topic: Option<TopicId>, name: String } }

impl GroupKey {
    pub fn native(topic: TopicId, name: &str) -> Self {
        Self { topic: Some(topic), name: name.to_owned() }
    }

    pub fn kafka(name: &str) -> Self {
        Self { topic: None, name: name.to_owned() }
    }
}

/// An entry of the catalog's log. The leader has checked it against the state before it.
#[derive(Clone, Debug)]
pub enum Edit {
    /// A topic is made, with its dead-letter topic if there is none. The route of a dead-letter
    /// topic makes that alone, or adds partitions to it.
    Create { route: Route, epoch: u64 },
    /// A command for every shard of a topic.
    Command(TopicId, Command),
    /// Replaces a topic's properties.
    Properties(TopicId, Properties),
    /// Replaces the properties of one of a topic's groups.
    GroupProperties(TopicId, GroupId, Properties),
    /// A group belongs to this principal from now on, or to none.
    Owner(GroupKey, Option<String>),
    /// What is known of a topic's keys from now on.
    Keys(TopicId, Keys),
    /// Whether a dead-letter topic stands alone from now on.
    StandAlone(TopicId, bool),
    /// Several edits. Only older entries hold it, since an entry is atomic by itself.
    All(Vec<Edit>),
    /// These shards have committed their commands up to these serials.
    Applied(Vec<(ShardId, u64)>),
    /// Gives each of this many shards a [`Command::Noop`]. Only logs of format 2 hold it.
    Noop { shards: u16 },
    /// A shard has begun this timeline.
    Timeline(ShardId, u32),
    /// The coordinators' slots get their shards.
    Slots(CoordinatorSlots),
    /// The cluster's nodes from now on.
    Members(Members),
    /// The configuration of the catalog's own Raft group from now on. It is alone in its entry.
    Configuration(Configuration),
}

impl Edit {
    pub fn limits(topic: TopicId, limits: TopicLimits) -> Self {
        Self::Command(topic, Command::ConfigureTopic(topic, limits))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CommandQueue {
    pub last_serial: u64,
    pub pending: VecDeque<(u64, Command)>,
    /// How many partitions the shard has, counting a partition and its dead-letter partition as
    /// one.
    pub partitions: usize,
}

layout! { struct CommandQueue { last_serial: u64, pending: VecDeque<(u64, Command)>, partitions: usize } }

/// It is cloned at each change, so whatever grows with topics or groups must be a shared map.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    /// The topics and the dead-letter topics.
    pub topics: SharedMap<TopicId, Topic>,
    /// The same, by name.
    pub names: SharedMap<Arc<str>, TopicId>,
    /// The same, by the id that clients use.
    pub wire_ids: SharedMap<u16, TopicId>,
    /// The last dead-letter topic that was made, and its id for clients.
    pub last_dlq: (TopicId, u16),
    pub last_group: GroupId,
    /// The principal that each group belongs to, if any.
    pub owners: SharedMap<GroupKey, String>,
    /// What each shard has yet to apply. A snapshot leaves this out.
    pub queues: BTreeMap<ShardId, CommandQueue>,
    /// The current timeline of each shard that is past its first, so that any node can tell
    /// clients.
    pub timelines: BTreeMap<ShardId, u32>,
    /// Which shard coordinates each Kafka group.
    pub slots: CoordinatorSlots,
    /// The topics that were made for a queue, and that no other request has named. Their shards
    /// know whether anything else has written or read them.
    pub exclusive: SharedSet<TopicId>,
    /// The nodes, once they differ from those that the cluster was bootstrapped with.
    pub members: Option<Members>,
    /// Likewise, the configuration of the catalog's own Raft group.
    pub configuration: Option<Configuration>,
    pub(crate) group_index: GroupIndex,
    /// No entry after this one has changed anything that a request reads. It is not stored.
    pub changed_at: u64,
}

impl Catalog {
    pub fn topic(&self, id: TopicId) -> Result<&Topic, RequestError> {
        self.topics.get(&id).ok_or(RequestError::UnknownTopic)
    }

    pub fn named(&self, name: &str) -> Result<&Topic, RequestError> {
        self.names.get(name).map(|id| &self.topics[id]).ok_or(RequestError::UnknownTopic)
    }

    /// Finds a topic by the id that clients use.
    pub fn numbered(&self, wire_id: u16) -> Result<&Topic, RequestError> {
        self.wire_ids.get(&wire_id).map(|id| &self.topics[id]).ok_or(RequestError::UnknownTopic)
    }

    /// The names of Kafka's groups that have an owner, in order, from `first` on.
    pub fn owned_kafka_groups(&self, first: &str) -> impl Iterator<Item = &String> + use<'_> {
        let keys = self.owners.range(GroupKey::kafka(first)..).map(|(key, _)| key);
        keys.take_while(|key| key.topic.is_none()).map(|key| &key.name)
    }

    pub(super) fn partition_count(&self) -> usize {
        self.queues.values().map(|queue| queue.partitions).sum()
    }

    /// Gives a new topic its ids, and puts each partition on the shard that has the fewest. A
    /// partition that its dead-letter topic already has goes on the same shard as that one.
    pub fn place(&self, name: &str, partitions: u16, shards: u16) -> Result<Route, RequestError> {
        let is_dlq = name.ends_with(DLQ_SUFFIX);
        let dlq =
            self.named(&if is_dlq { name.to_owned() } else { format!("{name}{DLQ_SUFFIX}") }).ok();
        let placed = dlq.map_or(&[][..], |dlq| &dlq.route.shards);
        let added = usize::from(partitions).saturating_sub(placed.len());
        let mut loads: Vec<_> = (0..shards)
            .map(|shard| self.queues.get(&ShardId(shard)).map_or(0, |queue| queue.partitions))
            .collect();
        if is_reserved(name) {
            return Err(RequestError::ReservedName);
        } else if partitions > MAX_PARTITIONS {
            return Err(RequestError::Quota(Limit::TopicPartitions));
        } else if loads.iter().sum::<usize>() + added > PARTITIONS_MAX {
            return Err(RequestError::Quota(Limit::Partitions));
        }
        let source = match dlq {
            Some(dlq) if dlq.sources == u16::MAX => None,
            Some(dlq) => Some((dlq.route.topic.source(dlq.sources), dlq.route.wire_id - 1)),
            None => self.free_wire_ids().next().map(|id| (TopicId(self.last_dlq.0.0 + 1), id)),
        };
        let (source, wire_id) = source.ok_or(RequestError::Quota(Limit::Topics))?;
        let place = |_| {
            let least = (0..shards).min_by_key(|shard| loads[usize::from(*shard)]).unwrap_or(0);
            loads[usize::from(least)] += 1;
            ShardId(least)
        };
        let all = placed.iter().copied().chain((0..added).map(place));
        let (topic, wire_id, shards) = match is_dlq {
            true => (source.dlq(), wire_id + 1, all.collect()),
            false => (source, wire_id, all.take(partitions.into()).collect()),
        };
        Ok(Route { topic, wire_id, name: name.into(), shards })
    }

    /// The ids that clients can be given for new topics, in the order in which they are used.
    pub fn free_wire_ids(&self) -> impl Iterator<Item = u16> {
        let (later, earlier) = (self.last_dlq.1 + 1..u16::MAX, 1..self.last_dlq.1);
        later
            .step_by(2)
            .chain(earlier.step_by(2))
            .filter(|id| !self.wire_ids.contains_key(id) && !self.wire_ids.contains_key(&(id + 1)))
    }

    /// The last command that each of these shards may not have applied yet.
    pub fn outstanding(&self, shards: impl Iterator<Item = ShardId>) -> Vec<(ShardId, u64)> {
        let last = |shard| Some((shard, self.queues.get(&shard)?.pending.back()?.0));
        shards.filter_map(last).collect()
    }

    pub fn edit(&mut self, edit: Edit) {
        match edit {
            Edit::Create { route, epoch } if route.topic.is_dlq() => self.extend_dlq(route, epoch),
            Edit::Create { route, epoch } => self.create(route, epoch),
            Edit::Keys(id, keys) => self.update(id, |topic| topic.keys = keys),
            Edit::StandAlone(id, is_alone) => self.update(id, |dlq| dlq.stands_alone = is_alone),
            Edit::Command(id, Command::DeleteTopic(_)) => self.delete(id),
            Edit::Command(topic, command) => self.command(topic, command),
            Edit::Properties(id, properties) => {
                self.update(id, |topic| topic.properties = properties)
            }
            Edit::GroupProperties(id, group, properties) => {
                self.update(id, |topic| topic.group_properties.insert_mut(group, properties))
            }
            Edit::Owner(key, Some(owner)) => self.owners.insert_mut(key, owner),
            Edit::Owner(key, None) => _ = self.owners.remove_mut(&key),
            Edit::All(edits) => edits.into_iter().for_each(|edit| self.edit(edit)),
            Edit::Timeline(shard, timeline) => _ = self.timelines.insert(shard, timeline),
            Edit::Slots(slots) => self.slots = slots,
            Edit::Members(members) => self.members = Some(members),
            Edit::Configuration(configuration) => self.configuration = Some(configuration),
            Edit::Applied(serials) => {
                for (shard, applied) in serials {
                    let queue = self.queues.entry(shard).or_default();
                    queue.pending.retain(|(serial, _)| *serial > applied);
                }
            }
            Edit::Noop { shards } => {
                for shard in 0..shards {
                    self.enqueue(ShardId(shard), Command::Noop);
                }
            }
        }
    }

    pub(super) fn update(&mut self, id: TopicId, change: impl FnOnce(&mut Topic)) {
        if let Some(topic) = self.topics.get_mut(&id) {
            change(topic);
        }
    }

    pub(super) fn enqueue(&mut self, shard: ShardId, command: Command) {
        let queue = self.queues.entry(shard).or_default();
        queue.last_serial += 1;
        queue.pending.push_back((queue.last_serial, command));
    }

    fn create(&mut self, route: Route, created_epoch: u64) {
        // A name or an id can be taken only if a salvage has lost the deletion that freed it.
        let taken = [self.names.get(&route.name), self.wire_ids.get(&route.wire_id)];
        for old in taken.map(Option::<&TopicId>::copied).into_iter().flatten() {
            self.delete(old);
        }
        let name = format!("{}{DLQ_SUFFIX}", route.name).into();
        let (id, wire_id) = (route.topic.dlq(), route.wire_id + 1);
        let dlq = Route { topic: id, wire_id, name, shards: route.shards.clone() };
        if self.topics.contains_key(&id) {
            self.extend_dlq(dlq, created_epoch);
        } else {
            self.last_dlq = (id, wire_id);
            self.count_partitions(&route.shards);
            self.list(dlq, created_epoch);
        }
        self.update(id, |dlq| dlq.sources = dlq.sources.saturating_add(1));
        for shard in route.distinct_shards() {
            let (numbers, total) = (route.numbers_on(shard).collect(), route.shards.len() as u16);
            self.enqueue(shard, Command::CreateTopic { topic: route.topic, numbers, total });
        }
        self.list(route, created_epoch);
    }

    pub(super) fn count_partitions(&mut self, shards: &[ShardId]) {
        for shard in shards {
            self.queues.entry(*shard).or_default().partitions += 1;
        }
    }

    pub(super) fn list(&mut self, route: Route, created_epoch: u64) {
        self.names.insert_mut(route.name.clone(), route.topic);
        self.wire_ids.insert_mut(route.wire_id, route.topic);
        self.topics.insert_mut(route.topic, Topic::new(route, created_epoch));
    }

    fn unlist(&mut self, id: TopicId) -> Option<Route> {
        let Topic { route, groups, .. } = self.topics.get(&id)?.clone();
        groups.keys().for_each(|name| self.delete_group(id, name));
        self.topics.remove_mut(&id);
        self.names.remove_mut(&route.name);
        self.wire_ids.remove_mut(&route.wire_id);
        self.exclusive.remove_mut(&id);
        Some(route)
    }

    /// Deletes a topic, and also its dead-letter topic unless that stands alone.
    fn delete(&mut self, id: TopicId) {
        let Some(route) = self.unlist(id) else { return };
        // Only a salvage can have given the dead-letter topic a second source.
        let is_spared = self.topics.get(&id.dlq()).is_some_and(|dlq| dlq.stands_alone)
            || self.source_of(id.dlq()).is_some();
        let (route, command) = match is_spared {
            true => (route, Command::DeleteSource(id)),
            false => (self.unlist(id.dlq()).unwrap_or(route), Command::DeleteTopic(id)),
        };
        for shard in route.shards.iter().filter(|_| !is_spared) {
            self.queues.entry(*shard).and_modify(|queue| queue.partitions -= 1);
        }
        for shard in route.distinct_shards() {
            self.enqueue(shard, command.clone());
        }
    }

    fn command(&mut self, id: TopicId, command: Command) {
        let Some(route) = self.topics.get(&id).map(|topic| topic.route.clone()) else { return };
        let name_of = |group| {
            let (topic, name) = self.group(group)?;
            (topic.route.topic == id).then(|| name.clone())
        };
        match command {
            Command::CreateGroup { group, ref name, .. } => {
                self.put_group(id, name, Group { id: group, rules: GroupRules::default() });
                self.last_group = group;
            }
            Command::DeleteGroup(group) if let Some(name) = name_of(group) => {
                self.delete_group(id, &name)
            }
            Command::ConfigureGroup(group, rules) if let Some(name) = name_of(group) => {
                self.put_group(id, &name, Group { id: group, rules })
            }
            Command::ConfigureTopic(_, limits) => self.update(id, |topic| topic.limits = limits),
            Command::SetExclusive(topic, true) => self.exclusive.insert_mut(topic),
            Command::SetExclusive(topic, false) => _ = self.exclusive.remove_mut(&topic),
            Command::CreateTopic { .. }
            | Command::ExtendDlq { .. }
            | Command::DeleteTopic(_)
            | Command::DeleteSource(_)
            | Command::DeleteGroup(_)
            | Command::ConfigureGroup(..)
            | Command::Purge(_)
            | Command::PurgeUnread(_)
            | Command::PurgeGroup(_)
            | Command::BuryQueue(_)
            | Command::ForgetQueueIds(_)
            | Command::Seek(..)
            | Command::Salvage(_)
            | Command::Noop => {}
        }
        for shard in route.distinct_shards() {
            self.enqueue(shard, command.clone());
        }
    }
}
