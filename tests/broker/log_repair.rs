//! Clusters whose logs are damaged on several nodes, or in their last commits.

use crate::rig::disk::Checkpoints;
use crate::rig::{Cluster, Node, SINGLE, lines, until};

const SETTINGS: [&str; 2] = ["shards=1", "segment_max_bytes=1 MiB"];
const LOG: &str = "shard-000";
/// How far before the first message of a commit its batch's head, its entry's, and its own lie.
const HEADS: [i64; 3] = [-18, -50, -90];

/// A cluster with a topic `t`, and each node's checkpoints from before any message.
fn cluster() -> (Cluster, Vec<Checkpoints>) {
    let mut cluster = Cluster::start(&[&SETTINGS[..], &[SINGLE]].concat());
    cluster.ok("topics create t --partitions 1");
    cluster.nodes.iter_mut().for_each(Node::stop);
    let checkpoints = cluster.nodes.iter().map(|node| node.checkpoints(LOG)).collect();
    cluster.heal();
    (cluster, checkpoints)
}

fn has(node: &Node, count: u64) {
    until("it has every message", || node.metrics().tally("t")[0] == count);
}

#[test]
fn different_damage_on_every_node_is_repaired() {
    let text = |part: usize| lines(1000, |n| format!("<{part}:{n}>"));
    // Which nodes, from the leader on, are damaged, and how far from their part's first message.
    let cases = [[Some(2); 3], [None, Some(2), Some(2)], HEADS.map(Some)];
    for shifts in cases {
        let (mut cluster, checkpoints) = cluster();
        (0..3).for_each(|part| _ = cluster.cli("pub t", text(part).as_bytes()).ok());
        cluster.nodes.iter().for_each(|node| has(node, 3000));
        let leader = cluster.leader();
        cluster.nodes.iter_mut().for_each(Node::kill);
        checkpoints.iter().for_each(Checkpoints::put_back);
        for (part, shift) in shifts.into_iter().enumerate() {
            let node = &cluster.nodes[(leader + part) % 3];
            if let Some(shift) = shift {
                node.flip_near(LOG, &format!("<{part}:0>"), shift);
            }
        }
        cluster.heal();
        assert!(
            cluster.ok("sub t --group g --count 3000") == (0..3).map(text).collect::<String>(),
            "{shifts:?}"
        );
        assert!(cluster.nodes[(leader + 1) % 3].log().contains("corrupt"));
        cluster.nodes.iter_mut().for_each(Node::kill);
        cluster.heal();
        cluster.nodes.iter().for_each(|node| has(node, 3000));
    }
}

#[test]
fn a_batch_that_is_damaged_on_every_node_costs_only_itself() {
    let (mut cluster, checkpoints) = cluster();
    ["<first>", "<second>", "<third>"]
        .iter()
        .for_each(|value| _ = cluster.ok(&format!("pub t {value}")));
    cluster.nodes.iter().for_each(|node| has(node, 3));
    cluster.nodes.iter_mut().for_each(Node::kill);
    checkpoints.iter().for_each(Checkpoints::put_back);
    cluster.nodes.iter().for_each(|node| node.flip_near(LOG, "<second>", 2));
    cluster.heal();
    let peek = || cluster.cli("peek t", b"");
    until("a node asks for help", || {
        peek();
        cluster.nodes.iter().any(|node| node.log().contains("no peer that answers has sequences 2"))
    });
    until("it is given up", || cluster.ok("topics salvage t") == "1\n");
    assert_eq!(cluster.ok("sub t --group g --count 2"), "<first>\n<third>\n");
}

#[test]
fn a_leader_that_lacks_a_segment_expires_nothing_by_the_gap() {
    let (mut cluster, text) = (
        Cluster::start(&[&SETTINGS[..], &[SINGLE]].concat()),
        lines(8000, |n| format!("{n:01000}")),
    );
    cluster.ok("topics create t --partitions 64");
    cluster.ok("topics configure t --max-age 7d --max-bytes 1GiB");
    cluster.cli("pub t", text.as_bytes()).ok();
    cluster.nodes.iter().for_each(|node| has(node, 8000));
    cluster.nodes.iter_mut().for_each(Node::stop);
    let (segment, _) = cluster.nodes[0].find(LOG, &format!("{:01000}", 0)).unwrap();
    std::fs::remove_file(segment.with_extension("seg.idx")).unwrap();
    std::fs::remove_file(segment).unwrap();
    cluster.heal();
    cluster.ok("leader transfer 1");
    cluster.nodes[0].logs("repaired messages from a peer");
    let mut got: Vec<_> =
        cluster.ok("sub t --group g --count 8000").lines().map(String::from).collect();
    got.sort();
    assert!(got.iter().eq(text.lines()));
    assert_eq!(cluster.nodes[0].metrics().tally("t"), [8000, 8000, 0, 0, 0]);
}

