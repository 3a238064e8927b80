//! The Rust client.

use std::time::Duration;

use mortarmq::client::{Client, ConsumerOptions, Message};
use mortarmq::protocol::{ErrorCode, HeadersBuf};

use crate::rig::{Node, block_on};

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
