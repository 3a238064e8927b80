//! Finds queues in the catalog. A queue is a shared group that is no dead-letter subscription.

use super::name::QueueName;
use crate::catalog::{Catalog, Group, Topic};
use crate::model::{RequestError, TopicId};

impl Topic {
    /// Its queues, each with the name of its group.
    pub fn queues(&self) -> impl Iterator<Item = (&String, &Group)> {
        self.groups.iter().filter(|(name, group)| is_queue(name, group))
    }
}

fn is_queue(name: &str, group: &Group) -> bool {
    group.rules.is_shared() && QueueName::of_dlq_subscription(name).is_none()
}

impl Catalog {
    /// A queue's topic and group.
    pub fn queue(&self, name: &QueueName) -> Result<(&Topic, Group), RequestError> {
        let topic = self.named(&name.topic)?;
        let group = topic.groups.get(&name.group).filter(|group| is_queue(&name.group, group));
        Ok((topic, *group.ok_or(RequestError::UnknownGroup)?))
    }

    /// The groups through which a queue takes dead letters, each with its dead-letter topic.
    pub fn dlq_subscriptions(
        &self,
        queue: &QueueName,
    ) -> impl Iterator<Item = (&Topic, Group)> + use<'_> {
        let name = queue.dlq_subscription();
        let all = (name.clone(), TopicId(0))..=(name, TopicId(u64::MAX));
        self.dlq_subscribers.range(all).filter_map(|(name, id)| {
            let dlq = self.topics.get(id)?;
            Some((dlq, *dlq.groups.get(name)?))
        })
    }

    /// The queue that gets a group's dead letters.
    pub fn dead_letter_queue(&self, topic: &Topic, group: &Group) -> Option<QueueName> {
        let dlq_subscription = group.rules.letters_to?;
        let mut groups = self.topics.get(&topic.route.topic.dlq())?.groups.iter();
        QueueName::of_dlq_subscription(groups.find(|(_, group)| group.id == dlq_subscription)?.0)
    }
}
