//! What any node tells a client of the cluster: its nodes, its topics, and who leads.

use std::collections::BTreeSet;
use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use mortarmq::protocol::is_kafka_name;
use mortarmq_shards::catalog::settings::TopicLimits;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, CatalogSnapshot, Definition, Topic};
use mortarmq_shards::model::names::{OFFSETS_TOPIC, is_internal, is_reserved};
use mortarmq_shards::model::{RequestError, Route, ShardId, TopicId};
use mortarmq_shards::partition::compact::Cleanup;

use super::coordinator::catalog_with_slots;
use crate::auth::Grant;
use crate::listener::kafka::codec::{Malformed, NO_OPERATIONS, Parsed, Reader, Writer};
use crate::listener::kafka::epochs::leader_epoch;
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::session::Port;

/// One request creates no more topics than this. The client asks again for the rest.
const CREATED_MAX: usize = 64;
/// How long a client is kept waiting for a node that starts.
const STARTING_MS: u64 = 2000;

/// `__consumer_offsets`, which clients expect to see listed. Commits are kept with their partitions
/// here, so there is nothing behind the name, and to read it is an error.
pub fn offsets_topic() -> Topic {
    let (topic, shards) = (TopicId(u64::MAX), [ShardId(0)].into());
    let route = Route { topic, wire_id: 0, name: OFFSETS_TOPIC.into(), shards };
    let limits = TopicLimits { cleanup: Cleanup::Compact, ..TopicLimits::default() };
    Topic { limits, stands_alone: true, ..Topic::new(route, 0) }
}

/// A topic's Kafka UUID. It is never 0, and differs when a topic is created again.
pub fn topic_id(catalog: &CatalogSnapshot, route: &Route) -> u128 {
    u128::from(catalog.cluster_id | 1) << 64 | u128::from(route.topic.0)
}

fn cluster_id(catalog: &CatalogSnapshot) -> String {
    URL_SAFE_NO_PAD.encode((u128::from(catalog.cluster_id) << 64 | 1).to_be_bytes())
}

/// The leader's id if Kafka's clients can reach it, or else -1.
fn controller_id(port: &Port, catalog: &CatalogSnapshot) -> i32 {
    let leader = port.health.get().leader_id.filter(|id| catalog.kafka_addresses.contains_key(id));
    leader.map_or(-1, |id| id as i32)
}

fn node<'w>(w: &'w mut Writer, node: Option<(&u64, &String)>) -> &'w mut Writer {
    let (host, port) = node.and_then(|(_, address)| address.rsplit_once(':')).unwrap_or_default();
    w.i32(node.map_or(-1, |(id, _)| *id as i32))
        .string(host.trim_matches(['[', ']']))
        .i32(port.parse().unwrap_or(-1))
}

