//! Which of a producer's seqs a partition has stored, and at which sequences.
//!
//! A window is its newest message, and the steps that lead back from there. Adding a message
//! touches only the end; what has fallen out of the window is discarded when the buffer is full.

use std::num::NonZeroU64;

use mortarmq_storage::layout;

use super::runs::{RunStack, StepRun};

/// A window holds every stored seq within this of its highest.
const SPAN: u64 = 16_384;
/// It also holds at least this many, however far apart.
const AT_LEAST: u64 = 64;

/// A seq, and the sequence at which it is stored.
pub type StoredSeq = (u64, u64);

/// What is known of a seq that is not above the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// It is stored at this sequence.
    Stored(u64),
    /// It was never stored.
    Gap,
    /// It is too old to tell.
    Expired,
    /// The window was shortened, and only the partition's messages can tell.
    OnDisk,
}

/// One producer's window in one partition.
#[derive(Clone, Debug, Default)]
pub struct DedupWindow {
    /// Its sequence is 0 while the window is empty.
    pub(crate) newest: StoredSeq,
    /// The steps to the newest message, which may yet grow.
    pub(crate) open: StepRun,
    pub(crate) closed: RunStack,
    /// Whether a seq that is older than the window has been discarded.
    pub(crate) dropped: bool,
    /// If it was shortened, the sequence from which the rest of it may lie on disk.
    pub(crate) rest_from: Option<NonZeroU64>,
    /// When the producer last wrote, by the shard's clock.
    pub written_ms: u64,
}

layout! {
    struct DedupWindow {
        newest: (u64, u64),
        open: StepRun,
        closed: RunStack,
        dropped: bool,
        rest_from: Option<NonZeroU64>,
        written_ms: u64,
    }
}

/// What a window holds, without the entries that are yet to be discarded.
#[derive(Debug, PartialEq, Eq)]
struct WindowContents {
    oldest: StoredSeq,
    /// From the oldest message on.
    runs: Vec<StepRun>,
    dropped: bool,
    rest_from: Option<NonZeroU64>,
}

/// Goes back through a window, run by run, to its edge.
struct Walk {
    at: StoredSeq,
    count: u64,
    lowest: u64,
    /// It has met a message that is outside the window.
    overran: bool,
}

impl Walk {
    /// Takes as much of a run as lies within the window.
    #[inline]
    fn back(&mut self, mut run: StepRun) -> StepRun {
        let (seq, sequence) = self.at;
        if seq - run.count * run.seq_step < self.lowest {
            let near = seq.saturating_sub(self.lowest) / run.seq_step;
            let within = near.max(AT_LEAST.saturating_sub(self.count));
            (self.overran, run.count) = (within < run.count, within.min(run.count));
        }
        self.at = (seq - run.count * run.seq_step, sequence - run.count * run.sequence_step);
        self.count += run.count;
        run
    }
}

impl PartialEq for DedupWindow {
    fn eq(&self, other: &Self) -> bool {
        self.written_ms == other.written_ms && self.contents() == other.contents()
    }
}

impl DedupWindow {
    #[inline]
    pub fn highest(&self) -> Option<u64> {
        (self.newest.1 > 0).then_some(self.newest.0)
    }

    /// The memory that it takes besides its own fields.
    #[inline]
    pub fn heap_bytes(&self) -> u64 {
        self.closed.capacity() as u64
    }

    /// Adds a seq above the highest.
    #[inline]
    pub fn push(&mut self, seq: u64, sequence: u64) {
        let (last_seq, last_sequence) = self.newest;
        let step =
            StepRun { seq_step: seq - last_seq, sequence_step: sequence - last_sequence, count: 1 };
        if (StepRun { count: 1, ..self.open }) == step {
            self.open.count += 1;
        } else if last_sequence > 0 {
            if self.open.count > 0 {
                if !self.closed.has_room(self.open) {
                    self.make_room();
                }
                self.closed.push(self.open);
            }
            self.open = step;
        }
        self.newest = (seq, sequence);
    }

    fn walk(&self) -> Walk {
        let lowest = self.newest.0.saturating_sub(SPAN);
        Walk { at: self.newest, count: 1, lowest, overran: false }
    }

    fn runs(&self) -> impl Iterator<Item = StepRun> {
        (self.open.count > 0).then_some(self.open).into_iter().chain(self.closed.newest_first())
    }

    /// Discards the runs that lie wholly outside the window, and leaves as much room as is used.
    #[cold]
    fn make_room(&mut self) {
        let mut walk = self.walk();
        walk.back(self.open);
        let has_discarded =
            self.closed.keep_newest(|run| !walk.overran && walk.back(run).count > 0);
        if has_discarded {
            (self.dropped, self.rest_from) = (true, None);
        }
        self.closed.leave_room(self.open);
    }

    pub fn lookup(&self, seq: u64) -> Lookup {
        let (mut walk, mut runs) = (self.walk(), self.runs());
        let mut last = StepRun { seq_step: 1, ..StepRun::default() };
        while seq < walk.at.0 {
            let Some(run) = runs.next().filter(|_| !walk.overran) else {
                return match walk.overran || self.dropped {
                    _ if !walk.overran && self.rest_from.is_some() => Lookup::OnDisk,
                    true if seq < walk.lowest => Lookup::Expired,
                    _ => Lookup::Gap,
                };
            };
            last = walk.back(run);
        }
        match seq - walk.at.0 {
            rise if rise % last.seq_step == 0 => {
                Lookup::Stored(walk.at.1 + rise / last.seq_step * last.sequence_step)
            }
            _ => Lookup::Gap,
        }
    }

