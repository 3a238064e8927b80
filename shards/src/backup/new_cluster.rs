//! Makes the logs of a new one-node cluster, from a surviving node's logs or from a backup.
//!
//! The last terms and ids that the old cluster used are unknown, so both jump ahead to avoid reuse.

use std::rc::Rc;

use mortarmq_storage::disk::Disk;
use mortarmq_storage::{HardState, Log, OnDamage, Packs, Result};

use super::manifest::LogSnapshot;
use crate::catalog::Catalog;
use crate::model::{Policy, ShardId};
use crate::replication::{Machine, ReplicaOptions, open_or_set_aside, restore};
use crate::shard::{Shard, ShardState};

/// How far terms jump, and with them every epoch and the ids of deliveries and members.
pub const TERM_MARGIN: u64 = 16_384;
/// How many ids of topics and of groups are skipped.
const ID_MARGIN: u64 = 1024;

/// A replicated state from which a new cluster can be bootstrapped.
pub trait LogState: Sized {
    fn decode(bytes: &[u8]) -> Option<Self>;
    /// Forgets the old members. Returns the state's bytes, and the last leader epoch that it has
    /// seen.
    fn reset_for_new_cluster(self) -> (bytes::Bytes, u64);
}

impl LogState for Catalog {
    fn decode(bytes: &[u8]) -> Option<Self> {
        Self::decode(bytes)
    }

    fn reset_for_new_cluster(mut self) -> (bytes::Bytes, u64) {
        (self.members, self.configuration) = (None, None);
        // A lost catalog must stay in its initial state. The ids are then recovered from the
        // shards.
        if self.last_dlq.0.0 > 0 {
            let wire_id = self.free_wire_ids().take(ID_MARGIN as usize).last();
            self.last_dlq.0.0 += 2 * ID_MARGIN;
            self.last_dlq.1 = wire_id.map_or(self.last_dlq.1, |id| id + 1);
            self.last_group.0 += ID_MARGIN;
        }
        (self.encode(), 0)
    }
}

impl LogState for ShardState {
    fn decode(bytes: &[u8]) -> Option<Self> {
        Self::decode(bytes)
    }

    fn reset_for_new_cluster(mut self) -> (bytes::Bytes, u64) {
        self.configuration = None;
        (self.encode(), self.leader_epoch)
    }
}

/// Saves an applied state as that of a new cluster, whose terms start well after `term`.
async fn bootstrap<S: LogState>(log: &Log, state: &[u8], term: u64) -> Result<()> {
    let unknown = || mortarmq_storage::Error::Unknown {
        path: log.disk().path(""),
        what: "a state".to_owned(),
    };
    let (state, leader_epoch) = S::decode(state).ok_or_else(unknown)?.reset_for_new_cluster();
    // A node that joins must not be fed the entries that named the old members.
    log.forget_entries();
    log.set_hard_state(HardState {
        term: term.max(leader_epoch) + TERM_MARGIN,
        ..HardState::default()
    });
    log.checkpoint(state).await
}

/// Keeps every entry of a node's logs, committed or not. The catalog's directory comes last.
pub async fn force(mut disks: Vec<Rc<dyn Disk>>, options: &ReplicaOptions) -> Result<()> {
    let catalog = disks.pop().expect("there is a catalog");
    let term = force_log::<Catalog>(catalog, options, &mut Catalog::default(), 0).await?;
    for (id, disk) in (0..).map(ShardId).zip(disks) {
        force_log::<ShardState>(disk, options, &mut Shard::new(id, Policy::default(), 0, 0), term)
            .await?;
    }
    Ok(())
}

/// Returns the term that the log had. If it is lost, it is taken to have been `least_term`.
async fn force_log<S: LogState>(
    disk: Rc<dyn Disk>,
    options: &ReplicaOptions,
    machine: &mut impl Machine,
    least_term: u64,
) -> Result<u64> {
    let (log, recovered) = open_or_set_aside(&disk, options.log(OnDamage::Skip)).await?;
    restore(machine, &recovered.state, &log)?;
    for entry in &recovered.entries {
        log.apply(entry.index);
        machine.apply(entry, &log, true)?;
    }
    for damage in &recovered.damage {
        tracing::error!("corrupt: {damage}; keeping what surrounds it");
    }
    let (path, last) =
        (disk.path(""), recovered.entries.last().map_or(recovered.applied, |entry| entry.index));
    match (last, recovered.hard_state.rejoining) {
        (0, _) => {
            tracing::error!(log = path, "this node lacks this log, so all that it held is lost")
        }
        (_, true) => tracing::error!(
            log = path,
            last,
            "this node had not caught up, so the rest of this log is lost"
        ),
        (_, false) => {
            tracing::warn!(log = path, last, "kept this log; later entries on other nodes are lost")
        }
    }
    drop(log.take_fetched());
    let term = recovered.hard_state.term.max(least_term);
    bootstrap::<S>(&log, &machine.save(), term).await.map(|()| term)
}

/// Completes a new log, whose batches are in `packs`.
pub async fn restore_log<S: LogState>(
    log: &Log,
    snapshot: &LogSnapshot,
    packs: Packs,
) -> Result<()> {
    log.install(snapshot.index, snapshot.term, &snapshot.ranges, packs, HardState::default());
    bootstrap::<S>(log, &snapshot.state, snapshot.term).await
}
