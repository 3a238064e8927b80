//! Runs the lifecycle commands that create, open, rest or delete a shard's replica.

use std::rc::Rc;
use std::time::Duration;

use super::core::Core;
use super::driver_task::drive;
use super::error::NodeError;
use super::peers::{self, LinkKind};
use super::random::random;
use super::timer::sleep;
use crate::messages::ControllerMessage;
use crate::messages::internal::LifecycleCommand;
use crate::model::{GroupName, Policy, ShardId};
use crate::replication::{Background, ReplicaOptions, found_log};
use crate::shard::{ReplicatedShard, Shard};

const CATALOG_SEGMENT_BYTES: u64 = 256 << 10;
const CATALOG_SHARE_BYTES: u64 = 16 << 20;
/// The start of 2026, before which no log was written, in minutes of Unix time.
const MINUTE_ZERO: u64 = 29_453_760;

pub(super) async fn run_commands(core: &Core, shard: ShardId) -> Result<(), NodeError> {
    let slot = core.replica_slot(shard);
    loop {
        for command in slot.commands.take().await {
            carry_out(core, shard, command).await?;
        }
    }
}

async fn carry_out(core: &Core, id: ShardId, command: LifecycleCommand) -> Result<(), NodeError> {
    let (data_dir, settings) = (&core.shared.data_dir, &core.shared.settings);
    let group = GroupName::Shard(id);
    match command {
        LifecycleCommand::Open(members) => {
            let (disk, shards) = (data_dir.disk(group)?, core.shared.shard_count());
            let options = ReplicaOptions { members, ..replica_options(core, group, shards) };
            let (policy, cpu) = (settings.policy, settings.cores[usize::from(core.index())]);
            let shard =
                ReplicatedShard::open(disk.clone(), options, id, policy, (cpu, core.pool.clone()))
                    .await?;
            peers::dial_all(core, LinkKind::Group(group));
            drive(core, &core.replica_slot(id).inputs, &shard.into()).await?;
            // Wait for its background work, which must not touch the next log in the directory.
            while Rc::strong_count(&disk) > 1 {
                sleep(Duration::from_millis(10)).await;
            }
        }
        LifecycleCommand::Found(voters) => {
            // Any existing directory is from an earlier try, and has never run.
            data_dir.discard(group)?;
            let options = replica_options(core, group, id.0 + 1);
            let mut state = Shard::new(id, Policy::default(), 0);
            found_log(data_dir.disk(group)?, &options, voters, &mut state).await?;
            core.tell_controller(ControllerMessage::Bootstrapped(id));
        }
        LifecycleCommand::Delete if data_dir.discard(group)? => {
            tracing::info!(shard = id.0, "deleted this node's copy of a shard, which has moved");
        }
        LifecycleCommand::Delete | LifecycleCommand::Rest => {}
    }
    Ok(())
}

pub(super) fn replica_options(core: &Core, group: GroupName, shards: u16) -> ReplicaOptions {
    let (shared, settings, queue) = (&core.shared, &core.shared.settings, core.background_queue());
    let (segment_bytes, share_bytes) = match group {
        GroupName::Catalog => (CATALOG_SEGMENT_BYTES, CATALOG_SHARE_BYTES),
        GroupName::Shard(_) => (shared.segment_bytes(shards), settings.policy.shard_bytes(shards)),
    };
    ReplicaOptions {
        node_id: settings.node_id,
        members: settings.members.of(&shared.superblock()).into(),
        segment_bytes,
        share_bytes,
        open_files: settings.descriptors.shares(shards).open_files,
        salvage: settings.salvage,
        // A single node's term rises by one at each start, so it stays below this count of minutes.
        unused_term: (shared.now().unix_ms() / 60_000).saturating_sub(MINUTE_ZERO).min(1 << 23),
        seed: random(),
        background: Background(Rc::new(move |task| {
            let task = glommio::spawn_local_into(task, queue).expect("the queue exists").detach();
            Box::pin(async { _ = task.await })
        })),
    }
}
