//! `/stats`: the detail that `/metrics` has no family for. Field names must not change.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq::protocol::KeyHash;
use mortarmq_shards::catalog::settings::{self, TopicLimits, Unit};
use mortarmq_shards::partition::deliver::GroupRules;
use mortarmq_shards::reports::{
    GroupReport, Holding, MemberReport, PartitionReport, ProgressReport, Report, ShardReport,
    TopicReport,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::chunks::ChunkedText;
use super::error_codes::error_code;
use super::json_object::JsonObject;
use super::selection::StatsSelection;

/// How many of the topics that pin the most bytes are named.
const PINNED_MAX: usize = 10;

/// The partitions are structs because a `Value` for each of thousands would be slow.
#[derive(Serialize)]
pub struct TopicStats {
    #[serde(flatten)]
    totals: Value,
    partitions: Vec<PartitionStats>,
}

#[derive(Serialize)]
struct PartitionStats {
    ack_floor: u64,
    depth: u64,
    first_seq: u64,
    last_seq: u64,
    partition: u16,
    shard: u16,
}

pub async fn render(
    report: &Report,
    shards: &[ShardReport],
    selection: &StatsSelection,
) -> ChunkedText {
    let (shards, named) = (selection.choose(shards), selection.has_topics());
    let pinned = if named || !shards.is_empty() { pinned(report).await } else { Vec::new() };
    let groups = report.groups.iter().take_while(|_| named).map(group);
    let topics = report.topics.iter().take_while(|_| named).map(topic);
    let object = JsonObject::new().list("groups", groups).await.field("pinned", pinned);
    let object = object.list("shards", shards.into_iter().map(shard)).await;
    let mut text = object.list("topics", topics).await.finish();
    text.push(b"\n");
    text
}

pub fn topic(topic: &TopicReport) -> TopicStats {
    let partitions = topic.partitions.iter().map(|partition| PartitionStats {
        ack_floor: partition.ack_floor,
        depth: partition.depth(),
        first_seq: partition.first_sequence,
        last_seq: partition.last_sequence,
        partition: partition.number,
        shard: partition.shard.0,
    });
    TopicStats { totals: topic_totals(topic), partitions: partitions.collect() }
}

pub fn topic_totals(topic: &TopicReport) -> Value {
    let damaged = topic.damaged.iter().map(
        |(partition, first, last)| json!({ "partition": partition, "first": first, "last": last }),
    );
    json!({
        "name": topic.name,
        "state": topic.state(),
        "produced": topic.counters.produced,
        "delivered": topic.counters.delivered,
        "dropped": topic.counters.dropped,
        "dlq": topic.counters.dlq,
        "bytes": topic.counters.bytes,
        "non_idempotent": topic.counters.non_idempotent,
        "key_hash": topic.keys.hash().map(|number| KeyHash::ALL[number]),
        "key_hash_set": topic.keys.is_set,
        "misplaced_keys": topic.counters.misplaced_keys,
        "deduplicated": topic.deduplicated,
        "disk_bytes": topic.disk_bytes,
        "unsettled_bytes": topic.unsettled_bytes,
        "scheduled": topic.scheduled,
        "unread": topic.unread,
        "full": topic.is_full(),
        "limits": limits(&topic.limits),
        "damaged": damaged.collect::<Vec<_>>(),
        "depth": topic.depth(),
    })
}

pub fn limits(limits: &TopicLimits) -> Value {
    let limits = limits.effective();
    let mut shown = json!({
        "max_age_is_default": limits.has_default_limit(),
        "cleanup": limits.cleanup.name(),
    });
    let (retention_ms, max_age_ms) = (limits.guaranteed_retention_ms(), limits.age_limit_ms());
    let in_effect = TopicLimits { retention_ms, max_age_ms, ..limits };
    for setting in settings::ALL {
        shown[setting.name] = match ((setting.get)(&in_effect).or(setting.default), setting.unit) {
            (Some(position), Unit::Words(words)) => json!(words.get(position as usize)),
            (number, _) => json!(number),
        };
    }
    shown
}

pub fn rules(rules: &GroupRules) -> Value {
    json!({
        "lease_ms": rules.lease_ms,
        "max_attempts": rules.max_attempts,
        "backoff_ms": rules.backoff_ms,
        "ordered": rules.ordered,
        "paused": rules.paused,
        "shared": rules.is_shared(),
        "kafka": rules.is_kafka(),
        "max_backoff_ms": rules.max_backoff_ms,
        "max_age_ms": rules.max_age_ms,
    })
}

pub fn group(group: &GroupReport) -> Value {
    let sum = |of: fn(&ProgressReport) -> u64| group.partitions.iter().map(of).sum::<u64>();
    json!({
        "name": group.name,
        "topic": group.topic,
        "owner": group.owner,
        "state": group.state(),
        "lag": group.lag(),
        "backlog": group.backlog(),
        "in_flight": group.in_flight(),
        "waiting_retries": sum(|partition| partition.waiting_retries),
        "held_by_key": sum(|partition| partition.held),
        "retries": group.retries(),
        "capped": group.partitions.iter().any(|partition| partition.capped),
        "oldest_unsettled_ms": group.oldest_unsettled_ms(),
        "rules": rules(&group.rules),
        "members": group.holdings().map(member).collect::<Vec<_>>(),
    })
}

fn member((member, holding): (&MemberReport, Holding)) -> Value {
    json!({
        "member_id": member.id.0,
        "address": member.address,
        "partitions": holding.partitions,
        "credit": {
            "count": member.window.count,
            "bytes": member.window.bytes,
            "in_flight_count": holding.in_flight,
            "in_flight_bytes": holding.in_flight_bytes,
        },
    })
}

pub fn shard(shard: &ShardReport) -> Value {
    json!({
        "shard": shard.shard.0,
        "node_id": shard.node_id,
        "core": shard.core,
        "role": shard.role.name(),
        "stalled": shard.stalled,
        "lacks_room": shard.lacks_room,
        "commit_index": shard.commit_index,
        "produced": shard.produced,
        "followers": shard.followers,
        "sync_latency_us": shard.sync_latency.map(|[(_, p50), (_, p90), (_, p99)]| {
            json!({ "p50": p50, "p90": p90, "p99": p99 })
        }),
        "disk_bytes": shard.disk_bytes,
        "disk_free_bytes": shard.disk_free_bytes,
        "refusals": refusals(shard),
        "dedup": shard.dedup,
        "memory": {
            "pool_bytes": shard.memory.bytes,
            "used_bytes": BTreeMap::from_iter(shard.memory.uses()),
        },
    })
}

/// The count for each error code.
pub(super) fn refusals(shard: &ShardReport) -> BTreeMap<String, u64> {
    let mut refusals = BTreeMap::new();
    for &(error, count) in &shard.refusals {
        *refusals.entry(format!("{:#06x}", error_code(error).0)).or_default() += count;
    }
    refusals
}

/// The topics whose unsettled messages take the most disk, each with the group that is furthest
/// behind. The bytes are an estimate that assumes messages of equal size.
async fn pinned(report: &Report) -> Vec<Value> {
    let mut pins = BTreeSet::new();
    for topic in report.topics.iter().filter(|topic| topic.disk_bytes > 0) {
        let mut slowest = None;
        for group in &report.groups[report.groups_of(&topic.name)] {
            let lag = group.partitions.iter().map(|partition| partition.lag).sum::<u64>();
            slowest = slowest.max(Some((lag, &group.name)));
            glommio::yield_if_needed().await;
        }
        let unsettled = topic.depth().max(slowest.map_or(0, |(lag, _)| lag));
        let retained = |part: &PartitionReport| part.last_sequence + 1 - part.first_sequence;
        let share =
            unsettled as f64 / topic.partitions.iter().map(retained).sum::<u64>().max(1) as f64;
        let bytes = (topic.disk_bytes as f64 * share.min(1.0)) as u64;
        pins.extend((bytes > 0).then_some((bytes, &topic.name, slowest.map(|(_, name)| name))));
        if pins.len() > PINNED_MAX {
            pins.pop_first();
        }
        glommio::yield_if_needed().await;
    }
    let row = |(bytes, topic, group)| json!({ "topic": topic, "group": group, "bytes": bytes });
    pins.into_iter().rev().map(row).collect()
}
