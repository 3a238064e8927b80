//! Finds the groups that a request concerns and who owns them, and puts that to the authoriser.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::coordinator::{Coordinator, UNUSED_MS, enrolled};
use crate::messages::{AdminRequest, GroupRequest, OwnerRequest};
use crate::model::{Ownership, Principal, QueueName, RequestError, TopicId};
use crate::state::catalog::{Catalog, Edit, GroupKey, Topic};

#[derive(Clone, Copy)]
pub struct Owners<'a> {
    pub catalog: &'a Catalog,
    pub coordinator: &'a Coordinator,
}

impl<'a> Owners<'a> {
    /// The group that a name means in a topic. A Kafka group is there from when it subscribes, or a
    /// native one could take its name before its first commit.
    pub fn find(self, topic: &Topic, name: &str) -> Option<GroupKey> {
        let subscribes = || self.coordinator.subscriptions(name).contains(&*topic.route.name);
        match topic.groups.get(name) {
            Some(group) if group.rules.is_kafka() => Some(GroupKey::kafka(name)),
            Some(_) => Some(GroupKey::native(topic.route.topic, name)),
            None => subscribes().then(|| GroupKey::kafka(name)),
        }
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

    /// The topics that some Kafka groups have committed in or subscribe to, in one pass.
    pub fn kafka_topics<'n>(
        self,
        names: impl IntoIterator<Item = &'n str>,
    ) -> BTreeMap<String, Vec<Arc<str>>> {
        let subscribed = |name: &str| {
            (
                name.to_owned(),
                self.coordinator.subscriptions(name).into_iter().map(Arc::from).collect(),
            )
        };
        let mut all: BTreeMap<_, BTreeSet<_>> = names.into_iter().map(subscribed).collect();
        if !all.is_empty() {
            for (name, topic, _) in enrolled(self.catalog) {
                if let Some(topics) = all.get_mut(name) {
                    topics.insert(topic.route.name.clone());
                }
            }
        }
        all.into_iter().map(|(name, topics)| (name, Vec::from_iter(topics))).collect()
    }

    pub fn check(self, principal: &Principal, key: &GroupKey) -> Result<(), RequestError> {
        let owner = self.owner(key);
        if principal.has_group(&key.name, owner) {
            return Ok(());
        }
        let topics = match key.topic {
            Some(id) => {
                vec![
                    self.catalog
                        .topics
                        .get(&id)
                        .ok_or(RequestError::UnknownTopic)?
                        .route
                        .name
                        .clone(),
                ]
            }
            None => self.kafka_topics([&*key.name]).into_values().flatten().collect(),
        };
        let (group, owner) = (key.name.clone(), owner.map(str::to_owned));
        principal.check_group(&Ownership { group, owner, topics })
    }

    /// Refuses a request that concerns a group which the principal may not use.
    pub fn check_request(
        self,
        principal: &Principal,
        request: &AdminRequest,
    ) -> Result<(), RequestError> {
        self.concerned(request).iter().try_for_each(|key| self.check(principal, key))
    }

