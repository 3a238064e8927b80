//! One key has one partition, whichever protocol writes it.

use std::collections::BTreeMap;
use std::sync::Barrier;

use mortarmq::client::{Client, Message};
use mortarmq::protocol::KeyHash::{Crc32, Fnv1a32, Murmur2, Sarama};
use mortarmq::protocol::{KeyHash, Publish, PublishOptions};
use serde_json::{Value, json};

use crate::rig::kafka::{self, INVALID_RECORD, Outcome, Producer, batch};
use crate::rig::{Cluster, Kafka, Node, Sqs, block_on, lines, message, sqs, until, until_some};

const PARTITIONS: u16 = 4;
const DISAGREE: &str = "do not put keys where the topic's key hash does";
const SPLIT: &str = "may hold one key in two partitions";

fn start() -> Node {
    Node::start(&[kafka::LISTEN, sqs::LISTEN, "shards=2"])
}

fn create(node: &Node, topic: &str) {
    node.ok(&format!("topics create {topic} --partitions {PARTITIONS}"));
}

fn keys() -> impl Iterator<Item = String> + Clone {
    (0..20).map(|number| format!("key-{number}"))
}

fn partition_for(hash: KeyHash, key: &str) -> u16 {
    hash.partition(key.as_bytes(), PARTITIONS)
}

/// A key whose partitions under the hashes, in the order of [`KeyHash::ALL`], pass a test.
fn key_where(test: impl Fn([u16; 4]) -> bool) -> String {
    let mut all = (0..10_000).map(|number| format!("key-{number}"));
    all.find(|key| test(KeyHash::ALL.map(|hash| partition_for(hash, key)))).unwrap()
}

/// Writes a key as a Kafka client with this hash does.
fn produce(client: &mut Kafka, topic: &str, hash: KeyHash, key: &str) -> Outcome<i64> {
    client.produce_keyed(topic, partition_for(hash, key).into(), key, Some("kafka"))
}

fn produce_all(node: &Node, topic: &str, hash: KeyHash) {
    let mut client = Kafka::connect(node);
    for key in keys() {
        produce(&mut client, topic, hash, &key).unwrap();
    }
}

fn publish_all(node: &Node, topic: &str, value: &str) -> crate::rig::Ran {
    let input = lines(20, |number| format!("key-{number}:{value}"));
    node.cli(&format!("pub {topic} --key-separator :"), input.as_bytes())
}

fn messages(node: &Node, topic: &str) -> Vec<Value> {
    let rows = node.ok(&format!("peek {topic} --count 100000 --json"));
    rows.lines().map(|row| serde_json::from_str(row).unwrap()).collect()
}

#[track_caller]
fn assert_placed_by(node: &Node, topic: &str, hash: KeyHash, count: usize) {
    let messages = messages(node, topic);
    for message in &messages {
        assert_eq!(
            message["partition"],
            partition_for(hash, message["key"].as_str().unwrap()),
            "{message}"
        );
    }
    assert_eq!(messages.len(), count);
}

fn describe(node: &Node, topic: &str) -> Value {
    let answer: Value =
        serde_json::from_str(&node.ok(&format!("topics describe {topic} --json"))).unwrap();
    answer["topic"].clone()
}

#[test]
fn each_hash_agrees_with_the_clients_that_it_is_named_for() {
    for (key, partitions) in [
        ("a", [220, 76, 907, 524]),
        ("key-1", [238, 238, 538, 640]),
        ("order-17", [102, 194, 420, 961]),
        ("a-somewhat-longer-key", [555, 555, 310, 169]),
    ] {
        assert_eq!(KeyHash::ALL.map(|hash| hash.partition(key.as_bytes(), 1000)), partitions);
    }
}

