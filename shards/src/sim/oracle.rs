//! Remembers all that clients were told, and holds the cluster to it.

use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future::block_on;
use mortarmq_storage::Error;

use super::consumer::GROUPS;
use super::node::Node;
use super::producer::{KEYS, value};
use crate::ids::PartitionId;
use crate::mail::Settle;
use crate::message::{Message, Messages, Origin};
use crate::shard::ERA_SHIFT;

/// A partition's number, and a sequence.
type Place = (u16, u64);

#[derive(Default)]
pub struct Oracle {
    /// Whether every group exists, so that none can miss a message.
    pub is_set_up: bool,
    /// What each place was said to hold, by a receipt or a delivery. A redriven copy has no origin.
    places: BTreeMap<Place, Origin>,
    origins: BTreeMap<(u64, u64), Place>,
    /// Each ACK that was answered OK, with the era of its delivery.
    acknowledged: BTreeMap<(&'static str, Place), u64>,
    /// The messages whose ACK has been sent.
    handled: BTreeSet<(&'static str, u64, u64)>,
    delivery_ids: BTreeSet<(u16, u64)>,
}

impl Oracle {
    pub fn stored(&mut self, partition: u16, sequence: u64, origin: Origin) {
        let place = (partition, sequence);
        assert_eq!(
            *self.places.entry(place).or_insert(origin),
            origin,
            "two messages were said to be at {place:?}"
        );
        if origin.producer != 0 {
            let first = *self.origins.entry((origin.producer, origin.seq)).or_insert(place);
            assert_eq!(first, place, "{origin:?} is stored twice");
        }
    }

    pub fn delivered(
        &mut self,
        group: &'static str,
        delivery: &Settle,
        message: &Message<'_>,
        committing: bool,
    ) {
        let (place, origin) = ((delivery.partition.number(), message.sequence), message.origin);
        self.stored(place.0, place.1, origin);
        if origin.producer == 0 {
            return assert_eq!(group, GROUPS[2], "a redriven message reached another group");
        }
        assert_eq!(message.content.value, value(origin), "{origin:?} was delivered damaged");
        // A node that is cut off may repeat what it does not know to be settled.
        if !committing || group == GROUPS[2] {
            return;
        }
        assert!(
            self.delivery_ids.insert((place.0, delivery.delivery_id)),
            "{delivery:?} repeats an id"
        );
        let era = self.acknowledged.get(&(group, place));
        assert!(
            era.is_none_or(|era| *era > delivery.delivery_id >> ERA_SHIFT),
            "{group} got {place:?} again after its ACK"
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
    }

    pub fn acknowledged(&mut self, group: &'static str, ack: &Settle) {
        self.acknowledged
            .insert((group, (ack.partition.number(), ack.sequence)), ack.delivery_id >> ERA_SHIFT);
    }

    /// Whether the groups that nobody meddles with have handled every message.
    pub fn is_drained(&self) -> bool {
        self.origins.keys().all(|&(producer, seq)| {
            GROUPS[..2].iter().all(|group| self.handled.contains(&(group, producer, seq)))
        })
    }

    /// Checks every copy of every retained message. Damage is reported, and has to be repaired.
    pub fn is_stored(&mut self, nodes: &mut [Node]) -> bool {
        for (node, shard) in (0..nodes.len())
            .flat_map(|node| (0..super::SHARDS.into()).map(move |shard| (node, shard)))
        {
            let Some(running) = nodes[node].running() else { return false };
            let log = running.shards[shard].driver.parts().0.log().clone();
            for range in log.ranges() {
                let (id, mut next) = (PartitionId(range.stream.0), range.first);
                while next <= range.last {
                    let batches = match block_on(log.read(range.stream, next, 1 << 20)) {
                        Err(Error::Corrupt(damage)) => {
                            nodes[node].report(shard, damage);
                            return false;
                        }
                        batches => batches.expect("the disk is sound again"),
                    };
                    for message in batches.iter().flat_map(Messages::of) {
                        next = message.sequence + 1;
                        if !id.topic().is_twin() {
                            self.stored(id.number(), message.sequence, message.origin);
                        }
                    }
                }
            }
        }
        true
    }
}

/// Replicas that have applied the same entries must be the same, and their numbers must add up.
pub fn check_replicas(nodes: &[Node]) {
    let running: Vec<_> = nodes.iter().filter_map(Node::running).collect();
    for (a, b) in running.iter().zip(running.iter().cycle().skip(1)) {
        let (ours, theirs) = (a.admin.driver.parts(), b.admin.driver.parts());
        assert!(
            ours.0.applied() != theirs.0.applied() || ours.1.topics == theirs.1.topics,
            "the catalogs differ"
        );
        for (ours, theirs) in
            a.shards.iter().zip(&b.shards).map(|(a, b)| (a.driver.parts(), b.driver.parts()))
        {
            assert!(
                ours.0.applied() != theirs.0.applied() || ours.1.state == theirs.1.state,
                "replicas differ"
            );
            for (id, partition) in &ours.1.state.partitions {
                let counters = partition.counters;
                assert_eq!(
                    counters.produced,
                    counters.delivered + counters.dropped + counters.dlq + partition.last
                        - partition.ack_floor
                );
                assert!(
                    counters.dlq <= ours.1.state.partitions[&id.twin()].last,
                    "a dead letter is not in the twin"
                );
                // Each letter comes back at most once, and nothing else is appended without an
                // origin.
                let redriven = ours.1.state.partitions[&id.twin()].redriven.len();
                assert!(
                    id.topic().is_twin() || counters.non_idempotent == redriven,
                    "a redrive doubled a message"
                );
            }
        }
    }
}

/// Whether every node has applied the same entries, and every group has settled everything.
pub fn have_converged(nodes: &[Node]) -> bool {
    let shards = |node: &'_ Node| {
        node.running().map(|up| {
            up.shards.iter().map(|shard| shard.driver.parts().0.applied()).collect::<Vec<_>>()
        })
    };
    let mut partitions = nodes[0]
        .running()
        .into_iter()
        .flat_map(|up| &up.shards)
        .flat_map(|shard| &shard.driver.parts().1.state.partitions);
    nodes.iter().all(|node| shards(node) == shards(&nodes[0]))
        && partitions.all(|(_, partition)| {
            partition.groups.values().all(|ledger| ledger.floor == partition.last)
        })
}

/// Each node's health, and each group that is behind on it.
pub fn describe(nodes: &[Node]) -> String {
    let mut lines = Vec::new();
    for node in nodes {
        lines.push(format!("{:?}, whole: {}", node.health, node.is_whole()));
        for (replica, shard) in
            node.running().iter().flat_map(|up| &up.shards).map(|shard| shard.driver.parts())
        {
            let groups = shard.all_progress();
            let behind: Vec<_> = groups.filter(|(_, progress)| progress.lag > 0).collect();
            lines.push(format!("  applied {}, behind: {behind:?}", replica.applied()));
        }
    }
    lines.join("\n")
}
