//! A shard's replicated state, and how committed entries change it.

use std::collections::BTreeMap;

use fnv::FnvHashMap;
use mortarmq_storage::record::Batch;

use super::{Command, ControlRecord, Fate, Footprint, LaneKey, Partition};
use crate::model::clock::Readings;
use crate::model::{GroupId, GroupRules, Level, Origin, PartitionId, TopicId, TopicLimits};

/// A topic or a dead-letter topic, as far as it lies on this shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub numbers: Vec<u16>,
    /// Its partitions on all shards.
    pub total: u16,
    pub limits: TopicLimits,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// For the headers of its dead letters.
    pub name: String,
    pub topic: TopicId,
    pub rules: GroupRules,
}

/// What applying a control record changed outside the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Trimmed(PartitionId, u64),
    Removed(PartitionId),
    Abandoned(PartitionId, u64, u64),
    /// These messages are settled for all groups but the one named, by nothing that they did.
    Settled {
        partition: PartitionId,
        first: u64,
        last: u64,
        except: Option<GroupId>,
    },
    /// The ledger is new, or gone.
    Ledger(LaneKey),
}

/// The counts that a command yields.
pub type Tally = [u64; 2];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShardState {
    pub era: u64,
    /// The serial of the catalog's last command.
    pub serial: u64,
    pub topics: BTreeMap<TopicId, Topic>,
    pub groups: BTreeMap<GroupId, Group>,
    pub partitions: FnvHashMap<PartitionId, Partition>,
    /// That of all dedup windows.
    pub producers: Footprint,
    pub level: Level,
    pub clock: Readings,
}

impl ShardState {
    /// The partitions of a topic that lie here.
    pub fn partitions_of(&self, topic: TopicId) -> Vec<PartitionId> {
        let numbers = self.topics.get(&topic).into_iter().flat_map(|known| &known.numbers);
        numbers.map(|number| topic.partition(*number)).collect()
    }

    /// The declared topics that only their messages are left of, as far as those show them.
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
    pub fn append(&mut self, batch: &Batch, origins: impl Iterator<Item = Origin>) {
        let id = PartitionId(batch.header.stream.0);
        // After a salvage, messages can outlive the command that made their partition.
        let partition = self.partitions.entry(id).or_default();
        let before = partition.producers.footprint();
        partition.append(batch, origins.take_while(|_| !id.topic().is_dlq()), self.level);
        self.producers.replace(before, partition.producers.footprint());
    }

    pub fn apply(&mut self, record: ControlRecord, changes: &mut Vec<Change>) -> Tally {
        let id = match record {
            ControlRecord::Era(era) => {
                self.era = self.era.max(era);
                return [0; 2];
            }
            ControlRecord::Command(serial, command) if serial > self.serial => {
                self.serial = serial;
                return self.apply_command(command, changes);
            }
            ControlRecord::Command(..) => return [0; 2],
            ControlRecord::ForgetProducers(before_ms) => {
                self.forget_producers(before_ms);
                return [0; 2];
            }
            ControlRecord::Clock(node_id, reading) => {
                self.clock.record(node_id, reading);
                return [0; 2];
            }
            ControlRecord::ShortenWindows(id, kept_runs) => {
                if let Some(Partition { producers, .. }) = self.partitions.get_mut(&id) {
                    let before = producers.footprint();
                    producers.shorten(kept_runs);
                    self.producers.replace(before, producers.footprint());
                }
                return [0; 2];
            }
            ControlRecord::Redriven { letter, lane, .. } => {
                if let Some(dlq) = self.partitions.get_mut(&lane.partition.dlq()) {
                    dlq.redriven.insert(letter);
                }
                lane.partition
            }
            ControlRecord::Acked(lane, _)
            | ControlRecord::Tried(lane, ..)
            | ControlRecord::DeadLettered(lane, _)
            | ControlRecord::Discarded(lane, _) => lane.partition,
            ControlRecord::Trim(id, _)
            | ControlRecord::Expire(id, _)
            | ControlRecord::Abandon(id, ..) => id,
        };
        if let Some(partition) = self.partitions.get_mut(&id) {
            apply_to_partition(id, partition, record, changes);
        }
        [0; 2]
    }

    /// Applies an `Acked` record, but leaves the partition's floor for [`ShardState::advance_floor`].
    /// That looks at every group, so the records of many groups share one call.
    pub fn acknowledge(&mut self, lane: LaneKey, ranges: &[(u64, u64)]) {
        if let Some(partition) = self.partitions.get_mut(&lane.partition) {
            partition.acknowledge(lane.group, ranges);
        }
    }

    pub fn advance_floor(&mut self, id: PartitionId) {
        self.partitions.get_mut(&id).map(Partition::advance_floor);
    }

