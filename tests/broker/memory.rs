//! Requests that cost far more than their size, on a node with the least memory.

use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use mortarmq::protocol::{MAX_VALUE_BYTES, Publish, PublishOptions, Request};
use serde_json::json;

use crate::rig::kafka::{self, Kafka, batch};
use crate::rig::sqs::{self, Sqs};
use crate::rig::{Node, message, until};

const OFFSET_METADATA_TOO_LARGE: i16 = 12;
const GROUP_MAX_SIZE_REACHED: i16 = 81;
/// The budget, and what the manual allows beyond it.
const CAP_MIB: u64 = 64 + 64 + 128;
const IDLE_MIB: u64 = 50;

fn start(settings: &[&str]) -> Node {
    Node::start(&[&[kafka::LISTEN, "memory_max_bytes=64 MiB", "cores=[0]"], settings].concat())
}

#[track_caller]
fn takes_a_large_publish_and_stays_under(node: &Node, mib: u64) {
    let mut wire = node.wire();
    let topic = wire.declare("bystander", 1);
    wire.fill(topic, 1, &vec![7; 4 << 20]);
    println!("peak RSS {} MiB", node.peak_rss_mib());
    assert!(node.peak_rss_mib() < mib, "{} MiB", node.peak_rss_mib());
}

/// Fetches from the start of these partitions of `t`, and returns the size of each one's records.
fn fetch(client: &mut Kafka, partitions: &[i32], each_bytes: i32) -> Vec<usize> {
    let mut r = client.call(1, 4, |w| {
        w.i32(-1).i32(0).i32(1).i32(50 << 20).i8(0).i32(1).string("t");
        w.array(partitions, |w, partition| w.i32(*partition).i64(0).i32(each_bytes))
    });
    r.skip(4).only();
    r.array(|r| r.skip(26).bytes().len())
}

#[test]
fn a_fetch_is_charged_for_whole_batches_and_once_for_each_partition() {
    let node = start(&[]);
    let (mut client, value) = (Kafka::connect(&node), "v".repeat(900_000));
    client.create_topic("t", 200, &[]).unwrap();
    for partition in 0..200 {
        client.produce("t", partition, &[&value]).unwrap();
    }
    for each_bytes in [1, 1 << 20] {
        let sizes = fetch(&mut client, &Vec::from_iter(0..200), each_bytes);
        assert!(sizes.len() == 200 && sizes.iter().any(|bytes| *bytes > 900_000));
    }
    assert_eq!(fetch(&mut client, &vec![0; 262_000], 1 << 20).len(), 1);
    takes_a_large_publish_and_stays_under(&node, 130);
}

#[test]
fn small_batches_that_hold_16_mb_are_expanded_in_turn() {
    let node = start(&[]);
    Kafka::connect(&node).create_topic("t", 1, &[]).unwrap();
    let plain = batch(&[(None, Some(&"v".repeat(16_000_000)))], None);
    let mut encoder = GzEncoder::new(plain[..61].to_vec(), Compression::default());
    encoder.write_all(&plain[61..]).unwrap();
    let mut packed = encoder.finish().unwrap();
    let length = packed.len() as u32 - 12;
    packed[22] |= 1;
    let checksum = crc_fast::crc32_iscsi(&packed[21..]);
    packed[8..12].copy_from_slice(&length.to_be_bytes());
    packed[17..21].copy_from_slice(&checksum.to_be_bytes());

    let mut clients = Vec::from_iter((0..60).map(|_| Kafka::connect(&node)));
    for client in &mut clients {
        client.send_produce("t", 0, -1, &packed);
    }
    assert!(clients.iter_mut().all(|client| client.receive_produce().is_ok()));
    takes_a_large_publish_and_stays_under(&node, 200);
}

#[test]
fn requests_that_stop_halfway_hold_up_no_large_publish() {
    let node = start(&[]);
    let stall = |_| {
        let mut client = Kafka::connect(&node);
        client.socket.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        _ = client
            .socket
            .write_all(&[&16_000_000_u32.to_be_bytes()[..], &vec![0; 12_000_000]].concat());
        client
    };
    let _stalled = Vec::from_iter((0..12).map(stall));
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 2, &vec![7; MAX_VALUE_BYTES]);
    takes_a_large_publish_and_stays_under(&node, CAP_MIB);
}

