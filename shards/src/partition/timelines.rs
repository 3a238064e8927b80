//! Where a partition's sequences may have been used twice.
//!
//! A restore, a forced cluster or a salvage can lose a partition's last messages, and others then
//! get their sequences. Each of those begins a new *timeline*. The first is 0, and later ones are
//! higher.

use std::collections::BTreeMap;

use fnv::FnvHashMap;
use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

use super::deliver::CommittedOffset;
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

/// A shard's timelines after the first, oldest first.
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
            partition.groups.change_all(|_, ack_state| {
                // Their holders are another cluster's, or their messages may be gone.
                (ack_state.leases, ack_state.owner) = Default::default();
                // A salvage can keep a commit, and lose the messages that it counts.
                if let Some(committed) = &mut ack_state.committed_offset {
                    committed.offset = committed.offset.min(partition.last as i64);
                }
            });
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

/// Each later timeline of one partition, oldest first, with the last sequence that came before it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forks(pub Vec<(u32, u64)>);

impl Forks {
    /// The timeline that new messages belong to.
    pub fn current(&self) -> u32 {
        self.0.last().map_or(0, |(timeline, _)| *timeline)
    }

    /// The timeline of a message.
    #[inline]
    pub fn timeline_of(&self, sequence: u64) -> u32 {
        self.0.iter().rfind(|(_, end)| *end < sequence).map_or(0, |(timeline, _)| *timeline)
    }

    /// If a timeline has ended: the latest that is not after it and is known here, and that one's
    /// last sequence. Whoever has read beyond that has read messages that are gone.
    pub fn end_of(&self, timeline: u32) -> Option<(u32, u64)> {
        let next = self.0.iter().position(|(later, _)| *later > timeline)?;
        Some((next.checked_sub(1).map_or(0, |before| self.0[before].0), self.0[next].1))
    }

    /// Moves a commit back if it counts messages that are gone, or its group would skip those that
    /// reused their sequences. A commit that names no timeline is moved only if it is past the
    /// `last` message.
    pub fn correct(&self, committed_offset: CommittedOffset, last: u64) -> CommittedOffset {
        let end = match u32::try_from(committed_offset.epoch) {
            Ok(timeline) => self.end_of(timeline).map(|(_, end)| end),
            Err(_) if committed_offset.offset > last as i64 => self.0.last().map(|(_, end)| *end),
            Err(_) => None,
        };
        match end.filter(|end| (*end as i64) < committed_offset.offset) {
            Some(end) => {
                let epoch = self.timeline_of(end + 1) as i32;
                CommittedOffset { offset: end as i64, epoch, ..committed_offset }
            }
            None => committed_offset,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forks() -> Forks {
        Forks(vec![(50, 10), (70, 10), (90, 30)])
    }

    #[test]
    fn a_timeline_ends_where_the_next_begins() {
        assert_eq!([10, 11, 30, 31].map(|sequence| forks().timeline_of(sequence)), [0, 70, 70, 90]);
        let ends = [0, 50, 60, 70, 90].map(|timeline| forks().end_of(timeline));
        assert_eq!(ends, [Some((0, 10)), Some((50, 10)), Some((50, 10)), Some((70, 30)), None]);
    }

    #[test]
    fn only_a_commit_of_lost_messages_is_moved_back() {
        let correct = |forks: &Forks, (offset, epoch)| {
            let stored =
                forks.correct(CommittedOffset { offset, epoch, metadata: String::new() }, 40);
            (stored.offset, stored.epoch)
        };
        for (sent, stored) in [((15, 0), (10, 70)), ((35, 70), (30, 90)), ((41, -1), (30, 90))] {
            assert_eq!((correct(&forks(), sent), correct(&Forks::default(), sent)), (stored, sent));
        }
        for sent in [(10, 0), (30, 70), (99, 90), (40, -1)] {
            assert_eq!(correct(&forks(), sent), sent);
        }
    }
}
