//! Plans the change that follows from a writer's keys, or from an operator's choice of a key hash.

use super::plan::{Plan, Then};
use crate::catalog::{AdminAnswer, Catalog, Edit, Topic};
use crate::model::Policy;
use crate::partition::publish::{KeyEvent, Keys};
use crate::shard::Command;

/// The catalog takes one edit at a time, so of two first writers, one sees what the other decided.
///
/// No shard has to know, so none that lacks a leader holds the writer up.
pub fn plan(topic: &Topic, event: KeyEvent, policy: &Policy) -> Plan {
    let (before, mut keys) = (topic.keys, topic.keys.after(event));
    if let KeyEvent::Set { now_ms, .. } = event {
        let window_ms = policy.dedup_retention_ms.max(topic.limits.dedup_ms());
        keys = keys.replacing(before, now_ms, window_ms);
    }
    // Even with no edit the answer waits for the snapshots: the writer's node may lack these keys.
    let mut edit = None;
    if keys != before {
        keys.version = before.version.saturating_add(1);
        edit = Some(Edit::Keys(topic.route.topic, keys));
    }
    let begin_to_disagree = keys.disagree() && !before.disagree();
    Plan::without_shards(edit, Then::Answer(AdminAnswer::Keys { keys, begin_to_disagree }))
}

/// Warns of each topic that begins to rely on order by key while its keys are split. Kafka's and
/// SQS's answers have no field for a warning.
pub fn log_split_keys(catalog: &Catalog, edits: &[Edit]) {
    for edit in edits {
        let Edit::Command(id, command) = edit else { continue };
        let Some(topic) = catalog.topics.get(id) else { continue };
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
            let mut groups = topic.native_groups().map(|(_, group)| group);
            rules.ordered && !groups.any(|group| group.id == *id && group.rules.ordered)
        }
        _ => false,
    }
}
