//! Holds answers back until everything that they rest on is committed.

use std::collections::VecDeque;

use super::Shard;
use super::publish::found;
use super::staging::Slots;
use crate::mail::internal::FromShard;
use crate::mail::{Op, Outcome, Publish, QueryAnswer, ToConnection};
use crate::model::{ConnectionId, Refusal};
use crate::state::Lookup;

/// Requests that have been carried out.
#[derive(Debug)]
pub struct Unanswered {
    pub connection: ConnectionId,
    pub ops: Vec<Op>,
    pub outcomes: Vec<Outcome>,
    /// Whether some publish repeats an earlier one.
    pub repeats: bool,
}

#[derive(Debug)]
pub enum Waiter {
    Connection(Unanswered),
    /// The controller's query with this ticket.
    Query(u64, QueryAnswer),
}

#[derive(Debug, Default)]
pub struct Waiters {
    /// Each with the entry that it waits for.
    proposed: VecDeque<(u64, Waiter)>,
    /// Waiting for the next entry.
    staged: Vec<Waiter>,
    last_proposed: u64,
    applied: u64,
}

impl Waiters {
    /// Gives each new message the ceiling that its partition will have once the entry commits.
    pub fn fill_ceilings(&mut self, slots: &Slots) {
        for waiter in &mut self.staged {
            let Waiter::Connection(unanswered) = waiter else { continue };
            for outcome in &mut unanswered.outcomes {
                if let Outcome::Stored { commit_sequence, deduplicated: false, .. } = outcome {
                    *commit_sequence = slots.last(*commit_sequence);
                }
            }
        }
    }

    pub fn forget(&mut self, gone: ConnectionId) {
        let stays =
            |waiter: &Waiter| !matches!(waiter, Waiter::Connection(own) if own.connection == gone);
        self.proposed.retain(|(_, waiter)| stays(waiter));
        self.staged.retain(stays);
    }

    pub fn proposed(&mut self, index: u64) {
        self.last_proposed = index;
        self.proposed.extend(self.staged.drain(..).map(|waiter| (index, waiter)));
    }
}

impl Shard {
    pub(super) fn await_commit(&mut self, unanswered: Unanswered) {
        self.wait(Waiter::Connection(unanswered));
    }

    pub(super) fn wait(&mut self, waiter: Waiter) {
        if self.has_staged() && self.leadership != super::Leadership::None {
            self.waiters.staged.push(waiter);
        } else if self.waiters.last_proposed > self.waiters.applied {
            self.waiters.proposed.push_back((self.waiters.last_proposed, waiter));
        } else {
            self.answer(waiter);
        }
    }

    pub(super) fn answer_through(&mut self, index: u64) {
        self.waiters.applied = index;
        while let Some((_, waiter)) =
            self.waiters.proposed.pop_front_if(|(awaited, _)| *awaited <= index)
        {
            self.answer(waiter);
        }
    }

    /// Whatever was not answered may yet commit, or may not.
    pub(super) fn refuse_unanswered(&mut self) {
        let Waiters { proposed, staged, .. } = std::mem::take(&mut self.waiters);
        let refusal = self.commit_refusal().unwrap_or(Refusal::ReadOnly);
        for waiter in proposed.into_iter().map(|(_, waiter)| waiter).chain(staged) {
            let mut unanswered = match waiter {
                Waiter::Connection(unanswered) => unanswered,
                Waiter::Query(ticket, _) => {
                    self.tell(FromShard::QueryResult(ticket, Err(refusal)));
                    continue;
                }
            };
            for (op, outcome) in unanswered.ops.iter().zip(&mut unanswered.outcomes) {
                if !matches!(outcome, Outcome::Refused(refused) if refused.is_fencing()) {
                    *outcome = Outcome::Refused(refusal);
                    if let Op::Publish(publish) = op {
                        self.fences.raise(unanswered.connection, publish);
                    }
                }
            }
            self.answer(Waiter::Connection(Unanswered { repeats: false, ..unanswered }));
        }
    }

    fn answer(&mut self, waiter: Waiter) {
        let Unanswered { connection, ops, mut outcomes, repeats } = match waiter {
            Waiter::Connection(unanswered) => unanswered,
            Waiter::Query(ticket, finding) => {
                return self.tell(FromShard::QueryResult(ticket, Ok(finding)));
            }
        };
        for (op, outcome) in ops.iter().zip(&mut outcomes).filter(|_| repeats) {
            if let (Op::Publish(publish), Outcome::Stored { sequence, deduplicated: true, .. }) =
                (op, *outcome)
            {
                *outcome = self.repeat(publish, sequence).unwrap_or_else(Outcome::Refused);
            }
        }
        for outcome in &outcomes {
            if let Outcome::Refused(refusal) = outcome {
                let kind = std::mem::discriminant;
                match self.refusals.iter_mut().find(|(first, _)| kind(first) == kind(refusal)) {
                    Some((_, count)) => *count += 1,
                    None => self.refusals.push((*refusal, 1)),
                }
            }
        }
        self.send(connection, ToConnection::Answers { shard: self.id, outcomes });
    }

    /// The answer to a repeated publish, now that whatever it repeats is committed.
    fn repeat(&mut self, publish: &Publish, known: u64) -> Result<Outcome, Refusal> {
        let partition =
            self.state.partitions.get(&publish.partition).ok_or(Refusal::UnknownTopic)?;
        let window = partition.producers.get(&publish.origin.producer);
        let sequence = match known {
            0 => found(window.map_or(Lookup::Expired, |window| window.lookup(publish.origin.seq)))?,
            known => known,
        };
        *self.deduplicated.entry(publish.partition).or_default() += 1;
        Ok(Outcome::Stored { sequence, commit_sequence: partition.last, deduplicated: true })
    }
}
