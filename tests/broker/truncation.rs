//! When offsets are used again, Kafka's consumers can tell, and skip nothing.

use crate::backups::{create, restore_into, restored};
use crate::rig::kafka::{EARLIEST, LATEST, LISTEN, OFFSET_OUT_OF_RANGE, Outcome, Reader};
use crate::rig::{Cluster, Kafka, Node, SINGLE, scratch, until};

const FENCED_LEADER_EPOCH: i16 = 74;

fn checked(r: &mut Reader) -> Outcome<&mut Reader> {
    match r.i16() {
        0 => Ok(r),
        code => Err(code),
    }
}

/// The requests that carry leader epochs, all about partition 0 of `t`.
impl Kafka {
    fn leader_epoch(&mut self) -> i32 {
        let mut r = self.call(3, 7, |w| w.strings(&["t"]).i8(0));
        let _nodes = r.skip(4).array(|r| (r.i32(), r.string(), r.i32(), r.string()));
        let (_cluster, _controller) = (r.string(), r.i32());
        let (_name, _is_internal) = (r.skip(6).string(), r.i8());
        r.skip(14).i32()
    }

    /// The leader epoch of each batch from an offset on.
    fn batch_epochs(&mut self, known_epoch: i32, offset: i64) -> Outcome<Vec<i32>> {
        let mut r = self.call(1, 9, |w| {
            w.i32(-1).i32(0).i32(1).i32(1 << 20).i8(0).i32(0).i32(-1);
            w.partition("t", 0).i32(known_epoch).i64(offset).i64(-1).i32(1 << 20).i32(0)
        });
        let mut batches = Reader::new(checked(r.skip(10).partition())?.skip(28).bytes());
        let mut epochs = Vec::new();
        while !batches.is_empty() {
            epochs.push(Reader::new(batches.skip(8).bytes()).i32());
        }
        Ok(epochs)
    }

    /// The epoch and its end, if a fetch of version 12 is told that it has read beyond those.
    fn divergence(&mut self, fetched_epoch: i32, offset: i64) -> Outcome<Option<(i32, i64)>> {
        let mut r = self.call(1, 12, |w| {
            w.i8(0).i32(-1).i32(0).i32(1).i32(1 << 20).i8(0).i32(0).i32(-1).raw(b"\x02\x02t\x02");
            w.i32(0).i32(-1).i64(offset).i32(fetched_epoch).i64(-1).i32(1 << 20);
            w.raw(&[0, 0, 1, 1, 0])
        });
        let r = checked(r.skip(19))?.skip(29);
        let is_diverged = r.raw(7) == [0x81, 0x80, 0x80, 0, 1, 0, 13];
        Ok(is_diverged.then(|| (r.i32(), r.i64())))
    }

    fn epoch_end(&mut self, epoch: i32) -> Outcome<(i32, i64)> {
        let mut r = self.call(23, 2, |w| w.partition("t", 0).i32(-1).i32(epoch));
        checked(r.skip(4).only().skip(4)).map(|r| (r.skip(4).i32(), r.i64()))
    }

    fn offset_and_epoch(&mut self, time_ms: i64) -> Outcome<(i64, i32)> {
        let mut r = self.call(2, 4, |w| w.i32(-1).i8(0).partition("t", 0).i32(-1).i64(time_ms));
        checked(r.skip(4).partition()).map(|r| (r.skip(8).i64(), r.i32()))
    }

    /// Commits an offset for a group, and returns what is stored.
    fn commit_in_epoch(&mut self, offset: i64, epoch: i32) -> Outcome<i64> {
        let mut r = self.call(8, 6, |w| {
            w.string("g").i32(-1).string("").partition("t", 0).i64(offset).i32(epoch).string("")
        });
        checked(r.skip(4).partition())?;
        self.committed("g", "t", 0)
    }
}

/// Waits until a node's metadata has left an epoch for a later timeline's.
fn next_epoch(node: &Node, before: i32) -> i32 {
    let mut kafka = Kafka::connect(node);
    until("the epoch rises", || kafka.leader_epoch() > before.max(1 << 24));
    kafka.leader_epoch()
}

