//! What the unit tests of the controller's parts share.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};

use futures_lite::future::block_on;
use mortarmq_storage::disk::SimDisk;

use super::agent::Agent;
use crate::catalog::CatalogLog;
use crate::cluster::{CatalogStatus, DiskLimits, Member, Members, NodeOptions, Role};
use crate::messages::ShardStatus;
use crate::model::{GroupName, Now};
use crate::replication::{Background, ReplicaOptions, create_log};

/// A shard that leads, with nothing wrong.
pub const WELL: ShardStatus = ShardStatus {
    role: Role::Leader,
    serving: Some(1),
    took_over: false,
    stands_in: false,
    applied: 0,
    serial: 0,
    timeline: 0,
    current: true,
    rejoining: false,
    lagging: false,
    stalled: false,
    lacks_room: false,
    reclaiming: false,
    repairing: false,
    busy: false,
    held_bytes: 0,
    disk_bytes: 0,
    disk_free_bytes: 1 << 40,
};

/// A catalog that node 1 leads, with nothing wrong.
pub const LEADING: CatalogStatus = CatalogStatus {
    term: 1,
    leader_id: Some(1),
    leading: true,
    took_over: false,
    current: true,
    rejoining: false,
    lagging: false,
    stalled: false,
    alone: false,
    withheld: false,
    applied: 1,
    disk_bytes: 0,
};

/// So many nodes that each hold one shard.
fn members(count: u64) -> Arc<Members> {
    let nodes = (1..=count).map(|id| (id, Member::default())).collect();
    Members { nodes, ..Members::default() }.completed(1).into_owned().into()
}

/// The agent of node 1, among so many.
pub fn agent(nodes: u64) -> Agent {
    let limits = DiskLimits {
        max_bytes: None,
        reserve_bytes: 0,
        shard_reserve_bytes: 0,
        file_system_bytes: 1 << 40,
    };
    Agent::new(1, members(nodes), 1, limits, NodeOptions::default())
}

/// The empty catalog of a single node, which leads it.
pub fn log() -> CatalogLog {
    let options = ReplicaOptions {
        node_id: 1,
        members: members(1),
        segment_bytes: 1 << 16,
        share_bytes: 64 << 20,
        open_files: 4,
        salvage: false,
        unused_term: 100,
        seed: 0,
        background: Background::inline(),
    };
    let disk = Rc::new(SimDisk::new(0));
    block_on(create_log(disk.clone(), &options)).unwrap();
    let mut log = block_on(CatalogLog::open(disk, options.of_group(GroupName::Catalog))).unwrap();
    settle(&mut log);
    log
}

/// Commits what has been proposed.
pub fn settle(log: &mut CatalogLog) {
    let is_idle = (0..1000).any(|_| {
        log.tick(Now::default());
        log.poll(&mut Context::from_waker(Waker::noop()), Now::default()).unwrap();
        log.is_idle()
    });
    assert!(is_idle);
}
