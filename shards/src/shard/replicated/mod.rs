//! Joins a shard to its Raft replica and its disk. The runtime and the simulator both drive this.

mod disk_use;
mod reads;
mod reporting;
mod snapshots;
mod status;
#[cfg(test)]
mod tests;
mod timekeeper;

use std::rc::Rc;
use std::task::Context;

use mortarmq_storage::disk::Disk;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Boundary, Result};

use self::disk_use::DiskUse;
use self::snapshots::PinnedSnapshots;
use self::status::StatusReporter;
use self::timekeeper::{Timekeeper, to_wall_time};
use super::machine::Shard;
use super::memory::ShardMemory;
use super::upkeep::Upkeep;
use crate::cluster::Lead;
use crate::memory::{Pool, Use};
use crate::messages::driver::{Arrival, Driver, Outbox};
use crate::messages::{
    Figures, FromReplica, FromShard, NodeStatus, ReplyTo, ShardMessage, ShardRequest, ToShard,
};
use crate::model::{ConnectionId, GroupName, Now, Policy, ShardId};
use crate::partition::publish::Recall;
use crate::partition::query::Query;
use crate::partition::{Read, SweepId, SweepResult};
use crate::replication::{Replica, ReplicaOptions, Tasks};
use crate::rpc::Handover;

/// An entry this large is proposed without waiting for the write before it.
const OVERLAPPING_BYTES: usize = 96 << 10;
/// And one this large without waiting for the other messages that have come.
const ENTRY_BYTES: usize = 512 << 10;
/// Each batch has a cost of its own, so an entry for many partitions grows to this much for each.
const PARTITION_BYTES: usize = 2 << 10;
const ENTRY_MAX_BYTES: usize = 4 * ENTRY_BYTES;
const WRITES_MAX: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum RunState {
    Running,
    Stopping,
    Stopped,
}

enum DiskResult {
    Read(Read, Result<Vec<Batch>>),
    Swept(SweepId, Result<Option<SweepResult>>),
    Recalled(Recall, Result<()>),
    Located(ReplyTo, Result<Boundary>),
    Collected(u64, Box<Figures>),
}

pub struct ReplicatedShard {
    pub(crate) shard: Shard,
    pub(crate) replica: Replica,
    handover: Handover<ShardMessage>,
    timekeeper: Timekeeper,
    upkeep: Upkeep,
    memory: ShardMemory,
    /// When its parts last drew on that.
    drawn_ms: Option<u64>,
    disk: DiskUse,
    snapshots: PinnedSnapshots,
    /// The CPU that runs it.
    core: usize,
    policy: Policy,
    /// The term in which the shard believes that it leads.
    term: Option<u64>,
    node: NodeStatus,
    tasks: Tasks<(u64, DiskResult)>,
    reads_in_flight: usize,
    tick_ms: u64,
    /// A small entry is not proposed before this.
    next_commit_ms: u64,
    status_reporter: StatusReporter,
    run_state: RunState,
}

