//! A shard as a state machine: mail, entries and the time go in; mail, entries and reads come out.

mod answers;
mod apply;
mod dead_letter;
mod fences;
mod figures;
mod holding;
mod housekeeping;
mod lane;
mod lending;
mod loading;
mod publish;
mod queries;
mod redrive;
pub mod replicated;
mod retention;
mod review;
mod salvage;
mod scrub;
mod seats;
mod staging;
mod tail;

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use fnv::FnvHashMap;
use mortarmq_storage::Range;
use mortarmq_storage::record::PayloadWriter;

use self::answers::Waiters;
use self::fences::Fences;
use self::holding::Holding;
use self::lending::Member;
use self::loading::Loading;
use self::redrive::Redriving;
use self::staging::Staging;
use self::tail::Tail;
use crate::mail::internal::{ControllerMail, Envelope, FromShard, ShardMail};
use crate::mail::{Event, Op, Requests, ToConnection, ToShard};
use crate::model::{
    ConnectionId, Health, MemberId, Now, PartitionId, Policy, Reason, Refusal, Role, ShardId, Tier,
};
use crate::shard::lane::{Lane, LaneContext};
use crate::state::{Command, ControlRecord, LaneKey, ShardState};
use crate::stored::Control;

/// Delivery ids and ownership epochs have their era above this many bits of counter.
pub const ERA_SHIFT: u32 = 40;

/// How a shard stands with its Raft group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Leadership {
    /// It can commit nothing.
    None,
    /// It leads, and waits for its era to commit.
    Opening,
    Serving,
}

pub struct Shard {
    id: ShardId,
    policy: Policy,
    /// The budget for each of its caches.
    budget_bytes: u64,
    pub state: ShardState,
    health: Health,
    leadership: Leadership,
    /// Publishes wait, because the disk is at its watermark while space is being reclaimed.
    pub gate_closed: bool,
    context: LaneContext,
    ahead_us: i64,
    staging: Staging,
    waiters: Waiters,
    fences: Fences,
    /// The serial of the last command that was proposed. Until it is applied, other mail waits:
    /// nothing may be assumed about what a command changes.
    proposed_serial: u64,
    deferred: VecDeque<ShardMail>,
    /// Requests that wait for the gate.
    held: VecDeque<Requests>,
    /// Leaves and hand-overs that must not overtake the verdicts among those.
    behind_held: Vec<ShardMail>,
    /// The messages that this node cannot read, as of the last commands.
    pub damaged: Vec<Range>,
    lanes: FnvHashMap<LaneKey, Lane>,
    members: FnvHashMap<MemberId, Member>,
    touched: Vec<LaneKey>,
    with_acks: Vec<LaneKey>,
    timers: BTreeSet<(u64, LaneKey)>,
    tail: Tail,
    loading: Loading,
    holding: Holding,
    redriving: Redriving,
    deduplicated: FnvHashMap<PartitionId, u64>,
    refusals: Vec<(Refusal, u64)>,
    /// Mail to send.
    pub outbox: Vec<Envelope>,
}

impl Shard {
    pub fn new(id: ShardId, policy: Policy, budget_bytes: u64, seed: u64) -> Self {
        Self {
            id,
            policy,
            budget_bytes,
            state: ShardState::default(),
            health: Health::STARTING,
            leadership: Leadership::None,
            gate_closed: false,
            context: LaneContext {
                now: Now::default(),
                durable: false,
                records: Vec::new(),
                last_id: 0,
                rng: fastrand::Rng::with_seed(seed),
                e2e: policy.e2e_latency_enabled.then(Default::default),
            },
            ahead_us: 0,
            staging: Staging::default(),
            waiters: Waiters::default(),
            fences: Fences::default(),
            proposed_serial: 0,
            deferred: VecDeque::new(),
            held: VecDeque::new(),
            behind_held: Vec::new(),
            damaged: Vec::new(),
            lanes: FnvHashMap::default(),
            members: FnvHashMap::default(),
            touched: Vec::new(),
            with_acks: Vec::new(),
            timers: BTreeSet::new(),
            tail: Tail::default(),
            loading: Loading::default(),
            holding: Holding::new(budget_bytes),
            redriving: Redriving::default(),
            deduplicated: FnvHashMap::default(),
            refusals: Vec::new(),
            outbox: Vec::new(),
        }
    }

