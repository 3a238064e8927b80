//! Many scrapes and listings at once, of a node with very many partitions.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::scope;

use mortarmq::protocol::Request;
use serde_json::{Value, json};

use crate::rig::{Cluster, Node, PATIENCE, SINGLE, message};

/// Declares topics of 4,096 partitions. Their names are padded to `width`, which lengthens a
/// scrape.
fn widen(node: &Node, topics: usize, width: usize) {
    let mut wire = node.wire();
    (0..topics).for_each(|number| _ = wire.declare(&format!("{number:w>width$}"), 4096));
}

fn epochs(cluster: &Cluster) -> Vec<Value> {
    cluster.nodes.iter().map(|node| node.json("/healthz")["leader_epoch"].clone()).collect()
}

/// The sum of one topic's samples. It keeps nothing of the rest, which is most of a scrape.
fn sum(text: &str, family: &str, topic: &str) -> u64 {
    let start = format!("\nmortarmq_{family}{{topic=\"{topic}\"");
    let lines = text.match_indices(&start).filter_map(|(at, _)| text[at + 1..].lines().next());
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

/// Scrapes, checks the identity, and returns how many messages a topic has had.
fn produced(node: &Node, topic: &str) -> u64 {
    let (status, text) = node.http("/metrics");
    assert_eq!(status, 200);
    let [produced, delivered, dropped, dlq] = ["produced", "delivered", "dropped", "dlq"]
        .map(|name| sum(&text, &format!("topic_messages_{name}_total"), topic));
    assert_eq!(produced, delivered + dropped + dlq + sum(&text, "partition_depth", topic));
    produced
}

/// Asks for `/metrics` and reads no further than the head. Returns the length that this promises.
fn begin_scrape(node: &Node) -> (usize, BufReader<TcpStream>) {
    let mut socket = TcpStream::connect(node.address("admin")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
    let mut reader = BufReader::new(socket);
    let head: Vec<_> =
        reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    (length.parse().unwrap(), reader)
}

#[test]
fn a_crowd_of_scrapes_and_listings_causes_no_election_and_shares_its_memory() {
    let mut cluster = Cluster::start(&[SINGLE, "shards=2"]);
    let leader = cluster.leader();
    widen(&cluster.nodes[leader], 31, 4);
    let leader = cluster.heal();
    let node = &cluster.nodes[leader];
    let mut wire = node.wire();
    let topic = wire.declare("busy", 4);
    let (epochs_before, before_mib) = (epochs(&cluster), node.peak_rss_mib());

    let (acknowledged, over) = (AtomicU64::new(0), AtomicBool::new(false));
    let ask = |number: usize| {
        let listing = |command: &str| {
            node.wire().all_ok([Request::Admin(json!({"command": command}).to_string().as_bytes())])
        };
        let least = acknowledged.load(SeqCst);
        match number % 6 {
            0..3 => assert!(produced(node, "busy") >= least, "a scrape misses an OK"),
            3 => {
                let stats = node.json("/stats?shard=all");
                let shards = stats["shards"].as_array().unwrap().iter();
                assert!(
                    shards.map(|shard| shard["produced"].as_u64().unwrap()).sum::<u64>() >= least
                );
            }
            4 => assert!(
                node.json("/stats?topic=busy")["topics"][0]["produced"].as_u64() >= Some(least)
            ),
            _ => ["topics list", "groups list", "top"].into_iter().for_each(listing),
        }
    };
    scope(|threads| {
        threads.spawn(|| {
            while !over.load(SeqCst) {
                wire.publish(message(topic, 0, 0, b"v")).unwrap();
                acknowledged.fetch_add(1, SeqCst);
            }
        });
        let crowd: Vec<_> =
            (0..24).map(|number| threads.spawn(move || (0..2).for_each(|_| ask(number)))).collect();
        let ends: Vec<_> = crowd.into_iter().map(|asker| asker.join()).collect();
        over.store(true, SeqCst);
        assert!(ends.iter().all(Result::is_ok));
    });

    assert_eq!(epochs(&cluster), epochs_before);
    let grown_mib = node.peak_rss_mib() - before_mib;
    assert!(grown_mib < 250, "{grown_mib} MiB");
}

#[test]
fn scrapers_that_do_not_read_neither_fill_memory_nor_keep_others_out() {
    let node = Node::start(&[]);
    widen(&node, 8, 240);
    let before_mib = node.peak_rss_mib();
    // One after another, so that no two share a body. Each is about 36 MiB.
    let mut deaf: Vec<_> = (0..10).map(|_| begin_scrape(&node)).collect();
    assert_eq!(node.http("/metrics").0, 200);
    let grown_mib = node.peak_rss_mib() - before_mib;
    assert!(grown_mib < 220, "{grown_mib} MiB");

    let (promised, mut first) = deaf.remove(0);
    assert!(first.read_to_end(&mut Vec::new()).unwrap() < promised);
}

#[test]
fn a_topic_of_many_slices_is_reported_whole() {
    let node = Node::start(&["shards=2"]);
    let mut wire = node.wire();
    let topic = wire.declare("wide", 4096);
    for group in ["a", "b", "c"] {
        node.ok(&format!("groups create {group} --topic wide"));
    }
    wire.fill(topic, 2 * 4096, b"v");
    assert_eq!(node.metrics().tally("wide"), [8192, 0, 0, 0, 8192]);
    for (filter, groups) in [("topic=wide", 3), ("group=b", 1)] {
        let stats = node.json(&format!("/stats?{filter}"));
        let partitions = stats["topics"][0]["partitions"].as_array().unwrap();
        assert!(
            partitions.len() == 4096
                && partitions.iter().all(|partition| partition["last_seq"] == 2)
        );
        let rows = stats["groups"].as_array().unwrap();
        assert_eq!(rows.len(), groups);
        assert!(
            rows.iter().all(|row| row["backlog"] == 8192 && row["oldest_unsettled_ms"].is_u64())
        );
    }
    // A shard's count covers the topics that the filter leaves out.
    assert_eq!(node.json("/stats?topic=wide.dlq&shard=0")["shards"][0]["produced"], 4096);
}
