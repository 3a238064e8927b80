//! A shard's replicated state: what it holds, how to look things up, and how batches add to it.

use std::collections::BTreeMap;

use fnv::FnvHashMap;
use mortarmq_storage::layout;
use mortarmq_storage::record::{Batch, StreamId};

use super::record::CursorKey;
use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::content::kafka::{RecordBatch, record_batch};
use crate::groups::state::GroupStates;
use crate::model::clock::Readings;
use crate::model::{BucketId, GroupId, Origin, PartitionId, StreamKind, TopicId};
use crate::partition::compact::Layers;
use crate::partition::dedup::{DedupIds, Footprint};
use crate::partition::deliver::{AckState, GroupRules};
use crate::partition::schedule::Schedule;
use crate::partition::{Partition, Timelines};
use crate::queues::Queues;
use crate::replication::Configuration;

/// A topic or a dead-letter topic, as far as it lies on this shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardTopic {
    pub numbers: Vec<u16>,
    /// Its partitions on all shards.
    pub total: u16,
    pub limits: TopicLimits,
}

layout! { struct ShardTopic { numbers: Vec<u16>, total: u16, limits: TopicLimits } }

impl ShardTopic {
    /// The size beyond which a partition drops its oldest messages.
    pub fn share_bytes(&self) -> Option<u64> {
        let max_bytes =
            self.limits.effective().max_bytes.filter(|_| self.limits.when_full == WhenFull::Drop);
        max_bytes.map(|bytes| bytes / u64::from(self.total))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardGroup {
    /// For the headers of its dead letters.
    pub name: String,
    pub topic: TopicId,
    pub rules: GroupRules,
}

layout! { struct ShardGroup { name: String, topic: TopicId, rules: GroupRules } }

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
    /// Some group's floor in the partition may have moved.
    FloorMoved(PartitionId),
    /// The ack state is new, or gone.
    AckState(CursorKey),
    /// The topic has fewer scheduled messages.
    Scheduled(TopicId),
    /// A command has removed all of the topic's scheduled messages.
    Unscheduled(TopicId),
}

/// The counts that a command yields, such as how many messages a purge dropped.
pub type Tally = [u64; 2];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShardState {
    pub leader_epoch: u64,
    /// The serial of the catalog's last command.
    pub serial: u64,
    pub topics: BTreeMap<TopicId, ShardTopic>,
    pub groups: BTreeMap<GroupId, ShardGroup>,
    pub partitions: FnvHashMap<PartitionId, Partition>,
    /// The memory of all dedup windows.
    pub producers: Footprint,
    pub clock: Readings,
    pub schedule: Schedule,
    pub ids: DedupIds,
    pub layers: Layers,
    /// Whether it has applied a [`super::ControlRecord::KeepUnread`].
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
    pub fn partitions_of(&self, topic: TopicId) -> Vec<PartitionId> {
        let numbers = self.topics.get(&topic).into_iter().flat_map(|known| &known.numbers);
        numbers.map(|number| topic.partition(*number)).collect()
    }

    /// The declared topics of which only messages remain, reconstructed from those messages'
    /// partitions.
    pub fn strays(&self) -> BTreeMap<TopicId, ShardTopic> {
        let mut strays = BTreeMap::new();
        for id in self.partitions.keys().filter(|id| !self.topics.contains_key(&id.topic())) {
            let empty =
                || ShardTopic { numbers: Vec::new(), total: 0, limits: TopicLimits::default() };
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

    /// Whether a message is as it was appended. What compaction has replaced may lie in the log too.
    pub fn is_in_segments(&self, partition: PartitionId, sequence: u64) -> bool {
        sequence > self.layers.of(partition).last()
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

    pub fn is_ordered_group(&self, group: GroupId) -> bool {
        self.groups.get(&group).is_some_and(|known| known.rules.ordered)
    }

    pub fn is_compacted(&self, topic: TopicId) -> bool {
        self.topics.get(&topic).is_some_and(|known| known.limits.cleanup.compacts())
    }

    /// Applies an `Acked` record, but leaves the partition's floor for
    /// [`ShardState::advance_floor`]. The records of many groups share one call.
    pub fn acknowledge(&mut self, cursor: CursorKey, ranges: &[(u64, u64)]) {
        if let Some(partition) = self.partitions.get_mut(&cursor.partition) {
            partition.acknowledge(cursor.group, ranges);
        }
    }

    pub fn advance_floor(&mut self, id: PartitionId) {
        self.partitions.get_mut(&id).map(Partition::advance_floor);
    }
}
