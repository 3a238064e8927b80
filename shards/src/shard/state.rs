//! A shard's replicated state, and how committed entries change it.

use std::collections::BTreeMap;

use fnv::FnvHashMap;
use mortarmq_storage::layout;
use mortarmq_storage::record::{Batch, StreamId};

use super::record::{Command, ControlRecord, CursorKey};
use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::content::kafka::{RecordBatch, record_batch};
use crate::groups::state::GroupStates;
use crate::model::clock::Readings;
use crate::model::{BucketId, GroupId, Origin, PartitionId, StreamKind, TopicId};
use crate::partition::compact::{Layers, Step};
use crate::partition::dedup::{DedupIds, Footprint};
use crate::partition::deliver::{AckState, GroupRules};
use crate::partition::schedule::{Bucket, Schedule};
use crate::partition::{Fate, Partition, Timelines};
use crate::queues::Queues;
use crate::replication::Configuration;

/// A topic or a dead-letter topic, as far as it lies on this shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub numbers: Vec<u16>,
    /// Its partitions on all shards.
    pub total: u16,
    pub limits: TopicLimits,
}

layout! { struct Topic { numbers: Vec<u16>, total: u16, limits: TopicLimits } }

impl Topic {
    /// The size beyond which a partition drops its oldest messages.
    pub fn share_bytes(&self) -> Option<u64> {
        let max_bytes =
            self.limits.acting().max_bytes.filter(|_| self.limits.when_full == WhenFull::Drop);
        max_bytes.map(|bytes| bytes / u64::from(self.total))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// For the headers of its dead letters.
    pub name: String,
    pub topic: TopicId,
    pub rules: GroupRules,
}

layout! { struct Group { name: String, topic: TopicId, rules: GroupRules } }

/// What applying a control record changed outside the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Trimmed(PartitionId, u64),
    /// The messages of a bucket have moved on, up to this one.
    Drained(BucketId, u64),
    Removed(StreamId),
    /// More of the partition lies in a layer.
    Compacted(PartitionId),
    Abandoned(StreamId, u64, u64),
    /// These messages are settled for all groups but the one named, without any action of theirs.
    Settled {
        partition: PartitionId,
        first: u64,
        last: u64,
        except: Option<GroupId>,
    },
    /// The same, for one group.
    Withdrawn(CursorKey, u64, u64),
    /// The ack state is new, or gone.
    AckState(CursorKey),
    /// The topic has fewer scheduled messages.
    Scheduled(TopicId),
    /// A command has removed all of the topic's scheduled messages.
    Unscheduled(TopicId),
}

/// The counts that a command yields.
pub type Tally = [u64; 2];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShardState {
    pub leader_epoch: u64,
    /// The serial of the catalog's last command.
    pub serial: u64,
    pub topics: BTreeMap<TopicId, Topic>,
    pub groups: BTreeMap<GroupId, Group>,
    pub partitions: FnvHashMap<PartitionId, Partition>,
    /// The memory of all dedup windows.
    pub producers: Footprint,
    pub clock: Readings,
    pub schedule: Schedule,
    pub ids: DedupIds,
    pub layers: Layers,
    /// Whether it has applied a [`ControlRecord::KeepUnread`].
    pub keeps_unread: bool,
    pub timelines: Timelines,
    pub queues: Queues,
    /// The Raft configuration, or `None` while it is the one that the cluster was bootstrapped
    /// with.
    pub configuration: Option<Configuration>,
    /// The Kafka groups that it coordinates.
    pub coordinated: GroupStates,
}

impl ShardState {
    /// The partitions of a topic that lie here.
    pub fn partitions_of(&self, topic: TopicId) -> Vec<PartitionId> {
        let numbers = self.topics.get(&topic).into_iter().flat_map(|known| &known.numbers);
        numbers.map(|number| topic.partition(*number)).collect()
    }

    /// The declared topics of which only messages remain, reconstructed from those messages'
    /// partitions.
    pub fn strays(&self) -> BTreeMap<TopicId, Topic> {
        let mut strays = BTreeMap::new();
        for id in self.partitions.keys().filter(|id| !self.topics.contains_key(&id.topic())) {
            let empty = || Topic { numbers: Vec::new(), total: 0, limits: TopicLimits::default() };
            let topic = strays.entry(id.topic().declared()).or_insert_with(empty);
            topic.numbers.push(id.number());
            topic.total = topic.total.max(id.number() + 1);
        }
        strays
    }

