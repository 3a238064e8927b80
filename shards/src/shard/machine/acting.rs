//! Passes each piece of mail to the part that deals with it.

use super::Shard;
use crate::mail::internal::{FromShard, ShardMail};
use crate::mail::{Query, Requests, Severance, Take, Taken, ToConnection, ToShard};
use crate::model::Refusal;
use crate::shard::fetches::FetchContext;
use crate::shard::intake::Destination;
use crate::shard::salvage;
use crate::state::{Command, ControlRecord};
use std::collections::BTreeSet;

impl Shard {
    pub(super) fn act_on(&mut self, mail: ShardMail) {
        let Some(mail) = self.admit_read(mail) else { return };
        match mail {
            ShardMail::Client(mail) => self.act_for_client(mail),
            ShardMail::Commands(era, commands) => self.propose_commands(era, commands),
            ShardMail::Assign(assignment) => {
                let ticket = assignment.ticket;
                if !self.leadership.is_on_follower() {
                    self.dispatcher.assign(assignment, &self.state, &mut self.out);
                }
                // A new member hears of its partitions before it hears that it has joined.
                self.review();
                self.out.tell_controller(FromShard::Assigned(ticket));
            }
            ShardMail::Query(
                ticket,
                partition,
                query @ (Query::Scheduled { .. } | Query::Cancel(_)),
            ) => match self.leadership.commit_refusal() {
                Some(refusal) => {
                    self.out.tell_controller(FromShard::QueryResult(ticket, Err(refusal)))
                }
                None => self.scheduler.search(
                    ticket,
                    partition.topic(),
                    query,
                    self.out.shard(),
                    self.ahead_us,
                ),
            },
            ShardMail::Query(
                ticket,
                partition,
                query @ (Query::Confirm
                | Query::Commit(..)
                | Query::Begin(..)
                | Query::Committed(_)
                | Query::Truncate(_)),
            ) => self.query_offsets(ticket, partition, query),
            ShardMail::Query(ticket, partition, Query::Abandoned { closes }) => {
                self.query_abandoned(ticket, partition.topic(), closes)
            }
            ShardMail::Query(ticket, partition, query) => {
                self.query(ticket, partition, |queries, shard| {
                    queries.begin(ticket, partition, query, shard)
                });
            }
            ShardMail::Roll(members) => {
                self.dispatcher.call_roll(&members, &self.state, &mut self.out)
            }
            ShardMail::Severed(severance) => self.sever(severance),
            ShardMail::Describe(_)
            | ShardMail::Overseen(..)
            | ShardMail::Attend
            | ShardMail::NodeStatus(_)
            | ShardMail::UsageElsewhere(_)
            | ShardMail::Collect(..)
            | ShardMail::Inventory(_)
            | ShardMail::Members(_)
            | ShardMail::Cut(..)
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
            ToShard::Pass(member) => self.dispatcher.pass(member, &self.state, &mut self.out),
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
            ToShard::Fetch(fetch) => {
                let (cache, refusal) = (self.dispatcher.cache(), self.leadership.commit_refusal());
                let context =
                    FetchContext { state: &self.state, cache, refusal, ahead_us: self.ahead_us };
                self.fetches.begin(fetch, context, &mut self.out);
            }
            ToShard::Watch(connection, seen) => {
                self.fetches.watch(connection, seen, &self.state, &mut self.out)
            }
            ToShard::Take(take) => {
                let taken = self.take(&take);
                self.out.send(take.connection, ToConnection::Taken(taken));
            }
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

    fn sever(&mut self, severance: Severance) {
        self.waitlist.sever(severance);
        self.dispatcher.sever(severance, &self.state, &mut self.out);
        let all = self.intake.connections().chain(self.fetches.connections());
        for connection in all.filter(|own| severance.covers(*own)).collect::<BTreeSet<_>>() {
            self.fetches.close(connection);
            self.intake.close(connection);
        }
    }

    fn take(&mut self, take: &Take) -> Result<Taken, Refusal> {
        self.leadership.commit_refusal().map_or(Ok(()), Err)?;
        self.dispatcher.prepare_take(take, &self.state)?;
        self.review();
        Ok(self.dispatcher.take(take, &self.state, &mut self.out))
    }

    pub(super) fn execute(&mut self, requests: Requests) {
        let write =
            self.leadership.write_refusal().or_else(|| self.admit_publishes(&requests.ops).err());
        let commit = self.leadership.commit_refusal();
        let Self { state, proposal, quotas, scheduler, dispatcher, now, .. } = self;
        let state = &*state;
        let to = &mut Destination { state, proposal, quotas, scheduler, now: *now };
        let waiter = self.intake.execute(requests, write, to, |disposition, detail| {
            dispatcher.settle(disposition, detail, commit, state)
        });
        // The review stages what the ACKs and NACKs lead to, which their answers must wait for.
        self.review();
        self.await_commit(waiter);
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
}
