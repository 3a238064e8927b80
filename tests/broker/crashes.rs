//! What was acknowledged survives `kill -9`, on any number of cores.

use std::collections::BTreeMap;

use mortarmq::protocol::*;

use crate::rig::{Node, lines, message};

#[test]
fn every_receipt_survives_kills_at_random_moments() {
    let mut node = Node::start(&["segment_max_bytes=1 MiB"]);
    let (topic, mut rng) = (node.wire().declare("t", 3), fastrand::Rng::with_seed(1));
    let value = |seq: u64| seq.to_string().repeat(1 + seq as usize % 150).into_bytes();
    let (mut receipts, mut sent) = (Vec::new(), 0);
    for round in 0..=20 {
        let mut wire = node.wire();
        sent = sent.max(receipts.len() as u64 + 4000);
        let values: Vec<_> =
            (receipts.len() as u64 + 1..=sent).map(|seq| (seq, value(seq))).collect();
        let fatal = if round < 20 { rng.usize(..3000) } else { usize::MAX };
        for answered in 0..wire.send(
            values.iter().map(|(seq, value)| Request::Publish(message(topic, 7, *seq, value))),
        ) {
            if answered == fatal {
                node.kill();
            }
            match wire.try_answer() {
                Some(Ok(Reply::Published(receipt))) if answered <= fatal.saturating_add(100) => {
                    receipts.push(receipt.sequence)
                }
                Some(Err(code)) => panic!("{code:#x}: {}", wire.error),
                _ => break,
            }
        }
        node.restart();
    }
    assert_eq!(node.metrics().tally("t")[0], sent);
    let mut wire = node.wire();
    wire.stream("g", topic);
    let stored: BTreeMap<_, _> = wire
        .drain(sent as usize)
        .into_iter()
        .map(|got| (got.producer_seq, (got.at.sequence, got.value)))
        .collect();
    assert!(
        stored
            == (1..).zip(receipts).map(|(seq, sequence)| (seq, (sequence, value(seq)))).collect()
    );
}

#[test]
fn lines_come_back_byte_for_byte_after_a_kill() {
    let mut node = Node::start(&[]);
    let text = [include_bytes!("../../README.md").repeat(100_000 / 40), b"\r\n\n\xff\0\n".to_vec()]
        .concat();
    node.ok("topics create t --partitions 1");
    let count = node.cli("pub t --raw", &text).ok();
    node.restart();
    assert!(node.cli(&format!("sub t --group g --count {}", count.trim()), b"").stdout == text);
}

#[test]
fn keys_stay_in_order_when_the_data_opens_on_other_cores() {
    let mut node = Node::start(&["shards=3"]);
    node.ok("topics create t --partitions 8");
    node.cli(
        "pub t --key-separator :",
        lines(100_000, |n| format!("k{0}:{0} {n}", n % 97)).as_bytes(),
    )
    .ok();
    node.settings.pop();
    node.prelude = "taskset -pc $(taskset -pc $$ | sed 's/.*: //; s/[-,].*//') $$ >/dev/null";
    node.restart();
    let mut next: Vec<_> = (0..97).collect();
    for line in node.ok("sub t --group g --count 100000").lines() {
        let (key, number) = line.split_once(' ').unwrap();
        let expected = &mut next[key.parse::<usize>().unwrap()];
        assert_eq!(number.parse(), Ok(std::mem::replace(expected, *expected + 97)));
    }
    node.settings.push("shards=2".to_owned());
    node.refuses(2, "formed with 3");
}

#[test]
fn only_unacknowledged_messages_return() {
    let mut node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 100_000, b"v");
    wire.try_join("g", topic, (u16::MAX, 0), true, Start::Earliest).unwrap();
    for _ in 0..20 {
        let batch = wire.take(5000);
        wire.ack(batch.iter().filter(|got| got.at.sequence % 2 == 0));
    }
    node.restart();
    let mut wire = node.wire();
    wire.stream("g", topic);
    let returned = wire.drain(50_000);
    assert!(
        returned
            .iter()
            .map(|got| (got.at.sequence, got.attempt))
            .eq((1..100_000).step_by(2).map(|odd| (odd, 1)))
    );
    assert_eq!(node.metrics().tally("t"), [100_000, 100_000, 0, 0, 0]);
}

#[test]
fn a_clean_stop_answers_what_is_in_flight_and_spends_no_attempt() {
    let mut node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.stream("g", topic);
    wire.send(vec![Request::Publish(message(topic, 0, 0, b"v")); 20_000]);
    wire.try_answer().unwrap().unwrap();
    node.signal(nix::sys::signal::Signal::SIGINT);
    let answered = 1 + std::iter::from_fn(|| wire.try_answer()).map(Result::unwrap).count();
    drop(wire);
    assert_eq!(node.exit_code(), 0);
    node.restart();
    assert_eq!(node.metrics().tally("t")[0], answered as u64);
    let mut wire = node.wire();
    wire.stream("g", topic);
    assert_eq!(wire.next().attempt, 1);
}