#[test]
fn consumers_that_do_not_read_hold_up_no_large_publish() {
    let node = start(&[]);
    let (mut client, value) = (Kafka::connect(&node), "v".repeat(900_000));
    client.create_topic("t", 1, &[]).unwrap();
    client.produce("t", 0, &[&value]).unwrap();
    let mut readers = Vec::from_iter((0..100).map(|_| Kafka::connect(&node)));
    for reader in &mut readers {
        (0..10).for_each(|_| reader.send_fetch("t", 0, 0, 20_000));
    }
    (0..20).for_each(|_| _ = client.produce("t", 0, &[&value]).unwrap());
    takes_a_large_publish_and_stays_under(&node, 150);
}

#[test]
fn long_listings_are_written_in_turn() {
    let node = start(&[]);
    let (mut wire, name) = (node.wire(), "t".repeat(200));
    (0..1000).for_each(|number| _ = wire.declare(&format!("{name}{number}"), 32));
    let before_mib = node.peak_rss_mib();
    let mut clients = Vec::from_iter((0..200).map(|_| Kafka::connect(&node)));
    for client in &mut clients {
        client.send(3, 4, |w| w.i32(-1).i8(0));
    }
    std::thread::scope(|scope| {
        for client in &mut clients {
            scope.spawn(|| assert!(!client.receive().unwrap().skip(1_000_000).is_empty()));
        }
    });
    takes_a_large_publish_and_stays_under(&node, before_mib + 80);
}

#[test]
fn the_metadata_of_offsets_is_bounded_and_a_commit_that_adds_none_still_passes() {
    let node = start(&[]);
    let (mut client, text) = (Kafka::connect(&node), "m".repeat(4096));
    client.create_topic("t", 256, &[]).unwrap();
    let mut commit = |group: usize, text: &str| {
        let mut r = client.call(8, 2, |w| {
            w.string(&group.to_string()).i32(-1).string("").i64(-1).i32(1).string("t");
            w.array(&Vec::from_iter(0..256), |w, partition| w.i32(*partition).i64(0).string(text))
        });
        r.only();
        r.array(|r| r.skip(4).i16())[255]
    };
    let refused = (0..64).find(|group| commit(*group, &text) == OFFSET_METADATA_TOO_LARGE);
    assert!(refused.is_some_and(|group| group >= 4), "{refused:?}");
    assert_eq!((commit(0, &text), commit(99, "")), (0, 0));
    assert_eq!(client.committed(&refused.unwrap().to_string(), "t", 255), Ok(-1));
    takes_a_large_publish_and_stays_under(&node, 150);
}