    /// Takes the time by the shard's own clock, which is `ahead_us` past the wall clock.
    pub fn set_time(&mut self, now: Now, ahead_us: i64) {
        (self.context.now, self.ahead_us) = (now, ahead_us);
    }

    pub fn set_health(&mut self, health: Health) {
        self.health = health;
        if health.role == Role::Follower {
            self.drop_lanes();
        }
    }

    /// Its era, while it takes writes.
    pub fn serving(&self) -> Option<u64> {
        (self.leadership == Leadership::Serving).then_some(self.state.era)
    }

    /// The shard's replica leads in `term`, and has applied all that came before.
    pub fn lead(&mut self, term: u64) {
        self.leadership = Leadership::Opening;
        self.context.records = vec![ControlRecord::Era(term.max(self.state.era + 1))];
    }

    /// The shard's replica no longer leads, so what was assumed about its entries is void.
    pub fn step_down(&mut self) {
        (self.leadership, self.context.durable) = (Leadership::None, false);
        (self.staging, self.proposed_serial) = (Staging::default(), 0);
        self.refuse_unanswered();
        self.redriving.forget_staged();
        self.context.records.clear();
        self.set_health(self.health);
    }

    /// Why nothing can be committed now, if so.
    fn commit_refusal(&self) -> Option<Refusal> {
        match (self.health.role, self.health.leader_id) {
            (Role::Follower, Some(leader)) => Some(Refusal::NotLeader(leader)),
            _ => (self.leadership != Leadership::Serving).then_some(Refusal::ReadOnly),
        }
    }

    /// Why publishes are refused now, if so.
    fn write_refusal(&self) -> Option<Refusal> {
        self.commit_refusal().or(match self.health.tier {
            Tier::ReadOnly(Reason::StorageFull) => Some(Refusal::StorageFull),
            Tier::ReadOnly(_) => Some(Refusal::ReadOnly),
            Tier::Healthy | Tier::Soft => None,
        })
    }

    fn is_waiting(&self) -> bool {
        self.proposed_serial > self.state.serial
    }

    /// Takes mail, other than the kinds that its driver deals with.
    pub fn handle(&mut self, mail: ShardMail) {
        if self.is_waiting() || !self.deferred.is_empty() {
            self.deferred.push_back(mail);
        } else {
            self.dispatch(mail);
        }
    }

    fn dispatch(&mut self, mail: ShardMail) {
        match mail {
            ShardMail::Client(ToShard::Yield { member, .. } | ToShard::Detach { member, .. })
                if self
                    .members
                    .get(&member)
                    .is_some_and(|member| self.holds(member.subscriber.connection)) =>
            {
                self.behind_held.push(mail);
            }
            ShardMail::Client(ToShard::Requests(requests)) => self.admit(requests),
            ShardMail::Client(ToShard::Lend(loan)) => self.lend(loan),
            ShardMail::Client(ToShard::Yield { member, partition, ownership_epoch }) => {
                self.yield_lane(member, partition, ownership_epoch);
            }
            ShardMail::Client(ToShard::Unread { member, stopped }) => {
                self.set_unread(member, stopped)
            }
            ShardMail::Client(ToShard::Detach { member, lost }) => self.detach(member, lost),
            // Refusing its requests later would raise fences that nothing ever lifts.
            ShardMail::Client(ToShard::Closed(connection)) => {
                self.held.retain(|held| held.connection != connection);
                self.waiters.forget(connection);
                self.fences.close(connection);
            }
            ShardMail::Commands(era, commands) => self.propose_commands(era, commands),
            ShardMail::Assign(assignment) => self.assign(assignment),
            ShardMail::Query(ticket, partition, query) => self.query(ticket, partition, query),
            ShardMail::NodeStatus(_)
            | ShardMail::Collect(..)
            | ShardMail::Inventory(_)
            | ShardMail::Stop => {}
        }
        self.review_lanes();
    }

