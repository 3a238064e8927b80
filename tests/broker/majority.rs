//! What any node serves, with a majority and without one.

use mortarmq::protocol::*;
use serde_json::{Value, json};

use crate::rig::sqs::{Sqs, bodies};
use crate::rig::{Cluster, Node, lines, message, until};

fn configured(mut cluster: Cluster, flags: &str) -> Cluster {
    cluster.heal();
    cluster.ok(&format!("cluster configure {flags}"));
    cluster.settle();
    cluster
}

/// The shards that a node holds, each with the index that it has applied.
fn applied(node: &Node) -> Vec<(u64, u64)> {
    let stats = node.json("/stats?shard=all");
    let row = |shard: &Value| Some((shard["shard"].as_u64()?, shard["commit_index"].as_u64()?));
    stats["shards"].as_array().unwrap().iter().filter_map(row).collect()
}

/// Makes the group `g` of a topic `t` with so many partitions, which each get one message. It
/// returns once every replica knows that they are committed.
fn filled(cluster: &Cluster, partitions: u16) -> u16 {
    let mut wire = cluster.nodes[0].wire();
    let topic = wire.declare("t", partitions);
    cluster.ok("groups create g --topic t");
    for partition in 0..partitions {
        wire.publish(Publish { partition, ..message(topic, 0, 0, b"v") }).unwrap();
    }
    until("the replicas agree", || {
        let all: Vec<_> = cluster.nodes.iter().flat_map(applied).collect();
        all.iter().all(|one| all.iter().all(|other| one.0 != other.0 || one == other))
    });
    topic
}

#[test]
fn a_follower_of_a_single_leader_serves_sqs_but_does_not_ask_for_clients() {
    let cluster = configured(Cluster::new(3, &["listen_sqs=127.0.0.1:0"]), "--leaders single");
    let leader = cluster.leader();
    let follower = &cluster.nodes[(leader + 1) % 3];
    let sqs = Sqs::new(follower);
    sqs.create("q", json!({}));
    sqs.send("q", "hello");
    assert_eq!(bodies(&sqs.receive("q", 30)), "hello");
    let probe = |node: &Node| {
        let status = |purpose| node.http(&format!("/healthz?for={purpose}")).0;
        (status("writes"), status("reads"), node.json("/healthz")["serving"] == true)
    };
    assert_eq!(
        [follower, &cluster.nodes[leader]].map(probe),
        [(503, 200, false), (200, 200, true)]
    );
}

#[test]
fn the_last_node_of_a_spread_cluster_delivers_to_a_consumer_that_connects_afterwards() {
    let mut cluster = configured(Cluster::new(3, &["shards=6"]), "--leaders spread");
    let topic = filled(&cluster, 6);
    cluster.nodes[..2].iter_mut().for_each(Node::kill);
    let last = &cluster.nodes[2];
    until("it has no majority, and serves reads", || {
        let health = last.json("/healthz");
        health["role"] == "candidate" && last.http("/healthz?for=reads").0 == 200
    });
    let mut wire = last.wire();
    assert_eq!(wire.publish(message(topic, 7, 1, b"refused")), Err(0x6002));
    wire.stream("g", topic);
    let got = wire.take(6);
    assert_eq!(wire.call(got[0].ack(AckOptions::NONE)), Err(0x6002));
    assert_eq!(last.metrics().tally("t"), [6, 0, 0, 0, 6]);
    drop(wire);
    cluster.heal();
    assert_eq!(cluster.ok("sub t --group g --count 6"), lines(6, |_| "v".to_owned()));
}

#[test]
fn a_shard_without_a_majority_is_read_through_a_node_that_does_not_hold_it() {
    let mut cluster = configured(Cluster::new(5, &["shards=1"]), "--replicas 3");
    let holds = |node: &Node| !applied(node).is_empty();
    until("two copies are gone", || cluster.nodes.iter().filter(|node| holds(node)).count() == 3);
    let topic = filled(&cluster, 1);
    let outsider = cluster.nodes.iter().position(|node| !holds(node)).unwrap();
    cluster.nodes.iter_mut().filter(|node| holds(node)).take(2).for_each(Node::kill);
    let node = &cluster.nodes[outsider];
    until("writes stop", || node.wire().publish(message(topic, 7, 1, b"v")) == Err(0x6002));
    let read = node.cli("sub t --group g --count 1 --retry-for 10s", b"");
    assert_eq!(read.stdout, b"v\n");
}
