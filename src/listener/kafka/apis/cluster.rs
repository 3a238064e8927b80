//! What any node tells a client of the cluster: its nodes, its topics, and who leads.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use mortarmq::protocol::is_kafka_name;
use mortarmq_shards::messages::{AdminAnswer, AdminRequest, Definition, Directory};
use mortarmq_shards::model::names::{OFFSETS_TOPIC, is_internal, is_reserved};
use mortarmq_shards::model::{RequestError, Route};

use super::coordinator::catalog_with_slots;
use super::internal::offsets_topic;
use crate::auth::Grant;
use crate::listener::kafka::codec::{Malformed, NO_OPERATIONS, Parsed, Reader, Writer};
use crate::listener::kafka::epochs::leader_epoch;
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::kafka::port::Port;

/// One request creates no more topics than this. The client asks again for the rest.
const CREATED_MAX: usize = 64;

/// A topic's Kafka UUID. It is never 0, and differs when a topic is created again.
pub fn topic_id(directory: &Directory, route: &Route) -> u128 {
    u128::from(directory.cluster_id | 1) << 64 | u128::from(route.topic.0)
}

fn cluster_id(directory: &Directory) -> String {
    URL_SAFE_NO_PAD.encode((u128::from(directory.cluster_id) << 64 | 1).to_be_bytes())
}

/// The leader, if Kafka's clients can reach it.
fn leader<'a>(port: &Port, directory: &'a Directory) -> Option<&'a (u64, String)> {
    directory.nodes.iter().find(|(id, _)| Some(*id) == port.health.get().leader_id)
}

fn node<'w>(w: &'w mut Writer, node: Option<&(u64, String)>) -> &'w mut Writer {
    let (host, port) = node.and_then(|(_, address)| address.rsplit_once(':')).unwrap_or_default();
    w.i32(node.map_or(-1, |(id, _)| *id as i32))
        .string(host.trim_matches(['[', ']']))
        .i32(port.parse().unwrap_or(-1))
}

/// Fails on a node that is still starting. That closes the connection, so that the client asks
/// another node.
async fn directory(port: &Port, names: Option<BTreeSet<&str>>) -> Parsed<Directory> {
    port.directory(names).await.map_err(|_| Malformed)
}

pub async fn metadata(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let asked =
        r.nullable_structs(|r| (r.since(10, Reader::u128).unwrap_or(0), r.nullable_string()));
    let may_create = r.since(4, Reader::bool).unwrap_or(true) && port.shared.kafka_auto_create;
    let _operations =
        (r.version <= 10 && r.since(8, Reader::bool).is_some(), r.since(8, Reader::bool));
    r.finish()?;
    let asked = asked.filter(|all| r.version > 0 || !all.is_empty());
    let by_name = |(id, name): (u128, Option<_>)| {
        name.filter(|name: &&str| !name.is_empty() || id == 0).ok_or(id)
    };
    let asked: Option<BTreeSet<Result<&str, u128>>> =
        asked.map(|all| all.into_iter().map(by_name).collect());
    let names = asked.as_ref().and_then(|all| all.iter().map(|topic| topic.ok()).collect());
    let (mut directory, token) = (directory(port, names).await?, port.token());
    directory.topics.retain(|topic| *topic.route.name != *OFFSETS_TOPIC);
    directory.topics.push(offsets_topic());

    let routes = || directory.topics.iter().map(|topic| &topic.route);
    let visible = || routes().filter(|route| token.allows(Grant::See, &route.name));
    let named: BTreeMap<_, _> = visible().map(|route| (&*route.name, route)).collect();
    let numbered: BTreeMap<_, _> =
        visible().map(|route| (topic_id(&directory, route), route)).collect();
    let (mut topics, mut budget) = (Vec::new(), if may_create { CREATED_MAX } else { 0 });
    // A pattern subscription must not match a dead-letter topic that its user never created.
    let listed = directory.topics.iter().filter(|topic| topic.stands_alone);
    let listed =
        listed.map(|topic| &*topic.route.name).filter(|name| named.contains_key(name)).map(Ok);
    for topic in asked.unwrap_or_else(|| listed.collect()) {
        let route = match topic {
            Ok(name) if let Some(route) = named.get(name) => Ok((*route).clone()),
            Ok(name) => missing(port, name, &mut budget).await,
            Err(id) => {
                numbered.get(&id).map(|route| (*route).clone()).ok_or(Code::UnknownTopicId.into())
            }
        };
        topics.push((topic, route));
    }

    let (leader, members) =
        (leader(port, &directory).map(|(id, _)| *id as i32), port.shared.addresses.get());
    let is_listed = |id: &u64| directory.nodes.iter().any(|(node_id, _)| node_id == id);
    let leader_of = |shard| {
        directory.map.lead(shard).map(|lead| lead.node_id).filter(is_listed).map(|id| id as i32)
    };
    w.throttle(3)
        .structs(&directory.nodes, |w, broker| {
            node(w, Some(broker)).since(1, |w| w.nullable_string(None))
        })
        .since(2, |w| w.string(&cluster_id(&directory)))
        .since(1, |w| w.i32(leader.unwrap_or(-1)))
        .structs(topics, |w, (asked, route)| {
            let found = route.as_ref().ok();
            let name =
                found.map(|route| &*route.name).or(asked.ok()).or((w.version < 12).then_some(""));
            w.code(&route)
                .nullable_string(name)
                .since(10, |w| {
                    w.u128(
                        found.map_or(asked.err().unwrap_or(0), |route| topic_id(&directory, route)),
                    )
                })
                .since(1, |w| w.bool(name.is_some_and(is_internal)))
                .structs(
                    found.map_or(&[][..], |route| &route.shards).iter().enumerate(),
                    |w, (number, &shard)| {
                        let (leader, holders) =
                            (leader_of(shard), Vec::from_iter(members.holders(shard)));
                        let timeline = directory.timelines.get(&shard).copied().unwrap_or(0);
                        let in_sync: Vec<_> = holders.iter().copied().filter(is_listed).collect();
                        w.i16(leader.map_or(Code::LeaderNotAvailable as i16, |_| 0))
                            .i32(number as i32)
                            .i32(leader.unwrap_or(-1))
                            .since(7, |w| w.i32(leader_epoch(port, timeline)))
                            .array(holders, |w, id| w.i32(id as i32))
                            .array(in_sync, |w, id| w.i32(id as i32))
                            .since(5, Writer::empty_array)
                    },
                )
                .since(8, |w| w.i32(NO_OPERATIONS))
        });
    if (8..=10).contains(&w.version) {
        w.i32(NO_OPERATIONS);
    }
    Ok(())
}

