//! The procedures of `docs/cluster.md`, each under load.

use crate::formats::cluster_of_format_1;
use crate::rig::{Cluster, Node, Traffic, free_port, run, until};

const TWO_SHARDS: &[&str] = &["shards=2"];

fn loaded(cluster: &Cluster) -> Traffic {
    cluster.ok("topics create t --partitions 4");
    Traffic::start(&cluster.servers)
}

#[test]
fn one_node_grows_to_five_and_shrinks_to_another_while_its_clients_go_on() {
    let mut cluster = Cluster::single(TWO_SHARDS);
    let traffic = loaded(&cluster);
    cluster.cli("cluster safe-to-stop 1", b"").fails(4, "only one member");
    let add = cluster.recruit(&[]);
    cluster.cli(&format!("{add} --zone b"), b"").warns("node 1 has neither `peers` nor `join`");
    cluster
        .cli("cluster wait --timeout 0s", b"")
        .fails(4, "node 2 has been added, and does not answer yet");
    assert_eq!(cluster.members(), "1 up, 2 joining");
    traffic.goes_on();
    cluster.nodes[1].launch();
    (0..3).for_each(|_| cluster.grow(&[]));
    assert_eq!(cluster.members(), "1 up, 2 up, 3 up, 4 up, 5 up");
    assert!(cluster.ok("cluster status --json").contains(r#""may_fail":2"#));
    assert!(cluster.ok("cluster status").lines().nth(1).unwrap().ends_with("\tb"));

    for at in 0..4 {
        assert_eq!(cluster.ok(&format!("cluster remove {}", at + 1)), "removed\n");
        assert_eq!(cluster.nodes[at].exit_code(), 0);
        traffic.goes_on();
    }
    cluster.nodes[4].restart();
    let stored = traffic.finish();
    assert_eq!(
        (cluster.members(), cluster.nodes[4].metrics().tally("t")[0]),
        ("5 up".to_owned(), stored)
    );
    cluster.nodes[0].refuses(2, "node 1 was removed");
}

#[test]
fn a_dead_node_is_replaced_at_a_new_address_and_is_told_so_when_it_returns() {
    let mut cluster = Cluster::start(TWO_SHARDS);
    let (traffic, dead) = (loaded(&cluster), cluster.leader());
    cluster.nodes[dead].kill();
    traffic.goes_on();
    let other = (dead + 1) % 3 + 1;
    cluster
        .cli(&format!("cluster safe-to-stop {other}"), b"")
        .fails(4, &format!("node {} is down", dead + 1));
    cluster.cli(&format!("cluster remove {other}"), b"").fails(4, "no majority");
    cluster.ok(&format!("cluster remove {}", dead + 1));
    cluster.grow(&[]);
    assert_eq!(cluster.ok(&format!("cluster safe-to-stop {other}")), "true\n");

    let before = cluster.ok("leader get");
    cluster.nodes[dead].refuses(2, "was removed from its cluster");
    std::fs::remove_dir_all(cluster.nodes[dead].data_dir()).unwrap();
    cluster.nodes[dead].refuses(2, "was removed from its cluster");
    assert_eq!(cluster.ok("leader get"), before);
    cluster.nodes[other - 1].kill();
    traffic.finish();
}

#[test]
fn a_node_that_has_only_just_stopped_does_not_count_as_up() {
    let mut cluster = Cluster::start(TWO_SHARDS);
    for command in ["safe-to-stop", "remove"] {
        let leader = cluster.heal();
        cluster.nodes[(leader + 1) % 3].kill();
        let other = (leader + 2) % 3 + 1;
        cluster.nodes[leader]
            .cli(&format!("cluster {command} {other}"), b"")
            .fails(4, "no majority");
    }
}

#[test]
fn a_node_moves_to_a_new_address_with_no_restart_elsewhere() {
    let mut cluster = Cluster::start(&[]);
    let traffic = loaded(&cluster);
    let [peer, client] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    cluster.nodes[2].stop();
    cluster.ok(&format!("cluster set-address 3 --peer {peer} --client {client}"));
    cluster.nodes[2]
        .settings
        .extend([format!("listen_peer={peer}"), format!("listen_client={client}")]);
    cluster.nodes[2].launch();
    cluster.settle();
    // Its `peers` still has the old address.
    cluster.nodes[0].restart();
    cluster.settle();
    cluster.ok("leader transfer 3");
    assert!(cluster.ok("cluster status").contains(&format!("3\t{client}\t{peer}\tup")));
    traffic.finish();
}

#[test]
fn a_cluster_of_the_first_release_is_upgraded_and_then_changed() {
    let mut cluster = cluster_of_format_1();
    assert!(cluster.ok("cluster configure").starts_with("all\tsingle\t"));
    let writers = cluster.nodes.iter().filter(|node| node.http("/healthz?for=writes").0 == 200);
    assert_eq!(writers.count(), 1, "its load balancer still finds the one leader");
    let (traffic, add) = (loaded(&cluster), cluster.recruit(&[]));
    cluster.nodes[3].launch();
    cluster.ok(&add);
    cluster.settle();
    (1..=3).for_each(|id| _ = cluster.ok(&format!("cluster remove {id}")));
    traffic.finish();
    assert_eq!(cluster.nodes[3].metrics().tally("orders"), [12, 2, 0, 1, 9]);
    assert_eq!(cluster.nodes[3].ok("sub kept --group g --count 1"), "repacked\n");
}

#[test]
fn a_wrong_order_is_refused_with_its_reason_and_changes_nothing() {
    Node::start(&[]).cli("cluster add 2 --peer a:1 --client a:2", b"").fails(4, "listen_peer");
    let mut cluster = Cluster::single(&[]);
    cluster.cli("cluster remove 1", b"").fails(4, "last member");
    let add = cluster.recruit(&[]);
    cluster.nodes[1].settings.push("join=[]".to_owned());
    cluster.nodes[1].restart();
    cluster.cli(&add, b"").fails(4, "another cluster's data");
    assert_eq!(cluster.nodes[1].http("/healthz?for=writes").0, 200);
    cluster.nodes[1].kill();
    cluster.servers = cluster.nodes[0].address("client");

    // Now it cannot be known until it starts.
    assert_eq!([cluster.ok(&add), cluster.ok(&add)], ["added\n"; 2]);
    cluster.nodes[1].settings.pop();
    cluster.nodes[1].refuses(2, "another cluster's data");
    cluster.cli("cluster remove 1", b"").fails(4, "no majority");
    let unused = format!("--peer 127.0.0.1:{} --client a:2", free_port());
    cluster.cli(&format!("cluster add 2 {unused}"), b"").fails(4, "is a member already");
    assert_eq!([cluster.ok("cluster remove 2"), cluster.ok("cluster remove 2")], ["removed\n"; 2]);
    let stranger = Cluster::single(&["peer_secret=another"]);
    for (command, code, saying) in [
        (add, 4, "never used again"),
        (
            format!("cluster add 3 --peer {} --client a:2", cluster.peers[0]),
            4,
            "node 1 has that address",
        ),
        (
            format!("cluster add 3 --peer {} --client a:2", cluster.servers),
            4,
            "node 1 has that address",
        ),
        (format!("cluster add 3 --peer {} --client a:2", stranger.peers[0]), 4, "is no peer"),
        (format!("cluster add 0 {unused}"), 4, "out of range"),
        ("cluster add 3 --peer 0.0.0.0:1 --client a:2".to_owned(), 2, "others can reach"),
        ("cluster remove 7".to_owned(), 4, "not a member"),
    ] {
        cluster.cli(&command, b"").fails(code, saying);
    }
    assert_eq!(cluster.members(), "1 up");
    run(&["serve", "--set", "join=['a:1']"], b"").fails(2, "join: needs peer_secret");
}

#[test]
fn catching_up_goes_on_from_where_a_crash_stopped_it() {
    let mut cluster = Cluster::single(&["shards=1", "segment_max_bytes=1 MiB"]);
    let mut wire = cluster.nodes[0].wire();
    let topic = wire.declare("kept", 1);
    wire.fill(topic, 1500, &[7; 40_000]);
    let (traffic, add) = (loaded(&cluster), cluster.recruit(&["segment_max_bytes=1 MiB"]));
    cluster.ok(&add);
    let joiner = &mut cluster.nodes[1];
    joiner.launch();
    joiner.logs("fetching a snapshot");
    let is_marker =
        |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().starts_with("fetched-");
    let shard = joiner.data_dir().join("shard-000");
    until("some packs are whole", || {
        shard.read_dir().is_ok_and(|all| all.flatten().any(is_marker))
    });
    joiner.launch();
    cluster.settle();
    let log = cluster.nodes[1].log();
    assert!(
        log.lines().any(|line| line.contains("fetched_before=") && !line.ends_with("=0")),
        "{log}"
    );
    cluster.ok("cluster remove 1");
    traffic.finish();
    assert_eq!(cluster.ok("sub kept --group g --count 1500").len(), 1500 * 40_001);
}
