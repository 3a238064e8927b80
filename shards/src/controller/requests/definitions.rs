//! Plans the requests that give a topic a [`Definition`], or let a dead-letter topic stand alone.

use super::plan::{Plan, Then, change_properties, first_limits};
use crate::catalog::settings::TopicLimits;
use crate::catalog::{Catalog, Definition, Edit, Topic};
use crate::model::names::collides;
use crate::model::{Policy, RequestError, Route, TopicId};
use crate::partition::deliver::Properties;
use crate::partition::publish::Keys;
use crate::partition::retain::DefaultAge;
use crate::queues::QueueName;
use crate::shard::Command;

fn settings(
    id: TopicId,
    definition: &Definition,
    limits: TopicLimits,
    mut properties: Properties,
) -> [Edit; 2] {
    change_properties(&mut properties, &definition.properties);
    [Edit::limits(id, definition.limits.applied_to(limits)), Edit::Properties(id, properties)]
}

/// A dead-letter topic may be there already, for its source. It then keeps its dead letters and
/// settings.
pub fn create(
    definition: &Definition,
    route: Route,
    catalog: &Catalog,
    policy: &Policy,
    epoch: u64,
) -> Result<Plan, RequestError> {
    let (id, is_for_queue) = (route.topic, super::queues::is_for_queue(definition));
    let listed = catalog.topics.values().filter(|topic| topic.stands_alone);
    if !is_for_queue && collides(&route.name, listed.map(|topic| &*topic.route.name)) {
        return Err(RequestError::NameCollides);
    }
    let dlq = catalog.topics.get(&id.dlq());
    let mut edits = vec![Edit::Create { route: route.clone(), epoch }];
    if id.is_dlq() {
        let (limits, properties) =
            dlq.map(|dlq| (dlq.limits, dlq.properties.clone())).unwrap_or_default();
        edits.push(Edit::StandAlone(id, true));
        edits.extend(settings(id, definition, kept_limits(limits), properties));
    } else {
        edits.push(Edit::Keys(id, Keys::default()));
        edits.extend(settings(id, definition, first_limits(policy), Properties::new()));
    }
    if is_for_queue && dlq.is_none() {
        edits.push(Edit::Command(id, Command::SetExclusive(id, true)));
    }
    Ok(Plan::for_topic(&route, edits, false))
}

pub fn redefine(definition: &Definition, catalog: &Catalog) -> Result<Plan, RequestError> {
    let Topic { route, limits, properties, .. } = catalog.named(&definition.name)?;
    Ok(Plan::on(route, settings(route.topic, definition, *limits, properties.clone()), Then::DONE))
}

/// Kafka's default age is only a retention here. As a limit it would drop the broker's own dead
/// letters.
fn kept_limits(limits: TopicLimits) -> TopicLimits {
    TopicLimits { default_age: DefaultAge::Retention, ..limits }
}

pub fn keep_dlq(dlq: &Topic) -> Plan {
    let id = dlq.route.topic;
    let edits = match dlq.stands_alone {
        true => Vec::new(),
        false => vec![Edit::StandAlone(id, true), Edit::limits(id, kept_limits(dlq.limits))],
    };
    Plan::on(&dlq.route, edits, Then::DONE)
}

/// The edits that delete a dead-letter topic. While its source exists, it is emptied instead, and
/// no longer stands alone.
pub fn dlq_deletion(dlq: &Topic, catalog: &Catalog) -> Result<Vec<Edit>, RequestError> {
    let id = dlq.route.topic;
    if !dlq.stands_alone {
        return Err(RequestError::DeadLetterTopic);
    } else if catalog.source_of(id).is_none() {
        return Ok(vec![Edit::Command(id, Command::DeleteTopic(id))]);
    }
    // A dead-letter subscription belongs to a queue of the source, which goes on sending dead
    // letters through it.
    let readers =
        dlq.groups.iter().filter(|(name, _)| QueueName::of_dlq_subscription(name).is_none());
    let commands = readers
        .map(|(_, group)| Command::DeleteGroup(group.id))
        .chain([Command::ConfigureTopic(id, TopicLimits::default()), Command::Purge(id)]);
    let edits = commands.map(|command| Edit::Command(id, command));
    let reset = [Edit::Properties(id, Properties::new()), Edit::StandAlone(id, false)];
    Ok(edits.chain(reset).collect())
}