/// `t` has kept its first two records, and a consumer has read five in the epoch `before`.
fn shows_the_truncation(node: &Node, before: i32) -> i32 {
    let (epoch, mut kafka) = (next_epoch(node, before), Kafka::connect(node));
    assert_eq!(kafka.commit_in_epoch(5, -1), Ok(2));
    assert_eq!(kafka.produce("t", 0, &["new"; 6]), Ok(2));
    node.ok("pub t native");

    assert_eq!(kafka.batch_epochs(before, 5), Err(FENCED_LEADER_EPOCH));
    assert_eq!(kafka.batch_epochs(epoch, 0).unwrap()[0], 0);
    assert_eq!(kafka.batch_epochs(epoch, 2), Ok(vec![epoch; 2]));
    let ends = [0, before, epoch, -1].map(|asked| kafka.epoch_end(asked).unwrap());
    assert_eq!(ends, [(0, 2), (0, 2), (epoch, 9), (-1, -1)]);
    let ends = [EARLIEST, LATEST].map(|time_ms| kafka.offset_and_epoch(time_ms).unwrap());
    assert_eq!(ends, [(0, 0), (9, epoch)]);
    let fetches = [(0, 5), (0, 50), (0, 2), (epoch, 5), (-1, 50)];
    assert_eq!(
        fetches.map(|(fetched_epoch, offset)| kafka.divergence(fetched_epoch, offset)),
        [Ok(Some((0, 2))), Ok(Some((0, 2))), Ok(None), Ok(None), Err(OFFSET_OUT_OF_RANGE)]
    );
    assert_eq!([0, epoch].map(|sent| kafka.commit_in_epoch(5, sent)), [Ok(2), Ok(5)]);
    epoch
}

fn with_two_records() -> Node {
    let node = Node::start(&[LISTEN, "shards=1"]);
    node.ok("topics create t --partitions 1");
    Kafka::connect(&node).produce("t", 0, &["kept"; 2]).unwrap();
    node
}

#[test]
fn each_restore_of_a_backup_shows_where_it_ends() {
    let (node, dir) = (with_two_records(), scratch());
    create(&node.address("client"), dir.path());
    let mut first = restored(dir.path(), &[LISTEN]);
    let epoch = shows_the_truncation(&first, Kafka::connect(&node).leader_epoch());
    first.restart();
    assert_eq!(next_epoch(&first, 0), epoch);
    assert_eq!(Kafka::connect(&first).epoch_end(0), Ok((0, 2)));

    shows_the_truncation(&restored(dir.path(), &[LISTEN]), epoch);
}

#[test]
fn a_salvage_of_one_shard_shows_where_it_ends_and_moves_commits_back() {
    let mut node = with_two_records();
    Kafka::connect(&node).commit("g", "t", 0, 1).unwrap();
    node.stop();
    let checkpoints = node.checkpoints("shard-000");
    node.restart();
    let mut kafka = Kafka::connect(&node);
    kafka.produce("t", 0, &["doomed"; 3]).unwrap();
    assert_eq!(kafka.values("t", 0).len(), 5);
    kafka.commit("g", "t", 0, 5).unwrap();
    let before = kafka.leader_epoch();
    node.stop();
    checkpoints.put_back();
    node.zero_block("shard-000", "doomed");
    node.flags.push("--salvage");
    node.restart();
    assert_eq!(Kafka::connect(&node).committed("g", "t", 0), Ok(2));
    shows_the_truncation(&node, before);
}

#[test]
fn a_forced_cluster_shows_where_it_ends() {
    let mut cluster = Cluster::start(&[SINGLE, LISTEN, "shards=1"]);
    cluster.ok("topics create t --partitions 1");
    let leader = cluster.leader();
    let (mut kafka, behind) = (Kafka::connect(&cluster.nodes[leader]), (leader + 1) % 3);
    kafka.produce("t", 0, &["kept"; 2]).unwrap();
    until("it has them", || cluster.nodes[behind].metrics().tally("t")[0] == 2);
    cluster.nodes[behind].kill();
    kafka.produce("t", 0, &["lost"; 3]).unwrap();
    let before = kafka.leader_epoch();
    cluster.nodes.iter_mut().for_each(Node::kill);

    let survivor = &mut cluster.nodes[behind];
    survivor.flags.push("--force-new-cluster");
    survivor.restart();
    shows_the_truncation(survivor, before);
}

#[test]
fn every_node_of_a_cluster_that_has_grown_from_a_backup_knows_where_that_ended() {
    let (node, dir) = (with_two_records(), scratch());
    create(&node.address("client"), dir.path());
    let mut cluster = Cluster::single(&[LISTEN]);
    cluster.nodes[0].kill();
    std::fs::remove_dir_all(cluster.nodes[0].data_dir()).unwrap();
    restore_into(dir.path(), &cluster.nodes[0]).ok();
    cluster.heal();
    for _ in 0..2 {
        cluster.grow(&[LISTEN]);
    }
    cluster.ok("cluster configure --replicas 3 --leaders spread");
    cluster.settle();
    let epoch = next_epoch(&cluster.nodes[0], 0);
    for node in &cluster.nodes {
        assert_eq!(next_epoch(node, 0), epoch);
        until("it answers", || Kafka::connect(node).epoch_end(0) == Ok((0, 2)));
    }
}
