//! Scheduled messages and dedup ids.

use std::time::Instant;

use mortarmq::protocol::*;

use crate::rig::{Cluster, Node, lines, message, until};

fn later(publish: Publish<'_>, delay_ms: u64) -> Publish<'_> {
    Publish { options: publish.options.delay_ms(delay_ms), ..publish }
}

fn scheduled(node: &Node) -> u64 {
    node.json("/stats?topic=t")["topics"][0]["scheduled"].as_u64().unwrap()
}

#[test]
fn messages_come_once_in_order_and_not_early_through_a_failover() {
    let mut cluster = Cluster::start(&[]);
    let first = cluster.leader();
    let mut wire = cluster.nodes[first].wire();
    let (topic, values) =
        (wire.declare("t", 1), (0..3000u32).map(u32::to_be_bytes).collect::<Vec<_>>());
    let all = || (1..).zip(&values).map(|(seq, value)| later(message(topic, 7, seq, value), 4000));
    let sent = Instant::now();
    wire.all_ok(all().map(Request::Publish));
    let receipt = wire.publish(message(topic, 7, 3001, b"now")).unwrap();
    assert_eq!((receipt.sequence, cluster.nodes[first].metrics().tally("t")[0]), (1, 1));
    cluster.nodes[first].kill();

    let next = &cluster.nodes[cluster.leader()];
    let mut wire = next.wire();
    let repeat = wire.publish(all().nth(5).unwrap()).unwrap();
    assert!(repeat.options.scheduled && repeat.options.deduplicated && repeat.sequence == 0);
    wire.stream("g", topic);
    let got = wire.drain(2);
    assert!(got[0].value == b"now" && sent.elapsed().as_millis() >= 4000);
    let rest = wire.drain(3001 - got.len());
    assert!(got[1..].iter().chain(&rest).map(|got| &got.value).eq(&values));
    assert_eq!((next.metrics().tally("t"), scheduled(next)), ([3001, 3001, 0, 0, 0], 0));
    assert_eq!(next.json("/stats?topic=t")["topics"][0]["non_idempotent"], 0);
}

#[test]
fn they_are_listed_explained_cancelled_and_purged_across_a_restart() {
    let mut node = Node::start(&["shards=2"]);
    node.ok("topics create t");
    let keyed = lines(2500, |number| format!("order-{}:{number}", number % 1000));
    node.cli("pub t --key-separator : --delay 300d", keyed.as_bytes()).ok();
    assert!(node.ok("pub t soon --key order-7 --delay 1h").ends_with("\t-\n"));
    node.cli("pub t v --delay 401d", b"").fails(4, "400 days");
    node.cli("pub t v --at 1h", b"").fails(2, "--delay");
    node.restart();
    let listed = node.ok("scheduled list t");
    assert!(listed.lines().count() == 2501 && listed.lines().next().unwrap().ends_with("\tsoon"));
    assert_eq!(node.ok("explain t --key order-7").matches("\tscheduled\t").count(), 4);

    let cancel = |node: &Node, key| node.ok(&format!("scheduled cancel t --key order-{key}"));
    assert_eq!([7, 7, 999].map(|key| cancel(&node, key)), ["4\n", "0\n", "2\n"]);
    node.stop();
    node.restart();
    assert_eq!(
        (scheduled(&node), node.ok("scheduled list t --key order-7")),
        (2495, String::new())
    );
    node.ok("topics purge t");
    assert_eq!((scheduled(&node), node.metrics().tally("t")), (0, [0; 5]));
}

#[test]
fn they_count_against_a_quota_and_pin_no_neighbours() {
    let node = Node::start(&["shards=1", "segment_max_bytes=1 MiB", "retention_ms=0"]);
    let mut wire = node.wire();
    let [topic, busy] = ["t", "busy"].map(|name| wire.declare(name, 1));
    node.ok("topics configure t --max-bytes 20KiB --when-full refuse");
    let distant = later(message(topic, 0, 0, &[7; 1024]), 365 * 86_400_000);
    let count = (0..40).take_while(|_| {
        wire.fill(busy, 10, &[7; 100_000]);
        wire.publish(distant).is_ok()
    });
    let count = count.count();
    assert!((18..=21).contains(&count), "{count}");
    node.ok("topics purge busy");
    until("the neighbours' space is free", || node.disk_bytes() < 8 << 20);
    assert_eq!(node.ok("scheduled list t").lines().count(), count);
}

#[test]
fn an_id_is_stored_once_within_its_window_whoever_sends_it() {
    let mut node = Node::start(&[]);
    let topic = node.wire().declare("t", 16);
    let with_id = |producer, id| Publish {
        options: PublishOptions::NONE.dedup_id(id),
        ..message(topic, producer, producer, b"v")
    };
    let first = node.wire().publish(with_id(1, b"a")).unwrap();
    node.wire().all_ok([later(with_id(2, b"b"), 60_000), with_id(3, b"b")].map(Request::Publish));
    node.restart();
    let [again, unscheduled] = [b"a", b"b"].map(|id| node.wire().publish(with_id(4, id)).unwrap());
    assert!(again.options.deduplicated && again.sequence == first.sequence);
    assert!(
        unscheduled.options.scheduled && (node.metrics().tally("t")[0], scheduled(&node)) == (1, 1)
    );

    node.ok("topics configure t --dedup-window 1ms");
    assert!(!node.wire().publish(with_id(0, b"a")).unwrap().options.deduplicated);
    until("they are forgotten", || {
        node.json("/stats?shard=all")["shards"]
            .as_array()
            .unwrap()
            .iter()
            .all(|shard| shard["dedup"]["ids"] == 0)
    });
    assert_eq!(node.wire().publish(with_id(0, &[7; 129])), Err(0x0003));
}
