//! `/metrics`: the registry of the 15 families, and their text exposition.

use std::collections::BTreeMap;

use glommio::yield_if_needed;
use mortarmq_shards::reports::{GroupReport, PartitionReport, Report, TopicReport};

use super::chunks::ChunkedText;
use super::exposition::{self, Exposition};
use super::facts::NodeFacts;

/// Where a family's samples come from, which also fixes its labels.
enum FamilySource {
    Node(fn(&NodeFacts, &Report) -> Option<u64>),
    Topic(fn(&TopicReport) -> u64),
    Partition(fn(&PartitionReport) -> u64),
    /// The second function merges groups whose labels collide. Topics and partitions are summed.
    Group(fn(&GroupReport) -> u64, fn(u64, u64) -> u64),
    Latency,
}

use FamilySource::{Group, Latency, Node, Partition, Topic};

const SUM: fn(u64, u64) -> u64 = u64::saturating_add;

/// Each family's name after `mortarmq_`, its help and its source.
#[rustfmt::skip]
const REGISTRY: [(&str, &str, FamilySource); 15] = [
    ("broker_uptime_seconds", "Seconds since this process started.",
        Node(|node, _| Some(node.uptime_s))),
    ("connections", "Client connections that are open now.",
        Node(|node, _| Some(node.connections))),
    ("leader_epoch", "The term of the catalog's leader. It never falls.",
        Node(|node, report| Some(node.health.leader_epoch).filter(|epoch| report.current && *epoch > 0))),
    ("quorum_state", "The health tier: 0 healthy, 1 soft, 2 read_only.",
        Node(|node, _| Some(node.health.tier.quorum_state().into()))),
    ("topic_messages_produced_total", "Messages committed to the topic.",
        Topic(|topic| topic.counters.produced)),
    ("topic_messages_delivered_total", "Messages below the ack floor that were acknowledged.",
        Topic(|topic| topic.counters.delivered)),
    ("topic_messages_dropped_total", "Messages below the ack floor that were given up without a copy.",
        Topic(|topic| topic.counters.dropped)),
    ("topic_messages_dlq_total", "Messages below the ack floor that some group dead-lettered.",
        Topic(|topic| topic.counters.dlq)),
    ("topic_bytes_total", "Bytes of the topic's records as stored, without block padding.",
        Topic(|topic| topic.counters.bytes)),
    ("partition_depth", "The partition's last sequence, less its ack floor.",
        Partition(PartitionReport::depth)),
    ("partition_last_seq", "The partition's highest committed sequence. It never falls.",
        Partition(|partition| partition.last_sequence)),
    ("group_lag", "How far the group's floor is behind in its worst partition.",
        Group(GroupReport::lag, u64::max)),
    ("group_in_flight", "Deliveries that the group's members hold unsettled.",
        Group(GroupReport::in_flight, SUM)),
    ("group_retries_total", "Redeliveries to the group by this node, or by any if the cluster is spread.",
        Group(GroupReport::retries, SUM)),
    ("e2e_latency_ms", "Milliseconds from append to ACK, over the last minute.",
        Latency),
];

/// Replaces all but identifier characters, so that a name cannot break out of its label.
fn sanitize(name: &str) -> String {
    name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}

fn label(name: &str, value: &str) -> String {
    exposition::label(name, &sanitize(value))
}

/// Sorts things by their labels. Those whose labels collide end up together.
async fn by_labels<'a, T: 'a>(
    all: impl Iterator<Item = &'a T>,
    labels: impl Fn(&T) -> String,
) -> BTreeMap<String, Vec<&'a T>> {
    let mut series: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for each in all {
        series.entry(labels(each)).or_default().push(each);
        yield_if_needed().await;
    }
    series
}

/// Renders a scrape, and yields often enough not to hold up its executor.
pub async fn render(report: &Report, node: &NodeFacts) -> ChunkedText {
    // A topic with a partition that has not reported would show less than it has.
    let ready = report.topics.iter().filter(|topic| topic.ready);
    let topics = by_labels(ready, |topic| label("topic", &topic.name)).await;
    let labels = |group: &GroupReport| {
        format!("{},{}", label("topic", &group.topic), label("group", &group.name))
    };
    let groups = by_labels(report.groups.iter(), labels).await;
    let mut page = Exposition::new("mortarmq_");
    for (name, help, source) in &REGISTRY {
        page.open(name, help);
        match source {
            Node(value) => page.single(value(node, report)),
            Topic(value) => {
                for (labels, topics) in &topics {
                    page.sample(labels, topics.iter().map(|topic| value(topic)).fold(0, SUM));
                    yield_if_needed().await;
                }
            }
            Partition(value) => {
                for (labels, topics) in &topics {
                    for (number, sum) in merge_partitions(topics, *value).iter().enumerate() {
                        page.sample(format_args!("{labels},partition=\"{number}\""), sum);
                        yield_if_needed().await;
                    }
                }
            }
            Group(value, merge) => {
                for (labels, groups) in &groups {
                    page.sample(labels, groups.iter().map(|group| value(group)).fold(0, merge));
                    yield_if_needed().await;
                }
            }
            Latency => {
                for (percent, us) in report.e2e_latency.into_iter().flatten() {
                    page.sample(format_args!("quantile=\"p{percent}\""), us as f64 / 1000.0);
                }
            }
        }
    }
    // Freeing this many labels in one step would take as long as several publishes.
    for _ in topics.into_keys().chain(groups.into_keys()) {
        yield_if_needed().await;
    }
    page.text
}

/// The sum over these topics for each partition number.
fn merge_partitions(topics: &[&TopicReport], value: fn(&PartitionReport) -> u64) -> Vec<u64> {
    let mut sums = vec![0; topics.iter().map(|topic| topic.partitions.len()).max().unwrap_or(0)];
    for partition in topics.iter().flat_map(|topic| &topic.partitions) {
        let sum = &mut sums[usize::from(partition.number)];
        *sum = SUM(*sum, value(partition));
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::fixtures::{NODE, group, report, topic};

    fn text(report: &Report) -> String {
        let text = futures_lite::future::block_on(render(report, &NODE));
        String::from_utf8(text.into_chunks().concat()).unwrap()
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
                text.lines().filter(|line| line.starts_with(series)).collect::<Vec<_>>(),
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
}
