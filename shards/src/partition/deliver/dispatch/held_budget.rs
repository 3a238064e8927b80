//! Divides the memory for messages that wait behind a key among a shard's ordered cursors.
//!
//! Any cursor may hold more while all together have under three quarters of it. The last quarter is
//! split evenly, so that cursors that are stuck cannot leave another with nothing. Copies of the
//! messages are made only while under half is taken, so that the rest is there for their keys.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use fnv::FnvHashMap;
use itertools::Itertools;

use crate::partition::deliver::cursor::Cursor;
use crate::shard::CursorKey;

#[derive(Debug, Default)]
pub struct HeldBudget {
    max_bytes: u64,
    claims: FnvHashMap<CursorKey, HeldShare>,
    bytes: u64,
    /// The ordered cursors that have a member.
    cursors: u64,
    /// The cursors that are paused, by the room that each waits for.
    paused: BTreeSet<(u64, CursorKey)>,
    /// The sum has just gone over `max_bytes`.
    overdrawn: bool,
}

/// An ordered cursor's part, as it was last counted.
#[derive(Clone, Copy, Debug, Default)]
struct HeldShare {
    bytes: u64,
    /// Whether it had a member.
    owned: bool,
    wanted_bytes: Option<u64>,
}

impl HeldBudget {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.overdrawn |= bytes < self.max_bytes && self.bytes > bytes;
        self.max_bytes = bytes;
    }

    fn common_bytes(&self) -> u64 {
        self.max_bytes / 4 * 3
    }

    /// What is left of the part that any cursor may use.
    pub fn common_room_bytes(&self) -> u64 {
        self.common_bytes().saturating_sub(self.bytes)
    }

    fn assured_bytes(&self) -> u64 {
        self.max_bytes / 4 / self.cursors.max(1)
    }

    /// Counts what a cursor holds, and tells it how much more it may.
    #[inline]
    pub fn account(&mut self, cursor: &mut Cursor) {
        let owned = cursor.ownership.is_attended();
        if !owned {
            cursor.shrink_held(0);
        }
        let Some(keys) = &mut cursor.keys else { return };
        let bytes = keys.bytes();
        let grew = bytes > self.forget(cursor.key);
        (self.bytes, self.cursors) = (self.bytes + bytes, self.cursors + u64::from(owned));
        self.overdrawn |= grew && self.bytes > self.max_bytes;
        let room_bytes = self.common_room_bytes().max(self.assured_bytes().saturating_sub(bytes));
        keys.allow(room_bytes, (self.max_bytes / 2).saturating_sub(self.bytes));
        let wanted_bytes = keys.wanted_bytes();
        self.paused.extend(wanted_bytes.map(|wanted| (wanted, cursor.key)));
        self.claims.insert(cursor.key, HeldShare { bytes, owned, wanted_bytes });
    }

    /// Stops counting a cursor, and returns what it held.
    pub fn forget(&mut self, key: CursorKey) -> u64 {
        let HeldShare { bytes, owned, wanted_bytes } = self.claims.remove(&key).unwrap_or_default();
        (self.bytes, self.cursors) = (self.bytes - bytes, self.cursors - u64::from(owned));
        wanted_bytes.map(|wanted| self.paused.remove(&(wanted, key)));
        bytes
    }

    /// If the budget is overdrawn, the cursors that hold more than they are assured of, largest
    /// first. A cursor that came early was assured of more than it is now that there are others.
    pub fn take_oversized(&mut self) -> Vec<CursorKey> {
        if !std::mem::take(&mut self.overdrawn) {
            return Vec::new();
        }
        let claims = self.claims.iter().map(|(key, claim)| (Reverse(claim.bytes), *key));
        claims
            .filter(|(bytes, _)| bytes.0 > self.assured_bytes())
            .sorted()
            .map(|(_, key)| key)
            .collect()
    }

    /// Makes such a cursor release its excess. Returns whether there was any.
    pub fn shrink(&self, cursor: &mut Cursor) -> bool {
        let excess = self.bytes.saturating_sub(self.common_bytes());
        if excess > 0 {
            let left = self.claims[&cursor.key].bytes.saturating_sub(excess);
            cursor.shrink_held(left.max(self.assured_bytes()));
        }
        excess > 0
    }

    /// The next paused cursor whose wanted bytes fit in `room_bytes`, from which they are
    /// subtracted.
    pub fn poll_resumable(&mut self, room_bytes: &mut u64) -> Option<CursorKey> {
        let &(wanted, key) = self.paused.first().filter(|(wanted, _)| wanted <= room_bytes)?;
        self.paused.pop_first();
        *room_bytes -= wanted;
        Some(key)
    }
}
