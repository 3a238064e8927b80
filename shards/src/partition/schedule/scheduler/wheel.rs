//! One topic's buckets as the leader has them, ahead of the log, and which of them is next.

use std::collections::BTreeMap;

use crate::model::BucketId;
use crate::partition::schedule::state::{Bucket, Slot};

#[derive(Debug, Default)]
pub struct Wheel {
    pub buckets: BTreeMap<Slot, (BucketId, Bucket)>,
    /// Whether one of them is being read, to be moved on.
    pub is_draining: bool,
    /// The time under which the scheduler's agenda lists it.
    pub listed_ms: Option<u64>,
}

impl Wheel {
    /// A bucket, unless it has been emptied. Its slot may have another by now.
    pub fn bucket(&self, id: BucketId, slot: Slot) -> Option<&Bucket> {
        self.buckets.get(&slot).filter(|(current, _)| *current == id).map(|(_, bucket)| bucket)
    }

    fn first(&self, depth: u8) -> Option<Slot> {
        let from = Slot { depth, number: 0 };
        self.buckets.range(from..).next().map(|(slot, _)| *slot).filter(|slot| slot.depth == depth)
    }

    fn wide(&self) -> impl Iterator<Item = Slot> {
        (1..Slot::DEPTHS).filter_map(|depth| self.first(depth))
    }

    /// When [`Wheel::next`] first has something.
    pub fn ready_ms(&self) -> Option<u64> {
        self.first(0).into_iter().chain(self.wide()).map(Slot::ready_ms).min()
    }

    /// The bucket to move on now. Due messages go first, unless earlier ones may lie in a wider
    /// slot.
    pub fn next(&self, now_ms: u64) -> Option<Slot> {
        let is_ready = |slot: &Slot| slot.ready_ms() <= now_ms;
        let wide = self.wide().filter(is_ready).min_by_key(|slot| slot.start_ms());
        let is_first = |slot: &Slot| wide.is_none_or(|wide| wide.start_ms() > slot.start_ms());
        self.first(0).filter(is_ready).filter(is_first).or(wide)
    }
}
