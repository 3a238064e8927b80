//! The life of one executor: starting its tasks, serving, and stopping.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::bootstrap;
use super::core::{Core, ExecutorControl, Parcel};
use super::driver_task::drive;
use super::error::NodeError;
use super::lifecycle::{replica_options, run_commands};
use super::peers::{self, LinkKind};
use super::timer::sleep;
use crate::cluster::{DiskLimits, Identity, NodeOptions};
use crate::controller::Controller;
use crate::messages::ControllerMessage;
use crate::model::GroupName;
use crate::stored::superblock::NodeFate;

/// Runs for as long as the process does.
pub(super) async fn run(core: &Core, frontend: impl Future<Output = ()> + 'static) {
    core.spawn(async |core| {
        frontend.await;
        core.post(core.shared.admin, Parcel::Control(ExecutorControl::Drained));
    });
    core.supervise(async |core| drive(core, &core.rpc_client, &core.router).await);
    if core.is_admin() {
        core.supervise(run_controller);
        core.spawn(async |core| {
            core.shared.stop_requested().await;
            core.tell_controller(ControllerMessage::HandOver);
            if core.is_clustered() && core.shared.controller_is_open() {
                sleep(Duration::from_millis(Controller::NOTICE_MS)).await;
            }
            core.broadcast(|| Parcel::Stopping);
        });
    }
    let mut undrained = core.shared.watchdogs.len();
    loop {
        for control in core.control.take().await {
            match control {
                ExecutorControl::Answer(kind, socket) => peers::answer(core, kind, socket),
                ExecutorControl::Dial => peers::dial_all(core, LinkKind::Rpc(core.index())),
                ExecutorControl::Probe(id, node_id, address) => core.spawn(async move |core| {
                    let found = peers::probe(core, node_id, address).await;
                    core.tell_controller(ControllerMessage::Probed(id, found));
                }),
                ExecutorControl::NewSlot(shard) => {
                    core.supervise(async move |core| run_commands(core, shard).await)
                }
                ExecutorControl::Drained if undrained > 1 => undrained -= 1,
                ExecutorControl::Drained if core.shared.controller_is_open() => {
                    core.tell_controller(ControllerMessage::Stop)
                }
                ExecutorControl::Drained => core.shared.end_cleanly(),
            }
        }
    }
}

async fn run_controller(core: &Core) -> Result<(), NodeError> {
    let (shared, settings) = (&core.shared, &core.shared.settings);
    core.spawn(peers::listen);
    let Identity { cluster_id, shards, .. } = bootstrap::run(core).await?;
    core.broadcast(|| Parcel::Control(ExecutorControl::Dial));
    core.spawn(peers::keep_in_touch);
    let limits = DiskLimits {
        max_bytes: settings.policy.disk_max_bytes,
        reserve_bytes: (shared.file_system_bytes / 32).min(128 << 20),
        shard_reserve_bytes: 2 * shared.segment_bytes(shards),
        file_system_bytes: shared.file_system_bytes,
    };
    let node_options = NodeOptions {
        configured: settings.members.configured.clone(),
        own_peer: settings.peer_address().map(|bound| bound.to_string()),
        lacks_join: settings.lacks_join(),
    };
    let disk = shared.data_dir.disk(GroupName::Catalog)?;
    let options = replica_options(core, GroupName::Catalog, shards);
    let mut controller =
        Controller::open(disk, options, shards, settings.policy, limits, node_options).await?;
    if let Some(NodeFate::Claimed(by)) = shared.superblock().fate {
        peers::stop_writes(core, by);
    }
    controller.advertise(cluster_id, settings.kafka_address.clone());
    shared.controller_open.store(true, Ordering::Release);
    peers::dial_all(core, LinkKind::Group(GroupName::Catalog));
    drive(core, &core.controller, &controller.into()).await?;
    shared.end_cleanly();
    Ok(())
}
