//! A client that takes backups amid the faults, restores each, and checks what the new node holds.

use std::collections::VecDeque;
use std::rc::Rc;

use futures_lite::future::block_on;
use mortarmq_storage::record::{Batch, batches};
use mortarmq_storage::{Log, OnDamage, Range};

use super::clients::{Client, Link};
use super::network::Network;
use super::node::{Node, groups};
use super::oracle::Promises;
use super::{STEP_MS, World};
use crate::messages::{AdminAnswer, AdminRequest, BackupRequest, ToConnection};
use crate::model::ShardId;
use crate::model::bootstrap::{Identity, Phase};
use crate::new_cluster::{TERM_MARGIN, restore_log};
use crate::state::ShardState;
use crate::state::catalog::Catalog;
use crate::stored::backup::ClusterSnapshot;
use crate::stored::decode;
use crate::stored::superblock::Superblock;

#[derive(Default)]
pub struct Archivist {
    backup: Option<Backup>,
}

#[derive(Default)]
struct Backup {
    /// What clients had been told when the backup began.
    before: Promises,
    snapshot_id: u64,
    snapshot: Option<ClusterSnapshot>,
    left: VecDeque<(ShardId, Range)>,
    batches: Vec<(ShardId, Batch)>,
}

impl Backup {
    /// Takes an answer, and returns the next request.
    fn advance(&mut self, answer: AdminAnswer) -> Option<BackupRequest> {
        match (answer, self.left.front_mut()) {
            (AdminAnswer::PinnedSnapshot(snapshot_id, _), _) => {
                self.snapshot_id = snapshot_id;
                return Some(BackupRequest::ClusterSnapshot(snapshot_id, 0));
            }
            (AdminAnswer::Bytes(records), Some((shard, range))) => {
                assert!(!records.is_empty(), "a snapshot lacks {range:?}");
                for (_, batch) in records.iter().flat_map(batches) {
                    range.first = batch.header.last() + 1;
                    self.batches.push((*shard, batch));
                }
            }
            (AdminAnswer::Bytes(page), None) => {
                let snapshot: &ClusterSnapshot =
                    self.snapshot.insert(decode(&page[0]).expect("it fits one page"));
                let shards = (0..).map(ShardId).zip(&snapshot.shards);
                self.left = shards
                    .flat_map(|(id, shard)| shard.ranges.iter().map(move |range| (id, *range)))
                    .collect();
            }
            (other, _) => panic!("a backup got {other:?}"),
        }
        self.left.retain(|(_, range)| range.count() > 0);
        self.left.front().map(|(shard, range)| {
            BackupRequest::Read(self.snapshot_id, *shard, vec![*range], 1 << 20)
        })
    }

    fn restore(self, world: &mut World) {
        let snapshot = self.snapshot.expect("it is complete");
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

impl Client for Archivist {
    fn connected(&mut self, _: &mut Link<'_>) {
        self.backup = None;
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        let (ToConnection::Answer(Ok(answer)), Some(mut backup)) = (message, self.backup.take())
        else {
            return;
        };
        match backup.advance(answer) {
            Some(request) => {
                link.ask(AdminRequest::Backup(request));
                self.backup = Some(backup);
            }
            None => {
                link.ask(AdminRequest::Backup(BackupRequest::End(backup.snapshot_id)));
                link.hang_up = true;
                backup.restore(link.world);
            }
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        if self.backup.is_none() && link.world.is_stormy() && link.world.one_in(60) {
            self.backup =
                Some(Backup { before: link.world.oracle.promises(), ..Backup::default() });
            link.ask(AdminRequest::Backup(BackupRequest::Begin));
        }
    }

    fn is_waiting(&self) -> bool {
        self.backup.is_some()
    }

    fn is_done(&self) -> bool {
        true
    }
}
