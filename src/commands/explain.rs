//! `explain`: where a message stands with each group, and what holds a group back.

use mortarmq_shards::catalog::{Catalog, GroupKey, Topic};
use mortarmq_shards::cluster::{Reason, Tier};
use mortarmq_shards::model::{Ownership, Principal, RequestError};
use mortarmq_shards::partition::query::{Query, QueryAnswer, Stage, Standing};
use mortarmq_shards::queues::QueueName;
use mortarmq_shards::reports::{GroupReport, Holding, MemberReport, ProgressReport};
use serde_json::{Value, json};

use super::listing::ReportView;
use super::query::{mismatch, query};
use super::rejected::Outcome;
use super::replies;
use crate::auth::Grant;
use crate::listener::Port;

/// A row of JSON takes the memory of so many lines of a listing.
const ROW_WEIGHT: usize = 8;
use crate::observe::stats;

pub async fn message(port: &Port, topic: &str, partition: u16, sequence: u64) -> Outcome {
    let shows_failures = port.token().allows(Grant::Consume, topic);
    let (Topic { route, groups, .. }, catalog) = (port.topic(topic).await?, port.catalog().await);
    let _turn = port.begin_listing(ROW_WEIGHT * groups.size()).await;
    let answer = query(port, &route, partition, Query::Explain(sequence)).await?;
    let QueryAnswer::Standings(standings) = answer else { return Err(mismatch()) };
    let row = |(id, standing): &(_, Standing)| {
        let (topic, name) = catalog.group(*id)?;
        is_visible(&catalog, &port.token().principal, topic, name).then_some(())?;
        let mut row = stage(standing.stage);
        (row["group"], row["attempts"]) = (json!(name), json!(standing.attempts));
        if shows_failures && let Some(detail) = &standing.detail {
            row["failure"] = json!(String::from_utf8_lossy(detail));
        }
        Some(row)
    };
    let groups: Vec<_> = standings.iter().flatten().filter_map(row).collect();
    let mut reply = json!({ "exists": standings.is_some(), "groups": groups });
    if groups.len() < standings.iter().flatten().count() {
        reply["withheld"] = json!(true);
    }
    replies::reply(&reply)
}

/// A dead-letter subscription is named after the queue that it leads to, so it is visible only to
/// those who may see that queue.
fn is_visible(catalog: &Catalog, principal: &Principal, topic: &Topic, name: &str) -> bool {
    let (topic, group) = match QueueName::of_dlq_subscription(name) {
        Some(queue) => (catalog.named(&queue.topic).ok(), queue.group),
        None => (Some(topic), name.to_owned()),
    };
    let topic = topic.filter(|topic| principal.allows(Grant::See, &topic.route.name));
    let (key, topics) = match topic.filter(|topic| topic.groups.contains_key(&group)) {
        None => return principal.is_anonymous(),
        Some(topic) if topic.kafka_group(&group).is_some() => {
            let all = catalog.kafka_topics(&group);
            (GroupKey::kafka(&group), all.map(|(topic, _)| topic.route.name.clone()).collect())
        }
        Some(topic) => {
            (GroupKey::native(topic.route.topic, &group), vec![topic.route.name.clone()])
        }
    };
    principal.allows_group(&Ownership { group, owner: catalog.owners.get(&key).cloned(), topics })
}

fn stage(stage: Stage) -> Value {
    match stage {
        Stage::Waiting => json!({ "state": "waiting" }),
        Stage::Held(sequence) => json!({ "state": "held", "behind_sequence": sequence }),
        Stage::Leased(member, until_ms) => {
            json!({ "state": "leased", "member_id": member.0, "until_unix_ms": until_ms })
        }
        Stage::Retrying(at_ms) => json!({ "state": "retrying", "retry_unix_ms": at_ms }),
        Stage::DeadLettering => json!({ "state": "dead_lettering" }),
        Stage::Settling => json!({ "state": "settling" }),
        Stage::Acknowledged => json!({ "state": "acknowledged" }),
        Stage::DeadLettered => json!({ "state": "dead_lettered" }),
        Stage::Dropped => json!({ "state": "dropped" }),
        Stage::NotAddressed => json!({ "state": "not_addressed" }),
        Stage::Unread => json!({ "state": "not_addressed", "unread": true }),
    }
}

pub async fn groups(view: &ReportView) -> Outcome {
    let topic = view.topics().next().ok_or(RequestError::UnknownGroup)?;
    let row = |group: &GroupReport| {
        let full =
            "publishes are refused until more of the backlog is settled; see `topics describe`";
        let full =
            (topic.is_full() && group.backlog() > 0).then(|| ("topic_full", full.to_owned()));
        let holds = holds(group, view.health().tier)
            .into_iter()
            .chain(full)
            .chain(super::unread::notice(topic).map(|notice| ("unread", notice)))
            .map(|(reason, detail)| json!({ "reason": reason, "detail": detail }));
        let mut row = stats::group(group);
        row["holds"] = holds.collect();
        row
    };
    replies::table("groups", view.groups().map(row)).await
}

/// Each thing that keeps a group from its backlog, with what to do about it.
fn holds(group: &GroupReport, tier: Tier) -> Vec<(&'static str, String)> {
    let sum = |of: fn(&ProgressReport) -> u64| group.partitions.iter().map(of).sum::<u64>();
    let is_full = |(member, holding): &(&MemberReport, Holding)| {
        let (count, bytes) = (holding.in_flight, holding.in_flight_bytes);
        let largest_fits = bytes + bytes / count.max(1) <= member.window.bytes.into();
        count >= member.window.count.into() || !largest_fits
    };
    let full = group.holdings().filter(is_full).count() as u64;
    let no_quorum = matches!(tier, Tier::ReadOnly(Reason::NoQuorum | Reason::ShardStalled));
    let causes = [
        ("no_quorum", no_quorum, "ACKs cannot be made durable; see /healthz"),
        ("paused", group.rules.paused, "run `groups resume`"),
        ("no_members", group.members.is_empty(), "start a consumer"),
    ];
    let (held, retrying) = (sum(|row| row.held), sum(|row| row.waiting_retries));
    let capped = sum(|row| row.capped.into());
    let (moving, damaged) = (sum(|row| row.moving.into()), sum(|row| row.damaged.into()));
    let counts = [
        ("no_credit", full, "member(s) have a full window; settle deliveries, or widen it"),
        ("held_key", held, "message(s) wait for an earlier one of their key"),
        ("unsettled_cap", capped, "partition(s) deliver only retries until some are settled"),
        ("retrying", retrying, "message(s) wait to be delivered again"),
        ("rebalancing", moving, "partition(s) wait for their old owner to settle"),
        ("damaged", damaged, "partition(s) wait at a damaged message; see `corrupt` in the log"),
    ];
    let causes = causes.map(|(reason, holds, fix)| holds.then(|| (reason, fix.to_owned())));
    let counts = counts
        .map(|(reason, count, text)| (count > 0).then(|| (reason, format!("{count} {text}"))));
    causes.into_iter().chain(counts).flatten().collect()
}
