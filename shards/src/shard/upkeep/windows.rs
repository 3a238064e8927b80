//! Keeps a shard's dedup windows within their budget, and says so when that costs something.

use std::cmp::Reverse;

use crate::model::Now;
use crate::state::{ControlRecord, ShardState};

/// About how many bytes a run takes.
const RUN_BYTES: u64 = 3;
/// The newest runs always stay in memory, since most retries are of those.
const RUNS_MIN: u64 = 2;
/// The most windows and bytes that one tick shortens, so that no entry takes long to apply.
const WINDOWS_MAX: u64 = 32 << 10;
const BYTES_MAX: u64 = 4 << 20;
const WARNING_MS: u64 = 600_000;

pub struct WindowKeeper {
    pub budget_bytes: u64,
    /// When it may next warn of shortening, and of refusing.
    quiet_until_ms: [u64; 2],
}

impl WindowKeeper {
    pub fn new(budget_bytes: u64) -> Self {
        Self { budget_bytes, quiet_until_ms: [0; 2] }
    }

    /// Shortens the windows of the partitions where they take most, if that is due.
    pub fn tick(&mut self, state: &ShardState, now: Now) -> Vec<ControlRecord> {
        let (all, limit_bytes) = (state.producers, self.budget_bytes / 8 * 7);
        if all.is_over(self.budget_bytes) && self.may_warn(1, now) {
            tracing::warn!(
                windows = all.windows,
                "a shard remembers too many producers, and refuses new ones; reuse producer ids, or raise memory_max_bytes"
            );
        }
        if all.bytes() <= limit_bytes {
            return Vec::new();
        }
        let room_bytes = (limit_bytes + all.heap_bytes).saturating_sub(all.bytes());
        let kept_runs = (room_bytes / all.windows / 2 / RUN_BYTES).max(RUNS_MIN);
        let footprints = state.partitions.iter().map(|(id, own)| (*id, own.producers.footprint()));
        // A window that is short already may have twice as much room as it uses.
        let worth_bytes = (2 * kept_runs * RUN_BYTES).max(24);
        let mut heavy: Vec<_> =
            footprints.filter(|(_, own)| own.heap_bytes > own.windows * worth_bytes).collect();
        heavy.sort_unstable_by_key(|(id, own)| (Reverse(own.heap_bytes), *id));
        let (mut windows, mut bytes, mut records) = (0, 0, Vec::new());
        for (id, own) in heavy {
            records.push(ControlRecord::ShortenWindows(id, kept_runs.min(u32::MAX.into()) as u32));
            (windows, bytes) = (windows + own.windows, bytes + own.heap_bytes);
            if windows >= WINDOWS_MAX || bytes >= BYTES_MAX {
                break;
            }
        }
        if !records.is_empty() && self.may_warn(0, now) {
            tracing::warn!(
                windows = all.windows,
                "a shard's dedup windows outgrow their memory, so older retries are answered from \
                 disk; raise memory_max_bytes to avoid that"
            );
        }
        records
    }

    fn may_warn(&mut self, kind: usize, now: Now) -> bool {
        let is_due = now.ms() >= self.quiet_until_ms[kind];
        if is_due {
            self.quiet_until_ms[kind] = now.ms() + WARNING_MS;
        }
        is_due
    }
}
