//! Decides what is read from disk for lanes that are behind, within a budget.

use std::collections::VecDeque;

use mortarmq_storage::record::Batch;

use super::Shard;
use crate::model::PartitionId;
use crate::shard::lane::Lane;
use crate::state::LaneKey;

const READS_MAX: usize = 4;
const READ_BYTES: std::ops::RangeInclusive<u64> = 16 << 10..=512 << 10;
/// When the budget is spent, what a lane has not used for this long is evicted.
const UNUSED_MS: u64 = 100;
const RETRY_MS: u64 = 250;

/// A read for the driver to carry out.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    pub partition: PartitionId,
    pub from: u64,
    pub max_bytes: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Lane(LaneKey),
    /// The query with this ticket.
    Query(u64),
}

#[derive(Debug, Default)]
pub struct Loading {
    wanted: VecDeque<(LaneKey, u64)>,
    pub for_queries: VecDeque<Read>,
    in_flight: usize,
    /// What the lanes hold.
    pub bytes: u64,
    evicted_ms: u64,
}

impl Loading {
    pub fn request(&mut self, lane: &mut Lane, from: u64) {
        if lane.status.blocked_until_ms.is_none()
            && !std::mem::replace(&mut lane.status.loading, true)
        {
            self.wanted.push_back((lane.key, from));
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.wanted.is_empty()
    }

    /// Drops what a lane has settled, and counts the rest.
    pub fn account(&mut self, lane: &mut Lane) {
        lane.read_ahead.release(if lane.owner.is_some() {
            lane.ledger.floor
        } else {
            lane.passed()
        });
        self.bytes = self.bytes + lane.read_ahead.bytes - lane.status.counted_bytes;
        lane.status.counted_bytes = lane.read_ahead.bytes;
    }
}

impl Shard {
    /// The next read to start, if there is room for it.
    pub fn next_read(&mut self) -> Option<Read> {
        if self.loading.in_flight >= READS_MAX {
            return None;
        }
        let read = self.loading.for_queries.pop_front().or_else(|| self.next_lane_read())?;
        self.loading.in_flight += 1;
        Some(read)
    }

    fn next_lane_read(&mut self) -> Option<Read> {
        self.loading.wanted.front()?;
        let budget_bytes = self.budget_bytes - self.holding.taken_bytes();
        if self.loading.bytes >= budget_bytes {
            self.evict();
        }
        let (key, from) =
            self.loading.wanted.pop_front_if(|_| self.loading.bytes < budget_bytes)?;
        let share = budget_bytes / 2 / self.lanes.len().max(1) as u64;
        let max_bytes = share.clamp(*READ_BYTES.start(), *READ_BYTES.end()) as usize;
        Some(Read { partition: key.partition, from, max_bytes, purpose: Purpose::Lane(key) })
    }

    fn evict(&mut self) {
        let now_ms = self.context.now.ms();
        if std::mem::replace(&mut self.loading.evicted_ms, now_ms) == now_ms {
            return;
        }
        for lane in self.lanes.values_mut().filter(|lane| lane.read_ahead.bytes > 0) {
            let unused = now_ms - lane.status.used_ms >= UNUSED_MS || lane.status.loading;
            lane.read_ahead.release(if unused { u64::MAX } else { lane.passed() });
            self.loading.account(lane);
        }
    }

    /// Takes the result of a read: the batches, or else the messages that are damaged, if known.
    pub fn loaded(&mut self, read: Read, batches: Result<Vec<Batch>, Option<(u64, u64)>>) {
        self.loading.in_flight -= 1;
        let key = match read.purpose {
            Purpose::Lane(key) => key,
            Purpose::Query(ticket) => return self.query_loaded(ticket, read, batches),
        };
        let Some(lane) = self.lanes.get_mut(&key) else { return };
        (lane.status.loading, lane.status.loaded) = (false, true);
        lane.status.used_ms = self.context.now.ms();
        lane.damaged = matches!(batches, Err(Some(_)));
        match batches {
            Ok(batches) if batches.first().is_some_and(|batch| batch.header.first <= read.from) => {
                lane.read_ahead.insert(batches);
            }
            // What it already holds may still be delivered.
            _ if lane.read_ahead.find(lane.passed() + 1).is_some() => {}
            _ => lane.status.blocked_until_ms = Some(self.context.now.ms() + RETRY_MS),
        }
        self.touch(key);
    }
}
