//! The JSON object that answers each command. Field names must not change.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mortarmq::protocol::{ErrorCode, MAX_FRAME_BYTES};
use mortarmq_shards::cluster::Map;
use mortarmq_shards::model::RequestError;
use serde_json::{Value, json};

use super::listing::ReportView;
use super::rejected::{Outcome, Rejected};
use crate::config::{Addresses, is_unspecified};
use crate::observe::{ConnectionFacts, JsonObject, NodeFacts, stats};

/// What an OK frame has room for, after its op, the request's op and the result's length.
const REPLY_MAX_BYTES: usize = MAX_FRAME_BYTES - 6;

pub fn connections(all: &[Arc<ConnectionFacts>]) -> Outcome {
    let rows = all.iter().map(|facts| {
        json!({
            "address": facts.address,
            "protocol": facts.protocol,
            "token": facts.token.get(),
            "age_s": facts.opened.elapsed().as_secs(),
            "received_bytes": facts.received_bytes.load(Relaxed),
            "sent_bytes": facts.sent_bytes.load(Relaxed),
        })
    });
    reply(&Value::from_iter([("connections", Value::from_iter(rows))]))
}

/// A node that takes peers also says where clients reach each member, so that they can outlive it.
pub fn leader(node: &NodeFacts, addresses: &Addresses, map: &Map) -> Outcome {
    let health = node.health;
    let mut answer = json!({
        "leader_id": health.leader_id,
        "leader_epoch": health.leader_epoch,
        "quorum_state": health.tier.quorum_state(),
    });
    if health.spreads_leaders {
        answer["spread"] = json!(true);
    }
    if health.is_stopping {
        answer["stopping"] = json!(true);
    }
    let (members, cluster_id) = (addresses.get(), addresses.cluster_id());
    if cluster_id != 0 && members.nodes.values().any(|member| member.peer.is_some()) {
        let servers = members.nodes.values().map(|member| &*member.client);
        answer["servers"] = servers.filter(|server| !is_unspecified(server)).collect();
        answer["cluster_id"] = json!(format!("{cluster_id:016x}"));
        answer["node_id"] = json!(node.node_id);
        answer["unheard"] =
            members.nodes.keys().copied().filter(|id| !map.heard.contains(id)).collect();
    }
    reply(&answer)
}

pub fn status(node: &NodeFacts) -> Outcome {
    reply(&json!({
        "node_id": node.node_id,
        "uptime_s": node.uptime_s,
        "connections": node.connections,
        "version": env!("CARGO_PKG_VERSION"),
    }))
}

/// The `result` of a command that creates something.
pub fn creation(existed: bool) -> &'static str {
    if existed { "existed" } else { "created" }
}

pub async fn topics(view: &ReportView) -> Outcome {
    let declared = view.topics().filter(|topic| topic.stands_alone);
    let rows = declared.map(|topic| {
        json!({
            "name": topic.name,
            "partitions": topic.partitions.len(),
            "state": topic.state(),
            "created_epoch": topic.created_epoch,
            "topic_id": topic.wire_id,
        })
    });
    table("topics", rows).await
}

/// The one topic of a view, as `/stats` has it, with its groups.
pub async fn topic(view: &ReportView) -> Outcome {
    let topic = view.topics().next().ok_or(RequestError::UnknownTopic)?;
    let object = JsonObject::up_to(REPLY_MAX_BYTES).field("topic", stats::topic(topic));
    // In a topic that has no group, waiting is nothing unusual.
    let withheld = view.withholds_group();
    let has_group = withheld || view.groups().next().is_some();
    let object = object.field("notice", super::unread::notice(topic).filter(|_| has_group));
    let object = object.field("withheld", withheld);
    sized(object.list("groups", view.groups().map(stats::group)).await.finish().into_vec().await)
}

pub async fn groups(view: &ReportView) -> Outcome {
    let rows = view.groups().map(|group| {
        json!({
            "group": group.name,
            "topic": group.topic,
            "lag": group.lag(),
            "state": group.state(),
            "owner": group.owner,
        })
    });
    table("groups", rows).await
}

pub async fn assignment(view: &ReportView) -> Outcome {
    if view.groups().next().is_none() {
        return Err(RequestError::UnknownGroup.into());
    }
    let rows = view.groups().flat_map(|group| {
        group.partitions.iter().flat_map(move |partition| {
            // A shared partition has a row for each member that holds some of it.
            let holders = partition.holders.iter().map(|&(member, count, _)| (Some(member), count));
            let idle = partition.holders.is_empty().then_some((partition.owner, 0));
            holders.chain(idle).map(move |(member, in_flight)| {
                json!({
                    "member": member.map(|member| member.0),
                    "assignment_epoch": group.assignment_epoch,
                    "ownership_epoch": partition.ownership_epoch,
                    "lag": partition.lag,
                    "topic": group.topic,
                    "partition": partition.number,
                    "in_flight": in_flight,
                    "owner": group.owner,
                })
            })
        })
    });
    table("partitions", rows).await
}

pub async fn top(view: &ReportView, node: &NodeFacts) -> Outcome {
    let health = view.health();
    let object = JsonObject::up_to(REPLY_MAX_BYTES)
        .field("node_id", node.node_id)
        .field("connections", node.connections)
        .field("state", health.tier.name())
        .field("reason", health.tier.reason())
        .field("leader_epoch", health.leader_epoch);
    let object = object.list("topics", view.topics().map(stats::topic_totals)).await;
    let object = object.list("groups", view.groups().map(stats::group)).await;
    let object = object.list("shards", view.shards().iter().map(stats::shard)).await;
    sized(object.finish().into_vec().await)
}

pub async fn table(name: &str, rows: impl Iterator<Item = Value>) -> Outcome {
    sized(JsonObject::up_to(REPLY_MAX_BYTES).list(name, rows).await.finish().into_vec().await)
}

pub fn reply(object: &Value) -> Outcome {
    sized(serde_json::to_vec(object).expect("a value always encodes"))
}

fn sized(json: Vec<u8>) -> Outcome {
    if json.len() > REPLY_MAX_BYTES {
        let message = "the reply is over 16 MiB; name a topic, or read /stats on the admin port";
        return Err(Rejected::invalid(ErrorCode::QUOTA_EXCEEDED, message));
    }
    Ok(json)
}
