//! Rebalancing, and counters that add up while members come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mortarmq::protocol::*;

use crate::rig::{Node, message, until};

#[test]
fn a_revoked_partition_passes_on_when_its_owner_lets_go() {
    let node = Node::start(&[]);
    let (mut old, mut new) = (node.wire(), node.wire());
    let topic = old.declare("t", 2);
    old.fill(topic, 2, b"v");
    old.stream("g", topic);
    let held = old.take(2);
    old.notices.clear();
    let member = new.puller("g", topic, (0, 0));
    let revoke = old.notice();
    assert!(revoke.kind == NoticeKind::Revoke && new.pull(member, 0, 50).unwrap().is_empty());
    assert_eq!(node.ok("groups list"), "g\tt\t1\trebalancing\n");

    let answer = Request::ControlAck(revoke.answer(ControlResult::Ok));
    assert_eq!(old.calls([answer, answer]), [Ok(Reply::Empty(Op::ControlAck)), Err(0x0020)]);
    let (moved, assign) = (new.pull(member, 0, 5000).unwrap().remove(0), new.notices[0]);
    assert!(
        moved.attempt == 1
            && moved.at.ownership_epoch == assign.ownership_epoch
            && assign.ownership_epoch > revoke.ownership_epoch
    );
    for got in held {
        assert_eq!(
            old.call(got.ack(AckOptions::NONE)).err(),
            (got.at.partition == revoke.partition).then_some(0x0022)
        );
    }
    assert_eq!(node.ok("groups delete g --topic t"), "deleted\n");
    assert_eq!(new.pull(member, 0, 0).err(), Some(0x0026));
}

#[test]
fn a_stream_goes_on_when_the_partitions_that_it_is_reading_from_disk_move() {
    let node = Node::start(&["shards=1"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 64);
    wire.fill(topic, 640, b"v");
    for round in 0..20 {
        let (group, mut steady) = (format!("g{round}"), node.wire());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                steady.try_join(&group, topic, (1000, 0), true, Start::Earliest).unwrap()
            });
            wire.puller(&group, topic, (0, 0));
        });
        steady.take(320);
    }
}

#[test]
fn a_flapping_member_stalls_nothing_and_costs_nothing() {
    let node = Node::start(&[]);
    let mut producer = node.wire();
    let (topic, done) = (producer.declare("t", 16), AtomicBool::new(false));
    let steady: Vec<_> = (0..8)
        .map(|_| node.wire())
        .map(|mut wire| (wire.puller("g", topic, (0, 0)), wire))
        .collect();
    let epochs = || {
        node.ok("groups describe g")
            .lines()
            .map(|line| line.split('\t').nth(2).unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let consume = |wire: &mut crate::rig::Wire, member| {
        let batch = wire.pull(member, 0, 200).unwrap();
        assert!(batch.iter().all(|got| got.attempt == 1));
        wire.ack(&batch);
    };
    std::thread::scope(|scope| {
        for (member, mut wire) in steady {
            let (done, consume) = (&done, &consume);
            scope.spawn(move || {
                (0..2000)
                    .take_while(|_| !done.load(Relaxed))
                    .for_each(|_| consume(&mut wire, member))
            });
        }
        let mut ninth = node.wire();
        for round in 1..=10 {
            let before = epochs();
            producer.fill(topic, 320, b"v");
            let member = ninth.puller("g", topic, (0, 0));
            consume(&mut ninth, member);
            ninth.leave(member);
            until("every partition is drained", || node.metrics().tally("t")[1] == round * 320);
            assert!(
                before.iter().zip(epochs()).filter(|(before, after)| *before != after).count() <= 1
            );
        }
        done.store(true, Relaxed);
    });
}

#[test]
fn the_identity_holds_on_every_scrape_and_matches_the_members_own_tally() {
    const TOTAL: u64 = 20_000;
    let node = Node::start(&["delivery_backoff_ms=1", "delivery_max_attempts=1000"]);
    let mut producer = node.wire();
    let (topic, done, rejected) = (
        producer.declare("t", 6),
        AtomicBool::new(false),
        Mutex::new(BTreeMap::<_, BTreeSet<_>>::new()),
    );
    ["a", "b"].iter().for_each(|group| _ = node.wire().puller(group, topic, (0, 0)));
    let member = |group, seed| {
        let (mut rng, mut wire) = (fastrand::Rng::with_seed(seed), node.wire());
        for _ in (0..5000).take_while(|_| !done.load(Relaxed)) {
            let member = wire.puller(group, topic, (0, 0));
            for _ in 0..rng.usize(1..8) {
                let mut batch = wire.pull(member, 100, 20).unwrap();
                rng.shuffle(&mut batch);
                let acks = batch.iter().map(|got| match rng.u8(..50) {
                    0 => {
                        rejected.lock().unwrap().entry(got.producer_seq).or_default().insert(group);
                        got.nack(NackReason::Terminal, NackOptions::NONE)
                    }
                    1..6 => got.nack(NackReason::Retry, NackOptions::NONE),
                    _ => got.ack(AckOptions::NONE),
                });
                wire.all_ok(acks.collect::<Vec<_>>());
            }
            wire.pull(member, 5, 0).unwrap();
            wire.leave(member);
        }
    };
    std::thread::scope(|scope| {
        (0..4)
            .for_each(|seed| _ = scope.spawn(move || member(["a", "b"][seed as usize % 2], seed)));
        scope.spawn(|| {
            for n in 0..TOTAL / 100 {
                producer.all_ok(
                    (1..=100).map(|m| Request::Publish(message(topic, 7, n * 100 + m, b"v"))),
                );
            }
        });
        until("everything is settled", || matches!(node.metrics().tally("t"), [TOTAL, .., 0]));
        done.store(true, Relaxed);
    });
    let (metrics, rejected) = (node.metrics(), rejected.into_inner().unwrap());
    assert_eq!(
        metrics.tally("t"),
        [TOTAL, TOTAL - rejected.len() as u64, 0, rejected.len() as u64, 0]
    );
    assert_eq!(
        metrics.tally("t_dlq")[0],
        rejected.values().map(|groups| groups.len() as u64).sum::<u64>()
    );
}
