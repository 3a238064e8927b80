//! The replicas of shards on this node: which it runs, what they have said, and what they were
//! told.

use std::collections::BTreeSet;
use std::sync::Arc;

use self::ReplicaLife::{Deleted, Resting, Running, Stopped, Stopping};
use super::members::Members;
use crate::controller::Envelopes;
use crate::messages::internal::{Envelope, LifecycleCommand};
use crate::messages::{NodeStatus, ShardMessage, ShardStatus};
use crate::model::{GroupName, ShardId, TICK_MS};
use crate::replication::STALLED_MS;

#[derive(Debug, Default)]
pub struct Replicas {
    node_id: u64,
    /// One for each of the cluster's shards.
    all: Vec<LocalReplica>,
    /// The planned shards that have been handled, and those of them whose logs are still being
    /// created.
    ordered: BTreeSet<ShardId>,
    unmade: BTreeSet<ShardId>,
    /// Whether the members have changed, or a replica has stopped, since it last looked.
    is_stale: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum ReplicaLife {
    /// It does not run, and nothing is decided about its files.
    #[default]
    Stopped,
    Running,
    Stopping,
    /// It keeps its files, since its group may still count on it.
    Resting,
    Deleted,
}

#[derive(Debug, Default)]
pub struct LocalReplica {
    life: ReplicaLife,
    /// Its last status, however old. A replica that is still recovering has none.
    pub status: Option<ShardStatus>,
    /// The replicas that were in sync, itself included, when it last reported as a leader.
    pub in_sync: BTreeSet<u64>,
    /// Counted in ticks, so that a pause of the whole process makes no shard look silent.
    silent_ticks: u64,
    told: Option<NodeStatus>,
}

impl LocalReplica {
    /// Its status, unless it has fallen silent.
    pub fn fresh(&self) -> Option<ShardStatus> {
        self.status.filter(|_| self.silent_ticks < STALLED_MS / TICK_MS)
    }

    /// Whether it has fallen silent, or says that its disk has.
    pub fn is_stalled(&self) -> bool {
        self.status.is_some() && self.fresh().is_none_or(|status| status.stalled)
    }
}

impl Replicas {
    /// `shards` is how many the cluster had at least when the node started.
    pub fn new(node_id: u64, shards: u16) -> Self {
        let all = (0..shards).map(|_| LocalReplica::default()).collect();
        Self { node_id, all, ordered: BTreeSet::new(), unmade: BTreeSet::new(), is_stale: true }
    }

    pub fn shard_count(&self) -> u16 {
        self.all.len() as u16
    }

    pub fn running(&self) -> impl Iterator<Item = (ShardId, &LocalReplica)> + Clone {
        (0..).map(ShardId).zip(&self.all).filter(|(_, local)| local.life == Running)
    }

    pub fn statuses(&self) -> impl Iterator<Item = Option<ShardStatus>> + Clone {
        self.running().map(|(_, local)| local.status)
    }

    pub fn tick(&mut self) {
        self.all.iter_mut().for_each(|local| local.silent_ticks += 1);
    }

    pub fn on_status(&mut self, shard: ShardId, status: ShardStatus) {
        let local = &mut self.all[usize::from(shard.0)];
        (local.status, local.silent_ticks) = (Some(status), 0);
    }

    pub fn on_in_sync(&mut self, shard: ShardId, in_sync: BTreeSet<u64>) {
        self.all[usize::from(shard.0)].in_sync = in_sync;
    }

    pub fn on_stopped(&mut self, shard: ShardId) {
        (self.all[usize::from(shard.0)], self.is_stale) = (LocalReplica::default(), true);
    }

    /// The members have changed, and there are at least so many shards.
    pub fn on_members(&mut self, shards: u16) {
        self.all.resize_with(self.all.len().max(shards.into()), LocalReplica::default);
        self.is_stale = true;
    }

    /// Starts, stops and deletes replicas, to match the superblock's member list.
    pub fn follow(&mut self, members: &Arc<Members>, out: &mut Envelopes) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        for (shard, local) in (0..).map(ShardId).zip(&mut self.all) {
            let group = GroupName::Shard(shard);
            let is_configured = members.hosts(group, self.node_id);
            let assignment = members.assignments.get(group);
            let is_retired = assignment.is_some_and(|group| group.retired.contains(&self.node_id));
            let tell = |message| Envelope::Shard(shard, message);
            let order = |command| Envelope::LifecycleCommand(shard, command);
            let (life, message) = match local.life {
                Stopping => continue,
                Running if is_configured => {
                    (Running, tell(ShardMessage::Members(members.of_group(group).into())))
                }
                Running => (Stopping, tell(ShardMessage::Stop)),
                _ if is_configured => (Running, order(LifecycleCommand::Open(members.clone()))),
                Stopped if is_retired => (Resting, order(LifecycleCommand::Rest)),
                Stopped | Resting if !is_retired => (Deleted, order(LifecycleCommand::Delete)),
                _ => continue,
            };
            local.life = life;
            out.push(message);
        }
    }

    /// Makes this node's logs of the planned shards. The list must be no older than any that the
    /// node has ever acted on, or it could replace a log that has voted.
    pub fn found(&mut self, members: &Members, out: &mut Envelopes) {
        for (shard, voters) in (members.shards..).map(ShardId).zip(&members.planned) {
            if usize::from(shard.0) >= self.all.len()
                && self.ordered.insert(shard)
                && voters.contains(&self.node_id)
            {
                self.unmade.insert(shard);
                let command = LifecycleCommand::Found(voters.clone());
                out.push(Envelope::LifecycleCommand(shard, command));
            }
        }
    }

    pub fn on_bootstrapped(&mut self, shard: ShardId) {
        self.unmade.remove(&shard);
    }

    /// It has made its logs of the planned shards below this number.
    pub fn bootstrapped(&self) -> u16 {
        let after_all = self.ordered.last().map_or(0, |last| last.0 + 1);
        self.unmade.first().map_or(after_all, |first| first.0)
    }

    /// Tells a replica its node's status, if that has changed.
    pub fn tell(&mut self, shard: ShardId, node: NodeStatus, out: &mut Envelopes) {
        if self.all[usize::from(shard.0)].told.replace(node) != Some(node) {
            out.push(Envelope::Shard(shard, ShardMessage::NodeStatus(node)));
        }
    }

    pub fn stop_all(&mut self, out: &mut Envelopes) {
        self.running().for_each(|(shard, _)| out.push(Envelope::Shard(shard, ShardMessage::Stop)));
    }

    pub fn are_stopped(&self) -> bool {
        !self.all.iter().any(|local| matches!(local.life, Running | Stopping))
    }
}
