//! What the commands and control records about queues do to a shard's state.

use std::collections::{BTreeMap, BTreeSet};

use super::state::Tombstone;
use crate::model::{GroupId, PartitionId, TopicId};
use crate::partition::{Fate, Ranges};
use crate::shard::{Change, CursorKey, ShardState};

impl ShardState {
    pub(crate) fn set_exclusive(&mut self, topic: TopicId, is_exclusive: bool) {
        // The mark follows the topic's creation, so a publish may have come in between.
        let is_empty = self.partitions_of(topic).into_iter().all(|id| self.last_of(id) == Some(0));
        if is_exclusive && is_empty {
            self.queues.exclusive.insert(topic);
        } else {
            self.queues.exclusive.remove(&topic);
        }
    }

    pub(crate) fn forget_queue_ids(&mut self, group: GroupId) {
        if self.groups.contains_key(&group) {
            self.queues.emptied.insert(group, self.serial);
        }
    }

    /// Leaves a tombstone for a queue whose group is about to be deleted.
    pub(crate) fn bury_queue(&mut self, group: GroupId) {
        self.prune_tombstones();
        let Some(known) = self.groups.get(&group) else { return };
        let (topic, name) = (known.topic, known.name.clone());
        let mut discarded = BTreeMap::<_, Ranges>::new();
        for id in self.partitions_of(topic) {
            if let Some(last @ 1..) = self.last_of(id) {
                discarded.entry(id).or_default().insert(1, last);
            }
        }
        self.schedule.purge(topic, group, self.serial);
        self.queues.tombstones.insert(group, Tombstone { topic, name, discarded });
    }

    /// Drops the tombstones whose messages and dedup ids have all gone.
    fn prune_tombstones(&mut self) {
        let with_ids: BTreeSet<_> = self.ids.oldest().map(|(id, _)| id.topic()).collect();
        let is_retained = |(id, discarded): (&PartitionId, &Ranges)| {
            let trimmed = self.partitions.get(id).map_or(u64::MAX, |partition| partition.trimmed);
            discarded.iter().any(|(_, last)| last > trimmed)
        };
        self.queues.tombstones.retain(|_, tombstone| {
            with_ids.contains(&tombstone.topic)
                || self.schedule.purges.contains_key(&tombstone.topic)
                || tombstone.discarded.iter().any(is_retained)
        });
    }

    /// Makes a group that has become a queue pass over what a deleted queue of its name discarded.
    pub(crate) fn inherit_tombstone(&mut self, group: GroupId, changes: &mut Vec<Change>) {
        let Some(known) = self.groups.get(&group).filter(|known| known.rules.is_shared()) else {
            return;
        };
        let is_namesake = |_: &GroupId, tombstone: &mut Tombstone| {
            tombstone.topic == known.topic && tombstone.name == known.name
        };
        let Some((deleted, tombstone)) = self.queues.tombstones.extract_if(.., is_namesake).next()
        else {
            return;
        };
        self.queues.emptied.insert(group, self.serial);
        if let Some(purges) = self.schedule.purges.get_mut(&tombstone.topic)
            && let Some(purge) = purges.remove(&deleted)
        {
            purges.insert(group, purge);
            self.queues.heirs.insert(group);
        }
        for (id, discarded) in tombstone.discarded {
            let Some(partition) = self.partitions.get_mut(&id) else { continue };
            for (first, last) in discarded.iter() {
                match first {
                    1 => partition.start_after(group, last),
                    _ => partition.pass_over(group, first, last),
                }
            }
            partition.advance_floor();
            changes.push(Change::AckState(CursorKey { partition: id, group }));
        }
    }

    /// Keeps a delayed message that is now due from a group that must not get it.
    pub(crate) fn withhold(&mut self, cursor: CursorKey, sequence: u64, changes: &mut Vec<Change>) {
        if let Some(tombstone) = self.queues.tombstones.get_mut(&cursor.group) {
            tombstone.discarded.entry(cursor.partition).or_default().insert(sequence, sequence);
        }
        self.schedule.pass_unwanted(cursor.partition.topic(), cursor.group);
        let Some(partition) = self.partitions.get_mut(&cursor.partition) else { return };
        match self.queues.heirs.contains(&cursor.group) {
            true => partition.pass_over(cursor.group, sequence, sequence),
            false => partition.settle(cursor.group, sequence, sequence, Fate::Dropped),
        }
        partition.advance_floor();
        changes.push(Change::Withdrawn(cursor, sequence, sequence));
        changes.push(Change::FloorMoved(cursor.partition));
    }

    /// Cleans up after the deletion of a topic and of its groups.
    pub(crate) fn forget_queues(&mut self, topic: TopicId) {
        self.queues.exclusive.remove(&topic);
        self.queues.tombstones.retain(|_, tombstone| tombstone.topic != topic);
        self.queues.emptied.retain(|group, _| self.groups.contains_key(group));
        self.queues.heirs.retain(|group| self.groups.contains_key(group));
        self.queues.letters.forget_topic(topic);
    }

    /// Withdraws the dead letter of a message that was handled after all, unless it has been
    /// redriven.
    pub(crate) fn withdraw_letter(
        &mut self,
        cursor: CursorKey,
        sequence: u64,
        changes: &mut Vec<Change>,
    ) {
        let Some(letter) = self.queues.letters.get(cursor, sequence) else { return };
        let id = cursor.partition.dlq();
        let Some(dlq) = self.partitions.get_mut(&id) else { return };
        if dlq.redriven.contains(letter) || letter <= dlq.trimmed {
            return;
        }
        dlq.withdraw(letter);
        changes.push(Change::Settled { partition: id, first: letter, last: letter, except: None });
        changes.push(Change::FloorMoved(id));
        let source = self.partitions.get_mut(&cursor.partition);
        if let Some(mut ack_state) = source.and_then(|source| source.groups.get_mut(&cursor.group))
        {
            ack_state.dead_lettered.remove(sequence);
        }
    }
}
