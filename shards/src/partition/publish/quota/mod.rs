//! Knows when a topic that has a quota is full.
//!
//! A quota is for the whole topic, whose partitions lie on several shards. Each shard tells the
//! controller what it holds, and hears what the others do. It reports only when its figure has
//! moved by a good part of the room that is left, so a topic far from its quota causes few reports,
//! and one near it is reported before each write. In a spread cluster each report is answered, and
//! a shard that waits for an answer keeps to its own part of the room.

mod backlog;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fnv::FnvHashMap;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Log, Range, Result};

use self::backlog::Backlog;
use crate::messages::FromShard;
use crate::model::{MAX_SHARDS, PartitionId, RequestError, TopicId};
use crate::partition::pieces::Pieces;
use crate::shard::{Outgoing, ShardState};

/// A partition's share of its quota is tracked in about this many runs.
const RUNS: u64 = 64;
/// A report that has had no answer for so many ticks may never get one.
const OVERDUE_TICKS: u8 = 4;
/// How many coarse runs are looked up at a time.
const REFINED_MAX: usize = 256;

#[derive(Debug, Default)]
pub struct Quotas {
    topics: FnvHashMap<TopicId, Quota>,
    /// The topics whose figures may have to be reported.
    changed: BTreeSet<TopicId>,
    /// The topics that have messages in the next entry.
    staged: Vec<TopicId>,
    /// The index of each proposed entry, with what it has of a topic.
    proposed: VecDeque<(u64, TopicId, u64)>,
    /// Whether the quotas, or where the backlogs begin, may differ from the state's.
    stale: bool,
}

#[derive(Debug, Default)]
struct Quota {
    max_bytes: u64,
    /// How many partitions the topic has on all shards.
    partitions: u64,
    backlogs: BTreeMap<PartitionId, Backlog>,
    /// The sum of the backlogs.
    committed_bytes: u64,
    /// The messages that are not due yet.
    scheduled_bytes: u64,
    staged_bytes: u64,
    /// Staged or proposed.
    uncommitted_bytes: u64,
    elsewhere_bytes: u64,
    reported_bytes: Option<u64>,
    /// For how many ticks a report has waited for its answer.
    unanswered_ticks: Option<u8>,
    /// What it may hold while that is overdue. It is its part of the room that it last heard of.
    granted_bytes: Option<u64>,
}

/// The exact sizes for the coarse run that ends at this sequence.
pub type Refinement = (PartitionId, u64, Backlog);

impl Quota {
    fn own_bytes(&self) -> u64 {
        self.committed_bytes + self.scheduled_bytes + self.uncommitted_bytes
    }

    fn room_bytes(&self) -> u64 {
        self.max_bytes.saturating_sub(self.own_bytes() + self.elsewhere_bytes)
    }

    fn part_of(&self, bytes: u64) -> u64 {
        bytes.div_ceil(self.partitions) * self.backlogs.len() as u64
    }

    fn check(&self) -> Result<(), RequestError> {
        let granted_bytes = || self.granted_bytes.unwrap_or_else(|| self.part_of(self.max_bytes));
        match self.room_bytes() {
            0 => Err(RequestError::TopicFull),
            _ if self.unanswered_ticks >= Some(OVERDUE_TICKS)
                && self.own_bytes() >= granted_bytes() =>
            {
                Err(RequestError::Busy)
            }
            _ => Ok(()),
        }
    }

    fn grain_bytes(&self) -> u64 {
        self.max_bytes / self.partitions / RUNS
    }

    /// Whether usage has moved enough to report. This keeps the unreported usage of all shards
    /// below half of the room that is left.
    fn should_report(&self) -> bool {
        let slack_bytes = self.room_bytes() / 2 / self.partitions.min(MAX_SHARDS.into());
        self.reported_bytes.is_none_or(|reported| reported.abs_diff(self.own_bytes()) > slack_bytes)
    }

    fn change(&mut self, id: PartitionId, change: impl FnOnce(&mut Backlog)) {
        let backlog = self.backlogs.entry(id).or_insert_with(Backlog::unknown);
        self.committed_bytes -= backlog.bytes();
        change(backlog);
        self.committed_bytes += backlog.bytes();
    }

    fn follow_floor(&mut self, id: PartitionId, state: &ShardState, log: &Log) {
        let floor = state.partitions.get(&id).map_or(0, |partition| partition.trim_limit());
        let is_known = self.backlogs.get(&id).is_some_and(|backlog| backlog.floor() <= floor);
        self.change(id, |backlog| match is_known {
            true => backlog.settle(floor),
            false => {
                *backlog = Backlog::of_files(floor, Pieces::of(id, state, log).file_sizes(floor))
            }
        });
    }
}

