//! A node that is behind, and has less disk than what it lacks.

use crate::rig::{Cluster, message, until};

const CAP_BYTES: u64 = 32 << 20;
static VALUE: [u8; 1 << 18] = [7; 1 << 18];

/// Node 3 has missed 100 MiB of the topic `t`, and waits for room.
fn waiting(is_blank: bool) -> Cluster {
    let mut cluster = Cluster::start(&["shards=3"]);
    let mut wire = cluster.nodes[0].wire();
    let topic = wire.declare("t", 2);
    cluster.nodes[2].stop();
    until("the others take writes", || wire.publish(message(topic, 0, 0, b"")).is_ok());
    for _ in 0..40 {
        wire.fill(topic, 10, &VALUE);
    }
    let node = &mut cluster.nodes[2];
    if is_blank {
        std::fs::remove_dir_all(node.data_dir()).unwrap();
    }
    node.settings.push(format!("disk_max_bytes={CAP_BYTES}"));
    node.launch();
    node.logs("this node has no room to catch up");
    until("its stats say so", || {
        let stats = node.json("/stats?shard=all");
        stats["shards"].as_array().into_iter().flatten().any(|shard| shard["lacks_room"] == true)
    });
    assert!(node.disk_bytes() <= CAP_BYTES, "{} bytes", node.disk_bytes());
    wire.fill(topic, 4, &VALUE);
    cluster
}

#[test]
fn it_waits_within_its_limit_and_recovers_after_a_purge() {
    for is_blank in [false, true] {
        let mut cluster = waiting(is_blank);
        cluster.nodes[0].ok("topics purge t --yes");
        cluster.heal();
        assert!(cluster.nodes[2].disk_bytes() <= CAP_BYTES);
    }
}

#[test]
fn it_recovers_once_the_messages_are_consumed_and_then_refuses_by_its_name() {
    let mut cluster = waiting(false);
    let mut wire = cluster.nodes[0].wire();
    let topic = wire.declare("t", 2);
    wire.stream("g", topic);
    wire.drain(405);
    drop(wire);
    cluster.heal();

    let line = "v".repeat(1 << 18) + "\n";
    let ran = cluster.nodes[0].cli("pub t --retry-for 1s", line.repeat(400).as_bytes());
    ran.fails(4, "the disk of node 3 is at its high watermark");
}

#[test]
fn it_keeps_to_its_limit_when_it_is_needed_for_a_majority() {
    let mut cluster = waiting(false);
    cluster.nodes[0].kill();
    until("writes stop", || cluster.nodes[1].json("/healthz")["reason"] == "no_quorum");
    cluster.nodes[0].launch();
    until("writes go on", || cluster.nodes[1].cli("pub t v", b"").code == 0);
    assert!(cluster.nodes[2].disk_bytes() <= CAP_BYTES);
}

#[test]
fn it_stops_no_shard_in_which_it_is_still_in_sync() {
    let cluster = waiting(false);
    let line = "v".repeat(1 << 18) + "\n";
    cluster.nodes[0].ok("topics create other --partitions 3");
    cluster.nodes[0].cli("pub other", line.repeat(300).as_bytes()).ok();
    assert!(cluster.nodes[2].disk_bytes() <= CAP_BYTES);
}
