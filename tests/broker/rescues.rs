//! What keeps one cluster from becoming two, and the last resort.

use crate::rig::{Cluster, Node, Traffic, run, until};

const FORCE: &str = "--force-new-cluster";

#[test]
fn the_last_survivor_becomes_a_cluster_that_others_join_and_old_members_stop_at() {
    let mut empty = Node::new(&[]);
    empty.flags.push(FORCE);
    empty.refuses(2, "is empty");

    let mut cluster = Cluster::start(&["shards=2"]);
    cluster.ok("topics create old --partitions 2");
    cluster.cli("pub old", b"1\n2\n3\n4\n").ok();
    until("every node has them", || {
        cluster.nodes.iter().all(|node| node.metrics().tally("old")[0] == 4)
    });
    cluster.nodes.iter_mut().for_each(Node::kill);

    let survivor = &mut cluster.nodes[1];
    survivor.flags.push(FORCE);
    survivor.restart();
    survivor.logs("Wipe or fence the old nodes");
    let epoch = |node: &Node| node.json("/healthz")["leader_epoch"].as_u64().unwrap();
    let forced = epoch(survivor);
    assert!(forced > 16_384);
    assert_eq!(survivor.ok("topics create t"), "created\t2051\n");
    survivor.restart();
    survivor.logs("is ignored");
    assert_eq!(epoch(survivor), forced + 1);
    let traffic = Traffic::start(&survivor.address("client"));

    for old in [0, 2, 0] {
        cluster.nodes[old].refuses(2, "was replaced by");
    }
    std::fs::remove_dir_all(cluster.nodes[0].data_dir()).unwrap();
    cluster.nodes[0].launch();
    cluster.nodes[0].logs("cluster add 1");
    let client = cluster.nodes[0].address("client");
    cluster.ok(&format!("cluster add 1 --peer {} --client {client}", cluster.peers[0]));
    cluster.grow(&[]);
    assert_eq!(cluster.members(), "1 up, 2 up, 4 up");
    cluster.nodes[1].kill();
    traffic.finish();
    assert_eq!(cluster.ok("sub old --group g --count 4").len(), 8);
}

#[test]
fn a_founder_that_loses_its_disk_stops_taking_writes_and_comes_back_with_join() {
    let mut cluster = Cluster::single(&[]);
    cluster.ok("topics create t");
    (0..2).for_each(|_| cluster.grow(&[]));
    let others = cluster.servers.split_once(',').unwrap().1.to_owned();
    let (traffic, founder) = (Traffic::start(&others), &mut cluster.nodes[0]);
    founder.logs("set `join`");
    let settings = founder.settings.iter().flat_map(|setting| ["--set", setting]);
    let doctor = run(&["doctor"].into_iter().chain(settings).collect::<Vec<_>>(), b"").stdout;
    assert!(String::from_utf8(doctor).unwrap().contains("join\twarn\t"));

    founder.kill();
    traffic.goes_on();
    std::fs::remove_dir_all(founder.data_dir()).unwrap();
    for _ in 0..2 {
        founder.launch();
        founder.logs("takes no more writes");
        until("it refuses", || founder.json("/healthz")["reason"] == "no_quorum");
        assert_eq!(founder.http("/healthz?for=writes").0, 503);
        let backup = format!("backup create {}", founder.dir.path().join("backup").display());
        for command in [&backup, "topics create z", "pub t m", "cluster status"] {
            founder
                .cli(&format!("{command} --retry-for 0s"), b"")
                .fails(4, "another cluster lists it");
        }
    }
    founder.kill();
    std::fs::remove_dir_all(founder.data_dir()).unwrap();
    founder.settings.push(format!("join={:?}", cluster.peers));
    founder.launch();
    cluster.settle();
    cluster.ok("leader transfer 1");
    let stored = traffic.finish();
    assert_eq!(cluster.nodes[0].metrics().tally("t")[0], stored);
}
