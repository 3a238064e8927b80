//! Spends a credit grant on a cursor's messages: retries first, then new ones in order.

use mortarmq_storage::record::Batch;

use super::Cursor;
use super::context::CursorContext;
use super::leases::Lease;
use crate::content::message::{Message, Messages, Position};
use crate::model::{MemberId, Now};
use crate::partition::deliver::messages::{CreditGrant, Next, Run};
use crate::queues::Take;

/// What a delivery adds to a message on the wire, roughly.
const FRAME_BYTES: u64 = 70;
/// A message may be what crashes its consumers if it was in flight when this many connections in a
/// row were lost. It is then delivered alone, so that no other message shares the blame.
const SUSPECT_LOSSES: u8 = 2;

/// A credit grant, as it is being spent.
pub struct Round {
    /// What is left of it.
    pub credit_grant: CreditGrant,
    pub runs: Vec<Run>,
    /// It ended with a message that must stay alone.
    pub alone: bool,
    /// The current cursor has had its share once the grant's count is down to this.
    share_end: u32,
}

impl Round {
    pub fn new(credit_grant: CreditGrant) -> Self {
        Self { credit_grant, runs: Vec::new(), alone: false, share_end: 0 }
    }

    pub fn is_spent(&self) -> bool {
        self.credit_grant.count == 0
            || (self.credit_grant.stored_bytes == 0 && !self.runs.is_empty())
    }

    /// Whether the current cursor may add another message to its run.
    #[inline]
    fn has_room(&self, run: &Run) -> bool {
        self.credit_grant.count > self.share_end
            && (run.count == 0 || self.credit_grant.stored_bytes > 0)
    }

    /// Takes the credit for the next message of a run, or says what that message needs.
    #[inline]
    fn spend(&mut self, message: &Message<'_>, suspect: bool, run: &Run) -> Result<(), Next> {
        let (credit_grant, content) = (&mut self.credit_grant, &message.content);
        let bytes = content.value.len() as u64;
        if suspect || bytes > credit_grant.value_bytes {
            let covered = !suspect && bytes <= credit_grant.first_bytes;
            let is_first = self.runs.is_empty() && run.count == 0;
            if !is_first || !(covered || credit_grant.idle) {
                return Err(if suspect { Next::Alone } else { Next::Wants(bytes as u32) });
            }
            (self.alone, credit_grant.count) = (!covered, 1);
        }
        let stored = bytes + (content.key.len() + content.headers.len()) as u64 + FRAME_BYTES;
        credit_grant.count -= 1;
        credit_grant.value_bytes = credit_grant.value_bytes.saturating_sub(bytes);
        credit_grant.stored_bytes = credit_grant.stored_bytes.saturating_sub(stored);
        Ok(())
    }
}

impl Cursor {
    /// Delivers up to `share` messages. `last` is the partition's, and `cached` its tail cache.
    /// After [`Next::Loading`], the caller has to read [`Cursor::next_sequence`] from disk.
    pub fn deliver(
        &mut self,
        round: &mut Round,
        share: u32,
        last: u64,
        cached: impl Fn(u64) -> Option<Batch>,
        context: &mut CursorContext,
    ) -> Next {
        self.leases.select(round.credit_grant.member);
        round.share_end = round.credit_grant.count.saturating_sub(share);
        let stop = loop {
            self.skip_settled();
            if !self.has_work(last) {
                break Next::Idle;
            }
            if round.is_spent() || round.credit_grant.count <= round.share_end {
                break Next::More;
            }
            let (stream, sequence) = (self.key.partition.stream(), self.next_sequence());
            let copy = self.keys.as_ref().and_then(|keys| keys.copy(sequence));
            let batch = copy.map(|copy| copy.batch(stream, sequence)).or_else(|| cached(sequence));
            let Some(batch) = batch.or_else(|| self.read_ahead.find(sequence).cloned()) else {
                break Next::Loading;
            };
            if batch.body().is_empty() {
                self.pass_gap(sequence, batch.header.last());
                continue;
            }
            let step = match self.redeliveries.next() {
                None => self.deliver_new(round, &batch, context),
                Some(first) => self.deliver_ready(first, round, &batch, context),
            };
            if let Err(stop) = step {
                break stop;
            }
        };
        self.read_ahead.used_ms = context.now.ms();
        self.has_turn = !matches!(stop, Next::Idle | Next::Loading);
        stop
    }

    /// Sets the visibility timeout of a run that was taken from a queue, and adds to `firsts_ms`
    /// when each of its messages was first received.
    pub fn set_visibility_timeout(
        &mut self,
        run: &Run,
        take: &Take,
        context: &CursorContext,
        firsts_ms: &mut Vec<u64>,
    ) {
        for (id, sequence) in run.deliveries() {
            let at = self.leases.select(MemberId::NOBODY).find(id, sequence);
            let at = at.expect("it has just been leased");
            firsts_ms.push(self.hide(at, take.lease_ms, take.retry_id, context));
        }
    }

    /// Holds no more than `bytes`, and goes back to the first message that it gave up.
    pub fn shrink_held(&mut self, bytes: u64) {
        if let Some(first) = self.keys.as_mut().and_then(|keys| keys.shrink_to(bytes)) {
            self.next = self.next.min(first);
        }
    }

    /// Where reading from disk should go on, if the cursor is working through what it read.
    pub fn prefetch(&self) -> Option<u64> {
        // Behind a busy key it goes so slowly that the read could be evicted before it is used.
        if self.held() > 0 || self.lacks_room() {
            return None;
        }
        self.read_ahead.end_of(self.next).filter(|next| self.read_ahead.find(*next).is_none())
    }

