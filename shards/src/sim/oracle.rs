//! Remembers everything that clients were told, and checks the cluster against it.

use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future::block_on;
use mortarmq_storage::{Error, Log, Range, Result};

use super::node::Node;
use super::plans::Plans;
use super::streams::Streams;
use super::workload::{
    AGED, CAPPED, COMPACTED, GROUPS, KEYS, PARTITIONS, QUEUED, QUOTA_BYTES, STREAMED, TIMED, TOPIC,
    value,
};
use super::writes::Writes;
use crate::content::kafka::as_native;
use crate::content::message::Messages;
use crate::model::{Origin, PartitionId, TopicId};
use crate::partition::Partition;
use crate::partition::schedule::{Bucket, Slot};
use crate::shard::ShardState;

/// A partition's number, and a sequence.
type MessageId = (u16, u64);

/// What clients have been told, up to some moment.
#[derive(Default)]
pub struct Promises {
    stored: [u64; PARTITIONS as usize],
    acknowledged: Vec<(&'static str, MessageId)>,
}

#[derive(Default)]
pub struct Oracle {
    /// Whether every group exists, so that none can miss a message.
    pub is_set_up: bool,
    /// Whether every copy of something may be gone. Messages may then be lost, but nothing else.
    pub is_ruined: bool,
    /// Whether a shard lost its own clock, and had to restart it from wall clocks that differ.
    pub time_is_lost: bool,
    /// The name that each topic was declared with.
    names: BTreeMap<TopicId, String>,
    /// The message at each position, according to a receipt or a delivery. A redriven copy has no
    /// origin.
    positions: BTreeMap<MessageId, Origin>,
    /// For each ACK that was sent, the last sequence that any client had been told of in each
    /// partition by then.
    causes: BTreeMap<(&'static str, MessageId), [u64; PARTITIONS as usize]>,
    told: [u64; PARTITIONS as usize],
    origins: BTreeMap<(u64, u64), MessageId>,
    /// Each ACK that was answered OK, with the id of its delivery.
    acknowledged: BTreeMap<(&'static str, MessageId), u64>,
    /// The messages whose ACK has been sent.
    handled: BTreeSet<(&'static str, u64, u64)>,
    delivery_ids: BTreeSet<(u16, u64)>,
    /// The deliveries of nodes that could not commit at the time, by partition and id.
    pub(super) doubtful: BTreeSet<(u16, u64)>,
    pub plans: Plans,
    pub streams: Streams,
    pub writes: Writes,
}

impl Oracle {
    /// Learns the topics that any node knows of, and checks that no id stands for two of them.
    pub fn note_topics(&mut self, nodes: &[Node]) {
        let topics =
            nodes.iter().filter_map(Node::catalog).flat_map(|(_, catalog)| &catalog.topics);
        for (id, topic) in topics.filter(|(id, _)| !id.is_dlq()) {
            self.note_name(*id, &topic.route.name);
        }
    }

    fn note_name(&mut self, id: TopicId, name: &str) {
        // A topic whose name a salvage has lost keeps its id and its messages, and is named after
        // that id. Those messages are still checked against the declared name.
        if !(self.is_ruined && name == format!("_salvaged.{}", id.0)) {
            let declared = self.names.entry(id).or_insert_with(|| name.to_owned());
            assert_eq!(declared, name, "{id:?} was given out twice");
        }
    }

    fn stored(&mut self, partition: u16, sequence: u64, origin: Origin) {
        if self.is_ruined {
            return;
        }
        let position = (partition, sequence);
        assert_eq!(
            *self.positions.entry(position).or_insert(origin),
            origin,
            "two messages were said to be at {position:?}"
        );
        if origin.producer != 0 {
            let first = *self.origins.entry((origin.producer, origin.seq)).or_insert(position);
            assert_eq!(first, position, "{origin:?} is stored twice");
        }
    }

    pub fn delivered(
        &mut self,
        group: &'static str,
        position: MessageId,
        delivery_id: u64,
        origin: Origin,
        (key, body): (&[u8], &[u8]),
    ) {
        self.stored(position.0, position.1, origin);
        if origin.producer == 0 {
            assert!(key.len() == 2, "another topic's message was delivered");
            return assert!(
                group == GROUPS[2] || self.is_ruined,
                "a redriven message reached {group}"
            );
        }
        assert_eq!(body, value(origin), "{origin:?} was delivered damaged");
        // A node that is cut off may repeat what it does not know to be settled.
        if self.doubtful.contains(&(position.0, delivery_id))
            || group == GROUPS[2]
            || self.is_ruined
        {
            return;
        }
        assert!(
            self.delivery_ids.insert((position.0, delivery_id)),
            "{position:?} repeats the id {delivery_id}"
        );
        let settled = self.acknowledged.get(&(group, position));
        assert!(
            settled.is_none_or(|id| *id > delivery_id),
            "{group} got {position:?} again after its ACK"
        );
        if let Some(before) =
            origin.seq.checked_sub(KEYS).filter(|before| *before > 0 && group == GROUPS[1])
        {
            assert!(
                self.handled.contains(&(group, origin.producer, before)),
                "{origin:?} overtook seq {before} of its key"
            );
        }
    }

    pub fn handled(&mut self, group: &'static str, origin: Origin) {
        self.handled.insert((group, origin.producer, origin.seq));
        if let Some(position) = self.origins.get(&(origin.producer, origin.seq)) {
            self.causes.entry((group, *position)).or_insert(self.told);
        }
    }

    pub fn receipt(&mut self, partition: u16, sequence: u64, origin: Origin) {
        self.stored(partition, sequence, origin);
        let told = &mut self.told[usize::from(partition)];
        *told = sequence.max(*told);
    }

    pub fn promises(&self) -> Promises {
        Promises { stored: self.told, acknowledged: self.acknowledged.keys().copied().collect() }
    }

    /// Checks that a backup's snapshot has all that was promised before it began, and has no ACK
    /// without the messages whose receipts came before that ACK.
    pub fn check_snapshot(&self, before: &Promises, states: &[ShardState]) {
        let Some((topic, _)) = self.names.iter().find(|(_, name)| *name == TOPIC) else { return };
        let partition = |number| {
            states
                .iter()
                .find_map(|state| Some((state, state.partitions.get(&topic.partition(number))?)))
        };
        let has = |told: &[u64]| {
            (0..).zip(told).all(|(number, last)| {
                *last <= partition(number).map_or(0, |(_, partition)| partition.last)
            })
        };
        let is_settled = |&(name, (number, sequence)): &(&str, MessageId)| {
            partition(number).is_some_and(|(state, partition)| {
                let mut ack_states =
                    partition.groups.iter().filter(|(id, _)| state.groups[*id].name == name);
                ack_states.any(|(_, ack_state)| {
                    sequence <= ack_state.floor || ack_state.settled.contains(sequence)
                })
            })
        };
        let is_steady = |(name, _): &&(&str, MessageId)| *name != GROUPS[2];
        assert!(has(&before.stored), "a backup lacks a message from before it began");
        assert!(
            before.acknowledged.iter().filter(is_steady).all(is_settled),
            "a backup lacks an ACK from before it began"
        );
        for (ack, told) in self.causes.iter().filter(|(ack, _)| is_steady(ack) && is_settled(ack)) {
            assert!(has(told), "a backup has {ack:?}, but not the messages before it, {told:?}");
        }
    }

    pub fn acknowledged(&mut self, group: &'static str, position: MessageId, delivery_id: u64) {
        self.acknowledged.insert((group, position), delivery_id);
    }

    /// Whether the groups that nobody meddles with have handled every message.
    pub fn is_drained(&self) -> bool {
        self.is_ruined
            || self.origins.keys().all(|&(producer, seq)| {
                GROUPS[..2].iter().all(|group| self.handled.contains(&(group, producer, seq)))
            })
    }

    /// Checks every copy of every retained message. Damage is reported, and has to be repaired.
    pub fn is_stored(&mut self, nodes: &mut [Node], is_final: bool) -> bool {
        if nodes.iter().any(|node| node.running().is_none()) {
            return false;
        }
        for node in nodes {
            for shard in Vec::from_iter(node.shards().map(|(id, ..)| id)) {
                let (replica, running) = node.shard(shard).expect("it runs");
                let (log, state) = (replica.log(), running.state());
                let check = |range| self.check_stream(range, state, log, is_final);
                match log.ranges().into_iter().try_for_each(check) {
                    Err(Error::Corrupt(damage)) => {
                        node.report(shard, damage);
                        return false;
                    }
                    checked => checked.expect("the disk is sound again"),
                }
                let is_checked =
                    |id: &&PartitionId| !self.is_ruined && self.name(**id) == Some(COMPACTED);
                for id in state.partitions.keys().filter(is_checked) {
                    // A clock that has gone back can put compaction off for as long.
                    if !self.writes.check(*id, state, log) && is_final && !self.time_is_lost {
                        return false;
                    }
                }
            }
        }
        true
    }

    fn check_stream(
        &mut self,
        range: Range,
        state: &ShardState,
        log: &Log,
        is_final: bool,
    ) -> Result<()> {
        let (id, mut next, mut timed) = (PartitionId(range.stream.0), range.first, Vec::new());
        let name = self.name(id).map(str::to_owned);
        while let Some(from) =
            state.readable_from(range.stream, next).filter(|from| *from <= range.last)
        {
            let batches = block_on(log.read(range.stream, from, 1 << 20))?;
            next = batches.last().map_or(u64::MAX, |batch| batch.header.last() + 1);
            let batches = block_on(as_native(batches, from, usize::MAX));
            for message in batches.iter().flat_map(Messages::of) {
                let (sequence, value) = (message.sequence, message.content.value);
                match name.as_deref() {
                    Some(TOPIC) => self.stored(id.number(), sequence, message.origin),
                    Some(TIMED) => {
                        timed.extend(value.first_chunk().copied().map(u64::from_le_bytes))
                    }
                    Some(COMPACTED) | None => {}
                    Some(STREAMED) if self.is_ruined => {}
                    Some(STREAMED) => self.streams.stored(sequence, value),
                    Some(name) => {
                        let named = value.split(|byte| *byte == b' ').next();
                        assert_eq!(named, Some(name.as_bytes()), "a message is in another topic");
                    }
                }
            }
        }
        if name.as_deref() == Some(TIMED) && is_final && !self.is_ruined {
            // With the time lost, an id's window may have passed between two tries.
            let mut seen = BTreeSet::new();
            timed.retain(|number| seen.insert(*number) || !self.time_is_lost || number % 2 == 1);
            self.plans.check_arrived(id.number(), &timed);
        }
        Ok(())
    }

    /// The name that a partition's topic was declared with.
    fn name(&self, id: PartitionId) -> Option<&str> {
        self.names.get(&id.topic()).map(String::as_str)
    }

    /// Replicas that have applied the same entries must be the same, and their numbers must add up.
    pub fn check_replicas(&self, nodes: &[Node], now_ms: u64) {
        let (mut catalogs, mut states) = (BTreeMap::new(), BTreeMap::new());
        for (replica, catalog) in nodes.iter().filter_map(Node::catalog) {
            let first = catalogs.entry(replica.applied()).or_insert(&catalog.topics);
            assert!(self.is_ruined || **first == catalog.topics, "the catalogs differ");
        }
        for (shard, replica, running) in nodes.iter().flat_map(Node::shards) {
            let state = running.state();
            let first = *states.entry((shard, replica.applied())).or_insert(state);
            assert!(self.is_ruined || first == state, "replicas differ: {}", diff(first, state));
            for (id, partition) in &state.partitions {
                self.check_partition(state, *id, partition, now_ms);
            }
        }
        let newest: BTreeMap<_, _> =
            states.into_iter().map(|((id, _), state)| (id, state)).collect();
        self.check_quota(newest.into_values());
    }

    fn check_partition(
        &self,
        state: &ShardState,
        id: PartitionId,
        partition: &Partition,
        now_ms: u64,
    ) {
        let counters = partition.counters;
        let depth = partition.last - partition.ack_floor;
        assert_eq!(counters.produced, counters.delivered + counters.dropped + counters.dlq + depth);
        match self.name(id).filter(|_| !self.is_ruined) {
            Some(TOPIC) => {
                let dlq = &state.partitions[&id.dlq()];
                assert!(counters.dlq <= dlq.last, "a dead letter is not in its topic");
                // Each dead letter is redriven at most once, and nothing else is appended without
                // an origin.
                assert_eq!(
                    counters.non_idempotent,
                    dlq.redriven.len(),
                    "a redrive doubled a message"
                );
            }
            Some(AGED) => {
                assert!(partition.trimmed == 0 || self.time_is_lost, "a message expired early")
            }
            Some(TIMED) if !self.time_is_lost => {
                self.plans.check_not_early(id.number(), partition, now_ms)
            }
            Some(CAPPED) => assert_eq!(partition.trimmed, 0, "a full topic dropped a message"),
            Some(STREAMED) => {
                assert_eq!(counters.dropped, 0, "what a consumer read counts as skipped")
            }
            _ => {}
        }
    }

    /// A quota is for all partitions together. Only what was in flight may overshoot it.
    fn check_quota<'a>(&self, states: impl Iterator<Item = &'a ShardState>) {
        let is_capped = |id: &PartitionId| self.name(*id) == Some(CAPPED);
        let partitions = states.flat_map(|state| &state.partitions).filter(|(id, _)| is_capped(id));
        let bytes: u64 = partitions.map(|(_, partition)| partition.counters.bytes).sum();
        assert!(bytes <= 2 * QUOTA_BYTES || self.is_ruined, "a topic outgrew its quota: {bytes}");
    }

    /// Why the cluster has not converged. `None` once all replicas have applied the same entries
    /// and every group has settled everything.
    pub fn unconverged(&self, nodes: &[Node]) -> Option<&'static str> {
        let (mut applied, mut states) = (BTreeMap::new(), BTreeMap::new());
        let mut replicas = nodes.iter().flat_map(Node::replicas);
        let is_caught_up = replicas.all(|(group, replica)| {
            *applied.entry(group).or_insert(replica.applied()) == replica.applied()
        });
        let Some((_, catalog)) = nodes[0].catalog().filter(|_| is_caught_up) else {
            return Some("a replica is behind");
        };
        let ends = |state: &ShardState| -> BTreeSet<_> {
            state
                .partitions
                .iter()
                .map(|(id, partition)| {
                    (*id, partition.last, partition.trimmed, partition.ack_floor)
                })
                .collect()
        };
        let mut shards = nodes.iter().flat_map(Node::shards);
        if !shards.all(|(id, _, shard)| {
            ends(states.entry(id).or_insert(shard.state())) == ends(shard.state())
        }) {
            return Some("the ends differ");
        }
        let topic = catalog.named(TOPIC).map(|topic| topic.route.topic).ok();
        let queued = catalog.named(QUEUED).map(|topic| topic.route.topic).ok();
        // Every partition and group that the catalog lists must exist on its shard.
        let is_served = catalog.topics.iter().all(|(id, listed)| {
            (0..).zip(listed.route.shards.iter()).all(|(number, shard)| {
                let partition =
                    states.get(shard).and_then(|state| state.partitions.get(&id.partition(number)));
                partition
                    .is_some_and(|p| listed.groups.values().all(|g| p.groups.contains_key(&g.id)))
            })
        });
        let mut consumed = states.values().flat_map(|state| &state.partitions).filter(|(id, _)| {
            Some(id.topic()) == topic || (Some(id.topic().declared()) == queued && !self.is_ruined)
        });
        // Only messages due in the far future may still be scheduled: a cancellation misses what a
        // frozen node proposes later.
        let is_distant = |bucket: &Bucket| bucket.slot.depth == Slot::DEPTHS - 1;
        let is_due =
            states.values().any(|state| !state.schedule.buckets().values().all(is_distant));
        let is_settled = consumed.all(|(_, partition)| {
            partition.groups.values().all(|ack_state| ack_state.floor == partition.last)
        });
        let lacks =
            [(!is_served, "not served"), (is_due, "still scheduled"), (!is_settled, "not settled")];
        lacks.into_iter().find_map(|(is_so, what)| is_so.then_some(what))
    }
}

/// The lines of two states' dumps, up to the first that differs.
fn diff(one: &ShardState, other: &ShardState) -> String {
    let (one, other) = (format!("{one:#?}"), format!("{other:#?}"));
    let same = one.lines().zip(other.lines()).take_while(|(one, other)| one == other).count();
    let around = |dump: &str| String::from_iter(dump.lines().skip(same.saturating_sub(9)).take(15));
    format!("{}\n{}", around(&one), around(&other)).replace("    ", "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_salvage_may_rename_a_topic_and_only_after_its_own_id() {
        let accepts = |is_ruined, name: &'static str| {
            let rename = || {
                let mut oracle = Oracle { is_ruined, ..Oracle::default() };
                oracle.note_name(TopicId(1), TOPIC);
                oracle.note_name(TopicId(1), name);
            };
            std::panic::catch_unwind(rename).is_ok()
        };
        assert!(accepts(true, "_salvaged.1"));
        assert!(!accepts(false, "_salvaged.1"));
        assert!(!accepts(true, "_salvaged.3"));
        assert!(!accepts(true, QUEUED));
    }
}
