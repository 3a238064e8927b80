//! `/stats?format=prometheus`: the figures to alert on, as families named `mortarmq_stats_*`. The
//! names and labels must not change.

use std::fmt::Write;

use glommio::yield_if_needed;
use mortarmq_shards::cluster::Role;
use mortarmq_shards::reports::{GroupReport, Report, ShardReport, TopicReport};

use super::chunks::Chunks;
use super::exposition::{describe, label};
use super::facts::NodeFacts;
use super::selection::Selection;
use super::stats;

/// A name after the prefix, a help text, and how to get a sample. A name that ends in `_total` is a
/// counter's.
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
        |topic| count(stats::depth(topic))),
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
    selection: &Selection,
    node: &NodeFacts,
) -> Chunks {
    let mut page = MetricsText::default();
    if selection.has_shards() {
        page.node(report, shards, node);
        let shards = selection.choose(shards);
        page.families(&SHARDS, &shards, shard_label).await;
        page.followers(&shards);
        page.syncs(&shards);
        page.refusals(&shards);
    }
    if selection.has_topics() {
        // A topic with a partition that has not reported would show less than it has.
        let topics: Vec<_> = report.topics.iter().filter(|topic| topic.ready).collect();
        page.families(&TOPICS, &topics, |topic| label("topic", &topic.name)).await;
        let groups: Vec<_> = report.groups.iter().collect();
        let labels = |group: &GroupReport| {
            format!("{},{}", label("topic", &group.topic), label("group", &group.name))
        };
        page.families(&GROUPS, &groups, labels).await;
    }
    page.text
}

fn shard_label(shard: &ShardReport) -> String {
    label("shard", &shard.shard.0.to_string())
}

#[derive(Default)]
struct MetricsText {
    text: Chunks,
    /// The name of the family that is being written.
    family: String,
}

impl MetricsText {
    fn open(&mut self, name: &str, kind: &str, help: &str) {
        self.family = format!("mortarmq_stats_{name}");
        describe(&mut self.text, &self.family, kind, help);
    }

    fn sample(&mut self, labels: &str, value: f64) {
        _ = writeln!(self.text, "{}{{{labels}}} {value}", self.family);
    }

    async fn families<T>(&mut self, families: &[Family<T>], all: &[&T], labels: fn(&T) -> String) {
        for (name, help, value) in families {
            self.open(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            for each in all {
                if let Some(value) = value(each) {
                    self.sample(&labels(each), value);
                }
                yield_if_needed().await;
            }
        }
    }

    fn node(&mut self, report: &Report, shards: &[ShardReport], node: &NodeFacts) {
        let free_bytes = shards.iter().map(|shard| shard.disk_free_bytes).min();
        for (name, help, value) in [
            ("disk_free_bytes", "The free space for data_dir.", free_bytes.and_then(count)),
            (
                "disk_used_ratio",
                "How full the disk is. At 1, publishes are refused.",
                free_bytes.map(|_| report.disk_used_ratio),
            ),
            (
                "certificate_expiry_timestamp_seconds",
                "When the certificate in use expires, in Unix time.",
                node.certificate_expires_unix_s.map(|unix_s| unix_s as f64),
            ),
        ] {
            self.open(name, "gauge", help);
            if let Some(value) = value {
                _ = writeln!(self.text, "{} {value}", self.family);
            }
        }
    }

    fn followers(&mut self, shards: &[&ShardReport]) {
        self.open("follower_lag_seconds", "gauge", "How long the follower has been behind.");
        for shard in shards {
            for follower in &shard.followers {
                let labels = format!("{},follower=\"{}\"", shard_label(shard), follower.node_id);
                self.sample(&labels, follower.lag_ms as f64 / 1e3);
            }
        }
    }

    fn syncs(&mut self, shards: &[&ShardReport]) {
        self.open("sync_latency_seconds", "summary", "Durable writes. Quantiles cover a minute.");
        for shard in shards {
            let labels = shard_label(shard);
            let quantiles = shard.sync_latency.map(|q| [q.p50_us, q.p90_us, q.p99_us]);
            for (quantile, us) in [0.5, 0.9, 0.99].into_iter().zip(quantiles.into_iter().flatten())
            {
                self.sample(&format!("{labels},quantile=\"{quantile}\""), us as f64 / 1e6);
            }
            let (name, totals) = (&self.family, shard.sync_totals);
            _ = writeln!(self.text, "{name}_sum{{{labels}}} {}", totals.sum_us as f64 / 1e6);
            _ = writeln!(self.text, "{name}_count{{{labels}}} {}", totals.count);
        }
    }

    fn refusals(&mut self, shards: &[&ShardReport]) {
        self.open("refusals_total", "counter", "Requests that the shard refused, by error code.");
        for shard in shards {
            for (code, count) in stats::refusals(shard) {
                self.sample(&format!("{},code=\"{code}\"", shard_label(shard)), count as f64);
            }
        }
    }
}
