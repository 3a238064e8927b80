//! Tiers, bootstrap, and who may join.

use mortarmq::protocol::*;
use nix::sys::signal::Signal;

use crate::rig::{Cluster, Node, SINGLE, Wire, lines, message, until};

#[test]
fn every_surface_moves_through_the_tiers_together() {
    let mut cluster = Cluster::start(&[SINGLE]);
    let leader = cluster.leader();
    let (followers, mut wire) =
        ([(leader + 1) % 3, (leader + 2) % 3], cluster.nodes[leader].wire());
    let topic = wire.declare("t", 1);
    let mut follower = cluster.nodes[followers[0]].wire();
    assert_eq!(follower.declare("t", 1), topic);
    assert_eq!(cluster.nodes[followers[0]].http("/healthz?for=writes").0, 503);
    follower.stream("g", topic);

    for (tier, answer) in [(0, Ok(false)), (1, Ok(true)), (2, Err(0x6002))] {
        followers[..tier].iter().for_each(|at| cluster.nodes[*at].kill());
        let node = &cluster.nodes[leader];
        until("the tier changes", || node.json("/healthz")["quorum_state"] == tier);
        assert_eq!(
            (node.metrics().0["quorum_state"], node.http("/healthz").0),
            (tier as f64, if tier == 2 { 503 } else { 200 })
        );
        assert!(node.ok("leader get").ends_with(&format!("\t{tier}\n")));
        assert_eq!(
            wire.publish(message(topic, 7, tier as u64, b"v"))
                .map(|receipt| receipt.options.follower_lag),
            answer
        );
    }
    let node = &cluster.nodes[leader];
    until("it serves reads alone", || {
        node.json("/healthz")["role"] == "candidate" && node.http("/healthz?for=reads").0 == 200
    });
    assert_eq!(wire.declare_as("new", 0, DeclareOptions::NONE), Err(0x2003));
    let mut consumer = node.wire();
    consumer.stream("g", topic);
    let (member, held) = (consumer.take(2), node.ok("peek t"));
    assert_eq!(
        (consumer.call(member[0].ack(AckOptions::NONE)), held.lines().count()),
        (Err(0x6002), 2)
    );
    drop(consumer);
    wire.stream("g", topic);
    assert_eq!((wire.next().attempt, node.metrics().tally("t")), (1, [2, 0, 0, 0, 2]));
    cluster.heal();
    assert_eq!(cluster.ok("sub t --group g --count 2"), "v\nv\n");
}

#[test]
fn a_wiped_node_cannot_help_a_stale_one_to_lead() {
    let mut cluster = Cluster::start(&[SINGLE, "segment_max_bytes=1 MiB"]);
    let a = cluster.leader();
    let (b, c, text) = ((a + 1) % 3, (a + 2) % 3, lines(20_000, |n| format!("{n:0200}")));
    cluster.ok("topics create t --partitions 1");
    cluster.nodes[c].stop();
    cluster.cli("pub t", text.as_bytes()).ok();
    [a, b].iter().for_each(|at| cluster.nodes[*at].kill());
    std::fs::remove_dir_all(cluster.nodes[b].data_dir()).unwrap();
    [b, c].iter().for_each(|at| cluster.nodes[*at].launch());
    until("C has given up on an election", || {
        cluster.nodes[c].json("/healthz")["reason"] == "no_quorum"
    });
    cluster.cli("pub t never --retry-for 3s", b"").fails(4, "cannot reach a leader");
    assert!(!cluster.nodes[b].http("/metrics").1.contains("\nmortarmq_leader_epoch"));

    cluster.heal();
    until("all have everything", || {
        cluster.nodes.iter().all(|node| node.metrics().tally("t")[0] == 20_000)
    });
    cluster.ok(&format!("leader transfer {}", b + 1));
    assert_eq!(cluster.leader(), b);
    assert!(cluster.ok("sub t --group g --count 20000") == text);
}