/// Leaves `<last>` on A, damaged on B, and not on C; starts B and C, and returns A, B and C.
fn with_one_good_copy_away(shift: i64) -> (Cluster, [usize; 3]) {
    let (mut cluster, checkpoints) = cluster();
    let [a, b, c] = [0, 1, 2].map(|step| (cluster.leader() + step) % 3);
    cluster.ok("pub t <first>");
    cluster.nodes[c].stop();
    cluster.ok("pub t <last>");
    cluster.nodes[b].kill();
    cluster.nodes[a].stop();
    checkpoints[b].put_back();
    cluster.nodes[b].end_log_at(LOG, "<last>");
    cluster.nodes[b].flip_near(LOG, "<last>", shift);
    [b, c].iter().for_each(|at| cluster.nodes[*at].launch());
    cluster.nodes[b].logs(&format!("it waits for node {}", a + 1));
    assert!(
        ["corrupt", "serve --salvage"].iter().all(|text| cluster.nodes[b].log().contains(text))
    );
    assert!([b, c].iter().all(|at| cluster.nodes[*at].http("/healthz?for=writes").0 == 503));
    assert!(cluster.nodes[c].ok("cluster status").contains("down"));
    (cluster, [a, b, c])
}

#[test]
fn a_damaged_last_commit_is_awaited_from_the_node_that_has_it() {
    for shift in [2, HEADS[1], HEADS[2]] {
        let (mut cluster, _) = with_one_good_copy_away(shift);
        cluster.heal();
        assert_eq!(cluster.ok("sub t --group g --count 2"), "<first>\n<last>\n");
    }
}

#[test]
fn a_salvage_ends_the_wait_and_the_absent_node_follows_it() {
    let (mut cluster, [a, b, _]) = with_one_good_copy_away(2);
    cluster.nodes[b].flags.push("--salvage");
    cluster.nodes[b].launch();
    cluster.ok("pub t <after> --retry-for 25s");
    cluster.heal();
    cluster.nodes[a].logs("a salvage gave up entries");
    cluster.ok(&format!("leader transfer {}", a + 1));
    assert_eq!(cluster.ok("sub t --group g --count 2"), "<first>\n<after>\n");
}

#[test]
fn a_write_that_was_torn_on_every_node_is_dropped() {
    let (mut cluster, checkpoints) = cluster();
    ["<first>", "<torn>"].iter().for_each(|value| _ = cluster.ok(&format!("pub t {value}")));
    cluster.nodes.iter().for_each(|node| has(node, 2));
    cluster.nodes.iter_mut().for_each(Node::kill);
    checkpoints.iter().for_each(Checkpoints::put_back);
    for (node, shift) in cluster.nodes.iter().zip([2, 3, HEADS[1]]) {
        node.end_log_at(LOG, "<torn>");
        node.flip_near(LOG, "<torn>", 1);
        node.flip_near(LOG, "<uorn>", shift);
    }
    cluster.heal();
    cluster.ok("pub t <after>");
    assert_eq!(cluster.ok("sub t --group g --count 2"), "<first>\n<after>\n");
}

#[test]
fn the_one_node_that_is_left_is_copied_once_the_blank_ones_are_salvaged() {
    let (mut cluster, _) = cluster();
    cluster.ok("pub t <kept>");
    has(&cluster.nodes[2], 1);
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.nodes[..2].iter().for_each(|node| std::fs::remove_dir_all(node.data_dir()).unwrap());
    cluster.nodes[0].flags.push("--salvage");
    cluster.heal();
    assert_eq!(cluster.ok("sub t --group g --count 1"), "<kept>\n");
}

#[test]
fn no_id_is_used_again_after_a_salvage_of_the_catalog() {
    let (mut cluster, _) = cluster();
    let away = (cluster.leader() + 1) % 3;
    cluster.nodes[away].stop();
    let lost_id = cluster.ok("topics create lost --partitions 1");
    for node in cluster.nodes.iter_mut().enumerate().filter(|(at, _)| *at != away) {
        node.1.kill();
        std::fs::remove_dir_all(node.1.data_dir()).unwrap();
    }
    cluster.nodes[(away + 1) % 3].flags.push("--salvage");
    cluster.heal();
    assert_ne!(cluster.ok("topics create fresh --partitions 1"), lost_id);
}
