//! What the dispatcher does for queues, whose messages are taken by connections that are not
//! members.

use super::pollers::Pollers;
use super::{Dispatcher, late_deletes};
use crate::model::{ConnectionId, GroupId, MemberId, RequestError};
use crate::partition::deliver::cursor::Round;
use crate::partition::deliver::messages::{CreditGrant, Next};
use crate::partition::publish::{AckKind, Disposition};
use crate::queues::{Take, Taken};
use crate::shard::{ControlRecord, CursorKey, Outgoing, ShardState};

/// A queue counts as consumed for this long after a take.
const POLLED_MS: u64 = 60_000;

impl Dispatcher {
    /// Keeps a shared group's cursors attended, for as long as the shard leads.
    fn open_queue(&mut self, group: GroupId, state: &ShardState) -> Result<(), RequestError> {
        if !state.is_shared_group(group) {
            return Err(RequestError::UnknownGroup);
        }
        let pool = self.attend(group, state);
        pool.pollers.get_or_insert_with(|| Pollers::new(&pool.cursors, state));
        Ok(())
    }

    pub(super) fn pollers(&mut self, group: GroupId) -> Option<&mut Pollers> {
        self.pools.get_mut(&group)?.pollers.as_mut()
    }

    pub fn is_polled(&self, group: GroupId) -> bool {
        let seen_ms = self.pools.get(&group).and_then(|pool| pool.pollers.as_ref()?.seen_ms);
        seen_ms.is_some_and(|seen_ms| self.context.now.ms() < seen_ms + POLLED_MS)
    }

    /// Readies the cursors for a take, which has to follow the next review. If it repeats an earlier
    /// one, what that got is given back. Returns how many messages those are.
    pub fn prepare_take(&mut self, take: &Take, state: &ShardState) -> Result<u32, RequestError> {
        let mut count = 0;
        self.open_queue(take.group, state)?;
        let lost = take.retry_id.and_then(|id| self.pollers(take.group)?.recall(id));
        for (partition, id, sequence) in lost.into_iter().flatten() {
            if let Some(cursor) = self.cursors.touch(CursorKey { partition, group: take.group }) {
                cursor.release_hidden(id, sequence, &mut self.context);
                count += u32::from(!cursor.ack_state().is_settled(sequence));
            }
        }
        Ok(count)
    }

    pub fn take(&mut self, take: &Take, state: &ShardState, out: &mut Outgoing) -> Taken {
        let &Take { connection, group, count, bytes, .. } = take;
        let credit_grant = CreditGrant {
            connection,
            member: MemberId::NOBODY,
            count,
            value_bytes: bytes,
            first_bytes: bytes,
            idle: take.takes_any,
            stored_bytes: bytes,
        };
        let mut round = Round::new(credit_grant);
        let (next, runs, mut firsts_ms) =
            (self.spend_shared(group, &mut round, state), round.runs, Vec::new());
        for run in &runs {
            let cursor = self.cursors.get_mut(CursorKey { partition: run.partition, group });
            let cursor = cursor.expect("it has just delivered");
            cursor.set_visibility_timeout(run, take, &self.context, &mut firsts_ms);
        }

        let waits = take.waits && next == Next::Idle && runs.is_empty();
        match waits || next == Next::Loading {
            true => self.waiting.insert((connection, group)),
            false => self.waiting.remove(&(connection, group)),
        };
        let seen_ms = (count > 0).then_some(self.context.now.ms());
        let pollers = self.pollers(group).expect("the take was prepared");
        pollers.leave(connection);
        pollers.seen_ms = pollers.seen_ms.max(seen_ms);
        if waits {
            pollers.wait(connection);
        } else if next == Next::Loading {
            pollers.wait_for_read(connection);
        }
        if let Some(id) = take.retry_id.filter(|_| !runs.is_empty()) {
            pollers.remember(id, &runs);
        }
        self.call(group, state, out);
        Taken { runs, firsts_ms, next }
    }

    pub fn stop_waiting(
        &mut self,
        connection: ConnectionId,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        let range = (connection, GroupId(0))..=(connection, GroupId(u64::MAX));
        for (_, group) in self.waiting.extract_if(range, |_| true).collect::<Vec<_>>() {
            if let Some(pollers) = self.pollers(group) {
                pollers.leave(connection);
                self.call(group, state, out);
            }
        }
    }

    pub(super) fn settle_hidden(
        &mut self,
        disposition: &Disposition,
        state: &ShardState,
    ) -> Result<(), RequestError> {
        let &Disposition { partition, group, sequence, .. } = disposition;
        self.open_queue(group, state)?;
        // A salvage can take back sequences that were given out.
        let exists = state.last_of(partition) >= Some(sequence);
        let key = CursorKey { partition, group };
        let cursor =
            self.cursors.touch(key).filter(|_| exists).ok_or(RequestError::UnknownDelivery)?;
        let is_ack = matches!(disposition.ack_kind, AckKind::Ack { .. });
        if !is_ack || !cursor.ack_state().is_settled(sequence) {
            return cursor.settle_by_handle(disposition, &mut self.context);
        }
        if late_deletes::withdraws_letter(key, sequence, &self.cursors, state)? {
            self.context.records.push(ControlRecord::LetterWithdrawn(key, sequence));
        }
        Ok(())
    }

    /// Wakes all of a queue's pollers, so that they retry and get the error that says why it is
    /// closed.
    pub(super) fn close_queue(&mut self, group: GroupId, out: &mut Outgoing) {
        if let Some(mut pollers) = self.pools.get_mut(&group).and_then(|pool| pool.pollers.take()) {
            pollers.call(u64::MAX, group, out);
            pollers.wake_loaders(group, out);
            self.leave_if_unattended(group);
        }
    }
}
