//! What each control record and command does to a shard's state.

use super::record::{Command, ControlRecord, CursorKey};
use super::state::{Change, ShardGroup, ShardState, ShardTopic, Tally};
use crate::catalog::settings::TopicLimits;
use crate::groups::state::GroupStates;
use crate::model::{BucketId, GroupId, PartitionId, StreamKind, TopicId};
use crate::partition::compact::Step;
use crate::partition::dedup::Footprint;
use crate::partition::deliver::GroupRules;
use crate::partition::schedule::Bucket;
use crate::partition::{Fate, Partition};

impl ShardState {
    pub fn apply(&mut self, record: ControlRecord, changes: &mut Vec<Change>) -> Tally {
        match record {
            ControlRecord::LeaderEpoch(leader_epoch) => {
                self.leader_epoch = self.leader_epoch.max(leader_epoch)
            }
            ControlRecord::Command(serial, command) if serial > self.serial => {
                self.serial = serial;
                return self.apply_command(command, changes);
            }
            ControlRecord::Command(..) => {}
            ControlRecord::Configuration(configuration) => self.configuration = Some(configuration),
            ControlRecord::ForgetProducers(before_ms) => self.forget_producers(|partition| {
                partition.producers.forget(before_ms, &partition.scheduling);
                partition.scheduling.forget(before_ms, &partition.producers);
            }),
            ControlRecord::ForgetProducerStates(before_ms) => self.forget_producers(|partition| {
                partition.producer_states.retain(|_, state| state.written_ms >= before_ms)
            }),
            ControlRecord::ForgetWindows(before_ms) => self.forget_producers(|partition| {
                partition.producers.forget(before_ms, &Default::default());
                partition.scheduling.forget(before_ms, &Default::default());
                partition.producer_states.retain(|_, state| state.written_ms >= before_ms);
            }),
            ControlRecord::Coordinated(name, change) => self.coordinated.apply(name, change),
            ControlRecord::NewTimeline(number) => {
                // Members may have been told of later generations, which must not come again.
                self.coordinated = GroupStates::default();
                self.timelines.begin(number, &mut self.partitions)
            }
            ControlRecord::Clock(node_id, reading) => self.clock.record(node_id, reading),
            ControlRecord::ShortenWindows(id, kept_runs) => {
                if let Some(Partition { producers, .. }) = self.partitions.get_mut(&id) {
                    let before = producers.footprint();
                    producers.shorten(kept_runs);
                    self.producers.replace(before, producers.footprint());
                }
            }
            ControlRecord::OpenBucket(id, topic, slot) => {
                self.schedule.insert(id, Bucket::new(topic, slot))
            }
            ControlRecord::Drained(id, through) => {
                self.change_bucket(id, changes, |bucket| bucket.drain(through))
            }
            ControlRecord::Cancelled(id, which) => {
                self.change_bucket(id, changes, |bucket| bucket.cancel(which))
            }
            ControlRecord::Abandon(stream, first, last) => match StreamKind::of(stream) {
                StreamKind::Partition(id) => self.apply_in(id, record, changes),
                StreamKind::Layer(id) => {
                    changes.push(Change::Abandoned(stream, first, last));
                    if let Some(owner) = self.layers.owner(id) {
                        self.apply_in(owner, record, changes);
                    }
                }
                StreamKind::Bucket(id) => {
                    changes.push(Change::Abandoned(stream, first, last));
                    self.change_bucket(id, changes, |bucket| bucket.cancel(first..=last));
                }
            },
            ControlRecord::KeepUnread => {
                self.keeps_unread = true;
                for partition in self.partitions.values_mut() {
                    partition.drops_unread = false;
                }
            }
            ControlRecord::Compacted(step) => self.compact(&step, changes),
            ControlRecord::Remembered(id, at_ms, receipts) => {
                for receipt in receipts {
                    self.ids.insert(id, at_ms, receipt);
                }
            }
            ControlRecord::ForgetIds(topic, before_ms) => self.ids.forget(topic, before_ms),
            ControlRecord::Redriven { letter, cursor, .. } => {
                if let Some(dlq) = self.partitions.get_mut(&cursor.partition.dlq()) {
                    dlq.redriven.insert(letter);
                    dlq.offer(cursor.partition.dlq(), letter, None, changes);
                    if dlq.has_dlq_subscriptions() {
                        dlq.advance_floor();
                    }
                }
                self.apply_in(cursor.partition, record, changes);
            }
            ControlRecord::Misplaced(id, count) => {
                if let Some(partition) = self.partitions.get_mut(&id) {
                    partition.counters.misplaced_keys += u64::from(count);
                }
            }
            ControlRecord::Leased(CursorKey { partition, group }, leases) => {
                let partition = self.partitions.get_mut(&partition);
                if let Some(mut ack_state) =
                    partition.and_then(|known| known.groups.get_mut(&group))
                {
                    ack_state.change_leases(leases);
                }
            }
            ControlRecord::Used(topic) => self.set_exclusive(topic, false),
            ControlRecord::Lettered(cursor, sequence, letter) => {
                self.queues.letters.insert(cursor, sequence, letter)
            }
            ControlRecord::LetterWithdrawn(cursor, sequence) => {
                self.withdraw_letter(cursor, sequence, changes)
            }
            ControlRecord::Unwanted(cursor, sequence) => self.withhold(cursor, sequence, changes),
            ControlRecord::Outlived(cursor, _)
            | ControlRecord::Acked(cursor, _)
            | ControlRecord::Tried(cursor, ..)
            | ControlRecord::Detail(cursor, ..)
            | ControlRecord::Committed(cursor, _)
            | ControlRecord::CommittedReading(cursor, ..)
            | ControlRecord::Began(cursor, _)
            | ControlRecord::CommitGeneration(cursor, _)
            | ControlRecord::DeadLettered(cursor, _)
            | ControlRecord::Discarded(cursor, _) => {
                self.apply_in(cursor.partition, record, changes)
            }
            ControlRecord::Trim(id, _)
            | ControlRecord::Offered(id, ..)
            | ControlRecord::Expire(id, _) => self.apply_in(id, record, changes),
        }
        [0; 2]
    }

