//! Decides when a connection has been quiet or stuck for too long.

use std::time::Duration;

/// How long a closed connection's socket usually stays open for the client to read the last
/// replies.
pub const LINGER: Duration = Duration::from_secs(2);

/// How long a client has to show its token.
pub const LOGIN_MS: u64 = 10_000;
const PARTIAL_FRAME_MS: u64 = 10_000;
/// The longest that a client may send nothing, or read nothing.
pub const IDLE_MS: u64 = 45_000;
/// A slow reader has until then to reach the error that tells it why it is being closed.
const ABANDON_MS: u64 = IDLE_MS + 10_000;

#[derive(Default)]
pub struct Timeouts {
    opened_ms: u64,
    input_ms: u64,
    output_ms: u64,
}

/// The state of a session, as far as it decides which timeouts apply.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    pub authenticated: bool,
    pub has_unparsed: bool,
    pub has_unsent: bool,
    /// The broker is not reading or parsing, so the silence is not the client's fault.
    pub waits_for_broker: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timeout {
    SlowReader,
    NoLogin,
    PartialFrame,
    Idle,
}

impl Timeouts {
    pub fn new(now_ms: u64) -> Self {
        Self { opened_ms: now_ms, input_ms: now_ms, output_ms: now_ms }
    }

    /// The client has sent something, or the broker is not reading it.
    pub fn restart_input(&mut self, now_ms: u64) {
        debug_assert!(now_ms >= self.input_ms, "the clock is monotonic");
        self.input_ms = now_ms;
    }

    /// The client has read something, or has nothing to read.
    pub fn restart_output(&mut self, now_ms: u64) {
        debug_assert!(now_ms >= self.output_ms, "the clock is monotonic");
        self.output_ms = now_ms;
    }

    pub fn poll(&mut self, activity: Activity, now_ms: u64) -> Option<Timeout> {
        let silent_ms = now_ms - self.input_ms;
        if activity.has_unsent && now_ms - self.output_ms >= IDLE_MS {
            Some(Timeout::SlowReader)
        } else if !activity.authenticated && now_ms - self.opened_ms >= LOGIN_MS {
            Some(Timeout::NoLogin)
        } else if activity.waits_for_broker {
            self.restart_input(now_ms);
            None
        } else if activity.has_unparsed && silent_ms >= PARTIAL_FRAME_MS {
            Some(Timeout::PartialFrame)
        } else {
            (silent_ms >= IDLE_MS).then_some(Timeout::Idle)
        }
    }

    /// Whether to stop waiting for the client to read its unsent output.
    pub fn is_abandoned(&self, now_ms: u64) -> bool {
        now_ms - self.output_ms >= ABANDON_MS
    }

    /// The times at which something can expire. Some may be past.
    pub fn deadlines(&self, activity: Activity) -> impl Iterator<Item = u64> {
        let deadlines = [
            (!activity.authenticated).then_some(self.opened_ms + LOGIN_MS),
            Some(self.input_ms + if activity.has_unparsed { PARTIAL_FRAME_MS } else { IDLE_MS }),
            activity.has_unsent.then_some(self.output_ms + IDLE_MS),
            activity.has_unsent.then_some(self.output_ms + ABANDON_MS),
        ];
        deadlines.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUIET: Activity = Activity {
        authenticated: true,
        has_unparsed: false,
        has_unsent: false,
        waits_for_broker: false,
    };

    #[test]
    fn each_timeout_expires_exactly_at_its_deadline() {
        for (activity, at_ms, timeout) in [
            (QUIET, 45_000, Timeout::Idle),
            (Activity { authenticated: false, ..QUIET }, 10_000, Timeout::NoLogin),
            (Activity { has_unparsed: true, ..QUIET }, 10_000, Timeout::PartialFrame),
            (Activity { has_unsent: true, ..QUIET }, 45_000, Timeout::SlowReader),
        ] {
            let mut timeouts = Timeouts::new(0);
            assert_eq!(timeouts.deadlines(activity).min(), Some(at_ms));
            assert_eq!(timeouts.poll(activity, at_ms - 1), None);
            assert_eq!(timeouts.poll(activity, at_ms), Some(timeout));
        }
    }

    #[test]
    fn time_spent_waiting_for_the_broker_is_not_silence() {
        let mut timeouts = Timeouts::new(0);
        assert_eq!(timeouts.poll(Activity { waits_for_broker: true, ..QUIET }, 60_000), None);
        assert_eq!(timeouts.poll(QUIET, 104_999), None);
        assert_eq!(timeouts.poll(QUIET, 105_000), Some(Timeout::Idle));
    }
}
