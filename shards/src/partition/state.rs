//! A partition's replicated state: its sequences, producers, ack states and counters.

use std::collections::BTreeMap;

use itertools::Itertools;
use mortarmq_storage::layout;
use mortarmq_storage::record::{Batch, BatchHeader};
use roaring::RoaringTreemap;

use super::compact::Step;
use super::dedup::{Footprint, ProducerState, Producers};
use super::deliver::{AckState, AckStates, CommittedOffset, Start};
use super::ranges::Ranges;
use crate::content::kafka::RecordBatch;
use crate::model::{GroupId, Origin};
use crate::reports::Counters;
use crate::shard::GroupReading;

/// How a message was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Acked,
    DeadLettered,
    Dropped,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partition {
    pub last: u64,
    /// The messages up to here have left the disk.
    pub trimmed: u64,
    /// The messages up to here are counted.
    pub ack_floor: u64,
    pub counters: Counters,
    pub producers: Producers,
    /// The dedup windows of the producers' scheduled messages, which have no sequence and so are
    /// only counted.
    pub scheduling: Producers,
    /// Kafka's producers, by id.
    pub producer_states: BTreeMap<i64, ProducerState>,
    /// The most that a record's own timestamp has been past the time of its appending.
    pub time_lead_ms: u64,
    pub groups: AckStates,
    // How messages above the floor were settled, until the floor passes and counts them. They are
    // bitmaps, so that a stalled group cannot fill memory.
    pub(crate) dead_lettered: RoaringTreemap,
    pub(crate) dropped: RoaringTreemap,
    /// What groups that no longer exist had settled.
    pub(crate) orphaned: Ranges,
    /// Damaged messages that were given up.
    pub(crate) abandoned: Ranges,
    /// Redriven messages, by the one group that may see them.
    pub(crate) addressed: BTreeMap<GroupId, RoaringTreemap>,
    /// In a dead-letter topic, the messages that have been redriven.
    pub redriven: RoaringTreemap,
    /// The dead letters above the floor that some dead-letter subscription has been offered.
    pub(crate) claimed: RoaringTreemap,
    /// Whether it has had a message that is not Kafka's. Only a leader's decisions rest on this.
    pub has_native: bool,
    /// Whether the floor drops what every group has started after. See
    /// [`crate::shard::ControlRecord::KeepUnread`].
    pub(crate) drops_unread: bool,
}

layout! {
    struct Partition {
        last: u64,
        trimmed: u64,
        ack_floor: u64,
        counters: Counters,
        producers: Producers,
        groups: AckStates,
        dead_lettered: RoaringTreemap,
        dropped: RoaringTreemap,
        orphaned: Ranges,
        abandoned: Ranges,
        addressed: BTreeMap<GroupId, RoaringTreemap>,
        redriven: RoaringTreemap,
        scheduling: Producers,
        producer_states: BTreeMap<i64, ProducerState>,
        time_lead_ms: u64,
        claimed: RoaringTreemap,
        has_native: bool,
        drops_unread: bool,
    }
}

impl Partition {
    /// Adds a batch. It takes its sequences even if `origins` is empty.
    #[inline]
    pub fn append(&mut self, batch: &Batch, origins: impl Iterator<Item = Origin>) {
        self.reach(batch.header.last());
        self.counters.bytes += batch.record().len() as u64;
        self.counters.non_idempotent +=
            self.producers.append((batch.header.first, batch.header.appended_us), origins);
    }

    /// Records the producer and the timestamps of a record batch that has been appended.
    pub fn note_records(&mut self, header: BatchHeader, records: RecordBatch<'_>) {
        let appended_ms = header.appended_us / 1000;
        let lead_ms = records.max_time_ms().saturating_sub_unsigned(appended_ms);
        self.time_lead_ms = self.time_lead_ms.max(lead_ms.try_into().unwrap_or(0));
        let Some(producer) = records.producer() else {
            return self.counters.non_idempotent += u64::from(header.count);
        };
        let state = self.producer_states.entry(producer.id).or_default();
        state.push(producer, header.count, header.first);
        state.written_ms = appended_ms;
    }

    /// Moves a Kafka group to what it has committed. With no committed offset it stays where it is.
    pub fn commit(&mut self, group: GroupId, committed_offset: Option<CommittedOffset>) {
        let Some(before) = self.groups.get(&group).map(|ack_state| ack_state.floor) else { return };
        match committed_offset.as_ref().map(|committed| committed.floor(self.last)) {
            Some(floor) if floor < before => self.seek(group, floor + 1),
            Some(floor) => self.settle(group, 0, floor, Fate::Acked),
            None => {}
        }
        if let Some(mut known) = self.groups.get_mut(&group) {
            known.committed_offset = committed_offset;
        }
    }

