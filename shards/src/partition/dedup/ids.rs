//! The dedup ids that a shard remembers.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{DedupId, PartitionId, TopicId};

/// The memory for one id: its slot in a partly empty hash map, and in a queue.
const ID_BYTES: u64 = 96;

/// An id, with the sequence of its message, or 0 if that was scheduled.
pub type IdReceipt = (DedupId, u64);

/// The ids of one partition.
#[derive(Clone, Debug, Default)]
struct IdWindow {
    /// Oldest first, each with its arrival time. An id that came again after it expired is here twice.
    order: VecDeque<(u64, IdReceipt)>,
    /// How many have left that.
    forgotten: usize,
    /// How many had come before each id last did. Clients choose these keys, so the hasher is seeded.
    known: foldhash::HashMap<DedupId, usize>,
}

impl PartialEq for IdWindow {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DedupIds {
    partitions: BTreeMap<PartitionId, IdWindow>,
    count: u64,
}

impl DedupIds {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn bytes(&self) -> u64 {
        self.count * ID_BYTES
    }

    /// Whether it has room for more, counting `pending` ids that are not applied yet.
    pub fn has_room(&self, pending: usize, budget_bytes: u64) -> bool {
        (self.count + pending as u64) * ID_BYTES < budget_bytes
    }

    /// The sequence of the message that brought this id, if that was at `since_ms` or later.
    pub fn get(&self, partition: PartitionId, id: DedupId, since_ms: u64) -> Option<u64> {
        let IdWindow { order, forgotten, known } = self.partitions.get(&partition)?;
        let (at_ms, (_, sequence)) = order[known.get(&id)? - forgotten];
        (at_ms >= since_ms).then_some(sequence)
    }

    pub fn insert(&mut self, partition: PartitionId, at_ms: u64, receipt: IdReceipt) {
        let window = self.partitions.entry(partition).or_default();
        window.known.insert(receipt.0, window.forgotten + window.order.len());
        window.order.push_back((at_ms, receipt));
        self.count += 1;
    }

    /// When the oldest id of each partition came.
    pub fn oldest(&self) -> impl Iterator<Item = (PartitionId, u64)> {
        self.partitions.iter().filter_map(|(id, window)| Some((*id, window.order.front()?.0)))
    }

    pub fn forget(&mut self, topic: TopicId, before_ms: u64) {
        let topic_range = topic.partition(0)..TopicId(topic.0 + 1).partition(0);
        let emptied = self.partitions.extract_if(topic_range, |_, window| {
            let IdWindow { order, forgotten, known } = window;
            while let Some((_, (id, _))) = order.pop_front_if(|(at_ms, _)| *at_ms < before_ms) {
                if known.get(&id) == Some(forgotten) {
                    known.remove(&id);
                }
                (self.count, *forgotten) = (self.count - 1, *forgotten + 1);
            }
            known.shrink_to(2 * known.len());
            order.shrink_to(2 * order.len());
            order.is_empty()
        });
        emptied.for_each(drop);
    }
}

/// Each partition's ids are stored oldest first, so that they can be inserted again.
impl Serialize for DedupIds {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.partitions.iter().map(|(id, window)| (id, &window.order)))
    }
}

impl<'de> Deserialize<'de> for DedupIds {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut all = Self::default();
        for (partition, ids) in Vec::<(PartitionId, Vec<(u64, IdReceipt)>)>::deserialize(input)? {
            for (at_ms, receipt) in ids {
                all.insert(partition, at_ms, receipt);
            }
        }
        Ok(all)
    }
}