#[test]
fn native_tombstones_delete_the_keys_that_any_kafka_client_wrote() {
    let mut node = start();
    let hashes = [("murmur2", Murmur2), ("crc32", Crc32), ("sarama", Sarama)];
    for (topic, hash) in hashes {
        create(&node, topic);
        node.ok(&format!("topics configure {topic} --compact --max-compaction-lag 1ms"));
        assert_eq!(describe(&node, topic)["key_hash"], Value::Null);
        produce_all(&node, topic, hash);
    }
    node.kill();
    node.restart();
    for (topic, hash) in hashes {
        assert!(
            node.ok(&format!("topics describe {topic}")).ends_with(&format!("{topic}\tfalse\t0\n"))
        );
        publish_all(&node, topic, "").ok();
        until("only tombstones are left", || {
            messages(&node, topic).iter().all(|message| message["value"] == "")
        });
        assert_placed_by(&node, topic, hash, 20);
    }
}

#[test]
fn queues_and_scheduled_messages_follow_the_key_hash() {
    let node = start();
    create(&node, "t");
    assert!(node.ok("topics configure t --key-hash crc32 --json").contains("crc32"));
    let queues = Sqs::new(&node);
    queues.create("t", json!({}));
    for key in keys() {
        queues
            .call("SendMessage", "t", json!({"MessageBody": "sqs", "MessageGroupId": key}))
            .unwrap();
    }
    let input = lines(20, |number| format!("key-{number}:later"));
    node.cli("pub t --key-separator : --delay 1ms", input.as_bytes()).ok();
    until("all are due", || messages(&node, "t").len() == 40);
    assert_placed_by(&node, "t", Crc32, 40);
    let partitions = node.ok("explain t --key key-3");
    let partitions: Vec<_> =
        partitions.lines().map(|row| row[..1].parse::<u16>().unwrap()).collect();
    assert_eq!(partitions, [partition_for(Crc32, "key-3"); 2]);
    node.cli("topics configure t.dlq --key-hash crc32", b"").fails(4, "key hash of its topic");
}

#[test]
fn a_retry_lands_where_its_first_try_did_while_later_keys_narrow_the_hash() {
    let node = start();
    create(&node, "t");
    node.ok("topics configure t --compact");
    let in_doubt =
        key_where(|[fnv, sarama, crc, murmur]| crc == murmur && ![fnv, sarama].contains(&crc));
    let telling = key_where(|[.., crc, murmur]| crc != murmur);
    let (mut client, mut wire) = (Kafka::connect(&node), node.wire());
    produce(&mut client, "t", Crc32, &in_doubt).unwrap();
    let publish = Publish { key: in_doubt.as_bytes(), ..message(wire.declare("t", 0), 7, 1, b"v") };
    assert_eq!(wire.publish(publish).unwrap().sequence, 2);

    produce(&mut client, "t", Crc32, &telling).unwrap();
    assert_eq!(describe(&node, "t")["key_hash"], "crc32");
    assert!(wire.publish(publish).unwrap().options.deduplicated);
    node.ok(&format!("pub t v --key {telling}"));
    assert_placed_by(&node, "t", Crc32, 4);
}

#[test]
fn a_retry_lands_where_its_first_try_did_after_an_operator_has_changed_the_hash() {
    let mut node = start();
    let topic = node.wire().declare("t", PARTITIONS);
    let keys: Vec<_> = keys().collect();
    let by_seq = |seq: usize| Publish {
        key: keys[seq % 20].as_bytes(),
        ..message(topic, 7, seq as u64, b"v")
    };
    let by_id = |at: usize| Publish {
        options: PublishOptions::NONE.dedup_id(keys[at].as_bytes()),
        key: keys[at].as_bytes(),
        ..message(topic, 0, 0, b"v")
    };
    let repeats = |node: &Node, seqs| {
        let (mut wire, all) = (node.wire(), (1..=seqs).map(by_seq).chain((0..20).map(by_id)));
        all.filter(|publish| wire.publish(*publish).unwrap().options.deduplicated).count()
    };
    assert_eq!(repeats(&node, 20), 0);
    node.ok("topics configure t --key-hash murmur2");
    assert_eq!(repeats(&node, 60), 40);
    node.restart();
    assert_eq!(repeats(&node, 60), 80);
    let moved = |message: &&Value| {
        message["partition"] != partition_for(Fnv1a32, message["key"].as_str().unwrap())
    };
    let moving =
        keys.iter().filter(|key| partition_for(Fnv1a32, key) != partition_for(Murmur2, key));
    assert_eq!(messages(&node, "t").iter().filter(moved).count(), 2 * moving.count());
}

