//! One sick part must not stop the rest.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use mortarmq::protocol::Start;
use nix::sys::signal::Signal;

use crate::rig::{Cluster, Node, SINGLE, lines, message, until};

const LOG: &str = "shard-000";

#[test]
fn a_follower_whose_data_dir_is_removed_stops_and_the_others_go_on() {
    let mut cluster = Cluster::start(&[]);
    let (leader, follower) = (cluster.leader(), (cluster.leader() + 1) % 3);
    cluster.ok("topics create t");
    until("it is removed", || std::fs::remove_dir_all(cluster.nodes[follower].data_dir()).is_ok());
    assert_eq!(cluster.nodes[follower].exit_code(), 1);
    cluster.nodes[follower].logs("while this node was using it");
    // The shards that it led have to elect another first.
    cluster.ok("pub t goes-on");
    assert!(!cluster.nodes[leader].log().contains("storage_full"));
}

#[test]
fn a_node_stops_when_its_files_change_beneath_it() {
    type Change = fn(&Node, &std::path::Path, &[u8]);
    let changes: [(&str, Change); 5] = [
        ("removed", |_, segment, _| std::fs::remove_file(segment).unwrap()),
        ("cut short", |_, segment, _| std::fs::write(segment, b"").unwrap()),
        ("written over", |_, segment, older| crate::rig::disk::write(segment, 0, older)),
        ("replaced", |_, segment, _| {
            std::fs::copy(segment, segment.with_extension("copy")).unwrap();
            std::fs::rename(segment.with_extension("copy"), segment).unwrap();
        }),
        ("removed", |node, _, _| {
            std::fs::rename(node.data_dir(), node.dir.path().join("moved")).unwrap()
        }),
    ];
    for (how, change) in changes {
        let mut node = Node::start(&["shards=1"]);
        node.ok("topics create t --partitions 1");
        let segment = node.files(LOG, ".seg").remove(0);
        let older = std::fs::read(&segment).unwrap();
        node.ok("pub t one");
        // Once it has a checkpoint of that, it writes nothing more by itself.
        let written = |ending| node.files(LOG, ending).first()?.metadata().ok()?.modified().ok();
        until("the log is at rest", || {
            let index = written(".idx");
            index.is_some() && written("checkpoint.a").min(written("checkpoint.b")) >= index
        });
        change(&node, &segment, &older);
        assert_eq!(node.exit_code(), 1, "{how}");
        node.logs(&format!("was {how} while this node was using it"));
    }
}

#[test]
fn a_checkpoint_or_a_superblock_that_is_removed_is_written_again() {
    let mut node = Node::start(&["shards=1"]);
    node.ok("topics create t --partitions 1");
    let names = ["node.a", "node.b", "catalog/checkpoint.a", "catalog/checkpoint.b"];
    let paths = names.map(|name| node.data_dir().join(name));
    paths.iter().for_each(|path| std::fs::remove_file(path).unwrap());
    until("they are back", || paths.iter().all(|path| path.exists()));
    node.stop();
    node.restart();
    node.ok("pub t usable");
}

#[test]
fn segments_from_before_a_smaller_cap_give_their_room_back() {
    let mut node = Node::start(&["shards=2", "segment_max_bytes=64 MiB"]);
    node.ok("topics create t");
    node.cli("pub t", lines(1000, |n| format!("{n:01000}")).as_bytes()).ok();
    let mut wire = node.wire();
    let burst = wire.declare("burst", 2);
    wire.fill(burst, 600, &[7; 64 << 10]);
    node.ok("topics delete burst");
    node.stop();
    assert!(node.disk_bytes() > 100 << 20, "the burst has left large segments");
    node.settings.push("disk_max_bytes=100 MiB".to_owned());
    node.restart();
    until("the cap holds", || node.disk_bytes() <= 85 << 20);
    assert_eq!(node.ok("sub t --group g --count 1000").lines().count(), 1000);
    node.ok("pub t usable");
}

#[test]
fn the_leader_names_a_full_follower_and_recovers_with_it() {
    let mut cluster = Cluster::new(3, &[SINGLE, "shards=1"]);
    cluster.nodes[2].settings.push("disk_max_bytes=8 MiB".to_owned());
    cluster.heal();
    cluster.ok("leader transfer 1");
    let mut wire = cluster.nodes[cluster.leader()].wire();
    let topic = wire.declare("t", 1);
    assert!((0..1000).any(|_| wire.publish(message(topic, 0, 0, &[7; 64 << 10])) == Err(0x4004)));
    cluster.nodes[0].logs("node 3 is at its high watermark");
    cluster.ok("topics delete t");
    cluster.heal();
}

