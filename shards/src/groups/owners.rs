//! Finds the groups that a request concerns and who owns them, and puts that to the authoriser.

use std::sync::Arc;

use itertools::Itertools;

use super::table::GroupTable;
use crate::catalog::{AdminRequest, Catalog, GroupKey, OwnerRequest, Topic};
use crate::model::{Ownership, Principal, RequestError};
use crate::queues::QueueName;

#[derive(Clone, Copy)]
pub struct Owners<'a> {
    pub catalog: &'a Catalog,
    pub groups: &'a GroupTable,
}

impl<'a> Owners<'a> {
    /// The group that a name means in a topic. A Kafka group is there from when it subscribes, or a
    /// native one could take its name before its first commit.
    pub fn find(self, topic: &Topic, name: &str) -> Option<GroupKey> {
        let subscribes =
            || self.subscriptions(name).any(|subscribed| *subscribed == *topic.route.name);
        match topic.groups.get(name) {
            Some(group) if group.rules.is_kafka() => Some(GroupKey::kafka(name)),
            Some(_) => Some(GroupKey::native(topic.route.topic, name)),
            None => subscribes().then(|| GroupKey::kafka(name)),
        }
    }

    fn subscriptions(self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let group = self.groups.get(name, self.catalog);
        group.into_iter().flat_map(|group| &group.subscriptions).map(String::as_str)
    }

    pub fn owner(self, key: &GroupKey) -> Option<&'a str> {
        self.catalog.owners.get(key).map(String::as_str)
    }

    /// The owner that reports show. A dead-letter subscription has the owner of the queue that it
    /// leads to.
    pub fn shown_owner(self, topic: &Topic, name: &str) -> Option<&'a str> {
        let key = match QueueName::of_dlq_subscription(name) {
            Some(queue) => self.find(self.catalog.named(&queue.topic).ok()?, &queue.group),
            None => self.find(topic, name),
        };
        self.owner(&key?)
    }

    /// The topics that a Kafka group has committed in or subscribes to.
    pub fn kafka_topics(self, name: &str) -> Vec<Arc<str>> {
        let committed = self.catalog.kafka_topics(name).map(|(topic, _)| topic.route.name.clone());
        committed.chain(self.subscriptions(name).map(Arc::from)).sorted().dedup().collect()
    }

    pub fn check(self, principal: &Principal, key: &GroupKey) -> Result<(), RequestError> {
        let owner = self.owner(key);
        if principal.has_group(&key.name, owner) {
            return Ok(());
        }
        let topics = match key.topic {
            Some(id) => vec![self.catalog.topic(id)?.route.name.clone()],
            None => self.kafka_topics(&key.name),
        };
        let (group, owner) = (key.name.clone(), owner.map(str::to_owned));
        principal.check_group(&Ownership { group, owner, topics })
    }

    /// The groups that a principal must be allowed to use, to make a request.
    pub fn concerned(self, request: &AdminRequest) -> Vec<GroupKey> {
        use {AdminRequest as R, OwnerRequest as O};
        let in_topic = |topic: Result<&Topic, RequestError>, name: &str| {
            Vec::from_iter(topic.ok().and_then(|topic| self.find(topic, name)))
        };
        // A Kafka group also meets any native group of its name in a topic that it reads.
        let kafka = |name: &str, topic: Option<&Topic>| {
            let known = topic.and_then(|topic| self.find(topic, name));
            let native = known.filter(|key| key.topic.is_some());
            native.into_iter().chain([GroupKey::kafka(name)]).collect()
        };
        match request {
            R::Join { topic, group, .. } => in_topic(self.catalog.numbered(*topic), group),
            R::Owner(O::Create { topic, group, start: None, .. }) => {
                kafka(group, self.catalog.named(topic).ok())
            }
            R::DeleteGroup { topic, group }
            | R::ConfigureGroup(topic, group, _)
            | R::Seek(topic, group, _)
            | R::Owner(O::Claim(topic, group) | O::Create { topic, group, .. }) => {
                in_topic(self.catalog.named(topic), group)
            }
            R::Owner(O::Set(topic, group, _)) => Vec::from_iter(self.ownable(topic, group).ok()),
            R::Enrol(topic, group) => kafka(group, self.catalog.topics.get(topic)),
            R::Owner(O::ClaimKafka(group) | O::Release(group)) => kafka(group, None),
            _ => Vec::new(),
        }
    }

    /// As [`Owners::find`], or else a Kafka group whose members have left without a commit.
    pub fn ownable(self, topic: &str, name: &str) -> Result<GroupKey, RequestError> {
        let uncommitted = || Some(GroupKey::kafka(name)).filter(|key| self.owner(key).is_some());
        let key = self.find(self.catalog.named(topic)?, name).or_else(uncommitted);
        key.ok_or(RequestError::UnknownGroup)
    }
}
