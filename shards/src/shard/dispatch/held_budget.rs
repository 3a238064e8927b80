//! Divides the memory for messages that wait behind a key among a shard's ordered lanes.
//!
//! Any lane may hold more while all together have under three quarters of it. The last quarter is
//! split evenly, so that lanes that are stuck cannot leave another with nothing.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::lanes::Lanes;
use crate::shard::lane::{Claim, Lane};
use crate::state::LaneKey;

#[derive(Debug)]
pub struct HeldBudget {
    max_bytes: u64,
    bytes: u64,
    /// The ordered lanes that have a member.
    lanes: u64,
    /// The lanes that are paused, by the room that each waits for.
    paused: BTreeSet<(u64, LaneKey)>,
    /// Some lane grew, and took the sum over `max_bytes`.
    overdrawn: bool,
}

impl HeldBudget {
    /// It takes up to half of the budget for read-ahead.
    pub fn new(budget_bytes: u64) -> Self {
        let max_bytes = budget_bytes / 2;
        Self { max_bytes, bytes: 0, lanes: 0, paused: BTreeSet::new(), overdrawn: false }
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.max_bytes = bytes / 2;
    }

    /// What it takes of that budget now.
    pub fn taken_bytes(&self) -> u64 {
        self.bytes.min(self.max_bytes)
    }

    fn common_bytes(&self) -> u64 {
        self.max_bytes / 4 * 3
    }

    /// What is left of the part that any lane may use.
    pub fn common_room_bytes(&self) -> u64 {
        self.common_bytes().saturating_sub(self.bytes)
    }

    fn assured_bytes(&self) -> u64 {
        self.max_bytes / 4 / self.lanes.max(1)
    }

    /// Counts what a lane holds, and tells it how much more it may.
    #[inline]
    pub fn account(&mut self, lane: &mut Lane) {
        let owned = lane.is_attended();
        if !owned {
            lane.shrink_held(0);
        }
        let Some(bytes) = lane.held_bytes() else { return };
        let grew = bytes > lane.status.claim.bytes;
        self.forget(lane);
        (self.bytes, self.lanes) = (self.bytes + bytes, self.lanes + u64::from(owned));
        self.overdrawn |= grew && self.bytes > self.max_bytes;
        lane.allow(self.common_room_bytes().max(self.assured_bytes().saturating_sub(bytes)));
        let wanted_bytes = lane.wanted_bytes();
        self.paused.extend(wanted_bytes.map(|wanted| (wanted, lane.key)));
        lane.status.claim = Claim { bytes, owned, wanted_bytes };
    }

    /// Stops counting a lane.
    pub fn forget(&mut self, lane: &mut Lane) {
        let Claim { bytes, owned, wanted_bytes } = std::mem::take(&mut lane.status.claim);
        assert!(bytes <= self.bytes, "a lane's held messages are counted once");
        (self.bytes, self.lanes) = (self.bytes - bytes, self.lanes - u64::from(owned));
        wanted_bytes.map(|wanted| self.paused.remove(&(wanted, lane.key)));
    }

    /// If the budget is overdrawn, the lanes that hold more than they are assured of, largest
    /// first. A lane that came early was assured of more than it is now that there are others.
    pub fn take_oversized(&mut self, lanes: &Lanes) -> Vec<LaneKey> {
        if !std::mem::take(&mut self.overdrawn) {
            return Vec::new();
        }
        let claims = lanes.iter().map(|lane| (Reverse(lane.status.claim.bytes), lane.key));
        let mut large: Vec<_> = claims.filter(|(own, _)| own.0 > self.assured_bytes()).collect();
        large.sort_unstable();
        large.into_iter().map(|(_, key)| key).collect()
    }

    /// Has such a lane give up what is too much. Says whether anything was.
    pub fn shrink(&self, lane: &mut Lane) -> bool {
        let excess = self.bytes.saturating_sub(self.common_bytes());
        if excess > 0 {
            let left = lane.status.claim.bytes.saturating_sub(excess);
            lane.shrink_held(left.max(self.assured_bytes()));
        }
        excess > 0
    }

    /// The next paused lane whose wish fits in `room_bytes`, which it then takes from.
    pub fn poll_resumable(&mut self, room_bytes: &mut u64) -> Option<LaneKey> {
        let &(wanted, key) = self.paused.first().filter(|(wanted, _)| wanted <= room_bytes)?;
        self.paused.pop_first();
        *room_bytes -= wanted;
        Some(key)
    }
}
