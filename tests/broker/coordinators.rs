//! A Kafka group outlives its coordinator's node.

use crate::backups;
use crate::rig::kafka::{Kafka, LISTEN, Member};
use crate::rig::{Cluster, Node, scratch, until_some};

const ILLEGAL_GENERATION: i16 = 22;
const UNKNOWN_MEMBER_ID: i16 = 25;
/// COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE and NOT_COORDINATOR.
const RETRIED: [i16; 3] = [14, 15, 16];

/// Asks again, as every client does, until there is a coordinator to answer.
fn answered<T>(mut ask: impl FnMut() -> Result<T, i16>) -> Result<T, i16> {
    until_some("a coordinator answers", || match ask() {
        Err(code) if RETRIED.contains(&code) => None,
        answer => Some(answer),
    })
}

/// The id of the node that FindCoordinator names.
fn coordinator(node: &Node, group: &str) -> usize {
    let find = || {
        let mut r = Kafka::connect(node).call(10, 0, |w| w.string(group));
        let (code, id) = (r.i16(), r.i32());
        if code == 0 { Ok(id as usize) } else { Err(code) }
    };
    answered(find).unwrap()
}

/// A member that has partition 0 of `t`, and has committed there, with its assignment.
fn consume(node: &Node, group: &str) -> (Member, Vec<u8>) {
    let mut client = Kafka::connect(node);
    let member = client.join_group(group, &["t"]).unwrap();
    client.sync_group(&member, &[("t", &[0])]).unwrap();
    client.commit_as(&member, "t", 0, 1).unwrap();
    (member, client.describe_group(group).unwrap().members.remove(0).assignment)
}

#[track_caller]
fn assert_goes_on(node: &Node, (member, assignment): &(Member, Vec<u8>)) {
    let mut client = Kafka::connect(node);
    assert_eq!(answered(|| client.heartbeat(member)), Ok(()));
    let members = answered(|| client.describe_group(&member.group)).unwrap().members;
    assert_eq!(Vec::from_iter(members.iter().map(|member| &member.assignment)), [assignment]);
    assert_eq!(answered(|| client.committed(&member.group, "t", 0)), Ok(1));
    assert_eq!(answered(|| client.commit_as(member, "t", 0, 1)), Ok(()));
    until_some("/stats shows the member", || {
        let stats = node.json(&format!("/stats?group={}", member.group));
        stats["groups"][0]["members"].as_array().filter(|members| members.len() == 1).map(drop)
    });
}

fn fill(node: &Node) {
    node.ok("topics create t --partitions 1");
    node.ok("pub t a");
}

#[test]
fn a_group_keeps_its_generation_through_a_kill_of_its_coordinators_node() {
    let mut cluster = Cluster::start(&[LISTEN, "shards=3"]);
    cluster.ok("cluster configure --leaders spread");
    cluster.settle();
    fill(&cluster.nodes[0]);
    let at = coordinator(&cluster.nodes[0], "g") - 1;
    let other = (at + 1) % 3;
    let consumer = consume(&cluster.nodes[other], "g");
    let lists = cluster.nodes.iter().map(|node| Kafka::connect(node).list_groups().unwrap().len());
    assert_eq!(Vec::from_iter(lists), Vec::from_iter((0..3).map(|node| usize::from(node == at))));

    cluster.nodes[at].kill();
    assert_goes_on(&cluster.nodes[other], &consumer);
    assert_ne!(coordinator(&cluster.nodes[other], "g") - 1, at);
    cluster.heal();
    cluster.settle();
    assert_goes_on(&cluster.nodes[at], &consumer);
}

#[test]
fn a_group_keeps_its_generation_through_a_restart_and_when_shards_are_added() {
    let mut node = Node::start(&[LISTEN, "shards=1"]);
    fill(&node);
    let consumers = ["a", "b"].map(|group| consume(&node, group));
    for stop in [Node::kill, Node::stop] {
        stop(&mut node);
        node.restart();
        assert_goes_on(&node, &consumers[0]);
    }
    node.ok("cluster configure --shards 4");
    node.ok("cluster wait --timeout 60s");
    for consumer in &consumers {
        assert_goes_on(&node, consumer);
    }
}

#[test]
fn a_commit_from_an_older_generation_is_refused_after_a_restart_too() {
    let mut node = Node::start(&[LISTEN]);
    fill(&node);
    let (old, _) = consume(&node, "g");
    let mut client = Kafka::connect(&node);
    let new = client.rejoin_group(&old, &["t"]).unwrap();
    client.sync_group(&new, &[("t", &[0])]).unwrap();
    assert_eq!(client.commit_as(&old, "t", 0, 0), Err(ILLEGAL_GENERATION));
    node.restart();
    let mut client = Kafka::connect(&node);
    assert_eq!(client.commit_as(&old, "t", 0, 0), Err(ILLEGAL_GENERATION));
    assert_eq!(client.committed("g", "t", 0), Ok(1));
    assert_eq!(client.commit_as(&new, "t", 0, 0), Ok(()));
}

#[test]
fn a_restored_group_has_its_offsets_and_none_of_its_members() {
    let (node, dir) = (Node::start(&[LISTEN]), scratch());
    fill(&node);
    let (member, _) = consume(&node, "g");
    backups::create(&node.address("client"), dir.path());
    let restored = backups::restored(dir.path(), &[LISTEN]);
    let mut client = Kafka::connect(&restored);
    assert_eq!(client.heartbeat(&member), Err(UNKNOWN_MEMBER_ID));
    assert_eq!(client.committed("g", "t", 0), Ok(1));
    assert_goes_on(&restored, &consume(&restored, "g"));
}
