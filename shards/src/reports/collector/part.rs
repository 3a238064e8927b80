//! One shard's part of a report, put together from its slices.

use std::collections::BTreeMap;

use crate::messages::{Figures, Rest, Scope, TopicFigures};
use crate::model::{MAX_PARTITIONS, PartitionId, TopicId};
use crate::reports::report::ShardReport;

#[derive(Default)]
pub(super) struct ShardFigures {
    /// By their first partition.
    topics: BTreeMap<PartitionId, TopicFigures>,
    produced: u64,
    end: Option<Box<ShardReport>>,
    e2e: Vec<(u64, u64)>,
}

impl ShardFigures {
    /// Takes a slice, and returns what is still to be asked for.
    pub fn add(&mut self, figures: Figures) -> Option<Scope> {
        self.produced += figures.topics.iter().map(|topic| topic.counters.produced).sum::<u64>();
        self.topics.extend(figures.topics.into_iter().map(|topic| (topic.first, topic)));
        match figures.rest {
            Rest::More(scope) => return Some(scope),
            Rest::End(end, e2e) => (self.end, self.e2e) = (Some(end), e2e),
        }
        None
    }

    pub fn of(&self, topic: TopicId) -> impl Iterator<Item = &TopicFigures> {
        let partitions = topic.partition(0)..=topic.partition(MAX_PARTITIONS - 1);
        self.topics.range(partitions).map(|(_, figures)| figures)
    }

    pub fn shard(&self) -> Option<ShardReport> {
        Some(ShardReport { produced: self.produced, ..self.end.as_deref()?.clone() })
    }

    pub fn e2e(&self) -> &[(u64, u64)] {
        &self.e2e
    }
}
