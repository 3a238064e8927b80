//! Creating and deleting topics.

use std::collections::BTreeMap;

use mortarmq::protocol::{MAX_PARTITIONS, is_kafka_name};
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, Definition};
use mortarmq_shards::model::RequestError;
use mortarmq_shards::model::names::{OFFSETS_TOPIC, collides, is_reserved};

use super::cluster::topic_id;
use super::settings::{Editor, Shown, null_value, show};
use crate::auth::Grant;
use crate::listener::kafka::codec::{Parsed, Reader, Writer};
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::session::Port;

struct Creation<'a> {
    name: &'a str,
    partitions: i32,
    replicas: i16,
    assignments: Vec<(i32, Vec<i32>)>,
    settings: Vec<(&'a str, Option<&'a str>)>,
}

#[derive(Default)]
struct Created {
    id: u128,
    partitions: u16,
    settings: Vec<Shown>,
}

fn exists(name: &str) -> Fault {
    Code::TopicAlreadyExists.because(format!("the topic {name:?} already exists"))
}

/// Why the catalog would not create a topic of this name, as far as this node knows it.
async fn check_name(port: &Port, name: &str) -> Outcome {
    let _turn = port.await_turn().await;
    let catalog = port.catalog().await;
    let listed = catalog.topics.values().filter(|topic| topic.stands_alone);
    let names = Vec::from_iter(listed.map(|topic| &*topic.route.name).chain([OFFSETS_TOPIC]));
    if names.contains(&name) {
        Err(exists(name))
    } else if collides(name, names.into_iter()) {
        Err(Fault::of_topic(RequestError::NameCollides))
    } else if is_reserved(name) {
        Err(Fault::of_topic(RequestError::ReservedName))
    } else if !is_kafka_name(name.as_bytes()) {
        Err(Fault::misnamed())
    } else {
        Ok(())
    }
}

pub async fn create(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let creations = r.structs(|r| Creation {
        name: r.string(),
        partitions: r.i32(),
        replicas: r.i16(),
        assignments: r.structs(|r| (r.i32(), r.array(Reader::i32))),
        settings: r.structs(|r| (r.string(), r.nullable_string())),
    });
    let (_timeout_ms, is_trial) = (r.i32(), r.bool());
    r.finish()?;
    let (mut results, mut counts) = (Vec::new(), BTreeMap::<_, u32>::new());
    creations.iter().for_each(|creation| *counts.entry(creation.name).or_default() += 1);
    for creation in &creations {
        let outcome = match counts.remove(creation.name) {
            Some(1) => create_one(port, creation, is_trial).await,
            Some(_) => Err(Code::InvalidRequest.because("the request names the topic twice")),
            None => continue,
        };
        results.push((creation.name, outcome));
    }
    w.throttle(0).structs(results, |w, (name, outcome)| {
        let (id, partitions, replicas, settings) = match &outcome {
            Ok(Created { id, partitions, settings }) => {
                (*id, i32::from(*partitions), port.shared.node_count() as i16, &settings[..])
            }
            Err(_) => (0, -1, -1, &[][..]),
        };
        w.string(name).since(7, |w| w.u128(id)).code(&outcome).reason(&outcome).since(5, |w| {
            w.i32(partitions).i16(replicas).structs(settings, |w, setting| setting.write(w, false))
        })
    });
    Ok(())
}

/// Every node has every partition, so fewer replicas may be asked for, but not more.
fn partitions(
    port: &Port,
    Creation { partitions, replicas, assignments, .. }: &Creation<'_>,
) -> Outcome<u16> {
    let nodes = &port.shared.addresses.get().nodes;
    let is_node = |id: &i32| nodes.contains_key(&(*id as u64));
    let count = match (*partitions, assignments.len()) {
        (-1, 0) => port.shared.policy.kafka_partitions().into(),
        (count, 0) => count,
        (-1, count) if *replicas == -1 => count as i32,
        _ => return Err(Code::InvalidRequest.because("give either counts or assignments")),
    };
    if *replicas != -1 && !(1..=nodes.len() as i16).contains(replicas) {
        return Err(Code::InvalidReplicationFactor.because(format!(
            "the replication factor must be from 1 to {}, the number of nodes",
            nodes.len()
        )));
    } else if !assignments.iter().all(|(number, ids)| {
        (0..count).contains(number) && !ids.is_empty() && ids.iter().all(is_node)
    }) {
        return Err(Code::InvalidReplicaAssignment
            .because("number the partitions from 0, and name only nodes of this cluster"));
    }
    let count = u16::try_from(count).ok().filter(|count| (1..=MAX_PARTITIONS).contains(count));
    count.ok_or_else(|| Code::InvalidPartitions.because("a topic has from 1 to 4096 partitions"))
}

