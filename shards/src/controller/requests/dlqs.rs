//! Plans the requests about a dead-letter topic that stands alone.

use super::plan::{Plan, Then};
use crate::catalog::settings::TopicLimits;
use crate::catalog::{Catalog, Edit, Topic};
use crate::model::RequestError;
use crate::partition::deliver::Properties;
use crate::partition::retain::DefaultAge;
use crate::queues::QueueName;
use crate::shard::Command;

/// Kafka's default age is only a retention here. As a limit it would drop the broker's own dead
/// letters.
pub fn kept_limits(limits: TopicLimits) -> TopicLimits {
    TopicLimits { default_age: DefaultAge::Retention, ..limits }
}

pub fn keep(dlq: &Topic) -> Plan {
    let id = dlq.route.topic;
    let edits = match dlq.stands_alone {
        true => Vec::new(),
        false => vec![Edit::StandAlone(id, true), Edit::limits(id, kept_limits(dlq.limits))],
    };
    Plan::on(&dlq.route, edits, Then::DONE)
}

/// The edits that delete a dead-letter topic. While its source exists, it is emptied instead, and
/// no longer stands alone.
pub fn deletion(dlq: &Topic, catalog: &Catalog) -> Result<Vec<Edit>, RequestError> {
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
