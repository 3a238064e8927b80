//! A redriven copy reaches only the group that failed it.

use mortarmq::protocol::{NackOptions, NackReason};

use crate::rig::{Kafka, Node, kafka, until};

/// A topic that ends in a copy of `ship`, at offset 2, for the group `billing`.
fn redriven() -> Node {
    let node = Node::start(&[kafka::LISTEN]);
    node.ok("topics create orders --partitions 1");
    node.ok("groups create billing --topic orders");
    node.ok("groups configure billing --topic orders --max-attempts 1");
    node.ok("pub orders ship --key 17");
    node.ok("pub orders cancel --key 17");
    let mut wire = node.wire();
    let topic = wire.declare("orders", 0);
    let member = wire.stream("billing", topic);
    let got = wire.take(2);
    wire.all_ok([got[0].nack(NackReason::Retry, NackOptions::NONE)]);
    wire.ack([&got[1]]);
    wire.leave(member);
    until("it is redriven", || node.ok("dlq redrive orders").starts_with('1'));
    node
}

#[test]
fn kafkas_readers_pass_over_a_copy_to_the_end_of_the_partition() {
    let mut node = redriven();
    for _ in ["as it is written", "from the disk"] {
        let mut kafka = Kafka::connect(&node);
        assert_eq!(kafka.values("orders", 0), ["ship", "cancel"]);
        let rest = kafka.fetch("orders", 0, 2).unwrap();
        assert_eq!((rest.messages.len(), rest.next_offset, rest.high_watermark), (0, 3, 3));
        node.stop();
        node.restart();
    }
    let mut kafka = Kafka::connect(&node);
    kafka.produce("orders", 0, &["next"]).unwrap();
    assert_eq!(kafka.values("orders", 0), ["ship", "cancel", "next"]);
    assert_eq!(node.ok("sub orders --group billing --count 2"), "ship\nnext\n");
}

#[test]
fn a_copy_is_no_lag_of_a_kafka_group_and_no_answer_to_a_time() {
    let node = redriven();
    let mut kafka = Kafka::connect(&node);
    let copy: serde_json::Value =
        serde_json::from_str(node.ok("peek orders --json").lines().last().unwrap()).unwrap();
    let copied_ms = copy["appended_unix_us"].as_i64().unwrap() / 1000;
    assert_eq!(kafka.list_offset("orders", 0, copied_ms), Ok(-1));
    let figures = || node.json("/stats?topic=orders&group=reports")["groups"][0].clone();
    kafka.commit("reports", "orders", 0, 1).unwrap();
    assert_eq!(figures()["backlog"], 1);
    kafka.commit("reports", "orders", 0, 2).unwrap();
    assert_eq!((&figures()["backlog"], &figures()["lag"]), (&0.into(), &0.into()));
}

#[test]
fn a_copy_supersedes_nothing_when_its_topic_is_compacted_later() {
    let node = redriven();
    assert_eq!(node.ok("sub orders --group billing --count 1"), "ship\n");
    node.ok("topics configure orders --compact --max-compaction-lag 1ms");
    until("it is compacted", || node.ok("peek orders").lines().count() == 1);
    assert_eq!(Kafka::connect(&node).values("orders", 0), ["cancel"]);
}