    fn admit(&mut self, requests: Requests) {
        let publishes = || requests.ops.iter().any(|op| matches!(op, Op::Publish(_)));
        if self.holds(requests.connection) || (self.holds_publishes() && publishes()) {
            self.held.push_back(requests);
        } else {
            self.execute(requests);
        }
    }

    fn holds(&self, connection: ConnectionId) -> bool {
        self.held.iter().any(|held| held.connection == connection)
    }

    fn holds_publishes(&self) -> bool {
        self.gate_closed && self.write_refusal().is_none()
    }

    fn propose_commands(&mut self, era: u64, commands: Vec<(u64, Command)>) {
        for (serial, command) in commands {
            // The controller sends them again to each new era.
            if self.serving() == Some(era) && serial > self.proposed_serial.max(self.state.serial) {
                // The command's effect on the ledgers must follow these in the log too.
                self.collect_acks();
                self.proposed_serial = serial;
                if let Command::Salvage(topic) = command {
                    self.context.records.extend(self.abandonments(topic));
                }
                self.context.records.push(ControlRecord::Command(serial, command));
            }
        }
    }

    /// Goes on with whatever had to wait, and does what is due.
    pub fn resume(&mut self) {
        while !self.is_waiting()
            && let Some(mail) = self.deferred.pop_front()
        {
            self.dispatch(mail);
        }
        if self.is_waiting() {
            return;
        }
        while !self.holds_publishes()
            && self.staged_bytes() < 1 << 20
            && let Some(held) = self.held.pop_front()
        {
            self.execute(held);
        }
        std::mem::take(&mut self.behind_held).into_iter().for_each(|mail| self.dispatch(mail));
        self.fire_timers();
        self.review_lanes();
    }

    /// The periodic work that needs no disk.
    pub fn tend(&mut self) {
        self.staging.shed(&self.state);
        if self.serving().is_some() && self.context.last_id >> (ERA_SHIFT - 1) & 1 == 1 {
            self.context.records.push(ControlRecord::Era(self.state.era + 1));
        }
    }

    pub fn may_decide(&self) -> bool {
        self.serving().is_some() && !self.is_waiting()
    }

    /// Stages a decision, if the shard may make any.
    pub fn decide(&mut self, record: ControlRecord) {
        if self.may_decide() {
            self.context.records.push(record);
        }
    }

    /// When [`Shard::resume`] next has something to do by the clock.
    pub fn due_ms(&self) -> Option<u64> {
        self.timers.first().map(|(due_ms, _)| *due_ms).filter(|_| !self.is_waiting())
    }

    pub fn staged_bytes(&self) -> usize {
        self.staging.slots.bytes
    }

    /// Whether there is anything for an entry to hold.
    pub fn has_staged(&self) -> bool {
        !self.staging.slots.is_empty()
            || !self.context.records.is_empty()
            || !self.with_acks.is_empty()
    }

    /// Makes an entry of all that is staged, and has `propose` give it an index.
    pub fn flush(&mut self, propose: impl FnOnce(Bytes) -> u64) {
        self.waiters.fill_ceilings(&self.staging.slots);
        let mut payload = PayloadWriter::default();
        self.staging.seal(self.context.now.unix_us, &mut payload);
        self.collect_acks();
        for record in self.context.records.drain(..) {
            payload.control(|out| record.append(self.state.level, out));
        }
        self.waiters.proposed(propose(payload.finish()));
    }

    fn collect_acks(&mut self) {
        for key in self.with_acks.drain(..) {
            if let Some(lane) = self.lanes.get_mut(&key) {
                lane.status.has_acks = false;
                self.context.records.extend(lane.take_acks());
            }
        }
    }

    fn send(&mut self, connection: ConnectionId, mail: ToConnection) {
        self.outbox.push(post(connection, mail));
    }

    fn tell(&mut self, mail: FromShard) {
        self.outbox.push(Envelope::Controller(ControllerMail::Shard(self.id, mail)));
    }
}

fn post(connection: ConnectionId, mail: ToConnection) -> Envelope {
    Envelope::Core(connection.core, Event::Mail(connection, mail))
}
