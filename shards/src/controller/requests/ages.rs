//! Keeps a topic's age limit from defeating what its users count on: a time that one has asked for,
//! or that an unsettled message stays.

use super::plan::Plan;
use crate::catalog::settings::TopicLimits;
use crate::catalog::{AdminRequest, Catalog, Edit, Group, OwnerRequest, Topic};
use crate::model::RequestError;
use crate::partition::retain::{AGE_IS_DEFAULT, DefaultAge};
use crate::queues::{QueueChange, QueueName, QueueRequest};
use crate::shard::Command;

/// The edit that ends a topic's default age as a limit, if it is one.
pub fn end_default_limit(topic: &Topic) -> Option<Edit> {
    let limits = topic.limits.without_default_limit();
    (limits != topic.limits).then(|| Edit::limits(topic.route.topic, limits))
}

/// The same for each topic that has a group other than Kafka's, however it came by that.
pub fn end_default_limits_over_groups(catalog: &Catalog) -> Vec<Edit> {
    let limited =
        catalog.topics.values().filter(|topic| topic.limits.default_age == DefaultAge::Limit);
    let shared = limited.filter(|topic| !topic.native_names.is_empty());
    shared.filter_map(end_default_limit).collect()
}

/// Adds to a request's plan what the request means for its topic's ages, or refuses it.
pub fn complete(
    request: &AdminRequest,
    plan: &mut Plan,
    catalog: &Catalog,
) -> Result<(), RequestError> {
    let Some(topic) = plan.topic.and_then(|id| catalog.topics.get(&id)) else { return Ok(()) };
    for (topic, limits) in new_limits(catalog, &plan.edits) {
        check_limits(catalog, topic, &limits)?;
    }
    let shares_it = match request {
        AdminRequest::Declare { .. } => true,
        _ if plan.edits.is_empty() => false,
        AdminRequest::Join { .. }
        | AdminRequest::Owner(OwnerRequest::Create { start: Some(_), .. }) => true,
        AdminRequest::Queue(
            QueueRequest::Create(name, change) | QueueRequest::Change(name, change),
        ) => {
            check_queue(catalog, topic, name, change)?;
            true
        }
        _ => false,
    };
    if shares_it && let Some(end) = end_default_limit(topic) {
        plan.edits.insert(0, end);
    }
    Ok(())
}

/// Tells the operator of the topics that some edits stop removing unsettled messages from.
pub fn log_ended_default_limits(catalog: &Catalog, edits: &[Edit]) {
    for (topic, new) in new_limits(catalog, edits) {
        if topic.limits.has_default_limit()
            && new.default_age == DefaultAge::Retention
            && new.age_limit_ms().is_none()
        {
            tracing::info!(
                topic = &*topic.route.name,
                "the topic is no longer Kafka's alone, so Kafka's default of 7 days ends as a limit, and \
                 unsettled messages stay; `topics configure --max-age` or retention.ms sets a limit"
            );
        }
    }
}

/// The topics that exist and that some edits give limits to, with those.
fn new_limits<'a>(catalog: &'a Catalog, edits: &[Edit]) -> Vec<(&'a Topic, TopicLimits)> {
    let configured = edits.iter().filter_map(|edit| {
        let Edit::Command(_, Command::ConfigureTopic(id, limits)) = edit else { return None };
        Some((catalog.topics.get(id)?, *limits))
    });
    configured.collect()
}

/// Refuses new limits under which a time that was asked for would not hold.
fn check_limits(catalog: &Catalog, topic: &Topic, new: &TopicLimits) -> Result<(), RequestError> {
    let Some(limit_ms) = new.effective().max_age_ms else { return Ok(()) };
    // A conflict that is there already must not stand in the way of other changes.
    let is_new_limit = topic.limits.effective().max_age_ms != Some(limit_ms);
    if let Some(retention_ms) = new.retention_ms.filter(|retention_ms| *retention_ms > limit_ms)
        && (is_new_limit || new.retention_ms != topic.limits.retention_ms)
    {
        return Err(RequestError::RetentionOverLimit(retention_ms, limit_ms));
    }
    let asked_by = |(name, group): (&String, _)| match QueueName::of_dlq_subscription(name) {
        Some(queue) => asked_of(catalog, &queue),
        None => asked_ms(topic, group),
    };
    check_age(topic.native_groups().filter_map(asked_by).max().filter(|_| is_new_limit), new)
}

fn check_queue(
    catalog: &Catalog,
    topic: &Topic,
    name: &QueueName,
    change: &QueueChange,
) -> Result<(), RequestError> {
    let property = change.properties.iter().rfind(|(property, _)| property == AGE_IS_DEFAULT);
    if property.is_none_or(|(_, value)| value.is_none()) {
        // A queue's dead letters lie in the dead-letter topics of their sources.
        let sources = catalog.dlq_subscriptions(name).map(|(dlq, _)| dlq);
        for source in sources.chain([topic]) {
            check_age(change.max_age_ms, &source.limits)?;
        }
    }
    match (&change.target, catalog.topics.get(&topic.route.topic.dlq())) {
        (Some(Some(target)), Some(dlq)) => check_age(asked_of(catalog, target), &dlq.limits),
        _ => Ok(()),
    }
}

fn check_age(asked_ms: Option<u64>, limits: &TopicLimits) -> Result<(), RequestError> {
    match asked_ms.zip(limits.effective().max_age_ms) {
        Some((asked_ms, limit_ms)) if asked_ms > limit_ms => {
            Err(RequestError::QueueOverLimit(asked_ms, limit_ms))
        }
        _ => Ok(()),
    }
}

/// How long a queue was asked to keep its messages, if it was.
fn asked_of(catalog: &Catalog, queue: &QueueName) -> Option<u64> {
    let topic = catalog.named(&queue.topic).ok()?;
    asked_ms(topic, topic.groups.get(&queue.group)?)
}

fn asked_ms(topic: &Topic, group: &Group) -> Option<u64> {
    let properties = topic.group_properties.get(&group.id);
    let is_default = properties.is_some_and(|properties| properties.contains_key(AGE_IS_DEFAULT));
    group.rules.max_age_ms.filter(|_| !is_default)
}