    /// Like [`Self::commit`], for a group that may not have read all that it commits.
    pub fn commit_reading(
        &mut self,
        group: GroupId,
        committed_offset: CommittedOffset,
        reading: GroupReading,
    ) {
        let Some(ack_state) = self.groups.get(&group) else { return };
        match reading.start.map(|start| start.clamp(self.trimmed, self.last)) {
            Some(start) if ack_state.committed_offset.is_none() && start > ack_state.floor => {
                self.start_after(group, start)
            }
            Some(start) if let Some(mut known) = self.groups.get_mut(&group) => {
                known.start = known.start.min(start)
            }
            _ => {}
        }
        for (first, last) in reading.skipped {
            self.settle(group, first, last, Fate::Dropped);
        }
        self.commit(group, Some(committed_offset));
    }

    /// Sets a Kafka group's committed offset to its floor, after a seek.
    pub fn commit_at_floor(&mut self, group: GroupId) {
        if let Some(mut ack_state) = self.groups.get_mut(&group) {
            let (offset, metadata) = (ack_state.floor as i64, String::new());
            ack_state.committed_offset = Some(CommittedOffset { offset, epoch: -1, metadata });
        }
    }

    /// A producer's highest seq, whether that was scheduled or not.
    #[inline]
    pub fn highest_seq(&self, producer: u64) -> Option<u64> {
        let highest = |producers: &Producers| producers.get(producer)?.highest();
        highest(&self.producers).max(highest(&self.scheduling))
    }

    /// The memory of all its dedup windows.
    #[inline]
    pub fn footprint(&self) -> Footprint {
        let mut all = self.producers.footprint();
        all.replace(Footprint::default(), self.scheduling.footprint());
        all.windows += self.producer_states.len() as u64;
        all
    }

    /// Counts the messages up to `last` as produced. Only a salvage leaves any out in between.
    pub fn reach(&mut self, last: u64) {
        self.counters.produced += last.saturating_sub(self.last);
        self.last = self.last.max(last);
    }

    pub fn add_group(&mut self, group: GroupId, start: Start) {
        let floor = match start {
            Start::Earliest => self.trimmed,
            Start::Floor => self.ack_floor,
            Start::Latest | Start::Offered => self.last,
        };
        let is_dlq_subscription = start == Start::Offered;
        self.groups
            .insert(group, AckState { is_dlq_subscription, ..self.ack_state_after(group, floor) });
        self.advance_floor();
    }

    /// An ack state in which everything after `floor` is unsettled, except messages that are
    /// abandoned or addressed to another group.
    fn ack_state_after(&self, group: GroupId, floor: u64) -> AckState {
        let mut ack_state = AckState { start: floor, floor, ..AckState::default() };
        self.abandoned.iter().for_each(|(first, last)| ack_state.settle(first, last));
        let others = self.addressed.iter().filter(|(addressee, _)| **addressee != group);
        for other in others.flat_map(|(_, sequences)| sequences) {
            ack_state.settle(other, other);
        }
        ack_state
    }

    pub fn remove_group(&mut self, group: GroupId) {
        let Some(ack_state) = self.groups.remove(&group) else { return };
        if ack_state.is_dlq_subscription && !self.drops_unread {
            // It has only passed over the dead letters that were not for it.
            let is_handled =
                |letter: &u64| *letter > ack_state.start && ack_state.is_settled(*letter);
            for letter in self.claimed.iter().filter(is_handled) {
                self.orphaned.insert(letter, letter);
            }
        } else {
            self.orphaned.insert_all(ack_state.handled());
        }
        // No other group can see what was redriven for this one, so that is given up.
        let addressed = self.addressed.get(&group).into_iter().flatten();
        let unseen = addressed
            .filter(|addressed| *addressed > self.ack_floor && !ack_state.is_settled(*addressed));
        self.dropped.extend(unseen);
        self.advance_floor();
    }

    pub fn acknowledge(&mut self, group: GroupId, ranges: &[(u64, u64)]) {
        for &(first, more) in ranges {
            self.settle(group, first, first + more, Fate::Acked);
        }
    }

