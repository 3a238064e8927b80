//! Restores a backup that a client has read amid the faults, and checks what the new node holds.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::block_on;
use mortarmq_storage::record::{Batch, batches};
use mortarmq_storage::{Log, OnDamage, Range};

use super::network::Network;
use super::node::Node;
use super::oracle::Promises;
use super::settings::{STEP_MS, groups};
use super::world::World;
use crate::backup::manifest::ClusterSnapshot;
use crate::backup::new_cluster::{TERM_MARGIN, restore_log};
use crate::catalog::Catalog;
use crate::cluster::{Identity, Phase};
use crate::model::ShardId;
use crate::shard::ShardState;
use crate::stored::decode;
use crate::stored::superblock::Superblock;

pub struct Backup {
    /// What clients had been told when the backup began.
    before: Promises,
    snapshot: ClusterSnapshot,
    left: VecDeque<(ShardId, Range)>,
    batches: Vec<(ShardId, Batch)>,
}

impl Backup {
    pub fn new(before: Promises, image: &[u8]) -> Self {
        let snapshot: ClusterSnapshot =
            decode(&Bytes::copy_from_slice(image)).expect("it fits one page");
        let shards = (0..).map(ShardId).zip(&snapshot.shards);
        let left =
            shards.flat_map(|(id, shard)| shard.ranges.iter().map(move |range| (id, *range)));
        Self { before, left: left.collect(), snapshot, batches: Vec::new() }
    }

    /// What to read next.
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
        let snapshot = self.snapshot;
        let shards = snapshot.shards.len() as u16;
        let superblock = Superblock::new(
            1,
            vec![1],
            Phase::Bootstrapped(Identity { cluster_id: 1, shards, spreads_leaders: true }),
        );
        let mut node = Node::blank(superblock);
        let options = node.options(&mut world.rng).log(OnDamage::Refuse);
        let written = block_on(async {
            for (id, group) in
                (0..).map(ShardId).zip(groups(shards).cycle().skip(1).take(usize::from(shards) + 1))
            {
                let (log, _) =
                    Log::open(Rc::new(node.disk(group, &mut world.rng)), options).await?;
                let mut pack = log.pack();
                for (_, batch) in self.batches.iter().filter(|(shard, _)| *shard == id) {
                    pack.add(batch).await?;
                }
                match snapshot.shards.get(usize::from(id.0)) {
                    Some(shard) => {
                        restore_log::<ShardState>(&log, shard, pack.finish().await?).await?
                    }
                    None => restore_log::<Catalog>(&log, &snapshot.catalog, log.no_packs()).await?,
                }
            }
            Ok::<_, mortarmq_storage::Error>(())
        });
        written.expect("a new disk is sound");
        if !world.oracle.is_ruined {
            let (catalog, states) = (
                Catalog::decode(&snapshot.catalog.state),
                snapshot.shards.iter().map(|shard| ShardState::decode(&shard.state)),
            );
            let states: Vec<_> = states.flatten().collect();
            let serial = |id| {
                catalog
                    .as_ref()
                    .and_then(|catalog| catalog.queues.get(&id))
                    .map_or(0, |queues| queues.last_serial)
            };
            assert!(
                (0..).zip(&states).all(|(id, state)| state.serial == serial(ShardId(id))),
                "a shard and the catalog differ"
            );
            world.oracle.check_snapshot(&self.before, &states);
        }
        let mut network = Network::default();
        let starts = (0..200).any(|step| {
            node.step(world.ms + step * STEP_MS, &Default::default(), &mut network, &mut world.rng)
                .expect("a restored node opens");
            node.health.is_writable && node.health.tier.takes_writes()
        });
        assert!(
            starts && node.health.leader_epoch > TERM_MARGIN,
            "a restored node is {:?}",
            node.health
        );
        assert!(
            world.oracle.is_stored(&mut [node], false) || world.oracle.is_ruined,
            "a restored node lacks messages"
        );
        world.count("backup restored");
    }
}
