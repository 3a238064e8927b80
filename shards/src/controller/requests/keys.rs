//! What a writer's keys, or an operator's choice of a key hash, come to.

use super::plan::{Plan, Then};
use crate::mail::AdminAnswer;
use crate::model::{KeyEvent, Keys, Policy, Refusal, Route, TopicId};
use crate::state::catalog::{Catalog, Edit};

/// The catalog takes one edit at a time, so of two first writers, one sees what the other decided.
pub fn plan(
    id: TopicId,
    event: KeyEvent,
    catalog: &Catalog,
    policy: &Policy,
) -> Result<Plan, Refusal> {
    let topic = catalog.topics.get(&id).ok_or(Refusal::UnknownTopic)?;
    let (before, mut after) = (topic.keys, topic.keys.after(event));
    if let KeyEvent::Set(_, now_ms) = event {
        after =
            after.replacing(before, now_ms, policy.dedup_retention_ms.max(topic.limits.dedup_ms()));
    }
    if after == before {
        return Ok(Plan::Answer(AdminAnswer::Keys { keys: before, begin_to_disagree: false }));
    }
    let keys = Keys { version: before.version.saturating_add(1), ..after };
    let answer =
        AdminAnswer::Keys { keys, begin_to_disagree: keys.disagree() && !before.disagree() };
    // No shard has to know, so none that lacks a leader holds the writer up.
    let route = Route { shards: [].into(), ..topic.route.clone() };
    Ok(Plan::Shards(route, Some(Edit::Keys(id, keys)), Then::Answer(answer)))
}
