//! How deliveries end: by a member's ACK or NACK, a queue's handle, an expired lease, a lost
//! connection or an operator.

use bytes::Bytes;

use super::Cursor;
use super::context::CursorContext;
use super::leases::Lease;
use crate::model::{BACKOFF_MAX_MS, LEADER_EPOCH_SHIFT, MemberId, RequestError};
use crate::partition::deliver::ack_state::AckState;
use crate::partition::deliver::rules::{FailReason, Tries};
use crate::partition::deliver::stored_leases::LeaseChanges;
use crate::partition::publish::{AckKind, Disposition};
use crate::shard::ControlRecord;

const DETAILS_MAX: usize = 1024;

impl Cursor {
    /// Acts on a member's ACK, NACK or lease renewal.
    #[inline]
    pub fn handle_disposition(
        &mut self,
        disposition: &Disposition,
        context: &mut CursorContext,
    ) -> Result<(), RequestError> {
        let AckKind::AckSpan(earlier) = disposition.ack_kind else {
            return self.handle_one(disposition, context);
        };
        (0..=u64::from(earlier)).rev().try_for_each(|back| {
            let sequence = disposition.sequence.saturating_sub(back);
            let delivery_id = disposition.delivery_id.saturating_sub(back);
            let ack_kind = AckKind::Ack { cumulative: false };
            let single = Disposition { sequence, delivery_id, ack_kind, ..*disposition };
            self.handle_one(&single, context)
        })
    }

    #[inline]
    fn handle_one(
        &mut self,
        disposition: &Disposition,
        context: &mut CursorContext,
    ) -> Result<(), RequestError> {
        let &Disposition { sequence, delivery_id, ack_kind, .. } = disposition;
        let owns = self.ownership.accepts(disposition.member, disposition.ownership_epoch);
        let lease = self.leases.select(disposition.member).find(delivery_id, sequence);
        let settled = lease.is_none() && self.is_decided(sequence);
        match (ack_kind, lease) {
            (AckKind::Ack { cumulative: false }, _) if settled => {}
            _ if !owns => return Err(RequestError::StaleOwner),
            (AckKind::Ack { cumulative }, _) => {
                let earlier =
                    || settled || (delivery_id <= context.last_id && self.was_delivered(sequence));
                if lease.is_none() && !earlier() {
                    return Err(RequestError::UnknownDelivery);
                }
                self.acknowledge(disposition, lease, cumulative, context);
            }
            (AckKind::Progress { cumulative }, _) if lease.is_some() || (cumulative && settled) => {
                let deadline_ms = self.lease_end_ms(context.now);
                if let Some(at) = lease {
                    self.leases.selected().renew(at, deadline_ms);
                }
                if cumulative {
                    self.leases.selected().renew_before(delivery_id, deadline_ms);
                }
            }
            (AckKind::Progress { .. } | AckKind::Hold(_), _) | (_, None) => {
                return Err(RequestError::UnknownDelivery);
            }
            (ack_kind, Some(at)) => {
                let lease = self.leases.selected().end(at);
                match ack_kind {
                    AckKind::Retry { delay_ms } => {
                        self.fail(sequence, FailReason::Nack, delay_ms, context)
                    }
                    AckKind::Reject { poison } => {
                        let failure =
                            if poison { FailReason::Poison } else { FailReason::Terminal };
                        self.fail(sequence, failure, None, context)
                    }
                    _ => self.give_back(&lease, disposition.member, context),
                }
            }
        }
        Ok(())
    }

