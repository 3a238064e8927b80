//! Passes each incoming message to the part that deals with it.

use std::collections::BTreeSet;

use super::Shard;
use crate::messages::{Disconnect, FromShard, ReplyTo, ShardMessage, ToConnection, ToShard};
use crate::model::RequestError;
use crate::partition::deliver::Next;
use crate::partition::publish::{PublishTarget, Requests, Waiter};
use crate::partition::retain::salvage;
use crate::queues::{Take, Taken};
use crate::shard::record::{Command, ControlRecord};

impl Shard {
    pub(super) fn act_on(&mut self, message: ShardMessage) {
        // Reads go on when nothing can be committed.
        if self.leadership.is_serving()
            && self.exclusive.delays_read(&message, &self.state, &mut self.proposal, self.now.ms())
        {
            return self.exclusive.hold(message);
        }
        match message {
            ShardMessage::Client(from, message) => self.act_for_client(from, message),
            ShardMessage::Commands(leader_epoch, commands) => {
                self.propose_commands(leader_epoch, commands)
            }
            ShardMessage::Assign(assignment) => {
                let correlation_id = assignment.correlation_id;
                if !self.leadership.is_on_follower() {
                    self.dispatcher.assign(assignment, &self.state, &mut self.out);
                }
                // A new member hears of its partitions before it hears that it has joined.
                self.review();
                self.out.tell_controller(FromShard::Assigned(correlation_id));
            }
            // A member may have joined since. The controller then hears of that.
            ShardMessage::ForgetGroup(name) => _ = self.coordinator.forget(name),
            ShardMessage::AllMembers(members) => {
                self.dispatcher.retain_members(&members, &self.state, &mut self.out)
            }
            ShardMessage::Disconnected(disconnect) => self.handle_disconnect(disconnect),
            ShardMessage::Describe(_)
            | ShardMessage::FromCatalogLeader(..)
            | ShardMessage::ResendStatus
            | ShardMessage::NodeStatus(_)
            | ShardMessage::UsageElsewhere(_)
            | ShardMessage::Collect(..)
            | ShardMessage::Inventory(_)
            | ShardMessage::Members(_)
            | ShardMessage::PinnedSnapshot(..)
            | ShardMessage::Flush(_)
            | ShardMessage::Stop => unreachable!("the driver deals with these"),
        }
        self.review();
    }

    fn act_for_client(&mut self, from: ReplyTo, message: ToShard) {
        let correlation_id = from.correlation_id;
        match message {
            ToShard::Ask(reply_to, request) => self.ask(reply_to, request),
            ToShard::Requests(requests) => {
                let pausing = self.leadership.pauses_publishes();
                if let Some(requests) =
                    self.waitlist.admit_requests(correlation_id, requests, pausing)
                {
                    self.execute(correlation_id, requests);
                }
            }
            ToShard::GrantCredit(credit_grant) => {
                if !self.leadership.is_serving() {
                    self.dispatcher.skip_leaders_ids();
                }
                let delivered =
                    self.dispatcher.grant_credit(credit_grant, &self.state, &mut self.out);
                self.out.reply(from, delivered);
            }
            ToShard::Pass(member) => self.dispatcher.pass(member, &self.state, &mut self.out),
            ToShard::Yield { member, .. } | ToShard::Detach { member, .. }
                if (self.dispatcher.connection_of(member))
                    .is_some_and(|connection| self.waitlist.is_paused(connection)) =>
            {
                self.waitlist.put_behind_paused(ShardMessage::Client(from, message));
            }
            ToShard::Yield { member, partition, ownership_epoch } => {
                self.dispatcher.give_back(member, partition, ownership_epoch);
            }
            ToShard::Detach { member, lost } => self.dispatcher.detach(member, lost),
            ToShard::Unread { member, stopped } => self.dispatcher.set_unread(member, stopped),
            ToShard::Fetch(fetch) => {
                self.with_fetches(|fetches, on, out| fetches.begin(correlation_id, fetch, on, out))
            }
            ToShard::Watch(connection, seen) => {
                self.fetches.watchers.watch(connection, seen, &self.state, &mut self.out)
            }
            ToShard::Take(take) => match self.take(&take) {
                // A second taker would break the order, so such a lease has to outlive a crash.
                Ok(taken) if !taken.runs.is_empty() && self.state.is_ordered_group(take.group) => {
                    self.review();
                    self.dispatcher.write_leases();
                    self.await_commit(Waiter::Take(from, taken));
                }
                taken => self.out.reply(from, ToConnection::Taken(taken)),
            },
            ToShard::Resume(resume) if self.serving() == Some(resume.leader_epoch) => {
                self.review();
                self.dispatcher.resume(*resume, &self.state, &mut self.out);
            }
            ToShard::Resume(_) => {}
            ToShard::StopWaiting(connection) => {
                self.dispatcher.stop_waiting(connection, &self.state, &mut self.out)
            }
            ToShard::Fenced(connection, refused) => {
                self.intake.fences().take_over(connection, refused)
            }
            ToShard::Closed(connection) => {
                self.dispatcher.stop_waiting(connection, &self.state, &mut self.out);
                self.fetches.close(connection);
                self.waitlist.close(connection);
                self.intake.close(connection);
            }
        }
    }

