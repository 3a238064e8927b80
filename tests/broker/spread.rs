//! Clusters whose shards and leaders are spread over the nodes.

use std::collections::BTreeSet;

use mortarmq::protocol::*;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::backups::{create, restored};
use crate::rig::{Cluster, Node, SINGLE, Traffic, lines, message, scratch, until};

const SMALL: &[&str] = &["segment_max_bytes=1MiB"];

fn spread(shards: u16, settings: &[&str]) -> Cluster {
    let cluster = Cluster::start(&[&[&*format!("shards={shards}")], SMALL, settings].concat());
    cluster.ok("cluster configure --replicas 3");
    cluster.settle();
    cluster.ok(&format!("topics create t --partitions {shards}"));
    cluster
}

/// How many shards each member holds, or leads.
fn shares(cluster: &Cluster, figure: &str) -> Vec<u64> {
    let status: Value = serde_json::from_str(&cluster.ok("cluster status --json")).unwrap();
    status["members"]
        .as_array()
        .unwrap()
        .iter()
        .map(|member| member[figure].as_u64().unwrap_or(0))
        .collect()
}

fn shard_dirs(node: &Node) -> u64 {
    let names = node.data_dir().read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().contains("shard-")).count() as u64
}

#[test]
fn a_cluster_changes_its_policies_grows_and_shrinks_while_its_clients_go_on() {
    let mut cluster = Cluster::start(&[&["shards=4", SINGLE], SMALL].concat());
    assert_eq!(
        cluster.ok("cluster configure").split('\t').take(3).collect::<Vec<_>>(),
        ["all", "single", "4"]
    );
    cluster.ok("topics create t --partitions 4");
    let traffic = Traffic::start(&cluster.servers);
    cluster.ok("cluster configure --replicas 3 --move-rate 20MB/s");
    cluster.grow(SMALL);
    assert_eq!((shares(&cluster, "shards"), shares(&cluster, "leads")), (vec![3; 4], vec![1; 4]));
    until("the old copies are gone", || cluster.nodes.iter().all(|node| shard_dirs(node) == 3));
    traffic.goes_on();

    cluster.cli("cluster configure --shards 2", b"").fails(4, "4");
    cluster.ok("cluster configure --shards 8");
    cluster.settle();
    assert_eq!((shares(&cluster, "shards"), shares(&cluster, "leads")), (vec![6; 4], vec![2; 4]));
    cluster.nodes[1].restart();
    cluster.settle();
    cluster.ok("cluster remove 1");
    assert_eq!(cluster.nodes[0].exit_code(), 0);
    traffic.goes_on();

    cluster.ok("cluster configure --replicas all --leaders single");
    cluster.settle();
    let mut leads = shares(&cluster, "leads");
    leads.sort();
    assert_eq!((shares(&cluster, "shards"), leads), (vec![8; 3], vec![0, 0, 8]));
    let stored = traffic.finish();
    until("every node has counted all", || {
        cluster.nodes[1..].iter().all(|node| node.metrics().tally("t")[0] == stored)
    });
}

#[test]
fn a_new_cluster_is_spread_and_three_times_its_nodes_share_a_topic_that_it_has() {
    let mut cluster = Cluster::start(&[]);
    let share = shares(&cluster, "leads")[0];
    assert!(cluster.ok("cluster configure").starts_with("all\tspread\t") && share >= 3);
    cluster.ok(&format!("topics create t --partitions {}", 3 * share));
    cluster.cli("pub t", lines(900, |number| number.to_string()).as_bytes()).ok();
    cluster.ok("cluster configure --replicas 3");
    for _ in 3..9 {
        let add = cluster.recruit(&[]);
        cluster.nodes.last_mut().unwrap().launch();
        cluster.ok(&add);
    }
    cluster.settle();
    let leads = shares(&cluster, "leads");
    assert!(leads.len() == 9 && leads.iter().all(|count| *count >= share / 3), "{leads:?}");
    assert_eq!(cluster.nodes[8].ok("sub t --group g --count 900").lines().count(), 900);
}

