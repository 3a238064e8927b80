//! What the requests that only Kafka's clients make come to.

use super::plan::{Plan, Then};
use crate::mail::{AdminAnswer, Definition, Query};
use crate::model::{
    Bookmark, GroupId, GroupRules, Level, Notes, PartitionId, Policy, Refusal, Route, Start,
    TopicId, TopicLimits, WhenFull,
};
use crate::state::Command;
use crate::state::catalog::{Catalog, Edit, Topic};

fn edit(
    catalog: &Catalog,
    route: &Route,
    edits: Vec<Edit>,
    answer: AdminAnswer,
) -> Result<Plan, Refusal> {
    match catalog.level >= Level::KAFKA {
        true => Ok(Plan::Shards(route.clone(), Some(Edit::All(edits)), Then::Answer(answer))),
        false => Err(Refusal::LevelTooLow),
    }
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
        Edit::Command(id, Command::configure_topic(id, definition.limits.applied_to(limits))),
        Edit::Notes(id, notes),
    ]
}

pub fn create(
    definition: &Definition,
    route: Route,
    catalog: &Catalog,
    policy: &Policy,
    epoch: u64,
) -> Result<Plan, Refusal> {
    let quota = |own| TopicLimits {
        max_bytes: Some(own),
        when_full: WhenFull::Refuse,
        ..TopicLimits::default()
    };
    let limits = policy.topic_max_bytes.map(quota).unwrap_or_default();
    let mut edits = vec![Edit::Create { route: route.clone(), epoch }];
    edits.extend(settings(route.topic, definition, limits, Notes::new()));
    edit(catalog, &route, edits, AdminAnswer::Topic { route: route.clone(), existed: false })
}

pub fn redefine(definition: &Definition, catalog: &Catalog) -> Result<Plan, Refusal> {
    let Topic { route, limits, notes, .. } = catalog.named(&definition.name)?;
    edit(
        catalog,
        route,
        settings(route.topic, definition, *limits, notes.clone()).into(),
        AdminAnswer::Done,
    )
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
            let rules = Command::configure_group(
                group,
                GroupRules { kafka: true, ..GroupRules::default() },
            );
            edit(
                catalog,
                &topic.route,
                [create, rules].map(|own| Edit::Command(id, own)).into(),
                AdminAnswer::Done,
            )
        }
        known => {
            known.map(|_| Plan::Shards(topic.route.clone(), None, Then::Answer(AdminAnswer::Done)))
        }
    }
}

pub fn commit(
    name: &str,
    offsets: &[(PartitionId, Option<Bookmark>)],
    catalog: &Catalog,
) -> Result<Plan, Refusal> {
    let mut queries = Vec::new();
    for (id, bookmark) in offsets {
        match group(catalog, id.topic(), name) {
            Err(Refusal::UnknownGroup) if bookmark.is_none() => {}
            known => queries.push((*id, Query::Commit(known?, bookmark.clone()))),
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
