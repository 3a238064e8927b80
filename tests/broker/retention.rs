//! When a message is removed, whichever protocol made or reads its topic.

use std::time::Instant;

use serde_json::{Value, json};

use crate::rig::kafka::{self, INVALID_CONFIG, INVALID_REQUEST, Kafka, POLICY_VIOLATION};
use crate::rig::sqs::{self, Sqs};
use crate::rig::{Cluster, DAY_S, Node, message, pass_time, until, with_clock};

const DAY_MS: u64 = 86_400_000;
const WEEK_MS: u64 = 604_800_000;
const ENDED: &str = "7 days ends as a limit";

fn start() -> Node {
    let mut node = Node::new(&[kafka::LISTEN, sqs::LISTEN]);
    with_clock(&mut node);
    node.restart();
    node
}

fn stats(node: &Node, topic: &str) -> Value {
    node.json(&format!("/stats?topic={topic}"))["topics"][0].take()
}

/// Its retention and its maximum age.
fn ages(node: &Node, topic: &str) -> [Option<u64>; 2] {
    let limits = &stats(node, topic)["limits"];
    ["retention_ms", "max_age_ms"].map(|name| limits[name].as_u64())
}

fn retention_of(client: &mut Kafka, topic: &str) -> String {
    client.describe_configs(topic).unwrap().remove("retention.ms").unwrap()
}

fn days(count: u64) -> Value {
    json!({ "MessageRetentionPeriod": (count * 86_400).to_string() })
}

#[test]
fn kafkas_default_removes_unsettled_messages_only_while_the_topic_is_kafkas_alone() {
    let mut node = start();
    let mut client = Kafka::connect(&node);
    let shared = ["created", "published", "delayed", "grouped", "queued", "retained"];
    for topic in shared.into_iter().chain(["watched"]) {
        client.create_topic(topic, 2, &[]).unwrap();
    }
    client.create_topic("set", 2, &[("retention.ms", "604800000")]).unwrap();
    for topic in shared.into_iter().chain(["watched", "set"]) {
        for partition in 0..2 {
            client.produce(topic, partition, &["a", "b"]).unwrap();
        }
    }
    node.ok("topics create created");
    node.ok("pub published native");
    node.ok("pub delayed native --delay 30d");
    node.ok("groups create g --topic grouped");
    node.ok("groups create g --topic set");
    Sqs::new(&node).create("queued", days(14));
    node.ok("topics configure retained --retention 365d");
    for look in ["peek watched", "topics describe watched", "explain watched"] {
        node.ok(look);
    }
    client.commit("k", "watched", 0, 0).unwrap();
    until("each end is logged", || node.log().matches(ENDED).count() == shared.len());
    assert_eq!(ages(&node, "published"), [Some(WEEK_MS), None]);
    assert_eq!(ages(&node, "watched"), [Some(WEEK_MS); 2]);
    assert_eq!(retention_of(&mut client, "retained"), "31536000000");

    pass_time(&mut node, 8 * DAY_S);
    for topic in ["watched", "set"] {
        until("the limit acts", || node.metrics().tally(topic) == [4, 0, 4, 0, 0]);
    }
    for topic in shared {
        let [produced, _, dropped, _, depth] = node.metrics().tally(topic);
        assert_eq!((dropped, depth), (0, produced), "{topic}");
    }
    // The 7 days still hold for what is settled.
    node.ok("sub grouped --group g --count 4");
    until("settled messages go", || stats(&node, "grouped")["disk_bytes"] == 0);
}

#[test]
fn a_native_publish_ends_the_default_in_a_spread_cluster() {
    let cluster = Cluster::start(&[kafka::LISTEN]);
    cluster.ok("cluster configure --leaders spread --replicas 3");
    cluster.settle();
    let node = &cluster.nodes[cluster.leader()];
    Kafka::connect(node).create_topic("t", 1, &[]).unwrap();
    let mut client = Kafka::connect(node);
    for topic in ["u", "v"] {
        client.create_topic(topic, 1, &[]).unwrap();
    }
    for topic in ["t", "u", "v"] {
        cluster.ok(&format!("pub {topic} native"));
        until("the limit ends", || ages(node, topic) == [Some(WEEK_MS), None]);
    }
    cluster.ok("topics configure t --max-age 1d");
    cluster.cli("topics configure t --retention 2d", b"").fails(4, "limit of 1d");
}

