//! The timelines of a shard, each with where its partitions stood when it began. See [`Forks`].

use std::collections::BTreeMap;

use fnv::FnvHashMap;
use mortarmq_storage::layout;

use super::forks::Forks;
use super::state::Partition;
use crate::model::{Now, PartitionId};

/// How many timelines are kept. Older ones count as part of the first.
const TIMELINES_MAX: usize = 16;
/// The start of 2020. The seconds since then are above any Raft term, and fit 31 bits until 2088.
const ZERO_UNIX_S: u64 = 1_577_836_800;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeline {
    pub number: u32,
    /// The last sequence before it, of each partition that had any.
    pub ends: BTreeMap<PartitionId, u64>,
}

layout! { struct Timeline { number: u32, ends: BTreeMap<PartitionId, u64> } }

/// The timelines after the first, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Timelines(pub(crate) Vec<Timeline>);

layout! { struct Timelines(Vec<Timeline>) }

impl Timelines {
    pub fn current(&self) -> u32 {
        self.0.last().map_or(0, |timeline| timeline.number)
    }

    /// The number for a new timeline. It follows the clock, since a count would give the same
    /// number to two restores of one backup.
    pub fn next_number(&self, term: u64, now: Now) -> u32 {
        seconds(now).max(term).max(u64::from(self.current()) + 1).min(i32::MAX as u64) as u32
    }

    /// Whether a timeline that began now would get this number too. Until then no client may hear
    /// of it.
    pub fn may_recur(number: u32, now: Now) -> bool {
        u64::from(number) == seconds(now)
    }

    pub fn begin(&mut self, number: u32, partitions: &mut FnvHashMap<PartitionId, Partition>) {
        for timeline in &mut self.0 {
            timeline.ends.retain(|id, _| partitions.contains_key(id));
        }
        if self.0.len() == TIMELINES_MAX {
            self.0.remove(0);
        }
        let mut ends = BTreeMap::new();
        for (id, partition) in partitions {
            ends.extend((partition.last > 0).then_some((*id, partition.last)));
            // A salvage can keep a commit, and lose the messages that it counts.
            let ack_states = partition.groups.values_mut();
            for committed_offset in ack_states.flat_map(|known| &mut known.committed_offset) {
                committed_offset.offset = committed_offset.offset.min(partition.last as i64);
            }
        }
        self.0.push(Timeline { number, ends });
    }

    #[inline]
    pub fn forks(&self, id: PartitionId) -> Forks {
        let fork = |Timeline { number, ends }: &Timeline| (*number, *ends.get(&id).unwrap_or(&0));
        Forks(self.0.iter().map(fork).collect())
    }
}

fn seconds(now: Now) -> u64 {
    (now.unix_ms() / 1000).saturating_sub(ZERO_UNIX_S)
}
