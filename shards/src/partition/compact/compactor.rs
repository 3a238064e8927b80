//! The leader's compacting of its partitions, one at a time. Replicas only apply its steps.

use std::collections::VecDeque;

use bytes::Bytes;
use mortarmq_storage::{Log, Result};

use super::allowance::{Allowance, CLEAN_PER_DIRTY};
use super::layers::Step;
use super::pass::Pass;
use crate::model::{Now, PartitionId, Policy};
use crate::partition::pieces::Pieces;
use crate::partition::retain::before;
use crate::replication::Task;
use crate::shard::{Shard, ShardState};

/// What one of the compactor's disk tasks returns.
pub enum PassResult {
    /// The partitions that are due, each with the end of its pass.
    Due(Vec<(PartitionId, u64)>),
    Read(Box<Pass>),
}

#[derive(Default)]
enum PassStage {
    #[default]
    Idle,
    /// A task is running.
    Waiting,
    Reading(Box<Pass>),
    Proposing(Box<Pass>, Step, Bytes),
    Committing(Box<Pass>),
}

#[derive(Default)]
pub struct Compactor {
    pub(crate) allowance: Allowance,
    /// The memory that the next pass may take, and what the last one took.
    pub(crate) budget_bytes: u64,
    pass_bytes: u64,
    stage: PassStage,
    due: VecDeque<(PartitionId, u64)>,
    /// The leader epoch in which `stage` and `due` began. Both are dropped when it ends.
    leader_epoch: Option<u64>,
    /// Whether the search for partitions that are due has ended.
    has_found: bool,
}

/// The last message of a compacted topic's partition that its groups allow to be removed.
fn limit(id: PartitionId, state: &ShardState) -> Option<u64> {
    let partition = state.partitions.get(&id).filter(|_| state.is_compacted(id.topic()))?;
    Some(partition.compaction_limit(|group| state.is_kafka_group(group)))
}

/// The work of finding where a pass over a partition would end, if one may be due.
fn review(
    id: PartitionId,
    state: &ShardState,
    log: &Log,
    policy: &Policy,
    now: Now,
) -> Option<Task<Result<Option<u64>>>> {
    let (stack, limit, partition) =
        (state.layers.of(id), limit(id, state)?, &state.partitions[&id]);
    if let Some((_, end)) = stack.new {
        return Some(Box::pin(std::future::ready(Ok((end <= limit).then_some(end)))));
    }
    let (lags, clean) =
        (state.topics[&id.topic()].limits.lags, stack.last().max(partition.trimmed));
    let retained = stack.old.filter(|layer| layer.last > partition.trimmed);
    let tombstone_ms = retained.and_then(|layer| layer.tombstone_ms);
    // A little late, so that one pass takes many.
    let kept_ms = lags.tombstone_ms().saturating_add(lags.tombstone_ms() / 4);
    let has_spent = tombstone_ms.is_some_and(|ms| ms.saturating_add(kept_ms) <= now.unix_ms());
    let layer_bytes = Pieces::of(id, state, log).bytes() - log.stream_bytes(id.stream());
    let enough = reaching(layer_bytes / CLEAN_PER_DIRTY, clean, log.file_sizes(id.stream(), 0));
    let enough = enough.filter(|sequence| *sequence <= limit);
    if limit < clean || !(has_spent || enough.is_some() || (lags.max_ms.is_some() && limit > clean))
    {
        return None;
    }
    // A shortened window needs the messages for as long as a retry may come.
    let for_retries =
        if partition.producers.is_shortened() { policy.dedup_retention_ms } else { 0 };
    let older = |age_ms| log.before(id.stream(), before(now, age_ms), now.unix_us);
    let (ripe, late) = (older(lags.ripe_ms().max(for_retries)), lags.max_ms.map(older));
    Some(Box::pin(async move {
        let end = ripe.await?.last.clamp(clean, limit);
        let is_late = match late {
            Some(late) => late.await?.last.min(end) > clean,
            None => false,
        };
        Ok((has_spent || is_late || enough.is_some_and(|sequence| sequence <= end)).then_some(end))
    }))
}

/// The sequence at which the messages after `passed` add up to `bytes`, given the last sequence and
/// the size of each file's part. A file's messages are taken to be of one size.
fn reaching(mut bytes: u64, mut passed: u64, files: Vec<(u64, u64)>) -> Option<u64> {
    for (last, size) in files {
        if bytes <= size {
            let count = (last - passed) as f64 * bytes as f64 / size as f64;
            return Some(passed + count.max(1.0) as u64);
        }
        (passed, bytes) = (last, bytes - size);
    }
    None
}