/// Listens in front of `target`, and passes on at most 100 Mbit/s each way on each connection.
fn slow_link(target: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let pump = |mut from: TcpStream, mut to: TcpStream| {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(read @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..read]).is_ok()
        {
            std::thread::sleep(Duration::from_nanos(80 * read as u64));
        }
        _ = to.shutdown(std::net::Shutdown::Both);
    };
    std::thread::spawn(move || {
        for near in listener.incoming().flatten().take(1000) {
            let Ok(far) = TcpStream::connect(&target) else { continue };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || pump(from, to));
            }
        }
    });
    address
}

#[test]
fn the_largest_messages_cross_a_slow_link_with_no_election() {
    let mut cluster = Cluster::new(3, &[SINGLE, "shards=1"]);
    for (at, peer) in cluster.peers.clone().into_iter().enumerate() {
        let slow = slow_link(peer.clone());
        let settings = cluster.nodes.iter_mut().flat_map(|node| &mut node.settings);
        settings
            .filter(|setting| setting.starts_with("peers="))
            .for_each(|setting| *setting = setting.replace(&peer, &slow));
        cluster.nodes[at].settings.push(format!("listen_peer={peer}"));
    }
    let leader = cluster.heal();
    let (mut wire, node) = (cluster.nodes[leader].wire(), &cluster.nodes[leader]);
    let (topic, logged) = (wire.declare("t", 1), node.log().len());
    wire.fill(topic, 3, &vec![7; 16_000_000]);
    assert!(!node.log()[logged..].contains("read_only"), "{}", node.log());
}

#[test]
fn a_planned_handover_does_not_show_as_read_only() {
    let mut cluster = Cluster::start(&["shards=3"]);
    let logged = [0, 1].map(|at| cluster.nodes[at].log().len());
    cluster.ok("cluster configure --shards 6");
    cluster.ok("leader transfer 3");
    cluster.nodes[2].stop();
    cluster.heal();
    for (node, logged) in cluster.nodes.iter().zip(logged) {
        assert!(!node.log()[logged..].contains("read_only"), "{}", node.log());
    }
}

#[test]
fn a_stopping_leader_hands_over_before_it_waits_for_a_consumer() {
    let mut cluster = Cluster::start(&[]);
    let leader = cluster.leader();
    let (mut wire, mut stuck) = (cluster.nodes[leader].wire(), cluster.nodes[leader].wire());
    let topic = wire.declare("t", 1);
    wire.fill(topic, 200, &[7; 64 << 10]);
    stuck.try_join("g", topic, (0, 16 << 20), true, Start::Earliest).unwrap();
    until("it has all that fits", || {
        cluster.nodes[leader].metrics().sum("group_in_flight", "t") > 60
    });
    cluster.nodes[leader].signal(Signal::SIGTERM);
    cluster.nodes[leader].logs("draining");
    cluster.ok("pub t meanwhile");
    until("it follows", || cluster.nodes[leader].json("/healthz")["role"] == "follower");
    // It is still waiting for that consumer.
    assert_eq!(cluster.nodes[leader].metrics().0["connections"].min(1.0), 1.0);
    drop(stuck);
    assert_eq!(cluster.nodes[leader].exit_code(), 0);
}

#[test]
fn the_logs_keep_within_a_low_limit_on_descriptors() {
    let mut node = Node::new(&["shards=8", "segment_max_bytes=1 MiB"]);
    node.prelude = "ulimit -n 100";
    node.refuses(1, "raise `ulimit -n`");
    node.prelude = "ulimit -n 256";
    node.restart();
    let mut wire = node.wire();
    let topic = wire.declare("t", 8);
    (0..60).for_each(|_| wire.fill(topic, 64, &[7; 64 << 10]));
    node.stop();
    node.restart();
    let mut wire = node.wire();
    wire.stream("g", topic);
    for _ in 0..60 * 64 {
        let got = wire.next();
        wire.ack([&got]);
    }
    node.ok("pub t usable");
    assert!(!node.log().contains("cannot"), "{}", node.log());
}
