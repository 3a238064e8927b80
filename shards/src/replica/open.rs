//! Starting a replica from its directory, and what it does about damage found there.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::{Ballot, Damage, Entry, Error, Log, Options, Recovered, Result, Terms};
use raft::eraftpb::{ConfState, HardState};
use raft::{Config, RaftState, RawNode};

use super::election::{ELECTION_TICKS, HEARTBEAT_TICKS};
use super::{Ambition, Machine, Rejoin, Replica, Store, Transfers, Upkeep};
use crate::latency::Estimator;
use crate::tasks::Background;
use crate::time::Now;

/// How to run a replica.
#[derive(Clone)]
pub struct ReplicaOptions {
    /// This node.
    pub node_id: u64,
    /// All the nodes, in order.
    pub voters: Vec<u64>,
    /// The size of the log's segments.
    pub segment_bytes: u64,
    /// The budget for applied entries that a follower still needs.
    pub cache_bytes: usize,
    /// A single node may give up entries that it cannot read.
    pub salvage: bool,
    /// A random number, different at each start.
    pub seed: u64,
    /// Where slow work goes.
    pub background: Background,
}

impl ReplicaOptions {
    fn log(&self, salvage: bool) -> Options {
        Options { segment_bytes: self.segment_bytes, salt: self.seed, salvage, read_only: false }
    }
}

impl Replica {
    /// Makes the log of a founding member. Afterwards, finding no log means that it was lost.
    pub async fn found(disk: Rc<dyn Disk>, options: &ReplicaOptions) -> Result<()> {
        let (log, recovered) = Log::open(disk, options.log(false)).await?;
        log.checkpoint(recovered.state).await
    }

    /// Recovers a replica, and restores `machine` to its checkpoint.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: ReplicaOptions,
        machine: &mut impl Machine,
    ) -> Result<Self> {
        let (log, recovered) = if options.voters.len() > 1 {
            recover_among_peers(disk, &options, machine).await?
        } else {
            recover_alone(disk, &options, machine).await?
        };
        let Recovered { applied, terms, ballot, entries, damage, stale_copy, .. } = recovered;
        let last = entries.last().map_or(applied, |entry| entry.index);
        let mut replica = Self {
            node: raft_node(&options, &log, ballot, terms, applied, entries),
            unsynced: VecDeque::new(),
            applied,
            suspect_through: if damage.is_empty() { 0 } else { last },
            current_at: last,
            rejoin: ballot.rejoining.then(|| Rejoin::new(options.seed)),
            followers: BTreeMap::new(),
            leader_term: 0,
            ambition: Ambition::Any,
            ticks: 0,
            upkeep: Upkeep::new(ballot, stale_copy),
            transfers: Transfers::default(),
            now: Now::default(),
            outbox: Vec::new(),
            sync_latency: Estimator::default(),
            log,
            options,
        };
        damage.into_iter().for_each(|damage| replica.damaged(damage));
        if replica.options.voters.len() == 1 {
            replica.campaign();
        }
        Ok(replica)
    }
}

async fn is_blank(disk: &dyn Disk) -> Result<bool> {
    Ok(!disk
        .list()
        .await?
        .iter()
        .any(|name| name.starts_with("checkpoint") || name.ends_with(".seg")))
}

/// With no peer to turn to, lost entries stop the node until the operator gives them up.
async fn recover_alone(
    disk: Rc<dyn Disk>,
    options: &ReplicaOptions,
    machine: &mut impl Machine,
) -> Result<(Log, Recovered)> {
    if is_blank(&*disk).await? && !options.salvage {
        return Err(Error::Corrupt(Damage { path: disk.path(""), offset: 0, items: None }));
    }
    let (log, recovered) = Log::open(disk.clone(), options.log(options.salvage)).await?;
    machine.restore(&recovered.state);
    if recovered.damage.iter().all(|damage| damage.items.is_some()) {
        return Ok((log, recovered));
    }
    for damage in &recovered.damage {
        tracing::error!("corrupt: {damage}; salvaging what surrounds it");
    }
    for entry in &recovered.entries {
        log.apply(entry.index);
        machine.apply(entry, &log, true);
    }
    // The lost entries may have opened a term, and ids from it must not be given out again.
    log.set_ballot(Ballot {
        term: recovered.ballot.term + 1,
        vote: 0,
        commit: 0,
        rejoining: false,
    });
    log.checkpoint(machine.save()).await?;
    drop(log);
    Log::open(disk, options.log(false)).await
}

/// Whatever is lost or damaged after the checkpoint comes back from the leader, as to a blank node.
async fn recover_among_peers(
    disk: Rc<dyn Disk>,
    options: &ReplicaOptions,
    machine: &mut impl Machine,
) -> Result<(Log, Recovered)> {
    let opened = match is_blank(&*disk).await? {
        true => None,
        false => match Log::open(disk.clone(), options.log(true)).await {
            Err(Error::Corrupt(damage)) => {
                tracing::error!("corrupt: {damage}; fetching the whole log from the leader");
                None
            }
            opened => Some(opened?),
        },
    };
    let (log, mut recovered) = match opened {
        Some(opened) => opened,
        None => {
            Log::erase(&*disk).await?;
            Log::open(disk, options.log(true)).await?
        }
    };
    machine.restore(&recovered.state);
    // A founder's log has a checkpoint, and any other gets one before it is used.
    if !recovered.damage.is_empty() || !recovered.checkpointed {
        for damage in recovered.damage.drain(..) {
            tracing::error!("corrupt: {damage}; fetching what follows from the leader");
        }
        recovered.entries.clear();
        recovered.ballot =
            Ballot { rejoining: true, commit: recovered.applied, ..recovered.ballot };
        log.forget_unapplied();
        log.set_ballot(recovered.ballot);
        log.checkpoint(Bytes::clone(&recovered.state)).await?;
    }
    Ok((log, recovered))
}

pub(super) fn raft_node(
    options: &ReplicaOptions,
    log: &Log,
    ballot: Ballot,
    terms: Terms,
    applied: u64,
    entries: Vec<Entry>,
) -> RawNode<Store> {
    let last = entries.last().map_or(applied, |entry| entry.index);
    let Ballot { term, vote, commit, .. } = ballot;
    let hard = HardState { term, vote, commit: commit.clamp(applied, last), ..Default::default() };
    let voters = ConfState { voters: options.voters.clone(), ..Default::default() };
    let mut store = Store::new(log.clone(), RaftState::new(hard, voters), terms, applied);
    entries.into_iter().for_each(|entry| store.push(entry));

    // A fixed timeout for each node splits no vote, and lets a seed replay exactly.
    let rank = options.voters.iter().take_while(|voter| **voter != options.node_id).count();
    let timeout = ELECTION_TICKS + 1 + 2 * rank;
    let config = Config {
        id: options.node_id,
        applied,
        election_tick: ELECTION_TICKS,
        min_election_tick: timeout,
        max_election_tick: timeout + 1,
        heartbeat_tick: HEARTBEAT_TICKS,
        check_quorum: true,
        pre_vote: true,
        skip_bcast_commit: true,
        max_size_per_msg: 1 << 20,
        max_inflight_msgs: 32,
        ..Config::default()
    };
    let silent = slog::Logger::root(slog::Discard, slog::o!());
    RawNode::new(&config, store, &silent).expect("the configuration is valid")
}