/// Creates a topic that a client has asked about, or says why it has none.
async fn missing(port: &Port, name: &str, budget: &mut usize) -> Outcome<Route> {
    let token = port.token();
    token.check(Grant::See, name)?;
    if !is_kafka_name(name.as_bytes()) {
        return Err(Code::InvalidTopic.into());
    } else if *budget == 0 || !token.allows(Grant::Admin, name) || is_reserved(name) {
        return Err(Code::UnknownTopicOrPartition.into());
    }
    *budget -= 1;
    let partitions = port.shared.policy.kafka_partitions();
    match port
        .ask(AdminRequest::CreateDefined(Definition::usual(name.to_owned()), partitions))
        .await
    {
        Ok(AdminAnswer::Topic { route, .. }) => Ok(route),
        Err(error @ RequestError::Quota(_)) => Err(Fault::of_topic(error)),
        Err(RequestError::NameCollides) => Err(Code::UnknownTopicOrPartition.into()),
        _ => Err(Code::LeaderNotAvailable.into()),
    }
}

pub async fn describe(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (_operations, endpoints) = (r.bool(), r.since(1, Reader::i8).unwrap_or(1));
    r.finish()?;
    let directory = directory(port, Some(BTreeSet::new())).await?;
    let outcome = if endpoints == 1 {
        Ok(())
    } else {
        Err(Code::InvalidRequest.because("there are no separate controllers"))
    };
    w.throttle(0)
        .code(&outcome)
        .reason(&outcome)
        .since(1, |w| w.i8(1))
        .string(&cluster_id(&directory))
        .i32(leader(port, &directory).map_or(-1, |(id, _)| *id as i32))
        .structs(&directory.nodes, |w, broker| node(w, Some(broker)).nullable_string(None))
        .i32(NO_OPERATIONS);
    Ok(())
}

pub async fn find_coordinator(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let key = if r.version < 4 { r.string() } else { "" };
    let (kind, keys) =
        (r.since(1, Reader::i8).unwrap_or(0), r.since(4, |r| r.array(Reader::string)));
    r.finish()?;
    let catalog = match kind {
        0 => catalog_with_slots(port).await.map_err(|_| Code::CoordinatorNotAvailable.into()),
        1 => Err(Fault::transactional()),
        _ => Err(Code::InvalidRequest.because("only classic consumer groups have a coordinator")),
    };
    let directory = port.directory(Some(BTreeSet::new())).await.unwrap_or_default();
    let find = |group| -> Outcome<_> {
        let lead =
            catalog.clone()?.slots.shard_of(group).and_then(|shard| directory.map.lead(shard));
        let is_leader = |(id, _): &&(u64, String)| lead.is_some_and(|lead| lead.node_id == *id);
        directory.nodes.iter().find(is_leader).ok_or(Code::CoordinatorNotAvailable.into())
    };
    match keys {
        None => {
            let found = find(key);
            node(w.throttle(1).code(&found).since(1, |w| w.reason(&found)), found.ok())
        }
        Some(keys) => w.throttle(1).structs(keys, |w, key| {
            let found = find(key);
            node(w.string(key), found.clone().ok()).code(&found).reason(&found)
        }),
    };
    Ok(())
}

/// An id is 63 random bits, so any node can give one at any time. A producer that asks again gets a
/// new one, as it does from Kafka.
pub fn init_producer_id(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (transaction, _timeout_ms, _former) =
        (r.nullable_string(), r.i32(), r.since(3, |r| (r.i64(), r.i16())));
    r.finish()?;
    let id = match transaction {
        Some(_) => Err(Fault::transactional()),
        None => Ok(i64::from_le_bytes(port.random.secret().as_chunks().0[0]) & i64::MAX),
    };
    w.throttle(0).code(&id).i64(*id.as_ref().unwrap_or(&-1)).i16(if id.is_ok() { 0 } else { -1 });
    Ok(())
}
