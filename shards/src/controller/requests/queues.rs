//! Plans the requests about queues.

use super::plan::{Plan, Then, change_properties};
use crate::catalog::{AdminAnswer, AdminRequest, Catalog, Definition, Edit, Group, Topic};
use crate::model::{GroupId, RequestError, ShardId, TopicId};
use crate::partition::deliver::{GroupKind, GroupRules, Start};
use crate::queues::{MADE_FOR_QUEUE, QueueChange, QueueName, QueueRequest};
use crate::shard::Command;

struct QueueDraft<'a> {
    catalog: &'a Catalog,
    edits: Vec<Edit>,
    last_group: GroupId,
}

pub fn plan(request: &QueueRequest, catalog: &Catalog, shards: u16) -> Result<Plan, RequestError> {
    let mut draft = QueueDraft { catalog, edits: Vec::new(), last_group: catalog.last_group };
    let (topic, answer) = match request {
        QueueRequest::Create(name, change) => {
            let topic = catalog.named(&name.topic)?;
            let existed = topic.groups.contains_key(&name.group);
            if !existed {
                let id = draft.create(topic, &name.group, Start::Floor)?;
                let rules = GroupRules::of(GroupKind::Shared);
                draft.change(name, topic, Group { id, rules }, change)?;
            }
            (topic, AdminAnswer::Group { existed })
        }
        QueueRequest::Change(name, change) => {
            let (topic, group) = catalog.queue(name)?;
            draft.change(name, topic, group, change)?;
            (topic, AdminAnswer::Done)
        }
        QueueRequest::Purge(name) => {
            let queue = catalog.queue(name)?;
            for (topic, group) in catalog.dlq_subscriptions(name).chain([queue]) {
                draft.command(topic, Command::PurgeGroup(group.id));
            }
            draft.command(queue.0, Command::ForgetQueueIds(queue.1.id));
            (queue.0, AdminAnswer::Done)
        }
        QueueRequest::Delete(name) => (draft.delete(name)?, AdminAnswer::Done),
        QueueRequest::Retire(id) => (draft.retire(*id)?, AdminAnswer::Done),
    };
    // Dead-letter subscriptions lie in other topics, so the answer waits for every shard.
    let shards = (0..shards).map(ShardId).collect();
    Ok(Plan { shards, ..Plan::on(&topic.route, draft.edits, Then::Answer(answer)) })
}

/// Any request but a queue's own that makes or changes something about a topic is a use of it. The
/// topic is then no longer deleted with its queue.
pub fn keep_topic(request: &AdminRequest, plan: &mut Plan, catalog: &Catalog) {
    let is_use = match request {
        AdminRequest::Queue(_) | AdminRequest::AwaitShards(_) => false,
        AdminRequest::CreateDefined(definition, ..) => !is_for_queue(definition),
        _ => true,
    };
    let Some(topic) = plan.topic.map(TopicId::declared) else { return };
    if is_use && catalog.exclusive.contains(&topic) {
        // It goes first, since a request's counts are those of its last command.
        plan.edits.insert(0, Edit::Command(topic, Command::SetExclusive(topic, false)));
    }
}

pub fn is_for_queue(definition: &Definition) -> bool {
    definition.properties.iter().any(|(name, _)| name == MADE_FOR_QUEUE)
}

/// A dead-letter subscription has the same age limit and ordering as its queue.
fn dlq_subscription_rules(GroupRules { max_age_ms, ordered, .. }: GroupRules) -> GroupRules {
    GroupRules {
        kind: GroupKind::Shared,
        max_attempts: Some(0),
        max_age_ms,
        ordered,
        ..GroupRules::default()
    }
}

impl<'a> QueueDraft<'a> {
    fn command(&mut self, topic: &Topic, command: Command) {
        self.edits.push(Edit::Command(topic.route.topic, command));
    }

    fn rule(&mut self, topic: &Topic, group: Group, rules: GroupRules) {
        if rules != group.rules {
            self.command(topic, Command::ConfigureGroup(group.id, rules));
        }
    }

