//! A shard's own clock, by which messages age and retries fall due.
//!
//! It starts from the wall clock, then counts elapsed time and passes from leader to leader, so a
//! step of the wall clock changes only how its times are shown.

use std::collections::BTreeMap;

use mortarmq_storage::layout;

use super::time::Now;

/// Clocks that differ by less than this are taken to agree, so that displayed times do not jitter.
pub const TOLERANCE_US: u64 = 250_000;

/// What the clock said on one node, as a log records it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub time_us: u64,
    /// How far that was ahead of the node's wall clock.
    pub ahead_us: i64,
}

layout! { struct Reading { time_us: u64, ahead_us: i64 } }

/// What a log remembers of the clock across a stop of all members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Readings {
    pub last: Reading,
    /// The last `ahead_us` of each node that has led, by node id.
    pub ahead_us: BTreeMap<u64, i64>,
}

layout! { struct Readings { last: Reading, ahead_us: BTreeMap<u64, i64> } }

impl Readings {
    pub fn record(&mut self, node_id: u64, reading: Reading) {
        self.last = reading;
        self.ahead_us.insert(node_id, reading.ahead_us);
    }

    /// Records the time of a batch. The clock must not start again from before that, or later
    /// messages would overtake the scheduled ones.
    #[inline]
    pub fn reach(&mut self, appended_us: u64) {
        self.last.time_us = appended_us;
    }

    /// How far to set the clock ahead of a node's wall clock. Another node's figure may or may not
    /// hold for this one, so it counts only if it makes messages younger.
    pub fn ahead_of(&self, node_id: u64) -> i64 {
        self.ahead_us.get(&node_id).copied().unwrap_or(self.last.ahead_us.min(0))
    }
}

#[derive(Debug, Default)]
pub struct Clock {
    /// Its time at an uptime of 0.
    origin_us: Option<u64>,
    /// Whether it has the group's time, rather than only this node's guess.
    shared: bool,
    ahead_us: i64,
}

impl Clock {
    /// `now`, with this clock's time in place of the wall clock's.
    pub fn read(&mut self, now: Now) -> Now {
        let origin_us = *self.origin_us.get_or_insert(now.unix_us.wrapping_sub(now.uptime_us));
        let time_us = origin_us.wrapping_add(now.uptime_us);
        let ahead_us = time_us.wrapping_sub(now.unix_us) as i64;
        if ahead_us.unsigned_abs() < TOLERANCE_US / 2 {
            self.ahead_us = 0;
        } else if ahead_us.abs_diff(self.ahead_us) >= TOLERANCE_US {
            self.ahead_us = ahead_us;
        }
        Now { unix_us: time_us, ..now }
    }

    /// How far it was ahead of the wall clock when it was last read.
    pub fn ahead_us(&self) -> i64 {
        self.ahead_us
    }

    #[cfg(feature = "sim")]
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// The time to tell a peer, if it has the group's.
    pub fn tell(&mut self, now: Now) -> Option<u64> {
        self.shared.then(|| self.read(now).unix_us)
    }

    /// Takes a peer's time, which is late by however long it travelled.
    pub fn hear(&mut self, time_us: u64, now: Now) {
        let own_us = self.read(now).unix_us;
        let is_guess = !std::mem::replace(&mut self.shared, true);
        if own_us.abs_diff(time_us) >= TOLERANCE_US && (is_guess || time_us > own_us) {
            self.set(time_us, now);
        } else if own_us < time_us.min(now.unix_us) && time_us.abs_diff(now.unix_us) < TOLERANCE_US
        {
            // A delayed message from a peer had set the clock back. If it stayed behind, the
            // messages that it schedules would be delivered early under the next leader.
            self.set(now.unix_us, now);
        }
    }

    /// Makes it the group's clock. It goes on from no earlier than `stored_us`; and, if no running
    /// member has passed the time on, from `ahead_us` past the wall clock.
    pub fn lead(&mut self, stored_us: u64, ahead_us: i64, now: Now) {
        let ahead_us = if std::mem::replace(&mut self.shared, true) { 0 } else { ahead_us };
        let time_us = self.read(now).unix_us.saturating_add_signed(ahead_us);
        self.set(time_us.max(stored_us), now);
    }

    fn set(&mut self, time_us: u64, now: Now) {
        self.origin_us = Some(time_us.wrapping_sub(now.uptime_us));
        self.read(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3_600_000_000;

    fn at(uptime_hours: u64, wall_hours: u64) -> Now {
        Now { uptime_us: uptime_hours * HOUR, unix_us: wall_hours * HOUR }
    }

    #[test]
    fn a_delayed_peer_time_leaves_no_lasting_lag() {
        let (mut clock, now) = (Clock::default(), at(0, 100));
        for late_us in [900_000, 200_000, 1000] {
            clock.hear(now.unix_us - late_us, now);
        }
        assert_eq!(clock.read(now).unix_us, now.unix_us);
    }

    #[test]
    fn a_wall_clock_step_changes_only_displayed_times() {
        let mut clock = Clock::default();
        clock.lead(0, 0, at(0, 100));
        for (uptime, wall, ahead) in [(1, 101, 0), (2, 104, -2), (3, 50, 53), (4, 104, 0)] {
            let time_us = clock.read(at(uptime, wall)).unix_us;
            assert_eq!((time_us, clock.ahead_us()), ((100 + uptime) * HOUR, ahead * HOUR as i64));
        }
    }

    #[test]
    fn a_new_leader_goes_on_from_the_old_one_whatever_its_wall_clock_says() {
        for wall in [1, 900] {
            let mut clock = Clock::default();
            clock.hear(100 * HOUR, at(0, wall));
            clock.hear(99 * HOUR, at(0, wall));
            clock.lead(0, 7, at(1, wall + 1));
            assert_eq!(clock.tell(at(2, wall + 2)), Some(102 * HOUR));
        }
    }

    #[test]
    fn after_a_stop_of_all_it_goes_on_by_the_wall_clock_but_never_backwards() {
        for (wall, expected) in [(110, 108), (50, 100)] {
            let mut clock = Clock::default();
            clock.lead(100 * HOUR, -2 * HOUR as i64, at(0, wall));
            assert_eq!(clock.tell(at(0, wall)), Some(expected * HOUR));
        }
    }
}
