//! Chooses the size of a log's next segment, so that a quiet log takes little of the disk.

/// The size of a new or an idle log's segments.
const LEAST_BYTES: u64 = 1 << 20;
/// What was written counts half as much after this long.
const HALF_LIFE_MS: u64 = 60_000;
/// A segment has room for this many times the recent writes, so a burst soon gets full-sized ones.
const GROWTH: u64 = 4;
/// A log that holds much and is written slowly would otherwise pile up small files.
const HELD_SHARE: u64 = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizing {
    pub max_bytes: u64,
    /// What was written lately, or a share of what is held if that is more.
    recent_bytes: u64,
    halved_ms: Option<u64>,
}

impl Sizing {
    /// Goes on from a segment of this size, so that a restart does not slow a busy log.
    pub fn new(max_bytes: u64, last_bytes: u64) -> Self {
        Self { max_bytes, recent_bytes: last_bytes / GROWTH, halved_ms: None }
    }

    /// A power of two, or the maximum, so that a steady log can recycle its dead segments.
    pub fn next_bytes(&self) -> u64 {
        (GROWTH * self.recent_bytes).next_power_of_two().max(LEAST_BYTES).min(self.max_bytes)
    }

    /// Whether a segment of this size would take far too long to fill.
    pub fn is_wasteful(&self, bytes: u64) -> bool {
        bytes > GROWTH * self.next_bytes()
    }

    pub fn wrote(&mut self, bytes: u64) {
        self.recent_bytes = (self.recent_bytes + bytes).min(self.max_bytes);
    }

    /// Whether it is time for [`Sizing::halve`].
    pub fn is_due(&mut self, now_ms: u64) -> bool {
        now_ms >= *self.halved_ms.get_or_insert(now_ms) + HALF_LIFE_MS
    }

    pub fn halve(&mut self, held_bytes: u64, now_ms: u64) {
        self.recent_bytes = (self.recent_bytes / 2).max(held_bytes / HELD_SHARE / GROWTH);
        self.halved_ms = Some(now_ms);
    }
}
