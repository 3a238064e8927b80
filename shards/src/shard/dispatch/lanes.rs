//! A shard's lanes, with the lists that spare it from walking them all.

use std::collections::BTreeSet;

use fnv::FnvHashMap;

use crate::shard::lane::Lane;
use crate::state::{ControlRecord, LaneKey};

#[derive(Debug, Default)]
pub struct Lanes {
    lanes: FnvHashMap<LaneKey, Lane>,
    /// Those that have changed since they were last reviewed.
    touched: Vec<LaneKey>,
    /// Those with ACKs that are in no control record yet.
    with_acks: Vec<LaneKey>,
    /// At most one for each lane, by the time at which it is due.
    timers: BTreeSet<(u64, LaneKey)>,
}

impl Lanes {
    pub fn get(&self, key: LaneKey) -> Option<&Lane> {
        self.lanes.get(&key)
    }

    /// For a change that needs no review, or that is part of one.
    pub fn get_mut(&mut self, key: LaneKey) -> Option<&mut Lane> {
        self.lanes.get_mut(&key)
    }

    /// For a change that has to be reviewed.
    #[inline]
    pub fn touch(&mut self, key: LaneKey) -> Option<&mut Lane> {
        self.touch_if(key, |_| true)
    }

    /// Returns the lane whether or not it `changes`.
    #[inline]
    pub fn touch_if(
        &mut self,
        key: LaneKey,
        changes: impl FnOnce(&Lane) -> bool,
    ) -> Option<&mut Lane> {
        let lane = self.lanes.get_mut(&key)?;
        if changes(lane) && !std::mem::replace(&mut lane.status.touched, true) {
            self.touched.push(key);
        }
        Some(lane)
    }

    /// Whether any of these waits for a read.
    pub fn any_loads(&self, mut keys: impl Iterator<Item = LaneKey>) -> bool {
        keys.any(|key| self.get(key).is_some_and(|lane| lane.status.loading))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.values()
    }

    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut Lane> {
        self.lanes.values_mut()
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn insert(&mut self, lane: Lane) {
        assert!(self.lanes.insert(lane.key, lane).is_none(), "a lane is opened once");
    }

    pub fn remove(&mut self, key: LaneKey) -> Option<Lane> {
        let lane = self.lanes.remove(&key)?;
        lane.status.armed_ms.map(|armed_ms| self.timers.remove(&(armed_ms, key)));
        Some(lane)
    }

    /// Hands over the lanes to review, in exchange for an empty list whose memory is used again.
    pub fn take_touched(&mut self, empty: Vec<LaneKey>) -> Vec<LaneKey> {
        debug_assert!(empty.is_empty());
        std::mem::replace(&mut self.touched, empty)
    }

    /// Leaves a lane that was handed over for the next review.
    pub fn put_off(&mut self, key: LaneKey) {
        self.touched.push(key);
    }

    /// Ends a lane's review: lists its ACKs, and sets its timer.
    pub fn reviewed(&mut self, key: LaneKey) -> Option<&mut Lane> {
        let lane = self.lanes.get_mut(&key)?;
        lane.status.touched = false;
        if lane.has_acks() && !std::mem::replace(&mut lane.status.has_acks, true) {
            self.with_acks.push(key);
        }
        let is_sooner = |due_ms: &u64| lane.status.armed_ms.is_none_or(|armed| *due_ms < armed);
        if let Some(due_ms) = lane.due_ms().filter(is_sooner) {
            lane.status.armed_ms.replace(due_ms).map(|armed| self.timers.remove(&(armed, key)));
            self.timers.insert((due_ms, key));
        }
        Some(lane)
    }

    pub fn has_acks(&self) -> bool {
        !self.with_acks.is_empty()
    }

    pub fn drain_acks(&mut self) -> impl Iterator<Item = ControlRecord> {
        self.with_acks.drain(..).filter_map(|key| {
            let lane = self.lanes.get_mut(&key)?;
            lane.status.has_acks = false;
            lane.take_acks()
        })
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.timers.first().map(|(due_ms, _)| *due_ms)
    }

    /// The next lane whose timer has run out. It is touched.
    pub fn poll_due(&mut self, now_ms: u64) -> Option<&mut Lane> {
        let &(due_ms, key) = self.timers.first().filter(|(due_ms, _)| *due_ms <= now_ms)?;
        self.timers.pop_first();
        let lane = self.touch(key).expect("a lane's timer goes with it");
        assert_eq!(lane.status.armed_ms.take(), Some(due_ms), "a lane has one timer");
        Some(lane)
    }
}
