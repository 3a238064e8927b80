//! The place of one shard on its executor, where a replica may run, rest or be deleted.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::driver_task::{DriverTask, Inbox};
use super::peers::{self, Subject};
use super::{Core, NodeError, sleep};
use crate::messages::internal::{ControllerMessage, LifecycleCommand, Envelope, ShardMessage};
use crate::model::{GroupName, Members, Policy, ShardId};
use crate::replica::Replica;
use crate::shard::{ReplicatedShard, Shard};

#[derive(Default)]
pub(super) struct ReplicaSlot {
    pub task: DriverTask<ShardMessage>,
    orders: Inbox<LifecycleCommand>,
    /// No replica is going to read its mail. RPC clients refuse that themselves, once they hear of the leader.
    is_vacant: Cell<bool>,
}

impl ReplicaSlot {
    pub fn deliver(&self, message: ShardMessage) {
        if !self.is_vacant.get() {
            self.task.inbox.push(message);
        }
    }

    pub fn order(&self, lifecycle_command: LifecycleCommand) {
        self.is_vacant.set(matches!(lifecycle_command, LifecycleCommand::Rest | LifecycleCommand::Delete));
        if self.is_vacant.get() {
            self.task.inbox.clear();
            self.task.links.arrivals.clear();
        }
        self.orders.push(lifecycle_command);
    }
}

impl Core {
    pub(super) fn replica_slot(&self, shard: ShardId) -> Rc<ReplicaSlot> {
        let new = || {
            let replica_slot = Rc::<ReplicaSlot>::default();
            self.spawn(self.clone().keep(shard, replica_slot.clone()));
            replica_slot
        };
        self.0.replica_slots.borrow_mut().entry(shard).or_insert_with(new).clone()
    }

    async fn keep(self, shard: ShardId, replica_slot: Rc<ReplicaSlot>) -> Result<(), NodeError> {
        // A new task may run at once, while the berths are still borrowed.
        futures_lite::future::yield_now().await;
        loop {
            for lifecycle_command in replica_slot.orders.take().await {
                match lifecycle_command {
                    LifecycleCommand::Open(members) => self.run_replica(shard, &replica_slot, members).await?,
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
            crate::replica::ReplicaOptions { members, ..self.replica_options(group, shards) };
        let driver =
            ReplicatedShard::open(disk.clone(), options, (shard, shards), settings.policy, cpu)
                .await?;
        peers::dial_all(self, Subject::Group(group));
        replica_slot.task.run(self, driver).await?;
        // Its slow work must not meet the next log in the same directory.
        while Rc::strong_count(&disk) > 1 {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Anything that is there is from an earlier try, and has never run.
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
