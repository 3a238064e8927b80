//! Compacted topics, as native clients see them. `tests/interop` has Kafka's.

use std::collections::BTreeMap;

use mortarmq::protocol::*;
use serde_json::Value;

use crate::backups::{create, restored};
use crate::rig::{Cluster, Node, message, scratch, until};

const EAGER: &str = "topics configure t --compact --max-compaction-lag 1ms";

/// Publishes each key and value to the topic `t`, with seqs from `first` on.
fn write(node: &Node, first: u64, all: impl IntoIterator<Item = (String, String)>) {
    let (mut wire, all) = (node.wire(), Vec::from_iter(all));
    let topic = wire.declare("t", 1);
    for (chunk, first) in all.chunks(500).zip((first..).step_by(500)) {
        wire.all_ok(chunk.iter().zip(first..).map(|((key, value), seq)| {
            Request::Publish(Publish {
                key: key.as_bytes(),
                ..message(topic, 7, seq, value.as_bytes())
            })
        }));
    }
}

fn pairs(text: &str) -> Vec<(String, String)> {
    text.split(' ')
        .map(|pair| pair.split_once('=').map(|(key, value)| (key.into(), value.into())).unwrap())
        .collect()
}

/// Each retained message, as `sequence:key=value`.
fn held(node: &Node) -> String {
    let show = |row: &str| {
        let message: Value = serde_json::from_str(row).unwrap();
        format!(
            "{}:{}={}",
            message["sequence"],
            message["key"].as_str().unwrap(),
            message["value"].as_str().unwrap()
        )
    };
    node.ok("peek t --count 100000 --json").lines().map(show).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn comes_to(node: &Node, expected: &str) {
    until(&format!("it holds {expected}"), || held(node) == expected);
}

#[test]
fn each_keys_last_message_stays_at_its_sequence_and_the_numbers_add_up() {
    let mut node = Node::start(&["retention_ms=1"]);
    write(&node, 1, pairs("a=1 b=2 a=3 c=4 b= a=6"));
    node.ok(EAGER);
    comes_to(&node, "4:c=4 5:b= 6:a=6");
    node.cli("pub t keyless", b"").fails(4, "needs a key");
    assert_eq!(node.metrics().tally("t"), [6, 0, 0, 0, 6]);
    node.restart();
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    assert_eq!(
        wire.publish(Publish { key: b"a", ..message(topic, 7, 3, b"3") }).unwrap().sequence,
        3
    );

    assert_eq!(node.ok("sub t --group g --count 3"), "4\n\n6\n");
    until("the floor has passed the gaps", || node.metrics().tally("t") == [6, 3, 3, 0, 0]);
    node.ok("topics configure t --tombstone-retention 1ms");
    comes_to(&node, "4:c=4 6:a=6");
    node.cli("explain t --sequence 3", b"").fails(4, "compacted away");
    node.stop();
    let data_dir = node.data_dir();
    assert_eq!(
        crate::rig::run(&["inspect", "verify", data_dir.to_str().unwrap()], b"").ok(),
        "2\t0\n"
    );
}

#[test]
fn a_native_group_holds_compaction_up_and_its_redriven_copy_supersedes_nothing() {
    let node = Node::start(&[]);
    write(&node, 1, pairs("a=1 a=2 b=3 b=4"));
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.stream("g", topic);
    let got = wire.take(4);
    wire.all_ok([got[0].nack(NackReason::Terminal, NackOptions::NONE)]);
    wire.ack([&got[1], &got[3]]);
    node.ok(EAGER);
    comes_to(&node, "2:a=2 3:b=3 4:b=4");
    node.ok("dlq redrive t");
    let copy = wire.next();
    assert_eq!(copy.value, b"1");
    wire.ack([&got[2], &copy]);
    comes_to(&node, "2:a=2 4:b=4");
    node.cli("topics configure t.dlq --compact", b"").fails(4, "cannot be compacted");
}

#[test]
fn only_a_limit_that_is_given_to_a_compacted_topic_drops_its_keys() {
    let node = Node::start(&[]);
    write(&node, 1, []);
    node.ok("topics configure t --max-age 1ms");
    assert!(node.ok(&format!("{EAGER} --json")).contains(r#""cleanup":"compact""#));
    write(&node, 1, pairs("a=1 a=2"));
    comes_to(&node, "2:a=2");
    assert!(node.ok("topics configure t --max-age 1ms --json").contains("compact,delete"));
    comes_to(&node, "");
    assert_eq!(node.metrics().tally("t"), [2, 0, 2, 0, 0]);
}

#[test]
fn the_limits_that_are_shown_are_those_that_act() {
    let node = Node::start(&[]);
    write(&node, 1, []);
    for (flags, expected) in [
        ("--max-age 1s --max-bytes 9", "delete 1000 9"),
        ("--compact", "compact null null"),
        ("--compact=false", "delete null null"),
        ("--compact --max-bytes 7 --when-full refuse", "compact null 7"),
        ("--when-full drop", "compact,delete null 7"),
        ("--max-age 2s --max-bytes none", "compact,delete 2000 null"),
        ("--dedup-window 1s", "compact,delete 2000 null"),
        ("--max-age none", "compact null null"),
    ] {
        let limits: Value =
            serde_json::from_str(&node.ok(&format!("topics configure t --json {flags}"))).unwrap();
        let cleanup = limits["cleanup"].as_str().unwrap();
        assert_eq!(
            format!("{cleanup} {} {}", limits["max_age_ms"], limits["max_bytes"]),
            expected,
            "{flags}"
        );
    }
    assert!(node.ok("topics describe t").contains("\tcompact\t0\t-\t86400000\n"));
    node.cli("topics configure t --min-compaction-lag 2s --max-compaction-lag 1s", b"")
        .fails(4, "is above");
}

#[test]
fn a_limit_on_size_drops_few_more_compacted_keys_than_it_must() {
    let (node, value) = (Node::start(&[]), "v".repeat(1000));
    let keys = |range: std::ops::Range<u32>| range.map(|key| (key.to_string(), value.clone()));
    let count = || held(&node).split(' ').count();
    write(&node, 1, keys(0..1));
    node.ok(&format!("{EAGER} --max-bytes 50kB"));
    write(&node, 2, keys(0..47));
    until("it is compacted", || held(&node).starts_with("2:0="));
    write(&node, 49, keys(47..52));
    until("it has dropped some", || count() < 52);
    assert!((45..50).contains(&count()), "{}", count());
}

#[test]
fn more_keys_than_memory_holds_survive_kills_a_new_member_and_a_restore() {
    let small = &["segment_max_bytes=1MiB", "memory_max_bytes=64MiB", "shards=16"];
    let (mut cluster, dir) = (Cluster::start(small), scratch());
    cluster.ok("topics create t --partitions 1");
    cluster.ok(EAGER);
    let (rng, mut map) = (&mut fastrand::Rng::with_seed(1), BTreeMap::new());
    for first in [1, 60_001] {
        let all: Vec<_> = (first..first + 60_000)
            .map(|seq: u64| (rng.u32(..50_000).to_string(), seq.to_string()))
            .collect();
        let leader = cluster.heal();
        write(&cluster.nodes[leader], first, all.clone());
        map.extend(all);
        cluster.nodes[leader].kill();
    }
    cluster.heal();
    let by_sequence: BTreeMap<u64, _> =
        map.iter().map(|(key, value)| (value.parse().unwrap(), key)).collect();
    let expected: Vec<_> =
        by_sequence.iter().map(|(sequence, key)| format!("{sequence}:{key}={sequence}")).collect();
    until("it is compacted", || held(&cluster.nodes[cluster.leader()]) == expected.join(" "));
    cluster.grow(small);
    cluster.ok("leader transfer 4");
    assert!(held(&cluster.nodes[3]) == expected.join(" "));
    create(&cluster.servers, dir.path());
    assert!(held(&restored(dir.path(), &[])) == expected.join(" "));
}
