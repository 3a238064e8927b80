//! What the requests that only Kafka's clients make come to.

use super::plan::{Plan, Then, first_limits};
use crate::mail::{AdminAnswer, Claim, Committer, Definition, Query};
use crate::model::names::collides;
use crate::model::{
    Bookmark, GroupId, GroupRules, Keys, Notes, PartitionId, Policy, Refusal, Route, Start,
    TopicId, TopicLimits,
};
use crate::state::Command;
use crate::state::catalog::{Catalog, Edit, Topic};

fn edit(route: &Route, edits: Vec<Edit>, answer: AdminAnswer) -> Plan {
    Plan::Shards(route.clone(), Some(Edit::All(edits)), Then::Answer(answer))
}

pub fn change_notes(notes: &mut Notes, changes: &[(String, Option<String>)]) {
    for (name, value) in changes.iter().cloned() {
        match value {
            Some(value) => notes.insert(name, value),
            None => notes.remove(&name),
        };
    }
}

fn settings(
    id: TopicId,
    definition: &Definition,
    limits: TopicLimits,
    mut notes: Notes,
) -> [Edit; 2] {
    change_notes(&mut notes, &definition.notes);
    [
        Edit::Command(id, Command::ConfigureTopic(id, definition.limits.applied_to(limits))),
        Edit::Notes(id, notes),
    ]
}

/// A dead-letter topic may be there already, for its source. It then keeps its letters and settings.
pub fn create(
    definition: &Definition,
    route: Route,
    catalog: &Catalog,
    policy: &Policy,
    epoch: u64,
) -> Result<Plan, Refusal> {
    let (id, is_for_queue) = (route.topic, super::queues::is_for_queue(definition));
    let listed = catalog.topics.values().filter(|topic| topic.stands_alone);
    if !is_for_queue && collides(&route.name, listed.map(|topic| &*topic.route.name)) {
        return Err(Refusal::NameCollides);
    }
    let dlq = catalog.topics.get(&id.dlq());
    let mut edits = vec![Edit::Create { route: route.clone(), epoch }];
    if id.is_dlq() {
        let (limits, notes) = dlq.map(|dlq| (dlq.limits, dlq.notes.clone())).unwrap_or_default();
        edits.push(Edit::StandAlone(id, true));
        edits.extend(settings(id, definition, super::dlqs::kept_limits(limits), notes));
    } else {
        edits.push(Edit::Keys(id, Keys::default()));
        edits.extend(settings(id, definition, first_limits(policy), Notes::new()));
    }
    if is_for_queue && dlq.is_none() {
        edits.push(Edit::Command(route.topic, Command::SetExclusive(route.topic, true)));
    }
    Ok(edit(&route, edits, AdminAnswer::Topic { route: route.clone(), existed: false }))
}

pub fn redefine(definition: &Definition, catalog: &Catalog) -> Result<Plan, Refusal> {
    let Topic { route, limits, notes, .. } = catalog.named(&definition.name)?;
    let edits = settings(route.topic, definition, *limits, notes.clone());
    Ok(edit(route, edits.into(), AdminAnswer::Done))
}

fn group(catalog: &Catalog, topic: TopicId, name: &str) -> Result<GroupId, Refusal> {
    match catalog.topics.get(&topic).ok_or(Refusal::UnknownTopic)?.groups.get(name) {
        Some(group) if group.rules.kafka => Ok(group.id),
        Some(_) => Err(Refusal::OtherProtocol),
        None => Err(Refusal::UnknownGroup),
    }
}

pub fn enrol(id: TopicId, name: &str, catalog: &Catalog) -> Result<Plan, Refusal> {
    let topic = catalog.topics.get(&id).ok_or(Refusal::UnknownTopic)?;
    match group(catalog, id, name) {
        Err(Refusal::UnknownGroup) => {
            let (group, create) = catalog.new_group(topic, name, Start::Earliest)?;
            let rules =
                Command::ConfigureGroup(group, GroupRules { kafka: true, ..GroupRules::default() });
            let edits = [create, rules].map(|command| Edit::Command(id, command));
            Ok(edit(&topic.route, edits.into(), AdminAnswer::Done))
        }
        known => {
            known.map(|_| Plan::Shards(topic.route.clone(), None, Then::Answer(AdminAnswer::Done)))
        }
    }
}

pub fn commit(
    claim: &Claim,
    offsets: &[(PartitionId, Option<Bookmark>)],
    catalog: &Catalog,
) -> Result<Plan, Refusal> {
    let mut queries = Vec::new();
    let committer = Committer { client: claim.client, is_member: claim.generation >= 0 };
    for (id, bookmark) in offsets {
        match group(catalog, id.topic(), &claim.group) {
            Err(Refusal::UnknownGroup) if bookmark.is_none() => {}
            known => queries.push((*id, Query::Commit(known?, bookmark.clone(), committer))),
        }
    }
    Ok(Plan::Query(queries))
}

pub fn committed(
    name: &str,
    partitions: &[PartitionId],
    catalog: &Catalog,
) -> Result<Plan, Refusal> {
    let mut queries = Vec::new();
    for id in partitions {
        match group(catalog, id.topic(), name) {
            Err(Refusal::UnknownGroup | Refusal::UnknownTopic) => {}
            known => queries.push((*id, Query::Committed(known?))),
        }
    }
    Ok(Plan::Query(queries))
}
