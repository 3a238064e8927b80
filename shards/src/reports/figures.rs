//! A shard's figures for its partitions and cursors.

use super::report::{PartitionReport, ProgressReport};
use crate::messages::{Scope, TopicFigures};
use crate::model::{GroupId, PartitionId, ShardId};
use crate::partition::Partition;
use crate::partition::deliver::{AckState, Dispatcher};
use crate::partition::publish::{Intake, Quotas};
use crate::shard::{CursorKey, ShardState};

/// How many partitions and cursors a slice holds. The shard does nothing else while it reads them.
const SLICE: usize = 2048;
/// How many of those a cursor counts for if its age has to be read from the disk.
const AGE_WEIGHT: usize = 32;

pub struct FigureSource<'a> {
    pub shard: ShardId,
    pub state: &'a ShardState,
    pub intake: &'a Intake,
    pub quotas: &'a Quotas,
    pub dispatcher: &'a Dispatcher,
}

impl FigureSource<'_> {
    /// The figures of the first few partitions that `scope` asks for, and the partition at which to
    /// go on. Sizes on disk and ages are added later, from the log.
    ///
    /// A partition is never split, so its counters add up. A topic is read before its
    /// dead-letter topic, so every dead letter that it counts is there.
    pub fn slice(&self, scope: &Scope) -> (Vec<TopicFigures>, Option<PartitionId>) {
        let (mut slice, mut weight) = (Vec::new(), 0);
        for (&topic, known) in self.state.topics.range(scope.from.topic()..scope.until) {
            let done =
                known.numbers.partition_point(|number| topic.partition(*number) < scope.from);
            let ids = known.numbers[done..].iter().map(|number| topic.partition(*number));
            let mut partitions =
                ids.filter_map(|id| Some((id, self.state.partitions.get(&id)?))).peekable();
            let Some(&(first, partition)) = partitions.peek() else { continue };
            if weight >= SLICE {
                return (slice, Some(first));
            }
            weight += 1 + partition.groups.len();
            let groups = match &scope.group {
                None => GroupId(0)..=GroupId(u64::MAX),
                Some(name) => match self.group_named(name, partition) {
                    Some(group) => group..=group,
                    None => continue,
                },
            };
            let mut figures = TopicFigures { first, ..TopicFigures::default() };
            figures.partitions.reserve_exact((known.numbers.len() - done).min(SLICE));
            while let Some((id, partition)) =
                partitions.next_if(|_| weight < SLICE || figures.partitions.is_empty())
            {
                self.add_partition(&mut figures, id, partition);
                weight += 1;
                for (&group, ack_state) in partition.groups.range(groups.clone()) {
                    let key = CursorKey { partition: id, group };
                    let progress = self.progress(key, ack_state, partition.last);
                    weight += if scope.ages && progress.lag > 0 { AGE_WEIGHT } else { 1 };
                    figures.groups.push((group, progress));
                }
            }
            figures.groups.sort_by_key(|(group, _)| *group);
            figures.groups.shrink_to_fit();
            figures.partitions.shrink_to_fit();
            slice.push(figures);
            if let Some((next, _)) = partitions.next() {
                return (slice, Some(next));
            }
        }
        (slice, None)
    }

    #[cfg(feature = "sim")]
    pub fn all_progress(&self) -> impl Iterator<Item = (GroupId, ProgressReport)> {
        self.state.partitions.iter().flat_map(move |(&id, partition)| {
            partition.groups.iter().map(move |(&group, ack_state)| {
                let key = CursorKey { partition: id, group };
                (group, self.progress(key, ack_state, partition.last))
            })
        })
    }

    fn group_named(&self, name: &str, partition: &Partition) -> Option<GroupId> {
        let is_named = |id: &_| self.state.groups.get(id).is_some_and(|group| group.name == name);
        partition.groups.keys().copied().find(is_named)
    }

    fn add_partition(&self, figures: &mut TopicFigures, id: PartitionId, partition: &Partition) {
        figures.counters += partition.counters;
        figures.unread += partition.count_unread(|group| self.state.is_kafka_group(group));
        figures.deduplicated += self.intake.deduplicated(id);
        figures.partitions.push(PartitionReport {
            number: id.number(),
            shard: self.shard,
            first_sequence: partition.trimmed + 1,
            last_sequence: partition.last,
            ack_floor: partition.ack_floor,
        });
    }

    fn progress(&self, key: CursorKey, ack_state: &AckState, last: u64) -> ProgressReport {
        let report = ProgressReport {
            number: key.partition.number(),
            floor: ack_state.floor,
            lag: last - ack_state.floor,
            backlog: ack_state.count_unsettled(0, last),
            waiting_retries: ack_state.tries.len() as u64,
            polled: self.dispatcher.is_polled(key.group),
            ..ProgressReport::default()
        };
        match self.dispatcher.cursor(key) {
            Some(cursor) => cursor.complete(report),
            None => report,
        }
    }
}
