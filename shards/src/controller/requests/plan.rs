//! Turns a request into a plan, given the current catalog.

use super::planned::{Plan, Then, first_limits};
use super::{dlqs, kafka, keys, queues};
use crate::catalog::settings::TopicLimits;
use crate::catalog::{AdminAnswer, AdminRequest, Catalog, Edit, Group, Topic};
use crate::groups::Applicant;
use crate::model::names::DLQ_SUFFIX;
use crate::model::{Policy, RequestError, Route};
use crate::partition::deliver::{GroupKind, GroupRules};
use crate::partition::publish::Keys;
use crate::shard::Command;

fn group(topic: &Topic, name: &str) -> Result<Group, RequestError> {
    topic.groups.get(name).copied().ok_or(RequestError::UnknownGroup)
}

fn existing(topic: &Topic, partitions: u16) -> Result<Plan, RequestError> {
    let route = topic.route.clone();
    route.check_partitions(partitions)?;
    Ok(Plan::Shards(route.clone(), None, Then::Answer(AdminAnswer::Topic { route, existed: true })))
}

fn enqueue(topic: &Topic, command: Command, then: Then) -> Plan {
    Plan::Shards(topic.route.clone(), Some(Edit::Command(topic.route.topic, command)), then)
}

fn creation(route: Route, policy: &Policy, epoch: u64) -> Edit {
    let (topic, limits) = (route.topic, first_limits(policy));
    let mut edits = vec![Edit::Create { route, epoch }, Edit::Keys(topic, Keys::default())];
    if limits != TopicLimits::default() {
        edits.push(Edit::Command(topic, Command::ConfigureTopic(topic, limits)));
    }
    Edit::All(edits)
}

pub fn plan(
    request: &AdminRequest,
    catalog: &Catalog,
    policy: &Policy,
    shards: u16,
    epoch: u64,
) -> Result<Plan, RequestError> {
    super::ages::complete(request, plan_as_asked(request, catalog, policy, shards, epoch)?, catalog)
}

