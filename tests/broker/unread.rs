//! Where a group starts settles nothing.

use serde_json::json;

use crate::rig::kafka::{self, Kafka};
use crate::rig::sqs::{self, Sqs};
use crate::rig::{Cluster, DAY_S, Node, lines, pass_time, until, with_clock};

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

    // Messages that only a deleted group had yet to read wait too.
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

#[test]
fn what_a_queue_that_is_made_again_starts_after_waits_for_a_later_group() {
    let mut node = start();
    let sqs = Sqs::new(&node);
    for _ in 0..2 {
        sqs.create("t", json!({}));
        sqs.delete_queue("t").unwrap();
    }
    sqs.create("t", json!({}));
    assert_eq!(sqs.counts("t"), [0; 3]);
    assert_eq!((node.metrics().tally("t"), unread(&node)), ([100, 0, 0, 0, 100], 100));
    pass_time(&mut node, 2 * DAY_S);
    assert_eq!(node.ok("sub t --group g --count 100").lines().count(), 100);
    assert_eq!(node.metrics().tally("t"), [100, 100, 0, 0, 0]);
}

#[test]
fn so_do_the_delayed_messages_that_it_passes_over() {
    let mut node = start();
    node.ok("sub t --group early --count 100");
    node.ok("groups delete early --topic t");
    node.ok("pub t soon --delay 1h");
    node.ok("pub t later --delay 3h");
    Sqs::new(&node).create("t", json!({}));
    Sqs::new(&node).delete_queue("t").unwrap();
    node.ok("pub t job");
    let come_due = |node: &mut Node, produced| {
        pass_time(node, 2 * 3600);
        until("it comes due", || node.metrics().tally("t")[0] == produced);
    };
    come_due(&mut node, 102);
    Sqs::new(&node).create("t", json!({}));
    come_due(&mut node, 103);
    let sqs = Sqs::new(&node);
    let jobs = sqs.receive("t", 30);
    assert_eq!(sqs::bodies(&jobs), "job");
    sqs.delete("t", &jobs[0]).unwrap();
    assert_eq!((node.metrics().tally("t"), unread(&node)), ([103, 101, 0, 0, 2], 2));
    assert!(node.ok("explain t --partition 0 --sequence 103").contains(COMMAND));

    sqs.delete_queue("t").unwrap();
    sqs.create("t", json!({}));
    pass_time(&mut node, 2 * DAY_S);
    until("the settled ones go", || {
        Kafka::connect(&node).list_offset("t", 0, kafka::EARLIEST) == Ok(101)
    });
    assert_eq!(node.ok("sub t --group g --count 1"), "soon\n");
    node.ok("groups delete g --topic t");
    assert_eq!(node.ok("topics purge t --unread"), "1\n");
    assert_eq!(node.metrics().tally("t"), [103, 102, 1, 0, 0]);
}

/// A node whose topic `t` has 25 messages in each of 4 partitions.
fn start_with_four_partitions() -> Node {
    let node = Node::start(&[kafka::LISTEN, "shards=2"]);
    node.ok("topics create t --partitions 4");
    for partition in 0..4 {
        Kafka::connect(&node).produce("t", partition, &["m"; 25]).unwrap();
    }
    node
}

/// A connection that has read these partitions from an offset on.
fn reader(node: &Node, partitions: std::ops::Range<i32>, from: i64) -> Kafka {
    let mut fetcher = Kafka::connect(node);
    for partition in partitions {
        fetcher.read("t", partition, from).unwrap();
    }
    fetcher
}

#[test]
fn a_kafka_group_that_began_at_the_end_holds_nothing_before_it_where_it_never_commits() {
    let mut node = start_with_four_partitions();
    let mut dashboard = reader(&node, 0..4, 25);
    Kafka::connect(&node).produce("t", 0, &["more"]).unwrap();
    dashboard.read("t", 0, 25).unwrap();
    Kafka::connect(&node).commit("k", "t", 0, 26).unwrap();
    node.restart();
    assert_eq!((node.metrics().tally("t"), unread(&node)), ([101, 0, 0, 0, 101], 100));
    assert_eq!(Kafka::connect(&node).committed("k", "t", 1), Ok(-1));
    node.ok("sub t --group g --count 101");
    assert_eq!(node.metrics().tally("t"), [101, 101, 0, 0, 0]);
}

#[test]
fn nor_does_it_in_a_spread_cluster() {
    let cluster = Cluster::start(&[kafka::LISTEN]);
    cluster.ok("cluster configure --leaders spread --replicas 3");
    cluster.settle();
    cluster.ok("topics create t --partitions 4");
    cluster.cli("pub t", lines(100, |number| number.to_string()).as_bytes()).ok();
    let mut fetchers: Vec<_> = cluster.nodes.iter().map(Kafka::connect).collect();
    for partition in 0..4 {
        until("its leader is fetched from", || {
            fetchers.iter_mut().any(|fetcher| fetcher.fetch("t", partition, 25).is_ok())
        });
    }
    let node = &cluster.nodes[cluster.leader()];
    Kafka::connect(node).commit("k", "t", 0, 25).unwrap();
    cluster.ok("sub t --group g --count 100");
    until("nothing is held", || node.json("/stats?topic=t")["topics"][0]["depth"] == 0);
}

#[test]
fn a_kafka_group_that_reads_from_the_start_holds_the_partitions_where_it_has_yet_to_commit() {
    // Its commit may be taken for the dashboard's, which has the same `client.id`.
    for (partitions, offset) in [(0..1, 10), (0..4, 25)] {
        let node = start_with_four_partitions();
        let _open = [reader(&node, 0..4, 25), reader(&node, partitions, 0)];
        Kafka::connect(&node).commit("k", "t", 0, offset).unwrap();
        node.ok("sub t --group g --count 100");
        assert_eq!(node.metrics().tally("t")[4], 100 - offset as u64);
    }
}
