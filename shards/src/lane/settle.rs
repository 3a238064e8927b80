//! How deliveries end: by a member's verdict, a lease, a lost connection or an operator.

use super::flights::Flight;
use super::{Clerk, Lane};
use crate::mail::{Failure, Refusal, Settle, Verdict};
use crate::settings::BACKOFF_MAX_MS;
use crate::state::{Note, Tries};
use crate::time::Now;

impl Lane {
    /// Acts on a member's verdict.
    #[inline]
    pub fn judge(&mut self, settle: &Settle, clerk: &mut Clerk) -> Result<(), Refusal> {
        let Verdict::AckSpan(earlier) = settle.verdict else {
            return self.judge_one(settle, clerk);
        };
        (0..=u64::from(earlier)).rev().try_for_each(|back| {
            let sequence = settle.sequence.saturating_sub(back);
            let delivery_id = settle.delivery_id.saturating_sub(back);
            let verdict = Verdict::Ack { cumulative: false };
            self.judge_one(&Settle { sequence, delivery_id, verdict, ..*settle }, clerk)
        })
    }

    #[inline]
    fn judge_one(&mut self, settle: &Settle, clerk: &mut Clerk) -> Result<(), Refusal> {
        let &Settle { sequence, delivery_id, verdict, .. } = settle;
        let owns = self.owner.is_some_and(|owner| {
            owner.epoch == settle.ownership_epoch && owner.seat.member == settle.member
        });
        let flight = self.flights.find(delivery_id, sequence);
        let settled = flight.is_none() && self.is_decided(sequence);
        match (verdict, flight) {
            (Verdict::Ack { cumulative: false }, _) if settled => {}
            _ if !owns => return Err(Refusal::StaleOwner),
            (Verdict::Ack { cumulative }, _) => {
                let earlier =
                    || settled || (delivery_id <= clerk.last_id && self.was_delivered(sequence));
                if flight.is_none() && !earlier() {
                    return Err(Refusal::UnknownDelivery);
                }
                self.acknowledge(settle, flight, cumulative, clerk);
            }
            (Verdict::Progress { cumulative }, _)
                if flight.is_some() || (cumulative && settled) =>
            {
                let deadline_ms = self.lease_end_ms(clerk.now);
                flight.into_iter().for_each(|at| self.flights.renew(at, deadline_ms));
                if cumulative {
                    self.flights.renew_before(delivery_id, deadline_ms);
                }
            }
            (Verdict::Progress { .. }, _) | (_, None) => return Err(Refusal::UnknownDelivery),
            (verdict, Some(at)) => {
                self.flights.end(at);
                match verdict {
                    Verdict::Retry { delay_ms } => {
                        self.fail(sequence, Failure::Nack, delay_ms, clerk)
                    }
                    Verdict::Reject { poison: true } => {
                        self.fail(sequence, Failure::Poison, None, clerk)
                    }
                    Verdict::Reject { .. } => self.fail(sequence, Failure::Terminal, None, clerk),
                    _ => _ = self.ready.insert(sequence),
                }
            }
        }
        Ok(())
    }

    /// A doomed message counts, or its fate would depend on how soon its copy is made.
    fn is_decided(&self, sequence: u64) -> bool {
        sequence > 0 && (self.ledger.is_settled(sequence) || self.doomed.contains(&sequence))
    }

    fn was_delivered(&self, sequence: u64) -> bool {
        let passed = match &self.keys {
            Some(keys) => keys.is_admitted(sequence) && keys.blocker(sequence).is_none(),
            None => (1..self.next).contains(&sequence),
        };
        passed && !self.untried.contains(&sequence)
    }

    #[inline]
    fn acknowledge(
        &mut self,
        settle: &Settle,
        flight: Option<usize>,
        cumulative: bool,
        clerk: &mut Clerk,
    ) {
        if cumulative {
            let through = settle.delivery_id.saturating_add(flight.is_some().into());
            while let Some(earlier) = self.flights.end_before(through) {
                self.handled(&earlier, clerk);
            }
        } else if let Some(at) = flight {
            let flight = self.flights.end(at);
            self.handled(&flight, clerk);
        }
        if flight.is_none() && !self.is_decided(settle.sequence) {
            self.note_ack(settle.sequence);
            self.unqueue(settle.sequence, settle.sequence);
            self.settle(settle.sequence, clerk);
        }
    }

    #[inline]
    fn handled(&mut self, flight: &Flight, clerk: &mut Clerk) {
        if let Some(e2e) = &mut clerk.e2e {
            e2e.insert(clerk.now.unix_us.saturating_sub(flight.appended_us), 1, clerk.now.ms());
        }
        self.note_ack(flight.sequence);
        self.settle(flight.sequence, clerk);
    }

    #[inline]
    fn note_ack(&mut self, sequence: u64) {
        match self.acked.last_mut() {
            Some((first, more)) if *first + *more + 1 == sequence => *more += 1,
            _ => self.acked.push((sequence, 0)),
        }
    }

    /// Settles a message that is in no queue. Its key stays busy until that is committed.
    #[inline]
    fn settle(&mut self, sequence: u64, clerk: &Clerk) {
        self.ledger.settle(sequence, sequence);
        if let Some(keys) = &mut self.keys {
            keys.settle(sequence, clerk.durable);
        }
    }

    /// Settles messages, wherever they are, because a committed entry has.
    pub fn withdraw(&mut self, first: u64, last: u64) {
        if self.ledger.unsettled(first, last).next().is_some() {
            self.unqueue(first, last);
            self.ledger.settle(first, last);
        }
        self.release(first, last);
    }

