//! Starting a replica from its directory, and what it does about damage found there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use mortarmq_storage::disk::Disk;
use mortarmq_storage::{
    Damage, Entry, Error, HardState, Log, OnDamage, Options, Recovered, Result, Terms,
};
use raft::eraftpb::ConfState;
use raft::{Config, RaftState, RawNode};

use super::election::{ELECTION_TICKS, HEARTBEAT_TICKS};
use super::{
    Checkpoints, ElectionPolicy, LogRepair, Machine, Rejoin, Repairs, Replica, Store, Transfers,
};
use crate::model::clock::Clock;
use crate::model::{Configuration, Estimator, GroupName, Members, Now};
use crate::replica::Background;

/// A salvage raises the term by this much, which is more than all the elections that the lost
/// entries can have recorded.
pub const SALVAGE_TERMS: u64 = 1024;

/// How to run a replica.
#[derive(Clone)]
pub struct ReplicaOptions {
    /// This node.
    pub node_id: u64,
    /// The cluster's nodes, as the superblock has them.
    pub members: Arc<Members>,
    /// The size of the log's segments.
    pub segment_bytes: u64,
    /// The budget for applied entries that a follower still needs.
    pub cache_bytes: usize,
    /// How many files stay open for reading.
    pub open_files: usize,
    /// Whether it may give up the entries that it can neither read nor get from a peer.
    pub salvage: bool,
    /// A term that a single node's log cannot have reached, for one that is lost altogether.
    pub unused_term: u64,
    /// A random number, different at each start.
    pub seed: u64,
    /// Where slow work goes.
    pub background: Background,
}

impl ReplicaOptions {
    /// Narrows a node's options to those of one Raft group.
    pub fn of_group(self, group: GroupName) -> Self {
        Self { members: Arc::new(self.members.of_group(group)), ..self }
    }

    pub fn log(&self, on_damage: OnDamage) -> Options {
        let Self { segment_bytes, seed: salt, open_files, .. } = *self;
        Options { segment_bytes, salt, on_damage, open_files, read_only: false }
    }
}

impl Replica {
    /// Makes a log when the cluster is bootstrapped. Afterwards, a missing log is a lost one.
    pub async fn create(disk: Rc<dyn Disk>, options: &ReplicaOptions) -> Result<()> {
        let (log, recovered) = Log::open(disk, options.log(OnDamage::Refuse)).await?;
        log.checkpoint(recovered.state).await
    }

    /// Makes the log of a shard that a running cluster adds. Each of its first voters writes the
    /// same first entry, which names them all.
    pub async fn found(
        disk: Rc<dyn Disk>,
        options: &ReplicaOptions,
        voters: BTreeSet<u64>,
        machine: &mut impl Machine,
    ) -> Result<()> {
        let (log, _) = Log::open(disk, options.log(OnDamage::Refuse)).await?;
        let entry = Entry {
            index: 1,
            term: 1,
            payload: Configuration { voters, ..Configuration::default() }.payload(),
        };
        log.append(vec![entry.clone()], HardState { term: 1, commit: 1, ..HardState::default() });
        while log.pending_appends() > 0 {
            std::future::poll_fn(|context| match log.poll_durable(context) {
                Ok(0) => Poll::Pending,
                done => Poll::Ready(done),
            })
            .await?;
        }
        log.apply(entry.index);
        machine.apply(&entry, &log, false)?;
        log.checkpoint(machine.save()).await
    }

    /// Recovers a replica, and restores `machine` to its checkpoint.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: ReplicaOptions,
        machine: &mut impl Machine,
    ) -> Result<Self> {
        let (log, mut recovered, salvaged) = if options.members.nodes.len() > 1 {
            let (log, recovered) = recover_among_peers(disk, &options, machine).await?;
            (log, recovered, false)
        } else {
            recover_alone(disk, &options, machine).await?
        };
        let log_repair = recovered
            .remains
            .take()
            .map(|remains| LogRepair::new(remains, recovered.hard_state, options.seed));
        let Recovered { applied, terms, hard_state, entries, damage, stale_copy, .. } = recovered;
        let last = entries.last().map_or(applied, |entry| entry.index);
        let configuration = options.configuration(machine);
        let mut replica = Self {
            node: raft_node(&options, &configuration, &log, hard_state, terms, applied, entries),
            unsynced: VecDeque::new(),
            applied,
            suspect_through: if damage.is_empty() { 0 } else { last },
            current_at: last,
            rejoin: hard_state.rejoining.then(|| Rejoin::new(options.seed)),
            log_repair,
            salvaged,
            opened_term: hard_state.term,
            followers: BTreeMap::new(),
            leader_term: 0,
            configuration,
            reconfigured_at: Some(0),
            may_reconfigure: false,
            pace: Default::default(),
            election_policy: ElectionPolicy::Any,
            tried_successors: Vec::new(),
            ticks: 0,
            checkpoints: Checkpoints::new(hard_state, stale_copy),
            transfers: Transfers::new(options.seed),
            repairs: Repairs::default(),
            fetches: Vec::new(),
            pinned: BTreeMap::new(),
            heard: BTreeSet::new(),
            now: Now::default(),
            clock: Clock::default(),
            outbox: Vec::new(),
            sync_latency: Estimator::default(),
            log,
            options,
        };
        damage.into_iter().for_each(|damage| replica.damaged(damage));
        replica.report_missing(machine);
        if replica.configuration.voters.len() == 1 && replica.may_stand() {
            replica.campaign();
        }
        Ok(replica)
    }

    /// Reports the messages that no file holds, without waiting for a read to meet them.
    pub(super) fn report_missing(&mut self, machine: &impl Machine) {
        for damage in self.log.missing() {
            if damage.items.is_some_and(|items| machine.misses(&items)) {
                self.damaged(damage);
            }
        }
    }
}

pub fn restore(machine: &mut impl Machine, state: &[u8], log: &Log) -> Result<()> {
    let unknown = || Error::Unknown { path: log.disk().path(""), what: "a state".to_owned() };
    machine.restore(state).ok_or_else(unknown)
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
async fn recover_alone(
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
    restore(machine, &recovered.state, &log)?;
    let is_lost = !recovered.checkpointed && recovered.hard_state.term == 0;
    if !is_lost && recovered.damage.iter().all(|damage| damage.items.is_some()) {
        return Ok((log, recovered, false));
    }
    if is_lost {
        tracing::error!(log = disk.path(""), "salvaged: this log is lost, with all that it held");
    }
    for damage in &recovered.damage {
        tracing::error!("corrupt: {damage}; keeping what surrounds it");
    }
    for entry in &recovered.entries {
        log.apply(entry.index);
        machine.apply(entry, &log, true)?;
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
async fn recover_among_peers(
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

pub(super) fn raft_node(
    options: &ReplicaOptions,
    configuration: &Configuration,
    log: &Log,
    hard_state: HardState,
    terms: Terms,
    applied: u64,
    entries: Vec<Entry>,
) -> RawNode<Store> {
    let last = entries.last().map_or(applied, |entry| entry.index);
    let HardState { term, vote, commit, .. } = hard_state;
    let hard = raft::eraftpb::HardState {
        term,
        vote,
        commit: commit.clamp(applied, last),
        ..Default::default()
    };
    let voters = ConfState::from((
        configuration.voters.iter().copied(),
        configuration.learners.iter().copied(),
    ));
    let mut store = Store::new(log.clone(), RaftState::new(hard, voters), terms, applied);
    entries.into_iter().for_each(|entry| store.push(entry));

    let config = Config {
        id: options.node_id,
        applied,
        election_tick: ELECTION_TICKS,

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
