//! Turns a request into a plan, given the current catalog.

use super::plan::{Plan, Then, first_limits};
use super::{ages, dlqs, kafka, keys, queues};
use crate::catalog::settings::TopicLimits;
use crate::catalog::{AdminAnswer, AdminRequest, Catalog, Edit, Topic};
use crate::groups::Applicant;
use crate::model::names::DLQ_SUFFIX;
use crate::model::{MAX_PARTITIONS, Policy, RequestError};
use crate::partition::deliver::{GroupKind, GroupRules};
use crate::partition::publish::Keys;
use crate::shard::Command;

pub struct Planner<'a> {
    pub catalog: &'a Catalog,
    pub policy: &'a Policy,
    pub shards: u16,
    pub term: u64,
    /// Whether the catalog can change now.
    pub can_commit: bool,
}

impl Planner<'_> {
    /// Plans a request, whoever makes it.
    pub fn plan(&self, request: &AdminRequest) -> Result<Plan, RequestError> {
        let mut plan = self.plan_as_asked(request)?;
        ages::complete(request, &mut plan, self.catalog)?;
        // With no majority, a request that only reads the catalog must still be served.
        if self.can_commit {
            queues::keep_topic(request, &mut plan, self.catalog);
        }
        Ok(plan)
    }

    fn plan_as_asked(&self, request: &AdminRequest) -> Result<Plan, RequestError> {
        let Self { catalog, policy, shards, term, .. } = *self;
        let about_nodes = |then| Plan::without_shards(None, then);
        Ok(match request {
            AdminRequest::Declare { name, partitions } => self.declare(name, *partitions)?,
            AdminRequest::AwaitShards(id) => Plan::on(&catalog.topic(*id)?.route, [], Then::DONE),
            AdminRequest::DeleteTopic(name) => {
                let topic = catalog.named(name)?;
                let edits = match topic.route.topic {
                    id if id.is_dlq() => dlqs::deletion(topic, catalog)?,
                    id => vec![Edit::Command(id, Command::DeleteTopic(id))],
                };
                let answer = AdminAnswer::Topic { route: topic.route.clone(), existed: true };
                Plan::on(&topic.route, edits, Then::Answer(answer))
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
                let (group, commands) = match topic.groups.get(name) {
                    Some(group) if group.rules.is_kafka() => {
                        return Err(RequestError::OtherProtocol);
                    }
                    Some(group) => (group.id, Vec::new()),
                    None => {
                        let (group, create) = catalog.new_group(topic, name, start)?;
                        let share =
                            Command::ConfigureGroup(group, GroupRules::of(GroupKind::Shared));
                        (group, if shared { vec![create, share] } else { vec![create] })
                    }
                };
                let (route, address) = (topic.route.clone(), address.clone());
                let applicant = Applicant { route, group, address, window, principal: None };
                enqueue(topic, commands, Then::Join(applicant))
            }
            AdminRequest::CreateGroup(topic, name, start) => {
                let topic = catalog.named(topic)?;
                let existed = topic.groups.contains_key(name);
                let then = Then::Answer(AdminAnswer::Group { existed });
                match existed {
                    true => enqueue(topic, [], then),
                    false => enqueue(topic, [catalog.new_group(topic, name, *start)?.1], then),
                }
            }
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
                    return Ok(existing(topic));
                }
                let route = catalog.place(&definition.name, *partitions, shards)?;
                kafka::create(definition, route, catalog, policy, term)?
            }
            AdminRequest::Queue(request) => queues::plan(request, catalog, shards)?,
            AdminRequest::Keys(id, event) => keys::plan(catalog.topic(*id)?, *event, policy),
            AdminRequest::KeepDlq(id) => dlqs::keep(catalog.topic(id.dlq())?),
            AdminRequest::Redefine(definition) => kafka::redefine(definition, catalog)?,
            AdminRequest::TryRedefine(definition) => {
                ages::complete(request, &mut kafka::redefine(definition, catalog)?, catalog)?;
                Plan::without_shards(None, Then::DONE)
            }
            AdminRequest::Enrol(id, name) => kafka::enrol(catalog.topic(*id)?, name, catalog)?,
            AdminRequest::PlaceSlots => kafka::place_slots(catalog, shards),
            AdminRequest::Transfer(to) => about_nodes(Then::Transfer(*to)),
            AdminRequest::ClusterStatus => about_nodes(Then::ClusterStatus),
            AdminRequest::Configure(change) => about_nodes(Then::Configure(*change)),
            AdminRequest::Order(id, order) => about_nodes(Then::Order(*id, order.clone(), false)),
            AdminRequest::Probed(id, order) => about_nodes(Then::Order(*id, order.clone(), true)),
            // Other parts of the controller take these before they get here.
            AdminRequest::Report(_)
            | AdminRequest::Localize(..)
            | AdminRequest::Backup(_)
            | AdminRequest::Owner(_)
            | AdminRequest::By(..) => return Err(RequestError::UnknownRequest),
        })
    }

    fn standing_alone(&self, name: &str) -> Option<&Topic> {
        self.catalog.named(name).ok().filter(|topic| topic.stands_alone)
    }

    fn declare(&self, name: &str, partitions: u16) -> Result<Plan, RequestError> {
        match self.standing_alone(name) {
            Some(topic) if partitions <= MAX_PARTITIONS => {
                return topic.route.check_partitions(partitions).map(|()| existing(topic));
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
        let answer = AdminAnswer::Topic { route: route.clone(), existed: false };
        Ok(Plan::on(&route, edits, Then::Answer(answer)))
    }
}

fn existing(topic: &Topic) -> Plan {
    let answer = AdminAnswer::Topic { route: topic.route.clone(), existed: true };
    Plan::on(&topic.route, [], Then::Answer(answer))
}

fn enqueue(topic: &Topic, commands: impl IntoIterator<Item = Command>, then: Then) -> Plan {
    let edits = commands.into_iter().map(|command| Edit::Command(topic.route.topic, command));
    Plan::on(&topic.route, edits, then)
}