#[test]
fn kafkas_keys_are_refused_if_they_come_second_where_order_is_relied_on() {
    let node = start();
    let queues = Sqs::new(&node);
    for topic in ["compacted", "ordered", "jobs.fifo"] {
        create(&node, topic);
    }
    node.ok("topics configure compacted --compact");
    node.ok("groups create g --topic ordered");
    node.ok("groups configure g --topic ordered --ordered");
    queues.create("jobs.fifo", json!({"FifoQueue": "true", "ContentBasedDeduplication": "true", "DeduplicationScope": "messageGroup"}));
    node.ok("pub compacted v --key first");
    node.ok("pub ordered v --key first");
    queues
        .call("SendMessage", "jobs.fifo", json!({"MessageBody": "v", "MessageGroupId": "first"}))
        .unwrap();

    let (mut client, stray) = (Kafka::connect(&node), key_where(|[fnv, .., murmur]| fnv != murmur));
    let partition = partition_for(Murmur2, &stray);
    let fitting: Vec<_> = (0..200)
        .map(|number| format!("key-{number}"))
        .filter(|key| partition_for(Fnv1a32, key) == partition)
        .collect();
    let records: Vec<_> =
        fitting.iter().chain([&stray]).map(|key| (Some(&**key), Some("v"))).collect();
    for topic in ["compacted", "ordered", "jobs.fifo"] {
        assert_eq!(
            client.produce_batch(topic, partition.into(), &batch(&records, None)),
            Err(INVALID_RECORD)
        );
        assert!(client.reason.contains("--key-hash"), "{}", client.reason);
        produce(&mut client, topic, Fnv1a32, &stray).unwrap();
        assert_placed_by(&node, topic, Fnv1a32, 2);
        node.cli(&format!("topics configure {topic} --key-hash murmur2"), b"").warns(SPLIT);
        produce(&mut client, topic, Murmur2, &stray).unwrap();
    }
}

#[test]
fn a_topic_that_only_kafka_writes_refuses_nothing_and_native_keys_then_come_second() {
    let node = start();
    for (topic, setting) in [("unset", ""), ("set", " --key-hash sarama")] {
        create(&node, topic);
        node.ok(&format!("topics configure {topic} --compact{setting}"));
        let queues = Sqs::new(&node);
        queues.create(topic, json!({}));
        produce_all(&node, topic, Murmur2);
        produce_all(&node, topic, Crc32);
        publish_all(&node, topic, "v").fails(4, "--key-hash");
        let sent =
            queues.call("SendMessage", topic, json!({"MessageBody": "v", "MessageGroupId": "k"}));
        assert!(sent.unwrap_err().contains("InvalidParameterValue"));
        node.ok(&format!("topics configure {topic} --key-hash crc32"));
        produce_all(&node, topic, Murmur2);
        assert_eq!(describe(&node, topic)["produced"], 60);

        node.ok(&format!("topics configure {topic} --key-hash murmur2"));
        publish_all(&node, topic, "v").ok();
    }
}

#[test]
fn kafka_is_never_refused_once_it_has_come_first() {
    let mut node = start();
    let in_doubt = key_where(|[.., crc, murmur]| crc == murmur);
    let telling = key_where(|[.., crc, murmur]| crc != murmur);
    for (topic, setting) in [("guessed", ""), ("set", " --key-hash murmur2")] {
        create(&node, topic);
        node.ok(&format!("topics configure {topic} --compact{setting}"));
        produce(&mut Kafka::connect(&node), topic, Crc32, &in_doubt).unwrap();
        node.ok(&format!("pub {topic} v --key {telling}"));
        node.restart();
        produce_all(&node, topic, Crc32);
        publish_all(&node, topic, "v").fails(4, "--key-hash");
        node.cli(&format!("topics configure {topic} --key-hash crc32"), b"").warns(SPLIT);
        publish_all(&node, topic, "v").ok();
        produce_all(&node, topic, Sarama);
    }
}

