//! The messages that are not due yet.
//!
//! They wait on disk, in buckets. A bucket is a stream of the log that holds one topic's messages
//! for one slot of time, in the order in which they came. A long delay goes to a wide slot. As that
//! draws near, the leader moves its messages to narrower ones, and from the narrowest to their
//! partitions. So memory holds a few hundred buckets, however many messages there are.

use std::collections::BTreeMap;

use mortarmq_storage::layout;
use roaring::RoaringTreemap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{BucketId, GroupId, TopicId};

/// A span of the shard's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    /// Slots of depth 0 are 32 ms wide, and each depth is 64 times wider than the one before.
    pub depth: u8,
    pub number: u64,
}

layout! { struct Slot { depth: u8, number: u64 } }

impl Slot {
    pub const DEPTHS: u8 = 5;

    fn width_ms(depth: u8) -> u64 {
        32 << (6 * depth)
    }

    pub fn at(depth: u8, due_ms: u64) -> Self {
        Self { depth, number: due_ms / Self::width_ms(depth) }
    }

    /// The depth follows from the delay alone, and a message goes down one depth at a time. So
    /// those with the same delay pass through the same depths, and stay in order.
    pub fn first(delay_ms: u64, due_ms: u64) -> Self {
        let depth = (1..Self::DEPTHS).filter(|depth| delay_ms >= Self::width_ms(*depth)).count();
        Self::at(depth as u8, due_ms)
    }

    pub fn start_ms(self) -> u64 {
        self.number * Self::width_ms(self.depth)
    }

    /// When its messages move on: all are due by then, or else there is still time to sort them.
    pub fn ready_ms(self) -> u64 {
        match self.depth {
            0 => self.start_ms() + Self::width_ms(0),
            depth => self.start_ms().saturating_sub(Self::width_ms(depth) / 2),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub topic: TopicId,
    pub slot: Slot,
    pub last: u64,
    /// The messages up to here have moved on.
    pub drained: u64,
    /// The later messages that were cancelled, or given up as damaged.
    pub cancelled: RoaringTreemap,
    /// About the size of the rest.
    pub bytes: u64,
}

layout! {
    struct Bucket {
        topic: TopicId,
        slot: Slot,
        last: u64,
        drained: u64,
        cancelled: RoaringTreemap,
        bytes: u64,
    }
}

impl Bucket {
    pub fn new(topic: TopicId, slot: Slot) -> Self {
        Self { topic, slot, last: 0, drained: 0, cancelled: RoaringTreemap::new(), bytes: 0 }
    }

    /// How many messages wait in it.
    pub fn count(&self) -> u64 {
        self.last - self.drained - self.cancelled.len()
    }

    #[inline]
    pub fn has(&self, sequence: u64) -> bool {
        (self.drained + 1..=self.last).contains(&sequence) && !self.cancelled.contains(sequence)
    }

    /// The first message at or after `from` that waits.
    pub fn next_from(&self, from: u64) -> Option<u64> {
        (from.max(self.drained + 1)..=self.last).find(|at| !self.cancelled.contains(*at))
    }

    pub fn drain(&mut self, through: u64) {
        self.shrink(|bucket| {
            bucket.drained = bucket.drained.max(through.min(bucket.last));
            bucket.cancelled.remove_range(..=bucket.drained);
        });
    }

    pub fn cancel(&mut self, sequences: impl IntoIterator<Item = u64>) {
        let waiting = self.drained + 1..=self.last;
        self.shrink(|bucket| {
            bucket.cancelled.extend(sequences.into_iter().filter(|at| waiting.contains(at)))
        });
    }

    fn shrink(&mut self, change: impl FnOnce(&mut Self)) {
        let before = self.count().max(1);
        change(self);
        self.bytes =
            (u128::from(self.bytes) * u128::from(self.count()) / u128::from(before)) as u64;
    }
}

/// How many messages a topic has scheduled on a shard, and their size.
pub type ScheduledTotals = (u64, u64);

/// A group was purged while its topic had scheduled messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Purge {
    /// The purge command's serial. It is above the serial in each purged message's envelope.
    pub serial: u64,
    /// About how many of them are still to come.
    pub left: u64,
}

layout! { struct Purge { serial: u64, left: u64 } }

type Purges = BTreeMap<TopicId, BTreeMap<GroupId, Purge>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schedule {
    buckets: BTreeMap<BucketId, Bucket>,
    totals: BTreeMap<TopicId, ScheduledTotals>,
    /// A topic's purges are forgotten once it has nothing scheduled.
    pub(crate) purges: Purges,
}

impl Schedule {
    pub fn new(buckets: BTreeMap<BucketId, Bucket>, purges: Purges) -> Self {
        let mut schedule = Self::default();
        for (id, bucket) in buckets {
            schedule.insert(id, bucket);
        }
        Self { purges, ..schedule }
    }

