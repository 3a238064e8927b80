//! The time, as it is passed to the state machines.

/// How often the replicas and the controller do their periodic work.
pub const TICK_MS: u64 = 50;

/// One reading of both clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Since the process started. It never jumps, so leases and timeouts use it.
    pub uptime_us: u64,
    /// Since the Unix epoch. A shard is told this by its own clock, which never steps.
    pub unix_us: u64,
}

impl Now {
    /// Milliseconds since the process started.
    pub fn ms(self) -> u64 {
        self.uptime_us / 1000
    }

    /// When the next tick is due. All of a node's ticks coincide, so an idle core wakes once for
    /// them.
    pub fn next_tick_ms(self) -> u64 {
        (self.ms() + TICK_MS / 2).next_multiple_of(TICK_MS)
    }

    pub fn unix_ms(self) -> u64 {
        self.unix_us / 1000
    }
}
