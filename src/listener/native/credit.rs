//! A subscription's window: what is in flight, and when ended deliveries give their credit back.

use mortarmq::protocol::CreditWindow;
use mortarmq_shards::partition::deliver::Window;

// The credit of ended deliveries is returned in batches, so that credit grants are not tiny: at
// this many messages, this many bytes or this age, or sooner if the window is nearly used up.
const RETURN_COUNT: u32 = 32;
const RETURN_BYTES: u64 = 1 << 20;
const RETURN_MS: u64 = 20;
/// A window that names no bytes has this many for each message.
const BYTES_PER_MESSAGE: u32 = 8 << 10;

/// A window as SUB and CREDIT give it, where 0 stands for the default.
pub fn window(count: u16, bytes: u32, default_count: u16) -> Window {
    let count = if count == 0 { default_count } else { count };
    Window { count, bytes: if bytes == 0 { u32::from(count) * BYTES_PER_MESSAGE } else { bytes } }
}

#[derive(Debug, Default)]
pub struct WindowCredit {
    pub window: Window,
    epoch: u64,
    /// Messages and bytes whose credit has not come back.
    out: (u32, u64),
    /// The part of `out` whose deliveries have ended.
    ended: (u32, u64),
    /// When the first of those ended.
    ended_ms: u64,
}

impl WindowCredit {
    pub fn new(window: Window) -> Self {
        Self { window, ..Self::default() }
    }

    pub fn free(&self) -> (u32, u64) {
        let Window { count, bytes } = self.window;
        (u32::from(count).saturating_sub(self.out.0), u64::from(bytes).saturating_sub(self.out.1))
    }

    /// Whether no delivery is in flight.
    pub fn is_idle(&self) -> bool {
        self.out.0 == self.ended.0
    }

    pub fn spend(&mut self, count: u32, bytes: u64) {
        self.out = (self.out.0 + count, self.out.1 + bytes);
    }

    pub fn end(&mut self, count: u32, bytes: u64, now_ms: u64) {
        if self.ended.0 == 0 {
            self.ended_ms = now_ms;
        }
        self.ended = (self.ended.0 + count, self.ended.1 + bytes);
    }

    /// When the credit of ended deliveries is returned at the latest.
    pub fn due_ms(&self) -> Option<u64> {
        (self.ended.0 > 0).then_some(self.ended_ms + RETURN_MS)
    }

    pub fn return_if_due(&mut self, now_ms: u64) {
        let ((count, bytes), window) = (self.free(), self.window);
        let is_low = count * 4 < window.count.into() || bytes * 4 < window.bytes.into();
        let is_late = self.due_ms().is_some_and(|due_ms| due_ms <= now_ms);
        if self.ended.0 >= RETURN_COUNT || self.ended.1 >= RETURN_BYTES || is_low || is_late {
            self.return_now();
        }
    }

    pub fn return_now(&mut self) {
        let ended = std::mem::take(&mut self.ended);
        self.out = (self.out.0 - ended.0, self.out.1 - ended.1);
    }

    pub fn resize(&mut self, window: Window) -> CreditWindow {
        (self.window, self.epoch) = (window, self.epoch + 1);
        self.return_now();
        let (free_count, free_bytes) = self.free();
        CreditWindow {
            free_count: free_count as u16,
            free_bytes: free_bytes as u32,
            in_flight_count: self.out.0.try_into().unwrap_or(u16::MAX),
            in_flight_bytes: self.out.1.try_into().unwrap_or(u32::MAX),
            credit_epoch: self.epoch,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_returns_by_whichever_trigger_comes_first() {
        let mib = 1 << 20;
        for (spent, ended, after_ms, returns) in [
            ((100, 100), (31, 31), 19, false),
            ((100, 100), (32, 32), 0, true),
            ((2, mib), (1, mib - 1), 0, false),
            ((2, mib), (1, mib), 0, true),
            ((192, 192), (1, 1), 0, false),
            ((193, 193), (1, 1), 0, true),
            ((4, 3 * mib / 2 + 1), (1, 1), 0, true),
            ((100, 100), (1, 1), 20, true),
        ] {
            let mut credit = WindowCredit::new(window(0, 0, 256));
            credit.spend(spent.0, spent.1);
            credit.end(ended.0, ended.1, 1000);
            credit.return_if_due(1000 + after_ms);
            assert_eq!(
                credit.free().0,
                256 - spent.0 + if returns { ended.0 } else { 0 },
                "{spent:?} {ended:?}"
            );
        }
    }
}