impl ReplicatedShard {
    /// Recovers a shard, which runs on CPU `core` and draws on its pool.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: ReplicaOptions,
        id: ShardId,
        policy: Policy,
        (core, pool): (usize, Rc<Pool>),
    ) -> Result<Self> {
        let mut shard = Shard::new(id, policy, options.seed);
        let replica =
            Replica::open(disk, options.of_group(GroupName::Shard(id)), &mut shard).await?;
        let mut opened = Self {
            disk: DiskUse::new(replica.log())?,
            snapshots: PinnedSnapshots::default(),
            shard,
            handover: Handover::new(id),
            timekeeper: Timekeeper::default(),
            upkeep: Upkeep::new(policy),
            replica,
            core,
            memory: ShardMemory::new(pool),
            drawn_ms: None,
            policy,
            term: None,
            node: NodeStatus::default(),
            tasks: Tasks::default(),
            reads_in_flight: 0,
            tick_ms: 0,
            next_commit_ms: 0,
            status_reporter: StatusReporter::default(),
            run_state: RunState::Running,
        };
        opened.draw_memory(None);
        Ok(opened)
    }

    /// Has every part tell the pool what it holds, and keep to what it may.
    fn draw_memory(&mut self, now_ms: Option<u64>) {
        let Self { shard, replica, memory, .. } = self;
        self.drawn_ms = now_ms;
        memory.renew(Use::Snapshots, replica.snapshot_bytes() + self.snapshots.bytes());
        replica.set_cache_bytes(memory.renew(Use::Entries, replica.entry_bytes()));
        self.upkeep.draw_on(memory, shard.state().producers);
        shard.draw_on(memory);
    }

    #[cfg(feature = "sim")]
    pub fn is_frozen(&self) -> bool {
        self.snapshots.is_frozen()
    }

    fn tick(&mut self, node_now: Now, now: Now) -> Result<()> {
        let Self { shard, replica, .. } = self;
        self.tick_ms = now.next_tick_ms();
        replica.tick(node_now);
        self.timekeeper.record_step(shard, replica);
        let early_trim_bytes = self.node.early_trim_bytes.max(replica.excess_bytes());
        self.upkeep.tick(shard, replica, early_trim_bytes, now);
        replica.review_damage(shard);
        shard.quotas.tick();
        shard.tick_leases(replica.is_alone());
        self.snapshots
            .make_room(replica, self.node.disk_limit_bytes.saturating_sub(self.disk.bytes));
        self.disk.measure(replica, now.ms())?;
        self.pass_on_room();
        Ok(())
    }

    fn pass_on_room(&mut self) {
        let own_bytes = self.node.disk_limit_bytes.saturating_sub(self.replica.log().disk_bytes());
        self.replica.set_room(own_bytes, self.node.headroom_bytes, self.node.lacks_room);
    }

    /// Keeps the shard's idea of who leads in step with Raft's. It must run before every apply, or
    /// another leader's entry could pass for one that the shard waits for.
    fn follow_leadership(&mut self) {
        let term = self.replica.leading();
        if self.term != term {
            if std::mem::replace(&mut self.term, term).is_some() {
                self.shard.step_down();
            }
            if let Some(term) = term {
                self.timekeeper.lead(&mut self.shard, &mut self.replica);
                self.shard.dispatcher.is_alone = self.replica.is_alone();
                self.shard.lead(term);
            }
        }
    }

    fn follow_watermark(&mut self) {
        self.shard.leadership.at_watermark = self.disk.bytes >= self.node.disk_limit_bytes;
    }

    /// Proposes what is staged, if that is better than to let more gather. Unless an interval
    /// is configured, a write starts as soon as the one before it has ended.
    fn propose(&mut self, urgent: bool) -> bool {
        let Self { shard, replica, .. } = self;
        let (writes, unapplied) = (replica.writes_in_flight(), replica.unapplied());
        let full_bytes = shard.proposal.partitions() * PARTITION_BYTES;
        let full = shard.proposal.bytes() >= full_bytes.clamp(OVERLAPPING_BYTES, ENTRY_MAX_BYTES);
        let is_free = writes == 0 && unapplied < 2 && shard.now.ms() >= self.next_commit_ms;
        let due = urgent || is_free || (full && writes < WRITES_MAX);
        if !due || self.term.is_none() || !shard.has_staged() || !replica.takes_proposals() {
            return false;
        }
        self.next_commit_ms = shard.now.ms() + self.policy.commit_interval_ms;
        self.timekeeper.record(shard, replica);
        shard.propose(|payload| {
            self.disk.proposed(payload.len(), self.node.disk_limit_bytes, replica.log());
            self.upkeep.proposed(payload.len());
            replica.propose(payload)
        });
        true
    }

    /// Says whether it has taken a step.
    fn advance_handover(&mut self, node_now: Now) -> bool {
        let has_drained = self.handover.is_draining() && self.shard.is_idle();
        if has_drained {
            self.shard.dispatcher.write_all_leases();
            self.propose(true);
            self.handover.drained(&self.replica);
        }
        let has_moved = self.handover.advance(&mut self.replica, node_now.ms());
        for message in self.handover.take_released() {
            self.handle(message, node_now);
        }
        has_drained || has_moved
    }

    fn on_node_status(&mut self, node: NodeStatus) {
        self.node = node;
        self.pass_on_room();
        (self.shard.leadership.tier, self.shard.leadership.full_node) = (node.tier, node.full_node);
        self.shard.set_stands_in(node.stands_in);
        self.replica.set_election_policy(node.election_policy);
        self.replica.set_node_busy(node.busy);
    }

    /// Reports to another controller from now on. That one knows nothing of the shard or of its
    /// pinned snapshots, so all is reported again and the snapshots are released.
    fn answer_to(&mut self, catalog_leader: Option<ConnectionId>) {
        self.shard.report_to(catalog_leader);
        self.status_reporter.start_over();
        self.snapshots.release_all();
    }
}

impl Driver for ReplicatedShard {
    type Message = ShardMessage;

