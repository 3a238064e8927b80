//! How much more the node may store, and when it is full.

use crate::stored::peer::Room;

/// Publishes wait this long at the watermark before they are refused: briefly if nothing is being
/// reclaimed, and not for ever if something is.
const WAIT_MS: u64 = 300;
const RECLAIM_WAIT_MS: u64 = 5000;
/// More headroom than this is all the same, which keeps it from being news at every status.
const AMPLE_BYTES: i64 = 16 << 30;

/// The limits on a node's disk use.
#[derive(Clone, Copy, Debug)]
pub struct DiskLimits {
    /// The operator's cap.
    pub max_bytes: Option<u64>,
    /// The free space that publishes leave for ACKs, dead letters, checkpoints and repacking.
    pub reserve_bytes: u64,
}

impl DiskLimits {
    pub(super) fn room(&self, used_bytes: u64, free_bytes: u64, reclaiming: bool) -> Room {
        // Each limit has a margin below it, in which settled messages are given up early.
        let free = (free_bytes as i64 - self.reserve_bytes as i64, self.reserve_bytes);
        let cap = self
            .max_bytes
            .map(|max| ((max / 20 * 17) as i64 - used_bytes as i64, (max / 8).min(2 << 30)));
        let limits = || cap.into_iter().chain([free]);
        Room {
            headroom_bytes: limits().map(|(headroom, _)| headroom).fold(AMPLE_BYTES, i64::min),
            early_trim_bytes: limits()
                .map(|(headroom, margin)| margin as i64 - headroom)
                .fold(0, i64::max) as u64,
            reclaiming,
        }
    }
}

/// Tracks how long the tightest disk has been at its watermark.
#[derive(Debug, Default)]
pub(super) struct Watermark {
    reached_ms: Option<u64>,
    reclaimed_ms: u64,
    pub is_full: bool,
}

impl Watermark {
    pub fn update(&mut self, room: Room, now_ms: u64) {
        if room.headroom_bytes > 0 {
            (self.reached_ms, self.is_full) = (None, false);
            return;
        }
        let reached_ms = *self.reached_ms.get_or_insert(now_ms);
        if room.reclaiming {
            self.reclaimed_ms = now_ms;
        }
        self.is_full |= now_ms - reached_ms.max(self.reclaimed_ms) >= WAIT_MS
            || now_ms - reached_ms >= RECLAIM_WAIT_MS;
    }
}
