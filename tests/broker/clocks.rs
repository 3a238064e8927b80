//! Wall clocks that step, and that differ between nodes.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::rig::{Cluster, Node, SINGLE, set_clock, until, with_clock};

const HOUR: i64 = 3600;

fn step_clock(node: &Node, ahead_s: i64) {
    let steps = || node.log().matches("the wall clock stepped").count();
    let before = steps();
    set_clock(node, ahead_s);
    until("the step is logged", || steps() > before);
}

fn node(ahead_s: i64) -> Node {
    let mut node = Node::new(&["shards=1"]);
    with_clock(&mut node);
    set_clock(&node, ahead_s);
    node.restart();
    create_topics(&node);
    node
}

fn create_topics(node: &Node) {
    for (topic, age) in [("t", "1h"), ("brief", "100ms")] {
        node.ok(&format!("topics create {topic} --partitions 1"));
        node.ok(&format!("topics configure {topic} --max-age {age}"));
    }
}

/// Sees a message expire, which shows that the limits have been applied, and that time goes on.
fn await_expiry(node: &Node) {
    node.ok("pub brief gone");
    until("a message expires", || node.metrics().tally("brief")[4] == 0);
}

fn shown_us(node: &Node, sequence: u64) -> u64 {
    let message = node.ok(&format!("peek t --sequence {sequence} --json"));
    serde_json::from_str::<Value>(&message).unwrap()["appended_unix_us"].as_u64().unwrap()
}

#[test]
fn a_step_drops_nothing_even_across_a_restart() {
    let mut node = node(0);
    node.ok("pub t kept");
    for ahead_s in [2 * HOUR, -2 * HOUR, 0, 2 * HOUR] {
        step_clock(&node, ahead_s);
        await_expiry(&node);
    }
    await_expiry(&node);
    node.restart();
    await_expiry(&node);
    assert_eq!(node.metrics().tally("t"), [1, 0, 0, 0, 1]);
}

#[test]
fn a_clock_that_is_corrected_delays_no_retry_and_misleads_no_seek() {
    for starts_fast in [false, true] {
        let node = node(if starts_fast { HOUR } else { 0 });
        node.ok("pub t one");
        if !starts_fast {
            step_clock(&node, HOUR);
        }
        let mut dying = node.wire();
        let topic = dying.declare("t", 1);
        dying.stream("g", topic);
        dying.next();
        drop(dying);
        node.ok("pub t two");
        node.ok("pub brief stamped-in-the-future");
        step_clock(&node, 0);
        await_expiry(&node);

        node.ok("pub t three");
        let now_us = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64;
        let times = [1, 2, 3].map(|sequence| shown_us(&node, sequence));
        assert!(
            times.is_sorted() && times.iter().all(|time_us| time_us.abs_diff(now_us) < 60_000_000),
            "{times:?}"
        );
        let since = humantime::format_rfc3339_micros(
            UNIX_EPOCH + std::time::Duration::from_micros(times[2]),
        );
        assert!(node.ok(&format!("peek t --since {since}")).starts_with("0\t3\t"));
        let mut node = node;
        node.restart();
        assert_eq!(node.ok("sub t --group g --count 3"), "one\ntwo\nthree\n");
    }
}

#[test]
fn a_leader_whose_clock_is_wrong_goes_on_from_the_one_before() {
    let mut cluster = Cluster::start(&[SINGLE, "shards=1"]);
    cluster.ok("leader transfer 1");
    create_topics(&cluster.nodes[cluster.leader()]);
    cluster.ok("pub t kept");
    cluster.nodes[1].stop();
    with_clock(&mut cluster.nodes[1]);
    set_clock(&cluster.nodes[1], 2 * HOUR);
    cluster.heal();
    cluster.ok("leader transfer 2");
    await_expiry(&cluster.nodes[1]);
    assert_eq!(cluster.nodes[1].metrics().tally("t"), [1, 0, 0, 0, 1]);
}
