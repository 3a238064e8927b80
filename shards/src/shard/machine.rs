//! A shard as a state machine: mail, committed entries and the time go in; mail, proposals and
//! reads come out. It only routes each of these to its parts, in the right order.

use bytes::Bytes;
use mortarmq_storage::{Entry, Log, Range, Result};

use super::cache::{Purpose, Read, ReadResult};
use super::dispatch::Dispatcher;
use super::figures::FigureSource;
use super::intake::{Intake, Recall, Waiter};
use super::leadership::Leadership;
use super::outgoing::Outgoing;
use super::proposal::Proposal;
use super::queries::{Queries, QueryContext, Reply};
use super::quota::Quotas;
use super::salvage;
use super::waitlist::Waitlist;
use crate::mail::internal::{FromShard, ShardMail};
use crate::mail::{Requests, ToShard};
use crate::model::{Health, Level, Now, PartitionId, Policy, Refusal, ShardId};
use crate::replica::Machine;
use crate::state::{Change, Command, ControlRecord, LaneKey, ShardState};
use crate::stored::message::origins;
use crate::stored::{Decoded, decode_entry};

/// Publishes that were paused go on until the next entry is this large.
const RESUMED_BYTES: usize = 1 << 20;

pub struct Shard {
    state: ShardState,
    leadership: Leadership,
    waitlist: Waitlist,
    intake: Intake,
    proposal: Proposal,
    quotas: Quotas,
    dispatcher: Dispatcher,
    queries: Queries,
    out: Outgoing,
    /// By the shard's own clock.
    now: Now,
    /// The messages that no node can give this one, as of the last commands.
    beyond_repair: Vec<Range>,
}

impl Shard {
    /// `budget_bytes` is for each of the tail cache, read-ahead and the dedup windows.
    pub fn new(id: ShardId, policy: Policy, budget_bytes: u64, seed: u64) -> Self {
        Self {
            state: ShardState::default(),
            leadership: Leadership::default(),
            waitlist: Waitlist::default(),
            intake: Intake::new(budget_bytes),
            proposal: Proposal::default(),
            quotas: Quotas::default(),
            dispatcher: Dispatcher::new(policy, budget_bytes, seed),
            queries: Queries::default(),
            out: Outgoing::new(id),
            now: Now::default(),
            beyond_repair: Vec::new(),
        }
    }

    pub fn state(&self) -> &ShardState {
        &self.state
    }

    /// By its own clock.
    pub fn now(&self) -> Now {
        self.now
    }

