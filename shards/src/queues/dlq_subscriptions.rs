//! What dead-letter subscriptions change about a partition of a dead-letter topic.
//!
//! A dead letter that no group reads is kept. A dead-letter subscription reads only its own, so it
//! must not let the floor pass the others.

use roaring::RoaringTreemap;

use crate::model::{GroupId, PartitionId};
use crate::partition::Partition;
use crate::shard::{Change, CursorKey};

impl Partition {
    pub fn has_dlq_subscriptions(&self) -> bool {
        self.groups.dlq_subscriptions().next().is_some()
    }

    fn has_only_dlq_subscriptions(&self) -> bool {
        !self.groups.is_empty() && self.groups.readers().next().is_none()
    }

    /// Makes every dead-letter subscription except `to` skip a dead letter.
    pub(crate) fn offer(
        &mut self,
        id: PartitionId,
        letter: u64,
        to: Option<GroupId>,
        changes: &mut Vec<Change>,
    ) {
        for group in Vec::from_iter(self.groups.dlq_subscriptions().map(|(group, _)| group)) {
            if to == Some(group) {
                self.claimed.insert(letter);
            } else if let Some(mut ack_state) = self.groups.get_mut(&group) {
                ack_state.settle(letter, letter);
                changes.push(Change::Withdrawn(CursorKey { partition: id, group }, letter, letter));
            }
        }
    }

    pub(crate) fn is_unclaimed(&self, letter: u64) -> bool {
        !self.claimed.contains(letter) && !self.redriven.contains(letter)
    }

    /// How far the floor may go, once every group has reached `floor`.
    #[inline]
    pub(crate) fn before_unclaimed(&self, floor: u64) -> u64 {
        if floor <= self.ack_floor || !self.has_only_dlq_subscriptions() {
            return floor;
        }
        (self.ack_floor..floor).find(|before| self.is_unclaimed(before + 1)).unwrap_or(floor)
    }

    pub(crate) fn unclaimed(&self, first: u64, last: u64) -> RoaringTreemap {
        let mut all = RoaringTreemap::new();
        all.insert_range(first.max(self.ack_floor + 1)..last + 1);
        all - &self.claimed - &self.redriven
    }

    /// How many of its dead letters are still unhandled.
    pub fn waiting_letters(&self) -> u64 {
        let dlq_subscriptions = self.groups.dlq_subscriptions();
        let offered: u64 =
            dlq_subscriptions.map(|(_, ack_state)| ack_state.count_unsettled(0, self.last)).sum();
        offered + self.unclaimed(0, self.last).len()
    }

    /// Drops the dead letters in `first..=last` that no group will settle.
    pub(crate) fn drop_unclaimed(&mut self, first: u64, last: u64) {
        if self.has_only_dlq_subscriptions() {
            let unclaimed = self.unclaimed(first, last);
            self.dropped |= &unclaimed;
            self.claimed |= unclaimed;
        }
    }
}
