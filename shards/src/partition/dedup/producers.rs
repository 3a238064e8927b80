//! The dedup windows of one partition, and the memory that they take.

use mortarmq_storage::layout;

use super::window::DedupWindow;
use crate::model::Origin;

/// A window's own fields, with its slot in a partly empty hash map.
const WINDOW_BYTES: u64 = 160;
/// The heap memory that a shortened window still takes.
const SHORT_BYTES: u64 = 24;

/// The memory of some windows. Replicas can differ in it, so it is left out when they are compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub windows: u64,
    pub heap_bytes: u64,
}

impl PartialEq for Footprint {
    fn eq(&self, other: &Self) -> bool {
        self.windows == other.windows
    }
}

impl Footprint {
    pub fn bytes(self) -> u64 {
        self.windows * WINDOW_BYTES + self.heap_bytes
    }

    /// How many windows have to go for the rest to fit, once they are shortened.
    pub fn excess(self, budget_bytes: u64) -> u64 {
        self.windows.saturating_sub(budget_bytes / (WINDOW_BYTES + SHORT_BYTES))
    }

    /// Whether there is no room for another producer, even if all windows are shortened.
    pub fn is_over(self, budget_bytes: u64) -> bool {
        budget_bytes <= self.least_bytes()
    }

    /// What they would take once they are shortened.
    pub fn least_bytes(self) -> u64 {
        // The windows of scheduled messages cannot be shortened, which shows in the total.
        (self.windows * (WINDOW_BYTES + SHORT_BYTES)).max(self.bytes() / 2)
    }

    /// Updates this total after one of its parts has changed.
    #[inline]
    pub fn replace(&mut self, before: Self, after: Self) {
        self.windows = self.windows + after.windows - before.windows;
        self.heap_bytes = self.heap_bytes + after.heap_bytes - before.heap_bytes;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Producers {
    /// Clients choose these keys, so the hasher is seeded.
    windows: foldhash::HashMap<u64, DedupWindow>,
    heap_bytes: u64,
    is_shortened: bool,
}

layout! {
    struct Producers { windows: foldhash::HashMap<u64, DedupWindow> }
    skip { heap_bytes, is_shortened } then recount
}

impl PartialEq for Producers {
    fn eq(&self, other: &Self) -> bool {
        self.windows == other.windows
    }
}

impl Producers {
    pub fn new(windows: foldhash::HashMap<u64, DedupWindow>) -> Self {
        let mut producers = Self { windows, ..Self::default() };
        producers.recount();
        producers
    }

    #[inline]
    pub fn get(&self, producer: u64) -> Option<&DedupWindow> {
        self.windows.get(&producer)
    }

    #[inline]
    pub fn footprint(&self) -> Footprint {
        Footprint { windows: self.windows.len() as u64, heap_bytes: self.heap_bytes }
    }

    /// Whether some window may need the partition's messages to answer a retry.
    pub fn is_shortened(&self) -> bool {
        self.is_shortened
    }

    /// Adds consecutive messages, and returns how many of them were not published idempotently.
    #[inline]
    pub fn append(
        &mut self,
        (first, appended_us): (u64, u64),
        origins: impl Iterator<Item = Origin>,
    ) -> u64 {
        let (mut messages, mut anonymous) = ((first..).zip(origins), 0);
        let mut next = messages.next();
        while let Some((_, Origin { producer, seq })) = next {
            if producer == 0 {
                (anonymous, next) = (anonymous + u64::from(seq == 0), messages.next());
                continue;
            }
            let window = self.windows.entry(producer).or_default();
            self.heap_bytes -= window.heap_bytes();
            // Seqs start afresh if the leader saw the producer forgotten. Replicas see the same.
            if window.highest().is_some_and(|highest| highest >= seq) {
                *window = DedupWindow::default();
            }
            while let Some((sequence, origin)) =
                next.filter(|(_, origin)| origin.producer == producer)
            {
                window.push(origin.seq, sequence);
                next = messages.next();
            }
            window.written_ms = appended_us / 1000;
            self.heap_bytes += window.heap_bytes();
        }
        anonymous
    }

    fn has_written_since(&self, producer: u64, time_ms: u64) -> bool {
        self.get(producer).is_some_and(|window| window.written_ms >= time_ms)
    }

    /// Whether [`Producers::forget`] would forget any.
    pub fn has_silent(&self, before_ms: u64, other: &Self) -> bool {
        self.windows.iter().any(|(producer, window)| {
            window.written_ms < before_ms && !other.has_written_since(*producer, before_ms)
        })
    }

    /// Forgets the producers that are silent both here and in the partition's `other` windows. With
    /// only one of a producer's two windows left, a retry would be told that it was never stored.
    pub fn forget(&mut self, before_ms: u64, other: &Self) {
        self.windows.retain(|producer, window| {
            window.written_ms >= before_ms || other.has_written_since(*producer, before_ms)
        });
        self.windows.shrink_to(2 * self.windows.len());
        self.recount();
    }

    pub fn shorten(&mut self, kept_runs: u32) {
        self.windows.values_mut().for_each(|window| window.shorten(kept_runs as usize));
        self.recount();
    }

    fn recount(&mut self) {
        self.heap_bytes = self.windows.values().map(DedupWindow::heap_bytes).sum();
        self.is_shortened = self.windows.values().any(|window| window.rest_from.is_some());
    }
}
