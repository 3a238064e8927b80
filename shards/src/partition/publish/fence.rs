//! Keeps a producer's later seqs from overtaking those that were refused.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use crate::model::RequestError;

/// The most producers that one connection can have fenced. Past it, it publishes no more.
const PRODUCERS_MAX: usize = 65_536;
/// What a fenced producer weighs, in seqs.
const PRODUCER_WEIGHT: usize = 12;

/// The refused seqs that one connection has yet to send again, by producer and by where they go.
#[derive(Debug)]
pub struct Fence<K> {
    refused: HashMap<(K, u64), VecDeque<u64>, foldhash::fast::RandomState>,
    weight: usize,
    overflowed: bool,
}

impl<K> Default for Fence<K> {
    fn default() -> Self {
        Self { refused: HashMap::default(), weight: 0, overflowed: false }
    }
}

impl<K: Eq + Hash> Fence<K> {
    /// Whether it lets everything through.
    pub fn is_open(&self) -> bool {
        self.weight == 0 && !self.overflowed
    }

    /// Its memory, in units of one seq.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// The refused seqs, each with its destination and producer; or `None` if it refuses
    /// everything.
    pub(super) fn refused(&self) -> Option<impl Iterator<Item = (&K, u64, u64)>> {
        let all = self.refused.iter().flat_map(|((destination, producer), seqs)| {
            seqs.iter().map(move |seq| (destination, *producer, *seq))
        });
        (!self.overflowed).then_some(all)
    }

    /// Remembers a refused seq. If there is no `room` for it, the fence refuses every producer from
    /// then on.
    pub fn raise(&mut self, destination: K, producer: u64, seq: u64, room: bool) {
        if producer == 0 || self.overflowed {
            return;
        }
        let seqs = self.refused.entry((destination, producer)).or_default();
        let Err(at) = seqs.binary_search(&seq) else { return };
        self.weight += 1 + if seqs.is_empty() { PRODUCER_WEIGHT } else { 0 };
        seqs.insert(at, seq);
        if !room || self.refused.len() > PRODUCERS_MAX {
            *self = Self { overflowed: true, ..Self::default() };
        }
    }

    /// Lets a publish through, unless an earlier seq of its producer has yet to come again.
    pub fn pass(&mut self, destination: K, producer: u64, seq: u64) -> Result<(), RequestError> {
        if self.overflowed && producer != 0 {
            return Err(RequestError::TooManyRefused);
        }
        let key = (destination, producer);
        let Some(seqs) = self.refused.get_mut(&key) else { return Ok(()) };
        if seqs.front().is_some_and(|lowest| *lowest < seq) {
            return Err(RequestError::Overtaking);
        }
        self.weight -= usize::from(seqs.pop_front_if(|lowest| *lowest == seq).is_some());
        if seqs.is_empty() {
            self.refused.remove(&key);
            self.weight -= PRODUCER_WEIGHT;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refused_seq_has_to_come_again_in_order() {
        let mut fence = Fence::default();
        [2, 1, 2].into_iter().for_each(|seq| fence.raise((), 7, seq, true));
        let passed = [2, 1, 3, 2, 3].map(|seq| fence.pass((), 7, seq).is_ok());
        assert_eq!((passed, fence.is_open()), ([false, true, false, true, true], true));
    }

    #[test]
    fn a_refused_seq_that_cannot_be_remembered_stops_every_producer() {
        let mut fence = Fence::default();
        fence.raise((), 7, 1, false);
        assert_eq!(
            [7, 8, 0].map(|producer| fence.pass((), producer, 1).is_ok()),
            [false, false, true]
        );
    }
}