    fn concerned(self, request: &AdminRequest) -> Vec<GroupKey> {
        use {AdminRequest as R, GroupRequest as G, OwnerRequest as O};
        let in_topic = |topic: Result<&Topic, RequestError>, name: &str| {
            Vec::from_iter(topic.ok().and_then(|topic| self.find(topic, name)))
        };
        // A Kafka group also meets any native group of its name in the topics that it reads.
        let kafka = |name: &str, topics: BTreeSet<TopicId>| {
            let topics = topics.iter().filter_map(|id| self.catalog.topics.get(id));
            let natives = topics.filter(|topic| {
                topic.groups.get(name).is_some_and(|group| !group.rules.is_kafka())
            });
            let natives = natives.map(|topic| GroupKey::native(topic.route.topic, name));
            natives.chain([GroupKey::kafka(name)]).collect()
        };
        let id_of = |name: &String| self.catalog.names.get(name.as_str()).copied();
        match request {
            R::Join { topic, group, .. } => in_topic(self.catalog.numbered(*topic), group),
            R::Owner(O::Create { topic, group, start: None, .. }) => {
                kafka(group, id_of(topic).into_iter().collect())
            }
            R::CreateGroup(topic, group, ..)
            | R::DeleteGroup { topic, group }
            | R::ConfigureGroup(topic, group, _)
            | R::Seek(topic, group, _)
            | R::Owner(O::Claim(topic, group) | O::Create { topic, group, .. }) => {
                in_topic(self.catalog.named(topic), group)
            }
            R::Owner(O::Set(topic, group, _)) => Vec::from_iter(self.ownable(topic, group).ok()),
            R::Enrol(topic, group) => kafka(group, [*topic].into()),
            R::Committed(group, partitions) => {
                kafka(group, partitions.iter().map(|id| id.topic()).collect())
            }
            R::Commit(claim, offsets) => {
                kafka(&claim.group, offsets.iter().map(|(id, _)| id.topic()).collect())
            }
            R::Coordinator(G::Join(claim, profile)) => {
                kafka(&claim.group, profile.topics.iter().filter_map(id_of).collect())
            }
            R::Coordinator(G::Sync(claim, _) | G::Heartbeat(claim) | G::Leave(claim)) => {
                vec![GroupKey::kafka(&claim.group)]
            }
            R::Coordinator(G::Forget(group)) | R::Owner(O::Release(group)) => {
                vec![GroupKey::kafka(group)]
            }
            R::Coordinator(G::Describe(Some(groups))) => {
                groups.iter().map(|group| GroupKey::kafka(group)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// As [`Owners::find`], or else a Kafka group whose members have left without a commit.
    pub fn ownable(self, topic: &str, name: &str) -> Result<GroupKey, RequestError> {
        let uncommitted = || Some(GroupKey::kafka(name)).filter(|key| self.owner(key).is_some());
        self.find(self.catalog.named(topic)?, name)
            .or_else(uncommitted)
            .ok_or(RequestError::UnknownGroup)
    }

    /// The Kafka group that a join or a commit gives to its principal, if it has no owner yet.
    pub fn claimed_by(self, request: &AdminRequest) -> Option<GroupKey> {
        let claim = match request {
            AdminRequest::Coordinator(GroupRequest::Join(claim, _)) => claim,
            AdminRequest::Commit(claim, offsets)
                if offsets.iter().any(|(_, committed_offset)| committed_offset.is_some()) =>
            {
                claim
            }
            _ => return None,
        };
        Some(GroupKey::kafka(&claim.group)).filter(|key| self.owner(key).is_none())
    }
}

/// Frees the names of Kafka groups that have had no members and no offsets for a while. A new
/// leader counts from when it first looks, so that members have time to come back.
#[derive(Debug, Default)]
pub struct UnusedNames {
    since_ms: BTreeMap<String, u64>,
}

impl UnusedNames {
    pub fn expire(&mut self, owners: Owners<'_>, retention_ms: u64, now_ms: u64) -> Vec<Edit> {
        let keys = owners.catalog.owners.keys().take_while(|key| key.topic.is_none());
        let mut unused: BTreeSet<_> = keys.map(|key| &key.name).collect();
        unused.retain(|name| !owners.coordinator.has_members(name));
        if !unused.is_empty() {
            for (name, ..) in enrolled(owners.catalog) {
                unused.remove(name);
            }
        }
        let since = |name: &String| (name.clone(), *self.since_ms.get(name).unwrap_or(&now_ms));
        self.since_ms = unused.into_iter().map(since).collect();
        let is_due =
            |_: &String, since_ms: &mut u64| now_ms - *since_ms >= UNUSED_MS.min(retention_ms);
        let due = self.since_ms.extract_if(.., is_due);
        due.map(|(name, _)| Edit::Owner(GroupKey::kafka(&name), None)).collect()
    }
}
