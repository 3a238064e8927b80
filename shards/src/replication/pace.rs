//! Paces the reads for a follower that is catching up, so that they yield to the node's clients.

use crate::model::TICK_MS;

pub(super) const FETCH_BYTES: usize = 1 << 20;
/// A log is busy if it takes this many writes within `WINDOW_TICKS`.
const BUSY_WRITES: u32 = 5;
const WINDOW_TICKS: u64 = 500 / TICK_MS;
/// What a busy node reads in a tick, besides twice what it appends. So the follower always gains.
const TICK_BYTES: usize = 1 << 20;
/// A write that meets a read of this size is delayed by less than it takes itself.
const READ_MIN_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Pace {
    /// Whether any log of the node is busy.
    pub node_is_busy: bool,
    pub is_busy: bool,
    writes: u32,
    appended_bytes: usize,
    /// This tick's read budget. `left_bytes` is what remains of it.
    budget_bytes: usize,
    left_bytes: usize,
    reads: usize,
    /// What it may still read for a replica that is being moved in. A large batch makes it
    /// negative.
    move_bytes: i64,
    /// The cap on `move_bytes`, or 0 if moves have no limit.
    move_tick_bytes: usize,
}

impl Pace {
    pub fn appended(&mut self, bytes: usize) {
        self.writes = self.writes.saturating_add(1);
        self.appended_bytes += bytes;
    }

    /// `move_rate` is in bytes a second. What clients append meanwhile is passed on besides, or a
    /// slow move would never end.
    pub fn tick(&mut self, ticks: u64, move_rate: Option<u64>) {
        let share = |rate: u64| (rate / (1000 / TICK_MS)).max(1) as usize + self.appended_bytes;
        self.move_tick_bytes = move_rate.map_or(0, share);
        self.move_bytes = self.move_bytes.min(0) + self.move_tick_bytes as i64;
        self.budget_bytes = TICK_BYTES + 2 * std::mem::take(&mut self.appended_bytes);
        self.left_bytes = self.budget_bytes;
        if ticks.is_multiple_of(WINDOW_TICKS) {
            self.is_busy = std::mem::take(&mut self.writes) >= BUSY_WRITES;
        }
    }

    /// The size of a read that may start now, which is `most` on an idle node. It `is_move` if it
    /// is for a replica that is being moved in. Call [`Pace::finished`] after it.
    pub fn start(&mut self, is_move: bool, most: usize) -> Option<usize> {
        let is_limited = is_move && self.move_tick_bytes > 0;
        let bytes = match self.node_is_busy {
            _ if is_limited && (self.move_bytes <= 0 || self.reads > 0) => return None,
            false => most,
            true if self.reads > 0 || self.left_bytes == 0 => return None,
            true => (self.budget_bytes / 16).clamp(READ_MIN_BYTES, FETCH_BYTES),
        };
        self.reads += 1;
        Some(if is_limited { bytes.min(self.move_bytes as usize) } else { bytes })
    }

    pub fn finished(&mut self, is_move: bool, bytes: usize) {
        self.reads -= 1;
        self.left_bytes = self.left_bytes.saturating_sub(bytes.max(1));
        if is_move && self.move_tick_bytes > 0 {
            self.move_bytes -= bytes as i64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_node_reads_one_small_piece_at_a_time_and_more_than_it_appends() {
        let mut pace = Pace { node_is_busy: true, ..Pace::default() };
        pace.appended(TICK_BYTES / 2);
        pace.tick(1, None);
        let mut total = 0;
        while let Some(bytes) = pace.start(false, FETCH_BYTES) {
            assert_eq!((bytes, pace.start(false, FETCH_BYTES)), (2 * READ_MIN_BYTES, None));
            pace.finished(false, bytes);
            total += bytes;
        }
        assert_eq!(total, 2 * TICK_BYTES);
        pace.node_is_busy = false;
        assert_eq!(
            [pace.start(false, FETCH_BYTES), pace.start(false, FETCH_BYTES)],
            [Some(FETCH_BYTES); 2]
        );
    }
}
