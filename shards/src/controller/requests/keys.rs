//! Plans the change that follows from a writer's keys, or from an operator's choice of a key hash.

use super::planned::{Plan, Then};
use crate::catalog::{AdminAnswer, Catalog, Edit, Topic};
use crate::model::{Policy, RequestError, Route, TopicId};
use crate::partition::publish::{KeyEvent, Keys};
use crate::shard::Command;

/// The catalog takes one edit at a time, so of two first writers, one sees what the other decided.
pub fn plan(
    id: TopicId,
    event: KeyEvent,
    catalog: &Catalog,
    policy: &Policy,
) -> Result<Plan, RequestError> {
    let topic = catalog.topics.get(&id).ok_or(RequestError::UnknownTopic)?;
    let (before, mut after) = (topic.keys, topic.keys.after(event));
    if let KeyEvent::Set { now_ms, .. } = event {
        after =
            after.replacing(before, now_ms, policy.dedup_retention_ms.max(topic.limits.dedup_ms()));
    }
    // No shard has to know, so none that lacks a leader holds the writer up.
    let route = Route { shards: [].into(), ..topic.route.clone() };
    if after == before {
        // The writer's node may not have these keys yet, so this answer waits for the snapshots too.
        let answer = AdminAnswer::Keys { keys: before, begin_to_disagree: false };
        return Ok(Plan::Shards(route, None, Then::Answer(answer)));
    }
    let keys = Keys { version: before.version.saturating_add(1), ..after };
    let answer =
        AdminAnswer::Keys { keys, begin_to_disagree: keys.disagree() && !before.disagree() };
    Ok(Plan::Shards(route, Some(Edit::Keys(id, keys)), Then::Answer(answer)))
}

/// Warns of each topic that begins to rely on order by key while its keys are split. Kafka's and
/// SQS's answers have no field for a warning.
pub fn log_split_keys(catalog: &Catalog, edits: &[Edit]) {
    for (id, command) in Edit::commands(edits) {
        let Some(topic) = catalog.topics.get(&id) else { continue };
        if topic.keys.may_be_split() && begins_to_rely_on_key_order(topic, command) {
            tracing::warn!(topic = &*topic.route.name, "{}", Keys::SPLIT_WARNING);
        }
    }
}

fn begins_to_rely_on_key_order(topic: &Topic, command: &Command) -> bool {
    match command {
        Command::ConfigureTopic(_, limits) => {
            limits.cleanup.compacts() && !topic.limits.cleanup.compacts()
        }
        Command::ConfigureGroup(id, rules) => {
            let mut groups = topic.groups.values();
            rules.ordered && !groups.any(|group| group.id == *id && group.rules.ordered)
        }
        _ => false,
    }
}
