//! Ordered groups: what waiting behind a key may cost, and when a key passes on.

use std::collections::HashMap;
use std::time::Instant;

use mortarmq::protocol::*;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::rig::{Cluster, Node, SINGLE, Wire, message, until};

const SMALL: [&str; 2] = ["memory_max_bytes=64 MiB", "shards=4"];
/// What the scrub of one shard may read in a second.
const SCRUB_BYTES: f64 = 2.5 * 1024.0 * 1024.0;

/// Gives the key of each message, by its number.
type Keying = fn(usize) -> String;

fn publish(wire: &mut Wire, topic: u16, count: usize, value: &[u8], key: Keying) {
    for keys in (0..count).map(key).collect::<Vec<_>>().chunks(10_000) {
        let keyed = |key| Request::Publish(Publish { key, ..message(topic, 0, 0, value) });
        wire.all_ok(keys.iter().map(String::as_bytes).map(keyed));
    }
}

fn create_ordered(node: &Node, group: &str, topic: &str) {
    let mut wire = node.wire();
    let id = wire.declare(topic, 0);
    let subscription = wire.puller(group, id, (0, 0));
    wire.leave(subscription);
    node.ok(&format!("groups configure {group} --topic {topic} --ordered --lease 10m"));
}

fn member(node: &Node, group: &str, topic: &str) -> Wire {
    let mut wire = node.wire();
    let id = wire.declare(topic, 0);
    wire.try_join(group, id, (0, 16 << 20), true, Start::Earliest).unwrap();
    wire
}

fn stats(node: &Node, group: &str) -> Value {
    node.json(&format!("/stats?group={group}"))["groups"][0].take()
}

/// A member of a new ordered group, which acknowledges nothing until first deliveries pause.
fn stuck_member(node: &Node, group: &str, topic: &str) -> Wire {
    create_ordered(node, group, topic);
    let wire = member(node, group, topic);
    until("first deliveries pause", || stats(node, group)["capped"] == true);
    wire
}

/// The same, which has come to hold so many messages behind their keys.
fn holding_member(node: &Node, group: &str, topic: &str, count: u64) -> Wire {
    create_ordered(node, group, topic);
    let wire = member(node, group, topic);
    until("it holds them", || stats(node, group)["held_by_key"] == count);
    wire
}

fn held_bytes(node: &Node) -> u64 {
    let shards = node.json("/stats?shard=all")["shards"].take();
    let each = shards.as_array().unwrap().iter();
    each.filter_map(|shard| shard["memory"]["used_bytes"]["held"].as_u64()).max().unwrap()
}

/// Drains so many messages, which must come once each and in the order of their keys.
fn drain_in_order(wire: &mut Wire, count: usize) {
    let mut last = HashMap::new();
    for got in wire.drain(count) {
        let (key, at, attempt) = (got.key, got.at, got.attempt);
        let before = last.insert((key.is_empty().then_some(at.sequence), key), at.sequence);
        assert!(before < Some(at.sequence) && attempt == 1, "{at:?} came after {before:?}");
    }
}

fn read_bytes(node: &Node) -> u64 {
    let io = std::fs::read_to_string(format!("/proc/{}/io", node.pid())).unwrap();
    io.lines().find_map(|line| line.strip_prefix("read_bytes: ")).unwrap().parse().unwrap()
}

#[test]
fn groups_that_are_stuck_behind_one_key_stay_within_the_memory_budget() {
    let mut node = Node::start(&SMALL);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    publish(&mut wire, topic, 150_000, b"v", |_| "hot".into());
    node.restart();
    let before_mib = node.peak_rss_mib();
    let stuck: Vec<_> = (0..20).map(|n| stuck_member(&node, &format!("g{n}"), "t")).collect();
    let grown_mib = node.peak_rss_mib() - before_mib;
    assert!(grown_mib < 72, "{} groups took {grown_mib} MiB", stuck.len());
}

#[test]
fn a_drain_reads_at_most_twice_its_bytes() {
    let shapes: [(&str, u16, usize, usize, Keying); 6] = [
        ("one key", 1, 600, 8000, |_| "hot".into()),
        ("few keys", 1, 6000, 1000, |n| (n % 16).to_string()),
        ("runs of a key", 1, 1500, 4000, |n| (n / 50).to_string()),
        ("many keys", 1, 60_000, 100, |n| (n % 5000).to_string()),
        ("a hot key", 1, 8000, 1000, |n| if n % 10 == 0 { 0 } else { n }.to_string()),
        ("several partitions", 4, 12_000, 1000, |n| (n % 64).to_string()),
    ];
    for (shape, partitions, count, value_bytes, key) in shapes {
        let node = Node::start(&SMALL);
        let mut wire = node.wire();
        let topic = wire.declare("t", partitions);
        publish(&mut wire, topic, count, &vec![7; value_bytes], key);
        create_ordered(&node, "g", "t");
        let (before, started) = (read_bytes(&node), Instant::now());
        drain_in_order(&mut member(&node, "g", "t"), count);
        let (read, stored) = (read_bytes(&node) - before, (count * value_bytes) as u64);
        let scrubbed = SCRUB_BYTES * f64::from(partitions) * started.elapsed().as_secs_f64();
        assert!(read <= 2 * stored + scrubbed as u64, "{shape}: read {read} bytes for {stored}");
    }
}

