//! Makes or opens a replica's log, and decides what to do about damage found there.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::{
    Damage, Entry, Error, HardState, Log, OnDamage, Options, Recovered, Result,
};

use super::machine::{Machine, replay, restore};
use super::options::{ReplicaOptions, SALVAGE_TERMS};
use super::voters::Configuration;

/// Makes a log when the cluster is bootstrapped. Afterwards, a missing log is a lost one.
pub async fn create_log(disk: Rc<dyn Disk>, options: &ReplicaOptions) -> Result<()> {
    let (log, recovered) = Log::open(disk, options.log(OnDamage::Refuse)).await?;
    log.checkpoint(recovered.state).await
}

/// Makes the log of a shard that a running cluster adds. Each of its first voters writes the same
/// first entry, which names them all.
pub async fn found_log(
    disk: Rc<dyn Disk>,
    options: &ReplicaOptions,
    voters: BTreeSet<u64>,
    machine: &mut impl Machine,
) -> Result<()> {
    let (log, _) = Log::open(disk, options.log(OnDamage::Refuse)).await?;
    let payload = Configuration { voters, ..Configuration::default() }.payload();
    let entry = Entry { index: 1, term: 1, payload };
    log.append(vec![entry.clone()], HardState { term: 1, commit: 1, ..HardState::default() });
    std::future::poll_fn(|context| match log.poll_durable(context) {
        Ok(0) => Poll::Pending,
        done => Poll::Ready(done),
    })
    .await?;
    log.apply(entry.index);
    machine.apply(&entry, &log, false)?;
    log.checkpoint(machine.save()).await
}

async fn is_blank(disk: &dyn Disk) -> Result<bool> {
    let names = disk.list().await?;
    Ok(!names.iter().any(|name| name.starts_with("checkpoint") || name.ends_with(".seg")))
}

/// Opens a log. One that has lost every checkpoint is set aside, and a new one started.
pub async fn open_or_set_aside(disk: &Rc<dyn Disk>, options: Options) -> Result<(Log, Recovered)> {
    match Log::open(disk.clone(), options).await {
        Err(Error::Corrupt(damage)) => {
            tracing::error!("corrupt: {damage}; setting that log's files aside, and starting anew");
            Log::set_aside(&**disk).await?;
            Log::open(disk.clone(), options).await
        }
        opened => opened,
    }
}

/// With no peer to turn to, lost entries stop the node until the operator gives them up. Also says
/// whether any were.
pub(super) async fn recover_alone(
    disk: Rc<dyn Disk>,
    options: &ReplicaOptions,
    machine: &mut impl Machine,
) -> Result<(Log, Recovered, bool)> {
    let (log, recovered) = match options.salvage {
        true => open_or_set_aside(&disk, options.log(OnDamage::Skip)).await?,
        false if is_blank(&*disk).await? => {
            return Err(Error::Corrupt(Damage { path: disk.path(""), offset: 0, items: None }));
        }
        false => Log::open(disk.clone(), options.log(OnDamage::Refuse)).await?,
    };
    let is_lost = !recovered.checkpointed && recovered.hard_state.term == 0;
    if !is_lost && recovered.damage.iter().all(|damage| damage.items.is_some()) {
        restore(machine, &recovered.state, &log)?;
        return Ok((log, recovered, false));
    }
    replay(machine, &recovered, &log)?;
    if is_lost {
        tracing::error!(log = disk.path(""), "salvaged: this log is lost, with all that it held");
    }
    for damage in &recovered.damage {
        tracing::error!("corrupt: {damage}; keeping what surrounds it");
    }
    // The lost entries may have opened terms, and ids from those must not be given out again.
    let term =
        if is_lost { options.unused_term } else { recovered.hard_state.term + SALVAGE_TERMS };
    log.set_hard_state(HardState { term, vote: 0, commit: 0, rejoining: false });
    log.checkpoint(machine.save()).await?;
    drop(log);
    let (log, reopened) = Log::open(disk, options.log(OnDamage::Refuse)).await?;
    Ok((log, Recovered { damage: recovered.damage, ..reopened }, true))
}

/// Nothing that is damaged is given up here: it may be the last trace of something acknowledged.
pub(super) async fn recover_among_peers(
    disk: Rc<dyn Disk>,
    options: &ReplicaOptions,
    machine: &mut impl Machine,
) -> Result<(Log, Recovered)> {
    let (mut log, mut recovered) = open_or_set_aside(&disk, options.log(OnDamage::Keep)).await?;
    // A bootstrapped log has a checkpoint, and any other gets one before it is used.
    let is_new = !recovered.checkpointed && recovered.hard_state.term == 0;
    if is_new {
        recovered.hard_state.rejoining = true;
        log.set_hard_state(recovered.hard_state);
        log.checkpoint(Bytes::new()).await?;
    }
    // Without its checkpoints, it cannot know of a snapshot that it has acknowledged.
    if (recovered.hard_state.rejoining && options.salvage) || !(recovered.checkpointed || is_new) {
        drop(log);
        (log, recovered) = Log::open(disk, options.log(OnDamage::Distrust)).await?;
    }
    restore(machine, &recovered.state, &log)?;
    // Any other damage is in entries that are superseded.
    let damage = std::mem::take(&mut recovered.damage);
    if recovered.remains.is_some() {
        for damage in damage {
            tracing::error!("corrupt: {damage}, or its write never finished; asking the peers");
        }
        for entry in std::mem::take(&mut recovered.entries) {
            log.apply(entry.index);
            machine.apply(&entry, &log, false)?;
            recovered.terms.push(entry.index, entry.term);
            recovered.applied = entry.index;
        }
    }
    Ok((log, recovered))
}
