//! `cluster status` and `cluster upgrade`. `scripts/check-upgrade.sh` adds the first release
//! itself.

use serde_json::Value;

use crate::rig::{Cluster, Node, run, until};

/// The column of `cluster status` that has the level.
const LEVEL: usize = 5;

fn column(status: &str, at: usize) -> Vec<&str> {
    status.lines().map(|row| row.split('\t').nth(at).unwrap()).collect()
}

fn stamp(node: &Node) -> String {
    std::fs::read_to_string(node.data_dir().join("node.a")).unwrap()
}

fn set_stamp(node: &Node, level: u32, json: &str) {
    let crc = crc32fast::hash(format!("{level} {json}").as_bytes());
    for name in ["node.a", "node.b"] {
        std::fs::write(node.data_dir().join(name), format!("MORTNODE {level} {crc:08x} {json}\n"))
            .unwrap();
    }
}

/// Three copies of the first release's data make a cluster at level 1.
pub fn old_cluster() -> Cluster {
    let mut cluster = Cluster::new(3, &[]);
    for (id, node) in (1..).zip(&mut cluster.nodes) {
        node.unpack("format-1");
        let phase = r#"{"Formed":{"cluster_id":7,"shards":1}}"#;
        set_stamp(node, 1, &format!(r#"{{"node_id":{id},"voters":[1,2,3],"phase":{phase}}}"#));
    }
    cluster.heal();
    cluster
}

#[test]
fn new_data_is_at_the_highest_level() {
    let (node, version) = (Node::start(&["shards=2"]), env!("CARGO_PKG_VERSION"));
    let row = format!("1\t{}\t-\tup\t{version}\t2\t2\t2\t-\n", node.address("client"));
    assert_eq!((node.ok("cluster status"), node.ok("cluster upgrade")), (row, "2\n".to_owned()));

    let mut cluster = Cluster::start(&["shards=2"]);
    let follower = (cluster.leader() + 1) % 3;
    let status = |cluster: &Cluster| {
        serde_json::from_str::<Value>(&cluster.ok("cluster status --json")).unwrap()
    };
    let healthy = status(&cluster);
    assert_eq!(
        [&healthy["level"], &healthy["may_fail"], &healthy["members"][cluster.leader()]["leads"]],
        [2, 1, 2]
    );
    cluster.nodes[follower].kill();
    until("it is missed", || status(&cluster)["may_fail"] == 0);
    assert_eq!(status(&cluster)["members"][follower]["state"], "down");
    std::fs::remove_dir_all(cluster.nodes[follower].data_dir()).unwrap();
    cluster.heal();
    assert!(stamp(&cluster.nodes[follower]).starts_with("MORTNODE 2 "));
}

#[test]
fn old_data_stays_at_its_level_until_it_is_upgraded() {
    let mut node = Node::new(&[]);
    node.unpack("format-1");
    node.restart();
    node.logs("mortarmq cluster upgrade");
    let data_dir = format!("data_dir={}", node.data_dir().display());
    let ports = ["--set", "listen_client=127.0.0.1:0", "--set", "listen_admin=127.0.0.1:0"];
    let doctor = || {
        String::from_utf8(run(&[&["doctor", "--set", &data_dir], &ports[..]].concat(), b"").stdout)
            .unwrap()
    };
    assert!(doctor().contains("level\twarn\tdata_dir is at level 1"), "{}", doctor());
    assert_eq!(column(&node.ok("cluster status"), LEVEL), ["1"]);

    assert_eq!(node.ok("cluster upgrade"), "2\n");
    node.restart();
    assert_eq!(column(&node.ok("cluster status"), LEVEL), ["2"]);
    assert!(doctor().contains("level\tok") && !node.log().contains("cluster upgrade"));
    assert_eq!(node.metrics().tally("orders"), [12, 2, 0, 1, 9]);

    node.stop();
    let json = stamp(&node).trim().splitn(4, ' ').last().unwrap().to_owned();
    set_stamp(&node, 2, &json.replacen('{', r#"{"new_field":1,"#, 1));
    node.refuses(1, "that this release does not know");
    set_stamp(&node, 3, &json);
    node.refuses(1, "format version 3");
}

#[test]
fn an_upgrade_needs_every_member() {
    let mut cluster = old_cluster();
    let away = (cluster.leader() + 1) % 3;
    cluster.nodes[away].kill();
    until("it is missed", || column(&cluster.ok("cluster status"), 3)[away] == "down");
    cluster.cli("cluster upgrade", b"").fails(4, &format!("node {} is down", away + 1));
    assert!(cluster.nodes.iter().all(|node| stamp(node).starts_with("MORTNODE 1 ")));
    cluster.heal();
    assert_eq!(cluster.ok("cluster upgrade"), "2\n");
    assert!(cluster.nodes.iter().all(|node| stamp(node).starts_with("MORTNODE 2 ")));
    assert_eq!(cluster.ok("sub kept --group g --count 1"), "repacked\n");
}

#[test]
fn an_upgrade_that_has_raised_one_stamp_ends_by_itself() {
    let mut cluster = old_cluster();
    cluster.nodes.iter_mut().for_each(Node::kill);
    let json = stamp(&cluster.nodes[2]).trim().splitn(4, ' ').last().unwrap().to_owned();
    set_stamp(&cluster.nodes[2], 2, &json);
    cluster.heal();
    until("the level has risen", || column(&cluster.ok("cluster status"), LEVEL) == ["2"; 3]);
}