    fn handle_disconnect(&mut self, disconnect: Disconnect) {
        self.waitlist.handle_disconnect(disconnect);
        self.dispatcher.handle_disconnect(disconnect, &self.state, &mut self.out);
        let all = self.intake.connections().chain(self.fetches.connections());
        let gone: BTreeSet<_> = all.filter(|connection| disconnect.covers(*connection)).collect();
        for connection in gone {
            self.fetches.close(connection);
            self.intake.close(connection);
        }
    }

    fn take(&mut self, take: &Take) -> Result<Taken, RequestError> {
        self.leadership.commit_error().map_or(Ok(()), Err)?;
        let repeated = self.dispatcher.prepare_take(take, &self.state)?;
        self.review();
        let count = if repeated == 0 { take.count } else { take.count.min(repeated) };
        let mut taken = self.dispatcher.take(&Take { count, ..*take }, &self.state, &mut self.out);
        if repeated > 0 && taken.firsts_ms.len() == count as usize {
            taken.next = Next::Idle;
        }
        Ok(taken)
    }

    pub(super) fn execute(&mut self, correlation_id: u64, requests: Requests) {
        let Self {
            state, leadership, exclusive, proposal, quotas, scheduler, dispatcher, now, ..
        } = self;
        let (state, commit) = (&*state, leadership.commit_error());
        let write = leadership.write_error().or_else(|| {
            let is_open = exclusive.admit_publishes(&requests.ops, state, proposal, now.ms());
            (!is_open).then_some(RequestError::Busy)
        });
        let to = &mut PublishTarget { state, proposal, quotas, scheduler, now: *now };
        let waiter =
            self.intake.execute(correlation_id, requests, write, to, |disposition, detail| {
                dispatcher.settle(disposition, detail, commit, state)
            });
        // The review stages what the ACKs and NACKs lead to, which their answers must wait for.
        self.review();
        self.await_commit(waiter);
    }

    fn propose_commands(&mut self, leader_epoch: u64, commands: Vec<(u64, Command)>) {
        for (serial, command) in commands {
            // The controller sends them again to each new leader epoch.
            let topic = command.unsettles(|group| Some(self.state.groups.get(&group)?.topic));
            if self.serving() == Some(leader_epoch)
                && self.waitlist.propose(serial, self.state.serial, topic)
            {
                // Cursors have acted on these already, so they precede the command in the log too.
                self.dispatcher.collect(&mut self.proposal);
                if let Command::Salvage(topic) = command {
                    let damaged = &self.beyond_repair;
                    self.proposal.record(salvage::abandonments(&self.state, damaged, topic));
                }
                self.proposal.record([ControlRecord::Command(serial, command)]);
            }
        }
    }
}
