//! The batches that a shard has in memory for delivery, and the reads that fetch the others.
//!
//! A cursor that keeps up is served from the tail, which all cursors share. One that is behind has
//! its own read-ahead, which it fills from the disk or from a sweep.

mod reads;
mod sweeping;
mod sweeps;
mod tail;

use std::collections::VecDeque;

pub use self::reads::{Purpose, Read};
pub use self::sweeping::SweepingCursors;
pub use self::sweeps::{SweepId, SweepResult, Sweeps, Want};
pub use self::tail::Tail;
use super::deliver::{Cursor, ReadResult};
use crate::shard::CursorKey;

const READ_BYTES: std::ops::RangeInclusive<u64> = 16 << 10..=512 << 10;

#[derive(Debug, Default)]
pub struct BatchCache {
    pub tail: Tail,
    /// For all read-ahead together.
    budget_bytes: u64,
    /// The cursors that wait for a read, each with the sequence that it needs.
    wanted: VecDeque<(CursorKey, u64)>,
    in_flight: usize,
    read_ahead_bytes: u64,
    evicted_ms: u64,
}

impl BatchCache {
    pub fn read_ahead_bytes(&self) -> u64 {
        self.read_ahead_bytes
    }

    /// Sets the budget for read-ahead. What is over it goes once it is unused.
    pub fn set_budget<'a>(
        &mut self,
        bytes: u64,
        cursors: impl Iterator<Item = &'a mut Cursor>,
        now_ms: u64,
    ) {
        self.budget_bytes = bytes;
        if self.read_ahead_bytes > bytes {
            self.evict(cursors, now_ms);
        }
    }

    /// Asks for a read, unless the cursor already waits for one.
    pub fn request(&mut self, cursor: &mut Cursor, from: u64) {
        if cursor.read_ahead.start_read() {
            self.wanted.push_back((cursor.key, from));
        }
    }

    /// Whether any cursor waits for a read.
    pub fn is_reading(&self) -> bool {
        self.in_flight > 0 || !self.wanted.is_empty()
    }

    /// Drops the read-ahead that a cursor is done with.
    pub fn tidy(&mut self, cursor: &mut Cursor) {
        let is_attended = cursor.ownership.is_attended();
        self.release(if is_attended { cursor.ack_state().floor } else { cursor.passed() }, cursor);
    }

    /// Drops the read-ahead that a cursor has up to a sequence.
    pub fn release(&mut self, through: u64, cursor: &mut Cursor) {
        self.read_ahead_bytes -= cursor.read_ahead.bytes();
        cursor.read_ahead.release(through);
        self.read_ahead_bytes += cursor.read_ahead.bytes();
    }

    /// The next read to start, if there is room for it.
    pub fn poll_read<'a>(
        &mut self,
        cursors: impl ExactSizeIterator<Item = &'a mut Cursor>,
        now_ms: u64,
    ) -> Option<Read> {
        self.wanted.front()?;
        let budget_bytes = self.budget_bytes;
        let share = budget_bytes / 2 / cursors.len().max(1) as u64;
        if self.read_ahead_bytes >= budget_bytes {
            self.evict(cursors, now_ms);
        }
        let (key, from) = self.wanted.pop_front_if(|_| self.read_ahead_bytes < budget_bytes)?;
        self.in_flight += 1;
        let max_bytes = share.clamp(*READ_BYTES.start(), *READ_BYTES.end()) as usize;
        let (stream, purpose) = (key.partition.stream(), Purpose::Cursor(key));
        Some(Read { stream, from, max_bytes, purpose })
    }

    /// It walks every cursor, so it runs once in a millisecond at most.
    fn evict<'a>(&mut self, cursors: impl Iterator<Item = &'a mut Cursor>, now_ms: u64) {
        if std::mem::replace(&mut self.evicted_ms, now_ms) == now_ms {
            return;
        }
        for cursor in cursors.filter(|cursor| cursor.read_ahead.bytes() > 0) {
            let is_unused = cursor.read_ahead.is_unused(now_ms);
            self.release(if is_unused { u64::MAX } else { cursor.passed() }, cursor);
            self.tidy(cursor);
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
        let needs = cursor.passed() + 1;
        self.read_ahead_bytes -= cursor.read_ahead.bytes();
        cursor.read_ahead.finish_read(from, result, needs, now_ms);
        self.read_ahead_bytes += cursor.read_ahead.bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::GroupId;
    use crate::model::RequestError;
    use crate::shard::fixtures::{CURSOR, PARTITION, batch};

    fn cursor(group: u64) -> Cursor {
        Cursor::new(
            CursorKey { group: GroupId(group), ..CURSOR },
            Default::default(),
            Default::default(),
        )
    }

    fn cache() -> BatchCache {
        BatchCache { budget_bytes: 1000, ..BatchCache::default() }
    }

    #[test]
    fn the_tail_keeps_the_newest_entries_that_fit_and_few_that_are_settled() {
        let mut tail = Tail::default();
        let kept = |tail: &Tail| {
            Vec::from_iter((1..=6).filter(|at| tail.find_native(PARTITION, *at).is_some()))
        };
        tail.set_budget(1 << 30, 512 << 20);
        for sequence in 1..=6 {
            tail.insert(PARTITION, batch(sequence, &[b"v"]));
            tail.seal(3 << 20, |_, last| last <= 2);
        }
        assert_eq!(kept(&tail), [3, 4, 5, 6]);
        tail.set_budget(8 << 20, 512 << 20);
        assert_eq!(kept(&tail), [5, 6]);
    }

    #[test]
    fn a_cursor_waits_for_room_until_another_has_left_its_read_ahead_unused() {
        let (mut cache, mut cursors) = (cache(), [cursor(1), cursor(2)]);
        cache.request(&mut cursors[0], 1);
        cache.request(&mut cursors[1], 1);
        assert!(cache.poll_read(cursors.iter_mut(), 10).is_some());
        cache.loaded(Some(&mut cursors[0]), 1, Ok(vec![batch(1, &[&[0; 1000]])]), 10);
        assert!(cache.poll_read(cursors.iter_mut(), 109).is_none());
        assert!(cache.poll_read(cursors.iter_mut(), 110).is_some());
        assert_eq!(cache.read_ahead_bytes, 0);
    }

    #[test]
    fn a_read_that_met_damage_is_not_repeated_at_once() {
        let (mut cache, mut cursors) = (cache(), [cursor(1)]);
        cache.request(&mut cursors[0], 1);
        cache.poll_read(cursors.iter_mut(), 10).unwrap();
        cache.loaded(Some(&mut cursors[0]), 1, Err(RequestError::Damaged(1, 1)), 10);
        cache.request(&mut cursors[0], 1);
        assert!(cursors[0].read_ahead.is_damaged && !cache.is_reading());
        assert_eq!(cursors[0].due_ms(), Some(260));
    }
}
