//! Credit, PULL, and the rules of settling.

use mortarmq::protocol::*;

use crate::rig::{Node, message, until};

#[test]
fn the_default_window_holds_256_small_messages_or_32_large_ones() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    for (name, size, window) in [("small", 10, 256), ("large", 64 << 10, 32)] {
        let topic = wire.declare(name, 4);
        wire.fill(topic, 2 * window, &vec![0; size]);
        let member = wire.puller("g", topic, (0, 0));
        let held = wire.pull(member, 0, 0).unwrap();
        assert_eq!(
            (held.len(), node.metrics().sum("group_in_flight", name)),
            (window, window as u64)
        );
        assert_eq!(wire.pull(member, 0, 1000).err(), Some(0x4006));
        wire.ack(&held[..3]);
        assert_eq!(wire.pull(member, 0, 0).unwrap().len(), 3);
    }
}

#[test]
fn a_message_larger_than_the_window_goes_alone() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let (topic, huge) = (wire.declare("t", 1), vec![7; MAX_VALUE_BYTES]);
    [b"a", &huge[..], b"b"]
        .iter()
        .for_each(|value| _ = wire.publish(message(topic, 0, 0, value)).unwrap());
    wire.try_join("g", topic, (0, 64 << 10), true, Start::Earliest).unwrap();
    for value in [b"a", &huge[..], b"b"] {
        let got = wire.next();
        assert!(got.value == value && node.metrics().sum("group_in_flight", "t") == 1);
        wire.ack([&got]);
    }
}

#[test]
fn a_busy_partition_does_not_starve_the_others() {
    let node = Node::start(&["shards=2"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 4);
    wire.all_ok((0..5003u16).map(|n| {
        Request::Publish(Publish {
            partition: n.saturating_sub(4999),
            ..message(topic, 0, 0, b"v")
        })
    }));
    wire.stream("g", topic);
    assert_eq!(wire.drain(2000).iter().filter(|got| got.at.partition > 0).count(), 3);
}

#[test]
fn a_held_pull_ends_with_a_message_another_request_or_its_time() {
    let node = Node::start(&["poll_max_wait_ms=60000"]);
    let (mut wire, mut producer) = (node.wire(), node.wire());
    let topic = wire.declare("t", 2);
    producer.fill(topic, 2, b"old");
    let member = wire.try_join("g", topic, (0, 0), false, Start::Latest).unwrap();
    assert!(wire.pull(member, 0, 50).unwrap().is_empty());
    let pull = Request::Pull(Pull {
        member,
        ownership_epochs: &[],
        max_msgs: 0,
        max_bytes: 1,
        wait_ms: 60_000,
        min_bytes: 0,
    });
    wire.all_ok([pull, Request::Ping]);
    wire.send([pull]);
    producer.fill(topic, 3, b"new");
    assert!(wire.try_answer().unwrap().is_ok());
    assert_eq!(wire.messages.drain(..).map(|got| got.value).collect::<Vec<_>>(), [b"new"]);
    assert_eq!(wire.pull(member, 1, 0).unwrap().len(), 1);
    assert_eq!(node.metrics().tally("t"), [5, 0, 0, 0, 5]);
}

#[test]
fn credit_resizes_the_window() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 10, b"v");
    let member = wire.try_join("g", topic, (2, 0), true, Start::Earliest).unwrap();
    wire.take(2);
    let credit = Credit {
        subscription_id: member.subscription_id,
        membership_epoch: 9,
        ownership_epoch: 9,
        mode: CreditMode::Add,
        count: 3,
        bytes: 0,
    };
    assert!(matches!(
        wire.call(Request::Credit(credit)),
        Ok(Reply::Credit(CreditWindow { free_count: 3, in_flight_count: 2, .. }))
    ));
    wire.take(3);
    assert_eq!(node.metrics().sum("group_in_flight", "t"), 5);
}

#[test]
fn settling_is_fenced_by_delivery_and_epoch() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 5, b"v");
    let member = wire.puller("g", topic, (0, 0));
    let (got, plain) = (wire.pull(member, 4, 0).unwrap(), AckOptions::NONE);
    let altered = |at| Request::Ack(Ack { delivery: at, options: plain });
    assert_eq!(wire.call(altered(DeliveryRef { ownership_epoch: 1, ..got[0].at })), Err(0x0022));
    assert_eq!(wire.call(altered(DeliveryRef { sequence: 5, ..got[0].at })), Err(0x0023));
    assert_eq!(wire.call(altered(DeliveryRef { subscription_id: 9, ..got[0].at })), Err(0x0026));

    wire.all_ok([got[0].nack(NackReason::Poison, NackOptions::NONE.release(true))]);
    let again = wire.pull(member, 1, 0).unwrap().remove(0);
    assert!(
        (again.at.sequence, again.attempt) == (1, 1)
            && again.at.delivery_id > got[3].at.delivery_id
    );
    assert_eq!(wire.call(got[0].nack(NackReason::Retry, NackOptions::NONE)), Err(0x0023));
    assert_eq!(wire.call(got[0].ack(plain.progress(true))), Err(0x0023));
    wire.all_ok([
        got[0].ack(plain),
        got[2].ack(plain),
        got[2].ack(plain.cumulative(true)),
        altered(DeliveryRef { ownership_epoch: 1, ..got[0].at }),
    ]);
    assert_eq!(
        (node.metrics().tally("t"), node.metrics().sum("group_in_flight", "t")),
        ([5, 3, 0, 0, 2], 1)
    );
}

#[test]
fn a_recreated_topic_inherits_nothing() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let old = wire.declare("t", 1);
    wire.publish(message(old, 7, 1, b"old")).unwrap();
    wire.stream("g", old);
    let stale = wire.next();
    node.ok("topics delete t");
    let new = wire.declare("t", 1);
    assert!(new != old && node.ok("groups list").is_empty());
    assert!(!wire.publish(message(new, 7, 1, b"new")).unwrap().options.deduplicated);
    wire.stream("g", new);
    assert_eq!(
        (wire.next().value, wire.call(stale.ack(AckOptions::NONE))),
        (b"new".to_vec(), Err(0x0026))
    );
    assert_eq!(node.metrics().tally("t"), [1, 0, 0, 0, 1]);
}

#[test]
fn a_purge_drops_what_is_unsettled_and_frees_its_credit() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 2);
    wire.fill(topic, 300, b"old");
    wire.stream("g", topic);
    let held = wire.take(256);
    wire.ack(&held[..10]);
    wire.take(10);
    assert_eq!(node.ok("topics purge t"), "290\n");
    wire.fill(topic, 1, b"new");
    until("the new message comes", || wire.next().value == b"new");
    assert_eq!(node.metrics().tally("t"), [301, 10, 290, 0, 1]);
}

#[test]
fn a_consumer_that_is_behind_still_gets_the_error_that_closes() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 200, &[7; 8000]);
    wire.stream("g", topic);
    until("all are sent", || node.metrics().sum("group_in_flight", "t") == 200);
    wire.send([crate::rig::Wire::hello(b"")]);
    for _ in 0..200 {
        let got = wire.next();
        // This is the handler's work, not a wait for the broker.
        std::thread::sleep(std::time::Duration::from_millis(20));
        wire.send([got.ack(AckOptions::NONE)]);
    }
    assert_eq!(wire.try_answer(), Some(Err(0x0003)));
}
