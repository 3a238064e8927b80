//! Finds queues in the catalog. A queue is a shared group that is no dead-letter subscription.

use super::name::QueueName;
use crate::catalog::{Catalog, Group, Topic};
use crate::model::RequestError;

impl Topic {
    /// Its queues, each with the name of its group.
    pub fn queues(&self) -> impl Iterator<Item = (&String, &Group)> {
        self.native_groups().filter(|(name, group)| is_queue(name, group))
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
        self.groups_named(&queue.dlq_subscription())
    }

    /// The queue that gets a group's dead letters.
    pub fn dead_letter_queue(&self, group: &Group) -> Option<QueueName> {
        QueueName::of_dlq_subscription(self.group(group.rules.letters_to?)?.1)
    }
}