impl Quotas {
    /// Refuses if the topic is full.
    pub fn check(&self, topic: TopicId) -> Result<(), RequestError> {
        self.topics.get(&topic).map_or(Ok(()), Quota::check)
    }

    /// Counts a message of the next entry, unless its topic is full.
    #[inline]
    pub fn admit(&mut self, topic: TopicId, bytes: usize) -> Result<(), RequestError> {
        let Some(quota) = self.topics.get_mut(&topic) else { return Ok(()) };
        quota.check()?;
        if quota.staged_bytes == 0 {
            self.staged.push(topic);
        }
        // A message's origin takes at least a byte.
        quota.staged_bytes += bytes as u64 + 1;
        quota.uncommitted_bytes += bytes as u64 + 1;
        Ok(())
    }

    /// What was staged is in the entry with this index now.
    pub fn proposed(&mut self, index: u64) {
        for topic in self.staged.drain(..) {
            if let Some(quota) = self.topics.get_mut(&topic) {
                self.proposed.push_back((index, topic, std::mem::take(&mut quota.staged_bytes)));
                self.changed.insert(topic);
            }
        }
    }

    /// Nothing that was staged or proposed is sure to commit.
    pub fn step_down(&mut self) {
        let proposed = self.proposed.drain(..).map(|(_, topic, _)| topic);
        for topic in proposed.chain(self.staged.drain(..)) {
            if let Some(quota) = self.topics.get_mut(&topic) {
                (quota.staged_bytes, quota.uncommitted_bytes) = (0, 0);
                self.changed.insert(topic);
            }
        }
    }

    pub fn batch_committed(&mut self, batch: &Batch) {
        let id = PartitionId(batch.header.stream.0);
        if let Some(quota) = self.topics.get_mut(&id.topic()) {
            let (bytes, grain_bytes) = (batch.record().len() as u64, quota.grain_bytes());
            quota.change(id, |backlog| backlog.push(batch.header.last(), bytes, grain_bytes));
            self.changed.insert(id.topic());
        }
    }

    pub fn compacted(&mut self, id: PartitionId, state: &ShardState, log: &Log) {
        if let Some(quota) = self.topics.get_mut(&id.topic()) {
            quota.change(id, |backlog| *backlog = Backlog::unknown());
            self.floor_moved(id, state, log);
        }
    }

    pub fn schedule_changed(&mut self, topic: TopicId, state: &ShardState) {
        if let Some(quota) = self.topics.get_mut(&topic) {
            quota.scheduled_bytes = state.schedule.totals(topic).1;
            self.changed.insert(topic);
        }
    }

    /// Some of a partition's messages may have been settled.
    pub fn floor_moved(&mut self, id: PartitionId, state: &ShardState, log: &Log) {
        if let Some(quota) = self.topics.get_mut(&id.topic()) {
            quota.follow_floor(id, state, log);
            self.changed.insert(id.topic());
        }
    }

    pub fn entry_committed(&mut self, index: u64) {
        while let Some((_, topic, bytes)) =
            self.proposed.pop_front_if(|(proposed, ..)| *proposed <= index)
        {
            if let Some(quota) = self.topics.get_mut(&topic) {
                quota.uncommitted_bytes = quota.uncommitted_bytes.saturating_sub(bytes);
            }
        }
    }

    /// A command has been applied, which can change any quota or floor.
    pub fn command_committed(&mut self) {
        self.stale = true;
    }

    /// The state is another one, with other messages.
    pub fn state_replaced(&mut self) {
        self.stale = true;
        for quota in self.topics.values_mut() {
            (quota.backlogs, quota.committed_bytes) = Default::default();
        }
    }

    /// Catches up with commands. The log must have applied the same entries as the state.
    pub fn follow(&mut self, state: &ShardState, log: &Log) {
        if !std::mem::take(&mut self.stale) {
            return;
        }
        let quota_of = |topic: &TopicId| state.topics.get(topic)?.limits.quota_bytes();
        self.changed.extend(self.topics.keys());
        self.topics.retain(|topic, _| quota_of(topic).is_some());
        for (&topic, known) in &state.topics {
            let Some(max_bytes) = known.limits.quota_bytes() else { continue };
            let quota = self.topics.entry(topic).or_default();
            (quota.max_bytes, quota.partitions) = (max_bytes, known.total.max(1).into());
            quota.scheduled_bytes = state.schedule.totals(topic).1;
            for number in &known.numbers {
                quota.follow_floor(topic.partition(*number), state, log);
            }
            self.changed.insert(topic);
        }
    }

