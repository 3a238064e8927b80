//! Which of a producer's seqs a partition has stored, and at which sequences.

use std::collections::VecDeque;

/// A window holds every stored seq within this of its highest.
const SPAN: u64 = 16_384;
/// It also holds at least this many, however far apart.
const AT_LEAST: u32 = 64;

/// What is known of a seq that is not above the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// It is stored at this sequence.
    Stored(u64),
    /// It was never stored.
    Gap,
    /// It is too old to tell.
    Expired,
}

/// Evenly spaced seqs that are stored at evenly spaced sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stride {
    pub(crate) seq: u64,
    pub(crate) sequence: u64,
    pub(crate) seq_step: u32,
    pub(crate) sequence_step: u16,
    pub(crate) count: u16,
}

impl Stride {
    fn last(&self) -> (u64, u64) {
        let steps = u64::from(self.count - 1);
        (
            self.seq + steps * u64::from(self.seq_step),
            self.sequence + steps * u64::from(self.sequence_step),
        )
    }
}

/// One producer's window in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DedupWindow {
    pub(crate) strides: VecDeque<Stride>,
    pub(crate) count: u32,
    /// Whether any seq has been dropped from it.
    pub(crate) dropped: bool,
    /// When the producer last wrote, by the shard's clock.
    pub written_ms: u64,
}

impl DedupWindow {
    pub fn highest(&self) -> Option<u64> {
        self.strides.back().map(|stride| stride.last().0)
    }

    /// It holds every stored seq from this one on.
    fn lowest(&self) -> u64 {
        self.highest().unwrap_or(0).saturating_sub(SPAN)
    }

    /// Roughly the memory that it takes, with its place in a map.
    pub fn weight(&self) -> u64 {
        192 + 36 * self.strides.len() as u64
    }

    /// Adds a seq above the highest. [`DedupWindow::slide`] must follow.
    #[inline]
    pub fn push(&mut self, seq: u64, sequence: u64) {
        self.count += 1;
        if let Some(stride) = self.strides.back_mut().filter(|stride| stride.count < u16::MAX) {
            let (last_seq, last_sequence) = stride.last();
            let steps = (u32::try_from(seq - last_seq), u16::try_from(sequence - last_sequence));
            if let (Ok(seq_step), Ok(sequence_step)) = steps
                && (stride.count == 1
                    || (seq_step, sequence_step) == (stride.seq_step, stride.sequence_step))
            {
                *stride = Stride { seq_step, sequence_step, count: stride.count + 1, ..*stride };
                return;
            }
        }
        self.strides.push_back(Stride { seq, sequence, seq_step: 1, sequence_step: 1, count: 1 });
    }

    /// Drops the seqs that it no longer has to hold.
    pub fn slide(&mut self) {
        let lowest = self.lowest();
        while let Some(stride) = self.strides.front_mut().filter(|stride| stride.seq < lowest)
            && self.count > AT_LEAST
        {
            let old = (lowest - stride.seq).div_ceil(stride.seq_step.into());
            let gone = old.min(stride.count.into()).min((self.count - AT_LEAST).into());
            self.count -= gone as u32;
            self.dropped = true;
            if gone == u64::from(stride.count) {
                self.strides.pop_front();
            } else {
                stride.seq += gone * u64::from(stride.seq_step);
                stride.sequence += gone * u64::from(stride.sequence_step);
                stride.count -= gone as u16;
            }
        }
    }

    pub fn lookup(&self, seq: u64) -> Lookup {
        let started = self.strides.partition_point(|stride| stride.seq <= seq);
        let Some(stride) = started.checked_sub(1).map(|last| &self.strides[last]) else {
            let expired = self.dropped && seq < self.lowest();
            return if expired { Lookup::Expired } else { Lookup::Gap };
        };
        let (rise, step) = (seq - stride.seq, u64::from(stride.seq_step));
        if rise % step == 0 && rise / step < stride.count.into() {
            Lookup::Stored(stride.sequence + rise / step * u64::from(stride.sequence_step))
        } else {
            Lookup::Gap
        }
    }
}

#[cfg(test)]
mod tests {
    use quickcheck::{Gen, QuickCheck};

    use super::*;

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
            window.slide();
        }
        let highest = stored[stored.len() - 1].0;
        let near = stored.partition_point(|(seq, _)| highest - seq > SPAN);
        let kept = near.min(stored.len().saturating_sub(AT_LEAST as usize));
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
            assert_eq!(window.lookup(probe), expected, "seq {probe}");
        }
    }

    #[test]
    fn a_window_holds_exactly_what_the_protocol_promises() {
        let mut check = QuickCheck::new().rng(Gen::from_size_and_seed(100, 1)).tests(300);
        check.quickcheck(agrees_with_a_list as fn(u64));
    }

    #[test]
    fn a_steady_producer_takes_one_stride() {
        let mut window = DedupWindow::default();
        for sequence in 1..100_000 {
            window.push(sequence * 4, sequence);
            window.slide();
        }
        assert_eq!(window.strides.len(), 1);
    }
}