    fn unqueue(&mut self, first: u64, last: u64) {
        let reached = self.keys.as_ref().map_or(self.next - 1, |keys| keys.reached());
        let queued = [&mut self.ready, &mut self.untried, &mut self.doomed]
            .map(|set| set.extract_if(first..=last, |_| true).count());
        if first == last
            && queued == [0; 3]
            && let Some(at) = self.flights.carrying(first)
        {
            self.flights.end(at);
        } else if first <= reached && (first < last || queued == [0; 3]) {
            self.flights.end_if(|flight| (first..=last).contains(&flight.sequence));
            self.waiting.retain(|(_, sequence)| !(first..=last).contains(sequence));
        }
    }

    /// Makes a message ready, or has it wait for the retry time in the ledger.
    pub(super) fn schedule(&mut self, sequence: u64, now: Now) {
        self.wait(sequence, self.ledger.tries(sequence).at_ms.saturating_sub(now.unix_ms()), now);
    }

    fn wait(&mut self, sequence: u64, delay_ms: u64, now: Now) {
        match delay_ms {
            0 => self.ready.insert(sequence),
            _ => self.waiting.insert((now.uptime_us.div_ceil(1000) + delay_ms, sequence)),
        };
    }

    /// Spends an attempt on a message whose delivery has ended.
    fn fail(&mut self, sequence: u64, failure: Failure, delay_ms: Option<u32>, clerk: &mut Clerk) {
        let (before, now) = (self.ledger.tries(sequence), clerk.now);
        let for_good = matches!(failure, Failure::Terminal | Failure::Poison);
        let in_twin = self.key.partition.topic().is_twin();
        let spends = clerk.durable && (for_good || !self.rules.paused);
        if spends && for_good && in_twin {
            clerk.notes.push(Note::Discarded(self.key, sequence));
            return self.settle(sequence, clerk);
        }
        let attempts = before.attempts.saturating_add(spends.into());
        let exhausted = self.rules.max_attempts.is_some_and(|most| attempts >= most);
        let doomed = (spends && !in_twin && (for_good || exhausted)).then_some(failure);
        let delay_ms = match (failure, delay_ms) {
            _ if doomed.is_some() => 0,
            (Failure::Lease | Failure::Disconnect, _) => 0,
            (_, Some(delay_ms)) => delay_ms.into(),
            (_, None) => self.backoff_ms(attempts, &mut clerk.rng),
        };
        let losses =
            if failure == Failure::Disconnect { before.losses.saturating_add(1) } else { 0 };
        // At once is no time of day, so no clock can put it off.
        let at_ms = if delay_ms == 0 && doomed.is_none() { 0 } else { now.unix_ms() + delay_ms };
        self.record(sequence, Tries { attempts, losses, at_ms, doomed }, clerk);
        match doomed {
            Some(_) => _ = self.doomed.insert(sequence),
            None => self.wait(sequence, delay_ms, now),
        }
    }

    fn backoff_ms(&self, attempt: u16, rng: &mut fastrand::Rng) -> u64 {
        let doubled = 1 << attempt.saturating_sub(1).min(32);
        let first_ms = self.rules.backoff_ms.unwrap_or(0);
        let backoff_ms = first_ms.saturating_mul(doubled).min(BACKOFF_MAX_MS.max(first_ms));
        backoff_ms + rng.u64(..=backoff_ms / 4)
    }

    fn record(&mut self, sequence: u64, tries: Tries, clerk: &mut Clerk) {
        self.ledger.record(sequence, tries);
        clerk.notes.push(Note::Tried(self.key, sequence, tries));
    }

    /// Ends the leases that are over, and readies the retries that are due. `excused` says that the
    /// member's verdicts may be waiting unread.
    pub fn expire(&mut self, excused: bool, clerk: &mut Clerk) {
        let now_ms = clerk.now.ms();
        if !self.flights.is_empty() && self.flights.earliest_ms <= now_ms {
            for flight in self.flights.end_if(|flight| flight.deadline_ms <= now_ms) {
                match excused {
                    true => _ = self.ready.insert(flight.sequence),
                    false => self.fail(flight.sequence, Failure::Lease, None, clerk),
                }
            }
        }
        while let Some(&(_, sequence)) =
            self.waiting.first().filter(|(due_ms, _)| *due_ms <= now_ms)
        {
            self.waiting.pop_first();
            self.ready.insert(sequence);
        }
        self.status.blocked_until_ms.take_if(|until_ms| *until_ms <= now_ms);
    }

    /// Takes back everything in flight. If the connection was `lost`, the oldest pays for it.
    pub fn recall(&mut self, lost: bool, clerk: &mut Clerk) {
        for (place, flight) in self.flights.end_if(|_| true).into_iter().enumerate() {
            if lost && place == 0 {
                self.fail(flight.sequence, Failure::Disconnect, None, clerk);
                continue;
            }
            if lost {
                let tries = self.ledger.tries(flight.sequence);
                self.record(
                    flight.sequence,
                    Tries { losses: tries.losses.saturating_add(1), ..tries },
                    clerk,
                );
            }
            self.ready.insert(flight.sequence);
        }
    }

    /// Settles a doomed message, whose copy is on its way to the twin.
    pub fn bury(&mut self, sequence: u64, clerk: &mut Clerk) {
        self.doomed.remove(&sequence);
        clerk.notes.push(Note::DeadLettered(self.key, sequence));
        self.settle(sequence, clerk);
    }
}
