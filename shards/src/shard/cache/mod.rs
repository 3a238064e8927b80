//! The batches that a shard has in memory for delivery, and the reads that fetch the others.
//!
//! A lane that keeps up is served from the tail, which all lanes share. One that is behind has its
//! own read-ahead. The tail has one budget, and all read-ahead together has another.

mod tail;

use std::collections::VecDeque;

use mortarmq_storage::record::Batch;

use self::tail::Tail;
use super::lane::Lane;
use crate::content::kafka::record_batch;
use crate::model::{ConnectionId, PartitionId, TopicId};
use crate::state::LaneKey;

const READ_BYTES: std::ops::RangeInclusive<u64> = 16 << 10..=512 << 10;
/// When the budget is spent, what a lane has not used for this long is evicted.
const UNUSED_MS: u64 = 100;
/// A read that failed is tried again after this long.
const RETRY_MS: u64 = 250;

/// A read from the log, for the shard's driver to carry out.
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
    /// The scheduler moves a bucket of this topic on, after so many step-downs.
    Drain(TopicId, u64),
    /// It searches for the query with this ticket.
    Search(u64),
    /// This partition of a connection's fetch. It alone takes batches as they are stored.
    Fetch(ConnectionId, usize),
}

/// The batches of a read; or else the first and last damaged message, if that is why it failed.
pub type ReadResult = Result<Vec<Batch>, Option<(u64, u64)>>;

#[derive(Debug)]
pub struct BatchCache {
    budget_bytes: u64,
    tail: Tail,
    /// The lanes that wait for a read, each with the sequence that it needs.
    wanted: VecDeque<(LaneKey, u64)>,
    in_flight: usize,
    read_ahead_bytes: u64,
    evicted_ms: u64,
}

impl BatchCache {
    pub fn new(budget_bytes: u64) -> Self {
        let (tail, wanted) = Default::default();
        Self { budget_bytes, tail, wanted, in_flight: 0, read_ahead_bytes: 0, evicted_ms: 0 }
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.budget_bytes = bytes;
    }

    /// Adds a batch of the entry that is being applied.
    pub fn insert(&mut self, partition: PartitionId, batch: Batch) {
        self.tail.insert(partition, batch);
    }

    /// Ends that entry.
    pub fn seal(&mut self, payload_bytes: usize) {
        self.tail.seal(payload_bytes, self.budget_bytes);
    }

    pub fn forget_through(&mut self, partition: PartitionId, through: u64) {
        if self.tail.first(partition).is_some_and(|first| first <= through) {
            self.clear_tail();
        }
    }

    pub fn clear_tail(&mut self) {
        self.tail = Tail::default();
    }

    /// A native batch. One of Kafka's has to be read, which converts it off the message path.
    #[inline]
    pub fn in_tail(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        self.stored_in_tail(partition, sequence).filter(|batch| record_batch(batch).is_none())
    }

    #[inline]
    pub fn stored_in_tail(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        self.tail.find(partition, sequence)
    }

    /// Asks for a read, unless the lane already waits for one.
    pub fn request(&mut self, lane: &mut Lane, from: u64) {
        if lane.status.blocked_until_ms.is_none()
            && !std::mem::replace(&mut lane.status.loading, true)
        {
            self.wanted.push_back((lane.key, from));
        }
    }

    /// Whether any lane waits for a read.
    pub fn is_reading(&self) -> bool {
        self.in_flight > 0 || !self.wanted.is_empty()
    }

    /// Drops the read-ahead that a lane is done with, and counts the rest.
    pub fn account(&mut self, lane: &mut Lane) {
        let done = if lane.is_attended() { lane.ledger.floor } else { lane.passed() };
        lane.read_ahead.release(done);
        self.forget(lane);
        lane.status.counted_bytes = lane.read_ahead.bytes();
        self.read_ahead_bytes += lane.status.counted_bytes;
    }

    /// Stops counting a lane.
    pub fn forget(&mut self, lane: &mut Lane) {
        let counted = std::mem::take(&mut lane.status.counted_bytes);
        assert!(counted <= self.read_ahead_bytes, "a lane's read-ahead is counted once");
        self.read_ahead_bytes -= counted;
    }

