//! A shard with its replica, on a simulated disk.

use futures_lite::future::block_on;
use mortarmq_storage::disk::SimDisk;

use super::*;
use crate::cluster::Tier;
use crate::messages::ToShard;
use crate::model::RequestError;
use crate::partition::publish::Outcome;
use crate::replication::fixtures::{at, context, options};
use crate::replication::{ElectionPolicy, create_log};
use crate::shard::fixtures::{FROM, PARTITION, commands, outcomes, publishes};

/// The nodes of one shard. Node 1 is elected first.
struct Cluster {
    disks: Vec<SimDisk>,
    shards: Vec<ReplicatedShard>,
    cut_off: Option<u64>,
    now_ms: u64,
}

impl Cluster {
    fn new(nodes: u64) -> Self {
        let disks: Vec<_> = (0..nodes).map(SimDisk::new).collect();
        let mut cluster = Self { disks, shards: Vec::new(), cut_off: None, now_ms: 0 };
        for (id, disk) in (1..).zip(&cluster.disks) {
            block_on(create_log(Rc::new(disk.clone()), &options(id, nodes))).unwrap();
        }
        cluster.shards = (1..=nodes).map(|id| cluster.open(id)).collect();
        cluster.run(1000);
        let leader_epoch = cluster.shards[0].shard.serving().expect("node 1 leads");
        cluster.send(1, ShardMessage::Commands(leader_epoch, commands()));
        cluster.run(100);
        cluster
    }

    fn open(&self, id: u64) -> ReplicatedShard {
        let (disk, nodes) = (Rc::new(self.disks[id as usize - 1].clone()), self.disks.len() as u64);
        let opening = ReplicatedShard::open(
            disk,
            options(id, nodes),
            ShardId(0),
            Policy::default(),
            (0, crate::memory::Pool::new(64 << 20, 1)),
        );
        let mut shard = block_on(opening).unwrap();
        let status = NodeStatus {
            tier: Tier::Healthy,
            disk_limit_bytes: u64::MAX,
            headroom_bytes: i64::MAX,
            ..shard.node
        };
        shard.handle(ShardMessage::NodeStatus(status), at(self.now_ms));
        shard
    }

    fn send(&mut self, id: u64, message: ShardMessage) {
        self.shards[id as usize - 1].handle(message, at(self.now_ms));
    }

    fn publish(&mut self, id: u64, seq: u64) {
        self.send(id, ShardMessage::Client(FROM, ToShard::Requests(publishes(7, &[seq]))));
    }

    /// Lets time pass, and returns what publishers were told meanwhile.
    fn run(&mut self, ms: u64) -> Vec<Outcome> {
        let mut outbox = Outbox::default();
        for _ in 0..ms {
            self.now_ms += 1;
            for from in 1..=self.shards.len() as u64 {
                let now = at(self.now_ms);
                self.shards[from as usize - 1].poll(&mut context(), now, &mut outbox).unwrap();
                for (to, packet) in outbox.packets.drain(..) {
                    if ![Some(from), Some(to)].contains(&self.cut_off) {
                        self.shards[to as usize - 1].arrive(from, Arrival::Packet(packet), now);
                    }
                }
            }
        }
        outcomes(outbox.envelopes.into_iter())
    }

    /// The last message that each node has applied.
    fn lasts(&self) -> Vec<u64> {
        self.shards.iter().map(|node| node.shard.state().last_of(PARTITION).unwrap()).collect()
    }
}

fn stored(sequence: u64, commit_sequence: u64) -> Outcome {
    Outcome::Stored { sequence, commit_sequence, deduplicated: false }
}

#[test]
fn a_publish_is_answered_once_it_is_on_disk_and_then_survives_a_power_cut() {
    let mut cluster = Cluster::new(1);
    cluster.disks[0].set_faults(|faults| faults.stalled = true);
    cluster.publish(1, 1);
    assert_eq!(cluster.run(200), []);
    cluster.disks[0].set_faults(|faults| faults.stalled = false);
    assert_eq!(cluster.run(20), [stored(1, 1)]);
    cluster.shards.clear();
    cluster.disks[0].power_cut();
    cluster.shards = vec![cluster.open(1)];
    cluster.run(200);
    assert_eq!(cluster.lasts(), [1]);
}

