//! The size of one partition's unsettled messages.
//!
//! It is kept as runs of consecutive messages, so that memory does not grow with their number. A
//! run that is partly settled counts in proportion.

use std::collections::VecDeque;

/// Consecutive messages, which begin after those of the run before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizedRun {
    last: u64,
    bytes: u64,
    /// It stands for a whole file's messages, whose sizes may differ a lot.
    coarse: bool,
}

#[derive(Debug)]
pub struct Backlog {
    /// The first run begins after this sequence.
    start: u64,
    floor: u64,
    runs: VecDeque<SizedRun>,
    run_bytes: u64,
}

impl Backlog {
    /// The messages after `floor`, given the last sequence and the size of each file's part.
    pub fn of_files(floor: u64, files: Vec<(u64, u64)>) -> Self {
        let run = |(last, bytes)| SizedRun { last, bytes, coarse: true };
        let runs: VecDeque<_> = files.into_iter().map(run).collect();
        Self { start: floor, floor, run_bytes: runs.iter().map(|run| run.bytes).sum(), runs }
    }

    /// No messages yet. The first will follow `floor`.
    pub fn after(floor: u64) -> Self {
        Self::of_files(floor, Vec::new())
    }

    /// It counts nothing, and lies above every floor, so that it is made anew from the files.
    pub fn unknown() -> Self {
        Self::after(u64::MAX)
    }

    pub fn floor(&self) -> u64 {
        self.floor
    }

    pub fn bytes(&self) -> u64 {
        let Some(front) = self.runs.front() else { return 0 };
        let settled = u128::from(front.bytes) * u128::from(self.floor - self.start);
        self.run_bytes - (settled / u128::from(front.last - self.start)) as u64
    }

    /// Adds a batch, unless it is counted already. Runs grow up to `grain_bytes`.
    pub fn push(&mut self, last: u64, bytes: u64, grain_bytes: u64) {
        let begun = self.floor > self.start && self.runs.len() == 1;
        match self.runs.back_mut() {
            _ if last <= self.floor => return,
            Some(back) if last <= back.last => return,
            Some(back) if !back.coarse && !begun && back.bytes + bytes <= grain_bytes => {
                (back.last, back.bytes) = (last, back.bytes + bytes);
            }
            _ => self.runs.push_back(SizedRun { last, bytes, coarse: false }),
        }
        self.run_bytes += bytes;
    }

    pub fn settle(&mut self, floor: u64) {
        assert!(floor >= self.floor, "a backlog that grows at its front is made anew");
        self.floor = floor;
        while let Some(front) = self.runs.pop_front_if(|front| front.last <= floor) {
            (self.start, self.run_bytes) = (front.last, self.run_bytes - front.bytes);
        }
        if self.runs.is_empty() {
            self.start = floor;
        }
    }

    /// The floor and the end of the first run, if that is coarse.
    pub fn coarse_front(&self) -> Option<(u64, u64)> {
        self.runs.front().filter(|front| front.coarse).map(|front| (self.floor, front.last))
    }

    /// Replaces the coarse run that ends at `last` with a finer account of the same messages.
    pub fn refine(&mut self, last: u64, mut finer: Self) {
        let is_same = |front: &mut SizedRun| front.coarse && front.last == last;
        if finer.floor > self.floor {
            return;
        }
        let Some(coarse) = self.runs.pop_front_if(is_same) else { return };
        finer.run_bytes += self.run_bytes - coarse.bytes;
        finer.runs.append(&mut self.runs);
        finer.settle(self.floor);
        *self = finer;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_batches_share_a_run_and_large_ones_keep_their_own_size() {
        let mut backlog = Backlog::after(0);
        (1..=1000).for_each(|last| backlog.push(last, 1, 100));
        backlog.push(1001, 5000, 100);
        backlog.push(1001, 5000, 100);
        assert_eq!((backlog.bytes(), backlog.runs.len()), (6000, 11));
        let left = [250, 1000, 1001].map(|floor| {
            backlog.settle(floor);
            backlog.bytes()
        });
        assert_eq!(left, [5750, 5000, 0]);
    }

    #[test]
    fn a_files_estimate_gives_way_to_its_batches() {
        let mut backlog = Backlog::of_files(0, vec![(10, 1000), (20, 70)]);
        backlog.settle(8);
        assert_eq!((backlog.bytes(), backlog.coarse_front()), (270, Some((8, 10))));
        let mut finer = Backlog::after(8);
        [(9, 2), (10, 990)].into_iter().for_each(|(last, bytes)| finer.push(last, bytes, 0));
        backlog.settle(9);
        backlog.refine(10, finer);
        assert_eq!((backlog.bytes(), backlog.coarse_front()), (1060, None));
    }
}
