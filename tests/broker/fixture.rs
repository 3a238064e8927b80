//! Data that a release stored opens, whole, in every later one.
//!
//! The scripts in `tests/fixtures` made the archives. None may ever be changed or removed.

use std::time::UNIX_EPOCH;

use mortarmq::protocol::*;

use serde_json::json;

use crate::rig::kafka::{self, Kafka};
use crate::rig::sqs::{self, Sqs, bodies};
use crate::rig::{
    Cluster, Node, extract, message, scratch, set_clock, until, until_some, with_clock,
};

#[test]
fn format_1_opens_with_its_messages_groups_retries_dead_letters_and_producers() {
    let mut node = Node::new(&[]);
    node.unpack("format-1");
    node.restart();
    has_the_work_of_format_1(&node);
}

pub fn has_the_work_of_format_1(node: &Node) {
    assert_eq!(node.metrics().tally("orders"), [12, 2, 0, 1, 9]);
    assert_eq!(node.ok("groups configure billing --topic orders"), "45000\t5\t1000\ttrue\tfalse\n");
    assert_eq!(node.ok("topics configure orders"), "-\t-\t1073741824\n");
    assert!(node.ok("dlq list orders").ends_with("\tbilling\tterminal\t1\ttrue\tk3\torder 3\n"));

    let mut wire = node.wire();
    let topic = wire.declare("orders", 1);
    assert!(
        matches!(wire.publish(message(topic, 7, 10, b"")), Ok(Published { sequence: 10, options, .. }) if options.deduplicated)
    );
    wire.stream("billing", topic);
    let got: Vec<_> = wire
        .drain(8)
        .iter()
        .map(|got| (String::from_utf8_lossy(&got.value[6..]).into_owned(), got.attempt))
        .collect();
    assert_eq!(
        got,
        [("4", 2), ("6", 1), ("7", 1), ("8", 1), ("9", 1), ("10", 1), ("3", 1), ("11", 1)]
            .map(|(n, attempt)| (n.to_owned(), attempt))
    );
    assert_eq!(node.ok("sub kept --group g --count 1"), "repacked\n");
}

/// `tests/fixtures/write-level-2.sh` made the archive.
#[test]
fn the_data_of_format_2_opens_whole() {
    let mut node = Node::new(&["retention_ms=3000000000000", "dedup_retention_ms=3000000000000"]);
    node.unpack("format-2");
    node.restart();
    assert!(node.ok("cluster configure").starts_with("all\tspread\t2\t"));
    has_the_work_of_format_2(&node);
}

