//! Clients that take without giving, while a well-behaved one must still be served.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use mortarmq::protocol::*;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::rig::{Node, message, until};

#[track_caller]
fn still_serves(node: &Node) {
    let mut wire = node.wire();
    let topic = wire.declare("good", 1);
    wire.fill(topic, 100, b"v");
    wire.stream("g", topic);
    wire.drain(100);
    println!("peak RSS {} MiB", node.peak_rss_mib());
    assert!(node.peak_rss_mib() < 768, "{} MiB", node.peak_rss_mib());
}

#[test]
fn consumers_with_all_the_credit_that_never_read() {
    for (count, size) in [(2000, 64 << 10), (8, MAX_VALUE_BYTES)] {
        let node = Node::start(&[]);
        let mut wire = node.wire();
        let topic = wire.declare("t", 2);
        wire.fill(topic, count, &vec![7; size]);
        let join = |n| {
            let mut wire = node.wire();
            wire.try_join(&format!("g{n}"), topic, (u16::MAX, u32::MAX), true, Start::Earliest)
                .unwrap();
            wire
        };
        let _deaf: Vec<_> = (0..100).map(join).collect();
        still_serves(&node);
    }
}

#[test]
fn connections_that_announce_16_mib_and_stop() {
    let node = Node::start(&[]);
    let announce = |_| {
        let mut wire = node.wire();
        wire.socket.set_write_timeout(Some(Duration::from_millis(5))).unwrap();
        wire.socket.write_all(&[1, 0, 0, 0, 3]).unwrap();
        _ = wire.socket.write_all(&vec![0; 8 << 20]);
        wire
    };
    let _stalled: Vec<_> = (0..300).map(announce).collect();
    still_serves(&node);
}

#[test]
fn a_million_producer_ids() {
    let node = Node::start(&[]);
    let mut regular = node.wire();
    let topic = regular.declare("t", 2);
    (1..=2).for_each(|seq| _ = regular.publish(message(topic, u64::MAX, seq, b"")).unwrap());
    let mut wire = node.wire();
    let batch = |n: u64| {
        (1..=10_000).map(move |m| Request::Publish(message(topic, n * 10_000 + m, m % 2, b"")))
    };
    let refused: Vec<_> =
        (0..100).flat_map(|n| wire.calls(batch(n))).filter_map(Result::err).collect();
    assert!(
        refused.len() < 750_000 && refused.iter().all(|code| *code == 0x4001),
        "{} refused",
        refused.len()
    );
    regular.publish(message(topic, u64::MAX, 3, b"")).unwrap();
    still_serves(&node);
}

#[test]
fn connections_by_the_hundred_thousand() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let node = Node::start(&["max_connections=10010"]);
    let address = node.address("client");
    let connect = || {
        let socket = socket2::Socket::from(TcpStream::connect(&address).unwrap());
        // A reset leaves no port in TIME_WAIT.
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        socket
    };
    for _ in 0..100 {
        (0..1000).for_each(|_| drop(connect()));
        node.wire();
    }
    let mut hello = Vec::new();
    crate::rig::Wire::hello(b"").encode(&mut hello);
    let held: Vec<_> = (0..hard.saturating_sub(4000).min(10_000))
        .map(|_| connect())
        .inspect(|socket| _ = socket.send(&hello).unwrap())
        .collect();
    until("all are counted", || node.metrics().0["connections"] == held.len() as f64);
    still_serves(&node);
}

#[test]
fn running_out_of_descriptors() {
    let mut node = Node::new(&["segment_max_bytes=1 MiB"]);
    node.prelude = "ulimit -n 300";
    node.restart();
    let mut wire = node.wire();
    let topic = wire.declare("t", 2);
    let hoard: Vec<_> =
        (0..600).map(|_| TcpStream::connect(node.address("client")).unwrap()).collect();
    wire.fill(topic, 1000, &[7; 16 << 10]);
    wire.stream("g", topic);
    wire.drain(1000);
    drop(hoard);
    until("the hoard is gone", || node.metrics().0["connections"] == 1.0);
    still_serves(&node);
}

#[test]
fn large_answers_that_are_never_read() {
    let node = Node::start(&[]);
    let (mut wire, mut deaf) = (node.wire(), node.wire());
    let topic = wire.declare("t", 1);
    wire.fill(topic, 1, &vec![b'v'; 1 << 20]);
    let peek = Request::Admin(br#"{"command":"peek","topic":"t","partition":0}"#);
    deaf.send([peek; 300]);
    // Each of these takes as long as one of the others would.
    (0..300).for_each(|_| wire.all_ok([peek]));
    assert!(node.peak_rss_mib() < 150, "{} MiB", node.peak_rss_mib());
    assert!((0..300).all(|_| deaf.try_answer().unwrap().is_ok()));
}