/// Fails on a node that is still starting. That closes the connection, so that the client asks
/// another node.
async fn recovered_catalog(port: &Port) -> Parsed<Rc<CatalogSnapshot>> {
    let recovered = || port.catalog_at_once().filter(|catalog| catalog.is_recovered);
    port.wait(port.now_ms.get() + STARTING_MS, || recovered().is_some()).await;
    recovered().ok_or(Malformed)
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
    let catalog = recovered_catalog(port).await?;
    let partitions = |name| catalog.named(name).map_or(1, |topic| topic.route.shards.len());
    let mut turn = match &asked {
        Some(names) => {
            port.begin_listing(names.iter().map(|it| it.map_or(1, partitions)).sum()).await
        }
        None => port.begin_listing(catalog.topics.size() + catalog.partitions / 2).await,
    };
    let (catalog, token, offsets) = (recovered_catalog(port).await?, port.token(), offsets_topic());
    let is_visible = |topic: &&Topic| token.allows(Grant::See, &topic.route.name);
    let named = |name| match name {
        OFFSETS_TOPIC => Some(&offsets),
        _ => catalog.named(name).ok(),
    };
    let numbered = |id: u128| {
        let topic = catalog.topics.get(&TopicId(id as u64)).into_iter().chain([&offsets]);
        topic.filter(is_visible).find(|topic| topic_id(&catalog, &topic.route) == id)
    };
    // A pattern subscription must not match a dead-letter topic that its user never created.
    let listed = catalog.topics.values().chain([&offsets]).filter(|topic| topic.stands_alone);
    let listed = listed.filter(is_visible).map(|topic| Ok(&*topic.route.name));
    let (mut topics, mut budget) = (Vec::new(), if may_create { CREATED_MAX } else { 0 });
    for topic in asked.unwrap_or_else(|| listed.collect()) {
        let route = match topic {
            Ok(name) if let Some(known) = named(name).filter(is_visible) => Ok(known.route.clone()),
            Ok(name) => {
                // Creating a topic can take seconds, and others must not wait for that.
                turn.take_if(|_| budget > 0);
                missing(port, name, &mut budget).await
            }
            Err(id) => {
                numbered(id).map(|known| known.route.clone()).ok_or(Code::UnknownTopicId.into())
            }
        };
        topics.push((topic, route));
    }

    let routes = topics.iter().flat_map(|(_, route)| route);
    let shards = BTreeSet::from_iter(routes.flat_map(|route| route.shards.iter().copied()));
    port.await_leaders(shards.iter().copied()).await;

    let (members, map) = (port.shared.addresses.get(), port.map.borrow().clone());
    let is_listed = |id: &u64| catalog.kafka_addresses.contains_key(id);
    w.throttle(3).structs(&catalog.kafka_addresses, |w, broker| {
        node(w, Some(broker)).since(1, |w| w.nullable_string(None))
    });
    w.since(2, |w| w.string(&cluster_id(&catalog)));
    w.since(1, |w| w.i32(controller_id(port, &catalog)));
    w.many_structs(topics, |w, (asked, route)| {
        let found = route.as_ref().ok();
        let unnamed = (w.version < 12).then_some("");
        let name = found.map(|route| &*route.name).or(asked.ok()).or(unnamed);
        let id = found.map_or(asked.err().unwrap_or(0), |route| topic_id(&catalog, route));
        let shards = found.map_or(&[][..], |route| &route.shards);
        w.code(&route).nullable_string(name);
        w.since(10, |w| w.u128(id)).since(1, |w| w.bool(name.is_some_and(is_internal)));
        w.structs(shards.iter().enumerate(), |w, (number, &shard)| {
            let leader = map.lead(shard).map(|lead| lead.node_id).filter(is_listed);
            let timeline = catalog.timelines.get(&shard).copied().unwrap_or(0);
            let holders = Vec::from_iter(members.holders(shard));
            let in_sync: Vec<_> = holders.iter().copied().filter(is_listed).collect();
            w.i16(leader.map_or(Code::LeaderNotAvailable as i16, |_| 0))
                .i32(number as i32)
                .i32(leader.map_or(-1, |id| id as i32))
                .since(7, |w| w.i32(leader_epoch(port, timeline)))
                .array(holders, |w, id| w.i32(id as i32))
                .array(in_sync, |w, id| w.i32(id as i32))
                .since(5, Writer::empty_array)
        })
        .since(8, |w| w.i32(NO_OPERATIONS))
    })
    .await;
    drop(turn);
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
    let definition = Definition::usual(name.to_owned());
    let partitions = port.shared.policy.kafka_partitions();
    match port.ask(AdminRequest::CreateDefined(definition, partitions)).await {
        Ok(AdminAnswer::Topic { route, .. }) => Ok(route),
        Err(error @ RequestError::Quota(_)) => Err(Fault::of_topic(error)),
        Err(RequestError::NameCollides) => Err(Code::UnknownTopicOrPartition.into()),
        _ => Err(Code::LeaderNotAvailable.into()),
    }
}

pub async fn describe(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (_operations, endpoints) = (r.bool(), r.since(1, Reader::i8).unwrap_or(1));
    r.finish()?;
    let catalog = recovered_catalog(port).await?;
    let outcome = match endpoints {
        1 => Ok(()),
        _ => Err(Code::InvalidRequest.because("there are no separate controllers")),
    };
    w.throttle(0)
        .code(&outcome)
        .reason(&outcome)
        .since(1, |w| w.i8(1))
        .string(&cluster_id(&catalog))
        .i32(controller_id(port, &catalog))
        .structs(&catalog.kafka_addresses, |w, broker| node(w, Some(broker)).nullable_string(None))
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
    if let Ok(catalog) = &catalog {
        let groups = keys.as_deref().unwrap_or(std::slice::from_ref(&key));
        let shards =
            BTreeSet::from_iter(groups.iter().filter_map(|group| catalog.slots.shard_of(group)));
        port.await_leaders(shards.iter().copied()).await;
    }
    let find = |group| -> Outcome<_> {
        let catalog = catalog.as_ref().map_err(Fault::clone)?;
        let lead = catalog.slots.shard_of(group).and_then(|shard| port.map.borrow().lead(shard));
        let address = lead.and_then(|lead| catalog.kafka_addresses.get_key_value(&lead.node_id));
        address.ok_or(Code::CoordinatorNotAvailable.into())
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
