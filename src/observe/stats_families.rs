//! `/stats?format=prometheus`: the figures to alert on, as families named `mortarmq_stats_*`. The
//! names and labels must not change.

use glommio::yield_if_needed;
use mortarmq_shards::cluster::Role;
use mortarmq_shards::reports::{GroupReport, Report, ShardReport, TopicReport};

use super::chunks::ChunkedText;
use super::exposition::{Exposition, label};
use super::facts::NodeFacts;
use super::selection::StatsSelection;
use super::stats;

/// A name after the prefix, a help text, and how to get a sample.
type Family<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

#[rustfmt::skip]
const SHARDS: [Family<ShardReport>; 6] = [
    ("leader", "1 if this node leads the shard, and 0 if not.",
        |shard| flag(shard.role == Role::Leader)),
    ("shard_stalled", "1 while the shard does not answer.",
        |shard| flag(shard.stalled)),
    ("shard_disk_bytes", "The size of the shard's files.",
        |shard| count(shard.disk_bytes)),
    ("shard_produced_total", "Messages appended to the shard's partitions.",
        |shard| count(shard.produced)),
    ("dedup_bytes", "The memory that the shard needs to recognise retries.",
        |shard| count(shard.dedup.bytes)),
    ("dedup_disk_searches_total", "Searches of the disk, for retries that memory could not answer.",
        |shard| count(shard.dedup.disk_searches)),
];

#[rustfmt::skip]
const TOPICS: [Family<TopicReport>; 8] = [
    ("topic_disk_bytes", "The size of the topic's retained messages.",
        |topic| count(topic.disk_bytes)),
    ("topic_unsettled_bytes", "The size of the messages that some group has yet to pass.",
        |topic| count(topic.unsettled_bytes)),
    ("topic_quota_bytes", "The size of unsettled messages at which publishes are refused.",
        |topic| count(topic.limits.quota_bytes()?)),
    ("topic_depth", "The messages above the topic's ack floors.",
        |topic| count(topic.depth())),
    ("topic_unread", "Messages that wait for their first reader, since no group starts before them.",
        |topic| count(topic.unread)),
    ("topic_scheduled", "Messages that are not due yet.",
        |topic| count(topic.scheduled)),
    ("topic_produced_total", "Messages committed to the topic.",
        |topic| count(topic.counters.produced)),
    ("topic_damaged_ranges", "Runs of the topic's messages that this node cannot read.",
        |topic| count(topic.damaged.len() as u64)),
];

#[rustfmt::skip]
const GROUPS: [Family<GroupReport>; 6] = [
    ("group_backlog", "The messages that the group has not settled.",
        |group| count(group.backlog())),
    ("group_oldest_unsettled_seconds", "The age of the oldest of them, or 0 if there is none.",
        |group| Some(group.oldest_unsettled_ms().unwrap_or(0) as f64 / 1e3)),
    ("group_members", "The group's consumers: on this node, or on any if the cluster is spread.",
        |group| count(group.members.len() as u64)),
    ("group_in_flight", "Deliveries that the group's members hold unsettled.",
        |group| count(group.in_flight())),
    ("group_waiting_retries", "Messages that wait to be delivered again.",
        |group| count(group.partitions.iter().map(|partition| partition.waiting_retries).sum())),
    ("group_paused", "1 while the group is paused.",
        |group| flag(group.rules.paused)),
];

fn count(value: u64) -> Option<f64> {
    Some(value as f64)
}

fn flag(value: bool) -> Option<f64> {
    count(value.into())
}

pub async fn render(
    report: &Report,
    shards: &[ShardReport],
    selection: &StatsSelection,
    node: &NodeFacts,
) -> ChunkedText {
    let mut page = Exposition::new("mortarmq_stats_");
    if selection.has_shards() {
        add_node(&mut page, report, shards, node);
        let shards = selection.choose(shards);
        add_families(&mut page, &SHARDS, &shards, shard_label).await;
        add_shard_details(&mut page, &shards);
    }
    if selection.has_topics() {
        // A topic with a partition that has not reported would show less than it has.
        let topics: Vec<_> = report.topics.iter().filter(|topic| topic.ready).collect();
        add_families(&mut page, &TOPICS, &topics, |topic| label("topic", &topic.name)).await;
        let groups: Vec<_> = report.groups.iter().collect();
        let labels = |group: &GroupReport| {
            format!("{},{}", label("topic", &group.topic), label("group", &group.name))
        };
        add_families(&mut page, &GROUPS, &groups, labels).await;
    }
    page.text
}

fn shard_label(shard: &ShardReport) -> String {
    label("shard", &shard.shard.0.to_string())
}

async fn add_families<T>(
    page: &mut Exposition,
    families: &[Family<T>],
    all: &[&T],
    labels: fn(&T) -> String,
) {
    for (name, help, value) in families {
        page.open(name, help);
        for each in all {
            if let Some(value) = value(each) {
                page.sample(labels(each), value);
            }
            yield_if_needed().await;
        }
    }
}

fn add_node(page: &mut Exposition, report: &Report, shards: &[ShardReport], node: &NodeFacts) {
    let free_bytes = shards.iter().map(|shard| shard.disk_free_bytes).min();
    page.open("disk_free_bytes", "The free space for data_dir.");
    page.single(free_bytes);
    page.open("disk_used_ratio", "How full the disk is. At 1, publishes are refused.");
    page.single(free_bytes.map(|_| report.disk_used_ratio));
    let help = "When the certificate in use expires, in Unix time.";
    page.open("certificate_expiry_timestamp_seconds", help);
    page.single(node.certificate_expires_unix_s);
}

/// The families that have several samples for each shard.
fn add_shard_details(page: &mut Exposition, shards: &[&ShardReport]) {
    let labelled = || shards.iter().map(|shard| (shard_label(shard), shard));
    page.open("follower_lag_seconds", "How long the follower has been behind.");
    for (labels, shard) in labelled() {
        for follower in &shard.followers {
            let labels = format!("{labels},follower=\"{}\"", follower.node_id);
            page.sample(labels, follower.lag_ms as f64 / 1e3);
        }
    }
    page.open_as("summary", "sync_latency_seconds", "Durable writes. Quantiles cover a minute.");
    for (labels, shard) in labelled() {
        for (percent, us) in shard.sync_latency.into_iter().flatten() {
            let quantile = f64::from(percent) / 100.0;
            page.sample(format!("{labels},quantile=\"{quantile}\""), us as f64 / 1e6);
        }
        page.suffixed("_sum", &labels, shard.sync_totals.sum_us as f64 / 1e6);
        page.suffixed("_count", &labels, shard.sync_totals.count);
    }
    page.open("refusals_total", "Requests that the shard refused, by error code.");
    for (labels, shard) in labelled() {
        for (code, count) in stats::refusals(shard) {
            page.sample(format!("{labels},code=\"{code}\""), count);
        }
    }
}