    /// Settles sequences that compaction has emptied, so that the floor can pass them.
    fn pass_gap(&mut self, first: u64, last: u64) {
        self.acked.push((first, last - first));
        self.withdraw(first, last);
    }

    fn skip_settled(&mut self) {
        loop {
            self.next = self.next.max(self.ack_state.floor + 1);
            match self.ack_state.settled.at_or_after(self.next) {
                Some((first, last)) if first <= self.next => self.next = last + 1,
                _ if self.dead_letters.contains(&self.next) => self.next += 1,
                _ => return,
            }
        }
    }

    fn deliver_new(
        &mut self,
        round: &mut Round,
        batch: &Batch,
        context: &mut CursorContext,
    ) -> Result<(), Next> {
        let (first, position) = self.next_position;
        let known = first == batch.header.first && position.sequence(batch) <= self.next;
        let mut messages =
            seek(batch, if known { position } else { Position::default() }, self.next);
        let settled =
            self.ack_state.settled.at_or_after(self.next).map_or(u64::MAX, |(first, _)| first);
        let tried =
            self.ack_state.tries.range(self.next..).next().map_or(u64::MAX, |(first, _)| *first);
        let tried = self.lease_log.restored.range(self.next..tried).next().map_or(tried, |at| *at);
        let mut run = self.start_run(batch, messages.position(), 1, context);
        let mut outcome = Ok(());
        self.next_position = (batch.header.first, messages.position());
        while self.next < settled && round.has_room(&run) {
            let Some(message) = messages.next() else { break };
            let special = self.next == tried
                || self.keys.as_ref().is_some_and(|keys| {
                    keys.is_busy(message.content.key) || keys.is_admitted(message.sequence)
                });
            if special {
                if run.count == 0 && self.set_aside(&message, batch, context.now) {
                    (self.next, self.next_position.1) = (self.next + 1, messages.position());
                }
                break;
            }
            outcome = round.spend(&message, false, &run);
            if outcome.is_err() {
                break;
            }
            self.lease(&message, &mut run, context);
            if let Some(keys) = &mut self.keys {
                keys.admit(&message);
            }
            (self.next, self.next_position.1) = (self.next + 1, messages.position());
        }
        round.runs.extend((run.count > 0).then_some(run));
        outcome
    }

    /// Passes a message that cannot go out as a first delivery now. Returns false if there is no
    /// room to hold it.
    fn set_aside(&mut self, message: &Message<'_>, batch: &Batch, now: Now) -> bool {
        let is_restored = self.lease_log.restored.contains(&message.sequence);
        match &mut self.keys {
            Some(keys) if keys.is_admitted(message.sequence) => return true,
            Some(keys) if keys.is_busy(message.content.key) => {
                return is_restored || keys.hold(message, batch.header.appended_us);
            }
            Some(keys) => keys.admit(message),
            None => {}
        }
        if !is_restored {
            let due_ms = self.ack_state.tries(message.sequence).at_ms;
            self.redeliveries.retry(message.sequence, due_ms.saturating_sub(now.unix_ms()), now);
        }
        true
    }

    /// Delivers consecutive ready messages that are on the same attempt.
    fn deliver_ready(
        &mut self,
        first: u64,
        round: &mut Round,
        batch: &Batch,
        context: &mut CursorContext,
    ) -> Result<(), Next> {
        let messages = seek(batch, Position::default(), first);
        if let Some(keys) = self.keys.as_mut().filter(|_| first < batch.header.last()) {
            let rest = Messages::at(batch, messages.position());
            keys.copy_followers(first, rest, batch.header.appended_us);
        }
        let attempts = self.ack_state.tries(first).attempts;
        let mut run =
            self.start_run(batch, messages.position(), attempts.saturating_add(1), context);
        let mut outcome = Ok(());
        for message in messages {
            let tries = self.ack_state.tries(message.sequence);
            let follows =
                self.redeliveries.next() == Some(message.sequence) && tries.attempts == attempts;
            if !follows || !round.has_room(&run) {
                break;
            }
            outcome = round.spend(&message, tries.losses >= SUSPECT_LOSSES, &run);
            if outcome.is_err() {
                break;
            }
            self.retries += u64::from(self.redeliveries.deliver(message.sequence));
            self.lease(&message, &mut run, context);
        }
        round.runs.extend((run.count > 0).then_some(run));
        outcome
    }

    fn start_run(
        &self,
        batch: &Batch,
        position: Position,
        attempt: u16,
        context: &CursorContext,
    ) -> Run {
        Run {
            partition: self.key.partition,
            ownership_epoch: self.ownership.epoch(),
            first_delivery_id: context.last_id + 1,
            attempt,
            count: 0,
            value_bytes: 0,
            batch: batch.clone(),
            position,
        }
    }

    #[inline]
    fn lease(&mut self, message: &Message<'_>, run: &mut Run, context: &mut CursorContext) {
        let value_bytes = message.content.value.len() as u32;
        (run.count, run.value_bytes) = (run.count + 1, run.value_bytes + u64::from(value_bytes));
        let deadline_ms = self.lease_end_ms(context.now);
        self.leases.selected().push(Lease {
            id: context.next_id(),
            sequence: message.sequence,
            deadline_ms,
            appended_us: run.batch.header.appended_us,
            value_bytes,
        });
    }
}

fn seek(batch: &Batch, from: Position, sequence: u64) -> Messages<'_> {
    let mut messages = Messages::at(batch, from);
    for _ in from.sequence(batch)..sequence {
        messages.next();
    }
    messages
}
