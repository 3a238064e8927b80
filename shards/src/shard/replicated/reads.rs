//! Reads from the disk for the shard, in the background, and hands it the results.

use mortarmq_storage::record::Batch;
use mortarmq_storage::{Boundary, Error, Range, Result};

use super::{DiskResult, ReplicatedShard};
use crate::content::kafka::{as_native, native_copy};
use crate::messages::{FromShard, ReplyTo, ShardAnswer};
use crate::model::{Now, PartitionId, RequestError, StreamKind};
use crate::partition::query::QueryAnswer;
use crate::partition::{Pieces, Purpose, Read};
use crate::replication::Machine;

const READS_MAX: usize = 4;

impl ReplicatedShard {
    /// Runs some disk work. Its result goes to [`ReplicatedShard::finish`], with the log's resets
    /// so far.
    pub(super) fn start(&mut self, work: impl Future<Output = DiskResult> + 'static) {
        let resets = self.replica.log().resets();
        self.tasks.push(self.replica.background().run(async move { (resets, work.await) }));
    }

    pub(super) fn start_reads(&mut self) -> bool {
        let before = self.reads_in_flight;
        while self.reads_in_flight < READS_MAX
            && let Some((read, cached)) = self.shard.poll_read()
        {
            self.reads_in_flight += 1;
            let (Read { stream, from, max_bytes, .. }, log) = (read, self.replica.log());
            if !cached.is_empty() {
                self.start(async move {
                    DiskResult::Read(read, Ok(native_copy(&cached, from, max_bytes).await))
                });
                continue;
            }
            let in_piece = |id| Pieces::of(id, self.shard.state(), log).stream_at(from);
            let stream = StreamKind::of(stream).partition().map_or(stream, in_piece);
            let batches = log.read(stream, from, max_bytes);
            self.start(async move {
                let batches = match (batches.await, read.purpose) {
                    (stored, Purpose::Fetch(..)) | (stored @ Err(_), _) => stored,
                    (Ok(stored), _) => Ok(as_native(stored, from, max_bytes).await),
                };
                DiskResult::Read(read, batches)
            });
        }
        self.reads_in_flight > before
    }

    pub(super) fn start_sweep(&mut self) -> bool {
        let Some((id, work)) = self.shard.sweeps.poll_work(self.shard.now.ms()) else {
            return false;
        };
        let result = work.run(self.replica.log().clone());
        self.start(async move { DiskResult::Swept(id, result.await) });
        true
    }

    pub(super) fn start_recall(&mut self) -> bool {
        let Some(mut recall) = self.shard.poll_recall() else { return false };
        let log = self.replica.log().clone();
        self.start(async move {
            let searched = recall.search(&log).await;
            DiskResult::Recalled(recall, searched)
        });
        true
    }

    /// Starts to find the first message that was appended at or after a wall time.
    pub(super) fn locate(
        &mut self,
        reply_to: ReplyTo,
        partition: PartitionId,
        wall_us: u64,
        now: Now,
    ) {
        let time_us = wall_us.saturating_add_signed(self.replica.clock.ahead_us());
        let pieces = Pieces::of(partition, self.shard.state(), self.replica.log());
        // The clock may have stepped back a little since the last message.
        let before = pieces.locate(time_us, now.unix_us + 60_000_000);
        self.start(async move { DiskResult::Located(reply_to, before.await) });
    }

    pub(super) fn finish(&mut self, (resets, done): (u64, DiskResult)) -> Result<()> {
        // After a snapshot from beyond a salvage, other messages may have the sequences that were
        // read.
        let is_stale = resets != self.replica.log().resets();
        match done {
            DiskResult::Read(read, _) if is_stale => {
                self.reads_in_flight -= 1;
                self.shard.loaded(read, Err(RequestError::Busy));
            }
            DiskResult::Recalled(recall, _) if is_stale => self.shard.recalled(recall.discarded()),
            DiskResult::Located(reply_to, _) if is_stale => {
                self.shard.out.answer(reply_to, Err(RequestError::Busy))
            }
            DiskResult::Read(read, batches) => {
                self.reads_in_flight -= 1;
                let batches = batches.and_then(|batches| self.check_end(read, batches));
                let refusal = Read::refusal(&batches);
                self.shard.loaded(read, self.replica.tolerate(batches)?.ok_or(refusal));
            }
            // The reads that take a failed sweep's place report what it has met.
            DiskResult::Swept(id, result) => {
                self.shard.sweeps.finish(id, result.ok().flatten(), self.shard.now.ms())
            }
            DiskResult::Recalled(mut recall, searched) => {
                recall.failed = self.replica.tolerate(searched)?.is_none();
                self.shard.recalled(recall);
            }
            DiskResult::Located(reply_to, boundary) => {
                let next = match self.replica.tolerate(boundary)? {
                    Some(Boundary { unknown: Some(gap), .. }) if self.shard.misses(&gap) => {
                        self.replica.damaged(self.replica.log().gap(gap));
                        Err(RequestError::Damaged(gap.first, gap.last))
                    }
                    Some(Boundary { last, .. }) => Ok(QueryAnswer::Next(last + 1)),
                    None => Err(RequestError::Busy),
                };
                self.shard.out.answer(reply_to, next.map(ShardAnswer::Query));
            }
            DiskResult::Collected(correlation_id, figures) => {
                self.shard.out.tell_controller(FromShard::Figures(correlation_id, figures))
            }
        }
        Ok(())
    }

    /// After a salvage, the ack states can know of last messages that the log never saw.
    fn check_end(&self, read: Read, batches: Vec<Batch>) -> Result<Vec<Batch>> {
        let (stream, log) = (read.stream, self.replica.log());
        let last = self.shard.state().last_in(stream).unwrap_or(0);
        if batches.is_empty() && log.last(stream) < last {
            let missing = Range { stream, first: log.last(stream) + 1, last };
            return Err(Error::Corrupt(log.gap(missing)));
        }
        Ok(batches)
    }
}