#[test]
fn a_time_that_a_limit_would_defeat_is_refused_in_either_order() {
    let node = start();
    let (mut client, sqs) = (Kafka::connect(&node), Sqs::new(&node));
    let both = "365d (--retention) would not hold under a limit of 7d";
    for topic in ["limited", "kept"] {
        node.ok(&format!("topics create {topic}"));
    }
    node.ok("topics configure limited --max-age 7d");
    node.cli("topics configure limited --retention 365d", b"").fails(4, both);
    node.ok("topics configure kept --retention 365d");
    node.cli("topics configure kept --max-age 7d", b"").fails(4, both);
    assert_eq!(
        node.ok("topics configure kept --max-age 2d --retention 1d"),
        "86400000\t172800000\t-\n"
    );

    assert!(sqs.try_create("limited", days(14)).is_err());
    // Nobody asked for a new queue's 4 days, so it reads back what holds.
    sqs.create("kept", json!({}));
    assert_eq!(sqs.attributes("kept")["MessageRetentionPeriod"], "172800");
    assert!(sqs.set_attributes("kept", days(4)).is_err());
    node.ok("topics configure kept --max-age 1d");
    assert_eq!(sqs.attributes("kept")["MessageRetentionPeriod"], "86400");

    sqs.create("jobs", days(14));
    let both = "14d (MessageRetentionPeriod) would not hold under a limit of 7d";
    node.cli("topics configure jobs --max-age 7d", b"").fails(4, both);
    assert_eq!(client.set_config("jobs", "retention.ms", Some("604800000")), Err(INVALID_CONFIG));
    assert!(client.reason.contains(both), "{}", client.reason);
    for (age_ms, code) in [("604800000", INVALID_CONFIG), ("2592000000", 0)] {
        let (set, only_validates) = (0, 1);
        let mut r = client.call(44, 0, |w| {
            w.i32(1)
                .i8(2)
                .string("jobs")
                .i32(1)
                .string("retention.ms")
                .i8(set)
                .string(age_ms)
                .i8(only_validates)
        });
        assert_eq!((r.skip(8).i16(), ages(&node, "jobs")), (code, [None; 2]));
    }
    sqs.create("source", sqs::policy("jobs"));
    node.cli("topics configure source.dlq --max-age 7d", b"").fails(4, both);

    client.create_topic("default", 1, &[]).unwrap();
    assert_eq!(node.ok("topics configure default --max-age 1h"), "3600000\t3600000\t-\n");
    assert_eq!(retention_of(&mut client, "default"), "3600000");
}

#[test]
fn a_null_or_missing_value_resets_no_limit() {
    let node = start();
    let mut client = Kafka::connect(&node);
    let limits = [("retention.ms", "-1"), ("retention.bytes", "0"), ("cleanup.policy", "compact")];
    client.create_topic("t", 1, &limits).unwrap();
    let alter_all = |client: &mut Kafka, name: &str, value: Option<&str>| {
        let mut r = client.call(33, 0, |w| {
            w.i32(1).i8(2).string("t").i32(1).string(name).nullable_string(value).i8(0)
        });
        r.skip(8).i16()
    };
    for (name, _) in limits {
        assert_eq!(client.set_config("t", name, None), Err(INVALID_REQUEST));
        assert_eq!(alter_all(&mut client, name, None), INVALID_REQUEST);
        assert_eq!(client.create_topic_with_nulls("u", 1, &[(name, None)]), Err(INVALID_CONFIG));
    }
    assert_eq!(alter_all(&mut client, "segment.ms", Some("1000")), 0);
    let shown = client.describe_configs("t").unwrap();
    assert_eq!(limits.map(|(name, _)| (name, shown[name].as_str())), limits);
    client.delete_config("t", "retention.ms").unwrap();
    assert_eq!(retention_of(&mut client, "t"), WEEK_MS.to_string());
}

