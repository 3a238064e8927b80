//! What one topic or one token may take of a shared broker.

use std::time::Instant;

use mortarmq::protocol::Request;

use crate::rig::{Cluster, Node, SINGLE, Wire, message, new_token, scratch, until};

const KIB: &[u8] = &[7; 1024];

/// Publishes one message at a time until the topic refuses, and counts them.
fn fill_up(wire: &mut Wire, topic: u16) -> usize {
    let refused =
        (0..1000).find_map(|at| Some((at, wire.publish(message(topic, 0, 0, KIB)).err()?)));
    let (count, code) = refused.expect("the topic takes everything");
    assert_eq!(code, 0x4004, "{}", wire.error);
    count
}

#[test]
fn a_full_topic_refuses_its_own_publishes_until_it_is_read() {
    let node = Node::start(&["topic_max_bytes=100 KiB", "shards=3"]);
    let mut wire = node.wire();
    let [full, other] = ["full", "other"].map(|name| wire.declare(name, 4));
    let count = fill_up(&mut wire, full);
    assert!((95..=104).contains(&count), "{count}");
    assert!(wire.publish(message(other, 0, 0, KIB)).is_ok());
    assert_eq!(node.json("/healthz")["state"], "healthy");
    assert!(node.ok("topics describe full --json").contains(r#""full":true"#));

    node.ok(&format!("sub full --group g --count {count}"));
    until("there is room", || wire.publish(message(full, 0, 0, KIB)).is_ok());
    node.cli("groups seek g --topic full --to earliest", b"").warns("at its quota");
    node.ok("topics configure full --when-full drop");
    wire.fill(full, 300, KIB);
    until("the oldest are dropped", || node.metrics().tally("full")[2] >= 190);
}

#[test]
fn a_quota_holds_on_the_next_leader_and_a_retry_is_still_known() {
    let mut cluster = Cluster::start(&[SINGLE, "shards=2"]);
    cluster.ok("topics create t");
    cluster.ok("topics configure t --max-bytes 50KiB --when-full refuse");
    let first = cluster.leader();
    let mut wire = cluster.nodes[first].wire();
    let topic = wire.declare("t", 0);
    let stored = wire.publish(message(topic, 9, 1, KIB)).unwrap();
    let count = fill_up(&mut wire, topic);
    cluster.nodes[first].kill();
    let next = &cluster.nodes[cluster.leader()];
    let mut wire = next.wire();
    assert!(count >= 45 && fill_up(&mut wire, topic) <= 2);
    assert_eq!(wire.publish(message(topic, 9, 1, KIB)).unwrap().sequence, stored.sequence);
    assert_eq!(next.metrics().tally("t")[2], 0);
}

#[test]
fn a_token_is_held_to_its_connections_and_slowed_to_its_rate() {
    let dir = scratch();
    let file = dir.path().join("tokens");
    let grants = ["shop", "--admin", "", "--publish", ""];
    let quotas = ["--publish-rate", "100KiB", "--max-connections", "2"];
    let token = new_token(&file, &[&grants[..], &quotas].concat());
    let address = |node: &Node| node.address("client");
    let node = Node::start(&[&format!("tokens_file={}", file.display())]);
    let mut wires = [(); 2].map(|()| Wire::connect(&address(&node), token.as_bytes()));
    let one_more = || Wire::open(&address(&node)).call(Wire::hello(token.as_bytes()));
    assert_eq!(one_more(), Err(0x4002));

    let (topic, started) = (wires[0].declare("t", 1), Instant::now());
    for wire in &mut wires {
        wire.all_ok([Request::Publish(message(topic, 0, 0, KIB)); 100]);
    }
    // The first second's worth is a burst.
    assert!(started.elapsed().as_millis() >= 900);
    drop(wires);
    until("a connection is free", || one_more().is_ok());
}
