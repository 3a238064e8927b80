//! Raising old data to this release's format. `scripts/check-upgrade.sh` adds the last release
//! itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::fixture::{cluster_of_format_2, has_the_work_of_cluster_2};
use crate::rig::{Cluster, Node, run, until};

fn superblock(node: &Node) -> String {
    std::fs::read_to_string(node.data_dir().join("node.a")).unwrap()
}

fn set_superblock(node: &Node, format: u32, json: &str) {
    let crc = crc32fast::hash(format!("{format} {json}").as_bytes());
    for name in ["node.a", "node.b"] {
        let line = format!("MORTNODE {format} {crc:08x} {json}\n");
        std::fs::write(node.data_dir().join(name), line).unwrap();
    }
}

fn superblock_json(node: &Node) -> String {
    superblock(node).trim().splitn(4, ' ').last().unwrap().to_owned()
}

fn is_raised(node: &Node) -> bool {
    superblock(node).starts_with("MORTNODE 3 ")
}

/// The checksum of every file in a folder and below it.
fn checksums(dir: &Path) -> BTreeMap<PathBuf, u32> {
    let of = |path: PathBuf| match path.is_dir() {
        true => checksums(&path),
        false => [(path.clone(), crc32fast::hash(&std::fs::read(path).unwrap()))].into(),
    };
    dir.read_dir().unwrap().flat_map(|entry| of(entry.unwrap().path())).collect()
}

/// Three copies of the data of format 1.
pub fn cluster_of_format_1() -> Cluster {
    let mut cluster = Cluster::new(3, &[]);
    for (id, node) in (1..).zip(&mut cluster.nodes) {
        node.unpack("format-1");
        let phase = r#"{"Formed":{"cluster_id":7,"shards":1}}"#;
        set_superblock(node, 1, &format!(r#"{{"node_id":{id},"voters":[1,2,3],"phase":{phase}}}"#));
    }
    cluster.heal();
    cluster
}

#[test]
fn new_data_has_the_newest_format() {
    let (node, version) = (Node::start(&["shards=2"]), env!("CARGO_PKG_VERSION"));
    let row = format!("1\t{}\t-\tup\t{version}\t3\t2\t2\t-\n", node.address("client"));
    assert_eq!((node.ok("cluster status"), node.ok("cluster upgrade")), (row, "3\n".to_owned()));

    let mut cluster = Cluster::start(&["shards=2"]);
    let follower = (cluster.leader() + 1) % 3;
    let status = |cluster: &Cluster| {
        serde_json::from_str::<Value>(&cluster.ok("cluster status --json")).unwrap()
    };
    let healthy = status(&cluster);
    assert_eq!(
        [&healthy["level"], &healthy["may_fail"], &healthy["members"][0]["leads"]],
        [3, 1, 1]
    );
    cluster.nodes[follower].kill();
    until("it is missed", || status(&cluster)["may_fail"] == 0);
    assert_eq!(status(&cluster)["members"][follower]["state"], "down");
    std::fs::remove_dir_all(cluster.nodes[follower].data_dir()).unwrap();
    cluster.heal();
    assert!(is_raised(&cluster.nodes[follower]));
}

#[test]
fn a_single_node_raises_its_data_at_once_and_refuses_what_it_does_not_know() {
    let mut node = Node::new(&[]);
    node.unpack("format-1");
    let data_dir = format!("data_dir={}", node.data_dir().display());
    let ports = ["--set", "listen_client=127.0.0.1:0", "--set", "listen_admin=127.0.0.1:0"];
    let doctor = || {
        String::from_utf8(run(&[&["doctor", "--set", &data_dir], &ports[..]].concat(), b"").stdout)
            .unwrap()
    };
    assert!(doctor().contains("level\twarn\tdata_dir has format 1"), "{}", doctor());
    node.restart();
    node.logs("raised data_dir from format 1 to 3");
    assert!(doctor().contains("level\tok\tformat 3"));
    node.ok("pub kept later --delay 1h --dedup-id x");
    node.restart();
    assert_eq!(node.metrics().tally("orders"), [12, 2, 0, 1, 9]);

    node.stop();
    let json = superblock_json(&node);
    set_superblock(&node, 3, &json.replacen('{', r#"{"new_field":1,"#, 1));
    node.refuses(1, "that this release does not know");
    set_superblock(&node, 4, &json);
    node.refuses(1, "format version 4");
}

#[test]
fn old_data_is_left_alone_until_a_majority_runs_the_new_binary() {
    let mut cluster = cluster_of_format_2();
    let first = &mut cluster.nodes[0];
    // Not even a lost copy of the superblock is written again.
    std::fs::remove_file(first.data_dir().join("node.b")).unwrap();
    let before = checksums(&first.data_dir());
    first.launch();
    first.logs("waiting for 1 of the nodes [2, 3]");
    assert_eq!(first.http("/healthz").0, 503);
    first.cli("pub orders-saved lost --retry-for 3s", b"").fails(4, "");
    first.stop();
    assert_eq!(checksums(&first.data_dir()), before);

    cluster.nodes[..2].iter_mut().for_each(Node::launch);
    cluster.leader();
    assert_eq!(cluster.nodes.iter().map(is_raised).collect::<Vec<_>>(), [true, true, false]);
    assert_eq!(cluster.ok("cluster upgrade"), "3\n");
    cluster.heal();
    assert!(is_raised(&cluster.nodes[2]));
    cluster.nodes[0].kill();
    has_the_work_of_cluster_2(&cluster, &cluster.nodes[2]);
}

#[test]
fn raising_survives_a_crash_at_any_point() {
    let mut cluster = cluster_of_format_2();
    // Node 1 stopped between the two copies of its superblock, and node 2 in the middle of the
    // first.
    let [first, second, _] = &cluster.nodes[..] else { unreachable!() };
    let old = superblock(first);
    set_superblock(first, 3, &superblock_json(first));
    std::fs::write(first.data_dir().join("node.b"), old).unwrap();
    std::fs::write(second.data_dir().join("node.a"), "MORTNODE 3 0").unwrap();
    for line in ["listener=client", "formed", "state="] {
        cluster.nodes.iter_mut().for_each(Node::launch);
        cluster.nodes[2].logs(line);
        cluster.nodes.iter_mut().for_each(Node::kill);
    }
    cluster.heal();
    has_the_work_of_cluster_2(&cluster, &cluster.nodes[0]);
}