    /// Acts for whoever shows the handle of a queue's delivery. The listener has checked the
    /// handle, so an ACK holds under any leader, and whatever has become of the lease.
    pub fn settle_by_handle(
        &mut self,
        disposition: &Disposition,
        context: &mut CursorContext,
    ) -> Result<(), RequestError> {
        let &Disposition { sequence, delivery_id, ack_kind, .. } = disposition;
        let leases = self.leases.select(MemberId::NOBODY);
        match (ack_kind, leases.find(delivery_id, sequence)) {
            (AckKind::Ack { .. }, lease) => {
                // The job is done, so cancel its dead letter if that is not written yet.
                self.dead_letters.remove(&sequence);
                self.acknowledge(disposition, lease, false, context)
            }
            (AckKind::Hold(0), Some(at)) => {
                leases.end(at);
                self.fail(sequence, FailReason::Lease, None, context);
            }
            (AckKind::Hold(ms), Some(at)) => {
                self.hide(at, ms.into(), None, context);
                context.leases_are_due = true;
            }
            (AckKind::Release, Some(_)) => self.release_hidden(delivery_id, sequence, context),
            _ => return Err(RequestError::UnknownDelivery),
        }
        Ok(())
    }

    /// Gives a queue's delivery back untried, if it is in flight.
    pub fn release_hidden(&mut self, id: u64, sequence: u64, context: &mut CursorContext) {
        let leases = self.leases.select(MemberId::NOBODY);
        if let Some(at) = leases.find(id, sequence) {
            let lease = leases.end(at);
            self.give_back(&lease, MemberId::NOBODY, context);
        }
    }

    fn give_back(&mut self, lease: &Lease, holder: MemberId, context: &mut CursorContext) {
        self.unlease(lease, holder, context);
        self.redeliveries.give_back(lease.sequence);
    }

    /// Whether a message is settled. One that is out of attempts counts as settled too, or a late
    /// ACK's effect would depend on how soon its dead letter is made.
    fn is_decided(&self, sequence: u64) -> bool {
        sequence > 0
            && (self.ack_state.is_settled(sequence) || self.dead_letters.contains(&sequence))
    }

    fn was_delivered(&self, sequence: u64) -> bool {
        let passed = match &self.keys {
            Some(keys) => keys.is_admitted(sequence) && keys.blocker(sequence).is_none(),
            None => (1..self.next).contains(&sequence),
        };
        (passed || self.lease_log.restored.contains(&sequence))
            && !self.redeliveries.is_untried(sequence)
    }

    #[inline]
    fn acknowledge(
        &mut self,
        disposition: &Disposition,
        lease: Option<usize>,
        cumulative: bool,
        context: &mut CursorContext,
    ) {
        if cumulative {
            let through = disposition.delivery_id.saturating_add(lease.is_some().into());
            while let Some(earlier) = self.leases.selected().end_before(through) {
                self.handled(&earlier, context);
            }
        } else if let Some(at) = lease {
            let lease = self.leases.selected().end(at);
            self.handled(&lease, context);
        }
        if lease.is_none() && !self.is_decided(disposition.sequence) {
            self.stage_ack(disposition.sequence);
            self.unqueue(disposition.sequence, disposition.sequence);
            self.settle(disposition.sequence, context);
        }
    }

    #[inline]
    fn handled(&mut self, lease: &Lease, context: &mut CursorContext) {
        if let Some(e2e) = &mut context.e2e {
            e2e.insert(context.now.unix_us.saturating_sub(lease.appended_us), 1, context.now.ms());
        }
        self.stage_ack(lease.sequence);
        self.settle(lease.sequence, context);
    }

    #[inline]
    fn stage_ack(&mut self, sequence: u64) {
        match self.acked.last_mut() {
            Some((first, more)) if *first + *more + 1 == sequence => *more += 1,
            _ => self.acked.push((sequence, 0)),
        }
    }

    /// Settles a message that is in no queue. Its key stays busy until that is committed.
    #[inline]
    fn settle(&mut self, sequence: u64, context: &CursorContext) {
        self.ack_state.settle(sequence, sequence);
        if !self.lease_log.restored.is_empty() {
            self.lease_log.restored.remove(&sequence);
        }
        if let Some(keys) = &mut self.keys {
            keys.settle(sequence, context.durable);
        }
    }

