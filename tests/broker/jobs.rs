//! Shared groups, the details of failures, and `sub --exec`.

use std::process::{Command, Stdio};

use mortarmq::protocol::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{Node, Wire, binary, lines, message, run, until};

fn worker(node: &Node, topic_id: u16, window: u16) -> Wire {
    let (mut wire, options) = (node.wire(), SubscribeOptions::NONE.stream(true).shared(true));
    let (group, start) = (b"g", Start::Earliest);
    wire.all_ok([Request::Subscribe(Subscribe {
        group,
        topic_id,
        start,
        credit_count: window,
        credit_bytes: 0,
        options,
    })]);
    wire
}

#[test]
fn any_free_worker_takes_the_next_job_and_a_lost_one_spends_only_its_own_attempt() {
    let node = Node::start(&["shards=2"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 2);
    let mut workers: Vec<_> = (0..5).map(|_| worker(&node, topic, 1)).collect();
    wire.fill(topic, 8, b"v");
    let held: Vec<_> = workers.iter_mut().map(Wire::next).collect();
    let mut late = worker(&node, topic, 1);
    assert!(late.drain(3).iter().all(|got| got.attempt == 1));
    assert_eq!(node.ok("groups describe g").lines().count(), 5);

    drop(workers.remove(0));
    let again = late.next();
    assert_eq!((again.at.sequence, again.attempt), (held[0].at.sequence, 2));
    // Its cumulative ACK covers none of the others' deliveries.
    late.all_ok([again.ack(AckOptions::NONE.cumulative(true))]);
    assert_eq!(node.json("/stats?group=g")["groups"][0]["backlog"], 4);
    assert!(late.notices.is_empty());
    drop(late);
    until("it has left", || node.json("/stats?group=g")["groups"][0]["members"][4].is_null());
    workers[0].all_ok([held[1].nack(NackReason::Retry, NackOptions::NONE.release(true))]);
    let given_back = workers[0].next();
    workers[0].ack([&given_back]);
    workers[1..].iter_mut().zip(&held[2..]).for_each(|(worker, got)| worker.ack([got]));
    assert_eq!((given_back.attempt, node.metrics().sum("group_retries_total", "t")), (1, 1));
    assert_eq!(node.metrics().tally("t"), [8, 8, 0, 0, 0]);
}

#[test]
fn a_key_is_in_flight_once_and_the_mode_changes_at_no_cost() {
    let node = Node::start(&[]);
    let topic = node.wire().declare("t", 1);
    let mut workers = [(); 2].map(|()| worker(&node, topic, 1));
    node.ok("groups configure g --topic t --ordered");
    node.cli("pub t --key-separator :", b"a:1\na:2\nb:3\n").ok();
    let mut values = workers.each_mut().map(|worker| worker.next().value);
    values.sort();
    assert_eq!(values, [b"1", b"3"]);

    node.ok("groups configure g --topic t --shared=false");
    let all = workers[0].drain(3);
    assert!(all.iter().all(|got| got.attempt == 1) && workers[0].notices.len() == 1);
}

#[test]
fn the_last_detail_survives_a_restart_and_reaches_the_dead_letter() {
    let mut node = Node::start(&["delivery_max_attempts=2", "delivery_backoff_ms=30000"]);
    let topic = node.wire().declare("t", 1);
    let mut wire = worker(&node, topic, 1);
    node.ok("groups configure g --topic t --max-backoff 1ms");
    wire.publish(message(topic, 0, 0, b"v")).unwrap();
    let Request::Nack(nack) = wire.next().nack(NackReason::Retry, NackOptions::NONE) else {
        panic!()
    };
    wire.all_ok([Request::NackWithDetail(nack, b"no\tsuch user")]);
    node.stop();
    node.restart();
    assert!(node.ok("explain t --sequence 1").contains(r"failed with: no\tsuch user"));

    let mut wire = worker(&node, topic, 1);
    let got = wire.next();
    wire.all_ok([got.nack(NackReason::Retry, NackOptions::NONE)]);
    until("it is a dead letter", || {
        node.ok("dlq list t --json").contains(r#""detail":"no\tsuch user""#)
    });
    node.ok("dlq redrive t");
    assert!(wire.next().headers.as_headers().is_empty());
}

#[test]
fn a_message_never_reaches_the_shell_and_a_long_job_keeps_its_lease() {
    let node = Node::start(&["delivery_lease_ms=600", "delivery_max_attempts=1"]);
    let (server, hostile) = (node.address("client"), "$(echo no);'\"`x`");
    node.ok("topics create t");
    run(&["pub", "t", hostile, "--key", hostile, "--header", "a-b=c", "--server", &server], b"")
        .ok();
    let script = r#"sleep 1.5; printf '%s|%s|%s' "$(cat)" "$MQ_KEY" "$MQ_HEADER_A_B""#;
    let ran = run(
        &["sub", "t", "--group", "g", "--count", "1", "--exec", script, "--server", &server],
        b"",
    );
    assert_eq!(ran.ok(), format!("{hostile}|{hostile}|c"));
    assert_eq!(node.metrics().tally("t"), [1, 1, 0, 0, 0]);
}

#[test]
fn a_terminated_worker_finishes_its_jobs_and_leaves_the_rest() {
    let node = Node::start(&[]);
    node.ok("topics create t --partitions 1");
    node.cli("pub t", lines(5, |number| number.to_string()).as_bytes()).ok();
    let script = "touch started-$MQ_SEQUENCE; until [ -e go ]; do sleep 0.01; done";
    let mut sub = Command::new(binary())
        .args(["sub", "t", "--group", "g", "--shared", "--jobs", "2", "--exec", script])
        .args(["--server", &node.address("client")])
        .current_dir(node.dir.path())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    until("both run", || {
        ["started-1", "started-2"].iter().all(|name| node.dir.path().join(name).exists())
    });
    kill(Pid::from_raw(sub.id() as i32), Signal::SIGTERM).unwrap();
    until("it winds down", || {
        node.json("/stats?group=g")["groups"][0]["members"][0]["credit"]["count"] == 1
    });
    std::fs::write(node.dir.path().join("go"), "").unwrap();
    assert!(sub.wait().unwrap().success());
    assert_eq!(node.metrics().tally("t"), [5, 2, 0, 0, 3]);
    assert_eq!(node.ok("sub t --group g --count 3 --json").matches(r#""attempt":1"#).count(), 3);
}

#[test]
fn an_empty_command_is_refused_and_a_purge_says_what_was_scheduled() {
    let node = Node::start(&[]);
    node.ok("topics create t");
    node.ok("pub t later --delay 1h");
    let server = node.address("client");
    run(&["sub", "t", "--group", "g", "--exec", " ", "--server", &server], b"").fails(2, "empty");
    node.cli("topics purge t --yes", b"").warns("cancelled too: 1");
}

#[test]
fn a_job_that_is_delivered_again_waits_for_its_own_first_run() {
    let node = Node::start(&[]);
    node.ok("topics create t --partitions 1");
    node.ok("pub t job");
    let script = "echo start >> runs; until [ -e go ]; do sleep 0.01; done; echo end >> runs";
    let mut sub = Command::new(binary())
        .args(["sub", "t", "--group", "g", "--jobs", "2", "--count", "2", "--exec", script])
        .args(["--server", &node.address("client")])
        .current_dir(node.dir.path())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    until("it runs", || node.dir.path().join("runs").exists());
    node.ok("groups configure g --topic t --shared");
    until("it has the job again", || {
        node.json("/stats?group=g")["groups"][0]["members"][0]["credit"]["count"] == 1
    });
    std::fs::write(node.dir.path().join("go"), "").unwrap();
    assert!(sub.wait().unwrap().success());
    let log = std::fs::read_to_string(node.dir.path().join("runs")).unwrap();
    assert_eq!(log, "start\nend\nstart\nend\n");
}
