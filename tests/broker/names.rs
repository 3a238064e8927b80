//! Which names each protocol creates and uses. The codes are those that Apache Kafka 4.4 gives.

use mortarmq::client::{Client, ConsumerOptions};
use mortarmq::protocol::{DeclareOptions, Publish};
use serde_json::{Value, json};

use crate::backups::{create, restored};
use crate::rig::kafka::{
    self, EARLIEST, INVALID_REQUEST, INVALID_TOPIC, Producer, TOPIC_ALREADY_EXISTS,
    TOPIC_AUTHORIZATION_FAILED, UNKNOWN_TOPIC_OR_PARTITION, batch,
};
use crate::rig::sqs::{self, bodies, policy};
use crate::rig::{Cluster, Kafka, Node, Sqs, Teams, block_on, lines, message, scratch, until};

fn start() -> (Node, Kafka) {
    let node = Node::start(&[kafka::LISTEN, sqs::LISTEN, "shards=3"]);
    let client = Kafka::connect(&node);
    (node, client)
}

fn listed(client: &mut Kafka) -> Vec<String> {
    let topics = client.list_topics().into_iter().filter(|topic| !topic.is_internal);
    let mut names: Vec<_> = topics.map(|topic| topic.name).collect();
    names.sort();
    names
}

fn partitions(client: &mut Kafka, topic: &str) -> usize {
    client.metadata(topic, false).unwrap().partitions
}

/// The values of a topic's dead letters, sorted.
fn letters(node: &Node, topic: &str) -> Vec<String> {
    let value =
        |row| serde_json::from_str::<Value>(row).unwrap()["value"].as_str().unwrap().to_owned();
    let mut values: Vec<_> =
        node.ok(&format!("dlq list {topic} --json")).lines().map(value).collect();
    values.sort();
    values
}

/// Publishes one message for each partition, and has the group `g` fail them all.
fn fail_one_in_each(node: &Node, topic: &str, partitions: usize, value: &str) {
    let before = letters(node, topic).len();
    node.ok(&format!("groups create g --topic {topic}"));
    node.ok(&format!("groups configure g --topic {topic} --max-attempts 1"));
    node.cli(&format!("pub {topic}"), lines(partitions, |_| value.to_owned()).as_bytes()).ok();
    node.cli(&format!("sub {topic} --group g --count {partitions} --exec false"), b"");
    until("they are dead letters", || letters(node, topic).len() == before + partitions);
}

#[test]
fn kafka_creates_no_name_that_kafka_refuses() {
    let (_node, mut client) = start();
    for name in ["orders ", "a,b", "", ".", "..", "é", "$x", "a b.dlq", &"y".repeat(250)] {
        assert_eq!(client.metadata(name, true), Err(INVALID_TOPIC), "{name:?}");
        assert_eq!(client.metadata(name, false), Err(INVALID_TOPIC));
        assert_eq!(client.create_topic(name, 1, &[]), Err(INVALID_TOPIC));
        assert_eq!(client.describe_configs(name), Err(INVALID_TOPIC));
        assert_eq!(client.produce(name, 0, &["v"]), Err(UNKNOWN_TOPIC_OR_PARTITION));
        assert_eq!(client.delete_topic(name), Err(UNKNOWN_TOPIC_OR_PARTITION));
    }
    client.create_topic("p.q", 1, &[]).unwrap();
    assert_eq!(client.create_topic("p_q", 1, &[]), Err(INVALID_TOPIC));
    assert_eq!(client.metadata("p_q", true), Err(UNKNOWN_TOPIC_OR_PARTITION));
    // Kafka would not have `p.q.dlq`, so that is in nobody's way.
    client.create_topic("p.q_dlq", 1, &[]).unwrap();
    assert_eq!(listed(&mut client), ["p.q", "p.q_dlq"]);
}

#[test]
fn every_protocol_uses_a_name_that_only_kafka_creates() {
    let (node, mut client) = start();
    for name in ["...", ".a", "b.", "c..d", "__mine", &"x".repeat(249)] {
        if name.contains('.') {
            node.cli(&format!("topics create {name}"), b"").fails(4, "0x000B");
        }
        assert_eq!(client.metadata(name, true).unwrap().partitions, 1);
        client.produce(name, 0, &["kafka"]).unwrap();
        assert!(node.ok(&format!("topics create {name}")).starts_with("existed"));
        assert!(node.wire().declare_as(name, 0, DeclareOptions::NONE).unwrap().existed);
        node.ok(&format!("pub {name} native"));
        let queues = Sqs::new(&node);
        queues.create(name, json!({}));
        assert_eq!(queues.receive(name, 30).len(), 2);
        assert_eq!(node.ok(&format!("sub {name} --group g --count 2")), "kafka\nnative\n");
        assert_eq!(letters(&node, name).len(), 0);
        node.ok(&format!("topics delete {name} --yes"));
    }
    assert_eq!(listed(&mut client).len(), 0);
}