#[test]
fn a_shard_that_holds_little_takes_little_of_the_disk() {
    let node = Node::start(&["shards=36", "segment_max_bytes=64MiB"]);
    node.ok("topics create t --partitions 36");
    node.cli("pub t", lines(2000, |_| "x".repeat(1000)).as_bytes()).ok();
    assert!(node.disk_bytes() < 36 * (3 << 20), "{} bytes", node.disk_bytes());
}

#[test]
fn a_death_elects_only_the_dead_nodes_shards_and_they_return() {
    let mut cluster = spread(6, &[]);
    let traffic = Traffic::start(&cluster.servers);
    let led = |node: &Node| -> BTreeSet<_> {
        let stats = node.json("/stats?shard=all");
        let led =
            stats["shards"].as_array().unwrap().iter().filter(|shard| shard["role"] == "leader");
        led.map(|shard| shard["shard"].as_u64().unwrap()).collect()
    };
    for (victim, is_frozen) in [(0, false), (1, true), (2, false)] {
        let other = (victim + 1) % 3;
        let before = led(&cluster.nodes[other]);
        assert_eq!(before.len(), 2);
        if is_frozen {
            cluster.nodes[victim].signal(Signal::SIGSTOP)
        } else {
            cluster.nodes[victim].kill()
        }
        traffic.goes_on();
        until("it is soft", || cluster.nodes[other].json("/healthz")["quorum_state"] == 1);
        assert!(led(&cluster.nodes[other]).is_superset(&before));
        if is_frozen {
            cluster.nodes[victim].signal(Signal::SIGCONT)
        } else {
            cluster.nodes[victim].launch()
        }
        cluster.settle();
        assert_eq!(shares(&cluster, "leads"), [2; 3]);
    }
    traffic.finish();
}

#[test]
fn a_client_without_routes_does_everything_through_any_node() {
    let cluster = spread(3, &["delivery_max_attempts=1"]);
    for (node, producer) in cluster.nodes.iter().zip(1..) {
        assert_eq!(node.http("/healthz?for=writes").0, 200);
        let mut wire = node.wire();
        let topic = wire.declare("t", 3);
        for (partition, seq) in (0..3).zip(1..) {
            let publish = Publish { partition, ..message(topic, producer, seq, b"v") };
            assert_eq!(wire.publish(publish).unwrap().sequence, producer);
            assert_eq!(wire.publish(publish).unwrap().sequence, producer);
        }
    }
    let mut wire = cluster.nodes[2].wire();
    let topic = wire.declare("t", 3);
    let member = wire.stream("g", topic);
    let got = wire.take(9);
    wire.ack(&got[1..]);
    wire.all_ok([got[0].nack(NackReason::Terminal, NackOptions::NONE)]);
    for node in &cluster.nodes {
        until("it has counted all", || node.metrics().tally("t") == [9, 8, 0, 1, 0]);
        assert!(node.ok("explain t --sequence 2").contains("\tg\t"));
    }
    wire.leave(member);
    assert_eq!(cluster.nodes[1].ok("dlq redrive t"), "1\t0\t0\n");
    assert_eq!(cluster.nodes[0].ok("sub t --group g --count 1"), "v\n");
}

#[test]
fn a_consumer_keeps_its_connection_and_its_credit_when_a_shards_leader_dies() {
    let mut cluster = spread(3, &[]);
    let home = cluster.nodes[0].json("/healthz")["leader_id"].as_u64().unwrap() as usize - 1;
    let mut wire = cluster.nodes[home].wire();
    let topic = wire.declare("t", 3);
    for partition in 0..3 {
        _ = wire.publish(Publish { partition, ..message(topic, 0, 0, b"v") }).unwrap();
    }
    wire.try_join("g", topic, (3, 0), true, Start::Earliest).unwrap();
    let first = wire.take(3);
    cluster.nodes[(home + 1) % 3].kill();
    let again = wire.next();
    wire.ack(
        [&again]
            .into_iter()
            .chain(first.iter().filter(|got| got.at.partition != again.at.partition)),
    );
    until("all are settled", || cluster.nodes[home].metrics().tally("t") == [3, 3, 0, 0, 0]);
}