    fn create(&mut self, topic: &Topic, name: &str, start: Start) -> Result<GroupId, RequestError> {
        self.catalog.check_native_room(topic)?;
        self.last_group.0 += 1;
        let (group, name) = (self.last_group, name.to_owned());
        self.command(topic, Command::CreateGroup { topic: topic.route.topic, group, name, start });
        Ok(group)
    }

    /// The dead-letter subscription from a topic to a queue, which is made if need be.
    fn dlq_subscription(&mut self, from: &Topic, to: &QueueName) -> Result<GroupId, RequestError> {
        let (dlq, name) = (&self.catalog.topics[&from.route.topic.dlq()], to.dlq_subscription());
        let (topic, group) = self.catalog.queue(to)?;
        if let Some(known) = dlq.groups.get(&name) {
            return Ok(known.id);
        }
        let id = self.create(dlq, &name, Start::Offered)?;
        self.command(dlq, Command::ConfigureGroup(id, dlq_subscription_rules(group.rules)));
        // Changes no rule, but wakes the queue's long polls, so that they also look at its
        // dead-letter subscription.
        self.command(topic, Command::ConfigureGroup(group.id, group.rules));
        Ok(id)
    }

    fn change(
        &mut self,
        name: &QueueName,
        topic: &Topic,
        group: Group,
        change: &QueueChange,
    ) -> Result<(), RequestError> {
        let mut rules = change.rules.applied_to(group.rules);
        rules.max_age_ms = change.max_age_ms.or(rules.max_age_ms);
        if let Some(target) = &change.target {
            rules.letters_to =
                target.as_ref().map(|target| self.dlq_subscription(topic, target)).transpose()?;
        }
        // A new group is not shared until it is told so.
        let known =
            topic.groups.get(&name.group).map_or_else(GroupRules::default, |known| known.rules);
        self.rule(topic, Group { rules: known, ..group }, rules);
        for (dlq, subscription) in self.catalog.dlq_subscriptions(name) {
            self.rule(dlq, subscription, dlq_subscription_rules(rules));
        }

        let before = topic.group_properties.get(&group.id);
        let mut properties = change.first_properties.clone();
        properties.extend(before.cloned().unwrap_or_default());
        change_properties(&mut properties, &change.properties);
        if before != Some(&properties) {
            self.edits.push(Edit::GroupProperties(topic.route.topic, group.id, properties));
        }
        Ok(())
    }

    fn delete(&mut self, name: &QueueName) -> Result<&'a Topic, RequestError> {
        let (topic, group) = self.catalog.queue(name)?;
        self.command(topic, Command::BuryQueue(group.id));
        // A topic that was there before the queue keeps its messages for another group to come.
        if topic.properties.contains_key(MADE_FOR_QUEUE) {
            self.command(topic, Command::PurgeGroup(group.id));
        }
        self.command(topic, Command::DeleteGroup(group.id));
        for (dlq, subscription @ Group { id, rules }) in self.catalog.dlq_subscriptions(name) {
            self.command(dlq, Command::PurgeGroup(id));
            let source = self.catalog.source_of(dlq.route.topic);
            let mut sources = source.into_iter().flat_map(Topic::native_groups);
            // Later dead letters wait for a new queue of this name.
            match sources.any(|(_, source)| source.rules.letters_to == Some(id)) {
                true => self.rule(dlq, subscription, GroupRules { max_age_ms: None, ..rules }),
                false => self.command(dlq, Command::DeleteGroup(id)),
            }
        }
        Ok(topic)
    }

    fn retire(&mut self, id: TopicId) -> Result<&'a Topic, RequestError> {
        let topic = self.catalog.topic(id)?;
        let mut readers = self.catalog.topics[&id.dlq()].groups.keys();
        if self.catalog.exclusive.contains(&id)
            && topic.groups.is_empty()
            && readers.all(|name| QueueName::of_dlq_subscription(name).is_some())
        {
            self.command(topic, Command::DeleteTopic(id));
        }
        Ok(topic)
    }
}