    /// Settles messages, wherever they are, because a committed entry has.
    pub fn withdraw(&mut self, first: u64, last: u64) {
        if self.ack_state.unsettled(first, last).next().is_some() {
            self.unqueue(first, last);
            self.ack_state.settle(first, last);
            self.lease_log.restored.extract_if(first..=last, |_| true).for_each(drop);
        }
        self.release(first, last);
    }

    /// Frees the keys of the messages that the replicated ack state has settled.
    pub fn free_keys(&mut self, committed: &AckState) {
        while let Some(done) = self.keys.as_mut().and_then(|keys| keys.poll_committed(committed)) {
            self.release(done, done);
        }
    }

    /// Frees the keys of messages whose settling is committed.
    fn release(&mut self, first: u64, last: u64) {
        let Some(keys) = &mut self.keys else { return };
        keys.release(first, last, |freed| {
            // It was settled while it was held, and frees the key in its turn when that commits.
            if self.ack_state.is_settled(freed) {
                return;
            }
            // It may have a retry time from before a failover. That is ignored: it has already
            // waited for its key.
            self.redeliveries.free(freed, self.ack_state.tries(freed).attempts == 0);
        });
    }

    fn unqueue(&mut self, first: u64, last: u64) {
        let reached = self.keys.as_ref().map_or(self.next - 1, |keys| keys.reached());
        let reached = reached.max(self.lease_log.restored.last().copied().unwrap_or(0));
        let was_ready = self.redeliveries.remove_ready(first, last);
        let was_dead = self.dead_letters.extract_if(first..=last, |_| true).count() > 0;
        let was_queued = was_ready || was_dead;
        let carrier = (first == last && !was_queued).then(|| self.leases.carrying(first));
        if let Some((holder, at, _)) = carrier.flatten() {
            self.leases.select(holder).end(at);
        } else if first <= reached && (first < last || !was_queued) {
            self.leases.end_if(|lease| (first..=last).contains(&lease.sequence));
            self.redeliveries.remove_waiting(first, last);
        }
    }

    /// Stores the reason why a message has just failed. The number of reasons kept for messages
    /// that will be retried is limited by `DETAILS_MAX`.
    pub fn explain(&mut self, sequence: u64, detail: &[u8], context: &mut CursorContext) {
        let details = &self.ack_state.details;
        let is_kept = details.len() < DETAILS_MAX
            || details.contains_key(&sequence)
            || self.dead_letters.contains(&sequence);
        if is_kept && self.ack_state.tries.contains_key(&sequence) {
            let detail = Bytes::copy_from_slice(detail);
            self.ack_state.explain(sequence, detail.clone());
            context.records.push(ControlRecord::Detail(self.key, sequence, detail));
        }
    }

    /// Spends an attempt on a message whose delivery has ended.
    fn fail(
        &mut self,
        sequence: u64,
        failure: FailReason,
        delay_ms: Option<u32>,
        context: &mut CursorContext,
    ) {
        let (before, now) = (self.ack_state.tries(sequence), context.now);
        let for_good = matches!(failure, FailReason::Terminal | FailReason::Poison);
        let in_dlq = self.key.partition.topic().is_dlq();
        let spends = context.durable && (for_good || !self.rules.paused);
        if spends && for_good && in_dlq {
            context.records.push(ControlRecord::Discarded(self.key, sequence));
            return self.settle(sequence, context);
        }
        let attempts = before.attempts.saturating_add(spends.into());
        let exhausted = self.rules.max_attempts.is_some_and(|most| (1..=attempts).contains(&most));
        let dead_letter = (spends && !in_dlq && (for_good || exhausted)).then_some(failure);
        let delay_ms = match (failure, delay_ms) {
            _ if dead_letter.is_some() => 0,
            (FailReason::Lease | FailReason::Disconnect, _) => 0,
            (_, Some(delay_ms)) => delay_ms.into(),
            (_, None) => self.backoff_ms(attempts, &mut context.rng),
        };
        let losses =
            if failure == FailReason::Disconnect { before.losses.saturating_add(1) } else { 0 };
        // A retry that is due at once is stored as 0, so that no clock can put it off.
        let at_ms =
            if delay_ms == 0 && dead_letter.is_none() { 0 } else { now.unix_ms() + delay_ms };
        self.record(sequence, Tries { attempts, losses, at_ms, dead_letter }, context);
        match dead_letter {
            Some(_) => _ = self.dead_letters.insert(sequence),
            None => self.redeliveries.retry(sequence, delay_ms, now),
        }
    }

