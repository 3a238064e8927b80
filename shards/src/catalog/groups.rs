//! Finds the catalog's groups by name and by id, and limits their number.

use super::group_index::{Count, GroupIndex};
use super::state::{Catalog, Group, GroupKey, SharedMap, Topic};
use crate::model::{GroupId, Limit, Policy, RequestError, TopicId};

/// The limits of native groups and queues. Kafka's have as many however little memory there is.
const GROUPS_MAX: usize = 65_535;
const GROUP_PARTITIONS_MAX: usize = 262_144;
const TOPIC_GROUPS_MAX: usize = 1024;

/// What each of these takes of a node's memory, in the catalog and in the shards.
const TOPIC_BYTES: usize = 2500;
const PARTITION_BYTES: usize = 1400;
const OWNER_BYTES: usize = 300;

impl Topic {
    /// Its groups that are not Kafka's, of which there are few.
    pub fn native_groups(&self) -> impl Iterator<Item = (&String, &Group)> {
        self.native_names.iter().map(|name| (name, &self.groups[name]))
    }
}

impl Catalog {
    /// A group's topic and name.
    pub fn group(&self, id: GroupId) -> Option<(&Topic, &String)> {
        let (name, topic) = self.group_index.names.get(&id)?;
        Some((&self.topics[topic], name))
    }

    /// The ids of all groups after this one, in order.
    pub fn groups_after(&self, id: GroupId) -> impl Iterator<Item = GroupId> {
        self.group_index.names.range(GroupId(id.0 + 1)..).map(|(id, _)| *id)
    }

    /// The groups of this name, each with its topic.
    pub fn groups_named(&self, name: &str) -> impl Iterator<Item = (&Topic, Group)> + use<'_> {
        let all = (name.to_owned(), TopicId(0))..=(name.to_owned(), TopicId(u64::MAX));
        let topics = self.group_index.topics.range(all).map(|(name, id)| (name, &self.topics[id]));
        topics.map(|(name, topic)| (topic, topic.groups[name]))
    }

    /// Those of them that are Kafka's.
    pub fn kafka_topics(&self, name: &str) -> impl Iterator<Item = (&Topic, GroupId)> + use<'_> {
        let kafka = self.groups_named(name).filter(|(_, group)| group.rules.is_kafka());
        kafka.map(|(topic, group)| (topic, group.id))
    }

    pub fn kafka_groups(&self) -> impl Iterator<Item = (&String, &Topic, GroupId)> {
        self.topics.values().flat_map(|topic| {
            let groups = topic.groups.iter().filter(|(_, group)| group.rules.is_kafka());
            groups.map(move |(name, group)| (name, topic, group.id))
        })
    }

    pub fn group_count(&self) -> usize {
        self.group_index.names.size()
    }

    /// About how much memory all that it defines takes on a node.
    pub fn bytes(&self) -> u64 {
        let groups = self.group_index.native.bytes() + self.group_index.kafka.bytes();
        let topics = self.topics.size() * TOPIC_BYTES + self.partition_count() * PARTITION_BYTES;
        (topics + groups + self.owners.size() * OWNER_BYTES) as u64
    }

    /// Checks that a topic may have one more group that is not Kafka's.
    pub fn check_native_room(&self, topic: &Topic) -> Result<(), RequestError> {
        let Count { groups, partitions, .. } = self.group_index.native;
        if groups >= GROUPS_MAX || topic.native_names.size() >= TOPIC_GROUPS_MAX {
            return Err(RequestError::Quota(Limit::Groups));
        } else if partitions + topic.route.shards.len() > GROUP_PARTITIONS_MAX {
            return Err(RequestError::Quota(Limit::GroupPartitions));
        }
        Ok(())
    }

    /// The same for one of Kafka's.
    pub fn check_kafka_room(&self, topic: &Topic, policy: &Policy) -> Result<(), RequestError> {
        let Count { groups, partitions, .. } = self.group_index.kafka;
        let is_assured =
            groups < GROUPS_MAX && partitions + topic.route.shards.len() <= GROUP_PARTITIONS_MAX;
        match is_assured || self.bytes() < policy.definition_bytes() {
            true => Ok(()),
            false => Err(RequestError::Quota(Limit::KafkaGroups)),
        }
    }

    /// Adds a group to a topic, or replaces the one of its name.
    pub fn put_group(&mut self, id: TopicId, name: &str, group: Group) {
        self.take_group(id, name);
        let Some(topic) = self.topics.get_mut(&id) else { return };
        topic.groups.insert_mut(name.to_owned(), group);
        if !group.rules.is_kafka() {
            topic.native_names.insert_mut(name.to_owned());
        }
        let index = &mut self.group_index;
        index.count(group.rules).change(1, name, topic.route.shards.len());
        index.topics.insert_mut((name.to_owned(), id));
        index.names.insert_mut(group.id, (name.to_owned(), id));
    }

    /// The reverse. The group's owner and its properties stay.
    pub(super) fn take_group(&mut self, id: TopicId, name: &str) -> Option<Group> {
        let topic = self.topics.get_mut(&id)?;
        let (group, index) = (*topic.groups.get(name)?, &mut self.group_index);
        topic.groups.remove_mut(name);
        topic.native_names.remove_mut(name);
        index.count(group.rules).change(-1, name, topic.route.shards.len());
        index.topics.remove_mut(&(name.to_owned(), id));
        index.names.remove_mut(&group.id);
        Some(group)
    }

    pub(super) fn delete_group(&mut self, id: TopicId, name: &str) {
        let Some(group) = self.take_group(id, name) else { return };
        self.owners.remove_mut(&GroupKey::native(id, name));
        self.update(id, |topic| _ = topic.group_properties.remove_mut(&group.id));
    }

    /// Builds what is not stored, after decoding.
    pub(crate) fn indexed(mut self) -> Self {
        self.group_index = GroupIndex::default();
        for id in Vec::from_iter(self.topics.keys().copied()) {
            let mut groups = SharedMap::default();
            self.update(id, |topic| groups = std::mem::take(&mut topic.groups));
            groups.iter().for_each(|(name, group)| self.put_group(id, name, *group));
        }
        self
    }
}