    /// Adds a batch, given the origin of each of its messages. A damaged batch has none.
    /// Says whether it is the partition's first that is not Kafka's.
    pub fn append(&mut self, batch: &Batch, origins: impl Iterator<Item = Origin>) -> bool {
        let id = PartitionId(batch.header.stream.0);
        self.clock.reach(batch.header.appended_us);
        // After a salvage, messages can outlive the command that made their partition.
        let partition = self.partitions.entry(id).or_default();
        let before = partition.producers.footprint();
        partition.append(batch, origins.take_while(|_| !id.topic().is_dlq()));
        self.producers.replace(before, partition.producers.footprint());
        let is_first_native = !partition.has_native && record_batch(batch).is_none();
        partition.has_native |= is_first_native;
        is_first_native
    }

    /// Follows [`ShardState::append`], for a batch of Kafka's that is not damaged.
    pub fn note_records(&mut self, batch: &Batch, records: RecordBatch<'_>) {
        if let Some(partition) = self.partitions.get_mut(&PartitionId(batch.header.stream.0)) {
            let before = partition.footprint();
            partition.note_records(batch.header, records);
            self.producers.replace(before, partition.footprint());
        }
    }

    /// Adds a batch to its bucket, and returns their topic. Only a salvage leaves one with no
    /// bucket.
    pub fn append_scheduled(&mut self, id: BucketId, batch: &Batch) -> Option<TopicId> {
        let topic = self.schedule.get(id)?.topic;
        if let Some(number) = self.topics.get(&topic).and_then(|known| known.numbers.first()) {
            self.partitions
                .entry(topic.partition(*number))
                .and_modify(|first| first.has_native = true);
        }
        self.clock.reach(batch.header.appended_us);
        self.schedule.change(id, |bucket| {
            bucket.last = bucket.last.max(batch.header.last());
            bucket.bytes += batch.record().len() as u64;
        });
        Some(topic)
    }

    pub fn ack_state(&self, cursor: CursorKey) -> Option<&AckState> {
        self.partitions.get(&cursor.partition)?.groups.get(&cursor.group)
    }

    pub fn last_of(&self, id: PartitionId) -> Option<u64> {
        Some(self.partitions.get(&id)?.last)
    }

    /// The last sequence of a partition or a bucket.
    pub fn last_in(&self, stream: StreamId) -> Option<u64> {
        match StreamKind::of(stream) {
            StreamKind::Partition(id) => self.last_of(id),
            StreamKind::Bucket(id) => Some(self.schedule.get(id)?.last),
            StreamKind::Layer(_) => None,
        }
    }

    /// The first message of a stream, at or after `from`, that is still wanted there.
    pub fn readable_from(&self, stream: StreamId, from: u64) -> Option<u64> {
        if let StreamKind::Bucket(id) = StreamKind::of(stream) {
            return self.schedule.get(id)?.next_from(from);
        }
        let owner = self.partition_of(stream)?;
        let piece = self.layers.pieces(owner).find(|piece| piece.stream == stream)?;
        let next = self.partitions.get(&owner)?.readable_from(from.max(piece.first));
        next.filter(|next| *next <= piece.last)
    }

    /// The partition whose messages a stream holds. A bucket's belong to none yet.
    pub fn partition_of(&self, stream: StreamId) -> Option<PartitionId> {
        match StreamKind::of(stream) {
            StreamKind::Partition(id) => Some(id),
            StreamKind::Layer(id) => self.layers.owner(id),
            StreamKind::Bucket(_) => None,
        }
    }

    pub fn topic_of(&self, stream: StreamId) -> Option<TopicId> {
        match StreamKind::of(stream) {
            StreamKind::Bucket(id) => Some(self.schedule.get(id)?.topic),
            _ => Some(self.partition_of(stream)?.topic()),
        }
    }

    pub fn is_kafka_group(&self, group: GroupId) -> bool {
        self.groups.get(&group).is_some_and(|known| known.rules.is_kafka())
    }

    pub fn is_shared_group(&self, group: GroupId) -> bool {
        self.groups.get(&group).is_some_and(|known| known.rules.is_shared())
    }

