//! The commands that show and change the cluster's members.

use mortarmq::protocol::KeyHash;
use mortarmq_shards::catalog::{AdminAnswer, AdminRequest, Topic};
use mortarmq_shards::cluster::{
    ClusterStatus, Lead, MemberPhase, MemberStatus, Order, ScaleChange,
};
use mortarmq_shards::model::RequestError;
use mortarmq_shards::runtime::JOIN_NOTICE;
use serde_json::{Value, json};

use super::flags::{ConfigureCluster, Leaders};
use super::query::ask;
use super::rejected::{Outcome, Rejected};
use super::replies::reply;
use super::setting::bounded;
use crate::config::{is_unspecified, reachable};
use crate::listener::Port;

const ZONE_MAX_BYTES: usize = 255;
const MOVE_RATE_MIN: u64 = 1000;

fn address(field: &str, text: &str) -> Result<String, Rejected> {
    reachable(text).map_err(|expected| Rejected::bad_request(format!("{field}: {expected}")))
}

/// Carries out a request that is answered with the cluster's status.
async fn status_after(port: &Port, request: AdminRequest) -> Outcome<ClusterStatus> {
    ask!(port, request, AdminAnswer::Cluster(status) => Ok(status))
}

pub async fn configure(port: &Port, command: ConfigureCluster) -> Outcome {
    let replicas = |given: Value| match given.to_string().trim_matches('"') {
        "all" => Ok(None),
        "3" => Ok(Some(3)),
        "5" => Ok(Some(5)),
        _ => Err(Rejected::bad_request("replicas is out of range; give \"all\", 3 or 5")),
    };
    let change = ScaleChange {
        replicas: command.replicas.map(replicas).transpose()?,
        spreads_leaders: command.leaders.map(|leaders| leaders == Leaders::Spread),
        shards: command.shards.map(|count| count.try_into().unwrap_or(u16::MAX)),
        move_rate: bounded("move_rate", command.move_rate, MOVE_RATE_MIN, 1 << 62)?,
    };
    let status = status_after(port, AdminRequest::Configure(change)).await?;
    let mut answer = settings(&status);
    let is_overruled = change.spreads_leaders == Some(false) && answer["leaders"] == "spread";
    let overruled =
        "leaders stay spread while there are fewer replicas than members; add `--replicas all`";
    answer["warnings"] = json!(Vec::from_iter(is_overruled.then_some(overruled)));
    reply(&answer)
}

fn settings(ClusterStatus { scale, members, .. }: &ClusterStatus) -> Value {
    json!({
        "replicas": scale.replicas.map_or(json!("all"), Value::from),
        "leaders": if scale.spreads(members.len()) { "spread" } else { "single" },
        "shards": scale.shards,
        "move_rate": scale.move_rate,
    })
}

/// The shard of each partition, and where each shard's leader takes clients if the cluster is
/// spread.
pub async fn routes(port: &Port, topic: String) -> Outcome {
    let Topic { route, keys, .. } = port.topic(&topic).await?;
    let known = port.shared.addresses.get();
    let address = |lead: &Option<Lead>| {
        let address = &known.nodes.get(&lead.as_ref()?.node_id)?.client;
        Some(address).filter(|address| !is_unspecified(address))
    };
    let shards: Vec<_> = route.shards.iter().map(|shard| shard.0).collect();
    let settled = keys.hashes.likeliest().filter(|_| keys.hashes.is_single());
    reply(&json!({
        "topic_id": route.wire_id,
        "shards": shards,
        "key_hash": settled.map(|number| KeyHash::ALL[number]),
        "leaders": port.map.borrow().shards.iter().map(address).collect::<Vec<_>>(),
    }))
}

pub fn addition(node_id: u64, peer: &str, client: &str, zone: Option<String>) -> Outcome<Order> {
    // Kafka's protocol has no room for a larger id.
    let problem = if !(1..=i32::MAX as u64).contains(&node_id) {
        "node_id is out of range; give 1 to 2147483647"
    } else if zone.as_ref().is_some_and(|zone| !(1..=ZONE_MAX_BYTES).contains(&zone.len())) {
        "zone is empty or too long; give 1 to 255 bytes, or none"
    } else if peer == client {
        "peer and client are the same address; give those of listen_peer and listen_client"
    } else {
        let (peer, client) = (address("peer", peer)?, address("client", client)?);
        return Ok(Order::Add { peer, client, zone });
    };
    Err(Rejected::bad_request(problem))
}

pub fn new_addresses(peer: Option<&str>, client: Option<&str>) -> Outcome<Order> {
    let nothing = "there is nothing to set; give peer, client or both";
    peer.or(client).ok_or_else(|| Rejected::bad_request(nothing))?;
    let peer = peer.map(|text| address("peer", text)).transpose()?;
    let client = client.map(|text| address("client", text)).transpose()?;
    Ok(Order::SetAddress { peer, client })
}

pub async fn safe_to_stop(port: &Port, node_id: u64) -> Outcome {
    let status = status_after(port, AdminRequest::ClusterStatus).await?;
    let member = status.members.iter().find(|member| member.node_id == node_id);
    if member.ok_or(RequestError::UnknownMember(node_id))?.may_stop {
        return reply(&json!({ "safe": true }));
    }
    let cause = match (status.waits.first(), status.members.len()) {
        (Some(wait), _) => wait.to_string(),
        (None, 1) => "the cluster has only one member".to_owned(),
        (None, _) => "the cluster has only two members".to_owned(),
    };
    let message = format!("without node {node_id} there would be no majority, since {cause}");
    Err(Rejected::bad_request(message))
}

/// Carries out a request about the members, and describes them.
pub async fn describe(port: &Port, request: AdminRequest) -> Outcome {
    let status = status_after(port, request).await?;
    let known = port.shared.addresses.get();
    let row = |member: &MemberStatus| {
        let listed = known.nodes.get(&member.node_id);
        let state = match member.phase {
            MemberPhase::Joining => "joining",
            MemberPhase::Leaving => "leaving",
            MemberPhase::Active if member.up => "up",
            MemberPhase::Active => "down",
        };
        json!({
            "node_id": member.node_id,
            "client": listed.map(|listed| &listed.client),
            "peer": listed.and_then(|listed| listed.peer.as_ref()),
            "state": state,
            "version": member.version,
            "level": mortarmq_shards::FORMAT,
            "shards": member.shards,
            "leads": member.leads,
            "zone": listed.and_then(|listed| listed.zone.as_ref()),
            "in_sync": member.in_sync,
            "held_bytes": member.held_bytes,
        })
    };
    let founders = status.members.iter().filter(|member| member.lacks_join);
    let founders = founders.map(|member| format!("node {} {JOIN_NOTICE}", member.node_id));
    let unreachable = known.nodes.iter().filter_map(|(id, member)| {
        let mut addresses = member.peer.iter().chain([&member.client]);
        let address = addresses.find(|address| is_unspecified(address))?;
        let fix = "use `cluster set-address`";
        Some(format!("node {id} is listed at {address}, which other hosts cannot reach; {fix}"))
    });
    reply(&json!({
        "members": status.members.iter().map(row).collect::<Vec<_>>(),
        "level": mortarmq_shards::FORMAT,
        "settings": settings(&status),
        "may_fail": status.may_fail,
        "held_bytes": status.held_bytes,
        "waits": status.waits.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "warnings": founders.chain(unreachable).filter(|_| status.members.len() > 1).collect::<Vec<_>>(),
    }))
}