#[test]
fn kafka_uses_a_name_that_only_a_native_client_creates() {
    let (node, mut client) = start();
    node.wire().declare("a, é", 1);
    client.produce("a, é", 0, &["v"]).unwrap();
    assert_eq!(client.values("a, é", 0), ["v"]);
    assert_eq!(client.create_topic("a, é", 1, &[]), Err(TOPIC_ALREADY_EXISTS));
    client.delete_topic("a, é").unwrap();
}

#[test]
fn kafkas_internal_names_are_never_ordinary_topics() {
    let (node, mut client) = start();
    for name in ["__transaction_state", "__share_group_state", "__cluster_metadata"] {
        assert_eq!(client.metadata(name, true), Err(UNKNOWN_TOPIC_OR_PARTITION));
        assert_eq!(client.create_topic(name, 1, &[]), Err(INVALID_REQUEST));
    }
    let name = "__consumer_offsets";
    node.cli(&format!("topics create {name}"), b"").fails(4, "0x000B");
    assert!(
        Sqs::new(&node).try_create(name, json!({})).unwrap_err().contains("InvalidParameterValue")
    );
    let shown = client.metadata(name, true).unwrap();
    assert!(shown.is_internal && client.list_topics() == [shown]);
    assert_eq!(client.describe_configs(name).unwrap()["cleanup.policy"], "compact");
    assert_eq!(client.create_topic(name, 1, &[]), Err(TOPIC_ALREADY_EXISTS));
    assert_eq!(client.produce(name, 0, &["v"]), Err(INVALID_TOPIC));
    assert_eq!(client.delete_topic(name), Err(INVALID_TOPIC));
    assert_eq!(client.fetch(name, 0, 0).err(), Some(TOPIC_AUTHORIZATION_FAILED));
    assert_eq!(client.list_offset(name, 0, EARLIEST), Err(TOPIC_AUTHORIZATION_FAILED));
    assert_eq!(node.ok("topics list"), "");
}

#[test]
fn a_topic_of_kafkas_gets_one_partition_unless_a_default_was_set() {
    for (setting, expected) in [("shards=1", [1, 1, 4]), ("partition_default_count=4", [4; 3])] {
        let node = Node::start(&[kafka::LISTEN, setting]);
        let mut client = Kafka::connect(&node);
        client.metadata("asked", true).unwrap();
        client.create_topic("created", -1, &[]).unwrap();
        node.ok("topics create native");
        assert_eq!(
            ["asked", "created", "native"].map(|name| partitions(&mut client, name)),
            expected
        );
    }
}

#[test]
fn an_applications_own_dead_letters_lie_beside_the_brokers() {
    let (mut node, mut client) = start();
    node.ok("topics create orders --partitions 2");
    fail_one_in_each(&node, "orders", 2, "broker");
    node.cli("topics delete orders.dlq --yes", b"").fails(4, "0x000B");
    assert_eq!(listed(&mut client), ["orders"]);
    let from_client =
        batch(&[(Some("k"), Some("own"))], Some(Producer { id: 7, epoch: 0, sequence: 0 }));
    for _ in 0..2 {
        assert_eq!(client.produce_batch("orders.dlq", 1, &from_client), Ok(1));
    }
    assert_eq!(listed(&mut client), ["orders", "orders.dlq"]);
    assert_eq!(letters(&node, "orders"), ["broker", "broker", "own"]);
    assert_eq!(node.cli("dlq redrive orders", b"").warns("skipped"), "2\t0\t1\n");

    client.delete_topic("orders").unwrap();
    node.restart();
    assert_eq!(listed(&mut Kafka::connect(&node)), ["orders.dlq"]);
    assert!(node.ok("topics list").starts_with("orders.dlq\t2\t"));
    assert_eq!(letters(&node, "orders").len(), 3);
}

