//! The messages that a cursor has passed, and still has to deliver.

use std::collections::BTreeSet;

use crate::model::Now;

#[derive(Debug, Default)]
pub struct Redeliveries {
    /// To be delivered as soon as there is credit.
    ready: BTreeSet<u64>,
    /// Those of `ready` that have not been delivered yet, because their key was busy.
    untried: BTreeSet<u64>,
    /// Those of `ready` that were given back untried, and so are no retries.
    given_back: BTreeSet<u64>,
    /// By the time at which they become ready.
    waiting: BTreeSet<(u64, u64)>,
}

impl Redeliveries {
    /// How many are ready, and how many wait for their time.
    pub fn counts(&self) -> (usize, usize) {
        (self.ready.len(), self.waiting.len())
    }

    #[inline]
    pub fn next(&self) -> Option<u64> {
        self.ready.first().copied()
    }

    pub fn is_untried(&self, sequence: u64) -> bool {
        self.untried.contains(&sequence)
    }

    pub fn due_ms(&self) -> Option<u64> {
        self.waiting.first().map(|(due_ms, _)| *due_ms)
    }

    pub fn retry(&mut self, sequence: u64, delay_ms: u64, now: Now) {
        match delay_ms {
            0 => self.ready.insert(sequence),
            _ => self.waiting.insert((now.uptime_us.div_ceil(1000) + delay_ms, sequence)),
        };
    }

    pub fn give_back(&mut self, sequence: u64) {
        self.ready.insert(sequence);
        self.given_back.insert(sequence);
    }

    /// A message's key is free now.
    pub fn free(&mut self, sequence: u64, is_untried: bool) {
        self.ready.insert(sequence);
        self.untried.extend(is_untried.then_some(sequence));
    }

    /// Readies those that are due.
    pub fn advance(&mut self, now_ms: u64) {
        let due = self.waiting.extract_if(..=(now_ms, u64::MAX), |_| true);
        self.ready.extend(due.map(|(_, sequence)| sequence));
    }

    /// Takes out one that is being delivered, and returns whether that is a retry.
    pub fn deliver(&mut self, sequence: u64) -> bool {
        self.ready.remove(&sequence);
        !(self.untried.remove(&sequence) | self.given_back.remove(&sequence))
    }

    /// Returns whether any was ready. Those that wait are left to `remove_waiting`, which is slow.
    pub fn remove_ready(&mut self, first: u64, last: u64) -> bool {
        let sets = [&mut self.ready, &mut self.untried, &mut self.given_back];
        sets.map(|set| set.extract_if(first..=last, |_| true).count()) != [0; 3]
    }

    pub fn remove_waiting(&mut self, first: u64, last: u64) {
        self.waiting.retain(|(_, sequence)| !(first..=last).contains(sequence));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replication::fixtures::at;

    #[test]
    fn the_lowest_that_is_due_goes_first_and_only_one_that_failed_counts_as_a_retry() {
        let mut all = Redeliveries::default();
        all.retry(1, 100, at(0));
        all.retry(2, 0, at(0));
        all.give_back(3);
        all.free(4, true);
        all.advance(99);
        assert_eq!((all.next(), all.due_ms()), (Some(2), Some(100)));
        all.advance(100);
        assert_eq!((all.next(), all.due_ms()), (Some(1), None));
        assert_eq!([1, 2, 3, 4].map(|sequence| all.deliver(sequence)), [true, true, false, false]);
    }
}