#[test]
fn a_quota_and_a_backup_cover_shards_on_every_node() {
    let (mut cluster, dir) = (spread(4, &[]), scratch());
    cluster.grow(SMALL);
    let sent = lines(2000, |number| number.to_string());
    cluster.cli("pub t", sent.as_bytes()).ok();
    cluster.ok("topics create small --partitions 4");
    cluster.ok("topics configure small --max-bytes 1MiB --when-full refuse");
    let big = lines(4000, |_| "x".repeat(1000));
    cluster.cli("pub small --retry-for 2s", big.as_bytes()).fails(4, "the topic is full");
    let held = cluster.nodes[3].json("/stats?topic=small")["topics"][0]["unsettled_bytes"]
        .as_u64()
        .unwrap();
    assert!(held < 2 << 20, "{held}");

    create(&cluster.nodes[3].address("client"), dir.path());
    let got = restored(dir.path(), &[]).ok("sub t --group g --count 2000");
    assert_eq!(got.lines().collect::<BTreeSet<_>>(), sent.lines().collect());
}

#[test]
fn a_move_goes_on_after_both_of_its_ends_are_killed() {
    let mut cluster = spread(4, &[]);
    cluster.cli("pub t", lines(3000, |_| "x".repeat(1000)).as_bytes()).ok();
    cluster.ok("cluster configure --move-rate 10kB");
    let add = cluster.recruit(SMALL);
    cluster.nodes[3].launch();
    cluster.ok(&add);
    until("it has begun", || {
        cluster.nodes[3].data_dir().exists() && shard_dirs(&cluster.nodes[3]) > 0
    });
    cluster.cli("cluster wait --timeout 2s", b"").fails(4, "");
    assert!(cluster.nodes[..3].iter().all(|node| shard_dirs(node) == 4));
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.nodes.iter_mut().for_each(Node::launch);
    cluster.leader();
    cluster.ok("cluster configure --move-rate none");
    cluster.settle();
    assert_eq!(shares(&cluster, "shards"), [3; 4]);
    cluster.nodes[0].kill();
    assert_eq!(cluster.ok("sub t --group g --count 3000").len(), 3000 * 1001);
}

#[test]
fn the_catalog_is_handed_over_and_a_founder_gets_a_zone_through_any_node() {
    let cluster = spread(3, &[]);
    for (node, to) in cluster.nodes.iter().zip([2, 3, 2]) {
        assert_eq!(node.ok(&format!("leader transfer {to}")), format!("{to}\n"));
        cluster.settle();
    }
    assert_ne!(cluster.nodes[0].ok("leader transfer"), "2\n");
    let client = cluster.nodes[0].address("client");
    cluster.ok(&format!("cluster add 1 --peer {} --client {client} --zone a", cluster.peers[0]));
    assert!(cluster.ok("cluster status").lines().next().unwrap().ends_with("\ta"));
}

#[test]
fn a_move_waits_for_room_and_says_so() {
    let mut cluster = Cluster::start(&[&["shards=4"], SMALL].concat());
    cluster.ok("topics create t --partitions 4");
    cluster.cli("pub t", lines(400, |_| "x".repeat(100_000)).as_bytes()).ok();
    until("the shards' sizes are known", || {
        shares(&cluster, "held_bytes").iter().all(|bytes| *bytes >= 40_000_000)
    });
    cluster.ok("cluster configure --leaders spread --replicas 3");
    cluster.settle();
    let add = cluster.recruit(&["segment_max_bytes=1MiB", "disk_max_bytes=20MiB"]);
    cluster.nodes[3].launch();
    cluster.ok(&add);
    until("it says so", || {
        cluster.ok("cluster status --json").contains("node 4 lacks the disk space")
    });
    assert!(cluster.nodes[3].disk_bytes() < 20 << 20);
    cluster.ok("topics purge t --yes");
    cluster.settle();
    assert_eq!(shares(&cluster, "shards"), [3; 4]);
}