#[test]
fn a_partition_remembers_as_much_with_36_shards_as_with_one() {
    let node = start(&["shards=36"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    let ids = Vec::from_iter((0..70_000_u64).map(u64::to_le_bytes));
    for ids in ids.chunks(5000) {
        wire.all_ok(ids.iter().map(|id| {
            let options = PublishOptions::NONE.dedup_id(id);
            Request::Publish(Publish { options, ..message(topic, 0, 0, b"") })
        }));
    }
    for first in (1..35_000).step_by(5000) {
        wire.all_ok((first..first + 5000).map(|id| Request::Publish(message(topic, id, 1, b""))));
    }
}

#[test]
fn an_idle_node_is_small_whatever_its_budget_and_stats_show_the_pool() {
    let node = start(&["memory_max_bytes=64 GiB"]);
    node.wire().declare("t", 1);
    assert!(node.peak_rss_mib() < IDLE_MIB, "{} MiB", node.peak_rss_mib());
    let memory = node.json("/stats?shard=0")["shards"][0]["memory"].take();
    assert_eq!(memory["pool_bytes"], 64_u64 << 30);
    assert!(memory["used_bytes"]["definitions"].as_u64() > Some(0), "{memory}");
}

#[test]
fn requests_that_name_very_many_things_take_turns() {
    let node = start(&[]);
    let mut clients = Vec::from_iter((0..30).map(|_| Kafka::connect(&node)));
    clients[0].create_topic("t", 1, &[]).unwrap();
    clients[0].commit("g", "t", 0, 0).unwrap();
    let (many, long) = (vec![0; 250_000], "g".repeat(32_000));
    let send = |client: &mut Kafka, kind| match kind {
        // ListOffsets, OffsetFetch and LeaveGroup.
        0 => client.send(2, 1, |w| {
            w.i32(-1).i32(1).string("t").array(&many, |w, number| w.i32(*number).i64(-1))
        }),
        1 => client.send(9, 1, |w| w.string("g").i32(1).string("t").array(&many, |w, _| w.i32(0))),
        _ => client.send(13, 3, |w| w.string(&long).array(&many, |w, _| w.string("").i16(-1))),
    };
    std::thread::scope(|scope| {
        for (at, client) in clients.iter_mut().enumerate() {
            scope.spawn(move || {
                send(client, at % 3);
                assert!(client.receive().is_some());
            });
        }
    });
    takes_a_large_publish_and_stays_under(&node, CAP_MIB);
}

#[test]
fn large_joins_leave_room_for_small_groups() {
    let node = start(&[]);
    let (mut client, metadata) = (Kafka::connect(&node), vec![0; 1 << 20]);
    client.create_topic("t", 1, &[]).unwrap();
    let mut join = |group: &usize| {
        let mut r = client.call(11, 1, |w| {
            w.string(&group.to_string()).i32(600_000).i32(600_000).string("");
            w.string("other").i32(1).string("p").bytes(&metadata)
        });
        r.i16()
    };
    let refused = (0..64).find(|group| join(group) == GROUP_MAX_SIZE_REACHED);
    assert!(refused.is_some_and(|group| group >= 4), "{refused:?}");
    client.join_group("small", &["t"]).unwrap();
    takes_a_large_publish_and_stays_under(&node, CAP_MIB);
}

#[test]
fn a_topic_takes_more_kafka_groups_than_native_ones() {
    let mut node = start(&[]);
    Kafka::connect(&node).create_topic("t", 1, &[]).unwrap();
    std::thread::scope(|scope| {
        for first in 0..20 {
            let mut client = Kafka::connect(&node);
            let names = (first..2000).step_by(20).map(|number| format!("g{number}"));
            scope.spawn(move || names.for_each(|name| client.commit(&name, "t", 0, 0).unwrap()));
        }
    });
    node.restart();
    let mut client = Kafka::connect(&node);
    assert_eq!(client.list_groups().unwrap().len(), 2000);
    assert_eq!(client.committed("g1999", "t", 0), Ok(0));
    node.ok("groups create native --topic t");
    takes_a_large_publish_and_stays_under(&node, CAP_MIB);
}

#[test]
fn a_busy_fifo_message_group_hides_no_other() {
    let node = start(&[sqs::LISTEN, "shards=36"]);
    let (sqs, body) = (Sqs::new(&node), "b".repeat(200_000));
    sqs.create("q.fifo", json!({ "FifoQueue": "true" }));
    let send = |group: &str, id: usize, body: &str| {
        let id = id.to_string();
        let request =
            json!({ "MessageBody": body, "MessageGroupId": group, "MessageDeduplicationId": id });
        sqs.call("SendMessage", "q.fifo", request).unwrap();
    };
    (0..400).for_each(|id| send("busy", id, &body));
    send("quiet", 400, "quiet");
    let mut received = Vec::new();
    until("both groups are seen", || {
        received.extend(sqs.receive("q.fifo", 600));
        received.len() == 2
    });
    assert_eq!(received[1]["Body"], "quiet");
    sqs.delete("q.fifo", &received[0]).unwrap();
    until("the busy group goes on", || sqs.receive("q.fifo", 600).len() == 1);
    takes_a_large_publish_and_stays_under(&node, CAP_MIB);
}
