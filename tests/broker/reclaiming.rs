//! Retention, topic limits, and the high watermark.

use crate::rig::{Node, message, until};

const CAP: u64 = 32 << 20;

#[test]
fn ten_times_the_cap_flows_past_a_stalled_topic() {
    let mut node = Node::start(&[&format!("disk_max_bytes={CAP}")]);
    let mut wire = node.wire();
    let (flow, stalled) = (wire.declare("flow", 4), wire.declare("stalled", 2));
    wire.stream("g", flow);
    for round in 1..=320u64 {
        wire.fill(flow, 64, &[7; 16 << 10]);
        wire.publish(message(stalled, 7, round, round.to_string().repeat(1000).as_bytes()))
            .unwrap();
        wire.drain(64);
        assert!(node.disk_bytes() <= CAP, "{} bytes in round {round}", node.disk_bytes());
    }
    node.restart();
    let mut wire = node.wire();
    wire.stream("g", stalled);
    wire.drain(320)
        .iter()
        .for_each(|got| assert!(got.value == got.producer_seq.to_string().repeat(1000).as_bytes()));
    assert_eq!(node.metrics().tally("flow"), [20_480, 20_480, 0, 0, 0]);
}

#[test]
fn a_full_node_refuses_restarts_drains_and_recovers_by_itself() {
    let mut node = Node::start(&[&format!("disk_max_bytes={CAP}")]);
    let (mut wire, value) = (node.wire(), [7; 64 << 10]);
    let topic = wire.declare("t", 1);
    let refused = (1..1000)
        .find(|seq| {
            wire.publish(message(topic, 7, *seq, &value))
                .inspect_err(|code| assert_eq!(*code, 0x4004))
                .is_err()
        })
        .unwrap();
    assert!(
        refused > 300 && node.disk_bytes() <= CAP,
        "{refused} messages in {} bytes",
        node.disk_bytes()
    );
    assert_eq!(node.json("/stats?shard=all")["pinned"][0]["topic"], "t");
    node.launch();
    until("it is full again", || node.json("/healthz")["reason"] == "storage_full");
    let mut wire = node.wire();
    assert_eq!(wire.publish(message(topic, 7, refused, &value)), Err(0x4004));

    wire.stream("g", topic);
    wire.drain(refused as usize - 1);
    until("it takes writes", || node.http("/healthz").0 == 200);
    assert_eq!(wire.publish(message(topic, 7, refused + 1, b"overtaking")), Err(0x4001));
    let resent = [0, 2, 1, 2].map(|n| wire.publish(message(topic, 7, refused + n, b"v")).err());
    assert_eq!(resent, [None, Some(0x4001), None, None]);
}

#[test]
fn a_topics_own_limits_drop_what_is_unsettled() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let [aged, sized, settled] = ["aged", "sized", "settled"].map(|name| wire.declare(name, 1));
    for topic in [aged, sized, settled] {
        (0..20).for_each(|_| wire.fill(topic, 1, &[7; 1000]));
    }
    node.ok("sub settled --group g --count 15");
    assert_eq!(node.ok("topics configure aged --max-age 1s"), "-\t1000\t-\n");
    node.ok("topics configure sized --max-bytes 5500");
    node.ok("topics configure settled --retention 0s");
    until("the limits bite", || {
        ["aged", "sized"].map(|topic| node.metrics().tally(topic))
            == [[20, 0, 20, 0, 0], [20, 0, 15, 0, 5]]
    });
    until("only unsettled messages stay", || node.ok("peek settled").lines().count() == 5);
    assert_eq!(node.metrics().tally("settled"), [20, 15, 0, 0, 5]);
}