    fn forget_producers(&mut self, before_ms: u64) {
        for partition in self.partitions.values_mut() {
            let before = partition.producers.footprint();
            partition.producers.forget(before_ms);
            self.producers.replace(before, partition.producers.footprint());
        }
    }

    fn apply_command(&mut self, command: Command, changes: &mut Vec<Change>) -> Tally {
        let mut tally = [0; 2];
        match command {
            Command::CreateTopic { topic, numbers, total } => {
                for topic in [topic, topic.dlq()] {
                    for number in &numbers {
                        self.partitions.entry(topic.partition(*number)).or_default();
                    }
                    let (numbers, limits) = (numbers.clone(), TopicLimits::default());
                    self.topics.insert(topic, Topic { numbers, total, limits });
                }
            }
            Command::DeleteTopic(topic) => self.delete_topic(topic, changes),
            Command::CreateGroup { topic, group, name, start } => {
                self.groups.insert(group, Group { name, topic, rules: GroupRules::default() });
                self.each_partition(topic, |_, partition| partition.add_group(group, start));
            }
            Command::DeleteGroup(group) => {
                self.change_ledgers(group, changes, |_, partition| {
                    partition.remove_group(group);
                    true
                });
                self.groups.remove(&group);
            }
            Command::Purge(topic) => self.each_partition(topic, |id, partition| {
                tally[0] += expire(id, partition, partition.last, changes);
            }),
            Command::ConfigureTopic(topic, limits) => {
                self.topics.entry(topic).and_modify(|topic| topic.limits = limits);
            }
            Command::LimitTopic(topic, limits, when_full) => {
                let limits = TopicLimits { when_full, ..limits };
                self.topics.entry(topic).and_modify(|topic| topic.limits = limits);
            }
            Command::ConfigureGroup(group, rules) => {
                self.groups.entry(group).and_modify(|group| group.rules = rules);
            }
            Command::Seek(group, to) => self.change_ledgers(group, changes, |id, partition| {
                let Some(next) = to.next(id.number()) else { return false };
                let (again, skipped) = partition.seek_effect(group, next);
                tally = [tally[0] + again, tally[1] + skipped];
                partition.seek(group, next);
                true
            }),
            Command::Salvage(_) => {}
            Command::Level(level) => self.level = self.level.max(level),
        }
        tally
    }

    fn delete_topic(&mut self, declared: TopicId, changes: &mut Vec<Change>) {
        self.groups.retain(|_, group| group.topic.declared() != declared);
        for topic in [declared, declared.dlq()] {
            let mut ids = self.partitions_of(topic);
            if ids.is_empty() {
                ids.extend(self.partitions.keys().filter(|id| id.topic() == topic));
            }
            for id in ids {
                let gone = self.partitions.remove(&id).unwrap_or_default();
                let lanes = gone.groups.into_keys().map(|group| LaneKey { partition: id, group });
                changes.extend(lanes.map(Change::Ledger));
                self.producers.replace(gone.producers.footprint(), Footprint::default());
                changes.push(Change::Removed(id));
            }
            self.topics.remove(&topic);
        }
    }

    /// `change` says whether it replaced or removed the group's ledger in a partition.
    fn change_ledgers(
        &mut self,
        group: GroupId,
        changes: &mut Vec<Change>,
        mut change: impl FnMut(PartitionId, &mut Partition) -> bool,
    ) {
        let Some(&Group { topic, .. }) = self.groups.get(&group) else { return };
        self.each_partition(topic, |id, partition| {
            if change(id, partition) {
                changes.push(Change::Ledger(LaneKey { partition: id, group }));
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
        ControlRecord::Acked(lane, ranges) => partition.acknowledge(lane.group, &ranges),
        ControlRecord::Tried(lane, sequence, tries) => {
            partition.groups.entry(lane.group).and_modify(|ledger| ledger.record(sequence, tries));
        }
        ControlRecord::DeadLettered(lane, at) => {
            partition.settle(lane.group, at, at, Fate::DeadLettered)
        }
        ControlRecord::Discarded(lane, at) => partition.settle(lane.group, at, at, Fate::Dropped),
        ControlRecord::Trim(_, through) => trim(id, partition, through, changes),
        ControlRecord::Expire(_, through) => _ = expire(id, partition, through, changes),
        ControlRecord::Abandon(_, first, last) => {
            partition.abandon(first, last);
            changes.push(Change::Abandoned(id, first, last));
            changes.push(Change::Settled { partition: id, first, last, except: None });
        }
        ControlRecord::Redriven { lane, sequence, .. } => {
            partition.address(sequence, lane.group);
            let except = Some(lane.group);
            changes.push(Change::Settled {
                partition: id,
                first: sequence,
                last: sequence,
                except,
            });
        }
        ControlRecord::Era(_)
        | ControlRecord::Command(..)
        | ControlRecord::ForgetProducers(_)
        | ControlRecord::ShortenWindows(..)
        | ControlRecord::Clock(..) => {}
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
