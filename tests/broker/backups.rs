//! `backup create`, `verify` and `restore`.

use std::path::{Path, PathBuf};

use mortarmq::client::Client;
use mortarmq::protocol::*;
use serde_json::{Value, json};

use crate::rig::{
    Cluster, Node, Ran, SINGLE, Traffic, block_on, message, new_token, run, scratch, until,
};

fn backup(verb: &str, dir: &Path, more: &[&str]) -> Ran {
    run(&[&["backup", verb, dir.to_str().unwrap()], more].concat(), b"")
}

pub fn create(servers: &str, dir: &Path) -> Value {
    serde_json::from_str(&backup("create", dir, &["--server", servers, "--json"]).ok()).unwrap()
}

pub fn restore_into(dir: &Path, node: &Node) -> Ran {
    backup("restore", dir, &["--data-dir", node.data_dir().to_str().unwrap()])
}

pub fn restored(dir: &Path, settings: &[&str]) -> Node {
    let mut node = Node::new(settings);
    restore_into(dir, &node).warns("restart every client");
    node.restart();
    node
}

fn parts(dir: &Path) -> Vec<PathBuf> {
    let all = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|extension| extension == "batches")).collect()
}

/// `tests/fixtures/write-level-2.sh` made the archive, from the data of format 1.
#[test]
fn a_released_backup_restores_the_work_and_not_only_the_messages() {
    let mut holder = Node::new(&[]);
    holder.unpack("backup-2");
    let dir = holder.dir.path().join("backup");
    backup("verify", &dir, &[]).ok();
    let node = restored(&dir, &["retention_ms=3000000000000", "dedup_retention_ms=3000000000000"]);
    crate::fixture::has_the_work_of_format_2(&node);
}

#[test]
fn a_backup_of_a_busy_cluster_restores_to_a_node_that_can_be_joined() {
    let (mut cluster, dir) = (Cluster::start(&["shards=2"]), scratch());
    cluster.ok("topics create t --partitions 4");
    let mut wire = cluster.nodes[cluster.leader()].wire();
    let topic = wire.declare("jobs", 1);
    (1..=6).for_each(|seq| _ = wire.publish(message(topic, 7, seq, &[seq as u8])).unwrap());
    wire.stream("g", topic);
    let got = wire.take(6);
    wire.ack([&got[0], &got[3]]);
    wire.all_ok([got[1].nack(NackReason::Terminal, NackOptions::NONE)]);
    cluster.ok("pub jobs later --delay 7d");

    let traffic = Traffic::start(&cluster.servers);
    create(&cluster.servers, dir.path());
    let leader = cluster.leader();
    cluster.nodes[leader].kill();
    traffic.goes_on();
    let messages = create(&cluster.servers, dir.path())["messages"].as_u64().unwrap();
    traffic.finish();

    let mut new = Cluster::single(&[]);
    new.nodes[0].kill();
    restore_into(dir.path(), &new.nodes[0]).fails(1, "is not empty");
    std::fs::remove_dir_all(new.nodes[0].data_dir()).unwrap();
    restore_into(dir.path(), &new.nodes[0]).ok();
    new.heal();
    new.grow(&[]);
    new.ok("cluster remove 1");
    let (node, mut wire) = (&new.nodes[1], new.nodes[1].wire());
    assert_eq!(
        (node.metrics().tally("t")[0], node.metrics().tally("jobs")),
        (messages - 8, [6, 1, 0, 1, 4])
    );
    assert!(wire.publish(message(topic, 7, 6, b"")).unwrap().options.deduplicated);
    wire.stream("g", topic);
    assert_eq!(wire.drain(3).iter().map(|got| got.value[0]).collect::<Vec<_>>(), [3, 5, 6]);
    assert!(node.ok("scheduled list jobs").ends_with("later\n"));
}

#[test]
fn a_backup_through_a_follower_reads_from_the_leader_at_once() {
    let (cluster, dir) = (Cluster::start(&[SINGLE, "shards=1"]), scratch());
    cluster.ok("topics create t");
    cluster.ok("pub t one");
    let leader = cluster.leader();
    let follower = &cluster.nodes[(leader + 1) % 3];
    let ask = |node: &Node, command: Value| {
        block_on(async {
            Client::connect(&node.address("client")).await?.admin_bytes(&command).await
        })
    };
    let begun = ask(&cluster.nodes[leader], json!({ "command": "backup begin" })).unwrap();
    let begun: Value = serde_json::from_slice(&begun).unwrap();
    let snapshot =
        ask(follower, json!({ "command": "backup image", "cut": begun["cut"], "from": 0 }));
    assert_eq!(begun["image_bytes"], snapshot.unwrap().len());
    assert_eq!(create(&follower.address("client"), dir.path())["messages"], 1);
}

#[test]
fn a_second_backup_fetches_only_what_is_new_and_drops_what_is_gone() {
    let (node, dir) = (Node::start(&["shards=1"]), scratch());
    let (mut wire, server) = (node.wire(), node.address("client"));
    let [first, second] = ["first", "second"].map(|name| wire.declare(name, 3));
    wire.fill(first, 3000, &[1; 1000]);
    let whole = create(&server, dir.path())["fetched_bytes"].as_u64().unwrap();
    assert_eq!(
        (whole / 1_000_000, create(&server, dir.path())["fetched_bytes"].as_u64()),
        (3, Some(0))
    );
    wire.fill(second, 10, &[2; 1000]);
    assert!(create(&server, dir.path())["fetched_bytes"].as_u64() < Some(30_000));
    node.ok("topics delete first");
    assert!(create(&server, dir.path())["bytes"].as_u64() < Some(30_000));
    assert_eq!(restored(dir.path(), &[]).ok("sub second --group g --count 10").len(), 10_010);

    let other = Node::start(&[]);
    backup("create", dir.path(), &["--server", &other.address("client")])
        .fails(1, "another cluster");
    backup("create", other.dir.path(), &["--server", &server]).fails(1, "and no backup");
}

