//! Turns a request into a plan, given the current catalog.

use super::plan::{Plan, Then, first_limits};
use super::{ages, definitions, keys, queues};
use crate::catalog::settings::TopicLimits;
use crate::catalog::{AdminAnswer, AdminRequest, Catalog, Edit, OwnerRequest, Topic};
use crate::groups::Applicant;
use crate::groups::slots::CoordinatorSlots;
use crate::model::names::DLQ_SUFFIX;
use crate::model::{GroupId, MAX_PARTITIONS, Policy, RequestError};
use crate::partition::deliver::{GroupKind, GroupRules, Start};
use crate::partition::publish::Keys;
use crate::shard::Command;

pub struct Planner<'a> {
    pub catalog: &'a Catalog,
    pub policy: &'a Policy,
    pub shards: u16,
    pub term: u64,
    /// How many ids of groups are taken that the catalog does not know of yet.
    pub new_groups: u64,
}

impl Planner<'_> {
    /// Plans a request as it stands, whoever makes it.
    pub fn plan(&self, request: &AdminRequest) -> Result<Plan, RequestError> {
        let Self { catalog, policy, shards, term, .. } = *self;
        let about_nodes = |then| Plan::without_shards(None, then);
        Ok(match request {
            AdminRequest::Declare { name, partitions } => self.declare(name, *partitions)?,
            AdminRequest::AwaitShards(id) => Plan::on(&catalog.topic(*id)?.route, [], Then::DONE),
            AdminRequest::DeleteTopic(name) => {
                let topic = catalog.named(name)?;
                let edits = match topic.route.topic {
                    id if id.is_dlq() => definitions::dlq_deletion(topic, catalog)?,
                    id => vec![Edit::Command(id, Command::DeleteTopic(id))],
                };
                Plan::for_topic(&topic.route, edits, true)
            }
            AdminRequest::Purge(name) => {
                let topic = catalog.named(name)?;
                // This purges each of its queues too, so they forget their dedup ids.
                let forget = topic.queues().map(|(_, group)| Command::ForgetQueueIds(group.id));
                enqueue(topic, forget.chain([Command::Purge(topic.route.topic)]), Then::Purged)
            }
            AdminRequest::PurgeUnread(name) => {
                let topic = catalog.named(name)?;
                enqueue(topic, [Command::PurgeUnread(topic.route.topic)], Then::Count)
            }
            AdminRequest::Salvage(name) => {
                let topic = catalog.named(name)?;
                enqueue(topic, [Command::Salvage(topic.route.topic)], Then::Count)
            }
            AdminRequest::ConfigureTopic(name, change) => {
                let topic = catalog.named(name)?;
                let limits = change.applied_to(topic.limits);
                let edit =
                    (limits != topic.limits).then(|| Edit::limits(topic.route.topic, limits));
                Plan::on(&topic.route, edit, Then::Answer(AdminAnswer::Limits(limits)))
            }
            &AdminRequest::Join { group: ref name, topic, start, ref address, window, shared } => {
                let topic = catalog.numbered(topic)?;
                let kind = shared.then_some(GroupKind::Shared);
                let (group, commands) = self.open_group(topic, name, start, kind)?;
                let (route, address) = (topic.route.clone(), address.clone());
                let applicant = Applicant { route, group, address, window, principal: None };
                enqueue(topic, commands, Then::Join(applicant))
            }
            AdminRequest::Enrol(id, name) => {
                let topic = catalog.topic(*id)?;
                enqueue(topic, self.enrol(topic, name)?, Then::DONE)
            }
            AdminRequest::Owner(OwnerRequest::Create { topic, group, start, .. }) => {
                let topic = catalog.named(topic)?;
                let existed = topic.groups.contains_key(group);
                let commands = match start {
                    Some(_) if existed => Vec::new(),
                    Some(start) => self.open_group(topic, group, *start, None)?.1,
                    None => self.enrol(topic, group)?,
                };
                enqueue(topic, commands, Then::Answer(AdminAnswer::Group { existed }))
            }
            // `owners` adds their edit.
            AdminRequest::Owner(_) => Plan::without_shards(None, Then::DONE),
            AdminRequest::DeleteGroup { topic, group } => {
                let topic = catalog.named(topic)?;
                enqueue(topic, [Command::DeleteGroup(topic.group(group)?.id)], Then::DONE)
            }
            AdminRequest::ConfigureGroup(topic, name, change) => {
                let topic = catalog.named(topic)?;
                let group = topic.group(name)?;
                let rules = change.applied_to(group.rules);
                if group.rules.is_kafka() && rules != group.rules {
                    return Err(RequestError::KafkaGroup);
                }
                let command =
                    (rules != group.rules).then_some(Command::ConfigureGroup(group.id, rules));
                enqueue(topic, command, Then::Answer(AdminAnswer::Rules(policy.rules(rules))))
            }
            AdminRequest::Seek(topic, name, to) => {
                let topic = catalog.named(topic)?;
                enqueue(topic, [Command::Seek(topic.group(name)?.id, to.clone())], Then::Moved)
            }
            AdminRequest::CreateDefined(definition, partitions) => {
                if let Some(topic) = self.standing_alone(&definition.name) {
                    return Ok(Plan::for_topic(&topic.route, Vec::new(), true));
                }
                let route = catalog.place(&definition.name, *partitions, shards)?;
                definitions::create(definition, route, catalog, policy, term)?
            }
            AdminRequest::Queue(request) => queues::plan(request, catalog, shards)?,
            AdminRequest::Keys(id, event) => keys::plan(catalog.topic(*id)?, *event, policy),
            AdminRequest::KeepDlq(id) => definitions::keep_dlq(catalog.topic(id.dlq())?),
            AdminRequest::Redefine(definition) => definitions::redefine(definition, catalog)?,
            AdminRequest::TryRedefine(definition) => {
                ages::complete(request, &mut definitions::redefine(definition, catalog)?, catalog)?;
                Plan::without_shards(None, Then::DONE)
            }
            AdminRequest::PlaceSlots => {
                let edit =
                    catalog.slots.is_empty().then(|| Edit::Slots(CoordinatorSlots::over(shards)));
                Plan::without_shards(edit, Then::DONE)
            }
            AdminRequest::Transfer(to) => about_nodes(Then::Transfer(*to)),
            AdminRequest::ClusterStatus => about_nodes(Then::ClusterStatus),
            AdminRequest::Configure(change) => about_nodes(Then::Configure(*change)),
            AdminRequest::Order(id, order) => about_nodes(Then::Order(*id, order.clone(), false)),
            AdminRequest::Probed(id, order) => about_nodes(Then::Order(*id, order.clone(), true)),
            // Other parts of the controller take these before they get here.
            AdminRequest::Report(_)
            | AdminRequest::Localize(..)
            | AdminRequest::Backup(_)
            | AdminRequest::By(..) => return Err(RequestError::UnknownRequest),
        })
    }

    /// A topic's group of the protocol that `kind` belongs to, with the commands that make it if it
    /// is new.
    fn open_group(
        &self,
        topic: &Topic,
        name: &str,
        start: Start,
        kind: Option<GroupKind>,
    ) -> Result<(GroupId, Vec<Command>), RequestError> {
        match topic.groups.get(name) {
            Some(group) if group.rules.is_kafka() == (kind == Some(GroupKind::Kafka)) => {
                Ok((group.id, Vec::new()))
            }
            Some(_) => Err(RequestError::OtherProtocol),
            None => {
                match kind {
                    Some(GroupKind::Kafka) => self.catalog.check_kafka_room(topic, self.policy)?,
                    _ => self.catalog.check_native_room(topic)?,
                }
                let group = GroupId(self.catalog.last_group.0 + self.new_groups + 1);
                let (topic, name) = (topic.route.topic, name.to_owned());
                let create = Command::CreateGroup { topic, group, name, start };
                let rules = kind.map(|kind| Command::ConfigureGroup(group, GroupRules::of(kind)));
                Ok((group, [create].into_iter().chain(rules).collect()))
            }
        }
    }

    fn enrol(&self, topic: &Topic, name: &str) -> Result<Vec<Command>, RequestError> {
        Ok(self.open_group(topic, name, Start::Earliest, Some(GroupKind::Kafka))?.1)
    }

    fn standing_alone(&self, name: &str) -> Option<&Topic> {
        self.catalog.named(name).ok().filter(|topic| topic.stands_alone)
    }

    fn declare(&self, name: &str, partitions: u16) -> Result<Plan, RequestError> {
        match self.standing_alone(name) {
            Some(topic) if partitions <= MAX_PARTITIONS => {
                topic.route.check_partitions(partitions)?;
                return Ok(Plan::for_topic(&topic.route, Vec::new(), true));
            }
            None if name.ends_with(DLQ_SUFFIX) => return Err(RequestError::DeadLetterTopic),
            _ => {}
        }
        let count = if partitions == 0 { self.policy.native_partitions() } else { partitions };
        let route = self.catalog.place(name, count, self.shards)?;
        let create = Edit::Create { route: route.clone(), epoch: self.term };
        let mut edits = vec![create, Edit::Keys(route.topic, Keys::default())];
        let limits = first_limits(self.policy);
        if limits != TopicLimits::default() {
            edits.push(Edit::limits(route.topic, limits));
        }
        Ok(Plan::for_topic(&route, edits, false))
    }
}

fn enqueue(topic: &Topic, commands: impl IntoIterator<Item = Command>, then: Then) -> Plan {
    let edits = commands.into_iter().map(|command| Edit::Command(topic.route.topic, command));
    Plan::on(&topic.route, edits, then)
}
