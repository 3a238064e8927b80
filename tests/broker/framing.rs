//! The bytes on the wire, written out by hand, and what bad ones get.

use std::io::Write;

use mortarmq::protocol::*;

use crate::rig::{Node, Wire, message, until};

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|c| c.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8).collect()
}

fn framed(text: &str) -> Vec<u8> {
    [&(hex(text).len() as u32).to_be_bytes()[..], &hex(text)].concat()
}

#[test]
fn a_whole_conversation_has_the_published_layout() {
    let node = Node::start(&["shards=1"]);
    let mut wire = Wire::open(&node.address("client"));
    let (one, seven, nine) = ("0000000000000001", "0000000000000007", "0000000000000009");
    let (member, epoch, delivery) = ("0000000100000001", "0000010000000001", "0000010000000002");
    for (request, responses) in [
        ("07".to_owned(), vec!["09 07 00000000".to_owned()]),
        ("01 01 0000 0000 00000000".to_owned(), vec!["09 01 00000000".to_owned()]),
        ("02 0001 74 0001 0000".to_owned(), vec!["09 02 00000005 0001 0001 00".to_owned()]),
        (
            format!("03 0001 ffff {seven} {nine} 0001 0001 6b 00000001 76 0005 01 68 0001 78"),
            vec![format!("09 03 0000001a {one} 01 {one} {one} 00")],
        ),
        (
            "04 0001 67 0001 ffff 00 0000 00000000 0001".to_owned(),
            vec![
                format!("09 04 00000012 0001 {member} 00000001 00000001"),
                format!("0d {one} 00 0001 00000001 00000001 {epoch} 0001 0000 {member}"),
                format!(
                    "0a 0001 0001 0000 {one} {delivery} 0001 {epoch} {seven} {nine} 0000 0001 6b \
                     00000001 76"
                ),
            ],
        ),
        (
            format!("0f 0001 00000000 {one} 01 0001 00000001 00000000"),
            vec![format!("09 0f 00000014 0100 00200000 0001 00000001 {one}")],
        ),
        (
            format!("0e {one} 00 0001 00000001 00000001 {epoch} 00"),
            vec!["09 0e 00000000".to_owned()],
        ),
        (
            format!("05 0001 0001 0000 {one} {delivery} {epoch} 0000"),
            vec!["09 05 00000000".to_owned()],
        ),
    ] {
        wire.socket.write_all(&framed(&request)).unwrap();
        for response in responses.iter() {
            assert_eq!(wire.frame(), Some(framed(response)), "after {request}");
        }
    }
}

#[test]
fn a_malformed_frame_gets_its_code_after_earlier_answers_and_harms_nobody() {
    let node = Node::start(&[]);
    let mut bystander = node.wire();
    let topic = bystander.declare("t", 1);
    let long = format!("02 0100 {} 0000 0000", "61".repeat(256));
    for (bytes, code, op) in [
        (hex("00000000"), 0x0001, 0x08),
        (hex("01000001 03"), 0x0001, 0x08),
        (framed("7f"), 0x0002, 0x08),
        (framed("07 00"), 0x0003, 0x07),
        (framed("03 0001"), 0x0003, 0x03),
        (framed("09 07 00000000"), 0x0003, 0x09),
        (framed("02 0001 74 0000 0003"), 0x0003, 0x02),
        (framed("02 0001 74 0000 0004"), 0x0003, 0x02),
        (framed(&long), 0x0003, 0x02),
        (framed("04 0001 67 0001 0000 00 0000 00000000 0000"), 0x0003, 0x04),
        (framed("01 01 0000 0000 00000000"), 0x0003, 0x01),
    ] {
        let mut wire = node.wire();
        wire.send([Request::Publish(message(topic, 0, 0, b"before"))]);
        _ = wire.socket.write_all(&[bytes, vec![7; 100_000]].concat());
        assert!(matches!(wire.try_answer(), Some(Ok(Reply::Published(_)))));
        assert_eq!(wire.frame().unwrap()[4..8], [0x08, 0, code, op]);
        assert_eq!(wire.frame(), None);
    }
    assert_eq!(bystander.publish(message(topic, 0, 0, b"")).unwrap().sequence, 12);
}

#[test]
fn before_connect_only_ping_is_allowed() {
    let node = Node::start(&[]);
    for (bytes, code) in [
        (framed("02 0001 74 0000 0000"), 0x0005),
        (hex("00001001 01"), 0x0001),
        (framed("01 02 0000 0000 00000000"), 0x0004),
    ] {
        let mut wire = Wire::open(&node.address("client"));
        wire.socket.write_all(&bytes).unwrap();
        assert_eq!((wire.try_answer(), wire.frame()), (Some(Err(code)), None));
    }
}

#[test]
fn a_late_connect_and_a_stalled_frame_are_closed() {
    let node = Node::start(&[]);
    let (mut silent, mut stalled, mut idle) =
        (Wire::open(&node.address("client")), node.wire(), node.wire());
    stalled.socket.write_all(&hex("00000100 03")).unwrap();
    assert_eq!((silent.try_answer(), silent.frame()), (Some(Err(0x0007)), None));
    assert_eq!((stalled.try_answer(), stalled.frame()), (Some(Err(0x0003)), None));
    idle.all_ok([Request::Ping]);
}

#[test]
fn requests_that_come_a_byte_at_a_time_before_a_half_close_are_answered_in_order() {
    let node = Node::start(&[]);
    let (mut wire, mut bytes) = (node.wire(), Vec::new());
    let declare =
        Request::Declare(Declare { topic: b"t", partitions: 4, options: DeclareOptions::NONE });
    let requests = [
        declare,
        Request::Publish(message(1, 0, 0, b"a")),
        Request::Ping,
        Request::Publish(message(1, 0, 0, b"b")),
    ];
    requests.iter().for_each(|request| request.encode(&mut bytes));
    bytes.chunks(1).for_each(|byte| wire.socket.write_all(byte).unwrap());
    wire.socket.shutdown(std::net::Shutdown::Write).unwrap();
    let answered: Vec<_> = std::iter::from_fn(|| wire.try_answer())
        .map(|answer| answer.unwrap().request_op())
        .collect();
    assert_eq!(answered, requests.map(|request| request.op()));
}

#[test]
fn a_connection_past_the_limit_is_told_so() {
    let node = Node::start(&["max_connections=2"]);
    let (first, _second) = (node.wire(), node.wire());
    let connect = || Wire::open(&node.address("client")).call(Wire::hello(b""));
    assert_eq!(connect(), Err(0x4002));
    drop(first);
    until("there is room again", || connect().is_ok());
}