#[test]
fn whoever_begins_to_rely_on_order_by_key_is_warned_of_split_keys() {
    let node = start();
    for topic in ["strayed", "rehashed", "jobs.fifo", "sound"] {
        create(&node, topic);
        publish_all(&node, topic, "v").ok();
    }
    produce_all(&node, "strayed", Crc32);
    produce_all(&node, "jobs.fifo", Crc32);
    node.cli("topics configure rehashed --key-hash crc32", b"").warns(SPLIT);
    assert!(!node.log().contains(SPLIT));
    Sqs::new(&node)
        .create("jobs.fifo", json!({"FifoQueue": "true", "DeduplicationScope": "messageGroup"}));
    node.logs(SPLIT);

    let warnings = |topic: &str| {
        node.ok(&format!("groups create g --topic {topic}"));
        [
            format!("topics configure {topic} --compact"),
            format!("groups configure g --topic {topic} --ordered"),
        ]
        .map(|command| {
            let ran = node.cli(&command, b"");
            let warns = ran.stderr.contains(SPLIT);
            ran.ok();
            warns
        })
    };
    assert_eq!(["strayed", "rehashed", "sound"].map(warnings), [[true; 2], [true; 2], [false; 2]]);

    node.ok("topics purge strayed --yes");
    node.ok("topics configure strayed --key-hash crc32");
    produce_all(&node, "strayed", Crc32);
    assert_eq!(warnings("strayed"), [false; 2]);
}

#[test]
fn a_compacted_topic_keeps_the_hash_of_its_keys_until_it_is_emptied() {
    let node = start();
    create(&node, "t");
    produce_all(&node, "t", Crc32);
    node.cli("topics configure t --compact --key-hash murmur2", b"").fails(4, "topics purge");
    node.ok("pub t keyless");
    node.ok("topics configure t --compact");
    node.cli("topics configure t --key-hash murmur2", b"").fails(4, "topics purge");
    assert!(!node.ok("topics configure t --key-hash crc32 --json").contains(SPLIT));
    node.ok("topics purge t --yes");
    assert!(!node.ok("topics configure t --key-hash murmur2 --json").contains(SPLIT));
    publish_all(&node, "t", "v").ok();
    assert_placed_by(&node, "t", Murmur2, 20);
}

#[test]
fn elsewhere_a_stray_key_is_stored_where_it_was_put_and_counted_and_logged_once() {
    let mut node = start();
    create(&node, "t");
    publish_all(&node, "t", "v").ok();
    produce_all(&node, "t", Murmur2);
    let strays: Vec<_> =
        keys().filter(|key| partition_for(Fnv1a32, key) != partition_for(Murmur2, key)).collect();
    let (mut client, producer) = (Kafka::connect(&node), Producer { id: 7, epoch: 0, sequence: 0 });
    let retried = batch(&[(Some(&strays[0]), Some("kafka"))], Some(producer));
    for _ in 0..2 {
        client.produce_batch("t", partition_for(Murmur2, &strays[0]).into(), &retried).unwrap();
    }
    for message in messages(&node, "t") {
        let hash = if message["value"] == "kafka" { Murmur2 } else { Fnv1a32 };
        assert_eq!(message["partition"], partition_for(hash, message["key"].as_str().unwrap()));
    }
    node.logs(DISAGREE);
    assert_eq!(node.log().matches(DISAGREE).count(), 1);
    node.restart();
    let topic = &node.json("/stats?topic=t")["topics"][0];
    assert_eq!(
        (&topic["key_hash"], &topic["misplaced_keys"]),
        (&json!("fnv1a32"), &json!(strays.len() + 1))
    );
}