    fn backoff_ms(&self, attempt: u16, rng: &mut fastrand::Rng) -> u64 {
        let doubled = 1 << attempt.saturating_sub(1).min(32);
        let first_ms = self.rules.backoff_ms.unwrap_or(0);
        let backoff_ms = first_ms
            .saturating_mul(doubled)
            .min(self.rules.max_backoff_ms.unwrap_or(BACKOFF_MAX_MS.max(first_ms)));
        backoff_ms + rng.u64(..=backoff_ms / 4)
    }

    fn record(&mut self, sequence: u64, tries: Tries, context: &mut CursorContext) {
        self.ack_state.record(sequence, tries);
        // The lease is over, but the log may not know yet when its message was first taken.
        if let Some(lease @ Some(_)) = self.lease_log.changes.remove(&sequence) {
            let (owner, leases) = (self.lease_log.written_owner, vec![(sequence, lease)]);
            context.records.push(ControlRecord::Leased(self.key, LeaseChanges { owner, leases }));
        }
        context.records.push(ControlRecord::Tried(self.key, sequence, tries));
    }

    /// Ends the leases that are over, and readies the retries that are due. `is_excused` says that
    /// a holder's ACKs and NACKs may be waiting unread.
    pub fn expire(&mut self, is_excused: impl Fn(MemberId) -> bool, context: &mut CursorContext) {
        let now_ms = context.now.ms();
        if self.leases.earliest_ms().is_some_and(|earliest_ms| earliest_ms <= now_ms) {
            for (holder, lease) in self.leases.end_if(|lease| lease.deadline_ms <= now_ms) {
                if is_excused(holder) {
                    self.unlease(&lease, holder, context);
                    self.redeliveries.retry(lease.sequence, 0, context.now);
                } else {
                    self.fail(lease.sequence, FailReason::Lease, None, context);
                }
            }
        }
        self.redeliveries.advance(now_ms);
        self.read_ahead.unblock(now_ms);
    }

    /// Takes back all that a holder has in flight. If its connection was `lost`, the oldest spends
    /// an attempt.
    pub fn recall(&mut self, holder: MemberId, lost: bool, context: &mut CursorContext) {
        for (index, lease) in self.leases.select(holder).end_if(|_| true).into_iter().enumerate() {
            let (sequence, tries) = (lease.sequence, self.ack_state.tries(lease.sequence));
            if !lost {
                self.give_back(&lease, holder, context);
            } else if index == 0 {
                self.fail(sequence, FailReason::Disconnect, None, context);
            } else {
                let losses = tries.losses.saturating_add(1);
                self.record(sequence, Tries { losses, ..tries }, context);
                self.redeliveries.retry(sequence, 0, context.now);
            }
        }
    }

    /// Takes back, untried, what a member was given up to this leader epoch. Says whether there was any.
    pub fn recall_through(
        &mut self,
        member: MemberId,
        leader_epoch: u64,
        context: &mut CursorContext,
    ) -> bool {
        let is_void = |lease: &Lease| lease.id >> LEADER_EPOCH_SHIFT <= leader_epoch;
        let void = self.leases.select(member).end_if(is_void);
        for lease in &void {
            self.give_back(lease, member, context);
        }
        !void.is_empty()
    }

    /// Settles a message whose dead letter is in the next entry.
    pub fn dead_lettered(&mut self, sequence: u64, context: &mut CursorContext) {
        assert!(self.dead_letters.remove(&sequence), "a message is dead-lettered once");
        context.records.push(ControlRecord::DeadLettered(self.key, sequence));
        self.settle(sequence, context);
    }
}
