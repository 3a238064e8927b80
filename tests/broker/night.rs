//! The operator's tools: peek, explain, pause, seek, order and redrive.

use std::collections::BTreeSet;

use mortarmq::protocol::*;

use crate::rig::{Cluster, Node, lines, message, until};

fn column(table: &str, at: usize) -> Vec<&str> {
    table.lines().map(|line| line.split('\t').nth(at).unwrap()).collect()
}

#[test]
fn after_a_bad_night_the_failed_group_handles_every_order_once_and_no_other_sees_any_twice() {
    let mut cluster = Cluster::start(&["delivery_backoff_ms=1", "delivery_max_attempts=2"]);
    let mut wire = cluster.nodes[cluster.leader()].wire();
    let (topic, orders) =
        (wire.declare("orders", 4), lines(600, |n| format!("order-{n}:charge {n}")));
    wire.stream("billing", topic);
    cluster.cli("pub orders --key-separator : --header shop=7", orders.as_bytes()).ok();
    assert_eq!(cluster.ok("sub orders --group shipping --count 600").lines().count(), 600);
    for _ in 0..1200 {
        let got = wire.next();
        wire.all_ok([got.nack(NackReason::Retry, NackOptions::NONE)]);
    }
    drop(wire);
    assert_eq!(
        column(&cluster.ok("explain orders --key order-17"), 5),
        ["dead_lettered", "acknowledged"]
    );
    assert_eq!(
        column(&cluster.ok("dlq list orders --key order-17 --reason nack --since 1h"), 8),
        ["charge 17"]
    );
    assert_eq!(cluster.ok("dlq redrive orders --group shipping"), "0\t0\t0\n");
    assert_eq!(cluster.ok("dlq redrive orders --group billing --dry-run"), "600\t0\t0\n");

    let (servers, leader) = (cluster.servers.clone(), cluster.leader());
    std::thread::scope(|scope| {
        let args = [
            "dlq",
            "redrive",
            "orders",
            "--group",
            "billing",
            "--rate",
            "300",
            "--retry-for",
            "0s",
            "--server",
        ];
        scope.spawn(move || crate::rig::run(&[&args[..], &[&servers]].concat(), b""));
        until("the redrive is under way", || {
            cluster.nodes[leader].metrics().tally("orders")[0] > 700
        });
        cluster.nodes[leader].kill();
    });
    let counts: Vec<u64> = cluster
        .ok("dlq redrive orders --group billing")
        .split_whitespace()
        .map(|count| count.parse().unwrap())
        .collect();
    assert!(counts[1] > 100 && counts[0] + counts[1] == 600, "{counts:?}");

    let leader = cluster.heal();
    let mut wire = cluster.nodes[leader].wire();
    wire.stream("billing", topic);
    let handled = wire.drain(600);
    assert!(
        handled.iter().all(|got| got.attempt == 1
            && got.headers.as_headers().iter().eq([(&b"shop"[..], &b"7"[..])]))
    );
    let handled: BTreeSet<_> = handled
        .iter()
        .map(|got| format!("{}:{}", got.key.escape_ascii(), got.value.escape_ascii()))
        .collect();
    assert_eq!(handled, orders.lines().map(str::to_owned).collect());
    assert_eq!(cluster.nodes[cluster.leader()].metrics().tally("orders"), [1200, 600, 0, 600, 0]);
    assert_eq!(cluster.ok("sub orders --group shipping --idle-exit 200ms"), "");
    assert_eq!(cluster.ok("sub orders --group newcomer --idle-exit 1s").lines().count(), 600);
}

#[test]
fn an_ordered_group_holds_a_key_behind_its_retry_while_others_flow() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    let member = wire.puller("g", topic, (0, 0));
    assert_eq!(
        node.ok("groups configure g --topic t --ordered --backoff 20s --max-attempts 9"),
        "30000\t9\t20000\ttrue\tfalse\n"
    );
    for (key, value) in [("17", "charge"), ("17", "cancel"), ("18", "other")] {
        wire.publish(Publish { key: key.as_bytes(), ..message(topic, 0, 0, value.as_bytes()) })
            .unwrap();
    }
    let first = wire.pull(member, 0, 0).unwrap();
    assert_eq!(first.iter().map(|got| got.at.sequence).collect::<Vec<_>>(), [1, 3]);
    assert_eq!(column(&node.ok("explain t --key 17"), 5), ["leased", "held"]);
    wire.all_ok([first[0].nack(NackReason::Retry, NackOptions::NONE)]);
    assert!(wire.pull(member, 0, 0).unwrap().is_empty());
    assert_eq!(column(&node.ok("explain t --sequence 1"), 5), ["retrying"]);
    assert_eq!(column(&node.ok("explain t --group g"), 3), ["held_key", "retrying"]);
    wire.ack(&first);
    assert_eq!(wire.pull(member, 0, 0).unwrap()[0].value, b"cancel");
}

