//! The batches that a shard has in memory for delivery, and the reads that fetch the others.
//!
//! A cursor that keeps up is served from the tail, which all cursors share. One that is behind has
//! its own read-ahead. The tail has one budget, and all read-ahead together has another.

mod tail;

use std::collections::VecDeque;

use mortarmq_storage::record::{Batch, StreamId};

use self::tail::Tail;
use super::cursor::Cursor;
use crate::content::kafka::record_batch;
use crate::messages::ReplyTo;
use crate::model::{BucketId, ConnectionId, PartitionId, TopicId};
use crate::state::CursorKey;

const READ_BYTES: std::ops::RangeInclusive<u64> = 16 << 10..=512 << 10;
/// When the budget is spent, what a cursor has not used for this long is evicted.
const UNUSED_MS: u64 = 100;
/// A read that failed is tried again after this long.
const RETRY_MS: u64 = 250;

/// A read from the log, for the shard's driver to carry out.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    /// That of a partition also stands for its layers.
    pub stream: StreamId,
    pub from: u64,
    pub max_bytes: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Cursor(CursorKey),
    /// This query.
    Query(ReplyTo, PartitionId),
    /// The scheduler drains a bucket of this topic. The number is its count of step-downs when the
    /// read began.
    Drain(TopicId, BucketId, u64),
    /// The scheduler's search for this query.
    Search(ReplyTo, BucketId),
    /// This partition of a connection's fetch. Only this kind of read gets batches unconverted.
    Fetch(ConnectionId, usize),
}

/// The batches of a read; or else the first and last damaged message, if that is why it failed.
pub type ReadResult = Result<Vec<Batch>, Option<(u64, u64)>>;

#[derive(Debug)]
pub struct BatchCache {
    budget_bytes: u64,
    tail: Tail,
    /// The cursors that wait for a read, each with the sequence that it needs.
    wanted: VecDeque<(CursorKey, u64)>,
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

    /// Marks the end of the entry that is being applied.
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

    /// The cached batch, if it is native. A Kafka batch has to go through a read, which converts it
    /// in the background.
    #[inline]
    pub fn in_tail(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        self.stored_in_tail(partition, sequence).filter(|batch| record_batch(batch).is_none())
    }

    #[inline]
    pub fn stored_in_tail(&self, partition: PartitionId, sequence: u64) -> Option<&Batch> {
        self.tail.find(partition, sequence)
    }

    /// Asks for a read, unless the cursor already waits for one.
    pub fn request(&mut self, cursor: &mut Cursor, from: u64) {
        if cursor.status.blocked_until_ms.is_none()
            && !std::mem::replace(&mut cursor.status.loading, true)
        {
            self.wanted.push_back((cursor.key, from));
        }
    }

    /// Whether any cursor waits for a read.
    pub fn is_reading(&self) -> bool {
        self.in_flight > 0 || !self.wanted.is_empty()
    }

    /// Drops the read-ahead that a cursor is done with, and counts the rest.
    pub fn account(&mut self, cursor: &mut Cursor) {
        let done = if cursor.is_attended() { cursor.ack_state.floor } else { cursor.passed() };
        cursor.read_ahead.release(done);
        self.forget(cursor);
        cursor.status.counted_bytes = cursor.read_ahead.bytes();
        self.read_ahead_bytes += cursor.status.counted_bytes;
    }

    /// Stops counting a cursor.
    pub fn forget(&mut self, cursor: &mut Cursor) {
        let counted = std::mem::take(&mut cursor.status.counted_bytes);
        assert!(counted <= self.read_ahead_bytes, "a cursor's read-ahead is counted once");
        self.read_ahead_bytes -= counted;
    }

