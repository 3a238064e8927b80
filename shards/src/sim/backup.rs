//! Restores a backup that a client has read amid the faults, and checks what the new node holds.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::block_on;
use mortarmq_storage::record::{Batch, batches};
use mortarmq_storage::{Log, OnDamage, Range, Result};

use super::network::Network;
use super::node::Node;
use super::oracle::Promises;
use super::settings::STEP_MS;
use super::world::World;
use crate::backup::contents::States;
use crate::backup::manifest::ClusterSnapshot;
use crate::backup::new_cluster::{self, TERM_MARGIN};
use crate::model::{GroupName, ShardId};
use crate::stored::decode;

pub struct Backup {
    /// What clients had been told when the backup began.
    before: Promises,
    snapshot: ClusterSnapshot,
    left: VecDeque<(ShardId, Range)>,
    batches: Vec<(ShardId, Batch)>,
}

impl Backup {
    pub fn new(before: Promises, image: &[u8]) -> Self {
        let snapshot: ClusterSnapshot = decode(image).expect("it fits one page");
        let shards = snapshot.numbered_shards();
        let left =
            shards.flat_map(|(id, shard)| shard.ranges.iter().map(move |range| (id, *range)));
        Self { before, left: left.collect(), snapshot, batches: Vec::new() }
    }

    /// The next shard whose state it lacks.
    pub fn stateless(&self) -> Option<ShardId> {
        self.snapshot.numbered_shards().find(|(_, log)| log.state.is_empty()).map(|(id, _)| id)
    }

    /// Takes that state, which fits one page.
    pub fn add_state(&mut self, state: Bytes) {
        let shard = self.stateless().expect("a state was wanted");
        self.snapshot.shards[usize::from(shard.0)].state = state;
    }

    pub fn wanted(&mut self) -> Option<(ShardId, Range)> {
        self.left.retain(|(_, range)| range.count() > 0);
        self.left.front().copied()
    }

    /// Takes the first batches of what was wanted.
    pub fn add(&mut self, records: Bytes) {
        let (shard, range) = self.left.front_mut().expect("something was wanted");
        assert!(!records.is_empty(), "a snapshot lacks {range:?}");
        for (_, batch) in batches(&records) {
            range.first = batch.header.last() + 1;
            self.batches.push((*shard, batch));
        }
    }

    pub fn restore(self, world: &mut World) {
        let shards = self.snapshot.shards.len() as u16;
        let mut node = Node::blank(new_cluster::restored_superblock(1, shards));
        block_on(self.write(&mut node, &mut world.rng)).expect("a new disk is sound");
        if !world.oracle.is_ruined {
            let States { catalog, shards } = States::of(&self.snapshot).expect("they are known");
            for (id, state) in (0..).map(ShardId).zip(&shards) {
                let serial = catalog.queues.get(&id).map_or(0, |queue| queue.last_serial);
                assert_eq!(state.serial, serial, "a shard and the catalog differ");
            }
            world.oracle.check_snapshot(&self.before, &shards);
        }
        let mut network = Network::default();
        let starts = (0..200).any(|step| {
            node.step(world.ms + step * STEP_MS, &Default::default(), &mut network, &mut world.rng)
                .expect("a restored node opens");
            node.health.is_writable && node.health.tier.takes_writes()
        });
        let health = node.health;
        assert!(starts && health.leader_epoch > TERM_MARGIN, "a restored node is {health:?}");
        let is_stored = world.oracle.is_stored(&mut [node], false);
        assert!(is_stored || world.oracle.is_ruined, "a restored node lacks messages");
        world.count("backup restored");
    }

    async fn write(&self, node: &mut Node, rng: &mut fastrand::Rng) -> Result<()> {
        let options = node.options(rng).log(OnDamage::Refuse);
        for (group, state) in self.snapshot.logs() {
            let (log, _) = Log::open(Rc::new(node.disk(group, rng)), options).await?;
            let mut pack = log.pack();
            for (_, batch) in self.batches.iter().filter(|(id, _)| GroupName::Shard(*id) == group) {
                pack.add(batch).await?;
            }
            new_cluster::restore(group, &log, state, pack.finish().await?).await?;
        }
        Ok(())
    }
}
