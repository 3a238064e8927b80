//! A shard's cursors, with the lists that spare it from walking them all.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};

use fnv::FnvHashMap;

use crate::model::{GroupId, PartitionId};
use crate::partition::deliver::cursor::Cursor;
use crate::shard::{ControlRecord, CursorKey};

#[derive(Debug, Default)]
pub struct Cursors {
    cursors: FnvHashMap<CursorKey, (Cursor, ListedOn)>,
    /// The groups that have one in each partition, in order. A partition can have far more that do not.
    groups: FnvHashMap<PartitionId, Vec<GroupId>>,
    /// Those that have changed since they were last reviewed.
    touched: VecDeque<CursorKey>,
    /// Those with ACKs that are in no control record yet.
    with_acks: Vec<CursorKey>,
    /// Likewise with changes to their leases, and with leases that may yet have to be written.
    with_changes: Vec<CursorKey>,
    with_leases: BTreeSet<CursorKey>,
    /// At most one for each cursor, by the time at which it is due.
    timers: BTreeSet<(u64, CursorKey)>,
}

/// Which of those lists a cursor is on.
#[derive(Debug, Default)]
struct ListedOn {
    is_touched: bool,
    has_acks: bool,
    has_changes: bool,
    has_leases: bool,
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

    /// The same, for a cursor that the change `concerns`.
    #[inline]
    pub fn touch_if(
        &mut self,
        key: CursorKey,
        concerns: impl FnOnce(&Cursor) -> bool,
    ) -> Option<&mut Cursor> {
        let (cursor, listing) =
            self.cursors.get_mut(&key).filter(|(cursor, _)| concerns(cursor))?;
        if !std::mem::replace(&mut listing.is_touched, true) {
            self.touched.push_back(key);
        }
        Some(cursor)
    }

    pub fn has_any_in(&self, partition: PartitionId) -> bool {
        self.groups.contains_key(&partition)
    }

    /// Lets `change` see each cursor of a partition, and touches those for which it says so.
    #[inline]
    pub fn touch_in(
        &mut self,
        partition: PartitionId,
        mut change: impl FnMut(&mut Cursor) -> bool,
    ) {
        for &group in self.groups.get(&partition).into_iter().flatten() {
            let key = CursorKey { partition, group };
            let (cursor, listing) = self.cursors.get_mut(&key).expect("its group is listed");
            if change(cursor) && !std::mem::replace(&mut listing.is_touched, true) {
                self.touched.push_back(key);
            }
        }
    }

    /// Whether any of these waits for a read.
    pub fn any_loads<'a>(&self, keys: impl IntoIterator<Item = &'a CursorKey>) -> bool {
        keys.into_iter()
            .filter_map(|key| self.get(*key))
            .any(|cursor| cursor.read_ahead.is_loading())
    }

    /// In order, so that what is done to each does not depend on the hash.
    pub fn keys(&self) -> BTreeSet<CursorKey> {
        self.cursors.keys().copied().collect()
    }

    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut Cursor> {
        self.cursors.values_mut().map(|(cursor, _)| cursor)
    }

    pub fn insert(&mut self, cursor: Cursor) {
        let groups = self.groups.entry(cursor.key.partition).or_default();
        groups.insert(groups.partition_point(|group| *group < cursor.key.group), cursor.key.group);
        let replaced = self.cursors.insert(cursor.key, (cursor, ListedOn::default()));
        assert!(replaced.is_none(), "a cursor is opened once");
    }

    pub fn remove(&mut self, key: CursorKey) -> Option<Cursor> {
        let (cursor, listing) = self.cursors.remove(&key)?;
        if let Entry::Occupied(mut groups) = self.groups.entry(key.partition) {
            groups.get_mut().retain(|group| *group != key.group);
            if groups.get().is_empty() {
                groups.remove();
            }
        }
        self.with_leases.remove(&key);
        listing.armed_ms.map(|armed_ms| self.timers.remove(&(armed_ms, key)));
        Some(cursor)
    }

    pub fn touched_count(&self) -> usize {
        self.touched.len()
    }

    /// Takes the next cursor to review, unless that `waits`. It then goes to the end of the line.
    pub fn next_touched(&mut self, waits: impl FnOnce(CursorKey) -> bool) -> Option<&mut Cursor> {
        let key = self.touched.pop_front()?;
        if waits(key) {
            self.touched.push_back(key);
            return None;
        }
        self.get_mut(key)
    }

    /// Ends a cursor's review: lists its ACKs, and sets its timer.
    pub fn reviewed(&mut self, key: CursorKey) -> Option<&mut Cursor> {
        let (cursor, listing) = self.cursors.get_mut(&key)?;
        listing.is_touched = false;
        if cursor.has_acks() && !std::mem::replace(&mut listing.has_acks, true) {
            self.with_acks.push(key);
        }
        if cursor.has_lease_changes() && !std::mem::replace(&mut listing.has_changes, true) {
            self.with_changes.push(key);
        }
        if !listing.has_leases && cursor.has_unlogged() {
            listing.has_leases = true;
            self.with_leases.insert(key);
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

    pub fn has_lease_changes(&self) -> bool {
        !self.with_changes.is_empty()
    }

    pub fn drain_lease_changes(&mut self) -> impl Iterator<Item = ControlRecord> {
        self.with_changes.drain(..).filter_map(|key| {
            let (cursor, listing) = self.cursors.get_mut(&key)?;
            listing.has_changes = false;
            cursor.take_lease_changes()
        })
    }

    /// Has every cursor add its members' leases up to this id to its changes.
    pub fn log_leases_through(&mut self, last_id: u64) {
        self.with_leases.retain(|key| {
            let Some((cursor, listing)) = self.cursors.get_mut(key) else { return false };
            cursor.log_leases_through(last_id);
            if cursor.has_lease_changes() && !std::mem::replace(&mut listing.has_changes, true) {
                self.with_changes.push(*key);
            }
            listing.has_leases = cursor.has_leases();
            listing.has_leases
        });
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