    pub fn on_usage_elsewhere(&mut self, usage: Vec<(TopicId, u64)>) {
        for (topic, bytes) in usage {
            if let Some(quota) = self.topics.get_mut(&topic) {
                (quota.elsewhere_bytes, quota.unanswered_ticks) = (bytes, None);
                quota.granted_bytes = Some(quota.own_bytes() + quota.part_of(quota.room_bytes()));
                self.changed.insert(topic);
            }
        }
    }

    /// Reports every figure again, to a controller that may know none of them.
    pub fn start_over(&mut self) {
        self.changed.extend(self.topics.keys());
        for quota in self.topics.values_mut() {
            (quota.reported_bytes, quota.unanswered_ticks) = (None, Some(OVERDUE_TICKS));
        }
    }

    /// The shard has started to lead, and what it once heard of the others is out of date.
    pub fn lead(&mut self) {
        self.start_over();
        for quota in self.topics.values_mut() {
            (quota.elsewhere_bytes, quota.granted_bytes) = (0, None);
        }
    }

    pub fn tick(&mut self) {
        for ticks in self.topics.values_mut().filter_map(|quota| quota.unanswered_ticks.as_mut()) {
            *ticks = ticks.saturating_add(1);
        }
    }

    /// Tells the controller of the figures that have moved enough.
    pub fn report(&mut self, out: &mut Outgoing) {
        let (changed, mut usage) = (std::mem::take(&mut self.changed), Vec::new());
        for topic in changed.into_iter().chain(self.staged.iter().copied()) {
            match self.topics.get_mut(&topic) {
                Some(quota) if quota.should_report() => {
                    quota.reported_bytes = Some(quota.own_bytes());
                    quota.unanswered_ticks = quota.unanswered_ticks.or(Some(0));
                    usage.push((topic, quota.reported_bytes));
                }
                Some(_) => {}
                None => usage.push((topic, None)),
            }
        }
        if !usage.is_empty() {
            out.tell_controller(FromShard::Usage(usage));
        }
    }

    /// The size of a partition's unsettled messages, if its topic has a quota.
    pub fn backlog_bytes(&self, id: PartitionId) -> Option<u64> {
        Some(self.topics.get(&id.topic())?.backlogs.get(&id)?.bytes())
    }

    /// The work of reading the true sizes from the log's indexes, where a floor is in a coarse run.
    pub fn refinements(
        &self,
        log: &Log,
    ) -> Option<impl Future<Output = Result<Vec<Refinement>>> + use<>> {
        let coarse = self.topics.values().flat_map(|quota| {
            quota.backlogs.iter().filter_map(|(&id, backlog)| {
                let (floor, last) = backlog.coarse_front()?;
                // What lies in a compacted layer stays coarse.
                let range = Range { stream: id.stream(), first: floor + 1, last };
                (log.retained(range) == range).then(|| (id, floor, last, quota.grain_bytes()))
            })
        });
        let (wanted, log) = (coarse.take(REFINED_MAX).collect::<Vec<_>>(), log.clone());
        (!wanted.is_empty()).then_some(async move {
            let mut refined = Vec::new();
            for (id, floor, end, grain_bytes) in wanted {
                let mut finer = Backlog::after(floor);
                let add = |first: u64, last: u64, bytes: u64| {
                    let unsettled = last - floor.max(first - 1);
                    finer.push(last, bytes * unsettled / (last - first + 1), grain_bytes);
                };
                log.batch_sizes(id.stream(), (floor, end), add).await?;
                refined.push((id, end, finer));
            }
            Ok(refined)
        })
    }

    pub fn refine(&mut self, refined: Vec<Refinement>) {
        for (id, last, finer) in refined {
            if let Some(quota) = self.topics.get_mut(&id.topic()) {
                quota.change(id, |backlog| backlog.refine(last, finer));
                self.changed.insert(id.topic());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;
    use crate::catalog::settings::WhenFull;
    use crate::shard::fixtures::{PARTITION, TOPIC, log_of, state};

    #[test]
    fn a_batch_that_follows_a_snapshot_at_once_does_not_hide_the_backlog_before_it() {
        let (mut state, mut quotas) = (state(), Quotas::default());
        let log = log_of(&mut state, &[0, 1, 2]);
        let limits = &mut state.topics.get_mut(&TOPIC).unwrap().limits;
        (limits.max_bytes, limits.when_full) = (Some(1 << 20), WhenFull::Refuse);
        quotas.command_committed();
        quotas.follow(&state, &log);

        quotas.state_replaced();
        quotas.batch_committed(&block_on(log.read(PARTITION.stream(), 3, 0)).unwrap()[0]);
        quotas.follow(&state, &log);
        assert_eq!(quotas.backlog_bytes(PARTITION), Some(log.stream_bytes(PARTITION.stream())));
    }
}
