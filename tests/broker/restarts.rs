//! What clients see of a node that stops, dies or freezes. The simulator has the handovers under load,
//! and `tests/interop` has them under real clients.

use mortarmq::client::{Client, ConsumerOptions};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::rig::sqs::{self, bodies, finish, messages};
use crate::rig::{Cluster, Node, SINGLE, Sqs, block_on, until, until_some};

#[test]
fn a_stopping_node_fails_its_probe_ends_a_long_poll_and_lets_a_consumer_settle() {
    let mut cluster = Cluster::start(&[sqs::LISTEN, "shards=3"]);
    let node = &cluster.nodes[0];
    let (mut wire, queues) = (node.wire(), Sqs::new(node));
    queues.create("q", json!({}));
    let topic = wire.declare("t", 1);
    wire.fill(topic, 2, b"m");
    wire.stream("g", topic);
    let held = wire.take(2);
    let poll = queues.begin("ReceiveMessage", "q", json!({ "WaitTimeSeconds": 20 }));
    assert_eq!(node.http("/healthz?for=clients").0, 200);

    node.signal(Signal::SIGTERM);
    until("its probe fails", || node.http("/healthz?for=clients").0 == 404);
    assert_eq!(node.http("/healthz?for=writes").0, 503);
    assert!(messages(finish(poll)).is_empty());
    wire.ack(&held);
    assert!(wire.frame().is_none());
    drop(wire);
    assert_eq!(cluster.nodes[0].exit_code(), 0);
    until("both are delivered", || cluster.nodes[1].metrics().tally("t")[..2] == [2, 2]);
}

#[test]
fn a_fifo_receive_and_an_extended_visibility_outlive_a_single_node() {
    let mut node = Node::start(&[sqs::LISTEN]);
    let queues = Sqs::new(&node);
    queues.create("q", json!({}));
    queues.create("q.fifo", json!({ "FifoQueue": "true", "ContentBasedDeduplication": "true" }));
    queues.send("q", "a");
    let job = json!({ "MessageBody": "a", "MessageGroupId": "g" });
    queues.call("SendMessage", "q.fifo", job).unwrap();
    let hide = |queues: &Sqs, queue, held: &serde_json::Value, hidden_s: u32| {
        let change =
            json!({ "ReceiptHandle": held["ReceiptHandle"], "VisibilityTimeout": hidden_s });
        queues.call("ChangeMessageVisibility", queue, change).unwrap();
    };
    let extended = queues.receive("q", 5).remove(0);
    hide(&queues, "q", &extended, 3600);
    let received = queues.receive("q.fifo", 3600).remove(0);

    node.kill();
    node.restart();
    let queues = Sqs::new(&node);
    for (queue, held) in [("q", extended), ("q.fifo", received)] {
        assert_eq!(bodies(&queues.receive(queue, 30)), "");
        hide(&queues, queue, &held, 0);
        let again = queues.receive(queue, 30).remove(0);
        assert_eq!(again["Attributes"]["ApproximateReceiveCount"], "2");
        let first = "ApproximateFirstReceiveTimestamp";
        assert_eq!(again["Attributes"][first], held["Attributes"][first]);
    }
}

#[test]
fn a_consumer_leaves_a_frozen_node_that_the_others_have_given_up() {
    let cluster = Cluster::start(&[SINGLE]);
    let [leader, frozen] = [0, 1].map(|next| &cluster.nodes[(cluster.leader() + next) % 3]);
    cluster.ok("topics create t --partitions 1");
    block_on(async {
        let client = Client::connect(&frozen.address("client")).await.unwrap();
        let mut consumer = client.consumer("t", "g", ConsumerOptions::new()).await.unwrap();
        frozen.signal(Signal::SIGSTOP);
        leader.ok("pub t m");
        // Silence alone would end the connection after 15 s.
        let next = tokio::time::timeout(std::time::Duration::from_secs(13), consumer.next());
        assert_eq!(next.await.unwrap().unwrap().value(), b"m");
    });
}

#[test]
fn a_node_that_restarts_while_it_joins_knows_the_leader_epoch() {
    let mut cluster = Cluster::start(&[]);
    let blank = (cluster.leader() + 1) % 3;
    cluster.nodes[blank].kill();
    std::fs::remove_dir_all(cluster.nodes[blank].data_dir()).unwrap();
    cluster.nodes[blank].launch();
    let health = until_some("it knows the leader", || {
        Some(cluster.nodes[blank].json("/healthz")).filter(|health| !health["leader_id"].is_null())
    });
    assert_ne!(health["leader_epoch"], 0);
}

#[test]
fn a_repeated_fifo_receive_gets_what_the_first_got_and_no_more() {
    let mut node = Node::start(&[sqs::LISTEN]);
    let attributes = json!({ "FifoQueue": "true", "ContentBasedDeduplication": "true" });
    Sqs::new(&node).create("q.fifo", attributes);
    for body in ["a", "b", "c"] {
        let (queues, job) =
            (Sqs::new(&node), json!({ "MessageBody": body, "MessageGroupId": body }));
        queues.call("SendMessage", "q.fifo", job).unwrap();
        let request = json!({ "ReceiveRequestAttemptId": "once", "MaxNumberOfMessages": 10 });
        assert_eq!(bodies(&messages(queues.call("ReceiveMessage", "q.fifo", request))), "a");
        if body == "b" {
            node.restart();
        }
    }
}