    /// The next read to start, if there is room for it beside the `taken_bytes` of other uses.
    pub fn poll_read<'a>(
        &mut self,
        lanes: impl ExactSizeIterator<Item = &'a mut Lane>,
        taken_bytes: u64,
        now_ms: u64,
    ) -> Option<Read> {
        self.wanted.front()?;
        let budget_bytes = self.budget_bytes - taken_bytes;
        let share = budget_bytes / 2 / lanes.len().max(1) as u64;
        if self.read_ahead_bytes >= budget_bytes {
            self.evict(lanes, now_ms);
        }
        let (key, from) = self.wanted.pop_front_if(|_| self.read_ahead_bytes < budget_bytes)?;
        self.in_flight += 1;
        let max_bytes = share.clamp(*READ_BYTES.start(), *READ_BYTES.end()) as usize;
        Some(Read { partition: key.partition, from, max_bytes, purpose: Purpose::Lane(key) })
    }

    /// It walks every lane, so it runs once in a millisecond at most.
    fn evict<'a>(&mut self, lanes: impl Iterator<Item = &'a mut Lane>, now_ms: u64) {
        if std::mem::replace(&mut self.evicted_ms, now_ms) == now_ms {
            return;
        }
        for lane in lanes.filter(|lane| lane.read_ahead.bytes() > 0) {
            let unused = now_ms - lane.status.used_ms >= UNUSED_MS || lane.status.loading;
            lane.read_ahead.release(if unused { u64::MAX } else { lane.passed() });
            self.account(lane);
        }
    }

    /// Takes the result of a read, whose lane may have been closed meanwhile.
    pub fn loaded(&mut self, lane: Option<&mut Lane>, from: u64, result: ReadResult, now_ms: u64) {
        assert!(self.in_flight > 0, "every result has a read");
        self.in_flight -= 1;
        let Some(lane) = lane else { return };
        (lane.status.loading, lane.status.loaded, lane.status.used_ms) = (false, true, now_ms);
        lane.damaged = matches!(result, Err(Some(_)));
        match result {
            Ok(batches) if batches.first().is_some_and(|batch| batch.header.first <= from) => {
                lane.read_ahead.insert(batches);
            }
            // What it already holds may still be delivered.
            _ if lane.read_ahead.find(lane.passed() + 1).is_some() => {}
            _ => lane.status.blocked_until_ms = Some(now_ms + RETRY_MS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::GroupId;
    use crate::shard::fixtures::{LANE, PARTITION, batch};

    fn lane(group: u64) -> Lane {
        Lane::new(LaneKey { group: GroupId(group), ..LANE }, Default::default(), Default::default())
    }

    #[test]
    fn the_tail_keeps_the_newest_entries_that_fit() {
        let mut cache = BatchCache::new(3000);
        for sequence in 1..=5 {
            cache.insert(PARTITION, batch(sequence, &[b"v"]));
            cache.seal(1000);
        }
        let kept = (1..=6).filter(|sequence| cache.in_tail(PARTITION, *sequence).is_some());
        assert_eq!(kept.collect::<Vec<_>>(), [4, 5]);
    }

    #[test]
    fn a_lane_waits_for_room_until_another_has_left_its_read_ahead_unused() {
        let (mut cache, mut lanes) = (BatchCache::new(1000), [lane(1), lane(2)]);
        cache.request(&mut lanes[0], 1);
        cache.request(&mut lanes[1], 1);
        assert!(cache.poll_read(lanes.iter_mut(), 0, 10).is_some());
        cache.loaded(Some(&mut lanes[0]), 1, Ok(vec![batch(1, &[&[0; 1000]])]), 10);
        cache.account(&mut lanes[0]);
        assert!(cache.poll_read(lanes.iter_mut(), 0, 9 + UNUSED_MS).is_none());
        assert!(cache.poll_read(lanes.iter_mut(), 0, 10 + UNUSED_MS).is_some());
        assert_eq!(cache.read_ahead_bytes, 0);
    }

    #[test]
    fn a_read_that_met_damage_is_not_repeated_at_once() {
        let (mut cache, mut lanes) = (BatchCache::new(1000), [lane(1)]);
        cache.request(&mut lanes[0], 1);
        cache.poll_read(lanes.iter_mut(), 0, 10).unwrap();
        cache.loaded(Some(&mut lanes[0]), 1, Err(Some((1, 1))), 10);
        cache.request(&mut lanes[0], 1);
        assert!(lanes[0].damaged && !cache.is_reading());
        assert_eq!(lanes[0].due_ms(), Some(10 + RETRY_MS));
    }
}
