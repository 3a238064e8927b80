//! Where the compacted part of each partition lies.
//!
//! No batch is ever changed. A *pass* copies the messages that are to stay into a new stream, a
//! *layer*, and each of its steps releases the part that it has copied. So a partition is its new
//! layer, the rest of its old one, and then its own stream. A layer's batches cover every sequence,
//! the removed ones too, so the log has no gaps but damage.

use std::collections::BTreeMap;

use mortarmq_storage::Range;
use mortarmq_storage::layout;

use crate::model::{LayerId, PartitionId};

/// One entry's part of a pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub partition: PartitionId,
    /// The new layer, as it is with this step.
    pub layer: Layer,
    /// The sequence at which the pass ends.
    pub end: u64,
    /// The messages that it leaves out, each range as its first and how many more follow. Those
    /// below the floor need not be named.
    pub removed: Vec<(u64, u64)>,
}

layout! {
    struct Step { partition: PartitionId, layer: Layer, end: u64, removed: Vec<(u64, u64)> }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layer {
    pub id: LayerId,
    pub last: u64,
    /// When its oldest tombstone was first kept.
    pub tombstone_ms: Option<u64>,
}

layout! { struct Layer { id: LayerId, last: u64, tombstone_ms: Option<u64> } }

/// One partition's layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    /// The layer that the current pass is writing, with the sequence at which the pass ends.
    pub new: Option<(Layer, u64)>,
    pub old: Option<Layer>,
}

layout! { struct Stack { new: Option<(Layer, u64)>, old: Option<Layer> } }

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layers {
    stacks: BTreeMap<PartitionId, Stack>,
    /// The partition of each layer.
    owners: BTreeMap<LayerId, PartitionId>,
    last_id: LayerId,
}

layout! {
    struct Layers { stacks: BTreeMap<PartitionId, Stack>, last_id: LayerId }
    skip { owners } then find_owners
}

impl Stack {
    fn layers(self) -> impl Iterator<Item = Layer> {
        self.new.map(|(layer, _)| layer).into_iter().chain(self.old)
    }

    /// The last sequence that lies in a layer.
    pub fn last(&self) -> u64 {
        self.layers().map(|layer| layer.last).max().unwrap_or(0)
    }
}

impl Layers {
    fn find_owners(&mut self) {
        for (id, stack) in &self.stacks {
            self.owners.extend(stack.layers().map(|layer| (layer.id, *id)));
        }
    }

    pub fn of(&self, partition: PartitionId) -> Stack {
        self.stacks.get(&partition).copied().unwrap_or_default()
    }

    /// The partition of a layer that is still needed.
    pub fn owner(&self, id: LayerId) -> Option<PartitionId> {
        self.owners.get(&id).copied()
    }

    /// Old files can still hold any earlier layer, so no id comes twice, even if a salvage has lost
    /// the last.
    pub fn next_id(&self, leader_epoch: u64) -> LayerId {
        LayerId::new(leader_epoch << 32).max(LayerId(self.last_id.0 + 1))
    }

    /// The streams of a partition in order, each with the sequences that belong there.
    pub fn pieces(&self, partition: PartitionId) -> impl Iterator<Item = Range> + use<> {
        let layers = self.of(partition).layers().map(|layer| (layer.id.stream(), layer.last));
        layers.chain([(partition.stream(), u64::MAX >> 1)]).scan(0, |passed, (stream, last)| {
            let first = std::mem::replace(passed, last.max(*passed)) + 1;
            Some(Range { stream, first, last })
        })
    }

    /// Applies a step, and returns the layers that are no longer needed.
    pub fn advance(&mut self, &Step { partition, layer, end, .. }: &Step) -> Vec<LayerId> {
        let old = self.of(partition).old.filter(|old| old.last > layer.last);
        let after = match layer.last < end {
            true => Stack { new: Some((layer, end)), old },
            false => Stack { new: None, old: Some(layer) },
        };
        let mut spent = self.remove(partition);
        spent.retain(|id| after.layers().all(|kept| kept.id != *id));
        self.owners.extend(after.layers().map(|kept| (kept.id, partition)));
        self.stacks.insert(partition, after);
        self.last_id = self.last_id.max(layer.id);
        spent
    }

    /// Forgets a partition, and returns its layers.
    pub fn remove(&mut self, partition: PartitionId) -> Vec<LayerId> {
        let stack = self.stacks.remove(&partition).unwrap_or_default();
        let ids: Vec<_> = stack.layers().map(|layer| layer.id).collect();
        ids.iter().for_each(|id| _ = self.owners.remove(id));
        ids
    }
}
