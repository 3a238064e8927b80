//! A shard as a state machine: messages, committed entries and the time go in; messages, proposals
//! and reads come out. It only routes each of these to its parts, in the right order.

mod acting;
mod apply;
mod ask;
mod reading;

use bytes::Bytes;
use mortarmq_storage::{Log, Range};

use super::leadership::Leadership;
use super::memory::ShardMemory;
use super::outgoing::Outgoing;
use super::record::ControlRecord;
use super::state::ShardState;
use super::waitlist::Waitlist;
use crate::groups::coordinator::Coordinator;
use crate::groups::fences::CommitFences;
use crate::groups::offset_budget::OffsetBudget;
use crate::memory::Use;
use crate::messages::{FromShard, ShardAnswer, ShardMessage};
use crate::model::{ConnectionId, Now, Policy, RequestError, ShardId, TopicId};
use crate::partition::compact::Step;
use crate::partition::deliver::Dispatcher;
use crate::partition::fetch::Fetches;
use crate::partition::publish::{Intake, Proposal, Quotas, Recall, Waiter};
use crate::partition::query::Queries;
use crate::partition::retain::salvage;
use crate::partition::schedule::Scheduler;
use crate::partition::{SweepingCursors, Sweeps};
use crate::queues::Exclusive;
use crate::reports::FigureSource;

/// Publishes that were paused go on until the next entry is this large.
const RESUMED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Shard {
    state: ShardState,
    pub(super) leadership: Leadership,
    waitlist: Waitlist,
    intake: Intake,
    /// What is staged for the next entry.
    pub(super) proposal: Proposal,
    pub(super) quotas: Quotas,
    scheduler: Scheduler,
    pub(super) dispatcher: Dispatcher,
    queries: Queries,
    fetches: Fetches,
    pub(super) sweeps: Sweeps,
    sweeping: SweepingCursors,
    exclusive: Exclusive,
    coordinator: Coordinator,
    commit_fences: CommitFences,
    offset_budget: OffsetBudget,
    /// Whose turn it is to read from the disk.
    fetches_first: bool,
    pub(super) out: Outgoing,
    /// By the shard's own clock.
    pub(super) now: Now,
    /// How far that is past the wall clock.
    ahead_us: i64,
    /// The messages that no node can give this one, as of the last commands.
    pub(super) beyond_repair: Vec<Range>,
}

impl Shard {
    /// It has no memory until [`Shard::draw_on`] gives it some.
    pub fn new(id: ShardId, policy: Policy, seed: u64) -> Self {
        Self {
            dispatcher: Dispatcher::new(policy, seed),
            scheduler: Scheduler::new(seed),
            coordinator: Coordinator::new(id),
            out: Outgoing::new(id),
            ..Self::default()
        }
    }

    pub fn state(&self) -> &ShardState {
        &self.state
    }