impl Compactor {
    /// Whether a pass is under way.
    pub fn is_copying(&self) -> bool {
        self.is_busy() && self.has_found
    }

    pub fn bytes(&self) -> u64 {
        if self.is_copying() { self.pass_bytes } else { 0 }
    }

    fn is_busy(&self) -> bool {
        !matches!(self.stage, PassStage::Idle) || !self.due.is_empty()
    }

    /// The work of finding what is due, unless there is other work.
    pub fn find_due(
        &mut self,
        shard: &Shard,
        log: &Log,
        policy: &Policy,
        now: Now,
    ) -> Option<Task<Result<PassResult>>> {
        let state = Some(shard.state()).filter(|_| !self.is_busy())?;
        let topics = state.topics.iter().filter(|(_, topic)| topic.limits.cleanup.compacts());
        let ids = topics.flat_map(|(topic, _)| state.partitions_of(*topic));
        let reviews: Vec<_> =
            ids.filter_map(|id| Some((id, review(id, state, log, policy, now)?))).collect();
        if reviews.is_empty() {
            return None;
        }
        (self.stage, self.leader_epoch, self.has_found) =
            (PassStage::Waiting, shard.serving(), false);
        Some(Box::pin(async move {
            let mut due = Vec::new();
            for (id, review) in reviews {
                due.extend(review.await?.map(|end| (id, end)));
            }
            Ok(PassResult::Due(due))
        }))
    }

    /// Takes a task's result, or nothing if that has failed.
    pub fn found(&mut self, found: Option<PassResult>) {
        (self.stage, self.has_found) = (PassStage::Idle, true);
        match found {
            Some(PassResult::Due(due)) => self.due = due.into(),
            Some(PassResult::Read(pass)) => {
                self.allowance.read(pass.last_read_bytes);
                self.stage = PassStage::Reading(pass);
            }
            None => {}
        }
    }

    /// Goes on as far as it can, and returns the disk work that it has to wait for.
    pub fn poll(
        &mut self,
        shard: &mut Shard,
        log: &Log,
        now: Now,
    ) -> Option<Task<Result<PassResult>>> {
        while self.is_busy() && !matches!(self.stage, PassStage::Waiting) {
            let state = shard.state();
            let is_allowed = |id, end| limit(id, state).is_some_and(|limit| end <= limit);
            self.stage = match std::mem::take(&mut self.stage) {
                _ if shard.serving().is_none() || shard.serving() != self.leader_epoch => {
                    self.due.clear();
                    PassStage::Idle
                }
                PassStage::Idle | PassStage::Waiting => match self.due.pop_front() {
                    Some((id, end)) if is_allowed(id, end) => {
                        let pass = Pass::new(id, end, state, self.budget_bytes / 2);
                        self.pass_bytes = pass.key_bytes();
                        PassStage::Reading(Box::new(pass))
                    }
                    _ => PassStage::Idle,
                },
                PassStage::Committing(pass)
                    if state.partitions.contains_key(&pass.step.partition) =>
                {
                    match state.layers.of(pass.step.partition) {
                        stack if stack.new == Some((pass.step.layer, pass.step.end)) => {
                            PassStage::Reading(pass)
                        }
                        stack if stack.old == Some(pass.step.layer) => PassStage::Idle,
                        _ => return self.pause(PassStage::Committing(pass)),
                    }
                }
                PassStage::Reading(mut pass) if is_allowed(pass.step.partition, pass.step.end) => {
                    match pass.take_step() {
                        Some((step, batches)) => PassStage::Proposing(pass, step, batches),
                        None => {
                            let Some(bytes) = self.allowance.next_read() else {
                                return self.pause(PassStage::Reading(pass));
                            };
                            let read = pass.advance(
                                state,
                                log,
                                bytes.min(self.budget_bytes as usize / 8),
                                now,
                            );
                            self.stage = PassStage::Waiting;
                            return Some(Box::pin(async { read.await.map(PassResult::Read) }));
                        }
                    }
                }
                waiting @ PassStage::Proposing(..) if !shard.may_decide() => {
                    return self.pause(waiting);
                }
                PassStage::Proposing(pass, step, batches)
                    if is_allowed(step.partition, step.end) =>
                {
                    self.allowance.copied(batches.len());
                    shard.compact(step, batches);
                    PassStage::Committing(pass)
                }
                _ => PassStage::Idle,
            };
        }
        None
    }

    fn pause<T>(&mut self, stage: PassStage) -> Option<T> {
        self.stage = stage;
        None
    }
}
