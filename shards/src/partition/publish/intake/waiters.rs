//! Holds answers back until the entry that they rest on is applied.

use std::collections::VecDeque;

use crate::messages::{ReplyTo, ShardAnswer};
use crate::model::{ConnectionId, PartitionId};
use crate::partition::publish::messages::{Op, Outcome};
use crate::queues::Taken;

/// Requests that have been carried out.
#[derive(Debug)]
pub struct Executed {
    pub reply_to: ReplyTo,
    pub ops: Vec<Op>,
    /// The partition of each op. The ops are ten times as large, and cold by the time of the seal.
    pub partitions: Vec<PartitionId>,
    pub outcomes: Vec<Outcome>,
    /// Whether some publish repeats an earlier one.
    pub repeats: bool,
}

#[derive(Debug)]
pub enum Waiter {
    Connection(Executed),
    /// A general request, with the answer that is true once the entry is committed.
    Ask(ReplyTo, ShardAnswer),
    /// Messages from a queue, whose leases the entry holds.
    Take(ReplyTo, Taken),
}

#[derive(Debug, Default)]
pub struct Waiters {
    /// Each with the index of the entry that it waits for.
    proposed: VecDeque<(u64, Waiter)>,
    /// Waiting for the next entry.
    staged: Vec<Waiter>,
    last_proposed: u64,
    applied: u64,
}

impl Waiters {
    /// Queues a waiter behind all that is staged or proposed, or gives it back if nothing is. Even
    /// one that changed nothing may rest on those entries, as a repeated publish does.
    pub fn push(&mut self, waiter: Waiter, has_staged: bool) -> Option<Waiter> {
        if has_staged {
            self.staged.push(waiter);
        } else if self.last_proposed > self.applied {
            self.proposed.push_back((self.last_proposed, waiter));
        } else {
            return Some(waiter);
        }
        None
    }

    /// The requests that wait for the next entry.
    pub fn staged(&mut self) -> impl Iterator<Item = &mut Executed> {
        self.staged.iter_mut().filter_map(|waiter| match waiter {
            Waiter::Connection(executed) => Some(executed),
            Waiter::Ask(..) | Waiter::Take(..) => None,
        })
    }

    /// The next entry has been given an index.
    pub fn proposed(&mut self, index: u64) {
        assert!(index > self.last_proposed, "one leader's entries have rising indexes");
        self.last_proposed = index;
        self.proposed.extend(self.staged.drain(..).map(|waiter| (index, waiter)));
    }

    /// The next waiter that can be answered, now that the entries up to `applied` are.
    pub fn poll(&mut self, applied: u64) -> Option<Waiter> {
        self.applied = applied;
        self.proposed.pop_front_if(|(index, _)| *index <= applied).map(|(_, waiter)| waiter)
    }

    pub fn close(&mut self, gone: ConnectionId) {
        self.proposed.retain(|(_, waiter)| connection_of(waiter) != Some(gone));
        self.staged.retain(|waiter| connection_of(waiter) != Some(gone));
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.proposed.iter().map(|(_, waiter)| waiter).chain(&self.staged).filter_map(connection_of)
    }

    /// All of them, oldest first.
    pub fn into_all(self) -> impl Iterator<Item = Waiter> {
        self.proposed.into_iter().map(|(_, waiter)| waiter).chain(self.staged)
    }
}

fn connection_of(waiter: &Waiter) -> Option<ConnectionId> {
    match waiter {
        Waiter::Connection(executed) => Some(executed.reply_to.connection),
        Waiter::Ask(..) | Waiter::Take(..) => None,
    }
}
