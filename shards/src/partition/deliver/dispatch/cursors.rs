//! A shard's cursors, with the lists that spare it from walking them all.

use std::collections::BTreeSet;

use fnv::FnvHashMap;

use crate::partition::deliver::cursor::Cursor;
use crate::shard::{ControlRecord, CursorKey};

#[derive(Debug, Default)]
pub struct Cursors {
    cursors: FnvHashMap<CursorKey, (Cursor, ListedOn)>,
    /// Those that have changed since they were last reviewed.
    touched: Vec<CursorKey>,
    /// Those with ACKs that are in no control record yet.
    with_acks: Vec<CursorKey>,
    /// At most one for each cursor, by the time at which it is due.
    timers: BTreeSet<(u64, CursorKey)>,
}

/// Which of those lists a cursor is on.
#[derive(Debug, Default)]
struct ListedOn {
    is_touched: bool,
    has_acks: bool,
    armed_ms: Option<u64>,
}

impl Cursors {
    pub fn get(&self, key: CursorKey) -> Option<&Cursor> {
        Some(&self.cursors.get(&key)?.0)
    }

    /// For a change that needs no review, or that is part of one.
    pub fn get_mut(&mut self, key: CursorKey) -> Option<&mut Cursor> {
        Some(&mut self.cursors.get_mut(&key)?.0)
    }

    /// For a change that has to be reviewed.
    #[inline]
    pub fn touch(&mut self, key: CursorKey) -> Option<&mut Cursor> {
        self.touch_if(key, |_| true)
    }

    /// Returns the cursor whether or not it `changes`.
    #[inline]
    pub fn touch_if(
        &mut self,
        key: CursorKey,
        changes: impl FnOnce(&Cursor) -> bool,
    ) -> Option<&mut Cursor> {
        let (cursor, listing) = self.cursors.get_mut(&key)?;
        if changes(cursor) && !std::mem::replace(&mut listing.is_touched, true) {
            self.touched.push(key);
        }
        Some(cursor)
    }

    /// Whether any of these waits for a read.
    pub fn any_loads(&self, mut keys: impl Iterator<Item = CursorKey>) -> bool {
        keys.any(|key| self.get(key).is_some_and(|cursor| cursor.read_ahead.is_loading()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Cursor> {
        self.cursors.values().map(|(cursor, _)| cursor)
    }

    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut Cursor> {
        self.cursors.values_mut().map(|(cursor, _)| cursor)
    }

    pub fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    pub fn insert(&mut self, cursor: Cursor) {
        assert!(
            self.cursors.insert(cursor.key, (cursor, ListedOn::default())).is_none(),
            "a cursor is opened once"
        );
    }

    pub fn remove(&mut self, key: CursorKey) -> Option<Cursor> {
        let (cursor, listing) = self.cursors.remove(&key)?;
        listing.armed_ms.map(|armed_ms| self.timers.remove(&(armed_ms, key)));
        Some(cursor)
    }

    /// Hands over the cursors to review, in exchange for an empty list whose memory is used again.
    pub fn take_touched(&mut self, empty: Vec<CursorKey>) -> Vec<CursorKey> {
        debug_assert!(empty.is_empty());
        std::mem::replace(&mut self.touched, empty)
    }

    /// Leaves a cursor that was handed over for the next review.
    pub fn put_off(&mut self, key: CursorKey) {
        self.touched.push(key);
    }

    /// Ends a cursor's review: lists its ACKs, and sets its timer.
    pub fn reviewed(&mut self, key: CursorKey) -> Option<&mut Cursor> {
        let (cursor, listing) = self.cursors.get_mut(&key)?;
        listing.is_touched = false;
        if cursor.has_acks() && !std::mem::replace(&mut listing.has_acks, true) {
            self.with_acks.push(key);
        }
        let is_sooner = |due_ms: &u64| listing.armed_ms.is_none_or(|armed| *due_ms < armed);
        if let Some(due_ms) = cursor.due_ms().filter(is_sooner) {
            listing.armed_ms.replace(due_ms).map(|armed| self.timers.remove(&(armed, key)));
            self.timers.insert((due_ms, key));
        }
        Some(cursor)
    }

    pub fn has_acks(&self) -> bool {
        !self.with_acks.is_empty()
    }

    pub fn drain_acks(&mut self) -> impl Iterator<Item = ControlRecord> {
        self.with_acks.drain(..).filter_map(|key| {
            let (cursor, listing) = self.cursors.get_mut(&key)?;
            listing.has_acks = false;
            cursor.take_acks()
        })
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.timers.first().map(|(due_ms, _)| *due_ms)
    }

    /// The next cursor whose timer has run out. It is touched.
    pub fn poll_due(&mut self, now_ms: u64) -> Option<&mut Cursor> {
        let &(due_ms, key) = self.timers.first().filter(|(due_ms, _)| *due_ms <= now_ms)?;
        self.timers.pop_first();
        let (_, listing) = self.cursors.get_mut(&key).expect("a cursor's timer goes with it");
        assert_eq!(listing.armed_ms.take(), Some(due_ms), "a cursor has one timer");
        self.touch(key)
    }
}
