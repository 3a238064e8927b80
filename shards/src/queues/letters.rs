//! Where a queue's dead letters lie, so that a late delete can withdraw one.

use std::collections::BTreeMap;

use mortarmq_storage::layout;

use crate::model::{GroupId, PartitionId, TopicId};
use crate::partition::Partition;
use crate::shard::CursorKey;

/// A cursor remembers the dead letters of this many messages, those with the highest sequences.
const LETTERS_MAX: usize = 16_384;
/// A withdrawn dead letter is addressed to this group, which never exists.
const NOBODY: GroupId = GroupId(0);

/// For each cursor, the sequences of some messages, each with the sequence of its dead letter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LetterIndex(pub(crate) BTreeMap<CursorKey, BTreeMap<u64, u64>>);

layout! { struct LetterIndex(BTreeMap<CursorKey, BTreeMap<u64, u64>>) }

impl LetterIndex {
    pub fn get(&self, cursor: CursorKey, sequence: u64) -> Option<u64> {
        self.0.get(&cursor)?.get(&sequence).copied()
    }

    /// Whether the limit may have evicted the entry for a message's dead letter.
    pub fn may_have_lost(&self, cursor: CursorKey, sequence: u64) -> bool {
        self.0.get(&cursor).is_some_and(|letters| {
            letters.len() >= LETTERS_MAX && letters.range(..=sequence).next().is_none()
        })
    }

    pub(crate) fn insert(&mut self, cursor: CursorKey, sequence: u64, letter: u64) {
        let letters = self.0.entry(cursor).or_default();
        letters.insert(sequence, letter);
        if letters.len() > LETTERS_MAX {
            letters.pop_first();
        }
    }

    /// Forgets the dead letters that have left a partition's dead-letter topic.
    pub(crate) fn trim(&mut self, partition: PartitionId, through: u64) {
        let cursor = |group| CursorKey { partition, group: GroupId(group) };
        for (_, letters) in self.0.range_mut(cursor(0)..=cursor(u64::MAX)) {
            letters.retain(|_, letter| *letter > through);
        }
    }

    pub(crate) fn forget_group(&mut self, group: GroupId) {
        self.0.retain(|cursor, _| cursor.group != group);
    }

    pub(super) fn forget_topic(&mut self, topic: TopicId) {
        self.0.retain(|cursor, _| cursor.partition.topic() != topic);
    }
}

impl Partition {
    /// The withdrawn dead letters in `first..=last`, in order.
    pub fn withdrawn(&self, first: u64, last: u64) -> Vec<u64> {
        let all = self.addressed.get(&NOBODY).into_iter();
        all.flat_map(|letters| crate::partition::within(letters, first, last)).collect()
    }

    /// Drops a dead letter for all current and future groups.
    pub(super) fn withdraw(&mut self, letter: u64) {
        self.drop_for_every_group(letter, letter);
        if letter > self.ack_floor {
            self.dropped.insert(letter);
        }
        self.address(letter, NOBODY);
        // This keeps a redrive from copying it, and lets the floor pass it with no dead-letter
        // subscription.
        self.redriven.insert(letter);
        self.advance_floor();
        while self.groups.is_empty() && self.addressee(self.ack_floor + 1) == Some(NOBODY) {
            let floor = self.ack_floor + 1;
            self.give_up(floor);
            assert_eq!(self.ack_floor, floor, "with no group, nothing holds the floor");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_remembers_a_bounded_number_of_letters_and_knows_which_it_may_have_lost() {
        let cursor = CursorKey { partition: TopicId(1).partition(0), group: GroupId(1) };
        let mut letters = LetterIndex::default();
        for sequence in 1..=LETTERS_MAX as u64 + 1 {
            letters.insert(cursor, sequence, sequence + 100);
        }
        assert_eq!([1, 2].map(|sequence| letters.get(cursor, sequence)), [None, Some(102)]);
        assert_eq!([1, 2].map(|sequence| letters.may_have_lost(cursor, sequence)), [true, false]);
        letters.trim(cursor.partition, 102);
        assert_eq!([2, 3].map(|sequence| letters.get(cursor, sequence)), [None, Some(103)]);
    }
}