#[test]
fn kafka_empties_a_dead_letter_topic_that_only_the_broker_has_written() {
    let (node, mut client) = start();
    node.ok("topics create orders --partitions 2");
    fail_one_in_each(&node, "orders", 2, "before");
    client.delete_topic("orders.dlq").unwrap();
    fail_one_in_each(&node, "orders", 2, "after");
    assert_eq!(letters(&node, "orders"), ["after", "after"]);
    assert_eq!(listed(&mut client), ["orders"]);
    assert_eq!(client.delete_topic("other.dlq"), Err(UNKNOWN_TOPIC_OR_PARTITION));
}

#[test]
fn a_native_client_writes_a_dead_letter_topic_once_it_is_an_applications() {
    let (mut node, mut client) = start();
    node.ok("topics create orders --partitions 2");
    node.cli("pub orders.dlq early", b"").fails(4, "0x000B");
    let id = node
        .wire()
        .declare_as("orders.dlq", 0, DeclareOptions::NONE.lookup(true))
        .unwrap()
        .topic_id;
    let publish = Publish { key: b"k", ..message(id, 7, 1, b"retried") };
    assert_eq!(node.wire().publish(publish), Err(0x000B));

    client.produce("orders.dlq", 0, &["kafka"]).unwrap();
    for is_repeat in [false, true] {
        assert_eq!(node.wire().publish(publish).unwrap().options.deduplicated, is_repeat);
        node.restart();
    }
    node.cli("pub orders.dlq later --delay 1s", b"").fails(4, "leave out the delay");
    let headers = ["group", "sequence", "attempts", "reason", "failed-unix-ms"];
    let headers = headers.map(|name| format!(" --header mq-{name}=1")).concat();
    node.cli(&format!("pub orders.dlq forged{headers}"), b"").fails(4, "the broker's own");
    assert_eq!(letters(&node, "orders"), ["kafka", "retried"]);

    Kafka::connect(&node).create_topic("app.dlq", 3, &[]).unwrap();
    node.cli("pub app.dlq", lines(50, |number| number.to_string()).as_bytes()).ok();
    assert_eq!(node.ok("sub app.dlq --group g --count 50").lines().count(), 50);
}

#[test]
fn a_grant_on_a_dead_letter_topic_is_enough_to_list_it() {
    let teams = Teams::new(&["auditor --consume orders.dlq", "sender --publish orders"]);
    let node = Node::start(&teams.settings());
    teams.root(&node, "topics create orders");
    teams.kafka(&node, "root").produce("orders.dlq", 0, &["letter"]).unwrap();
    assert!(teams.cli(&node, "auditor", "dlq list orders").ok().ends_with("letter\n"));
    teams.cli(&node, "auditor", "peek orders").fails(4, "0x000C");
    teams.cli(&node, "sender", "dlq list orders").fails(4, "0x000C");
}

#[test]
fn a_dead_letter_topic_comes_before_its_topics_and_outlives_each() {
    let (mut node, mut client) = start();
    client.create_topic("orders.dlq", 2, &[("retention.ms", "864000000")]).unwrap();
    assert_eq!(client.metadata("orders", false), Err(UNKNOWN_TOPIC_OR_PARTITION));
    client.produce("orders.dlq", 1, &["own"]).unwrap();
    client.commit("audit", "orders.dlq", 1, 1).unwrap();
    node.ok("groups create readers --topic orders.dlq");
    let mut total = 1;
    for (count, most) in [(1, 2), (7, 7), (3, 7)] {
        client.create_topic("orders", count as i32, &[]).unwrap();
        assert_eq!(
            [partitions(&mut client, "orders"), partitions(&mut client, "orders.dlq")],
            [count, most]
        );
        assert_eq!(client.list_offset("orders", 0, kafka::LATEST), Ok(0));
        fail_one_in_each(&node, "orders", count, "broker");
        total += count;
        assert!(
            node.cli("dlq redrive orders", b"").warns("skipped").starts_with(&format!("{count}\t"))
        );
        assert_eq!(
            node.ok(&format!("sub orders --group g --count {count}")).lines().count(),
            count
        );
        client.commit("audit", "orders.dlq", most as i32 - 1, 1).unwrap();
        node.kill();
        node.restart();
        client = Kafka::connect(&node);
        client.delete_topic("orders").unwrap();
    }
    assert_eq!(client.describe_configs("orders.dlq").unwrap()["retention.ms"], "864000000");
    assert_eq!(
        node.ok(&format!("sub orders.dlq --group readers --count {total}")).lines().count(),
        total
    );

    node.ok("topics create orders --partitions 2");
    node.ok("pub orders kept");
    let dir = scratch();
    create(&node.address("client"), dir.path());
    let copy = restored(dir.path(), &[]);
    assert_eq!(
        (letters(&copy, "orders").len(), copy.ok("peek orders").lines().count()),
        (total, 1)
    );

    client.delete_topic("orders").unwrap();
    client.delete_topic("orders.dlq").unwrap();
    assert_eq!((listed(&mut client).len(), node.ok("topics list")), (0, String::new()));
}

