//! The replicated list of topics and groups, and the commands that the shards have yet to apply.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use crate::model::{
    GroupId, GroupRules, Limit, MAX_PARTITIONS, Members, Notes, Refusal, Route, Seats, ShardId,
    Start, TopicId, TopicLimits,
};
use crate::state::Command;

const PARTITIONS_MAX: usize = 131_072;
const GROUPS_MAX: usize = 65_535;
const TOPIC_GROUPS_MAX: usize = 1024;
const GROUP_PARTITIONS_MAX: usize = 262_144;

/// A topic or a dead-letter topic.
#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    pub route: Route,
    pub created_epoch: u64,
    pub limits: TopicLimits,
    pub notes: Notes,
    pub groups: BTreeMap<String, Group>,
    pub group_notes: BTreeMap<GroupId, Notes>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    pub id: GroupId,
    pub rules: GroupRules,
}

/// Names a group that can have an owner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupKey {
    /// `None` for a Kafka group, which is one group in all its topics, and may have none yet.
    pub topic: Option<TopicId>,
    pub name: String,
}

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
    Create {
        route: Route,
        epoch: u64,
    },
    /// A command for every shard of a topic.
    Command(TopicId, Command),
    /// A topic's notes are these from now on.
    Notes(TopicId, Notes),
    /// Likewise, those of one of its groups.
    GroupNotes(TopicId, GroupId, Notes),
    /// A group belongs to this principal from now on, or to none.
    Owner(GroupKey, Option<String>),
    /// Several edits, with nothing in between.
    All(Vec<Edit>),
    /// These shards have committed their commands up to these serials.
    Applied(Vec<(ShardId, u64)>),
    /// Gives each of this many shards a [`Command::Noop`]. Only logs of format 2 hold it.
    Noop {
        shards: u16,
    },
    /// A shard has begun this timeline.
    Timeline(ShardId, u32),
    /// The cluster's nodes from now on.
    Members(Members),
    /// The configuration of the catalog's own Raft group from now on. It is alone in its entry.
    Seats(Seats),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CommandQueue {
    pub last_serial: u64,
    pub pending: VecDeque<(u64, Command)>,
    /// How many partitions of declared topics the shard has.
    pub partitions: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub topics: BTreeMap<TopicId, Topic>,
    pub names: BTreeMap<Arc<str>, TopicId>,
    pub wire_ids: BTreeMap<u16, TopicId>,
    /// The last dead-letter topic that was made, and its id for clients.
    pub last_dlq: (TopicId, u16),
    pub last_group: GroupId,
    /// The principal that each group belongs to, if any.
    pub owners: BTreeMap<GroupKey, String>,
    pub queues: BTreeMap<ShardId, CommandQueue>,
    /// That of each shard that has left its first, so that any node can tell clients.
    pub timelines: BTreeMap<ShardId, u32>,
    /// The topics that were made for a queue, and that no other request has named. Their shards
    /// know whether anything else has written or read them.
    pub exclusive: BTreeSet<TopicId>,
    /// Both are `None` while they are those that the cluster was formed with.
    pub members: Option<Members>,
    pub seats: Option<Seats>,
    /// What was deleted since the controller last looked.
    pub deleted: Vec<TopicId>,
}

impl Catalog {
    pub fn named(&self, name: &str) -> Result<&Topic, Refusal> {
        self.names.get(name).map(|id| &self.topics[id]).ok_or(Refusal::UnknownTopic)
    }

    pub fn numbered(&self, wire_id: u16) -> Result<&Topic, Refusal> {
        self.wire_ids.get(&wire_id).map(|id| &self.topics[id]).ok_or(Refusal::UnknownTopic)
    }

    /// Gives a new topic its ids, and puts each partition on the shard that has the fewest.
    pub fn place(&self, name: &str, partitions: u16, shards: u16) -> Result<Route, Refusal> {
        let mut loads: Vec<_> = (0..shards)
            .map(|shard| self.queues.get(&ShardId(shard)).map_or(0, |o| o.partitions))
            .collect();
        if partitions > MAX_PARTITIONS {
            return Err(Refusal::Quota(Limit::TopicPartitions));
        } else if loads.iter().sum::<usize>() + usize::from(partitions) > PARTITIONS_MAX {
            return Err(Refusal::Quota(Limit::Partitions));
        }
        let wire_id = self.free_wire_ids().next();
        let place = |_| {
            let least = (0..shards).min_by_key(|shard| loads[usize::from(*shard)]).unwrap_or(0);
            loads[usize::from(least)] += 1;
            ShardId(least)
        };
        Ok(Route {
            topic: TopicId(self.last_dlq.0.0 + 1),
            wire_id: wire_id.ok_or(Refusal::Quota(Limit::Topics))?,
            name: name.into(),
            shards: (0..partitions).map(place).collect(),
        })
    }

    /// The ids that clients can be given for new topics, in their turn.
    pub fn free_wire_ids(&self) -> impl Iterator<Item = u16> {
        let (later, earlier) = (self.last_dlq.1 + 1..u16::MAX, 1..self.last_dlq.1);
        later.step_by(2).chain(earlier.step_by(2)).filter(|id| !self.wire_ids.contains_key(id))
    }