fn plan_as_asked(
    request: &AdminRequest,
    catalog: &Catalog,
    policy: &Policy,
    shards: u16,
    epoch: u64,
) -> Result<Plan, RequestError> {
    Ok(match request {
        AdminRequest::Declare { name, .. }
            if name.ends_with(DLQ_SUFFIX)
                && !catalog.named(name).is_ok_and(|dlq| dlq.stands_alone) =>
        {
            return Err(RequestError::DeadLetterTopic);
        }
        &AdminRequest::Declare { ref name, partitions } => match catalog.named(name) {
            Ok(topic) if partitions <= crate::model::MAX_PARTITIONS => existing(topic, partitions)?,
            _ => {
                let count = if partitions == 0 { policy.native_partitions() } else { partitions };
                let route = catalog.place(name, count, shards)?;
                let answer = AdminAnswer::Topic { route: route.clone(), existed: false };
                let edit = creation(route.clone(), policy, epoch);
                Plan::Shards(route, Some(edit), Then::Answer(answer))
            }
        },
        AdminRequest::AwaitShards(id) => {
            let topic = catalog.topics.get(id).ok_or(RequestError::UnknownTopic)?;
            Plan::Shards(topic.route.clone(), None, Then::Answer(AdminAnswer::Done))
        }
        AdminRequest::DeleteTopic(name) => {
            let topic = catalog.named(name)?;
            let answer = AdminAnswer::Topic { route: topic.route.clone(), existed: true };
            let edit = match topic.route.topic {
                id if id.is_dlq() => dlqs::deletion(topic, catalog)?,
                id => Edit::Command(id, Command::DeleteTopic(id)),
            };
            Plan::Shards(topic.route.clone(), Some(edit), Then::Answer(answer))
        }
        AdminRequest::Purge(name) => {
            let topic = catalog.named(name)?;
            Plan::Shards(topic.route.clone(), Some(queues::purge_topic(topic)), Then::Purged)
        }
        AdminRequest::PurgeUnread(name) => {
            let topic = catalog.named(name)?;
            enqueue(topic, Command::PurgeUnread(topic.route.topic), Then::Count)
        }
        AdminRequest::Salvage(name) => {
            let topic = catalog.named(name)?;
            enqueue(topic, Command::Salvage(topic.route.topic), Then::Count)
        }
        AdminRequest::ConfigureTopic(name, change) => {
            let topic = catalog.named(name)?;
            let limits = change.applied_to(topic.limits);
            let command = Command::ConfigureTopic(topic.route.topic, limits);
            let edit =
                (limits != topic.limits).then_some(Edit::Command(topic.route.topic, command));
            Plan::Shards(topic.route.clone(), edit, Then::Answer(AdminAnswer::Limits(limits)))
        }
        AdminRequest::Join { group: name, topic, start, address, window, shared } => {
            let topic = catalog.numbered(*topic)?;
            let join = |group| {
                Then::Join(Applicant {
                    group,
                    address: address.clone(),
                    window: *window,
                    principal: None,
                })
            };
            match topic.groups.get(name) {
                Some(group) if group.rules.is_kafka() => return Err(RequestError::OtherProtocol),
                Some(group) => Plan::Shards(topic.route.clone(), None, join(group.id)),
                None if *shared => {
                    let (group, create) = catalog.new_group(topic, name, *start)?;
                    let rules = GroupRules::of(GroupKind::Shared);
                    let commands = [create, Command::ConfigureGroup(group, rules)];
                    let edit = Edit::All(
                        commands.map(|command| Edit::Command(topic.route.topic, command)).into(),
                    );
                    Plan::Shards(topic.route.clone(), Some(edit), join(group))
                }
                None => {
                    let (group, command) = catalog.new_group(topic, name, *start)?;
                    enqueue(topic, command, join(group))
                }
            }
        }
        AdminRequest::CreateGroup(topic, name, start) => {
            let topic = catalog.named(topic)?;
            let existed = topic.groups.contains_key(name);
            let then = Then::Answer(AdminAnswer::Group { existed });
            match existed {
                true => Plan::Shards(topic.route.clone(), None, then),
                false => enqueue(topic, catalog.new_group(topic, name, *start)?.1, then),
            }
        }
        AdminRequest::DeleteGroup { topic, group: name } => {
            let topic = catalog.named(topic)?;
            enqueue(
                topic,
                Command::DeleteGroup(group(topic, name)?.id),
                Then::Answer(AdminAnswer::Done),
            )
        }
        AdminRequest::ConfigureGroup(topic, name, change) => {
            let topic = catalog.named(topic)?;
            let group = group(topic, name)?;
            let rules = change.applied_to(group.rules);
            if group.rules.is_kafka() && rules != group.rules {
                return Err(RequestError::KafkaGroup);
            }
            let command = Command::ConfigureGroup(group.id, rules);
            let edit = Edit::Command(topic.route.topic, command);
            let answer = Then::Answer(AdminAnswer::Rules(policy.rules(rules)));
            Plan::Shards(topic.route.clone(), (rules != group.rules).then_some(edit), answer)
        }
        AdminRequest::Seek(topic, name, to) => {
            let topic = catalog.named(topic)?;
            enqueue(topic, Command::Seek(group(topic, name)?.id, to.clone()), Then::Moved)
        }
        AdminRequest::CreateDefined(definition, partitions) => {
            match catalog.named(&definition.name) {
                Ok(topic) if topic.stands_alone => existing(topic, 0)?,
                _ => kafka::create(
                    definition,
                    catalog.place(&definition.name, *partitions, shards)?,
                    catalog,
                    policy,
                    epoch,
                )?,
            }
        }
        AdminRequest::Queue(request) => queues::plan(request, catalog, shards)?,
        AdminRequest::Keys(topic, event) => keys::plan(*topic, *event, catalog, policy)?,
        AdminRequest::KeepDlq(topic) => dlqs::keep(*topic, catalog)?,
        AdminRequest::Redefine(definition) => kafka::redefine(definition, catalog)?,
        AdminRequest::TryRedefine(definition) => {
            super::ages::complete(request, kafka::redefine(definition, catalog)?, catalog)?;
            Plan::Answer(AdminAnswer::Done)
        }
        AdminRequest::Enrol(topic, name) => kafka::enrol(*topic, name, catalog)?,
        AdminRequest::PlaceSlots => kafka::place_slots(catalog, shards),
        AdminRequest::Localize(..)
        | AdminRequest::Owner(_)
        | AdminRequest::By(..)
        | AdminRequest::Backup(_) => {
            unreachable!("these need no plan")
        }
        AdminRequest::Report(filter) => Plan::Report(filter.clone()),
        AdminRequest::Transfer(to) => Plan::Transfer(*to),
        AdminRequest::ClusterStatus => Plan::ClusterStatus,
        AdminRequest::Configure(change) => Plan::Configure(*change),
        AdminRequest::Order(id, order) => Plan::Order(*id, order.clone(), false),
        AdminRequest::Probed(id, order) => Plan::Order(*id, order.clone(), true),
    })
}
