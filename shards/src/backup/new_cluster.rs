//! Makes the logs of a new one-node cluster, from a surviving node's logs or from a backup.
//!
//! The last terms and ids that the old cluster used are unknown, so both jump ahead to avoid reuse.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::{HardState, Log, OnDamage, Packs, Recovered, Result};

use super::manifest::LogSnapshot;
use crate::catalog::Catalog;
use crate::cluster::{Identity, Phase};
use crate::model::{GroupName, Policy};
use crate::replication::{Machine, ReplicaOptions, open_or_set_aside, replay, unknown_state};
use crate::shard::{Shard, ShardState};
use crate::stored::superblock::Superblock;

/// How far terms jump, and with them every epoch and the ids of deliveries and members.
pub const TERM_MARGIN: u64 = 16_384;
/// How many ids of topics and of groups are skipped.
const ID_MARGIN: u64 = 1024;

/// Keeps every entry of a node's logs, committed or not.
pub async fn force(
    disks: BTreeMap<GroupName, Rc<dyn Disk>>,
    options: &ReplicaOptions,
) -> Result<()> {
    // The catalog comes first. A shard's log that is lost is taken to have had the catalog's term.
    let mut catalog_term = None;
    for (group, disk) in disks {
        let (log, recovered) = open_or_set_aside(&disk, options.log(OnDamage::Skip)).await?;
        let state = match group {
            GroupName::Catalog => keep_all(Catalog::default(), &recovered, &log),
            GroupName::Shard(id) => {
                keep_all(Shard::new(id, Policy::default(), 0), &recovered, &log)
            }
        }?;
        drop(log.take_fetched());
        let term = recovered.hard_state.term;
        bootstrap(group, &log, &state, term.max(*catalog_term.get_or_insert(term))).await?;
    }
    Ok(())
}

/// Returns the state after a log's last entry, and tells the operator what is lost.
fn keep_all(mut machine: impl Machine, recovered: &Recovered, log: &Log) -> Result<Bytes> {
    replay(&mut machine, recovered, log)?;
    for damage in &recovered.damage {
        tracing::error!("corrupt: {damage}; keeping what surrounds it");
    }
    let log = log.disk().path("");
    let last = recovered.entries.last().map_or(recovered.applied, |entry| entry.index);
    if last == 0 {
        tracing::error!(log, "this node lacks this log, so all that it held is lost");
    } else if recovered.hard_state.rejoining {
        tracing::error!(log, last, "this node had not caught up, so the rest of this log is lost");
    } else {
        tracing::warn!(log, last, "kept this log; later entries on other nodes are lost");
    }
    Ok(machine.save())
}

/// Completes a new log, whose batches are in `packs`.
pub async fn restore(group: GroupName, log: &Log, from: &LogSnapshot, packs: Packs) -> Result<()> {
    log.install(from.index, from.term, &from.ranges, packs, HardState::default());
    bootstrap(group, log, &from.state, from.term).await
}

/// A restored node is node 1.
pub fn restored_superblock(cluster_id: u64, shards: u16) -> Superblock {
    let identity = Identity { cluster_id, shards, spreads_leaders: true };
    Superblock::new(1, vec![1], Phase::Bootstrapped(identity))
}

/// Saves an applied state as that of a new cluster, whose terms start well after `term`.
async fn bootstrap(group: GroupName, log: &Log, state: &[u8], term: u64) -> Result<()> {
    let reset = match group {
        GroupName::Catalog => Catalog::decode(state).map(|catalog| (reset_catalog(catalog), 0)),
        GroupName::Shard(_) => ShardState::decode(state).map(|mut shard| {
            shard.configuration = None;
            (shard.encode(), shard.leader_epoch)
        }),
    };
    let (state, leader_epoch) = reset.ok_or_else(|| unknown_state(log))?;
    // A node that joins must not be fed the entries that named the old members.
    log.forget_entries();
    let term = term.max(leader_epoch) + TERM_MARGIN;
    log.set_hard_state(HardState { term, ..HardState::default() });
    log.checkpoint(state).await
}

/// Forgets the old members, and skips ids.
fn reset_catalog(mut catalog: Catalog) -> Bytes {
    (catalog.members, catalog.configuration) = (None, None);
    // A lost catalog must stay in its initial state. The ids are then recovered from the shards.
    if catalog.last_dlq.0.0 > 0 {
        let wire_id = catalog.free_wire_ids().take(ID_MARGIN as usize).last();
        catalog.last_dlq.0.0 += 2 * ID_MARGIN;
        catalog.last_dlq.1 = wire_id.map_or(catalog.last_dlq.1, |id| id + 1);
        catalog.last_group.0 += ID_MARGIN;
    }
    catalog.encode()
}