#[test]
fn a_blank_node_gets_a_snapshot_when_the_entries_are_gone() {
    let mut cluster =
        Cluster::start(&[SINGLE, "segment_max_bytes=1 MiB", "retention_ms=0", "shards=1"]);
    let (kept, blank) = (lines(100, |n| n.to_string()), (cluster.leader() + 1) % 3);
    ["kept", "flow"]
        .iter()
        .for_each(|topic| _ = cluster.ok(&format!("topics create {topic} --partitions 1")));
    cluster.cli("pub kept", kept.as_bytes()).ok();
    cluster.cli("pub flow", lines(5000, |n| format!("{n:01000}")).as_bytes()).ok();
    cluster.ok("sub flow --group g --count 5000");
    // The segment's own file may stay, to be recycled.
    until("the first segment is repacked and given up", || {
        let has = |node: &Node, ending| !node.files("shard-000", ending).is_empty();
        cluster.nodes.iter().all(|node| has(node, ".pack") && !has(node, "01.seg.idx"))
    });
    cluster.nodes[blank].kill();
    std::fs::remove_dir_all(cluster.nodes[blank].data_dir()).unwrap();
    cluster.heal();
    cluster.nodes[blank].logs("installed a snapshot");
    cluster.ok(&format!("leader transfer {}", blank + 1));
    assert_eq!(
        (
            cluster.ok("sub kept --group g --count 100"),
            cluster.nodes[blank].metrics().tally("flow")
        ),
        (kept, [5000, 5000, 0, 0, 0])
    );
}

#[test]
fn strangers_are_refused_with_the_reason() {
    let (mut cluster, mut other) = (Cluster::start(&[]), Cluster::start(&[]));
    other.nodes.iter_mut().for_each(Node::kill);
    let mut client = Wire::open(&cluster.nodes[0].address("peer"));
    client.send([Wire::hello(b"a-token")]);
    assert_eq!(client.frame(), None);
    cluster.nodes[0].logs("clients belong on listen_client");

    for (setting, reason) in [
        ("peer_secret=wrong".to_owned(), "wrong secret"),
        (format!("data_dir={}", other.nodes[2].data_dir().display()), "belongs to another cluster"),
    ] {
        cluster.nodes[2].settings.push(setting);
        cluster.nodes[2].launch();
        [0, 2].iter().for_each(|at| cluster.nodes[*at].logs(reason));
        assert_eq!(cluster.nodes[2].http("/healthz").0, 503);
        cluster.nodes[2].settings.pop();
    }
    cluster.nodes[2].settings.push(format!("data_dir={}", other.nodes[1].data_dir().display()));
    cluster.nodes[2].refuses(2, "belongs to node 2");
}

#[test]
fn a_frozen_follower_costs_bounded_memory_and_catches_up_on_fewer_cores() {
    let mut cluster =
        Cluster::new(3, &[SINGLE, "memory_max_bytes=64 MiB", "segment_max_bytes=16 MiB"]);
    cluster.nodes[2].prelude =
        "taskset -pc $(taskset -pc $$ | sed 's/.*: //; s/[-,].*//') $$ >/dev/null";
    cluster.heal();
    cluster.ok("leader transfer 1");
    let mut wire = cluster.nodes[cluster.leader()].wire();
    let topic = wire.declare("t", 4);
    cluster.nodes[2].signal(Signal::SIGSTOP);
    (0..40).for_each(|_| wire.fill(topic, 160, &[7; 64 << 10]));
    assert!(
        cluster.nodes[0].peak_rss_mib() < 250,
        "{} MiB for 400 MiB of messages",
        cluster.nodes[0].peak_rss_mib()
    );
    cluster.nodes[2].signal(Signal::SIGCONT);
    until("it has caught up", || cluster.nodes[2].metrics().tally("t")[0] == 6400);
}

#[test]
fn five_nodes_survive_the_loss_of_two_and_a_stopping_leader_hands_over() {
    let mut cluster = Cluster::new(5, &["shards=1"]);
    let first = cluster.heal();
    cluster.ok("topics create t --partitions 1");
    cluster.nodes[first].stop();
    assert!(cluster.nodes[first].log().contains("role=follower"), "{}", cluster.nodes[first].log());
    cluster.ok("pub t one");
    let second = cluster.leader();
    cluster.nodes[second].kill();
    cluster.ok("pub t two");
    assert_eq!(cluster.ok("sub t --group g --count 2"), "one\ntwo\n");
}
