//! `/metrics`: the registry of the 15 families, and their text exposition.

use std::collections::BTreeMap;
use std::fmt::Write;

use mortarmq_shards::report::{GroupReport, PartitionReport, Report, TopicReport};

use super::commands::NodeFacts;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Where a family's samples come from, which also fixes its labels.
enum Source {
    Node(fn(&NodeFacts, &Report) -> Option<u64>),
    Topic(fn(&TopicReport) -> u64),
    Partition(fn(&PartitionReport) -> u64),
    /// With how to merge series whose labels collide. All others are summed.
    Group(fn(&GroupReport) -> u64, fn(u64, u64) -> u64),
    Latency,
}

use Source::{Group, Latency, Node, Partition, Topic};

const SUM: fn(u64, u64) -> u64 = u64::saturating_add;

/// Each family's name after `mortarmq_`, its type, its help and its source.
#[rustfmt::skip]
const REGISTRY: [(&str, &str, &str, Source); 15] = [
    ("broker_uptime_seconds", "gauge", "Seconds since this process started.",
        Node(|node, _| Some(node.uptime_s))),
    ("connections", "gauge", "Client connections that are open now.",
        Node(|node, _| Some(node.connections))),
    ("leader_epoch", "gauge", "The term of the catalog's leader. It never falls.",
        Node(|node, report| report.current.then_some(node.health.leader_epoch))),
    ("quorum_state", "gauge", "The health tier: 0 healthy, 1 soft, 2 read_only.",
        Node(|node, _| Some(node.health.tier.quorum_state().into()))),
    ("topic_messages_produced_total", "counter", "Messages committed to the topic.",
        Topic(|topic| topic.counters.produced)),
    ("topic_messages_delivered_total", "counter", "Messages below the ack floor that were acknowledged.",
        Topic(|topic| topic.counters.delivered)),
    ("topic_messages_dropped_total", "counter", "Messages below the ack floor that were given up without a copy.",
        Topic(|topic| topic.counters.dropped)),
    ("topic_messages_dlq_total", "counter", "Messages below the ack floor that some group dead-lettered.",
        Topic(|topic| topic.counters.dlq)),
    ("topic_bytes_total", "counter", "Bytes of the topic's records as stored, without block padding.",
        Topic(|topic| topic.counters.bytes)),
    ("partition_depth", "gauge", "The partition's last sequence, less its ack floor.",
        Partition(|partition| partition.last_seq - partition.ack_floor)),
    ("partition_last_seq", "gauge", "The partition's highest committed sequence. It never falls.",
        Partition(|partition| partition.last_seq)),
    ("group_lag", "gauge", "How far the group's floor is behind in its worst partition.",
        Group(GroupReport::lag, u64::max)),
    ("group_in_flight", "gauge", "Deliveries that the group's members hold unsettled.",
        Group(GroupReport::in_flight, SUM)),
    ("group_retries_total", "counter", "Redeliveries to the group by this node.",
        Group(GroupReport::retries, SUM)),
    ("e2e_latency_ms", "gauge", "Milliseconds from append to ACK, over the last minute.",
        Latency),
];

/// The first layer: nothing but identifier characters reaches a label.
fn sanitize(name: &str) -> String {
    name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}

/// The second layer, which holds even if the first is ever loosened.
fn escape_label(value: &str) -> String {
    escape_help(value).replace('"', "\\\"")
}

fn escape_help(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", escape_label(&sanitize(value)))
}

/// Renders a scrape, and waits for `pause` often enough not to hold up its executor.
pub(super) async fn render<F: Future>(
    report: &Report,
    node: &NodeFacts,
    pause: impl Fn() -> F,
) -> String {
    // A topic with a partition that has not reported would show less than it has.
    let topics = || report.topics.iter().filter(|topic| topic.ready);
    let mut text = String::new();
    for (name, kind, help, source) in &REGISTRY {
        let mut series: BTreeMap<(String, Option<u16>), u64> = BTreeMap::new();
        let mut add = |labels: String, partition, value, merge: fn(u64, u64) -> u64| {
            series
                .entry((labels, partition))
                .and_modify(|old| *old = merge(*old, value))
                .or_insert(value);
        };
        _ = writeln!(
            text,
            "# HELP mortarmq_{name} {}\n# TYPE mortarmq_{name} {kind}",
            escape_help(help)
        );
        match source {
            Node(value) => value(node, report)
                .into_iter()
                .for_each(|value| _ = writeln!(text, "mortarmq_{name} {value}")),
            Topic(value) => {
                topics().for_each(|topic| add(label("topic", &topic.name), None, value(topic), SUM))
            }
            Partition(value) => {
                for topic in topics() {
                    let labels = label("topic", &topic.name);
                    topic
                        .partitions
                        .iter()
                        .for_each(|each| add(labels.clone(), Some(each.number), value(each), SUM));
                    pause().await;
                }
            }
            Group(value, merge) => {
                for group in &report.groups {
                    add(
                        format!("{},{}", label("topic", &group.topic), label("group", &group.name)),
                        None,
                        value(group),
                        *merge,
                    );
                    pause().await;
                }
            }
            Latency => {
                let quantiles = report
                    .e2e_latency
                    .map(|q| [("p50", q.p50_us), ("p90", q.p90_us), ("p99", q.p99_us)]);
                for (quantile, us) in quantiles.into_iter().flatten() {
                    _ = writeln!(
                        text,
                        "mortarmq_{name}{{{}}} {}",
                        label("quantile", quantile),
                        us as f64 / 1000.0
                    );
                }
            }
        }
        for ((labels, partition), value) in series {
            let partition =
                partition.map_or(String::new(), |number| format!(",partition=\"{number}\""));
            _ = writeln!(text, "mortarmq_{name}{{{labels}{partition}}} {value}");
            pause().await;
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::samples::{NODE, group, report, topic};

    fn text(report: &Report) -> String {
        futures_lite::future::block_on(render(report, &NODE, || async {}))
    }

    #[test]
    fn colliding_labels_merge_into_one_series() {
        let groups = vec![group("a.b", "g\"é", 5), group("a_b", "g__", 9)];
        let text = text(&report(vec![topic("a.b", 1), topic("a_b", 3)], groups));
        for line in [
            "mortarmq_topic_messages_produced_total{topic=\"a_b\"} 60",
            "mortarmq_partition_depth{topic=\"a_b\",partition=\"1\"} 12",
            "mortarmq_group_lag{topic=\"a_b\",group=\"g__\"} 9",
            "mortarmq_group_in_flight{topic=\"a_b\",group=\"g__\"} 4",
        ] {
            let series = line.split(' ').next().unwrap();
            assert_eq!(
                text.lines().filter(|found| found.starts_with(series)).collect::<Vec<_>>(),
                [line]
            );
        }
    }

    #[test]
    fn a_recovering_node_lists_every_family_but_no_epoch() {
        let text = text(&Report { current: false, ..report(vec![], vec![]) });
        assert_eq!(text.matches("# TYPE ").count(), 15);
        assert!(!text.contains("\nmortarmq_leader_epoch"));
    }

    #[test]
    fn the_second_layer_escapes_what_the_format_reserves() {
        assert_eq!(escape_label("a\\b\"c\nd"), r#"a\\b\"c\nd"#);
        assert_eq!(escape_help("a\\b\"c\nd"), r#"a\\b"c\nd"#);
    }
}