#[test]
fn publishes_that_come_during_a_write_share_the_next_entry() {
    let mut cluster = Cluster::new(1);
    cluster.disks[0].set_faults(|faults| faults.stalled = true);
    for seq in 1..=3 {
        cluster.publish(1, seq);
        cluster.run(1);
    }
    cluster.disks[0].set_faults(|faults| faults.stalled = false);
    assert_eq!(cluster.run(50), [stored(1, 1), stored(2, 3), stored(3, 3)]);
}

#[test]
fn a_leader_that_is_cut_off_refuses_its_publish_and_takes_the_new_leaders_log() {
    let mut cluster = Cluster::new(3);
    cluster.cut_off = Some(1);
    cluster.publish(1, 1);
    assert_eq!(cluster.run(2000), [Outcome::Refused(RequestError::ReadOnly)]);
    (5..=6).for_each(|seq| cluster.publish(2, seq));
    assert_eq!(cluster.run(200), [stored(1, 2), stored(2, 2)]);
    cluster.cut_off = None;
    cluster.run(1000);
    assert_eq!(cluster.lasts(), [2, 2, 2]);
}

#[test]
fn a_node_that_lost_its_disk_catches_up_before_it_votes_again() {
    let mut cluster = Cluster::new(3);
    cluster.publish(1, 1);
    cluster.run(200);
    cluster.disks[2] = SimDisk::new(9);
    cluster.shards[2] = cluster.open(3);
    assert!(cluster.shards[2].replica.is_rejoining());
    cluster.run(1000);
    assert_eq!((cluster.lasts(), cluster.shards[2].replica.is_rejoining()), (vec![1, 1, 1], false));
}

#[test]
fn a_stop_commits_what_is_staged_and_leaves_nothing_to_replay() {
    let mut cluster = Cluster::new(1);
    cluster.publish(1, 1);
    cluster.send(1, ShardMessage::Stop);
    assert_eq!((cluster.run(200), cluster.shards[0].is_stopped()), (vec![stored(1, 1)], true));
    cluster.shards.clear();
    cluster.shards = vec![cluster.open(1)];
    assert_eq!(cluster.lasts(), [1]);
}

#[test]
fn a_leader_that_hands_over_commits_what_it_has_begun_and_refuses_nothing() {
    let mut cluster = Cluster::new(3);
    cluster.publish(1, 1);
    let election_policy = ElectionPolicy::Favour(3);
    let status = NodeStatus { election_policy, ..cluster.shards[0].node };
    cluster.send(1, ShardMessage::NodeStatus(status));
    let mut outcomes = cluster.run(100);
    // This one is bounced, which is no outcome.
    cluster.publish(1, 2);
    outcomes.extend(cluster.run(200));
    assert_eq!((outcomes, cluster.lasts()), (vec![stored(1, 1)], vec![1; 3]));
    assert!(cluster.shards[2].replica.took_over() && cluster.shards[2].shard.serving().is_some());
}

#[test]
fn a_closed_link_hastens_an_election_only_if_a_majority_has_lost_the_leader() {
    let leaders = |cluster: &Cluster| {
        Vec::from_iter(cluster.shards.iter().map(|node| node.shard.serving().is_some()))
    };
    let mut cluster = Cluster::new(3);
    let term = cluster.shards[0].replica.term();
    cluster.shards[1].arrive(1, Arrival::Linked(None), at(cluster.now_ms));
    cluster.run(1000);
    assert_eq!(
        (leaders(&cluster), cluster.shards[1].replica.term()),
        (vec![true, false, false], term)
    );

    cluster.cut_off = Some(1);
    for follower in &mut cluster.shards[1..] {
        follower.arrive(1, Arrival::Linked(None), at(cluster.now_ms));
    }
    cluster.run(150);
    assert_eq!(leaders(&cluster)[1..], [true, false]);
}