    pub fn figures(&self) -> FigureSource<'_> {
        let Self { state, intake, quotas, dispatcher, .. } = self;
        FigureSource { shard: self.out.shard(), state, intake, quotas, dispatcher }
    }

    pub(super) fn quotas(&mut self) -> &mut Quotas {
        &mut self.quotas
    }

    pub fn outgoing(&mut self) -> &mut Outgoing {
        &mut self.out
    }

    /// Takes the time by the shard's own clock, which is `ahead_us` past the wall clock.
    pub fn set_time(&mut self, now: Now, ahead_us: i64) {
        self.now = now;
        self.dispatcher.set_time(now, ahead_us);
    }

    pub fn set_health(&mut self, health: Health) {
        self.leadership.set_health(health);
        self.stop_delivering_on_follower();
    }

    pub fn set_at_watermark(&mut self, at_watermark: bool) {
        self.leadership.set_at_watermark(at_watermark);
    }

    /// Says which messages a salvage would give up.
    pub fn set_beyond_repair(&mut self, damaged: Vec<Range>) {
        self.beyond_repair = damaged;
    }

    /// Its era, while it takes writes.
    pub fn serving(&self) -> Option<u64> {
        self.leadership.is_serving().then_some(self.state.era)
    }

    /// The shard's replica leads in `term`, and has applied all that came before.
    pub fn lead(&mut self, term: u64) {
        self.leadership.lead();
        assert!(self.proposal.is_empty(), "only a leader proposes");
        self.proposal.record([ControlRecord::Era(term.max(self.state.era + 1))]);
    }

    /// The shard's replica no longer leads, so what was assumed about its entries is void.
    pub fn step_down(&mut self) {
        self.leadership.step_down();
        self.waitlist.step_down();
        self.proposal = Proposal::default();
        self.quotas.step_down();
        let refusal = self.leadership.commit_refusal().unwrap_or(Refusal::ReadOnly);
        self.intake.step_down(refusal, &mut self.out);
        self.queries.step_down();
        self.dispatcher.step_down();
        self.stop_delivering_on_follower();
    }

    fn stop_delivering_on_follower(&mut self) {
        if self.leadership.is_on_follower() {
            self.dispatcher.stop_delivering(self.leadership.leads(), &mut self.out);
        }
    }

    /// Takes mail, other than the kinds that [`super::ReplicatedShard`] deals with.
    pub fn handle(&mut self, mail: ShardMail) {
        let topic_of =
            |member| Some(self.state.groups.get(&self.dispatcher.group_of(member)?)?.topic);
        if let Some(mail) = self.waitlist.admit(mail, self.state.serial, topic_of) {
            self.act_on(mail);
        }
    }

    /// Goes on with whatever had to wait, and does what is due.
    pub fn resume(&mut self, log: &Log) {
        self.quotas.follow(&self.state, log);
        self.resume_mail();
        self.quotas.report(&mut self.out);
    }

    fn resume_mail(&mut self) {
        while let Some(mail) = self.waitlist.poll_mail(self.state.serial) {
            self.act_on(mail);
        }
        if self.awaits_command() {
            return self.review();
        }
        while !self.leadership.pauses_publishes()
            && self.proposal.bytes() < RESUMED_BYTES
            && let Some(requests) = self.waitlist.poll_paused()
        {
            self.execute(requests);
        }
        self.waitlist.take_behind_paused().into_iter().for_each(|mail| self.act_on(mail));
        self.dispatcher.expire(|connection| self.waitlist.is_paused(connection));
        self.review();
    }

    /// When [`Shard::resume`] next has something to do by the clock.
    pub fn due_ms(&self) -> Option<u64> {
        self.dispatcher.due_ms().filter(|_| !self.awaits_command())
    }

    fn awaits_command(&self) -> bool {
        self.waitlist.awaits_command(self.state.serial)
    }

    fn act_on(&mut self, mail: ShardMail) {
        match mail {
            ShardMail::Client(mail) => self.act_for_client(mail),
            ShardMail::Commands(era, commands) => self.propose_commands(era, commands),
            ShardMail::Assign(assignment) => {
                let ticket = assignment.ticket;
                if !self.leadership.is_on_follower() {
                    self.dispatcher.assign(assignment, &self.state);
                }
                // A new member hears of its partitions before it hears that it has joined.
                self.review();
                self.out.tell_controller(FromShard::Assigned(ticket));
            }
            ShardMail::Query(ticket, partition, query) => {
                self.query(ticket, partition, |queries, shard| {
                    queries.begin(ticket, partition, query, shard)
                });
            }
            ShardMail::NodeStatus(_)
            | ShardMail::UsageElsewhere(_)
            | ShardMail::Collect(..)
            | ShardMail::Inventory(_)
            | ShardMail::Stop => unreachable!("the driver deals with these"),
        }
        self.review();
    }

    fn act_for_client(&mut self, mail: ToShard) {
        match mail {
            ToShard::Requests(requests) => {
                let pausing = self.leadership.pauses_publishes();
                if let Some(requests) = self.waitlist.admit_requests(requests, pausing) {
                    self.execute(requests);
                }
            }
            ToShard::Lend(loan) => self.dispatcher.lend(loan, &self.state, &mut self.out),
            ToShard::Yield { member, .. } | ToShard::Detach { member, .. }
                if (self.dispatcher.connection_of(member))
                    .is_some_and(|connection| self.waitlist.is_paused(connection)) =>
            {
                self.waitlist.put_behind_paused(ShardMail::Client(mail));
            }
            ToShard::Yield { member, partition, ownership_epoch } => {
                self.dispatcher.give_back(member, partition, ownership_epoch);
            }
            ToShard::Detach { member, lost } => self.dispatcher.detach(member, lost),
            ToShard::Unread { member, stopped } => self.dispatcher.set_unread(member, stopped),
            ToShard::Closed(connection) => {
                self.waitlist.close(connection);
                self.intake.close(connection);
            }
        }
    }

    fn execute(&mut self, requests: Requests) {
        let (write, commit) = (self.leadership.write_refusal(), self.leadership.commit_refusal());
        let settle = |disposition: &_| self.dispatcher.settle(disposition, commit);
        let waiter = self.intake.execute(
            requests,
            write,
            &self.state,
            &mut self.proposal,
            &mut self.quotas,
            settle,
        );
        // The review stages what the ACKs and NACKs lead to, which their answers must wait for.
        self.review();
        self.await_commit(waiter);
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

    fn propose_commands(&mut self, era: u64, commands: Vec<(u64, Command)>) {
        for (serial, command) in commands {
            // The controller sends them again to each new era.
            let (applied, topic) = (self.state.serial, command.unsettles(&self.state));
            if self.serving() == Some(era) && self.waitlist.propose(serial, applied, topic) {
                // Lanes have acted on these already, so they precede the command in the log too.
                self.dispatcher.collect(&mut self.proposal);
                if let Command::Salvage(topic) = command {
                    let damaged = &self.beyond_repair;
                    self.proposal.record(salvage::abandonments(&self.state, damaged, topic));
                }
                self.proposal.record([ControlRecord::Command(serial, command)]);
            }
        }
    }

    fn query(
        &mut self,
        ticket: u64,
        partition: PartitionId,
        step: impl FnOnce(&mut Queries, QueryContext<'_>) -> Result<Reply, Refusal>,
    ) {
        // A redrive cannot be staged behind a command. That could delete the partition, or create a
        // group that would see the copy before it is addressed to another.
        let is_busy = self.awaits_command() || self.leadership.is_at_watermark();
        let refusal = self.leadership.write_refusal().or(is_busy.then_some(Refusal::Busy));
        let refusal = refusal.or(self.quotas.check(partition.topic().declared()).err());
        let (state, dispatcher) = (&self.state, &self.dispatcher);
        let proposal = refusal.map_or(Ok(&mut self.proposal), Err);
        let context = QueryContext { state, dispatcher, proposal, now: self.now };
        let result = match step(&mut self.queries, context) {
            Ok(Reply::Reading) => return,
            Ok(Reply::OnCommit(answer)) => return self.await_commit(Waiter::Query(ticket, answer)),
            Ok(Reply::Now(answer)) => Ok(answer),
            Err(refusal) => Err(refusal),
        };
        self.out.tell_controller(FromShard::QueryResult(ticket, result));
    }

    /// The next read from the log that it needs. Its result goes to [`Shard::loaded`].
    pub fn poll_read(&mut self) -> Option<Read> {
        self.queries.poll_read().or_else(|| self.dispatcher.poll_read())
    }

    pub fn poll_recall(&mut self) -> Option<Recall> {
        self.intake.poll_recall(&self.state)
    }

    pub fn recalled(&mut self, recall: Recall) {
        self.intake.recalled(recall, &mut self.out);
    }

    pub fn loaded(&mut self, read: Read, result: ReadResult) {
        match read.purpose {
            Purpose::Lane(key) => self.dispatcher.loaded(key, read.from, result),
            Purpose::Query(ticket) => {
                self.query(ticket, read.partition, |queries, shard| {
                    queries.loaded(ticket, read, result, shard)
                });
            }
        }
    }

    /// The periodic work that needs no disk.
    pub fn tick(&mut self) {
        self.proposal.prune(&self.state);
        if self.leadership.is_serving() && self.dispatcher.needs_new_era() {
            self.proposal.record([ControlRecord::Era(self.state.era + 1)]);
        }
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

    pub fn staged_bytes(&self) -> usize {
        self.proposal.bytes()
    }

    /// How many partitions have messages in the next entry.
    pub fn staged_partitions(&self) -> usize {
        self.proposal.partitions()
    }

    /// Whether there is anything for an entry to hold.
    pub fn has_staged(&self) -> bool {
        !self.proposal.is_empty() || self.dispatcher.has_records()
    }

    /// Makes an entry of all that is staged, and has `append` give it an index.
    pub fn propose(&mut self, append: impl FnOnce(Bytes) -> u64) {
        assert!(self.leadership.leads(), "only a leader proposes");
        self.dispatcher.collect(&mut self.proposal);
        self.intake.propose(&mut self.proposal, self.now.unix_us, &self.state, |payload| {
            let index = append(payload);
            self.quotas.proposed(index);
            index
        });
    }

    /// Applies a record to the state, and tells the parts that it concerns. `abandoned` counts the
    /// messages that this entry has given up since its last salvage command.
    fn apply_record(&mut self, record: ControlRecord, abandoned: &mut u64) -> Vec<Change> {
        let Self { state, dispatcher, out, .. } = self;
        let mut changes = Vec::new();
        match record {
            ControlRecord::Era(era) => {
                state.apply(record, &mut changes);
                dispatcher.era_committed(era);
                if self.leadership.era_committed() {
                    dispatcher.start_serving(state, out);
                }
            }
            ControlRecord::Command(serial, ref command) => {
                let is_salvage = matches!(command, Command::Salvage(_));
                let configured = match *command {
                    Command::ConfigureGroup(group, _) => Some(group),
                    _ => None,
                };
                let tally = state.apply(record, &mut changes);
                self.quotas.command_committed();
                let tally = if is_salvage { [std::mem::take(abandoned), 0] } else { tally };
                if let Some(group) = configured {
                    dispatcher.rules_changed(group, state, out);
                }
                if self.leadership.is_serving() {
                    out.tell_controller(FromShard::CommandApplied(serial, tally));
                }
            }
            ControlRecord::Abandon(_, first, last) => {
                *abandoned += last - first + 1;
                state.apply(record, &mut changes);
            }
            ControlRecord::Redriven { letter, lane, .. } => {
                self.queries.redrive_committed(lane.partition.dlq(), letter);
                state.apply(record, &mut changes);
            }
            // Afterwards, a forgotten producer would look like one that is not committed yet.
            ControlRecord::ForgetProducers(_) => {
                self.proposal.prune(state);
                state.apply(record, &mut changes);
            }
            ControlRecord::DeadLettered(key, _) | ControlRecord::Discarded(key, _) => {
                state.apply(record, &mut changes);
                dispatcher.settling_committed(key, state);
            }
            _ => _ = state.apply(record, &mut changes),
        }
        changes
    }

    /// Moves the floor of each partition that has had ACKs, once.
    fn advance_floors(&mut self, acked: &mut Vec<PartitionId>, log: &Log) {
        acked.sort_unstable();
        acked.dedup();
        for partition in acked.drain(..) {
            self.state.advance_floor(partition);
            self.quotas.floor_moved(partition, &self.state, log);
        }
    }

    /// Brings the lanes and the log into line with a change of the state.
    fn follow(&mut self, change: Change, log: &Log) {
        match change {
            Change::Settled { partition, first, last, except } => {
                let known = self.state.partitions.get(&partition).into_iter();
                for &group in known.flat_map(|own| own.groups.keys()) {
                    if Some(group) != except {
                        self.dispatcher.withdraw(LaneKey { partition, group }, first, last);
                    }
                }
            }
            Change::Ledger(key) => self.dispatcher.rebuild(key, &self.state, &mut self.out),
            Change::Removed(partition) => {
                self.proposal.forget_partition(partition);
                self.intake.forget_partition(partition);
                log.remove_stream(partition.stream());
            }
            Change::Trimmed(partition, through) => log.trim(partition.stream(), through),
            Change::Abandoned(partition, first, last) => {
                log.abandon(Range { stream: partition.stream(), first, last });
            }
        }
    }
}

impl Machine for Shard {
    fn apply(&mut self, entry: &Entry, log: &Log, suspect: bool) -> Result<()> {
        let (mut abandoned, mut acked) = (0, Vec::new());
        for record in decode_entry::<ControlRecord>(entry, log) {
            match record? {
                Decoded::Batch(batch) => {
                    let readable = !suspect || batch.is_intact();
                    self.state.append(&batch, origins(&batch).take_while(|_| readable));
                    self.quotas.batch_committed(&batch);
                    self.dispatcher.batch_committed(batch, readable, &self.state);
                }
                Decoded::Control(ControlRecord::Acked(key, ranges)) => {
                    self.state.acknowledge(key, &ranges);
                    self.dispatcher.settling_committed(key, &self.state);
                    acked.push(key.partition);
                }
                Decoded::Control(record) => {
                    self.advance_floors(&mut acked, log);
                    let settles_in = record.settles_in();
                    for change in self.apply_record(record, &mut abandoned) {
                        self.follow(change, log);
                    }
                    if let Some(partition) = settles_in {
                        self.quotas.floor_moved(partition, &self.state, log);
                    }
                }
            }
        }
        self.advance_floors(&mut acked, log);
        self.dispatcher.entry_committed(entry.payload.len());
        self.quotas.entry_committed(entry.index);
        // The other shards should hear of the room before a client hears of the ACK that made it.
        self.quotas.report(&mut self.out);
        self.intake.applied(entry.index, &self.state, &mut self.out);
        Ok(())
    }

    fn save(&self) -> Bytes {
        self.state.encode()
    }

    fn restore(&mut self, state: &[u8]) -> Option<()> {
        self.state = ShardState::decode(state)?;
        self.quotas.state_replaced();
        self.dispatcher.state_replaced(&self.state, &mut self.out);
        Some(())
    }

    fn level(&self) -> Level {
        self.state.level
    }

    fn misses(&self, range: &Range) -> bool {
        salvage::is_wanted(&self.state, range)
    }
}
