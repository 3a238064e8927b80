//! The Rust client.

use std::time::Duration;

use mortarmq::client::{Client, ClientOptions, ConsumerOptions, Delivery, Message};
use mortarmq::protocol::{ErrorCode, HeadersBuf};

use crate::rig::{Cluster, Node, SINGLE, block_on, message, until, until_some};

#[test]
fn a_handler_that_is_slower_than_a_lease_over_its_buffer_sees_each_message_once() {
    let node = Node::start(&["delivery_lease_ms=1000"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 2);
    wire.fill(topic, 60, b"v");
    block_on(async {
        let client = Client::connect(&node.address("client")).await.unwrap();
        let mut consumer = client.consumer("t", "g", ConsumerOptions::new()).await.unwrap();
        for _ in 0..60 {
            let delivery = consumer.next().await.unwrap();
            // This is the handler's work, not a wait for the broker.
            tokio::time::sleep(Duration::from_millis(50)).await;
            delivery.ack();
        }
        consumer.close().await.unwrap();
    });
    assert_eq!(
        (node.metrics().tally("t"), node.metrics().sum("group_retries_total", "t")),
        ([60, 60, 0, 0, 0], 0)
    );
}

#[test]
fn buffered_messages_are_given_back_on_revoke_and_on_drop() {
    let node = Node::start(&["delivery_lease_ms=600000"]);
    block_on(async {
        let client = Client::connect(&node.address("client")).await.unwrap();
        client.declare("t", 2).await.unwrap();
        let first = client.consumer("t", "g", ConsumerOptions::new()).await.unwrap();
        let (producer, mut headers) = (client.producer("t").await.unwrap(), HeadersBuf::new());
        headers.push("h", "x").unwrap();
        for partition in [0, 1] {
            let receipt = producer
                .publish(
                    Message::new("v").key("k").headers(headers.as_headers()).partition(partition),
                )
                .await
                .unwrap();
            assert_eq!((receipt.partition, receipt.sequence), (partition, 1));
        }
        let mut second = client.consumer("t", "g", ConsumerOptions::new()).await.unwrap();
        let revoked = second.next().await.unwrap();
        drop(first);
        let dropped = second.next().await.unwrap();
        assert_eq!((revoked.attempt(), dropped.attempt()), (1, 1));
        assert_eq!(
            (dropped.key(), dropped.value(), dropped.headers().get("h")),
            (&b"k"[..], &b"v"[..], Some(&b"x"[..]))
        );
        revoked.reject();
        dropped.nack_after(Duration::ZERO);
        let again = second.next().await.unwrap();
        assert_eq!(again.attempt(), 2);
        again.ack();
        second.flush().await.unwrap();
        assert_eq!(node.metrics().tally("t"), [2, 1, 0, 1, 0]);
    });
}

#[test]
fn what_cannot_succeed_fails_with_its_code() {
    let node = Node::start(&[]);
    block_on(async {
        let client = Client::connect(&node.address("client")).await.unwrap();
        assert_eq!(
            client.declare(&"x".repeat(256), 0).await.unwrap_err().code(),
            Some(ErrorCode::INVALID_TOPIC)
        );
        assert_eq!(client.producer("t").await.unwrap_err().code(), Some(ErrorCode::UNKNOWN_TOPIC));
        client.declare("t", 1).await.unwrap();
        let (producer, mut consumer) = (
            client.producer("t").await.unwrap(),
            client.consumer("t", "g", ConsumerOptions::new()).await.unwrap(),
        );
        assert_eq!(
            producer.publish(Message::new("").partition(1)).await.unwrap_err().code(),
            Some(ErrorCode::UNKNOWN_PARTITION)
        );
        assert!(producer.flush().await.is_err() && producer.flush().await.is_ok());
        node.ok("topics delete t");
        assert_eq!(
            producer.publish(Message::new("")).await.unwrap_err().code(),
            Some(ErrorCode::UNKNOWN_TOPIC)
        );
        assert_eq!(consumer.next().await.unwrap_err().code(), Some(ErrorCode::UNKNOWN_MEMBER));
    });
}

#[test]
fn acks_that_come_after_their_leases_each_settle_their_message() {
    let node = Node::start(&["delivery_lease_ms=300"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 20, b"v");
    block_on(async {
        let client = Client::connect(&node.address("client")).await.unwrap();
        let mut consumer = client.consumer("t", "g", ConsumerOptions::new()).await.unwrap();
        let mut held = Vec::new();
        while held.len() < 20 {
            held.push(consumer.next().await.unwrap());
        }
        node.ok("groups pause g --topic t");
        until("the leases end", || node.metrics().sum("group_in_flight", "t") == 0);
        held.into_iter().for_each(Delivery::ack);
        consumer.flush().await.unwrap();
    });
    assert_eq!(node.metrics().tally("t"), [20, 20, 0, 0, 0]);
}

#[test]
fn every_clone_of_a_producer_hears_of_a_failure_and_whether_it_is_in_doubt() {
    let mut node = Node::start(&[]);
    block_on(async {
        let options = ClientOptions::new(&node.address("client")).retry_for(Duration::ZERO);
        let client = Client::connect_with(options).await.unwrap();
        client.declare("t", 1).await.unwrap();
        let producer = client.producer("t").await.unwrap();
        let other = producer.clone();
        drop(producer.send(Message::new("").partition(1)).await.unwrap());
        for handle in [&other, &producer] {
            assert!(!handle.flush().await.unwrap_err().is_in_doubt());
        }
        node.kill();
        assert!(producer.publish(Message::new("")).await.unwrap_err().is_in_doubt());
    });
}

#[test]
fn an_outage_does_not_pass_for_an_empty_queue() {
    let mut node = Node::start(&[]);
    block_on(async {
        let retry_for = Duration::from_millis(500);
        let options = ClientOptions::new(&node.address("client")).retry_for(retry_for);
        let client = Client::connect_with(options).await.unwrap();
        client.declare("t", 1).await.unwrap();
        let mut consumer = client.consumer("t", "g", ConsumerOptions::new()).await.unwrap();
        assert!(consumer.next_within(retry_for / 10).await.unwrap().is_none());
        node.kill();
        assert!(consumer.next_within(retry_for / 10).await.is_err());
    });
}

#[test]
fn a_majority_that_comes_back_costs_no_attempt() {
    let mut cluster = Cluster::start(&[SINGLE, "delivery_max_attempts=1"]);
    let leader = cluster.leader();
    cluster.ok("topics create t --partitions 1");
    cluster.ok("pub t held");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (mut consumer, _held) = runtime.block_on(async {
        let client = Client::connect(&cluster.servers).await.unwrap();
        let mut consumer = client.consumer("t", "g", ConsumerOptions::new()).await.unwrap();
        let held = consumer.next().await.unwrap();
        (consumer, held)
    });
    let mut idle = |ms| runtime.block_on(consumer.next_within(Duration::from_millis(ms))).unwrap();
    [1, 2].iter().for_each(|step| cluster.nodes[(leader + step) % 3].kill());
    until("it has no leader", || cluster.nodes[leader].json("/healthz")["role"] == "candidate");
    // The node that stands in delivers it too, and the consumer starts to look for a leader.
    let _held = until_some("it comes from the last node", || idle(100));
    cluster.nodes[(leader + 1) % 3].launch();
    let again = until_some("it comes again", || idle(100));
    assert_eq!((again.value(), again.attempt()), (&b"held"[..], 1));
    idle(1500);
    assert_eq!(cluster.ok("dlq list t"), "");
}

#[test]
fn an_isolated_or_unformed_node_does_not_say_what_exists() {
    let mut cluster = Cluster::new(3, &[]);
    cluster.nodes[0].launch();
    let mut wire = cluster.nodes[0].wire();
    assert_eq!(wire.publish(message(1, 7, 1, b"v")), Err(0x6002));
    cluster.nodes[0].cli("topics create t --retry-for 0s", b"").fails(4, "0x2003");
    cluster.heal();
    cluster.nodes[2].stop();
    cluster.ok("topics create t");
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.nodes[2].launch();
    until("it is cut off", || cluster.nodes[2].json("/healthz")["reason"] == "no_quorum");
    cluster.cli("sub t --group g --retry-for 0s", b"").fails(4, "0x2003");
}

#[test]
fn a_follower_serves_a_client_that_has_no_time_for_retries() {
    let cluster = Cluster::start(&[]);
    let follower = &cluster.nodes[(cluster.leader() + 1) % 3];
    let ok = |command: &str| follower.ok(&format!("{command} --retry-for 0s"));
    ok("topics create t");
    ok("pub t hello");
    assert_eq!(ok("sub t --group g --count 1"), "hello\n");
    assert_eq!(ok("dlq redrive t --group g"), "0\t0\t0\n");
}

#[test]
fn a_first_connection_that_a_balancer_cuts_is_made_again() {
    let node = Node::start(&[]);
    block_on(async {
        let balancer = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (front, back) = (balancer.local_addr().unwrap().to_string(), node.address("client"));
        tokio::spawn(async move {
            drop(balancer.accept().await);
            let (mut near, _) = balancer.accept().await.unwrap();
            let mut far = tokio::net::TcpStream::connect(back).await.unwrap();
            _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
        });
        let client = Client::connect(&front).await.unwrap();
        assert_eq!(client.declare("t", 2).await.unwrap().partitions, 2);
    });
}
