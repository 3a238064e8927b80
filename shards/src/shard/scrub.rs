//! Reads every retained batch, slowly, to find damage before a consumer does.

use mortarmq_storage::{Error, Log, Range, Result};

use super::Shard;
use crate::ids::PartitionId;
use crate::replica::Replica;
use crate::time::Now;

/// A step every other tick makes 2.5 MiB a second.
const STEP_BYTES: usize = 256 << 10;
/// Between two passes it rests this many times as long as the last one took, up to an hour.
const REST: u64 = 10;

#[derive(Default)]
pub struct Scrub {
    /// What is left of this pass, last first.
    todo: Vec<Range>,
    running: bool,
    started_ms: u64,
    rest_until_ms: Option<u64>,
}

impl Scrub {
    /// The next read, if one is due. It yields the sequence after what it checked.
    pub fn step(
        &mut self,
        log: &Log,
        now: Now,
    ) -> Option<impl Future<Output = Result<Option<u64>>> + use<>> {
        if self.todo.is_empty() {
            let rest_ms = ((now.ms() - self.started_ms) * REST).clamp(5000, 3_600_000);
            let first_pass = self.started_ms == 0;
            if first_pass || *self.rest_until_ms.get_or_insert(now.ms() + rest_ms) <= now.ms() {
                self.todo = log.ranges().into_iter().rev().filter(|r| r.first <= r.last).collect();
                (self.started_ms, self.rest_until_ms) = (now.ms().max(1), None);
            }
        }
        let range = self.todo.last().filter(|_| !self.running)?;
        self.running = true;
        let read = log.read(range.stream, range.first, STEP_BYTES);
        Some(async { read.await.map(|batches| Some(batches.last()?.header.last() + 1)) })
    }

    pub fn stepped(
        &mut self,
        next: Result<Option<u64>>,
        shard: &Shard,
        replica: &mut Replica,
    ) -> Result<()> {
        self.running = false;
        let Some(range) = self.todo.pop() else { return Ok(()) };
        let partition = shard.state.partitions.get(&PartitionId(range.stream.0));
        let next = match &next {
            Ok(next) => *next,
            Err(Error::Corrupt(damage)) => {
                let is_missed =
                    |lost: Range| partition.is_some_and(|p| !p.is_abandoned(lost.first, lost.last));
                if damage.items.is_some_and(is_missed) {
                    replica.damaged(damage.clone());
                }
                damage.items.map(|lost| lost.last + 1)
            }
            Err(_) => replica.tolerate(next)?.unwrap_or(Some(range.first)),
        };
        let rest = next.filter(|next| *next <= range.last).map(|first| Range { first, ..range });
        self.todo.extend(rest);
        Ok(())
    }
}