    pub fn figures(&self) -> FigureSource<'_> {
        let Self { state, intake, quotas, dispatcher, .. } = self;
        FigureSource { shard: self.out.shard(), state, intake, quotas, dispatcher }
    }

    /// Takes the time by the shard's own clock, which is `ahead_us` past the wall clock.
    pub fn set_time(&mut self, now: Now, ahead_us: i64) {
        (self.now, self.ahead_us) = (now, ahead_us);
        self.dispatcher.set_time(now, ahead_us);
    }

    /// Tells the pool what its parts hold, and has each keep to its allowance.
    pub(super) fn draw_on(&mut self, memory: &mut ShardMemory) {
        let Self { state, coordinator, offset_budget, .. } = self;
        self.intake.set_budgets(
            memory.renew(Use::Producers, state.producers.least_bytes()),
            memory.renew(Use::DedupIds, state.ids.bytes()),
        );
        offset_budget.tick(state, self.now.ms());
        offset_budget.limit_bytes = memory.renew(Use::Offsets, offset_budget.used_bytes());
        // A leader has its groups twice: as they are stored, and as it has decided.
        let member_bytes = (state.coordinated.bytes() + coordinator.bytes()) as u64;
        coordinator.set_budget(memory.renew(Use::Members, member_bytes) / 2);
        self.scheduler.set_budget(memory.renew(Use::ScheduledKeys, self.scheduler.key_bytes()));
        self.sweeps.set_budget(memory.sweeps.renew(self.sweeps.bytes()));
        self.dispatcher.draw_on(|kind, bytes| memory.renew(kind, bytes));
    }

    /// Says whether it delivers what it knows to be committed, while its Raft group has no leader.
    pub fn set_stands_in(&mut self, stands_in: bool) {
        self.leadership.stands_in = stands_in;
        self.stop_delivering_on_follower();
    }

    /// Its leader epoch, while it takes writes.
    pub fn serving(&self) -> Option<u64> {
        self.leadership.is_serving().then_some(self.state.leader_epoch)
    }

    /// The shard's replica leads in `term`, and has applied all that came before.
    pub fn lead(&mut self, term: u64) {
        self.leadership.lead();
        self.quotas.lead();
        assert!(self.proposal.is_empty(), "only a leader proposes");
        if salvage::lies_between(self.state.leader_epoch, term) {
            let number = self.state.timelines.next_number(term, self.now);
            self.proposal.record([ControlRecord::NewTimeline(number)]);
        }
        self.proposal.record((!self.state.keeps_unread).then_some(ControlRecord::KeepUnread));
        self.proposal.record([ControlRecord::LeaderEpoch(term.max(self.state.leader_epoch + 1))]);
    }

    /// The shard's replica no longer leads, so what was assumed about its entries is void.
    pub fn step_down(&mut self) {
        self.leadership.step_down();
        self.waitlist.step_down();
        self.proposal = Proposal::default();
        self.quotas.step_down();
        let error = RequestError::ReadOnly;
        self.intake.step_down(error, &mut self.out);
        self.queries.step_down();
        self.exclusive.step_down();
        for reply_to in self.coordinator.step_down() {
            self.out.answer(reply_to, Err(error));
        }
        self.commit_fences = CommitFences::default();
        self.fetches.watchers.step_down(&mut self.out);
        // The fetches that wait for one are refused when they are next resumed.
        self.sweeps.clear();
        self.scheduler.step_down(error);
        self.dispatcher.step_down(&mut self.out);
        self.stop_delivering_on_follower();
    }

    fn stop_delivering_on_follower(&mut self) {
        if self.leadership.is_on_follower() {
            self.dispatcher.stop_delivering(&mut self.out);
        }
    }

    /// Reports to another controller from now on, which knows nothing of the shard.
    pub fn report_to(&mut self, catalog_leader: Option<ConnectionId>) {
        self.out.catalog_leader = catalog_leader;
        self.quotas.start_over();
        if self.leadership.is_serving() {
            self.coordinator.repeat_news();
        }
    }

    /// Handles a message, other than the kinds that [`super::ReplicatedShard`] deals with.
    pub fn handle(&mut self, message: ShardMessage) {
        let topic_of =
            |member| Some(self.state.groups.get(&self.dispatcher.group_of(member)?)?.topic);
        if let Some(message) = self.waitlist.admit(message, self.state.serial, topic_of) {
            self.act_on(message);
        }
    }

    /// Goes on with whatever had to wait, and does what is due.
    pub fn resume(&mut self, log: &Log) {
        self.quotas.follow(&self.state, log);
        self.exclusive.prune(&self.state);
        self.exclusive.take_held().into_iter().for_each(|message| self.handle(message));
        self.resume_messages();
        self.resume_coordinator();
        self.with_fetches(Fetches::resume);
        self.quotas.report(&mut self.out);
    }

    fn resume_messages(&mut self) {
        while let Some(message) = self.waitlist.poll_message(self.state.serial) {
            self.act_on(message);
        }
        if self.awaits_command() {
            return self.review();
        }
        while !self.leadership.pauses_publishes()
            && self.proposal.bytes() < RESUMED_BYTES
            && let Some((id, requests)) = self.waitlist.poll_paused()
        {
            self.execute(id, requests);
        }
        self.waitlist.take_behind_paused().into_iter().for_each(|message| self.act_on(message));
        self.dispatcher.expire(|connection| self.waitlist.is_paused(connection));
        self.review();
    }

    fn resume_coordinator(&mut self) {
        let Self { coordinator, proposal, state, out, .. } = self;
        coordinator.tick(self.now.ms());
        let changes = coordinator.take_changes();
        proposal.record(changes.map(|(name, change)| ControlRecord::Coordinated(name, change)));
        // The news goes first, so that a member's next request to the controller is likely to find
        // it there.
        if let Some(news) = coordinator.poll_news(&state.coordinated) {
            out.tell_controller(FromShard::Groups(news));
        }
        while let Some((reply_to, answer)) = coordinator.poll_answer() {
            out.answer(reply_to, Ok(ShardAnswer::Group(answer)));
        }
    }

    /// When [`Shard::resume`] next has something to do by the clock.
    pub fn due_ms(&self) -> Option<u64> {
        let cursors_ms = self.dispatcher.due_ms().filter(|_| !self.awaits_command());
        let all = [cursors_ms, self.scheduler.due_ms(self.now), self.coordinator.due_ms()];
        all.into_iter().flatten().min()
    }

    fn awaits_command(&self) -> bool {
        self.waitlist.awaits_command(self.state.serial)
    }

    fn review(&mut self) {
        let Self { state, leadership, waitlist, proposal, out, .. } = self;
        let is_unsettled = |topic| waitlist.is_unsettled(topic, state.serial);
        self.dispatcher.review(state, leadership, is_unsettled, proposal, out);
    }

    fn await_commit(&mut self, waiter: Waiter) {
        let has_staged = self.has_staged() && self.leadership.leads();
        self.intake.await_commit(waiter, has_staged, &self.state, &mut self.out);
    }

    /// Whether the scheduler may add to the next entry for a topic.
    fn may_move(&self, topic: TopicId) -> bool {
        self.leadership.is_serving() && !self.waitlist.is_unsettled(topic, self.state.serial)
    }

    pub fn poll_recall(&mut self) -> Option<Recall> {
        self.intake.poll_recall(&self.state)
    }

    pub fn recalled(&mut self, recall: Recall) {
        self.intake.recalled(recall, &mut self.out);
    }

    /// The periodic work that needs no disk.
    pub fn tick(&mut self) {
        self.fetches.tick();
        self.sweeps.tick();
        self.proposal.prune(&self.state);
        if self.leadership.is_serving() {
            crate::partition::retain::report_all(&self.state, &mut self.out);
        }
        if self.leadership.is_serving() && self.dispatcher.needs_new_leader_epoch() {
            self.proposal.record([ControlRecord::LeaderEpoch(self.state.leader_epoch + 1)]);
        }
    }

    /// Has leases written, a moment after they began. `is_alone` says that no other node could lead.
    pub fn tick_leases(&mut self, is_alone: bool) {
        self.dispatcher.is_alone = is_alone;
        if self.may_decide() {
            self.dispatcher.tick_leases();
        }
    }

    /// Whether every request that it has taken is answered, or waits only for a commit or a read.
    pub fn is_idle(&self) -> bool {
        !self.awaits_command()
            && self.waitlist.is_empty()
            && self.exclusive.is_empty()
            && self.queries.is_idle()
            && self.scheduler.is_idle()
    }

    pub fn may_decide(&self) -> bool {
        self.leadership.is_serving() && !self.awaits_command()
    }

    /// Adds a leader's decisions to the next entry, if the shard may make any.
    pub fn decide(&mut self, records: impl IntoIterator<Item = ControlRecord>) {
        if self.may_decide() {
            self.proposal.record(records);
        }
    }

    /// The same for a step of compaction. The caller has seen that it may decide.
    pub fn compact(&mut self, step: Step, batches: Bytes) {
        self.proposal.compact(step, batches);
    }

    pub fn has_staged(&self) -> bool {
        !self.proposal.is_empty() || self.dispatcher.has_records()
    }

    /// Makes an entry of all that is staged, and has `append` give it an index.
    pub fn propose(&mut self, append: impl FnOnce(Bytes) -> u64) {
        assert!(self.leadership.leads(), "only a leader proposes");
        self.dispatcher.collect(&mut self.proposal);
        self.intake.propose(&mut self.proposal, self.now.unix_us, |payload| {
            let index = append(payload);
            self.quotas.proposed(index);
            index
        });
    }
}
