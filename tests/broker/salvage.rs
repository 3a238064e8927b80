//! After a salvage of any log of a single node, what is listed works, and no id is used twice.

use crate::rig::Node;

const LOGS: [&str; 3] = ["catalog", "shard-000", "shard-001"];

/// A stopped node whose topic `secret`, with its group and messages, came after the checkpoints.
fn node() -> (Node, String) {
    let mut node = Node::start(&["shards=2"]);
    node.ok("topics create kept --partitions 2");
    node.ok("pub kept one");
    node.stop();
    let checkpoints = LOGS.map(|log| node.checkpoints(log));
    node.restart();
    let id = node.ok("topics create secret --partitions 2");
    node.ok("groups create readers --topic secret");
    node.cli("pub secret", b"hidden-1\nhidden-2\n").ok();
    node.stop();
    checkpoints.iter().for_each(|checkpoint| checkpoint.put_back());
    (node, id)
}

/// Salvages, and returns the topics that were listed, each with what it delivered.
fn salvage(node: &mut Node, lost_id: &str, logs: &str) -> Vec<(String, usize)> {
    node.refuses(1, "--salvage");
    node.flags.push("--salvage");
    node.restart();
    node.logs(logs);
    node.flags.clear();
    let listed = node.ok("topics list");
    assert_ne!(node.ok("topics create fresh --partitions 2"), lost_id);
    assert_eq!(node.ok("peek fresh"), "");
    node.restart();
    let deliver = |name: &str| {
        node.cli(&format!("pub {name}"), b"new\nnew\n").ok();
        let groups = node.ok(&format!("groups list --topic {name}"));
        let group = groups.split('\t').next().filter(|group| !group.is_empty()).unwrap_or("g");
        let produced = node.metrics().tally(&name.replace('.', "_"))[0];
        let got = node.ok(&format!("sub {name} --group {group} --count {produced}"));
        (name.to_owned(), got.lines().filter(|line| *line != "new").count())
    };
    assert_eq!(deliver("fresh").1, 0);
    listed.lines().filter_map(|row| row.split('\t').next()).map(deliver).collect()
}

fn named<const N: usize>(topics: [(&str, usize); N]) -> Vec<(String, usize)> {
    topics.map(|(name, count)| (name.to_owned(), count)).into()
}

#[test]
fn a_topic_that_the_catalog_lost_keeps_its_messages_to_itself() {
    let (mut node, id) = node();
    node.zero_block("catalog", "secret");
    assert_eq!(
        salvage(&mut node, &id, "lost this topic's name"),
        named([("_salvaged.3", 2), ("kept", 1)])
    );
}

#[test]
fn a_catalog_that_is_gone_is_made_again_from_the_shards() {
    let (mut node, id) = node();
    std::fs::remove_dir_all(node.data_dir().join("catalog")).unwrap();
    assert_eq!(
        salvage(&mut node, &id, "this log is lost"),
        named([("_salvaged.1", 1), ("_salvaged.3", 2)])
    );
}

#[test]
fn a_shard_that_lost_a_command_is_told_again() {
    let (mut node, id) = node();
    node.zero_block("shard-001", "readers");
    assert_eq!(
        salvage(&mut node, &id, "keeping what surrounds it"),
        named([("kept", 1), ("secret", 2)])
    );
}

#[test]
fn a_shard_that_is_gone_gets_its_partitions_back_empty() {
    let (mut node, id) = node();
    std::fs::remove_dir_all(node.data_dir().join("shard-001")).unwrap();
    let delivered = salvage(&mut node, &id, "this log is lost");
    assert_eq!((delivered.len(), &delivered[1]), (2, &("secret".to_owned(), 1)));
}