#[test]
fn a_paused_group_gets_nothing_and_spends_nothing_even_across_a_restart() {
    let mut node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 2, b"v");
    let member = wire.puller("g", topic, (0, 0));
    let got = wire.pull(member, 1, 0).unwrap().remove(0);
    node.ok("groups pause g --topic t");
    wire.all_ok([got.nack(NackReason::Retry, NackOptions::NONE.delay_ms(Some(0)))]);
    node.restart();
    assert_eq!(column(&node.ok("explain t"), 3)[..2], ["paused", "no_members"]);
    let mut wire = node.wire();
    let member = wire.puller("g", topic, (0, 0));
    assert!(wire.pull(member, 0, 50).unwrap().is_empty());
    node.ok("groups resume g --topic t");
    assert_eq!(
        wire.pull(member, 0, 0).unwrap().iter().map(|got| got.attempt).collect::<Vec<_>>(),
        [1, 1]
    );
}

#[test]
fn seek_replays_and_skips_and_peek_changes_nothing() {
    let node = Node::start(&[]);
    node.ok("topics create t --partitions 1");
    (1..=10).for_each(|n| _ = node.ok(&format!("pub t m{n} --key k{}", n % 2)));
    node.ok("sub t --group g --count 6");
    assert_eq!(column(&node.ok("peek t --key k0 --from 5 --count 2"), 4), ["m6", "m8"]);
    let fourth = node.ok("peek t --sequence 4");
    let time = column(&fourth, 2)[0];
    for (to, effect) in
        [("earliest", "6\t0\n"), ("latest", "0\t4\n"), ("9", "0\t2\n"), (time, "3\t0\n")]
    {
        assert_eq!(
            node.ok(&format!("groups seek g --topic t --to {to} --dry-run")),
            effect,
            "{to}"
        );
    }
    assert_eq!(node.ok(&format!("groups seek g --topic t --to {time}")), "3\t0\n");
    assert_eq!(node.ok("sub t --group g --count 1"), "m4\n");
    assert_eq!(node.ok("groups seek g --topic t --to 10"), "0\t5\n");
    assert_eq!(column(&node.ok("explain t --sequence 9"), 5), ["dropped"]);
    assert_eq!(node.metrics().tally("t"), [10, 6, 3, 0, 1]);
    std::thread::scope(|scope| {
        let follower = scope.spawn(|| node.ok("peek t --from 10 --follow --count 2"));
        node.ok("pub t late");
        assert_eq!(column(&follower.join().unwrap(), 4), ["m10", "late"]);
    });
}

#[test]
fn explain_knows_the_last_outcome_whatever_the_dead_letter_topic_holds() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    let state = || column(&node.ok("explain t --sequence 1"), 5).concat();
    wire.fill(topic, 1, b"v");
    wire.stream("g", topic);
    let mut reject_next = || {
        let got = wire.next();
        wire.all_ok([got.nack(NackReason::Terminal, NackOptions::NONE)]);
    };
    reject_next();
    node.ok("topics purge t.dlq");
    assert_eq!(state(), "dead_lettered");
    node.ok("groups seek g --topic t --to earliest");
    reject_next();
    node.ok("groups seek g --topic t --to 1");
    wire.drain(1);
    assert_eq!((state().as_str(), node.ok("dlq list t").lines().count()), ("acknowledged", 1));
}

#[test]
fn a_group_is_set_up_before_its_first_member_and_a_slip_moves_nothing() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 8);
    assert_eq!([(); 2].map(|()| node.ok("groups create g --topic t")), ["created\n", "existed\n"]);
    node.ok("groups configure g --topic t --backoff 1h");
    wire.fill(topic, 8, b"v");
    wire.stream("g", topic);
    let held = wire.take(8);
    node.cli("groups seek g --topic t --to 1766000000", b"").fails(4, "the last sequence is 1");
    for typo in ["dlq redrive t --group h", "explain t --sequence 1 --group h"] {
        node.cli(typo, b"").fails(4, "no such group");
    }
    node.cli("groups list --topic u", b"").fails(4, "no such topic");

    node.ok("groups seek g --topic t --to latest --partition 0");
    let others = held.iter().filter(|got| got.at.partition != 0);
    wire.all_ok(others.map(|got| got.nack(NackReason::Retry, NackOptions::NONE)));
    let row = node.ok("explain t --sequence 1 --partition 1 --json");
    let row = &serde_json::from_str::<serde_json::Value>(&row).unwrap()["messages"][0];
    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    assert!(row["retry_unix_ms"].as_u64().unwrap() > now_ms + 3_000_000, "{row}");
}