#[test]
fn a_set_of_retention_ms_holds_whatever_the_topic_showed() {
    let mut node = start();
    let mut client = Kafka::connect(&node);
    for topic in ["plain", "kept", "endless"] {
        node.ok(&format!("topics create {topic}"));
        node.ok(&format!("pub {topic} m"));
    }
    node.ok("topics configure kept --retention 3d");
    node.ok("sub endless --group g --count 1");
    for (topic, value) in [("plain", "86400000"), ("kept", "259200000"), ("endless", "-1")] {
        client.set_config(topic, "retention.ms", Some(value)).unwrap();
        assert_eq!(retention_of(&mut client, topic), value);
    }
    Sqs::new(&node).create("jobs", days(14));
    assert_eq!(client.set_config("jobs", "retention.ms", Some("86400000")), Err(INVALID_CONFIG));
    pass_time(&mut node, 8 * DAY_S);
    for topic in ["plain", "kept"] {
        until("the limit acts", || node.metrics().tally(topic) == [1, 0, 1, 0, 0]);
    }
    assert_ne!(stats(&node, "endless")["disk_bytes"], 0);
}

#[test]
fn retention_ms_shows_what_holds_and_writing_it_back_changes_nothing() {
    let node = start();
    let mut client = Kafka::connect(&node);
    for topic in ["plain", "kept", "limited", "capped"] {
        node.ok(&format!("topics create {topic}"));
    }
    node.ok("topics configure kept --retention 365d");
    node.ok("topics configure limited --max-age 30d --retention 2d");
    node.ok("topics configure capped --max-age 30d");
    Sqs::new(&node).create("jobs", days(14));
    client.create_topic("default", 1, &[]).unwrap();
    client.create_topic("shared", 1, &[]).unwrap();
    node.ok("groups create g --topic shared");
    client.create_topic("endless", 1, &[("retention.ms", "-1")]).unwrap();
    let (of_topic, of_default) = (1, 5);
    for (topic, value, source) in [
        ("plain", "86400000", of_default),
        ("kept", "31536000000", of_topic),
        ("jobs", "86400000", of_default),
        ("shared", "604800000", of_default),
        ("default", "604800000", of_default),
        ("limited", "172800000", of_topic),
        ("capped", "2592000000", of_topic),
        ("endless", "-1", of_topic),
    ] {
        let mut r =
            client.call(32, 1, |w| w.i32(1).i8(2).string(topic).strings(&["retention.ms"]).i8(0));
        let _resource = (r.skip(8).i16(), r.string(), r.i8(), r.string(), r.i32(), r.string());
        assert_eq!((r.string().as_str(), r.skip(1).i8()), (value, source), "{topic}");

        let before = stats(&node, topic)["limits"].take();
        let all = Vec::from_iter(client.describe_configs(topic).unwrap());
        let alone = [("retention.ms".to_owned(), value.to_owned())];
        let (alter, incremental, set) = (33, 44, 0);
        let repeated = (value != "86400000").then_some((alter, &alone[..]));
        for (key, settings) in [(alter, &all[..]), (incremental, &all)].into_iter().chain(repeated)
        {
            let mut r = client.call(key, 0, |w| {
                w.i32(1).i8(2).string(topic).i32(settings.len() as i32);
                for (name, value) in settings {
                    w.string(name);
                    if key == incremental {
                        w.i8(set);
                    }
                    w.string(value);
                }
                w.i8(0)
            });
            assert_eq!((r.skip(8).i16(), &stats(&node, topic)["limits"]), (0, &before), "{topic}");
        }
    }
    node.ok("topics configure shared --retention 365d");
    for (topic, days) in [("limited", 2), ("shared", 365)] {
        client.delete_config(topic, "retention.ms").unwrap();
        assert_eq!(ages(&node, topic), [Some(days * DAY_MS), None]);
    }
}

#[test]
fn retention_bytes_keeps_at_least_that_much() {
    let node = start();
    let mut client = Kafka::connect(&node);
    client.create_topic("t", 1, &[("retention.bytes", "5000")]).unwrap();
    let mut start_after = |sizes: &[usize], start: i64| {
        for size in sizes {
            client.produce("t", 0, &[&"x".repeat(*size)]).unwrap();
        }
        until("the oldest go", || client.list_offset("t", 0, kafka::EARLIEST) == Ok(start));
    };
    start_after(&[40_000, 2000, 2000, 2000], 1);
    start_after(&[10, 10, 2000], 2);
    start_after(&[9000], 7);
}