    /// The next read to start, if there is room for it beside the `taken_bytes` of other uses.
    pub fn poll_read<'a>(
        &mut self,
        cursors: impl ExactSizeIterator<Item = &'a mut Cursor>,
        taken_bytes: u64,
        now_ms: u64,
    ) -> Option<Read> {
        self.wanted.front()?;
        let budget_bytes = self.budget_bytes - taken_bytes;
        let share = budget_bytes / 2 / cursors.len().max(1) as u64;
        if self.read_ahead_bytes >= budget_bytes {
            self.evict(cursors, now_ms);
        }
        let (key, from) = self.wanted.pop_front_if(|_| self.read_ahead_bytes < budget_bytes)?;
        self.in_flight += 1;
        let max_bytes = share.clamp(*READ_BYTES.start(), *READ_BYTES.end()) as usize;
        Some(Read {
            stream: key.partition.stream(),
            from,
            max_bytes,
            purpose: Purpose::Cursor(key),
        })
    }

    /// It walks every cursor, so it runs once in a millisecond at most.
    fn evict<'a>(&mut self, cursors: impl Iterator<Item = &'a mut Cursor>, now_ms: u64) {
        if std::mem::replace(&mut self.evicted_ms, now_ms) == now_ms {
            return;
        }
        for cursor in cursors.filter(|cursor| cursor.read_ahead.bytes() > 0) {
            let unused = now_ms - cursor.status.used_ms >= UNUSED_MS || cursor.status.loading;
            cursor.read_ahead.release(if unused { u64::MAX } else { cursor.passed() });
            self.account(cursor);
        }
    }

    /// Takes the result of a read, whose cursor may have been closed meanwhile.
    pub fn loaded(
        &mut self,
        cursor: Option<&mut Cursor>,
        from: u64,
        result: ReadResult,
        now_ms: u64,
    ) {
        assert!(self.in_flight > 0, "every result has a read");
        self.in_flight -= 1;
        let Some(cursor) = cursor else { return };
        (cursor.status.loading, cursor.status.loaded, cursor.status.used_ms) =
            (false, true, now_ms);
        cursor.damaged = matches!(result, Err(Some(_)));
        match result {
            Ok(batches) if batches.first().is_some_and(|batch| batch.header.first <= from) => {
                cursor.read_ahead.insert(batches);
            }
            // What it already holds may still be delivered.
            _ if cursor.read_ahead.find(cursor.passed() + 1).is_some() => {}
            _ => cursor.status.blocked_until_ms = Some(now_ms + RETRY_MS),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::GroupId;
    use crate::shard::fixtures::{CURSOR, PARTITION, batch};

    fn cursor(group: u64) -> Cursor {
        Cursor::new(
            CursorKey { group: GroupId(group), ..CURSOR },
            Default::default(),
            Default::default(),
        )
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
    fn a_cursor_waits_for_room_until_another_has_left_its_read_ahead_unused() {
        let (mut cache, mut cursors) = (BatchCache::new(1000), [cursor(1), cursor(2)]);
        cache.request(&mut cursors[0], 1);
        cache.request(&mut cursors[1], 1);
        assert!(cache.poll_read(cursors.iter_mut(), 0, 10).is_some());
        cache.loaded(Some(&mut cursors[0]), 1, Ok(vec![batch(1, &[&[0; 1000]])]), 10);
        cache.account(&mut cursors[0]);
        assert!(cache.poll_read(cursors.iter_mut(), 0, 9 + UNUSED_MS).is_none());
        assert!(cache.poll_read(cursors.iter_mut(), 0, 10 + UNUSED_MS).is_some());
        assert_eq!(cache.read_ahead_bytes, 0);
    }

    #[test]
    fn a_read_that_met_damage_is_not_repeated_at_once() {
        let (mut cache, mut cursors) = (BatchCache::new(1000), [cursor(1)]);
        cache.request(&mut cursors[0], 1);
        cache.poll_read(cursors.iter_mut(), 0, 10).unwrap();
        cache.loaded(Some(&mut cursors[0]), 1, Err(Some((1, 1))), 10);
        cache.request(&mut cursors[0], 1);
        assert!(cursors[0].damaged && !cache.is_reading());
        assert_eq!(cursors[0].due_ms(), Some(10 + RETRY_MS));
    }
}
