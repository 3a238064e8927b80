//! What the dispatcher does for queues, whose messages are taken by connections that are no members.

use super::Dispatcher;
use crate::mail::{Disposition, Loan, Next, Take, Taken, Verdict};
use crate::model::{ConnectionId, GroupId, MemberId, Refusal};
use crate::shard::lane::Round;
use crate::shard::outgoing::Outgoing;
use crate::state::{LaneKey, ShardState};

/// A queue counts as consumed for this long after a take.
const POLLED_MS: u64 = 60_000;

impl Dispatcher {
    /// Keeps a shared group's lanes attended, for as long as the shard leads.
    fn open_queue(&mut self, group: GroupId, state: &ShardState) -> Result<(), Refusal> {
        state.groups.get(&group).filter(|known| known.rules.shared).ok_or(Refusal::UnknownGroup)?;
        self.attend(group, state).takers.get_or_insert_default();
        Ok(())
    }

    pub fn is_polled(&self, group: GroupId) -> bool {
        let seen_ms = self.pools.get(&group).and_then(|pool| pool.takers.as_ref()?.seen_ms);
        seen_ms.is_some_and(|seen_ms| self.context.now.ms() < seen_ms + POLLED_MS)
    }

    /// Readies the lanes for a take, which has to follow the next review.
    pub fn prepare_take(&mut self, take: &Take, state: &ShardState) -> Result<(), Refusal> {
        self.open_queue(take.group, state)?;
        let takers = self.pools.get_mut(&take.group).and_then(|pool| pool.takers.as_mut());
        let lost = takers.zip(take.retry_id).map(|(takers, id)| takers.recall(id));
        for (partition, id, sequence) in lost.into_iter().flatten() {
            let lane = self.lanes.touch(LaneKey { partition, group: take.group });
            lane.map(|lane| lane.release_loose(id, sequence));
        }
        Ok(())
    }

    pub fn take(&mut self, take: &Take, state: &ShardState, out: &mut Outgoing) -> Taken {
        let &Take { connection, group, count, bytes, .. } = take;
        let loan = Loan {
            connection,
            member: MemberId::NOBODY,
            count,
            value_bytes: bytes,
            first_bytes: bytes,
            idle: take.takes_any,
            stored_bytes: bytes,
        };
        let mut round = Round { loan, runs: Vec::new(), alone: false };
        let (next, runs, mut firsts_ms) =
            (self.spend_shared(group, &mut round, state), round.runs, Vec::new());
        for run in &runs {
            let lane = self.lanes.get_mut(LaneKey { partition: run.partition, group });
            lane.expect("it has just delivered").loosen(
                run,
                take.lease_ms,
                &self.context,
                &mut firsts_ms,
            );
        }

        let takers = self.pools.get_mut(&group).and_then(|pool| pool.takers.as_mut());
        let takers = takers.expect("the take was prepared");
        takers.leave(connection);
        takers.seen_ms = takers.seen_ms.max((count > 0).then_some(self.context.now.ms()));
        let waits = take.waits && next == Next::Idle && runs.is_empty();
        if waits {
            takers.wait(connection);
        } else if next == Next::Loading {
            takers.wait_for_read(connection);
        }
        match waits || next == Next::Loading {
            true => self.waiting.insert((connection, group)),
            false => self.waiting.remove(&(connection, group)),
        };
        take.retry_id
            .filter(|_| !runs.is_empty())
            .into_iter()
            .for_each(|id| takers.remember(id, &runs));
        self.call(group, state, out);
        Taken { runs, firsts_ms, next }
    }

    pub fn stop_waiting(
        &mut self,
        connection: ConnectionId,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        let own = (connection, GroupId(0))..=(connection, GroupId(u64::MAX));
        for (_, group) in self.waiting.extract_if(own, |_| true).collect::<Vec<_>>() {
            if let Some(takers) = self.pools.get_mut(&group).and_then(|pool| pool.takers.as_mut()) {
                takers.leave(connection);
                self.call(group, state, out);
            }
        }
    }

    pub(super) fn settle_loose(
        &mut self,
        disposition: &Disposition,
        state: &ShardState,
    ) -> Result<(), Refusal> {
        let &Disposition { partition, group, sequence, .. } = disposition;
        self.open_queue(group, state)?;
        // A salvage can take back sequences that were given out.
        let exists = state.last_of(partition) >= Some(sequence);
        let key = LaneKey { partition, group };
        let lane = self.lanes.touch(key).filter(|_| exists).ok_or(Refusal::UnknownDelivery)?;
        match disposition.verdict {
            Verdict::Ack { .. } if lane.ledger.is_settled(sequence) => {
                self.delete_late(key, sequence, state)
            }
            _ => lane.judge_loose(disposition, &mut self.context),
        }
    }

    /// Has all that wait for a queue come again, to hear why it is closed.
    pub(super) fn close_queue(&mut self, group: GroupId, out: &mut Outgoing) {
        if let Some(mut takers) = self.pools.get_mut(&group).and_then(|pool| pool.takers.take()) {
            takers.call(u64::MAX, group, out);
            takers.wake_loaders(group, out);
            self.leave_if_unattended(group);
        }
    }
}
