//! Tracks how long the broker has not been reading a connection.
//!
//! The client's ACKs cannot arrive meanwhile, so the shards are told, and a lease that expires
//! during the pause spends no attempt.

/// Shorter pauses are not reported. A busy connection has them all the time, and its expired leases
/// would never spend an attempt.
const REPORT_AFTER_MS: u64 = 100;

#[derive(Default)]
pub struct ReadPause {
    since_ms: Option<u64>,
    reported: bool,
}

impl ReadPause {
    /// Records whether the broker is reading, and returns whether the shards must be told that now.
    pub fn update(&mut self, reading: bool, now_ms: u64) -> bool {
        self.since_ms = (!reading).then(|| self.since_ms.unwrap_or(now_ms));
        let is_long = self.due_ms().is_some_and(|due_ms| due_ms <= now_ms);
        std::mem::replace(&mut self.reported, is_long) != is_long
    }

    pub fn is_paused(&self) -> bool {
        self.since_ms.is_some()
    }

    /// When the current pause becomes long enough to report.
    pub fn due_ms(&self) -> Option<u64> {
        self.since_ms.map(|since_ms| since_ms + REPORT_AFTER_MS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_pause_is_reported_once_at_each_end() {
        let mut pause = ReadPause::default();
        for (reading, now_ms, reports) in [
            (false, 0, false),
            (true, 99, false),
            (false, 100, false),
            (false, 199, false),
            (false, 200, true),
            (false, 300, false),
            (true, 301, true),
            (true, 302, false),
        ] {
            assert_eq!(pause.update(reading, now_ms), reports, "at {now_ms}");
        }
    }
}