    pub fn settle(&mut self, group: GroupId, first: u64, last: u64, fate: Fate) {
        self.reach(last);
        let Some(ack_state) = &mut self.groups.get_mut(&group) else { return };
        let ack_state = &mut **ack_state;
        let marks = match fate {
            Fate::Acked => None,
            Fate::DeadLettered => Some((&mut self.dead_lettered, &mut ack_state.dead_lettered)),
            Fate::Dropped => Some((&mut self.dropped, &mut ack_state.dropped)),
        };
        if let Some((uncounted, group_marks)) = marks {
            for (first, last) in ack_state.settled.gaps(first.max(ack_state.floor + 1), last) {
                group_marks.insert_range(first..=last);
                if last > self.ack_floor {
                    uncounted.insert_range(first.max(self.ack_floor + 1)..=last);
                }
            }
        }
        ack_state.settle(first, last);
    }

    pub(crate) fn drop_for_every_group(&mut self, first: u64, last: u64) {
        for group in self.groups.keys().copied().collect::<Vec<_>>() {
            self.settle(group, first, last, Fate::Dropped);
        }
    }

    /// Drops what is unsettled up to `through` for every group, and returns how many that counts.
    pub fn give_up(&mut self, through: u64) -> u64 {
        let (through, before) =
            (through.min(self.last), self.counters.dropped + self.dropped.len());
        self.drop_for_every_group(0, through);
        self.drop_unclaimed(0, through);
        self.drop_unread(0, through);
        if self.groups.is_empty() {
            self.count_through(through);
        }
        self.advance_floor();
        (self.counters.dropped + self.dropped.len()).saturating_sub(before)
    }

    /// Gives up damaged messages, for all current and future groups.
    pub fn abandon(&mut self, first: u64, last: u64) {
        self.abandoned.insert(first, last);
        self.drop_unclaimed(first, last);
        self.drop_unread(first, last);
        if self.groups.is_empty() && last > self.ack_floor {
            self.dropped.insert_range(first.max(self.ack_floor + 1)..=last);
        }
        self.drop_for_every_group(first, last);
        self.advance_floor();
    }

    /// The first message at or after `from` that can still be read.
    pub fn readable_from(&self, from: u64) -> Option<u64> {
        self.abandoned.gaps(from.max(self.trimmed + 1), self.last).next().map(|(first, _)| first)
    }

    /// Hides a message from every group but one.
    pub fn address(&mut self, sequence: u64, group: GroupId) {
        self.addressed.entry(group).or_default().insert(sequence);
        self.groups.change_all(|other, ack_state| {
            if other != group {
                ack_state.settle(sequence, sequence)
            }
        });
    }

    /// The group that a message was redriven for.
    pub fn addressee(&self, sequence: u64) -> Option<GroupId> {
        let mut all = self.addressed.iter();
        all.find(|(_, sequences)| sequences.contains(sequence)).map(|(group, _)| *group)
    }

    /// How many messages would come again, and how many be skipped, if a group went on from `next`.
    pub fn seek_effect(&self, group: GroupId, next: u64) -> (u64, u64) {
        let Some(ack_state) = self.groups.get(&group) else { return (0, 0) };
        let floor = next.saturating_sub(1).clamp(self.trimmed, self.last);
        let ahead = |ack_state: &AckState| ack_state.count_unsettled(floor + 1, self.last);
        let again = ahead(&self.ack_state_after(group, floor)).saturating_sub(ahead(ack_state));
        (again, ack_state.count_unsettled(0, floor))
    }

    pub fn seek(&mut self, group: GroupId, next: u64) {
        let floor = next.saturating_sub(1).clamp(self.trimmed, self.last);
        self.settle(group, 0, floor, Fate::Dropped);
        let fresh = self.ack_state_after(group, floor);
        if let Some(mut ack_state) = self.groups.get_mut(&group) {
            ack_state.forget_fates(floor + 1..=u64::MAX);
            let old = std::mem::take(&mut *ack_state);
            *ack_state = AckState {
                start: old.start.min(floor),
                dropped: old.dropped,
                dead_lettered: old.dead_lettered,
                is_dlq_subscription: old.is_dlq_subscription,
                passed_over: old.passed_over.within(0, floor).collect(),
                generation: old.generation,
                ..fresh
            };
        }
        self.advance_floor();
    }

    /// The last message that no group with leases needs. Kafka's groups hold nothing up.
    pub fn compaction_limit(&self, is_kafka: impl Fn(GroupId) -> bool) -> u64 {
        let native = self.groups.iter().filter(|(id, _)| !is_kafka(**id));
        native.map(|(_, ack_state)| ack_state.floor).fold(self.last, u64::min)
    }

