//! DECLARE and PUB.

use mortarmq::protocol::*;

use crate::rig::{Node, message};

#[test]
fn topics_follow_the_naming_rules_and_have_dead_letter_topics() {
    let node = Node::start(&[]);
    let (mut wire, plain) = (node.wire(), DeclareOptions::NONE);
    for name in ["", "a..b", "a.*", "a>", "#", "a+", "$sys", "a.dlq", "a\nb"] {
        assert_eq!(wire.declare_as(name, 0, plain), Err(0x000B), "{name:?}");
    }
    let name = "é".repeat(127) + "x";
    assert_eq!(wire.declare_as(&name, 0, plain.lookup(true)), Err(0x0008));
    assert_eq!(wire.declare_as(&name, 4097, plain), Err(0x4002));
    assert_eq!(
        wire.declare_as(&name, 0, plain),
        Ok(Declared { topic_id: 1, partitions: 4, existed: false })
    );
    assert_eq!(wire.declare_as(&name, 5, plain), Err(0x2001));
    assert_eq!(
        wire.declare_as(&format!("{name}.dlq"), 0, plain.lookup(true)),
        Ok(Declared { topic_id: 2, partitions: 4, existed: true })
    );
    assert_eq!(wire.publish(message(2, 0, 0, b"")), Err(0x000B));
    assert!(wire.declare_as(&name, 0, plain.delete(true)).is_ok());
    assert_eq!(
        (wire.declare_as(&name, 0, plain.delete(true)), wire.publish(message(1, 0, 0, b""))),
        (Err(0x0008), Err(0x0008))
    );
    assert_eq!(wire.declare(&name, 4096), 3);
}

#[test]
fn messages_are_routed_by_key_by_seq_or_in_turn() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 7);
    assert_eq!(fnv1a32(b"foobar"), 0xbf9c_f968);
    assert_eq!(wire.publish(Publish { partition: 7, ..message(topic, 0, 0, b"") }), Err(0x0009));
    wire.publish(Publish {
        key: b"foobar",
        ..message(topic, 0, 0, &[(0xbf9c_f968_u32 % 7) as u8])
    })
    .unwrap();
    wire.publish(message(topic, 5, 17, &[3])).unwrap();
    wire.publish(Publish { partition: 6, key: b"foobar", ..message(topic, 0, 0, &[6]) }).unwrap();
    (0..14).for_each(|turn| _ = wire.publish(message(topic, 0, 0, &[turn % 7])).unwrap());
    wire.stream("g", topic);
    wire.take(17).iter().for_each(|got| assert_eq!(got.value, [got.at.partition as u8]));
}

#[test]
fn the_dedup_table_holds_across_both_kinds_of_restart() {
    let mut node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    let publish = |seq| Request::Publish(message(topic, 7, seq, b"v"));
    assert_eq!(wire.publish(message(topic, 0, 1, b"")), Err(0x0013));
    let answers = wire.calls([2, 4, 2, 3].map(publish));
    let seen = |answer: &Result<Reply<'_>, u16>| {
        answer.map(|reply| matches!(reply, Reply::Published(p) if p.options.deduplicated && p.sequence == 1))
    };
    assert_eq!(
        answers.iter().map(seen).collect::<Vec<_>>(),
        [Ok(false), Ok(false), Ok(true), Err(0x0010)]
    );
    wire.all_ok((3..=10_000).map(|half| publish(2 * half)));
    for clean in [false, true] {
        if clean {
            node.stop();
        }
        node.restart();
        let mut wire = node.wire();
        let mut sequence = |seq| {
            wire.publish(message(topic, 7, seq, b"other"))
                .map(|p| (p.sequence, p.commit_seq, p.options.deduplicated))
        };
        assert_eq!(sequence(20_000), Ok((10_000, 10_000, true)));
        assert_eq!(sequence(20_000 - 16_384), Ok((1808, 10_000, true)));
        assert_eq!((sequence(19_999), sequence(20_000 - 16_386)), (Err(0x0010), Err(0x0011)));
    }
    assert_eq!(node.wire().publish(message(topic, 8, 2, b"")).unwrap().sequence, 10_001);
}

#[test]
fn a_silent_producer_is_forgotten_only_after_its_retention() {
    let node = Node::start(&["dedup_retention_ms=1000"]);
    let (mut wire, started) = (node.wire(), std::time::Instant::now());
    let topic = wire.declare("t", 1);
    crate::rig::until("the seq counts as new", || {
        wire.publish(message(topic, 7, 1, b"")).unwrap().sequence == 2
    });
    assert!(started.elapsed().as_millis() >= 1000);
}

#[test]
fn segments_are_written_directly_and_small_writes_sync_themselves() {
    let node = Node::start(&[]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    (0..20).for_each(|_| wire.fill(topic, 1, b"v"));
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", node.pid())).unwrap().flatten();
    let segments = descriptors.filter(|entry| {
        std::fs::read_link(entry.path()).is_ok_and(|path| path.extension() == Some("seg".as_ref()))
    });
    let flags: Vec<_> = segments
        .filter_map(|entry| {
            let info =
                std::fs::read_to_string(entry.path().to_str()?.replace("/fd/", "/fdinfo/")).ok()?;
            i32::from_str_radix(info.split("flags:").nth(1)?.split_whitespace().next()?, 8).ok()
        })
        .collect();
    assert!(flags.iter().all(|flags| flags & nix::libc::O_DIRECT != 0), "{flags:?}");
    assert!(flags.iter().any(|flags| flags & nix::libc::O_DSYNC != 0), "{flags:?}");
}
