//! A set of sequences, kept as ranges.

use std::collections::BTreeMap;

use mortarmq_storage::layout;

/// Inclusive ranges that neither overlap nor touch, by their first sequence.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(pub(crate) BTreeMap<u64, u64>);

layout! { struct Ranges(BTreeMap<u64, u64>) }

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, mut first: u64, mut last: u64) {
        // Mostly it only lengthens a range.
        if let Some((_, end)) =
            self.0.range_mut(..=last + 1).next_back().filter(|(_, end)| **end + 1 == first)
        {
            return *end = last;
        }
        while let Some((&start, &end)) = self.0.range(..=last + 1).next_back()
            && end + 1 >= first
        {
            self.0.remove(&start);
            (first, last) = (first.min(start), last.max(end));
        }
        self.0.insert(first, last);
    }

    pub fn insert_all(&mut self, ranges: impl IntoIterator<Item = (u64, u64)>) {
        ranges.into_iter().for_each(|(first, last)| self.insert(first, last));
    }

    /// Fills the lowest gaps until no more than `count` ranges are left.
    pub fn coarsen(&mut self, count: usize) {
        while self.0.len() > count.max(1)
            && let Some(((first, _), (_, last))) = self.0.pop_first().zip(self.0.pop_first())
        {
            self.0.insert(first, last);
        }
    }

    /// The range that holds `sequence`, or else the next one.
    pub fn at_or_after(&self, sequence: u64) -> Option<(u64, u64)> {
        let holding = self.0.range(..=sequence).next_back().filter(|(_, last)| **last >= sequence);
        holding.or_else(|| self.0.range(sequence..).next()).map(|(&first, &last)| (first, last))
    }

    pub fn contains(&self, sequence: u64) -> bool {
        self.at_or_after(sequence).is_some_and(|(first, _)| first <= sequence)
    }

    /// Removes the ranges that reach down to `floor + 1`, and returns the floor that they make.
    pub fn raise(&mut self, mut floor: u64) -> u64 {
        while let Some(lowest) = self.0.first_entry().filter(|lowest| *lowest.key() <= floor + 1) {
            floor = floor.max(lowest.remove());
        }
        floor
    }

    /// The parts of the set within `first..=last`.
    pub fn within(&self, mut first: u64, last: u64) -> impl Iterator<Item = (u64, u64)> {
        std::iter::from_fn(move || {
            let (start, end) = self.at_or_after(first)?;
            let part = (start.max(first), end.min(last));
            first = end + 1;
            (part.0 <= part.1).then_some(part)
        })
    }

    /// The ranges within `first..=last` that are not in the set.
    pub fn gaps(&self, mut first: u64, last: u64) -> impl Iterator<Item = (u64, u64)> {
        std::iter::from_fn(move || {
            while first <= last {
                let (start, end) = self.at_or_after(first).unwrap_or((last + 1, last + 1));
                let gap = (first < start).then_some((first, last.min(start - 1)));
                first = end + 1;
                if gap.is_some() {
                    return gap;
                }
            }
            None
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().map(|(&first, &last)| (first, last))
    }
}
