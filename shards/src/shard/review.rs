//! Draws the consequences of what happened to lanes: credit, timers, hand-overs and new work.

use super::{Leadership, Shard, post};
use crate::mail::ToConnection;
use crate::mail::internal::{Envelope, Subscriber};
use crate::state::{ControlRecord, LaneKey};

impl Shard {
    pub(super) fn touch(&mut self, key: LaneKey) {
        if let Some(lane) = self.lanes.get_mut(&key) {
            lane.touch(&mut self.touched);
        }
    }

    /// The replicated ledger of a lane has settled more, which may free some of its keys.
    pub(super) fn settling_committed(&mut self, key: LaneKey) {
        if let Some(lane) = self.lanes.get_mut(&key).filter(|lane| lane.is_settling())
            && let Some(partition) = self.state.partitions.get(&key.partition)
            && let Some(committed) = partition.groups.get(&key.group)
        {
            lane.free_keys(committed);
            lane.touch(&mut self.touched);
        }
    }

    pub(super) fn fire_timers(&mut self) {
        let now_ms = self.context.now.ms();
        while let Some(&(_, key)) = self.timers.first().filter(|(due_ms, _)| *due_ms <= now_ms) {
            self.timers.pop_first();
            let owner = self.lanes.get(&key).and_then(|lane| lane.owner);
            let member = owner.and_then(|owner| self.members.get(&owner.subscriber.member));
            let excused = member.is_some_and(|m| {
                m.excused_until_ms > now_ms || self.holds(m.subscriber.connection)
            });
            let Some(lane) = self.lanes.get_mut(&key) else { continue };
            lane.status.armed_ms = None;
            lane.expire(excused, &mut self.context);
            self.touch(key);
        }
    }

    pub(super) fn review_lanes(&mut self) {
        if self.is_waiting() {
            return;
        }
        let mut ended: Option<(Subscriber, u32, u64)> = None;
        let mut touched = std::mem::take(&mut self.touched);
        for key in touched.drain(..) {
            let Some(lane) = self.lanes.get_mut(&key) else { continue };
            match (lane.take_ended(), &mut ended) {
                (None, _) => {}
                (Some((subscriber, count, bytes)), Some(sum)) if sum.0 == subscriber => {
                    *sum = (subscriber, sum.1 + count, sum.2 + bytes);
                }
                (Some(own), other) => self.outbox.extend(other.replace(own).map(credit)),
            }
            let moves = lane.owner.map(|owner| (owner.subscriber, owner.revoked))
                != lane.target.0.map(|subscriber| (subscriber, false));
            if !lane.dead_letters.is_empty() {
                self.move_dead_letters(key);
            }
            if moves {
                self.hand_over(key);
            }
            self.requeue(key);
        }
        self.touched = touched;
        self.balance_holding();
        self.outbox.extend(ended.map(credit));
        // Verdicts that were refused must not commit, or a key's later message could be settled
        // before its earlier one.
        if self.leadership != Leadership::Serving {
            self.collect_acks();
            self.context.records.retain(|record| matches!(record, ControlRecord::Era(_)));
        }
    }

    pub(super) fn requeue(&mut self, key: LaneKey) {
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        lane.status.touched = false;
        if lane.has_acks() && !std::mem::replace(&mut lane.status.has_acks, true) {
            self.with_acks.push(key);
        }
        if let Some(due_ms) =
            lane.due_ms().filter(|due_ms| lane.status.armed_ms.is_none_or(|armed| *due_ms < armed))
        {
            lane.status
                .armed_ms
                .replace(due_ms)
                .map(|armed_ms| self.timers.remove(&(armed_ms, key)));
            self.timers.insert((due_ms, key));
        }
        self.holding.account(lane);
        self.loading.account(lane);

        let waits = lane.status.loading || lane.status.blocked_until_ms.is_some();
        let Some(member) =
            lane.owner.and_then(|owner| self.members.get_mut(&owner.subscriber.member))
        else {
            return;
        };
        let last = self.state.partitions.get(&key.partition).map_or(0, |partition| partition.last);
        let arrived = !lane.status.queued && !waits && lane.has_work(last);
        if arrived {
            lane.status.queued = true;
            // What was just read is used first, before it can be evicted.
            match std::mem::take(&mut lane.status.loaded) {
                true => member.queue.push_front(key.partition),
                false => member.queue.push_back(key.partition),
            }
        }
        if !member.announced
            && (arrived || (member.awaits_ready && !lane.status.loading && !lane.status.queued))
        {
            self.outbox.push(member.announce(self.id));
        }
    }
}

pub(super) fn credit((subscriber, count, value_bytes): (Subscriber, u32, u64)) -> Envelope {
    post(
        subscriber.connection,
        ToConnection::Ended { member: subscriber.member, count, value_bytes },
    )
}
