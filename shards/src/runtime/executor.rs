//! The life of one executor: opening its shards, serving, and stopping.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use mortarmq_storage::disk::{BLOCK_BYTES, DirectDisk};

use super::bootstrap;
use super::core::{Core, Parcel, RpcServerTask};
use super::error::NodeError;
use super::peers::{self, LinkKind, Links};
use super::random::random;
use super::timer::sleep;
use crate::cluster::{DiskLimits, NodeOptions};
use crate::controller::Controller;
use crate::messages::ControllerMessage;
use crate::messages::internal::Envelope;
use crate::model::GroupName;
use crate::replication::ReplicaOptions;
use crate::rpc::RpcServer;
use crate::stored::superblock::NodeFate;

/// How long a stopping leader goes on for the requests in flight, before it hands over.
const ANSWERING: Duration = Duration::from_millis(50);
const CATALOG_SEGMENT_BYTES: u64 = 256 << 10;
/// A shard's share of a small disk holds at least this many segments, if they are of 256 KiB.
const SEGMENTS_MIN: u64 = 16;
/// The start of 2026, before which no log was written, in minutes of Unix time.
const MINUTE_ZERO: u64 = 29_453_760;

impl Core {
    /// Runs for as long as the process does.
    pub(super) async fn run(self, frontend: impl Future<Output = ()> + 'static) {
        let core = self.clone();
        let serve = async move {
            frontend.await;
            core.post(core.0.shared.admin, Parcel::Drained);
        };
        glommio::spawn_local(serve).detach();
        let core = self.clone();
        self.spawn(async move { Ok(core.0.rpc_client.run(&core, &core.0.router).await?) });
        if self.is_admin() {
            self.spawn(self.clone().run_controller());
            let core = self.clone();
            self.spawn(async move {
                core.0.shared.stop_requested().await;
                core.broadcast(|| Parcel::Stopping);
                // Clients that are slow to take their answers must not keep the others waiting.
                sleep(ANSWERING).await;
                core.route(Envelope::Controller(ControllerMessage::HandOver));
                Ok(())
            });
        }
        let mut drained = 0;
        loop {
            for parcel in self.0.control.take().await {
                match parcel {
                    Parcel::Peer(group, preamble, stream) => {
                        peers::answer(&self, group, preamble, stream)
                    }
                    Parcel::Stopping => self.0.stopping.push(()),
                    Parcel::Members => peers::dial_all(&self, LinkKind::Message(self.index())),
                    Parcel::Drained => drained += 1,
                    _ => unreachable!("other parcels go straight to their receivers"),
                }
            }
            if drained == self.executors() && self.0.shared.controller_is_open() {
                self.route(Envelope::Controller(ControllerMessage::Stop));
            } else if drained == self.executors() {
                self.0.shared.end(Ok(()));
            }
        }
    }

    /// Starts work whose failure stops the node.
    pub(super) fn spawn(&self, work: impl Future<Output = Result<(), NodeError>> + 'static) {
        let shared = self.0.shared.clone();
        glommio::spawn_local(
            async move { work.await.unwrap_or_else(|error| shared.end(Err(error))) },
        )
        .detach();
    }