#[test]
fn of_two_restores_into_one_folder_only_one_succeeds() {
    let node = Node::start(&[]);
    node.ok("topics create t");
    node.cli("pub t", &b"a message\n".repeat(200_000)).ok();
    let (dir, target) = (node.dir.path().join("backup"), Node::new(&[]));
    create(&node.address("client"), &dir);
    let mut codes = std::thread::scope(|scope| {
        [(); 2]
            .map(|()| scope.spawn(|| restore_into(&dir, &target).code))
            .map(|thread| thread.join().unwrap())
    });
    codes.sort_unstable();
    assert_eq!(codes, [0, 1]);
}

#[test]
fn a_backup_notices_that_the_same_sequences_hold_other_messages() {
    let (mut node, dir) = (Node::start(&["shards=1"]), scratch());
    node.ok("topics create t --partitions 1");
    node.stop();
    let old = node.dir.path().join("old");
    assert!(
        std::process::Command::new("cp")
            .arg("-a")
            .args([&node.data_dir(), &old])
            .status()
            .unwrap()
            .success()
    );
    for (value, more) in [("lost", 0), ("kept", 3)] {
        node.restart();
        (0..=more).for_each(|_| _ = node.ok(&format!("pub t {value}")));
        create(&node.address("client"), dir.path());
        node.kill();
        std::fs::remove_dir_all(node.data_dir()).unwrap();
        _ = std::fs::rename(&old, node.data_dir());
    }
    assert_eq!(restored(dir.path(), &[]).ok("sub t --group g --count 4"), "kept\n".repeat(4));
}

#[test]
fn a_truncated_damaged_or_newer_backup_is_refused_by_name() {
    let (node, dir, target) = (Node::start(&["shards=1"]), scratch(), Node::new(&[]));
    node.ok("topics create t --partitions 1");
    node.ok("pub t message");
    create(&node.address("client"), dir.path());
    let (part, manifest) = (parts(dir.path()).remove(0), dir.path().join("manifest"));
    let flip = |bytes: &mut Vec<u8>| *bytes.last_mut().unwrap() ^= 1;
    let truncate = |bytes: &mut Vec<u8>| _ = bytes.pop();
    let renumber = |bytes: &mut Vec<u8>| {
        bytes[12] = 99;
        let crc = crc32fast::hash(&bytes[12..]);
        bytes[8..12].copy_from_slice(&crc.to_le_bytes());
    };
    type Harm = fn(&mut Vec<u8>);
    let harms: [(_, Harm, _); 5] = [
        (&part, flip, "is damaged"),
        (&part, truncate, "is cut short"),
        (&manifest, flip, "is damaged"),
        (&manifest, truncate, "is damaged or cut short"),
        (&manifest, renumber, "is of a newer release"),
    ];
    for (path, harm, saying) in harms {
        let (sound, saying) =
            (std::fs::read(path).unwrap(), format!("{} {saying}", path.display()));
        let mut harmed = sound.clone();
        harm(&mut harmed);
        std::fs::write(path, harmed).unwrap();
        backup("verify", dir.path(), &[]).fails(1, &saying);
        restore_into(dir.path(), &target).fails(1, &saying);
        assert_eq!(target.data_dir().read_dir().map_or(0, Iterator::count), 0);
        std::fs::write(path, sound).unwrap();
    }
    std::fs::remove_file(&part).unwrap();
    backup("verify", dir.path(), &[]).fails(1, "is missing");
    create(&node.address("client"), dir.path());
    backup("verify", dir.path(), &[]).ok();
}

#[test]
fn a_backup_takes_the_admin_grant_and_its_snapshot_gives_way_to_writes() {
    let dir = scratch();
    let tokens = dir.path().join("tokens.toml");
    let narrow = new_token(&tokens, &["narrow", "--admin", "t", "--consume", ""]);
    let node = Node::start(&[&format!("tokens_file={}", tokens.display())]);
    let given = ["--server", &node.address("client"), "--token", &narrow];
    backup("create", &dir.path().join("backup"), &given).fails(4, "admin");

    let node = Node::start(&["shards=1", "disk_max_bytes=32 MiB", "retention_ms=0"]);
    let mut wire = node.wire();
    let topic = wire.declare("t", 1);
    wire.fill(topic, 200, &[1; 100_000]);
    let admin = |command: Value| {
        block_on(async { Client::connect(&node.address("client")).await?.admin(&command).await })
    };
    let snapshot_id = admin(json!({ "command": "backup begin" })).unwrap()["cut"].clone();
    node.ok("topics purge t");
    until("the files go", || node.disk_bytes() < 10 << 20);
    wire.fill(topic, 200, &[2; 100_000]);
    let read = json!({ "command": "backup read", "cut": snapshot_id, "shard": 0, "ranges": [], "bytes": 0 });
    assert!(admin(read).unwrap_err().to_string().contains("has ended"));
}