    /// The command that makes a group.
    pub fn new_group(
        &self,
        topic: &Topic,
        name: &str,
        start: Start,
    ) -> Result<(GroupId, Command), Refusal> {
        let (mut groups, mut lanes) = (1, topic.route.shards.len());
        for other in self.topics.values() {
            groups += other.groups.len();
            lanes += other.groups.len() * other.route.shards.len();
        }
        if groups > GROUPS_MAX || topic.groups.len() >= TOPIC_GROUPS_MAX {
            return Err(Refusal::Quota(Limit::Groups));
        } else if lanes > GROUP_PARTITIONS_MAX {
            return Err(Refusal::Quota(Limit::GroupPartitions));
        }
        let (topic, group) = (topic.route.topic, GroupId(self.last_group.0 + 1));
        Ok((group, Command::CreateGroup { topic, group, name: name.to_owned(), start }))
    }

    /// The last command that each shard of a topic may not have applied yet.
    pub fn outstanding(&self, route: &Route) -> Vec<(ShardId, u64)> {
        let last = |shard| Some((shard, self.queues.get(&shard)?.pending.back()?.0));
        route.distinct_shards().into_iter().filter_map(last).collect()
    }

    pub fn edit(&mut self, edit: Edit) {
        match edit {
            Edit::Create { route, epoch } => self.create(route, epoch),
            Edit::Command(topic, command) => self.command(topic, command),
            Edit::Notes(topic, notes) => {
                _ = self.topics.entry(topic).and_modify(|own| own.notes = notes)
            }
            Edit::GroupNotes(topic, group, notes) => {
                _ = self
                    .topics
                    .entry(topic)
                    .and_modify(|own| _ = own.group_notes.insert(group, notes))
            }
            Edit::Owner(key, Some(owner)) => _ = self.owners.insert(key, owner),
            Edit::Owner(key, None) => _ = self.owners.remove(&key),
            Edit::All(edits) => edits.into_iter().for_each(|edit| self.edit(edit)),
            Edit::Timeline(shard, timeline) => _ = self.timelines.insert(shard, timeline),
            Edit::Members(members) => self.members = Some(members),
            Edit::Seats(seats) => self.seats = Some(seats),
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

    fn enqueue(&mut self, shard: ShardId, command: Command) -> &mut CommandQueue {
        let queue = self.queues.entry(shard).or_default();
        queue.last_serial += 1;
        queue.pending.push_back((queue.last_serial, command));
        queue
    }

    fn create(&mut self, route: Route, created_epoch: u64) {
        // A name or an id can be taken only if a salvage has lost the deletion that freed it.
        let taken = [self.names.get(&route.name), self.wire_ids.get(&route.wire_id)];
        for old in taken.map(Option::<&TopicId>::copied).into_iter().flatten() {
            self.command(old, Command::DeleteTopic(old));
        }
        for shard in route.distinct_shards() {
            let numbers: Vec<_> = route.numbers_on(shard).collect();
            let (count, total) = (numbers.len(), route.shards.len() as u16);
            self.enqueue(shard, Command::CreateTopic { topic: route.topic, numbers, total })
                .partitions += count;
        }
        self.last_dlq = (route.topic.dlq(), route.wire_id + 1);
        let name = format!("{}.dlq", route.name).into();
        let dlq = Route { topic: self.last_dlq.0, wire_id: self.last_dlq.1, name, ..route.clone() };
        for route in [route, dlq] {
            self.names.insert(route.name.clone(), route.topic);
            self.wire_ids.insert(route.wire_id, route.topic);
            let (limits, notes, groups, group_notes) = Default::default();
            self.topics.insert(
                route.topic,
                Topic { route, created_epoch, limits, notes, groups, group_notes },
            );
        }
    }

    fn command(&mut self, id: TopicId, command: Command) {
        let Some(topic) = self.topics.get_mut(&id) else { return };
        let route = topic.route.clone();
        match command {
            Command::CreateGroup { group, ref name, .. } => {
                topic
                    .groups
                    .insert(name.clone(), Group { id: group, rules: GroupRules::default() });
                self.last_group = group;
            }
            Command::DeleteGroup(id) => {
                for (name, _) in topic.groups.extract_if(.., |_, group| group.id == id) {
                    self.owners.remove(&GroupKey::native(route.topic, &name));
                }
                topic.group_notes.remove(&id);
            }
            Command::ConfigureTopic(_, limits) => topic.limits = limits,
            Command::ConfigureGroup(id, rules) => {
                if let Some(group) = topic.groups.values_mut().find(|group| group.id == id) {
                    group.rules = rules;
                }
            }
            Command::SetExclusive(topic, true) => _ = self.exclusive.insert(topic),
            Command::SetExclusive(topic, false) => _ = self.exclusive.remove(&topic),
            Command::DeleteTopic(_) => {
                self.exclusive.remove(&id);
                for gone in [id, id.dlq()].iter().filter_map(|id| self.topics.remove(id)) {
                    for name in gone.groups.keys() {
                        self.owners.remove(&GroupKey::native(gone.route.topic, name));
                    }
                    self.names.remove(&gone.route.name);
                    self.wire_ids.remove(&gone.route.wire_id);
                }
                for shard in route.shards.iter() {
                    self.queues.entry(*shard).and_modify(|queue| queue.partitions -= 1);
                }
                self.deleted.push(id);
            }
            Command::CreateTopic { .. }
            | Command::Purge(_)
            | Command::PurgeUnread(_)
            | Command::PurgeGroup(_)
            | Command::BuryQueue(_)
            | Command::ForgetQueueIds(_)
            | Command::Seek(..)
            | Command::Salvage(_)
            | Command::Noop => {}
        }
        route
            .distinct_shards()
            .into_iter()
            .for_each(|shard| _ = self.enqueue(shard, command.clone()));
    }
}
