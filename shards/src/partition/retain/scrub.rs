//! Reads every retained batch, slowly, to find damage before a consumer does.

use mortarmq_storage::disk::BLOCK_BYTES;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Error, Log, Range, Result};

use super::salvage;
use crate::model::Now;
use crate::replication::Replica;
use crate::shard::ShardState;

/// A step every other tick makes 2.5 MiB a second.
const STEP_BYTES: u64 = 256 << 10;
/// Between two passes it rests this many times as long as the last one took, up to an hour.
const REST: u64 = 10;

#[derive(Default)]
pub struct Scrub {
    /// What is left of this pass, last first. A step has it while it runs.
    todo: Vec<Range>,
    running: bool,
    /// What was read beyond the pace, which the next steps make up for.
    ahead_bytes: u64,
    started_ms: u64,
    rest_until_ms: Option<u64>,
}

pub struct ScrubStep {
    todo: Vec<Range>,
    spent_bytes: u64,
    /// What ended it early.
    error: Option<Error>,
}

impl Scrub {
    /// The next reads, if any are due.
    pub fn step(&mut self, log: &Log, now: Now) -> Option<impl Future<Output = ScrubStep> + use<>> {
        if self.running {
            return None;
        }
        if self.ahead_bytes >= STEP_BYTES {
            self.ahead_bytes -= STEP_BYTES;
            return None;
        }
        if self.todo.is_empty() {
            let rest_ms = ((now.ms() - self.started_ms) * REST).clamp(5000, 3_600_000);
            let first_pass = self.started_ms == 0;
            if first_pass || *self.rest_until_ms.get_or_insert(now.ms() + rest_ms) <= now.ms() {
                self.todo =
                    log.ranges().into_iter().rev().filter(|held| held.count() > 0).collect();
                (self.started_ms, self.rest_until_ms) = (now.ms().max(1), None);
            }
        }
        self.running = !self.todo.is_empty();
        self.running.then(|| check(log.clone(), std::mem::take(&mut self.todo), self.ahead_bytes))
    }

    pub fn stepped(
        &mut self,
        step: ScrubStep,
        state: &ShardState,
        replica: &mut Replica,
    ) -> Result<()> {
        match self.finish(step) {
            Some(Error::Corrupt(damage)) => {
                if damage.items.is_some_and(|lost| salvage::is_wanted(state, &lost)) {
                    replica.damaged(damage);
                }
                Ok(())
            }
            Some(error) => replica.tolerate::<()>(Err(error)).map(drop),
            None => Ok(()),
        }
    }

    fn finish(&mut self, step: ScrubStep) -> Option<Error> {
        (self.todo, self.running) = (step.todo, false);
        self.ahead_bytes = step.spent_bytes.saturating_sub(STEP_BYTES);
        step.error
    }
}

/// Reads on, from one partition into the next, until the step's bytes are spent.
async fn check(log: Log, todo: Vec<Range>, spent_bytes: u64) -> ScrubStep {
    let mut step = ScrubStep { todo, spent_bytes, error: None };
    while step.spent_bytes < STEP_BYTES
        && step.error.is_none()
        && let Some(range) = step.todo.pop()
    {
        let max_bytes = (STEP_BYTES - step.spent_bytes) as usize;
        let read = log.read(range.stream, range.first, max_bytes).await;
        let next = match &read {
            Ok(batches) => batches.last().map(|batch| batch.header.last() + 1),
            Err(Error::Corrupt(damage)) => damage.items.map(|lost| lost.last + 1),
            Err(_) => Some(range.first),
        };
        let rest = next.filter(|next| *next <= range.last).map(|first| Range { first, ..range });
        step.todo.extend(rest);
        match read {
            Ok(batches) => step.spent_bytes += batches.iter().map(cost_bytes).sum::<u64>(),
            Err(error) => step.error = Some(error),
        }
    }
    step
}

/// A partition's batches lie in different commits, so even the smallest takes a block to read.
fn cost_bytes(batch: &Batch) -> u64 {
    (batch.record().len() as u64).max(BLOCK_BYTES)
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId};

    use super::*;
    use crate::shard::fixtures::{append, empty_log};

    /// How many steps a pass takes over partitions that each have so many batches of a size.
    fn steps(partitions: u64, batches: u64, bytes: usize) -> usize {
        let log = empty_log();
        for index in 1..=batches {
            let mut payload = PayloadWriter::default();
            for stream in (1..=partitions).map(StreamId) {
                let header = BatchHeader { stream, first: index, count: 1, appended_us: index };
                payload.batch(header, |out| out.extend(vec![7; bytes]));
            }
            append(&log, index, payload.finish());
        }
        let (mut scrub, now) = (Scrub::default(), Now { uptime_us: 1000, ..Now::default() });
        let ends_the_pass = |_: &usize| {
            if let Some(step) = scrub.step(&log, now) {
                assert!(scrub.finish(block_on(step)).is_none());
            }
            scrub.todo.is_empty()
        };
        (1..).find(ends_the_pass).unwrap()
    }

    #[test]
    fn a_small_partition_costs_a_block_and_not_a_step() {
        assert_eq!(steps(300, 1, 14), 5);
    }

    #[test]
    fn a_pass_is_paced_by_its_bytes_whatever_the_size_of_the_batches() {
        for (partitions, batches, bytes) in [(1, 1024, 14), (4, 16, 65_500), (1, 4, 1 << 20)] {
            let steps = steps(partitions, batches, bytes);
            assert!((13..=17).contains(&steps), "{steps} steps for 4 MiB in batches of {bytes}");
        }
    }
}