    pub fn is_compacted(&self, topic: TopicId) -> bool {
        self.topics.get(&topic).is_some_and(|known| known.limits.cleanup.compacts())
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
            ControlRecord::ForgetProducers(before_ms) => self.forget_producers(before_ms),
            ControlRecord::ForgetWindows(before_ms) => self.forget_windows(before_ms),
            ControlRecord::ForgetProducerStates(before_ms) => {
                self.forget_producer_states(before_ms)
            }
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
        if let Some(partition) = self.partitions.get_mut(&id) {
            let trimmed = partition.trimmed;
            apply_to_partition(id, partition, record, changes);
            if id.topic().is_dlq() && partition.trimmed > trimmed {
                let through = partition.trimmed;
                self.queues.letters.trim(self.source_of(id), through);
            }
        }
    }

    /// Applies an `Acked` record, but leaves the partition's floor for
    /// [`ShardState::advance_floor`]. That looks at every group, so the records of many groups
    /// share one call.
    pub fn acknowledge(&mut self, cursor: CursorKey, ranges: &[(u64, u64)]) {
        if let Some(partition) = self.partitions.get_mut(&cursor.partition) {
            partition.acknowledge(cursor.group, ranges);
        }
    }

    pub fn advance_floor(&mut self, id: PartitionId) {
        self.partitions.get_mut(&id).map(Partition::advance_floor);
    }

    fn forget_producers(&mut self, before_ms: u64) {
        for partition in self.partitions.values_mut() {
            let before = partition.footprint();
            partition.producers.forget(before_ms, &partition.scheduling);
            partition.scheduling.forget(before_ms, &partition.producers);
            self.producers.replace(before, partition.footprint());
        }
    }

    fn forget_windows(&mut self, before_ms: u64) {
        for partition in self.partitions.values_mut() {
            let before = partition.footprint();
            partition.producers.forget(before_ms, &Default::default());
            partition.scheduling.forget(before_ms, &Default::default());
            self.producers.replace(before, partition.footprint());
        }
        self.forget_producer_states(before_ms);
    }

    fn forget_producer_states(&mut self, before_ms: u64) {
        for partition in self.partitions.values_mut() {
            let before = partition.footprint();
            partition.producer_states.retain(|_, state| state.written_ms >= before_ms);
            self.producers.replace(before, partition.footprint());
        }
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
                    self.topics.insert(topic, Topic { numbers, total, limits });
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
                self.groups.insert(group, Group { name, topic, rules: GroupRules::default() });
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
                let Self { groups, partitions, topics, .. } = self;
                let is_kafka =
                    |group| groups.get(&group).is_some_and(|known| known.rules.is_kafka());
                for number in topics.get(&topic).into_iter().flat_map(|known| &known.numbers) {
                    if let Some(partition) = partitions.get_mut(&topic.partition(*number)) {
                        tally[0] += partition.purge_unread(is_kafka);
                    }
                }
            }
            Command::ConfigureTopic(topic, limits) => {
                self.topics.entry(topic).and_modify(|topic| topic.limits = limits);
            }
            Command::ConfigureGroup(group, rules) => {
                self.groups.entry(group).and_modify(|group| group.rules = rules);
                self.inherit_tombstone(group, changes);
            }
            Command::Seek(group, to) => {
                let is_kafka = self.groups.get(&group).is_some_and(|known| known.rules.is_kafka());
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
        let Some(&Group { topic, .. }) = self.groups.get(&group) else { return };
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
            partition
                .groups
                .entry(cursor.group)
                .and_modify(|ack_state| ack_state.record(sequence, tries));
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
            if let Some(ack_state) = partition.groups.get_mut(&cursor.group) {
                ack_state.generation = Some(generation);
            }
        }
        ControlRecord::Began(cursor, start) => partition.begin(cursor.group, start),
        ControlRecord::Offered(_, letter, to) => partition.offer(id, letter, to, changes),
        ControlRecord::Committed(cursor, committed_offset) => {
            partition.commit(cursor.group, committed_offset)
        }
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
            let except = Some(cursor.group);
            changes.push(Change::Settled {
                partition: id,
                first: sequence,
                last: sequence,
                except,
            });
        }
        ControlRecord::Detail(cursor, sequence, detail) => {
            partition
                .groups
                .entry(cursor.group)
                .and_modify(|ack_state| ack_state.explain(sequence, detail));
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