pub fn has_the_work_of_format_2(node: &Node) {
    let kept = &node.json("/stats?topic=kept")["topics"][0];
    // The scheduled one has fallen due, if this runs a year after the archive was made.
    assert_eq!(kept["scheduled"].as_u64().unwrap() + kept["produced"].as_u64().unwrap(), 3);
    assert!(node.ok("pub kept again --dedup-id once --json").contains(r#""deduplicated":true"#));
    assert_eq!(node.ok("sub table --group g --count 3"), "3\n\n5\n");
    until("all are counted", || node.metrics().tally("table") == [5, 3, 2, 0, 0]);
    assert!(node.ok("groups list").contains("\tjobs\t"));
    has_the_work_of_format_1(node);
}

/// The stopped nodes that `tests/fixtures/write-cluster-2.sh` wrote, with their clocks at that
/// time.
pub fn cluster_of_format_2() -> Cluster {
    let (mut cluster, dir) = (Cluster::new(3, &[kafka::LISTEN, sqs::LISTEN]), scratch());
    extract("cluster-2", dir.path());
    let written_at = std::fs::read_to_string(dir.path().join("written_at")).unwrap();
    let age_s =
        UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 - written_at.trim().parse::<i64>().unwrap();
    for (id, node) in (1..).zip(&mut cluster.nodes) {
        std::fs::rename(dir.path().join(format!("{id}/data")), node.data_dir()).unwrap();
        std::fs::copy(dir.path().join("peek"), node.dir.path().join("peek")).unwrap();
        with_clock(node);
        set_clock(node, -age_s);
    }
    cluster
}

pub fn has_the_work_of_cluster_2(cluster: &Cluster, node: &Node) {
    assert!(cluster.ok("cluster configure").starts_with("all\tspread\t2\t"));
    let mut shown = String::new();
    for topic in cluster.ok("topics list").lines().map(|row| row.split('\t').next().unwrap()) {
        for row in cluster.ok(&format!("peek {topic}")).lines() {
            let [partition, sequence, _time, rest] = row.splitn(4, '\t').collect::<Vec<_>>()[..]
            else {
                panic!("{row}")
            };
            shown += &format!("{topic}\t{partition}\t{sequence}\t{rest}\n");
        }
    }
    assert_eq!(shown, std::fs::read_to_string(node.dir.path().join("peek")).unwrap());
    for kind in ["saved", "logged"] {
        has_native_work(cluster, &format!("orders-{kind}"));
        has_queues(&Sqs::new(node), kind);
        let (group, topic) = (format!("readers-{kind}"), format!("events-{kind}"));
        let running = || cluster.nodes.iter().filter(|node| node.is_running());
        let committed =
            || running().find_map(|node| Kafka::connect(node).committed(&group, &topic, 0).ok());
        assert_eq!(until_some("the coordinator answers", committed), 2);
    }
}

fn has_native_work(cluster: &Cluster, topic: &str) {
    let ok = |command: &str| cluster.ok(&command.replace("TOPIC", topic));
    assert_eq!(ok("topics configure TOPIC"), "2592000000\t7776000000\t1073741824\n");
    assert_eq!(ok("groups configure billing --topic TOPIC"), "45000\t1\t1000\tfalse\tfalse\n");
    assert_eq!(ok("groups configure audit --topic TOPIC"), "30000\t5\t3600000\ttrue\ttrue\n");
    assert_eq!(ok("groups list --topic TOPIC").lines().count(), 2);
    assert!(ok("explain TOPIC --sequence 1 --json").contains("later"));
    let letters = ok("dlq list TOPIC --json");
    assert_eq!(letters.matches(r#""detail":"declined""#).count(), 2, "{letters}");
    assert_eq!(ok("dlq redrive TOPIC --dry-run"), "1\t1\t0\n");
    assert!(ok("scheduled list TOPIC").ends_with("\tfar off\n"));
    assert_eq!(ok("scheduled list TOPIC").lines().count(), 1);
    assert_eq!(ok("pub TOPIC again --dedup-id once"), "0\t5\n");
    assert_eq!(ok("sub TOPIC --group billing --count 3"), "order 4\norder 5\norder 2\n");
}

fn has_queues(sqs: &Sqs, kind: &str) {
    let [jobs, failed, purged] = ["jobs", "failed", "purged"].map(|name| format!("{name}-{kind}"));
    assert_eq!(sqs.call("ListQueueTags", &jobs, json!({})).unwrap()["Tags"]["team"], "shop");
    assert!(sqs.attributes(&jobs)["RedrivePolicy"].as_str().unwrap().contains(&failed));
    let waiting = sqs::messages(sqs.call(
        "ReceiveMessage",
        &jobs,
        json!({ "MessageAttributeNames": ["All"] }),
    ));
    assert_eq!(bodies(&waiting), "waits");
    assert_eq!(waiting[0]["MessageAttributes"]["size"]["DataType"], "Number");
    assert_eq!(bodies(&sqs.receive(&failed, 30)), "fails");
    assert_eq!(sqs.counts(&purged), [0, 0, 0]);
    let steps = format!("steps-{kind}.fifo");
    let again =
        json!({ "MessageBody": "again", "MessageGroupId": "h", "MessageDeduplicationId": "d" });
    sqs.call("SendMessage", &steps, again).unwrap();
    assert_eq!(bodies(&sqs.receive(&steps, 30)), "step");
}

#[test]
fn a_spread_cluster_of_format_2_opens_whole() {
    let mut cluster = cluster_of_format_2();
    cluster.heal();
    // The second start reads all of it from checkpoints of the new format.
    cluster.nodes.iter_mut().for_each(Node::stop);
    cluster.heal();
    has_the_work_of_cluster_2(&cluster, &cluster.nodes[0]);
}
