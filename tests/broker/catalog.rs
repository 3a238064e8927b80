//! A request sees every change to the catalog that was answered before it was sent, on any node.

use mortarmq::protocol::{Declare, DeclareOptions, ErrorCode, Request};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::rig::kafka::{self, UNKNOWN_TOPIC_OR_PARTITION};
use crate::rig::{Cluster, Kafka, Node, Sqs, Teams, message, sqs, until, until_some};

const ROUNDS: usize = 12;
const UNKNOWN_TOPIC: u16 = ErrorCode::UNKNOWN_TOPIC.0;
const LOOKUP: DeclareOptions = DeclareOptions::NONE.lookup(true);
const DELETE: DeclareOptions = DeclareOptions::NONE.delete(true);

fn start() -> Cluster {
    Cluster::start(&[kafka::LISTEN, sqs::LISTEN])
}

#[test]
fn every_node_finds_a_topic_once_it_is_created_and_not_once_it_is_deleted() {
    let cluster = start();
    let mut wires: Vec<_> = cluster.nodes.iter().map(Node::wire).collect();
    let mut kafkas: Vec<_> = cluster.nodes.iter().map(Kafka::connect).collect();
    for round in 0..ROUNDS {
        let id = wires[round % 3].declare("t", 1);
        for at in [1, 2, 0].map(|step| (round + step) % 3) {
            assert_eq!(wires[at].declare_as("t", 0, LOOKUP).map(|found| found.topic_id), Ok(id));
            wires[at].publish(message(id, 0, 0, b"m")).unwrap();
            kafkas[at].metadata("t", false).unwrap();
        }
        wires[round % 3].declare_as("t", 0, DELETE).unwrap();
        for at in [1, 2, 0].map(|step| (round + step) % 3) {
            assert_eq!(wires[at].declare_as("t", 0, LOOKUP).err(), Some(UNKNOWN_TOPIC));
            assert_eq!(wires[at].publish(message(id, 0, 0, b"m")).err(), Some(UNKNOWN_TOPIC));
            assert_eq!(kafkas[at].metadata("t", false).err(), Some(UNKNOWN_TOPIC_OR_PARTITION));
        }
    }
}

#[test]
fn a_topic_or_a_queue_that_is_found_while_another_client_creates_it_takes_messages() {
    let cluster = start();
    let (mut creator, mut writer) = (cluster.nodes[0].wire(), cluster.nodes[1].wire());
    let queues = Sqs::new(&cluster.nodes[1]);
    for round in 0..ROUNDS {
        let (topic, queue) = (format!("t{round}"), format!("q{round}"));
        let declare =
            Declare { topic: topic.as_bytes(), partitions: 8, options: DeclareOptions::NONE };
        creator.send([Request::Declare(declare)]);
        let mut lookups = (0..100_000).map(|_| writer.declare_as(&topic, 0, LOOKUP));
        let id = lookups.find_map(Result::ok).unwrap().topic_id;
        writer.fill(id, 8, b"m");
        creator.try_answer().unwrap().unwrap();

        let name = json!({ "QueueName": queue });
        let creation = Sqs::new(&cluster.nodes[0]).begin("CreateQueue", "", name.clone());
        assert!((0..10_000).any(|_| queues.call("GetQueueUrl", "", name.clone()).is_ok()));
        assert!(queues.receive(&queue, 0).is_empty());
        sqs::finish(creation).unwrap();
    }
}

#[test]
fn every_node_acts_on_a_changed_setting_at_once() {
    let cluster = start();
    let queues: Vec<_> = cluster.nodes.iter().map(Sqs::new).collect();
    let mut kafkas: Vec<_> = cluster.nodes.iter().map(Kafka::connect).collect();
    queues[0].create("q", json!({}));
    kafkas[0].create_topic("t", 1, &[]).unwrap();
    let long = "m".repeat(2000);
    for round in 0..ROUNDS {
        let (fits, next) = (round % 2 == 0, (round + 1) % 3);
        let size = if fits { "4096" } else { "1024" };
        queues[round % 3].set_attributes("q", json!({ "MaximumMessageSize": size })).unwrap();
        let sent = queues[next].call("SendMessage", "q", json!({ "MessageBody": long }));
        assert_eq!(sent.is_ok(), fits, "{sent:?}");
        kafkas[round % 3].set_config("t", "max.message.bytes", Some(size)).unwrap();
        for kafka in &mut kafkas {
            assert_eq!(kafka.produce("t", 0, &[&long]).is_ok(), fits);
        }
    }
}

#[test]
fn every_node_refuses_a_former_owner_at_once() {
    let teams = Teams::new(&["a --consume t", "b --consume t"]);
    let cluster = Cluster::start(&teams.settings());
    for command in
        ["topics create t", "groups create g --topic t", "groups configure g --topic t --shared"]
    {
        teams.root(&cluster.nodes[0], command);
    }
    for round in 0..ROUNDS {
        let owner = ["a", "b"][round % 2];
        let change =
            json!({ "command": "groups configure", "topic": "t", "group": "g", "owner": owner });
        teams.admin(&cluster.nodes[round % 3], "root", &change).unwrap();
        for (node, name) in cluster.nodes.iter().flat_map(|node| [(node, "a"), (node, "b")]) {
            let received = teams.sqs(node, name).call("ReceiveMessage", "g/t", json!({}));
            assert_eq!(received.err(), (name != owner).then(|| "AccessDenied".to_owned()));
        }
    }
}

/// The requests wait in the frozen node's sockets, so they are the first thing that it reads.
#[test]
fn a_node_that_was_frozen_during_a_change_does_not_answer_from_before_it() {
    let mut cluster = start();
    for is_leader in [false, true] {
        cluster.heal();
        let leader: usize = cluster.ok("leader get").split('\t').next().unwrap().parse().unwrap();
        let at = if is_leader { leader - 1 } else { leader % 3 };
        let (frozen, other) = (&cluster.nodes[at], &cluster.nodes[(at + 1) % 3]);
        let (gone, made) = (format!("gone{at}"), format!("made{at}"));
        let mut wire = frozen.wire();
        wire.declare(&gone, 1);

        frozen.signal(Signal::SIGSTOP);
        let declare = |name, options| other.wire().declare_as(name, 0, options);
        let id = until_some("it is created", || declare(&made, DeclareOptions::NONE).ok()).topic_id;
        declare(&gone, DELETE).unwrap();
        let lookup = Declare { topic: gone.as_bytes(), partitions: 0, options: LOOKUP };
        wire.send([Request::Declare(lookup)]);
        frozen.signal(Signal::SIGCONT);

        assert_eq!(wire.try_answer().unwrap().err(), Some(UNKNOWN_TOPIC));
        assert_eq!(wire.declare_as(&made, 0, LOOKUP).unwrap().topic_id, id);
    }
}

#[test]
fn the_last_node_finds_what_it_knows_and_calls_nothing_unknown() {
    let mut cluster = start();
    let id = cluster.nodes[0].wire().declare("t", 1);
    cluster.nodes[1..].iter_mut().for_each(Node::kill);
    let mut wire = cluster.nodes[0].wire();
    until("it doubts its catalog", || {
        assert_eq!(wire.declare_as("t", 0, LOOKUP).unwrap().topic_id, id);
        wire.declare_as("u", 0, LOOKUP).unwrap_err() == ErrorCode::METADATA_READ_ONLY.0
    });
    assert_eq!(wire.declare_as("t", 0, LOOKUP).unwrap().topic_id, id);
    Kafka::connect(&cluster.nodes[0]).metadata("t", false).unwrap();
}
