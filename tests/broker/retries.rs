//! Attempts, leases and dead letters.

use std::time::Instant;

use mortarmq::protocol::*;

use crate::rig::{Node, message, until};

#[test]
fn five_failures_of_any_kind_dead_letter_a_message_once() {
    let mut node = Node::start(&["delivery_lease_ms=1500", "delivery_backoff_ms=1"]);
    let (mut wire, mut headers) = (node.wire(), HeadersBuf::new());
    let topic = wire.declare("t", 1);
    headers.push("own", "kept").unwrap();
    wire.publish(Publish {
        key: b"k",
        options: PublishOptions::NONE.headers(headers.as_headers()),
        ..message(topic, 7, 1, b"v")
    })
    .unwrap();
    wire.puller("other", topic, (0, 0));
    for (attempt, failure) in (1..).zip(["nack", "lease", "disconnect", "nack", "lease"]) {
        node.restart();
        let mut wire = node.wire();
        let member = wire.puller("g", topic, (0, 0));
        let got = wire.pull(member, 1, 5000).unwrap().remove(0);
        assert_eq!(got.attempt, attempt);
        match failure {
            "nack" => wire.all_ok([got.nack(NackReason::Retry, NackOptions::NONE)]),
            "disconnect" => drop(wire),
            _ => {}
        }
        until("the delivery ends", || node.metrics().sum("group_in_flight", "t") == 0);
        // Its answer waits for everything that the shard has decided so far.
        node.wire().publish(message(topic, 7, 1, b"v")).unwrap();
    }
    node.restart();
    let mut wire = node.wire();
    wire.stream("reader", topic + 1);
    let letter = wire.next();
    let headers = ["own", "mq-group", "mq-sequence", "mq-attempts", "mq-reason"]
        .map(|name| letter.header(name));
    assert_eq!(
        (&letter.key[..], &letter.value[..], headers),
        (&b"k"[..], &b"v"[..], ["kept", "g", "1", "5", "lease"].map(String::from))
    );
    wire.stream("other", topic);
    let untouched = wire.next();
    wire.ack([&untouched]);
    assert_eq!(
        (untouched.attempt, node.metrics().tally("t"), node.metrics().tally("t_dlq")[0]),
        (1, [1, 0, 0, 1, 0], 1)
    );
}

#[test]
fn only_the_message_that_crashes_its_consumer_is_dead_lettered() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 4);
    wire.all_ok(
        (0..256).map(|n| {
            Request::Publish(message(topic, 0, 0, if n == 101 { b"bad" } else { b"good" }))
        }),
    );
    until("everything is settled", || {
        let mut consumer = node.wire();
        let member = consumer.puller("g", topic, (0, 0));
        // It acknowledges only whole batches, so a crash takes the good ones along.
        while let Ok(batch) = consumer.pull(member, 0, 50)
            && !batch.is_empty()
            && batch.iter().all(|got| got.value == b"good")
        {
            consumer.ack(&batch);
        }
        drop(consumer);
        until("the member is gone", || node.ok("groups list").contains("empty"));
        node.metrics().tally("t")[4] == 0
    });
    wire.stream("reader", topic + 1);
    let letter = wire.next();
    assert_eq!(
        (letter.header("mq-reason").as_str(), &letter.value[..]),
        ("disconnect", &b"bad"[..])
    );
    assert_eq!(node.metrics().tally("t"), [256, 255, 0, 1, 0]);
}

#[test]
fn retries_back_off_and_a_dead_letter_topic_never_gives_up_by_itself() {
    let node = Node::start(&["delivery_backoff_ms=100", "delivery_max_attempts=3"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 1, b"v");
    wire.stream("g", topic);
    wire.stream("g", topic + 1);
    let mut got = wire.next();
    for (delay_ms, least_ms, attempt) in [
        (None, 100, 2),
        (None, 200, 3),
        (None, 0, 1),
        (Some(300), 300, 2),
        (Some(0), 0, 3),
        (Some(0), 0, 4),
    ] {
        let started = Instant::now();
        wire.all_ok([got.nack(NackReason::Retry, NackOptions::NONE.delay_ms(delay_ms))]);
        got = wire.next();
        assert!(got.attempt == attempt && started.elapsed().as_millis() >= least_ms, "{got:?}");
    }
    wire.all_ok([got.nack(NackReason::Terminal, NackOptions::NONE)]);
    let metrics = node.metrics();
    assert_eq!(
        (metrics.tally("t"), metrics.tally("t_dlq"), metrics.sum("group_retries_total", "t")),
        ([1, 0, 0, 1, 0], [1, 0, 1, 0, 0], 2)
    );
}

#[test]
fn progress_renews_only_the_leases_that_it_names() {
    let node = Node::start(&["delivery_lease_ms=1000"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 3, b"v");
    wire.stream("g", topic);
    let got = wire.take(3);
    until("the last lease ends twice", || {
        wire.all_ok([got[1].ack(AckOptions::NONE.progress(true).cumulative(true))]);
        wire.messages.len() >= 2
    });
    assert_eq!(
        wire.take(2).iter().map(|got| (got.at.sequence, got.attempt)).collect::<Vec<_>>(),
        [(3, 2), (3, 3)]
    );
}

#[test]
fn a_consumer_that_is_busy_with_others_still_spends_attempts_on_a_message_that_it_sits_on() {
    let node = Node::start(&["delivery_lease_ms=300"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 1, b"stuck");
    let member = wire.puller("g", topic, (0, 0));
    let pull = Request::Pull(Pull {
        member,
        ownership_epochs: &[],
        max_msgs: 0,
        max_bytes: 0,
        wait_ms: 0,
        min_bytes: 0,
    });
    until("it is dead-lettered", || {
        let others: Vec<_> = wire.messages.drain(..).filter(|got| got.value != b"stuck").collect();
        let acks = others.iter().map(|got| got.ack(AckOptions::NONE));
        wire.calls(acks.chain([Request::Publish(message(topic, 0, 0, b"other")), pull]));
        node.metrics().tally("t")[3] == 1
    });
}

#[test]
fn a_dead_letter_is_final_however_soon_an_ack_follows() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 1, b"v");
    wire.stream("g", topic);
    let got = wire.next();
    wire.all_ok([got.nack(NackReason::Terminal, NackOptions::NONE), got.ack(AckOptions::NONE)]);
    assert_eq!(node.metrics().tally("t"), [1, 0, 0, 1, 0]);
}

#[test]
fn a_retry_does_not_wait_behind_a_message_that_needs_the_whole_window() {
    let node = Node::start(&["delivery_lease_ms=600000"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 2, b"v");
    wire.fill(topic, 1, &[7; 5000]);
    wire.try_join("g", topic, (10, 1000), true, Start::Earliest).unwrap();
    let small = wire.take(2);
    wire.all_ok([small[0].nack(NackReason::Retry, NackOptions::NONE.release(true))]);
    let again = wire.next();
    assert_eq!(again.at.sequence, 1);
    wire.ack([&again, &small[1]]);
    assert_eq!(wire.next().value.len(), 5000);
}
