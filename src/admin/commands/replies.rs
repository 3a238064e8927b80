//! The JSON object that answers each command. The field names are a contract.

use mortarmq::protocol::{ErrorCode, MAX_FRAME_BYTES};
use mortarmq_shards::mail::{ClusterStatus, MemberStatus};
use mortarmq_shards::model::{Health, Refusal, Route};
use serde::Serialize;
use serde_json::json;

use super::{Directory, NodeFacts, Rejected, Step, View};
use crate::admin::object::Object;
use crate::admin::{stats, words};

/// What an OK frame has room for, after its op, the request's op and the result's length.
const REPLY_MAX_BYTES: usize = MAX_FRAME_BYTES - 6;

#[derive(Serialize)]
struct TopicRow<'a> {
    name: &'a str,
    partitions: usize,
    state: &'static str,
    created_epoch: u64,
    topic_id: u16,
}

#[derive(Serialize)]
struct GroupRow<'a> {
    group: &'a str,
    topic: &'a str,
    lag: u64,
    state: &'static str,
}

#[derive(Serialize)]
struct PartitionRow<'a> {
    member: Option<u64>,
    assignment_epoch: u32,
    ownership_epoch: u64,
    lag: u64,
    topic: &'a str,
    partition: u16,
}

pub(super) fn leader(health: &Health) -> Result<Step, Rejected> {
    reply(&json!({
        "leader_id": health.leader_id,
        "leader_epoch": health.leader_epoch,
        "quorum_state": health.tier.quorum_state(),
    }))
}

pub(super) fn status(node: &NodeFacts) -> Result<Step, Rejected> {
    reply(&json!({
        "node_id": node.node_id,
        "uptime_s": node.uptime_s,
        "connections": node.connections,
        "version": env!("CARGO_PKG_VERSION"),
    }))
}

pub(super) fn cluster(status: &ClusterStatus, addresses: &Directory) -> Result<Step, Rejected> {
    let row = |member: &MemberStatus| {
        let own = addresses.get(&member.node_id);
        json!({
            "node_id": member.node_id,
            "client": own.map(|own| &own.client),
            "peer": own.and_then(|own| own.peer.as_ref()),
            "state": if member.up { "up" } else { "down" },
            "version": member.version,
            "level": status.level.0,
            "shards": status.shards,
            "leads": member.leads,
            "zone": null,
        })
    };
    let members: Vec<_> = status.members.iter().map(row).collect();
    reply(&json!({ "members": members, "level": status.level.0, "may_fail": status.may_fail }))
}

pub(super) fn created(route: &Route, existed: bool) -> Result<Step, Rejected> {
    reply(&json!({
        "result": if existed { "existed" } else { "created" },
        "topic_id": route.wire_id,
        "partitions": route.shards.len(),
    }))
}

pub(super) fn group_created(existed: bool) -> Result<Step, Rejected> {
    reply(&json!({ "result": if existed { "existed" } else { "created" } }))
}

pub(super) fn deleted() -> Result<Step, Rejected> {
    reply(&json!({ "result": "deleted" }))
}

pub(super) fn number(name: &str, value: u64) -> Result<Step, Rejected> {
    reply(&json!({ name: value }))
}

pub(super) async fn topics(view: &View) -> Result<Step, Rejected> {
    let declared = view.topics().filter(|topic| !topic.wire_id.is_multiple_of(2));
    let rows = declared.map(|topic| TopicRow {
        name: &topic.name,
        partitions: topic.partitions.len(),
        state: words::topic_state(topic),
        created_epoch: topic.created_epoch,
        topic_id: topic.wire_id,
    });
    table("topics", rows).await
}

pub(super) async fn groups(view: &View) -> Result<Step, Rejected> {
    let rows = view.groups().map(|group| GroupRow {
        group: &group.name,
        topic: &group.topic,
        lag: group.lag(),
        state: words::group_state(group),
    });
    table("groups", rows).await
}

pub(super) async fn assignment(view: &View) -> Result<Step, Rejected> {
    if view.groups().next().is_none() {
        return Err(Refusal::UnknownGroup.into());
    }
    let rows = view.groups().flat_map(|group| {
        group.partitions.iter().map(|partition| PartitionRow {
            member: partition.owner.map(|member| member.0),
            assignment_epoch: group.assignment_epoch,
            ownership_epoch: partition.ownership_epoch,
            lag: partition.lag,
            topic: &group.topic,
            partition: partition.number,
        })
    });
    table("partitions", rows).await
}

pub(super) async fn top(view: &View, node: &NodeFacts) -> Result<Step, Rejected> {
    let health = view.health();
    let object = Object::up_to(REPLY_MAX_BYTES)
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

/// A reply that is one list.
pub(super) async fn table(
    name: &str,
    rows: impl Iterator<Item: Serialize>,
) -> Result<Step, Rejected> {
    sized(Object::up_to(REPLY_MAX_BYTES).list(name, rows).await.finish().into_vec().await)
}

pub(super) fn reply(object: &impl Serialize) -> Result<Step, Rejected> {
    let json = serde_json::to_vec(object).map_err(|error| {
        Rejected::invalid(
            ErrorCode::INTERNAL,
            format!("the reply is not JSON ({error}); report this as a bug"),
        )
    })?;
    sized(json)
}

fn sized(json: Vec<u8>) -> Result<Step, Rejected> {
    if json.len() > REPLY_MAX_BYTES {
        let message = "the reply is over 16 MiB; name a topic, or read /stats on the admin port";
        return Err(Rejected::invalid(ErrorCode::QUOTA_EXCEEDED, message));
    }
    Ok(Step::Reply(json))
}