#[test]
fn a_short_disk_takes_only_what_the_nodes_default_keeps_and_says_so() {
    let node = Node::start(&["disk_max_bytes=32MiB"]);
    let (mut wire, value) = (node.wire(), [7; 64 << 10]);
    let [kept, usual, filler] = ["kept", "usual", "filler"].map(|name| wire.declare(name, 1));
    node.ok("topics configure kept --retention 365d");
    for (name, topic) in [("kept", kept), ("usual", usual)] {
        wire.fill(topic, 1000, &[b'x'; 1000]);
        node.ok(&format!("sub {name} --group g --count 1000"));
    }
    let error = (1..1000).find_map(|seq| wire.publish(message(filler, 7, seq, &value)).err());
    assert_eq!(error, Some(0x4004));
    let first = |topic| stats(&node, topic)["partitions"][0]["first_seq"].as_u64().unwrap();
    assert_eq!(first("kept"), 1);
    assert!(first("usual") > 1);
    let is_about = |topic| {
        node.log().lines().any(|line| line.contains("removed early") && line.contains(topic))
    };
    assert!(is_about("usual") && !is_about("kept"));
}

#[test]
fn a_kafka_group_lets_go_of_a_topic_that_it_no_longer_subscribes_to() {
    let node = Node::start(&[kafka::LISTEN, "kafka_group_retention_ms=2000"]);
    let mut client = Kafka::connect(&node);
    for topic in ["old", "new"] {
        client.create_topic(topic, 1, &[]).unwrap();
    }
    let member = client.join_group("g", &["old", "new"]).unwrap();
    client.sync_group(&member, &[]).unwrap();
    for topic in ["new", "old"] {
        client.commit_as(&member, topic, 0, 0).unwrap();
    }
    let member = client.rejoin_group(&member, &["new"]).unwrap();
    client.sync_group(&member, &[]).unwrap();
    until("it lets go", || client.committed("g", "old", 0) == Ok(-1));
    assert_eq!(client.committed("g", "new", 0), Ok(0));
    assert_eq!(client.heartbeat(&member), Ok(()));
}

/// Joins a group that reads the topic `t`, and commits there.
fn consume(client: &mut Kafka, group: &str) -> kafka::Member {
    let member = client.join_group(group, &["t"]).unwrap();
    client.sync_group(&member, &[]).unwrap();
    client.commit_as(&member, "t", 0, 0).unwrap();
    member
}

#[test]
fn days_of_a_stop_count_against_a_group_that_had_left_but_not_one_that_was_active() {
    let mut node = start();
    let mut client = Kafka::connect(&node);
    client.create_topic("t", 1, &[]).unwrap();
    consume(&mut client, "active");
    client.commit("assigned", "t", 0, 0).unwrap();
    let member = consume(&mut client, "left");
    client.leave_group(&member).unwrap();
    for stays in [true, false] {
        pass_time(&mut node, 4 * DAY_S);
        let mut client = Kafka::connect(&node);
        let offset = if stays { 0 } else { -1 };
        until("only a week is too long", || client.committed("left", "t", 0) == Ok(offset));
    }
    let mut client = Kafka::connect(&node);
    for group in ["active", "assigned"] {
        assert_eq!(client.committed(group, "t", 0), Ok(0));
    }
}

#[test]
fn failovers_do_not_keep_an_unused_group() {
    let cluster = Cluster::start(&[kafka::LISTEN, "kafka_group_retention_ms=5000"]);
    let mut client = Kafka::connect(&cluster.nodes[cluster.leader()]);
    client.create_topic("t", 1, &[]).unwrap();
    let member = consume(&mut client, "g");
    client.leave_group(&member).unwrap();
    let mut led_since = Instant::now();
    until("it lets go", || {
        if led_since.elapsed().as_secs() >= 2 {
            cluster.ok("leader transfer");
            led_since = Instant::now();
        }
        cluster.ok("groups list").is_empty()
    });
}

#[test]
fn delete_records_needs_a_policy_that_deletes() {
    let node = start();
    let mut client = Kafka::connect(&node);
    client.create_topic("t", 1, &[("cleanup.policy", "compact")]).unwrap();
    client.produce_keyed("t", 0, "k", Some("v")).unwrap();
    assert_eq!(client.delete_records("t", 0, 1), Err(POLICY_VIOLATION));
    assert_eq!(client.values("t", 0), ["v"]);
    client.set_config("t", "cleanup.policy", Some("compact,delete")).unwrap();
    assert_eq!(client.delete_records("t", 0, 1), Ok(1));
}