    /// Marks the removed messages that no group has read, to be counted as dropped.
    pub fn compact(&mut self, step: &Step) {
        let mut read = self.orphaned.clone();
        read.insert_all(self.groups.values().flat_map(AckState::passed));
        self.reach(step.layer.last);
        for &(first, more) in &step.removed {
            for (first, last) in read.gaps(first.max(self.ack_floor + 1), first + more) {
                self.dropped.insert_range(first..=last);
            }
        }
        if step.layer.last >= step.end {
            self.dropped.optimize();
        }
        self.forget_addresses(step.layer.last);
    }

    /// The messages in `first..=last` that are not for every reader, in order: redriven copies, and
    /// withdrawn dead letters.
    pub fn copies(&self, first: u64, last: u64) -> Vec<u64> {
        let all = self.addressed.values();
        all.flat_map(|copies| within(copies, first, last)).sorted().collect()
    }

    fn forget_addresses(&mut self, through: u64) {
        self.addressed.retain(|_, sequences| {
            sequences.remove_range(..=through);
            !sequences.is_empty()
        });
    }

    /// The last message that no group needs.
    pub fn trim_limit(&self) -> u64 {
        self.groups.lowest_floor().map_or(self.ack_floor, |floor| floor.min(self.ack_floor))
    }

    pub fn trim(&mut self, through: u64) {
        self.trimmed = self.trimmed.max(through.min(self.trim_limit()));
        self.redriven.remove_range(..=self.trimmed);
        self.groups.change_all(|_, ack_state| {
            ack_state.forget_fates(0..=self.trimmed);
            ack_state.passed_over.remove_through(self.trimmed);
        });
        self.forget_addresses(self.trimmed);
        if self.abandoned.iter().all(|(_, last)| last <= self.trimmed) {
            self.abandoned = Ranges::default();
        }
    }

    pub fn advance_floor(&mut self) {
        if let Some(floor) = self.groups.lowest_floor() {
            self.count_through(self.before_unread(self.before_unclaimed(floor)));
        }
    }

    /// Moves the floor, and counts each message that it passes as delivered, dropped or
    /// dead-lettered.
    pub(super) fn count_through(&mut self, floor: u64) {
        if floor <= self.ack_floor {
            return;
        }
        let earliest_start = self.groups.earliest_start().unwrap_or(floor);
        let mut next = self.ack_floor + 1;
        let unseen: Vec<_> = self.orphaned.gaps(next, earliest_start.min(floor)).collect();
        for (first, last) in unseen {
            self.count_range(next, first - 1, Fate::Acked);
            self.count_range(first, last, Fate::Dropped);
            next = last + 1;
        }
        self.count_range(next, floor, Fate::Acked);
        self.ack_floor = floor;
        if !self.claimed.is_empty() {
            self.claimed.remove_range(..=floor);
        }
        let raised = self.orphaned.raise(floor);
        if raised > floor {
            self.orphaned.insert(floor + 1, raised);
        }
    }

    /// Counts the lowest messages above the floor. Those with no mark get `otherwise`.
    fn count_range(&mut self, first: u64, last: u64, otherwise: Fate) {
        let mut unmarked = last + 1 - first;
        if self.dead_lettered.min().is_some_and(|lowest| lowest <= last) {
            for sequence in self.dead_lettered.iter().take_while(|sequence| *sequence <= last) {
                self.dropped.remove(sequence);
            }
            let dead = self.dead_lettered.remove_range(..=last);
            (self.counters.dlq, unmarked) = (self.counters.dlq + dead, unmarked - dead);
        }
        if self.dropped.min().is_some_and(|lowest| lowest <= last) {
            let dropped = self.dropped.remove_range(..=last);
            (self.counters.dropped, unmarked) =
                (self.counters.dropped + dropped, unmarked - dropped);
        }
        match otherwise {
            Fate::Acked => self.counters.delivered += unmarked,
            _ => self.counters.dropped += unmarked,
        }
    }
}

/// The sequences of a set from `first` to `last`, with no walk over those before.
pub(crate) fn within(set: &RoaringTreemap, first: u64, last: u64) -> impl Iterator<Item = u64> {
    let mut sequences = set.iter();
    sequences.advance_to(first);
    sequences.take_while(move |sequence| *sequence <= last)
}