    fn apply_in(&mut self, id: PartitionId, record: ControlRecord, changes: &mut Vec<Change>) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        let before = partition.trimmed;
        // These come with every retry, and settle nothing.
        let is_retry = matches!(record, ControlRecord::Tried(..) | ControlRecord::Detail(..));
        apply_to_partition(id, partition, record, changes);
        changes.extend((!is_retry).then_some(Change::FloorMoved(id)));
        let through = partition.trimmed;
        if id.topic().is_dlq() && through > before {
            self.queues.letters.trim(self.source_of(id), through);
        }
    }

    /// Makes each partition `forget` some producers, and counts the memory that this frees.
    fn forget_producers(&mut self, forget: impl Fn(&mut Partition)) {
        for partition in self.partitions.values_mut() {
            let before = partition.footprint();
            forget(partition);
            self.producers.replace(before, partition.footprint());
        }
    }

    fn compact(&mut self, step: &Step, changes: &mut Vec<Change>) {
        let Some(partition) = self.partitions.get_mut(&step.partition) else {
            return changes.push(Change::Removed(step.layer.id.stream()));
        };
        partition.compact(step);
        changes.extend(self.layers.advance(step).iter().map(|id| Change::Removed(id.stream())));
        changes.push(Change::Compacted(step.partition));
    }

    fn change_bucket(
        &mut self,
        id: BucketId,
        changes: &mut Vec<Change>,
        change: impl FnOnce(&mut Bucket),
    ) {
        changes.extend(self.topic_of(id.stream()).map(Change::Scheduled));
        changes.push(match self.schedule.change(id, change) {
            true => Change::Removed(id.stream()),
            false => Change::Drained(id, self.schedule.get(id).map_or(0, |bucket| bucket.drained)),
        });
    }

    fn clear_schedule(&mut self, topic: TopicId, changes: &mut Vec<Change>) {
        changes.extend(self.schedule.clear(topic).iter().map(|id| Change::Removed(id.stream())));
        changes.push(Change::Unscheduled(topic));
    }

    fn apply_command(&mut self, command: Command, changes: &mut Vec<Change>) -> Tally {
        let mut tally = [0; 2];
        match command {
            Command::CreateTopic { topic, numbers, total } => {
                let new_dlq = Some(topic.dlq()).filter(|dlq| !self.topics.contains_key(dlq));
                for topic in [topic].into_iter().chain(new_dlq) {
                    for number in &numbers {
                        let partition =
                            self.partitions.entry(topic.partition(*number)).or_default();
                        partition.drops_unread = !self.keeps_unread;
                    }
                    let (numbers, limits) = (numbers.clone(), TopicLimits::default());
                    self.topics.insert(topic, ShardTopic { numbers, total, limits });
                }
            }
            Command::ExtendDlq { topic, numbers, total } => {
                self.extend_dlq(topic, (numbers, total), changes)
            }
            Command::DeleteTopic(topic) => {
                self.delete_topic(topic, changes);
                self.delete_topic(topic.dlq(), changes);
            }
            Command::DeleteSource(topic) => self.delete_topic(topic, changes),
            Command::CreateGroup { topic, group, name, start } => {
                self.groups.insert(group, ShardGroup { name, topic, rules: GroupRules::default() });
                self.each_partition(topic, |_, partition| partition.add_group(group, start));
            }
            Command::DeleteGroup(group) => {
                self.change_ack_states(group, changes, |_, partition| {
                    partition.remove_group(group);
                    true
                });
                self.groups.remove(&group);
                self.queues.forget_group(group);
            }
            Command::Purge(topic) => {
                tally[1] = self.schedule.totals(topic).0;
                self.clear_schedule(topic, changes);
                self.each_partition(topic, |id, partition| {
                    tally[0] += expire(id, partition, partition.last, changes);
                });
            }
            Command::PurgeUnread(topic) => {
                let groups = self.groups.keys().copied();
                let kafka: Vec<_> = groups.filter(|group| self.is_kafka_group(*group)).collect();
                self.each_partition(topic, |_, partition| {
                    tally[0] += partition.purge_unread(|group| kafka.binary_search(&group).is_ok());
                });
            }
            Command::ConfigureTopic(topic, limits) => {
                self.topics.entry(topic).and_modify(|topic| topic.limits = limits);
            }
            Command::ConfigureGroup(group, rules) => {
                self.groups.entry(group).and_modify(|group| group.rules = rules);
                self.inherit_tombstone(group, changes);
            }
            Command::Seek(group, to) => {
                let is_kafka = self.is_kafka_group(group);
                self.change_ack_states(group, changes, |id, partition| {
                    let Some(next) = to.next(id.number()) else { return false };
                    let (again, skipped) = partition.seek_effect(group, next);
                    tally = [tally[0] + again, tally[1] + skipped];
                    partition.seek(group, next);
                    if is_kafka {
                        partition.commit_at_floor(group);
                    }
                    true
                });
            }
            Command::PurgeGroup(group) => {
                self.queues.heirs.remove(&group);
                if let Some(known) = self.groups.get(&group) {
                    self.schedule.purge(known.topic, group, self.serial);
                }
                self.change_ack_states(group, changes, |_, partition| {
                    partition.settle(group, 0, partition.last, Fate::Dropped);
                    partition.advance_floor();
                    true
                });
            }
            Command::SetExclusive(topic, is_exclusive) => self.set_exclusive(topic, is_exclusive),
            Command::BuryQueue(group) => self.bury_queue(group),
            Command::ForgetQueueIds(group) => self.forget_queue_ids(group),
            Command::Salvage(_) | Command::Noop => {}
        }
        tally
    }

    fn delete_topic(&mut self, topic: TopicId, changes: &mut Vec<Change>) {
        self.groups.retain(|_, group| group.topic != topic);
        self.clear_schedule(topic, changes);
        self.ids.forget(topic, u64::MAX);
        let mut ids = self.partitions_of(topic);
        if ids.is_empty() {
            ids.extend(self.partitions.keys().filter(|id| id.topic() == topic));
        }
        for id in ids {
            let gone = self.partitions.remove(&id).unwrap_or_default();
            let cursors = gone.groups.keys().map(|&group| CursorKey { partition: id, group });
            changes.extend(cursors.map(Change::AckState));
            self.producers.replace(gone.footprint(), Footprint::default());
            let layers = self.layers.remove(id).into_iter().map(|layer| layer.stream());
            changes.extend(layers.chain([id.stream()]).map(Change::Removed));
        }
        self.topics.remove(&topic);
        self.forget_queues(topic);
    }

    /// `change` says whether it replaced or removed the group's ack state in a partition.
    fn change_ack_states(
        &mut self,
        group: GroupId,
        changes: &mut Vec<Change>,
        mut change: impl FnMut(PartitionId, &mut Partition) -> bool,
    ) {
        let Some(&ShardGroup { topic, .. }) = self.groups.get(&group) else { return };
        self.each_partition(topic, |id, partition| {
            if change(id, partition) {
                changes.push(Change::AckState(CursorKey { partition: id, group }));
            }
        });
    }

    fn each_partition(
        &mut self,
        topic: TopicId,
        mut change: impl FnMut(PartitionId, &mut Partition),
    ) {
        for id in self.partitions_of(topic) {
            self.partitions.entry(id).and_modify(|partition| change(id, partition));
        }
    }
}

