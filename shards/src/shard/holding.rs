//! Divides the memory for messages that wait behind a key among a shard's ordered lanes.
//!
//! Any lane may hold more while all together have under three quarters of it. The last quarter is
//! split evenly, so that lanes that are stuck cannot leave another with nothing.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Shard;
use crate::shard::lane::{Claim, Lane};
use crate::state::LaneKey;

#[derive(Debug)]
pub struct Holding {
    max_bytes: u64,
    bytes: u64,
    /// The ordered lanes that have a member.
    lanes: u64,
    /// The lanes that are paused, by the room that each waits for.
    paused: BTreeSet<(u64, LaneKey)>,
    /// Some lane grew, and took the sum over `max_bytes`.
    overdrawn: bool,
}

impl Holding {
    /// It takes up to half of the budget for read-ahead.
    pub fn new(budget_bytes: u64) -> Self {
        let max_bytes = budget_bytes / 2;
        Self { max_bytes, bytes: 0, lanes: 0, paused: BTreeSet::new(), overdrawn: false }
    }

    /// What it takes of that budget now.
    pub fn taken_bytes(&self) -> u64 {
        self.bytes.min(self.max_bytes)
    }

    fn common_bytes(&self) -> u64 {
        self.max_bytes / 4 * 3
    }

    fn common_room_bytes(&self) -> u64 {
        self.common_bytes().saturating_sub(self.bytes)
    }

    fn assured_bytes(&self) -> u64 {
        self.max_bytes / 4 / self.lanes.max(1)
    }

    /// Counts what a lane holds, and tells it how much more it may.
    #[inline]
    pub fn account(&mut self, lane: &mut Lane) {
        let seated = lane.owner.is_some();
        if !seated {
            lane.shed(0);
        }
        let Some(bytes) = lane.held_bytes() else { return };
        let grew = bytes > lane.status.claim.bytes;
        self.forget(lane);
        (self.bytes, self.lanes) = (self.bytes + bytes, self.lanes + u64::from(seated));
        self.overdrawn |= grew && self.bytes > self.max_bytes;
        lane.allow(self.common_room_bytes().max(self.assured_bytes().saturating_sub(bytes)));
        let wanted_bytes = lane.wanted_bytes();
        self.paused.extend(wanted_bytes.map(|wanted| (wanted, lane.key)));
        lane.status.claim = Claim { bytes, seated, wanted_bytes };
    }

    /// Stops counting a lane.
    pub fn forget(&mut self, lane: &mut Lane) {
        let Claim { bytes, seated, wanted_bytes } = std::mem::take(&mut lane.status.claim);
        (self.bytes, self.lanes) = (self.bytes - bytes, self.lanes - u64::from(seated));
        wanted_bytes.map(|wanted| self.paused.remove(&(wanted, lane.key)));
    }
}

impl Shard {
    /// Takes memory from the lanes that have too much, and wakes those that there is room for.
    pub(super) fn balance_holding(&mut self) {
        if std::mem::take(&mut self.holding.overdrawn) {
            self.shed_largest();
        }
        let mut room_bytes = self.holding.common_room_bytes();
        while let Some(&(wanted, key)) =
            self.holding.paused.first().filter(|(wanted, _)| *wanted <= room_bytes)
        {
            self.holding.paused.pop_first();
            room_bytes -= wanted;
            self.requeue(key);
        }
    }

    /// Lanes that came early were assured of more than they are now that there are others.
    fn shed_largest(&mut self) {
        let assured_bytes = self.holding.assured_bytes();
        let claims = self.lanes.values().map(|lane| (Reverse(lane.status.claim.bytes), lane.key));
        let mut large: Vec<_> = claims.filter(|(bytes, _)| bytes.0 > assured_bytes).collect();
        large.sort_unstable();
        for (Reverse(bytes), key) in large {
            let excess = self.holding.bytes.saturating_sub(self.holding.common_bytes());
            let Some(lane) = self.lanes.get_mut(&key).filter(|_| excess > 0) else { return };
            lane.shed(bytes.saturating_sub(excess).max(assured_bytes));
            self.requeue(key);
        }
    }
}