#[test]
fn a_dead_letter_topic_that_is_deleted_before_its_topic_goes_on_taking_its_letters() {
    let (node, mut client) = start();
    client.create_topic("orders", 2, &[]).unwrap();
    fail_one_in_each(&node, "orders", 2, "early");
    client.create_topic("orders.dlq", 5, &[]).unwrap();
    assert_eq!(client.create_topic("orders.dlq", 5, &[]), Err(TOPIC_ALREADY_EXISTS));
    client.produce("orders.dlq", 4, &["own"]).unwrap();
    client.set_config("orders.dlq", "retention.ms", Some("864000000")).unwrap();
    assert_eq!(letters(&node, "orders"), ["early", "early", "own"]);

    client.delete_topic("orders.dlq").unwrap();
    assert_eq!((listed(&mut client), letters(&node, "orders").len()), (vec!["orders".into()], 0));
    fail_one_in_each(&node, "orders", 2, "late");
    client.delete_topic("orders").unwrap();
    assert_eq!(client.metadata("orders.dlq", false), Err(UNKNOWN_TOPIC_OR_PARTITION));
    for name in ["orders.dlq", "orders.dlq.dlq", ".dlq"] {
        assert_eq!(client.metadata(name, true).unwrap().partitions, 1);
        assert_eq!(client.produce(name, 0, &["v"]), Ok(0));
    }
}

#[test]
fn a_native_reader_is_told_to_join_again_when_a_dead_letter_topic_gains_partitions() {
    let (node, mut client) = start();
    node.ok("topics create orders --partitions 1");
    client.produce("orders.dlq", 0, &["before"]).unwrap();
    client.delete_topic("orders").unwrap();
    block_on(async {
        let native = Client::connect(&node.address("client")).await.unwrap();
        let join =
            async || native.consumer("orders.dlq", "g", ConsumerOptions::default()).await.unwrap();
        let mut reader = join().await;
        reader.next().await.unwrap().ack();
        reader.flush().await.unwrap();
        client.create_topic("orders", 6, &[]).unwrap();
        client.produce("orders.dlq", 5, &["after"]).unwrap();
        assert!(reader.next().await.unwrap_err().to_string().contains("subscribe again"));
        assert_eq!(join().await.next().await.unwrap().value(), b"after");
    });
}

#[test]
fn a_queues_dead_letter_queue_gets_its_own_letters_and_no_others() {
    let (node, mut client) = start();
    let queues = Sqs::new(&node);
    queues.create("failed", json!({}));
    for count in [1, 6] {
        client.create_topic("jobs", count, &[]).unwrap();
        queues.create("jobs", policy("failed"));
        client.produce("jobs.dlq", count - 1, &["own"]).unwrap();
        client.produce("jobs", count - 1, &["job"]).unwrap();
        assert_eq!(bodies(&queues.receive("jobs", 0)), "job");
        let mut failed = Vec::new();
        until("the job has failed", || {
            failed = queues.receive("failed", 30);
            !failed.is_empty()
        });
        assert_eq!(bodies(&failed), "job");
        queues.delete("failed", &failed[0]).unwrap();
        client.delete_topic("jobs").unwrap();
    }
    queues.delete_queue("failed").unwrap();
    assert_eq!(letters(&node, "jobs"), ["job", "job", "own", "own"]);
}

#[test]
fn every_node_of_a_spread_cluster_has_a_dead_letter_topic_that_stands_alone() {
    let mut cluster = Cluster::start(&[kafka::LISTEN, "shards=3", "segment_max_bytes=1MiB"]);
    cluster.ok("cluster configure --leaders spread");
    cluster.settle();
    let mut client = Kafka::connect(&cluster.nodes[0]);
    client.create_topic("orders.dlq", 1, &[]).unwrap();
    until("it is stored", || client.produce("orders.dlq", 0, &["own"]).is_ok());
    for _ in 0..2 {
        cluster.ok("topics create orders --partitions 6");
        fail_one_in_each(&cluster.nodes[1], "orders", 6, "broker");
        cluster.ok("topics delete orders --yes");
    }
    cluster.nodes[0].kill();
    assert_eq!(cluster.ok("dlq list orders").lines().count(), 13);
}