    async fn run_controller(self) -> Result<(), NodeError> {
        peers::listen(&self);
        let identity = bootstrap::run(&self).await?;
        self.broadcast(|| Parcel::Members);
        glommio::spawn_local(peers::keep_in_touch(self.clone())).detach();
        let (shared, shards) = (&self.0.shared, identity.shards);
        let (policy, options) =
            (shared.settings.policy, self.replica_options(GroupName::Catalog, shards));
        let limits = DiskLimits {
            max_bytes: policy.disk_max_bytes,
            reserve_bytes: (shared.file_system_bytes / 32).min(128 << 20),
            shard_reserve_bytes: 2 * self.segment_bytes(shards),
            file_system_bytes: shared.file_system_bytes,
        };
        let disk = self.disk(GroupName::Catalog)?;
        let node_options = NodeOptions {
            configured: shared.settings.members.configured.clone(),
            own_peer: shared
                .settings
                .cluster
                .as_ref()
                .and_then(|cluster| Some(cluster.listener.local_addr().ok()?.to_string())),
            lacks_join: shared.settings.lacks_join(),
        };
        let mut controller =
            Controller::open(disk, options, shards, policy, limits, node_options).await?;
        if let Some(NodeFate::Claimed(by)) = shared.superblock().fate {
            peers::stop_writes(&self, by);
        }
        controller.advertise(identity.cluster_id, shared.settings.kafka_address.clone());
        shared.controller_open.store(true, Ordering::Release);
        peers::dial_all(&self, LinkKind::Group(GroupName::Catalog));
        self.0.controller.run(&self, &controller.into()).await?;
        shared.end(Ok(()));
        Ok(())
    }

    /// The RPC server for the peers' executors with this number. It starts on first use.
    pub(super) fn rpc_server(&self, number: u16) -> Rc<RpcServerTask> {
        if let Some(task) = self.0.rpc_servers.borrow().get(&number) {
            return task.clone();
        }
        let (core, task) =
            (self.clone(), self.0.rpc_servers.borrow_mut().entry(number).or_default().clone());
        let (running, rpc_server) =
            (task.clone(), RpcServer::new(self.0.shared.settings.node_id, number));
        self.spawn(async move { Ok(running.run(&core, &rpc_server.into()).await?) });
        task
    }

    pub(super) fn disk(&self, group: GroupName) -> Result<Rc<DirectDisk>, NodeError> {
        let path: PathBuf = self.0.shared.data_dir.create_group(group)?;
        Ok(Rc::new(DirectDisk::new(path)))
    }

    /// The links of a subject. For RPC they are the client's; a Raft group uses the same ones
    /// whichever end called.
    pub(super) fn links(&self, subject: LinkKind) -> Rc<Links> {
        match subject {
            LinkKind::Group(GroupName::Catalog) => self.0.controller.links.clone(),
            LinkKind::Group(GroupName::Shard(shard)) => self.replica_slot(shard).task.links.clone(),
            LinkKind::Message(_) => self.0.rpc_client.links.clone(),
        }
    }

    /// Space is reclaimed a segment at a time, so a small disk gets smaller ones.
    fn segment_bytes(&self, shards: u16) -> u64 {
        let (settings, file_system_bytes) =
            (&self.0.shared.settings, self.0.shared.file_system_bytes);
        let disk_bytes = settings
            .policy
            .disk_max_bytes
            .map_or(file_system_bytes, |cap| cap.min(file_system_bytes));
        let fitting = (disk_bytes / u64::from(shards) / SEGMENTS_MIN).max(256 << 10);
        settings.segment_max_bytes.min(fitting) / BLOCK_BYTES * BLOCK_BYTES
    }

    pub(super) fn replica_options(&self, group: GroupName, shards: u16) -> ReplicaOptions {
        let settings = &self.0.shared.settings;
        let (segment_bytes, cache_bytes) = match group {
            GroupName::Catalog => (CATALOG_SEGMENT_BYTES, 1 << 20),
            GroupName::Shard(_) => {
                (self.segment_bytes(shards), settings.policy.shard_bytes(shards) as usize)
            }
        };
        let superblock = self.0.shared.superblock();
        ReplicaOptions {
            node_id: settings.node_id,
            members: settings.members.of(&superblock).into(),
            segment_bytes,
            cache_bytes,
            open_files: settings.descriptors.open_files(shards),
            salvage: settings.salvage,
            // A single node's term rises by one at each start, so it stays below this count of
            // minutes.
            unused_term: (self.now().unix_ms() / 60_000).saturating_sub(MINUTE_ZERO).min(1 << 23),
            seed: random(),
            background: self.background(),
        }
    }
}
