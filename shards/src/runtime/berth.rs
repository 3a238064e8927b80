//! The place of one shard on its executor, where a replica may run, rest or be deleted.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::driver_task::{DriverTask, Inbox};
use super::peers::{self, Subject};
use super::{Core, NodeError, sleep};
use crate::mail::internal::{ControllerMail, Custody, Envelope, ShardMail};
use crate::model::{GroupName, Members, Policy, ShardId};
use crate::replica::Replica;
use crate::shard::{ReplicatedShard, Shard};

#[derive(Default)]
pub(super) struct Berth {
    pub task: DriverTask<ShardMail>,
    orders: Inbox<Custody>,
    /// No replica is going to read its mail. Relays refuse that themselves, once they hear of the leader.
    is_vacant: Cell<bool>,
}

impl Berth {
    pub fn deliver(&self, mail: ShardMail) {
        if !self.is_vacant.get() {
            self.task.inbox.push(mail);
        }
    }

    pub fn order(&self, custody: Custody) {
        self.is_vacant.set(matches!(custody, Custody::Rest | Custody::Delete));
        if self.is_vacant.get() {
            self.task.inbox.clear();
            self.task.links.arrivals.clear();
        }
        self.orders.push(custody);
    }
}

impl Core {
    pub(super) fn berth(&self, shard: ShardId) -> Rc<Berth> {
        let new = || {
            let berth = Rc::<Berth>::default();
            self.spawn(self.clone().keep(shard, berth.clone()));
            berth
        };
        self.0.berths.borrow_mut().entry(shard).or_insert_with(new).clone()
    }

    async fn keep(self, shard: ShardId, berth: Rc<Berth>) -> Result<(), NodeError> {
        // A new task may run at once, while the berths are still borrowed.
        futures_lite::future::yield_now().await;
        loop {
            for custody in berth.orders.take().await {
                match custody {
                    Custody::Open(members) => self.run_replica(shard, &berth, members).await?,
                    Custody::Found(voters) => self.found(shard, voters).await?,
                    Custody::Rest => {}
                    Custody::Delete
                        if self.0.shared.data_dir.discard(GroupName::Shard(shard))? =>
                    {
                        tracing::info!(
                            shard = shard.0,
                            "deleted this node's copy of a shard, which has moved"
                        );
                    }
                    Custody::Delete => {}
                }
            }
        }
    }

    async fn run_replica(
        &self,
        shard: ShardId,
        berth: &Berth,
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
        berth.task.run(self, driver).await?;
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
        self.route(Envelope::Controller(ControllerMail::Founded(shard)));
        Ok(())
    }
}
