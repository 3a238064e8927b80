//! Where a group starts settles nothing.

use serde_json::json;

use crate::rig::kafka::{self, Kafka};
use crate::rig::sqs::{self, Sqs};
use crate::rig::{DAY_S, Node, lines, pass_time, until, with_clock};

const COMMAND: &str = "`mortarmq topics purge t --unread`";

/// A node whose topic `t` has 100 messages in one partition.
fn start() -> Node {
    let mut node = Node::new(&[kafka::LISTEN, sqs::LISTEN]);
    with_clock(&mut node);
    node.restart();
    node.ok("topics create t --partitions 1");
    node.cli("pub t", lines(100, |number| number.to_string()).as_bytes()).ok();
    node
}

fn unread(node: &Node) -> u64 {
    node.json("/stats?topic=t")["topics"][0]["unread"].as_u64().unwrap()
}

/// As a consumer of the group, reads from an offset to the end, and commits.
fn consume(node: &Node, group: &str, from: i64) {
    let mut fetcher = Kafka::connect(node);
    let end = from + fetcher.read("t", 0, from).unwrap().len() as i64;
    Kafka::connect(node).commit(group, "t", 0, end).unwrap();
}

#[test]
fn what_a_kafka_group_starts_after_waits_for_a_later_queue_or_group() {
    let mut node = start();
    let mut dashboard = Kafka::connect(&node);
    assert_eq!(dashboard.values("t", 0).len(), 100);
    node.ok("pub t more");
    assert_eq!(dashboard.read("t", 0, 100).unwrap().len(), 1);
    consume(&node, "k", 100);
    assert_eq!((node.metrics().tally("t"), unread(&node)), ([101, 0, 0, 0, 101], 100));
    for command in ["topics describe t", "explain t", "explain t --partition 0 --sequence 100"] {
        assert!(node.ok(command).contains(COMMAND), "{command}");
    }
    assert!(!node.ok("explain t --partition 0 --sequence 101").contains(COMMAND));

    pass_time(&mut node, 2 * DAY_S);
    let sqs = Sqs::new(&node);
    sqs.create("t", json!({}));
    assert_eq!((sqs.counts("t")[0], unread(&node)), (101, 0));
    assert_eq!(node.ok("sub t --group g --count 101").lines().count(), 101);
}

#[test]
fn a_kafka_group_that_reads_them_settles_them() {
    let node = start();
    consume(&node, "late", 100);
    consume(&node, "early", 0);
    assert_eq!((node.metrics().tally("t"), unread(&node)), ([100, 100, 0, 0, 0], 0));
}

#[test]
fn so_does_one_that_goes_back_for_them() {
    let node = start();
    let mut client = Kafka::connect(&node);
    for from in [100, 0] {
        client.read("t", 0, from).unwrap();
        client.commit("k", "t", 0, 100).unwrap();
        assert_eq!(unread(&node), from as u64);
    }
    assert_eq!(node.metrics().tally("t"), [100, 100, 0, 0, 0]);
}

#[test]
fn a_commit_delivers_nothing_that_nobody_was_sent() {
    let mut node = start();
    Kafka::connect(&node).commit("k", "t", 0, 10).unwrap();
    assert_eq!((node.metrics().tally("t"), unread(&node)), ([100, 0, 0, 0, 100], 10));
    node.ok("topics purge t --unread");
    // To move a group that has begun is a seek.
    Kafka::connect(&node).commit("k", "t", 0, 50).unwrap();
    node.restart();
    Kafka::connect(&node).commit("k", "t", 0, 60).unwrap();
    consume(&node, "k", 60);
    assert_eq!(node.metrics().tally("t"), [100, 40, 60, 0, 0]);
}

#[test]
fn an_operator_or_a_limit_drops_what_a_native_group_starts_after() {
    let node = start();
    node.cli("groups create g --topic t --from latest", b"").warns(COMMAND);
    node.cli("pub t", b"read\nowed\n").ok();
    assert_eq!(node.ok("sub t --group g --count 1"), "read\n");
    assert_eq!(node.metrics().tally("t"), [102, 0, 0, 0, 102]);
    assert_eq!(node.ok("topics purge t --unread"), "100\n");
    assert_eq!(node.metrics().tally("t"), [102, 1, 100, 0, 1]);

    // What only a deleted group was owed waits too.
    node.ok("groups create h --topic t --from latest");
    node.ok("groups delete g --topic t");
    assert_eq!((node.metrics().tally("t"), unread(&node)), ([102, 1, 100, 0, 1], 1));
    node.ok("topics configure t --max-age 1ms");
    until("the limit acts", || node.metrics().tally("t") == [102, 1, 101, 0, 0]);
}

#[test]
fn a_partition_in_which_a_kafka_group_has_no_commit_waits_too() {
    let node = Node::start(&[kafka::LISTEN]);
    node.ok("topics create t --partitions 2");
    let mut client = Kafka::connect(&node);
    for partition in 0..2 {
        client.produce("t", partition, &["a", "b"]).unwrap();
    }
    consume(&node, "k", 2);
    assert_eq!(node.ok("topics purge t --unread"), "4\n");
    assert_eq!(node.metrics().tally("t"), [4, 0, 4, 0, 0]);
}