    pub fn buckets(&self) -> &BTreeMap<BucketId, Bucket> {
        &self.buckets
    }

    pub fn get(&self, id: BucketId) -> Option<&Bucket> {
        self.buckets.get(&id)
    }

    pub fn totals(&self, topic: TopicId) -> ScheduledTotals {
        self.totals.get(&topic).copied().unwrap_or_default()
    }

    pub fn insert(&mut self, id: BucketId, bucket: Bucket) {
        self.retotal(bucket.topic, (0, 0), (bucket.count(), bucket.bytes));
        self.buckets.insert(id, bucket);
    }

    /// Returns whether that left the bucket empty, and so removed it.
    pub fn change(&mut self, id: BucketId, change: impl FnOnce(&mut Bucket)) -> bool {
        let Some(bucket) = self.buckets.get_mut(&id) else { return true };
        let (topic, before) = (bucket.topic, (bucket.count(), bucket.bytes));
        change(bucket);
        let after = (bucket.count(), bucket.bytes);
        self.retotal(topic, before, after);
        after.0 == 0 && self.buckets.remove(&id).is_some()
    }

    /// Records that a group must not get any message that is scheduled now.
    pub fn purge(&mut self, topic: TopicId, group: GroupId, serial: u64) {
        if let (left @ 1.., _) = self.totals(topic) {
            self.purges.entry(topic).or_default().insert(group, Purge { serial, left });
        }
    }

    /// The groups that have been purged since the command with this serial.
    pub fn purged_since(&self, topic: TopicId, serial: u64) -> impl Iterator<Item = GroupId> {
        let purges = self.purges.get(&topic).into_iter().flatten();
        purges.filter(move |(_, purge)| purge.serial > serial).map(|(group, _)| *group)
    }

    /// Counts off a message that was purged for a group and is now due.
    pub fn pass_unwanted(&mut self, topic: TopicId, group: GroupId) {
        if let Some(purge) = self.purges.get_mut(&topic).and_then(|all| all.get_mut(&group)) {
            purge.left = purge.left.saturating_sub(1);
        }
    }

    /// About how many of a topic's scheduled messages a group will get.
    pub fn count_for(&self, topic: TopicId, group: GroupId) -> u64 {
        let purge = self.purges.get(&topic).and_then(|all| all.get(&group));
        self.totals(topic).0.saturating_sub(purge.map_or(0, |purge| purge.left))
    }

    /// Removes a topic's buckets, and returns them.
    pub fn clear(&mut self, topic: TopicId) -> Vec<BucketId> {
        self.purges.remove(&topic);
        if self.totals.remove(&topic).is_none() {
            return Vec::new();
        }
        self.buckets.extract_if(.., |_, bucket| bucket.topic == topic).map(|(id, _)| id).collect()
    }

    fn retotal(&mut self, topic: TopicId, before: ScheduledTotals, after: ScheduledTotals) {
        let totals = self.totals.entry(topic).or_default();
        *totals = (totals.0 + after.0 - before.0, totals.1 + after.1 - before.1);
        if totals.0 == 0 {
            self.purges.remove(&topic);
            self.totals.remove(&topic);
        }
    }
}

impl Serialize for Schedule {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (self.buckets(), &self.purges).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Schedule {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(input).map(|(buckets, purges)| Self::new(buckets, purges))
    }
}