    fn handle(&mut self, message: ShardMessage, node_now: Now) {
        let Some(message) = self.handover.admit(message) else { return };
        let now = self.timekeeper.set(node_now, &mut self.shard, &mut self.replica);
        self.follow_leadership();
        match message {
            ShardMessage::NodeStatus(node) => self.on_node_status(node),
            ShardMessage::FromCatalogLeader(from, term, message) => {
                // The last leader of the catalog may have stepped down, and kept its session open.
                let stands_in = term == Lead::STAND_IN_EPOCH && !self.node.has_catalog_leader;
                if stands_in || self.status_reporter.obeys(from, term, &self.shard.out) {
                    if self.shard.out.catalog_leader != Some(from) {
                        self.answer_to(Some(from));
                    }
                    self.handle(*message, node_now);
                }
            }
            ShardMessage::ResendStatus => self.answer_to(self.shard.out.catalog_leader),
            ShardMessage::Describe(correlation_id) => {
                let report = Box::new(self.report(now));
                self.shard.out.tell_node(FromReplica::Described(correlation_id, report));
            }
            ShardMessage::Members(members) => self.replica.set_members(members),
            ShardMessage::PinnedSnapshot(id, message) if self.run_state == RunState::Running => {
                self.snapshots.handle(id, message, &mut self.replica, &self.shard, node_now.ms());
            }
            ShardMessage::PinnedSnapshot(..) => {}
            ShardMessage::UsageElsewhere(usage) => self.shard.quotas.on_usage_elsewhere(usage),
            ShardMessage::Collect(correlation_id, scope) => {
                self.collect(correlation_id, scope, now)
            }
            ShardMessage::Client(
                _,
                ToShard::Ask(reply_to, ShardRequest::Query(partition, Query::Locate(wall_us))),
            ) => self.locate(reply_to, partition, wall_us, now),
            ShardMessage::Inventory(correlation_id) => {
                let inventory = Box::new(self.inventory());
                self.shard.out.tell_controller(FromShard::Inventory(correlation_id, inventory));
            }
            ShardMessage::Stop => {
                self.propose(true);
                self.run_state = RunState::Stopping;
                self.replica.stop();
            }
            message => {
                if matches!(message, ShardMessage::Commands(..)) {
                    self.shard.beyond_repair = self.replica.damage_beyond_repair();
                }
                if let ShardMessage::Disconnected(disconnect) = message
                    && self.shard.out.catalog_leader.is_some_and(|leader| disconnect.covers(leader))
                {
                    self.answer_to(None);
                }
                self.follow_watermark();
                self.shard.handle(message);
                if self.shard.proposal.bytes() >= ENTRY_BYTES {
                    self.propose(self.shard.proposal.bytes() >= ENTRY_MAX_BYTES);
                }
            }
        }
    }

    fn arrive(&mut self, peer: u64, arrival: Arrival, now: Now) {
        match arrival {
            _ if self.run_state != RunState::Running => {}
            Arrival::Packet(packet) => self.replica.receive(peer, packet, now),
            Arrival::Part => self.replica.receiving(peer, now),
            Arrival::Lost => self.replica.link_lost(peer),
            Arrival::Linked(None) => self.replica.link_closed(peer),
            Arrival::Linked(Some(_)) => {}
        }
    }

    fn poll(&mut self, task: &mut Context<'_>, node_now: Now, outbox: &mut Outbox) -> Result<()> {
        let now = self.timekeeper.set(node_now, &mut self.shard, &mut self.replica);
        if self.drawn_ms != Some(now.ms()) {
            self.draw_memory(Some(now.ms()));
        }
        if now.ms() >= self.tick_ms && self.run_state == RunState::Running {
            self.tick(node_now, now)?;
        } else if now.ms() >= self.tick_ms {
            // Its last writes may be waiting for room on the disk.
            self.tick_ms = now.next_tick_ms();
            self.replica.log().retry_spare();
        }
        loop {
            self.follow_leadership();
            self.replica.poll(task, node_now, &mut self.shard)?;
            self.follow_leadership();
            if self.run_state != RunState::Running {
                break;
            }
            let compacts = self.upkeep.poll(task, &mut self.shard, &mut self.replica, now)?;
            self.tasks.poll(task).into_iter().try_for_each(|done| self.finish(done))?;
            self.follow_watermark();
            self.shard.resume(self.replica.log());
            let reads = self.start_reads() | self.start_sweep() | self.start_recall();
            if !(compacts | reads | self.propose(false) | self.advance_handover(node_now)) {
                break;
            }
        }
        self.status_reporter.send(self.status(), &self.replica, now.ms(), &mut self.shard.out);
        if self.run_state == RunState::Stopping && self.replica.is_stopped() {
            self.run_state = RunState::Stopped;
            self.shard.out.tell_node(FromReplica::Stopped);
        }
        let (sent, ahead_us) = (outbox.envelopes.len(), self.replica.clock.ahead_us());
        for message in self.snapshots.poll(task, &mut self.replica, node_now.ms())? {
            outbox.envelopes.extend(self.shard.out.for_controller(message));
        }
        if !self.snapshots.is_frozen() || self.run_state != RunState::Running {
            outbox.envelopes.extend(self.shard.out.drain());
        }
        outbox.envelopes.extend(self.handover.drain_replies());
        if ahead_us != 0 {
            outbox.envelopes[sent..].iter_mut().for_each(|message| to_wall_time(message, ahead_us));
        }
        outbox.packets.append(&mut self.replica.outbox);
        Ok(())
    }

    fn due_ms(&self) -> u64 {
        match self.run_state {
            RunState::Running => {
                let is_spaced =
                    self.shard.has_staged() && self.shard.now.ms() < self.next_commit_ms;
                let commit_ms = is_spaced.then_some(self.next_commit_ms);
                let all = [self.shard.due_ms(), commit_ms, self.snapshots.due_ms()];
                all.into_iter().flatten().fold(self.tick_ms, u64::min)
            }
            RunState::Stopping | RunState::Stopped => self.tick_ms,
        }
    }

    fn is_stopped(&self) -> bool {
        self.run_state == RunState::Stopped
    }
}
