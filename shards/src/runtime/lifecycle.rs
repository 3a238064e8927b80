//! Runs the lifecycle commands that create, open, rest or delete a shard's replica.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::core::Core;
use super::error::NodeError;
use super::peers::{self, LinkKind};
use super::replica_slot::ReplicaSlot;
use super::timer::sleep;
use crate::cluster::Members;
use crate::messages::ControllerMessage;
use crate::messages::internal::{Envelope, LifecycleCommand};
use crate::model::{GroupName, Policy, ShardId};
use crate::replication::Replica;
use crate::shard::{ReplicatedShard, Shard};

impl Core {
    pub(super) fn replica_slot(&self, shard: ShardId) -> Rc<ReplicaSlot> {
        let new = || {
            let replica_slot = Rc::<ReplicaSlot>::default();
            self.spawn(self.clone().run_commands(shard, replica_slot.clone()));
            replica_slot
        };
        self.0.replica_slots.borrow_mut().entry(shard).or_insert_with(new).clone()
    }

    async fn run_commands(
        self,
        shard: ShardId,
        replica_slot: Rc<ReplicaSlot>,
    ) -> Result<(), NodeError> {
        // A new task may run at once, while `replica_slots` is still borrowed.
        futures_lite::future::yield_now().await;
        loop {
            for command in replica_slot.commands.take().await {
                match command {
                    LifecycleCommand::Open(members) => {
                        self.run_replica(shard, &replica_slot, members).await?
                    }
                    LifecycleCommand::Found(voters) => self.found(shard, voters).await?,
                    LifecycleCommand::Rest => {}
                    LifecycleCommand::Delete
                        if self.0.shared.data_dir.discard(GroupName::Shard(shard))? =>
                    {
                        tracing::info!(
                            shard = shard.0,
                            "deleted this node's copy of a shard, which has moved"
                        );
                    }
                    LifecycleCommand::Delete => {}
                }
            }
        }
    }

    async fn run_replica(
        &self,
        shard: ShardId,
        replica_slot: &ReplicaSlot,
        members: Arc<Members>,
    ) -> Result<(), NodeError> {
        let (group, settings, shards) =
            (GroupName::Shard(shard), &self.0.shared.settings, self.shard_count());
        let (disk, cpu) = (self.disk(group)?, settings.cores[usize::from(self.index())]);
        let options =
            crate::replication::ReplicaOptions { members, ..self.replica_options(group, shards) };
        let driver =
            ReplicatedShard::open(disk.clone(), options, (shard, shards), settings.policy, cpu)
                .await?;
        peers::dial_all(self, LinkKind::Group(group));
        replica_slot.task.run(self, &driver.into()).await?;
        // Wait for its background work, which must not touch the next log in the same directory.
        while Rc::strong_count(&disk) > 1 {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Creates the log of a new shard. Any existing directory is from an earlier try, and has never
    /// run.
    async fn found(&self, shard: ShardId, voters: BTreeSet<u64>) -> Result<(), NodeError> {
        let group = GroupName::Shard(shard);
        self.0.shared.data_dir.discard(group)?;
        let (options, mut state) =
            (self.replica_options(group, shard.0 + 1), Shard::new(shard, Policy::default(), 0, 0));
        Replica::found(self.disk(group)?, &options, voters, &mut state).await?;
        self.route(Envelope::Controller(ControllerMessage::Bootstrapped(shard)));
        Ok(())
    }
}