async fn create_one(port: &Port, creation: &Creation<'_>, is_trial: bool) -> Outcome<Created> {
    let name = creation.name;
    port.token().check(Grant::Admin, name)?;
    if is_trial || is_reserved(name) || !is_kafka_name(name.as_bytes()) {
        check_name(port, name).await?;
    }
    let partitions = partitions(port, creation)?;
    let mut editor = Editor {
        definition: Definition::usual(name.to_owned()),
        partitions: partitions.into(),
        nodes: port.shared.node_count(),
        has_quota: true,
        cleanup: Default::default(),
        before: Default::default(),
    };
    for (name, value) in creation.settings.iter().copied() {
        let value = value.ok_or_else(|| Code::InvalidConfig.because(null_value(name)))?;
        editor.set(name, Some(value))?;
    }
    if !is_trial {
        let answer = port.ask(AdminRequest::CreateDefined(editor.definition, partitions)).await;
        if let AdminAnswer::Topic { existed: true, .. } = answer.map_err(Fault::of_topic)? {
            return Err(exists(name));
        }
    }
    let catalog = port.catalog().await;
    match catalog.named(name) {
        Ok(topic) if !is_trial => Ok(Created {
            id: topic_id(&catalog, &topic.route),
            partitions: partitions.max(topic.route.shards.len() as u16),
            settings: show(topic, &port.shared),
        }),
        _ => Ok(Created { partitions, ..Created::default() }),
    }
}

pub async fn delete(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let topics = match r.version {
        ..6 => r.array(|r| (Some(r.string()), 0)),
        _ => r.structs(|r| (r.nullable_string(), r.u128())),
    };
    let _timeout_ms = r.i32();
    r.finish()?;
    let has_ids = topics.iter().any(|(name, _)| name.is_none());
    let catalog = port.catalog().await;
    let all = catalog.topics.values().take_while(|_| has_ids).map(|topic| &topic.route);
    let visible = all.filter(|route| port.token().allows(Grant::See, &route.name));
    let names = BTreeMap::from_iter(visible.map(|route| (topic_id(&catalog, route), &*route.name)));
    let mut results = Vec::new();
    for (name, id) in topics {
        let name = name.or(names.get(&id).copied());
        let deleted = async {
            let name = name.ok_or(Code::UnknownTopicId)?;
            port.token().check(Grant::Admin, name)?;
            if name == OFFSETS_TOPIC {
                return Err(Fault::unchangeable());
            }
            delete_one(port, name).await.map_err(Fault::of_topic)
        };
        results.push((name, id, deleted.await));
    }
    w.throttle(1).structs(results, |w, (name, id, outcome)| {
        w.nullable_string(name)
            .since(6, |w| w.u128(id))
            .code(&outcome)
            .since(5, |w| w.reason(&outcome))
    });
    Ok(())
}

/// The catalog deletes a dead-letter topic only if it stands alone, so such a topic is first made
/// to stand alone.
async fn delete_one(port: &Port, name: &str) -> Result<AdminAnswer, RequestError> {
    let delete = || port.ask(AdminRequest::DeleteTopic(name.to_owned()));
    let answer = delete().await;
    if matches!(answer, Err(RequestError::DeadLetterTopic)) {
        let dlq = port.topic(name).await?;
        port.ask(AdminRequest::KeepDlq(dlq.route.topic)).await?;
        return delete().await;
    }
    answer
}

pub fn create_partitions(r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let topics = r.structs(|r| (r.string(), r.i32(), r.structs(|r| r.array(Reader::i32))).0);
    let (_timeout_ms, _is_trial) = (r.i32(), r.bool());
    r.finish()?;
    let refused: Outcome = Err(Code::InvalidPartitions
        .because("a topic keeps the partitions that it was made with; create a new one"));
    w.throttle(0).structs(topics, |w, name| w.string(name).code(&refused).reason(&refused));
    Ok(())
}