    fn contents(&self) -> WindowContents {
        let mut walk = self.walk();
        let within = self.runs().map_while(|run| (!walk.overran).then(|| walk.back(run)));
        let mut runs: Vec<_> = within.filter(|run| run.count > 0).collect();
        runs.reverse();
        let rest_from = self.rest_from.filter(|_| !walk.overran);
        WindowContents { oldest: walk.at, runs, dropped: self.dropped || walk.overran, rest_from }
    }

    /// Keeps only `kept` closed runs in memory.
    pub fn shorten(&mut self, kept: usize) {
        if self.closed.newest_first().nth(kept).is_none() {
            return self.closed.shrink();
        }
        let mut walk = self.walk();
        let count =
            self.runs().take_while(|run| !walk.overran && walk.back(*run).count > 0).count();
        if walk.overran {
            (self.dropped, self.rest_from) = (true, None);
        }
        if count > kept + 1 {
            self.rest_from = self.rest_from.or(NonZeroU64::new(walk.at.1));
        }
        let mut left = kept.min(count.saturating_sub(1));
        self.closed.keep_newest(|_| left.checked_sub(1).inspect(|less| left = *less).is_some());
        self.closed.shrink();
    }

    /// The half-open range of sequences in which the rest of the window may lie on disk.
    pub fn on_disk(&self) -> Option<(u64, u64)> {
        let WindowContents { oldest, rest_from, .. } = self.contents();
        Some((rest_from?.get(), oldest.1))
    }

    /// The window with the messages that directly precede it added. `is_rest` says that no more of
    /// it is on disk.
    pub fn with_older(&self, older: &[StoredSeq], is_rest: bool) -> Self {
        let WindowContents { oldest: mut at, runs, dropped, rest_from } = self.contents();
        let mut longer =
            Self { dropped, rest_from: rest_from.filter(|_| !is_rest), ..Self::default() };
        older.iter().chain([&at]).for_each(|&(seq, sequence)| longer.push(seq, sequence));
        for run in runs {
            for _ in 0..run.count {
                at = (at.0 + run.seq_step, at.1 + run.sequence_step);
                longer.push(at.0, at.1);
            }
        }
        longer
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Gen, QuickCheck};

    use super::*;
    use crate::stored::{decode, encode};

    fn agrees_with_a_list(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut window, mut stored) = (DedupWindow::default(), Vec::<(u64, u64)>::new());
        let (mut seq, mut sequence) = (rng.u64(..3), 1);
        for _ in 0..rng.usize(1..60) {
            let seq_step = [1, 1, 4, 300, 20_000, 1 << 40][rng.usize(..6)];
            let sequence_step = [1, 1, 2, 70_000][rng.usize(..4)];
            for _ in 0..[1, 2, 70, 3000][rng.usize(..4)] {
                window.push(seq, sequence);
                stored.push((seq, sequence));
                (seq, sequence) = (seq + seq_step, sequence + sequence_step);
            }
        }
        let highest = stored[stored.len() - 1].0;
        let near = stored.partition_point(|(seq, _)| highest - seq > SPAN);
        let kept = near.min(stored.len().saturating_sub(AT_LEAST as usize));
        let mut short = window.clone();
        short.shorten(rng.usize(..4));
        let (_, before) = short.on_disk().unwrap_or_default();
        let older = &stored[..stored.partition_point(|(_, sequence)| *sequence < before)];
        let recalled = short.with_older(older, true);
        for _ in 0..500 {
            let from = if rng.bool() { kept.saturating_sub(3) } else { 0 };
            let probe = stored[rng.usize(from..stored.len())].0.saturating_sub(rng.u64(..2));
            let expected = match stored.binary_search_by_key(&probe, |(seq, _)| *seq) {
                _ if kept > 0 && probe < stored[kept].0 && highest - probe > SPAN => {
                    Lookup::Expired
                }
                Ok(at) => Lookup::Stored(stored[at].1),
                Err(_) => Lookup::Gap,
            };
            assert_eq!([window.lookup(probe), recalled.lookup(probe)], [expected; 2], "{probe}");
            assert!([expected, Lookup::OnDisk].contains(&short.lookup(probe)), "seq {probe}");
        }
    }

    #[test]
    fn a_window_holds_exactly_what_the_protocol_promises() {
        let mut check = QuickCheck::new().rng(Gen::from_size_and_seed(100, 1)).tests(150);
        check.quickcheck(agrees_with_a_list as fn(u64));
    }

    #[test]
    fn a_steady_producer_takes_one_run() {
        let mut window = DedupWindow::default();
        for sequence in 1..100_000 {
            window.push(sequence * 4, sequence);
        }
        assert_eq!(window.heap_bytes(), 0);
    }

    #[test]
    fn a_window_is_read_as_it_was_written() {
        for seed in 0..200 {
            let (mut rng, mut window) = (fastrand::Rng::with_seed(seed), DedupWindow::default());
            let (mut seq, mut sequence) = (0, 1);
            for _ in 0..rng.usize(1..80) {
                let steps = ([1, 3, 900, 1 << 40][rng.usize(..4)], [1, 2, 70_000][rng.usize(..3)]);
                for _ in 0..[1, 2, 300][rng.usize(..3)] {
                    window.push(seq, sequence);
                    (seq, sequence) = (seq + steps.0, sequence + steps.1);
                }
            }
            assert_eq!(decode(&encode(&window)).as_ref(), Some(&window), "seed {seed}");
            window.shorten(2);
            assert_eq!(decode(&encode(&window)), Some(window), "seed {seed}");
        }
    }
}