#[test]
fn other_keys_flow_in_a_group_that_comes_after_the_memory_is_taken() {
    let node = Node::start(&["memory_max_bytes=64 MiB", "shards=1"]);
    let mut wire = node.wire();
    let (hot, mixed) = (wire.declare("hot", 1), wire.declare("mixed", 1));
    publish(&mut wire, hot, 500, &[7; 10_000], |n| (n % 8).to_string());
    publish(&mut wire, mixed, 21, &[7; 1000], |n| (n / 20).to_string());
    let mut stuck =
        Vec::from_iter((0..16).map(|n| holding_member(&node, &format!("g{n}"), "hot", 492)));
    assert!((1..64 << 20).contains(&held_bytes(&node)));

    create_ordered(&node, "late", "mixed");
    let flowing = member(&node, "late", "mixed").take(2);
    assert_eq!([flowing[0].at.sequence, flowing[1].at.sequence], [1, 21]);
    // Their copies do not all fit, so some messages are read again.
    [0, 15].into_iter().for_each(|n| drain_in_order(&mut stuck[n], 500));
}

#[test]
fn a_group_without_members_leaves_its_memory_to_others_and_loses_nothing() {
    let node = Node::start(&SMALL);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    let key: Keying = |n| if n % 10 == 9 { String::new() } else { (n % 20).to_string() };
    publish(&mut wire, topic, 500, &[7; 1000], key);
    let mut leaver = node.wire();
    create_ordered(&node, "first", "t");
    let subscription = leaver.stream("first", topic);
    until("it holds all that have a key", || stats(&node, "first")["held_by_key"] == 432);
    until("that is counted", || held_bytes(&node) > 0);

    leaver.leave(subscription);
    until("the memory is free", || held_bytes(&node) == 0);
    drain_in_order(&mut member(&node, "first", "t"), 500);
    assert_eq!(stats(&node, "first")["lag"], 0);
}

#[test]
fn large_messages_that_are_held_go_out_when_their_key_is_free() {
    let node = Node::start(&SMALL);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    publish(&mut wire, topic, 3, &vec![7; 5 << 20], |_| "hot".into());
    drain_in_order(&mut holding_member(&node, "g", "t", 2), 3);
    assert_eq!(stats(&node, "g")["capped"], false);
}

#[test]
fn a_key_does_not_pass_on_an_ack_that_is_not_committed() {
    let mut cluster = Cluster::start(&[SINGLE, "shards=1"]);
    let leader = cluster.leader();
    let followers = [(leader + 1) % 3, (leader + 2) % 3];
    let node = &cluster.nodes[leader];
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    publish(&mut wire, topic, 4, b"v", |n| (n % 2).to_string());
    create_ordered(node, "g", "t");
    let subscription = wire.puller("g", topic, (0, 0));
    let firsts = wire.pull(subscription, 0, 5000).unwrap();
    assert_eq!(firsts.iter().map(|got| got.at.sequence).collect::<Vec<_>>(), [1, 2]);

    // The first ACK meets a node that believes that it leads. Its subscriptions end with its lead.
    followers.iter().for_each(|at| cluster.nodes[*at].signal(Signal::SIGSTOP));
    let pull = Pull {
        member: subscription,
        ownership_epochs: &[],
        max_msgs: 0,
        max_bytes: 0,
        wait_ms: 200,
        min_bytes: 0,
    };
    wire.send([firsts[0].ack(AckOptions::NONE), Request::Pull(pull)]);
    assert_eq!(wire.try_answer(), Some(Err(0x6002)));
    assert_eq!(std::iter::from_fn(|| wire.try_answer()).last(), Some(Err(0x6002)));
    assert!(wire.messages.is_empty(), "a message overtook {:?}", firsts[0].at);

    // The next ones meet a node that knows better, and delivers what it knows to be committed.
    until("it serves reads alone", || {
        node.json("/healthz")["role"] == "candidate" && node.http("/healthz?for=reads").0 == 200
    });
    let mut wire = node.wire();
    let subscription = wire.puller("g", topic, (0, 0));
    let again = wire.pull(subscription, 0, 5000).unwrap();
    assert_eq!(again.iter().map(|got| got.at.sequence).collect::<Vec<_>>(), [1, 2]);
    for got in &again {
        assert_eq!(wire.call(got.ack(AckOptions::NONE)), Err(0x6002));
        let next = wire.pull(subscription, 0, 200).unwrap();
        assert!(next.is_empty(), "a message overtook {:?}", got.at);
    }

    followers.iter().for_each(|at| cluster.nodes[*at].signal(Signal::SIGCONT));
    drop(wire);
    cluster.heal();
    let mut wire = member(&cluster.nodes[cluster.leader()], "g", "t");
    // The first ACK may have been committed after all.
    let mut seen = Vec::new();
    while !(seen.contains(&3) && seen.contains(&4)) {
        seen.extend(wire.drain(1).iter().map(|got| got.at.sequence));
    }
    assert_eq!(seen.iter().filter(|at| *at % 2 == 0).collect::<Vec<_>>(), [&2, &4]);
}