#[test]
fn a_publish_that_places_no_key_decides_nothing() {
    let node = start();
    let mut wire = node.wire();
    let plain = message(wire.declare("t", PARTITIONS), 0, 0, b"v");
    wire.publish(Publish { key: b"k", partition: 1, ..plain }).unwrap();
    wire.publish(Publish { options: PublishOptions::NONE.dedup_id(b"id"), ..plain }).unwrap();
    assert_eq!(wire.publish(Publish { key: b"k", producer_seq: 1, ..plain }), Err(0x0013));
    produce_all(&node, "t", Murmur2);
    assert_eq!(describe(&node, "t")["key_hash"], "murmur2");
    let again = wire.publish(Publish { options: PublishOptions::NONE.dedup_id(b"id"), ..plain });
    assert!(again.unwrap().options.deduplicated);
}

fn spread() -> Cluster {
    let cluster = Cluster::start(&[kafka::LISTEN, "shards=3", "segment_max_bytes=1MiB"]);
    cluster.ok("cluster configure --leaders spread");
    cluster.settle();
    cluster
}

#[test]
fn of_two_first_writers_on_two_nodes_one_decides() {
    let cluster = spread();
    let key = key_where(|[fnv, sarama, crc, murmur]| ![fnv, sarama, crc].contains(&murmur));
    for round in 0..12 {
        let topic = format!("t{round}");
        let (native, other) = (&cluster.nodes[round % 3], &cluster.nodes[(round + 1) % 3]);
        create(native, &topic);
        native.ok(&format!("topics configure {topic} --compact"));
        let (mut wire, mut client, barrier) =
            (native.wire(), Kafka::connect(other), Barrier::new(2));
        let publish =
            Publish { key: key.as_bytes(), ..message(wire.declare(&topic, 0), 7, 1, b"v") };
        until("the other node knows it", || client.list_offset(&topic, 0, kafka::LATEST).is_ok());
        let produced = std::thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                wire.publish(publish).unwrap();
            });
            barrier.wait();
            produce(&mut client, &topic, Murmur2, &key)
        });
        match produced {
            Ok(_) => assert_placed_by(native, &topic, Murmur2, 2),
            Err(code) => {
                assert_eq!(code, INVALID_RECORD);
                assert_placed_by(native, &topic, Fnv1a32, 1);
            }
        }
    }
}

/// Such a client keeps the routes that it began with, and orders only each shard's messages.
#[test]
fn a_client_that_routes_by_the_default_hash_has_all_stored_once_and_each_key_in_order() {
    let mut cluster = spread();
    cluster.ok(&format!("topics create t --partitions {PARTITIONS}"));
    let topic = cluster.nodes[0].wire().declare("t", 0);
    let routes = block_on(async {
        let client = Client::connect(&cluster.servers).await.unwrap();
        client.admin(&json!({"command": "topics routes", "topic": "t"})).await.unwrap()
    });
    let keys: Vec<_> = keys().collect();
    let key_of = |seq: u64| &keys[seq as usize % 20];
    let repeats = |cluster: &Cluster, hash: KeyHash, seqs: std::ops::Range<u64>| {
        let mut count = 0;
        for (shard, node) in cluster.nodes.iter().enumerate().rev() {
            until("it knows the hash", || describe(node, "t")["key_hash"] == json!(hash));
            let mut wire = node.wire();
            let way =
                |seq: &u64| &routes["shards"][usize::from(partition_for(Fnv1a32, key_of(*seq)))];
            for seq in seqs.clone().filter(|seq| way(seq) == shard) {
                let publish =
                    Publish { key: key_of(seq).as_bytes(), ..message(topic, 7, seq, b"v") };
                let published = until_some("it is taken", || match wire.publish(publish) {
                    Err(0x4001 | 0x6000..) => None,
                    answer => Some(answer.unwrap()),
                });
                count += usize::from(published.options.deduplicated);
            }
        }
        count
    };
    until("Kafka's node knows it", || {
        Kafka::connect(&cluster.nodes[0]).metadata("t", false).is_ok()
    });
    produce_all(&cluster.nodes[0], "t", Crc32);
    assert_eq!(repeats(&cluster, Crc32, 1..41), 0);
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.heal();
    cluster.settle();
    assert_eq!(repeats(&cluster, Crc32, 1..61), 40);
    assert_placed_by(&cluster.nodes[0], "t", Crc32, 80);
    cluster.ok("topics configure t --key-hash murmur2");
    assert_eq!(repeats(&cluster, Murmur2, 1..81), 60);

    cluster.ok("groups create g --topic t");
    let mut wire = cluster.nodes[0].wire();
    wire.stream("g", topic);
    let (mut latest, mut seqs) = (BTreeMap::new(), Vec::new());
    for got in wire.drain(100) {
        if got.producer_id == 7 {
            let seq = got.producer_seq;
            assert_eq!(got.key, key_of(seq).as_bytes());
            assert!(latest.insert((key_of(seq), seq > 60), seq) < Some(seq));
            seqs.push(seq);
        }
    }
    seqs.sort_unstable();
    assert_eq!(seqs, Vec::from_iter(1..81));
}

