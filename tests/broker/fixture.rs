//! Data that a release stored opens, whole, in every later one.
//!
//! The scripts in `tests/fixtures` made the archives. None may ever be changed or removed.

use mortarmq::protocol::*;

use crate::rig::{Node, message};

#[test]
fn format_1_opens_with_its_messages_groups_retries_dead_letters_and_producers() {
    let mut node = Node::new(&[]);
    node.unpack("format-1");
    node.restart();
    has_the_work_of_format_1(&node);
}

pub fn has_the_work_of_format_1(node: &Node) {
    assert_eq!(node.metrics().tally("orders"), [12, 2, 0, 1, 9]);
    assert_eq!(node.ok("groups configure billing --topic orders"), "45000\t5\t1000\ttrue\tfalse\n");
    assert_eq!(node.ok("topics configure orders"), "-\t-\t1073741824\n");
    assert!(node.ok("dlq list orders").ends_with("\tbilling\tterminal\t1\ttrue\tk3\torder 3\n"));

    let mut wire = node.wire();
    let topic = wire.declare("orders", 1);
    assert!(
        matches!(wire.publish(message(topic, 7, 10, b"")), Ok(Published { sequence: 10, options, .. }) if options.deduplicated)
    );
    wire.stream("billing", topic);
    let got: Vec<_> = wire
        .drain(8)
        .iter()
        .map(|got| (String::from_utf8_lossy(&got.value[6..]).into_owned(), got.attempt))
        .collect();
    assert_eq!(
        got,
        [("4", 2), ("6", 1), ("7", 1), ("8", 1), ("9", 1), ("10", 1), ("3", 1), ("11", 1)]
            .map(|(n, attempt)| (n.to_owned(), attempt))
    );
    assert_eq!(node.ok("sub kept --group g --count 1"), "repacked\n");
}

/// `tests/fixtures/write-level-2.sh` made the archive.
#[test]
fn the_data_of_format_2_opens_whole() {
    let mut node = Node::new(&["retention_ms=3000000000000", "dedup_retention_ms=3000000000000"]);
    node.unpack("format-2");
    node.restart();
    assert!(node.ok("cluster configure").starts_with("all\tspread\t2\t"));
    has_the_work_of_format_2(&node);
}

pub fn has_the_work_of_format_2(node: &Node) {
    let kept = &node.json("/stats?topic=kept")["topics"][0];
    // The scheduled one has fallen due, if this runs a year after the archive was made.
    assert_eq!(kept["scheduled"].as_u64().unwrap() + kept["produced"].as_u64().unwrap(), 3);
    assert!(node.ok("pub kept again --dedup-id once --json").contains(r#""deduplicated":true"#));
    assert_eq!(node.ok("sub table --group g --count 3"), "3\n\n5\n");
    crate::rig::until("all are counted", || node.metrics().tally("table") == [5, 3, 2, 0, 0]);
    assert!(node.ok("groups list").contains("\tjobs\t"));
    has_the_work_of_format_1(node);
}
