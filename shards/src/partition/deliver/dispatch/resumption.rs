//! The members for whom a new leader keeps leases, until they resume them.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::MemberId;
use crate::shard::CursorKey;

/// A member that the controller no longer knows has only the time for its last ACKs to arrive.
const DISMISSED_MS: u64 = 200;

#[derive(Debug, Default)]
pub struct Resumption {
    /// The members that have yet to resume, each with its cursors and its deadline.
    pub awaited: BTreeMap<MemberId, (Vec<CursorKey>, u64)>,
    /// Those of them that the controller no longer knows.
    pub dismissed: BTreeSet<MemberId>,
    pub ticks: u64,
    /// The last delivery id at the last aging.
    pub aging_id: u64,
}

impl Resumption {
    pub fn awaits(&self, member: MemberId) -> bool {
        self.awaited.contains_key(&member)
    }

    /// Stops waiting for a member, and returns its cursors.
    pub fn remove(&mut self, member: MemberId) -> Option<Vec<CursorKey>> {
        self.dismissed.remove(&member);
        self.awaited.remove(&member).map(|(keys, _)| keys)
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.awaited.values().map(|(_, until_ms)| *until_ms).min()
    }

    /// Waits only a little longer for the members that `is_gone` picks.
    pub fn dismiss(&mut self, is_gone: impl Fn(MemberId) -> bool, now_ms: u64) {
        for (member, (_, until_ms)) in
            self.awaited.iter_mut().filter(|(member, _)| is_gone(**member))
        {
            self.dismissed.insert(*member);
            *until_ms = (now_ms + DISMISSED_MS).min(*until_ms);
        }
    }
}
