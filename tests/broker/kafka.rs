//! What Kafka's own clients never send, or cannot show. Those clients are in `tests/interop`.

use std::io::Write;

use crate::rig::kafka::{
    self, CORRUPT_MESSAGE, INCONSISTENT_GROUP_PROTOCOL, INVALID_PRODUCER_EPOCH,
    KAFKA_STORAGE_ERROR, LISTEN, OUT_OF_ORDER_SEQUENCE_NUMBER, Producer,
    UNKNOWN_TOPIC_OR_PARTITION,
};
use crate::rig::{Kafka, Node, new_token, scratch, until};

/// The value twice, from one idempotent producer.
fn batch(epoch: i16, sequence: i32, value: &str) -> Vec<u8> {
    kafka::batch(&[(None, Some(value)); 2], Some(Producer { id: 7, epoch, sequence }))
}

fn start(settings: &[&str]) -> (Node, Kafka) {
    let node = Node::start(&[&[LISTEN], settings].concat());
    node.ok("topics create t --partitions 1");
    let client = Kafka::connect(&node);
    (node, client)
}

#[test]
fn a_batch_is_stored_once_through_a_crash_and_a_bad_one_not_at_all() {
    let (mut node, mut client) = start(&[]);
    node.ok("pub t native");
    for sequence in [0, 2, 0] {
        client.send_produce("t", 0, 1, &batch(1, sequence, "v"));
    }
    assert_eq!([(); 3].map(|()| client.receive_produce()), [Ok(1), Ok(3), Ok(1)]);
    node.kill();
    node.restart();

    let (mut client, mut damaged) = (Kafka::connect(&node), batch(1, 4, "v"));
    damaged[70] ^= 1;
    assert_eq!(client.produce_batch("t", 0, &batch(1, 2, "v")), Ok(3));
    assert_eq!(client.produce_batch("t", 0, &batch(1, 6, "v")), Err(OUT_OF_ORDER_SEQUENCE_NUMBER));
    assert_eq!(client.produce_batch("t", 0, &batch(0, 4, "v")), Err(INVALID_PRODUCER_EPOCH));
    assert_eq!(client.produce_batch("t", 0, &damaged), Err(CORRUPT_MESSAGE));
    client.send_produce("t", 0, 0, &damaged);
    assert!(client.receive().is_none());
    assert_eq!(node.ok("sub t --group g --count 5"), "native\nv\nv\nv\nv\n");
    assert_eq!(node.metrics().tally("t"), [5, 5, 0, 0, 0]);
}

#[test]
fn a_batch_does_not_overtake_one_that_a_full_topic_refused() {
    let (node, mut client) = start(&[]);
    node.ok("topics configure t --max-bytes 1KiB --when-full refuse");
    node.ok(&format!("pub t {}", "x".repeat(2000)));
    assert_eq!(client.produce_batch("t", 0, &batch(0, 0, "first")), Err(KAFKA_STORAGE_ERROR));
    node.ok("topics purge t --yes");
    assert_eq!(client.produce_batch("t", 0, &batch(0, 2, "second")), Err(KAFKA_STORAGE_ERROR));
    assert!(client.receive().is_none());
    let mut client = Kafka::connect(&node);
    assert_eq!(client.produce_batch("t", 0, &batch(0, 0, "first")), Ok(1));
    assert_eq!(client.produce_batch("t", 0, &batch(0, 2, "second")), Ok(3));

    // Nor one that came before its topic did.
    let node = Node::start(&[LISTEN]);
    let mut client = Kafka::connect(&node);
    assert_eq!(
        client.produce_batch("t", 0, &batch(0, 0, "first")),
        Err(UNKNOWN_TOPIC_OR_PARTITION)
    );
    assert!(client.receive().is_none());
}

#[test]
fn a_kafka_group_takes_no_native_member_and_goes_once_it_is_unused() {
    let (node, mut client) = start(&["kafka_group_retention_ms=3000"]);
    client.produce_batch("t", 0, &batch(0, 0, "v")).unwrap();
    node.ok("groups create n --topic t");
    assert_eq!(client.commit("n", "t", 0, 1), Err(INCONSISTENT_GROUP_PROTOCOL));
    assert_eq!(client.commit("k", "t", 0, 1), Ok(()));
    node.cli("sub t --group k", b"").fails(4, "Kafka's or native");
    node.cli("groups pause k --topic t", b"").fails(4, "cannot be paused");
    until("it is gone", || node.json("/stats?topic=t")["groups"].as_array().unwrap().len() == 1);
}

#[test]
fn nothing_but_versions_and_sasl_is_served_before_a_login() {
    let dir = scratch();
    let tokens = dir.path().join("tokens.toml");
    new_token(&tokens, &["all", "--admin", ""]);
    let node = Node::start(&[LISTEN, &format!("tokens_file={}", tokens.display())]);
    let mut client = Kafka::connect(&node);
    assert_eq!(client.call(18, 0, |w| w).i16(), 0);
    client.send(3, 0, |w| w.strings(&[]));
    assert!(client.receive().is_none());
    let mut client = Kafka::connect(&node);
    client.socket.write_all(&5000u32.to_be_bytes()).unwrap();
    assert!(client.receive().is_none());
}

#[test]
fn clients_that_never_read_a_large_batch_hold_up_no_small_one() {
    let (node, mut client) = start(&["memory_max_bytes=64MiB"]);
    let file = node.dir.path().join("large");
    std::fs::write(&file, vec![b'x'; 12 << 20]).unwrap();
    (0..2).for_each(|_| _ = node.ok(&format!("pub t --file {}", file.display())));
    node.ok("pub t small");
    let mut stuck = [(); 24].map(|()| Kafka::connect(&node));
    stuck.iter_mut().for_each(|client| client.send_fetch("t", 0, 0, 99));
    stuck.iter().for_each(|client| assert_eq!(client.socket.peek(&mut [0]).unwrap(), 1));
    client.send_fetch("t", 0, 2, 99);
    assert_eq!(client.receive_fetch(2).unwrap().messages[0].value.as_deref(), Some("small"));
    drop(stuck);
    // Nor does a native consumer stick at messages that are each larger than its cache.
    assert_eq!(node.ok("sub t --group g --count 3").len(), (24 << 20) + 8);
}