/// Its producer is older than the decision.
async fn publish_through_a_decision(servers: &str, kafka: &Node, count: usize) {
    let client = Client::connect(servers).await.unwrap();
    client.declare("t", PARTITIONS).await.unwrap();
    let producer = client.producer("t").await.unwrap();
    producer.publish(Message::new("keyless")).await.unwrap();
    until("Kafka's node knows it", || Kafka::connect(kafka).metadata("t", false).is_ok());
    produce_all(kafka, "t", Murmur2);
    let mut sequences: BTreeMap<u16, u64> = BTreeMap::new();
    for _ in 0..count / 500 {
        let mut pending = Vec::new();
        for key in keys().cycle().take(500) {
            pending.push((producer.send(Message::new("v").key(&key)).await.unwrap(), key));
        }
        for (receipt, key) in pending {
            let receipt = receipt.await.unwrap();
            assert_eq!(receipt.partition, partition_for(Murmur2, &key));
            assert!(sequences.insert(receipt.partition, receipt.sequence) < Some(receipt.sequence));
        }
    }
}

#[test]
fn the_clients_receipts_name_the_partition_and_keep_its_order() {
    let node = start();
    block_on(publish_through_a_decision(&node.address("client"), &node, 1000));

    let mut cluster = spread();
    block_on(publish_through_a_decision(&cluster.servers, &cluster.nodes[0], 10_000));
    cluster.nodes[0].kill();
    let input = lines(2000, |number| format!("key-{}:v", number % 20));
    cluster.cli("pub t --key-separator :", input.as_bytes()).ok();
    let keyed: Vec<_> = messages(&cluster.nodes[1], "t")
        .into_iter()
        .filter(|message| message["key"] != "")
        .collect();
    assert!(
        keyed.iter().all(|message| message["partition"]
            == partition_for(Murmur2, message["key"].as_str().unwrap()))
    );
    assert_eq!(keyed.len(), 12_020);
}

#[test]
fn the_keys_that_the_last_release_stored_decide() {
    let mut node = Node::new(&[kafka::LISTEN, "shards=1"]);
    node.unpack("keys-2");
    node.restart();
    for topic in ["native", "both", "empty"] {
        produce_all(&node, topic, Murmur2);
    }
    node.cli("topics configure librdkafka --key-hash murmur2", b"").fails(4, "topics purge");
    publish_all(&node, "librdkafka", "").ok();
    until("only tombstones are left", || {
        messages(&node, "librdkafka").iter().all(|message| message["value"] == "")
    });
    let hashes = ["native", "both", "empty", "librdkafka"]
        .map(|topic| describe(&node, topic)["key_hash"].clone());
    assert_eq!(hashes, ["fnv1a32", "fnv1a32", "murmur2", "crc32"]);
}
