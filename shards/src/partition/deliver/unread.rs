//! The messages of a partition that wait for their first reader.
//!
//! A group that starts after a message has not settled it. If no group starts before it, and no
//! deleted one has settled it, it is *unread*, and the floor stops there as it does when there is
//! no group. The same holds for what a queue passes over because a deleted queue of its name
//! discarded it.

use roaring::RoaringTreemap;

use super::ack_state::AckState;
use crate::model::GroupId;
use crate::partition::state::{Fate, Partition};

fn count_within(set: &RoaringTreemap, (first, last): (u64, u64)) -> u64 {
    set.rank(last) - set.rank(first - 1)
}

impl Partition {
    /// Moves a group's start forward, which settles nothing.
    pub(crate) fn start_after(&mut self, group: GroupId, start: u64) {
        let Some(mut ack_state) = self.groups.get_mut(&group) else { return };
        if start <= ack_state.floor {
            return;
        }
        for (first, last) in ack_state.handled().take_while(|(first, _)| *first <= start) {
            self.orphaned.insert(first, last.min(start));
        }
        ack_state.start = start;
        ack_state.settle(0, start);
    }

    /// Records where a Kafka group has started, unless it has a committed offset.
    pub(crate) fn begin(&mut self, group: GroupId, start: u64) {
        if self.groups.get(&group).is_some_and(|ack_state| ack_state.committed_offset.is_none()) {
            self.start_after(group, start.min(self.last));
        }
    }

    /// Keeps some messages from a group, and leaves them for others.
    pub(crate) fn pass_over(&mut self, group: GroupId, first: u64, last: u64) {
        self.reach(last);
        let Some(mut ack_state) = self.groups.get_mut(&group) else { return };
        let unsettled: Vec<_> = ack_state.unsettled(first, last).collect();
        ack_state.passed_over.insert_all(unsettled);
        ack_state.settle(first, last);
    }

    /// How far the floor may go, once every group has reached `floor`.
    #[inline]
    pub(crate) fn before_unread(&self, floor: u64) -> u64 {
        let readers = || self.groups.readers();
        let Some(earliest) = readers()
            .next()
            .filter(|ack_state| self.may_leave_unread(ack_state) && !self.drops_unread)
        else {
            return floor;
        };
        let next = self.ack_floor + 1;
        std::iter::once((next, earliest.start.min(floor)))
            .chain(earliest.passed_over.within(next, floor))
            .flat_map(|(first, last)| self.orphaned.gaps(first, last))
            .flat_map(|(first, last)| first..=last)
            .filter(|sequence| self.still_waits(*sequence))
            .find(|sequence| {
                let mut earlier = readers().take_while(|ack_state| ack_state.start < *sequence);
                earlier.all(|ack_state| ack_state.passes_over(*sequence))
            })
            .map_or(floor, |unread| unread - 1)
    }

    #[inline]
    fn may_leave_unread(&self, ack_state: &AckState) -> bool {
        ack_state.start > self.ack_floor || !ack_state.passed_over.is_empty()
    }

    /// Whether a message that every group passes over has not been dropped, claimed or redriven.
    fn still_waits(&self, sequence: u64) -> bool {
        !self.dropped.contains(sequence) && self.is_unclaimed(sequence)
    }

    /// The ranges above the floor that no group has settled or is going to. Where a Kafka group has
    /// no commit, nobody knows yet where it will start.
    fn passed_over(&self, is_kafka: impl Fn(GroupId) -> bool) -> Vec<(u64, u64)> {
        let mut taken = Vec::new();
        for (&group, ack_state) in
            self.groups.iter().filter(|(_, ack_state)| !ack_state.is_dlq_subscription)
        {
            if ack_state.committed_offset.is_none() && is_kafka(group) {
                taken.extend(ack_state.passed());
            } else if self.may_leave_unread(ack_state) {
                taken.extend(ack_state.passed_over.gaps(ack_state.start + 1, self.last));
            } else {
                return Vec::new();
            }
        }
        let mut read = self.orphaned.clone();
        read.insert_all(taken);
        read.gaps(self.ack_floor + 1, self.last).collect()
    }

    pub fn is_unread(&self, sequence: u64, is_kafka: impl Fn(GroupId) -> bool) -> bool {
        let holds = |&(first, last): &(u64, u64)| (first..=last).contains(&sequence);
        self.still_waits(sequence) && self.passed_over(is_kafka).iter().any(holds)
    }

    pub fn count_unread(&self, is_kafka: impl Fn(GroupId) -> bool) -> u64 {
        let ranges = self.passed_over(is_kafka);
        if ranges.is_empty() {
            return 0;
        }
        let taken = (&self.claimed | &self.redriven) - &self.dropped;
        let count = |range @ (first, last): (u64, u64)| {
            last - first + 1 - count_within(&self.dropped, range) - count_within(&taken, range)
        };
        ranges.into_iter().map(count).sum()
    }

    /// Gives up the unread messages and no others, and returns how many there were.
    pub fn purge_unread(&mut self, is_kafka: impl Fn(GroupId) -> bool) -> u64 {
        let count = self.count_unread(&is_kafka);
        let kafka: Vec<_> = self.groups.keys().copied().filter(|group| is_kafka(*group)).collect();
        for (first, last) in self.passed_over(&is_kafka) {
            self.drop_passed_over(first, last);
            for &group in &kafka {
                self.settle(group, first, last, Fate::Dropped);
            }
        }
        self.drop_unclaimed(0, self.last);
        if self.groups.is_empty() {
            self.count_through(self.last);
        }
        self.advance_floor();
        count
    }

    /// Drops the messages in `first..=last` that every group passes over.
    pub(crate) fn drop_unread(&mut self, first: u64, last: u64) {
        if self.drops_unread || self.groups.readers().next().is_none() {
            return;
        }
        for range in self.passed_over(|_| false) {
            let (first, last) = (first.max(range.0), last.min(range.1));
            if first <= last {
                self.drop_passed_over(first, last);
            }
        }
    }

    fn drop_passed_over(&mut self, first: u64, last: u64) {
        let unclaimed = self.unclaimed(first, last);
        self.dropped |= unclaimed;
        // So the floor passes the whole range in one step.
        self.orphaned.insert(first, last);
    }
}