fn apply_to_partition(
    id: PartitionId,
    partition: &mut Partition,
    record: ControlRecord,
    changes: &mut Vec<Change>,
) {
    match record {
        ControlRecord::Acked(cursor, ranges) => partition.acknowledge(cursor.group, &ranges),
        ControlRecord::Tried(cursor, sequence, tries) => {
            if let Some(mut ack_state) = partition.groups.get_mut(&cursor.group) {
                ack_state.record(sequence, tries);
            }
        }
        ControlRecord::DeadLettered(cursor, at) => {
            partition.settle(cursor.group, at, at, Fate::DeadLettered)
        }
        ControlRecord::Discarded(cursor, at) => {
            partition.settle(cursor.group, at, at, Fate::Dropped)
        }
        ControlRecord::Outlived(cursor, last) => {
            partition.settle(cursor.group, 0, last, Fate::Dropped);
            changes.push(Change::Withdrawn(cursor, 0, last));
        }
        ControlRecord::CommitGeneration(cursor, generation) => {
            if let Some(mut ack_state) = partition.groups.get_mut(&cursor.group) {
                ack_state.generation = Some(generation);
            }
        }
        ControlRecord::Began(cursor, start) => partition.begin(cursor.group, start),
        ControlRecord::Offered(_, letter, to) => partition.offer(id, letter, to, changes),
        ControlRecord::Committed(cursor, offset) => partition.commit(cursor.group, offset),
        ControlRecord::CommittedReading(cursor, committed_offset, reading) => {
            partition.commit_reading(cursor.group, committed_offset, reading)
        }
        ControlRecord::Trim(_, through) => trim(id, partition, through, changes),
        ControlRecord::Expire(_, through) => _ = expire(id, partition, through, changes),
        ControlRecord::Abandon(_, first, last) => {
            partition.abandon(first, last);
            changes.push(Change::Abandoned(id.stream(), first, last));
            changes.push(Change::Settled { partition: id, first, last, except: None });
        }
        ControlRecord::Redriven { cursor, sequence, .. } => {
            partition.address(sequence, cursor.group);
            let (first, last, except) = (sequence, sequence, Some(cursor.group));
            changes.push(Change::Settled { partition: id, first, last, except });
        }
        ControlRecord::Detail(cursor, sequence, detail) => {
            if let Some(mut ack_state) = partition.groups.get_mut(&cursor.group) {
                ack_state.explain(sequence, detail);
            }
        }
        other => unreachable!("{other:?} concerns no partition"),
    }
    partition.advance_floor();
}

fn expire(
    id: PartitionId,
    partition: &mut Partition,
    through: u64,
    changes: &mut Vec<Change>,
) -> u64 {
    let dropped = partition.give_up(through);
    trim(id, partition, through, changes);
    dropped
}

fn trim(id: PartitionId, partition: &mut Partition, through: u64, changes: &mut Vec<Change>) {
    partition.trim(through);
    let last = partition.trimmed;
    changes.push(Change::Trimmed(id, last));
    changes.push(Change::Settled { partition: id, first: 0, last, except: None });
}
