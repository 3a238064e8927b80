//! A message that is sent again is stored once, and keeps its order.

use mortarmq::protocol::*;

use crate::rig::kafka::{LISTEN, Producer, batch};
use crate::rig::{DAY_S, Kafka, Node, message, pass_time, until, with_clock};

fn later(publish: Publish<'_>, delay_ms: u64) -> Publish<'_> {
    Publish { options: publish.options.delay_ms(delay_ms), ..publish }
}

#[test]
fn pipelined_messages_with_mixed_delays_are_stored_once_through_a_restart() {
    let mut node = Node::start(&[]);
    let topic = node.wire().declare("t", 1);
    let jobs = [(1, b"1", 100), (2, b"2", 1000), (3, b"3", 2500)];
    let all = || jobs.map(|(seq, value, delay_ms)| later(message(topic, 7, seq, value), delay_ms));
    node.wire().all_ok(all().map(Request::Publish));
    node.restart();
    let mut wire = node.wire();
    assert!(all().into_iter().all(|publish| wire.publish(publish).unwrap().options.deduplicated));
    assert_eq!(node.ok("sub t --group g --count 3"), "1\n2\n3\n");
}

#[test]
fn every_retry_of_a_long_run_of_scheduled_messages_is_known() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    let job = |seq| later(message(topic, 7, seq, b"v"), [60_000, 3_600_000][seq as usize % 2]);
    for _ in 0..2 {
        wire.all_ok((1..=10_000).map(job).map(Request::Publish));
    }
    let stats = &node.json("/stats?topic=t")["topics"][0];
    assert_eq!([&stats["scheduled"], &stats["deduplicated"]], [10_000; 2]);
}

#[test]
fn a_kafka_producer_is_remembered_for_a_day() {
    let mut node = Node::new(&[LISTEN, "shards=1", "dedup_retention_ms=500"]);
    with_clock(&mut node);
    node.restart();
    let remembers = |node: &Node, count: u64| {
        until("producers are forgotten", || {
            node.json("/stats?shard=all")["shards"][0]["dedup"]["windows"] == count
        })
    };
    let sent = batch(&[(None, Some("v"))], Some(Producer { id: 7, epoch: 0, sequence: 0 }));
    let send = |node: &Node| Kafka::connect(node).produce_batch("t", 0, &sent);
    let topic = node.wire().declare("t", 1);
    assert_eq!(send(&node), Ok(0));
    node.wire().publish(message(topic, 8, 1, b"native")).unwrap();

    pass_time(&mut node, DAY_S - 600);
    remembers(&node, 1);
    assert_eq!(send(&node), Ok(0));
    // Kafka too stores the batch of a producer that it has forgotten.
    pass_time(&mut node, 1200);
    remembers(&node, 0);
    assert_eq!(send(&node), Ok(2));
}
