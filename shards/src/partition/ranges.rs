//! A set of sequences that is small whether they come in long runs or are scattered.

use std::collections::BTreeMap;
use std::ops::Range;

use mortarmq_storage::layout;

/// A bitmap in words of 64 sequences, which has an entry only where a word differs from the one
/// before it. So a range takes four entries at most, and so many sequences never take more than one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(BTreeMap<u64, u64>);

layout! { struct Ranges(BTreeMap<u64, u64>) }

/// The bits of a word from that of this sequence on.
fn from_bit(sequence: u64) -> u64 {
    u64::MAX << (sequence % 64)
}

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn word(&self, number: u64) -> u64 {
        self.0.range(..=number).next_back().map_or(0, |(_, word)| *word)
    }

    fn set_words(&mut self, numbers: Range<u64>, word: u64) {
        let after = self.word(numbers.end);
        self.0.extract_if(numbers.start..=numbers.end, |_, _| true).for_each(drop);
        if self.word(numbers.start) != word {
            self.0.insert(numbers.start, word);
        }
        if after != word {
            self.0.insert(numbers.end, after);
        }
    }

    fn change_word(&mut self, number: u64, change: impl Fn(u64) -> u64) {
        // Among scattered sequences a word has an entry of its own, which mostly stays.
        let mut near = self.0.range_mut(..=number + 1).rev();
        if let (Some((&next, after)), Some((&own, word))) = (near.next(), near.next())
            && (own, next) == (number, number + 1)
            && ![*after, near.next().map_or(0, |(_, before)| *before)].contains(&change(*word))
        {
            return *word = change(*word);
        }
        self.set_words(number..number + 1, change(self.word(number)));
    }

    pub fn insert(&mut self, first: u64, last: u64) {
        let (head, tail) = (from_bit(first), u64::MAX >> (63 - last % 64));
        let (first, last) = match first <= last {
            true => (first / 64, last / 64),
            false => return,
        };
        if first == last {
            return self.change_word(first, |word| word | head & tail);
        }
        self.change_word(first, |word| word | head);
        self.change_word(last, |word| word | tail);
        if first + 1 < last {
            self.set_words(first + 1..last, u64::MAX);
        }
    }

    pub fn insert_all(&mut self, ranges: impl IntoIterator<Item = (u64, u64)>) {
        ranges.into_iter().for_each(|(first, last)| self.insert(first, last));
    }

    /// Removes every sequence up to `last`.
    pub fn remove_through(&mut self, last: u64) {
        if self.first().is_some_and(|first| first <= last) {
            let next = last + 1;
            if self.first().is_some_and(|first| first / 64 < next / 64) {
                self.set_words(0..next / 64, 0);
            }
            self.change_word(next / 64, |word| word & from_bit(next));
        }
    }

    /// Fills the lowest gaps until it takes no more memory than `count` ranges can.
    pub fn coarsen(&mut self, count: usize) {
        while self.0.len() > 4 * count
            && let Some((first, last)) = self.at_or_after(0)
            && let Some(next) = self.find(last + 1, true)
        {
            self.insert(first, next);
        }
    }

    fn first(&self) -> Option<u64> {
        let (number, word) = self.0.first_key_value()?;
        Some(number * 64 + u64::from(word.trailing_zeros()))
    }

    /// The first sequence from `from` on that is in the set, or the first that is not.
    fn find(&self, from: u64, is_in: bool) -> Option<u64> {
        let (number, flip) = (from / 64, if is_in { 0 } else { u64::MAX });
        let (word, later) = (self.word(number), self.0.range(number + 1..));
        // The next word is the same as this one, unless it has an entry.
        let repeats = later.clone().next().is_none_or(|(next, _)| *next > number + 1);
        std::iter::once((number, (word ^ flip) & from_bit(from)))
            .chain(repeats.then_some((number + 1, word ^ flip)))
            .chain(later.map(|(number, word)| (*number, word ^ flip)))
            .find(|(_, bits)| *bits != 0)
            .map(|(number, bits)| number * 64 + u64::from(bits.trailing_zeros()))
    }

    /// The first range at or after `sequence`, without what lies before that.
    #[inline]
    pub fn at_or_after(&self, sequence: u64) -> Option<(u64, u64)> {
        if self.is_empty() {
            return None;
        }
        let first = self.find(sequence, true)?;
        Some((first, self.find(first, false)? - 1))
    }

    pub fn contains(&self, sequence: u64) -> bool {
        self.word(sequence / 64) >> (sequence % 64) & 1 == 1
    }

    /// Removes the ranges that reach down to `floor + 1`, and returns the floor that they make.
    pub fn raise(&mut self, floor: u64) -> u64 {
        if self.first().is_none_or(|first| first > floor + 1) {
            return floor;
        }
        let raised = self.find(floor + 1, false).map_or(floor, |gap| gap - 1);
        self.remove_through(raised);
        raised
    }

    /// The parts of the set within `first..=last`.
    pub fn within(&self, mut first: u64, last: u64) -> impl Iterator<Item = (u64, u64)> {
        std::iter::from_fn(move || {
            let (start, end) = self.at_or_after(first).filter(|(start, _)| *start <= last)?;
            first = end + 1;
            Some((start, end.min(last)))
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
        self.within(0, u64::MAX)
    }
}

impl FromIterator<(u64, u64)> for Ranges {
    fn from_iter<T: IntoIterator<Item = (u64, u64)>>(ranges: T) -> Self {
        let mut all = Self::default();
        all.insert_all(ranges);
        all
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn each(ranges: impl Iterator<Item = (u64, u64)>) -> BTreeSet<u64> {
        ranges.flat_map(|(first, last)| first..=last).collect()
    }

    #[test]
    fn it_agrees_with_a_plain_set() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut ranges, mut plain) = (Ranges::default(), BTreeSet::new());
            for _ in 0..60 {
                let longest = [1, 1, 8, 200][rng.usize(..4)];
                let first = rng.u64(1..600);
                let last = first + rng.u64(..longest);
                if rng.u8(..12) == 0 {
                    let raised = (first..).find(|at| !plain.contains(&(at + 1))).unwrap();
                    assert_eq!(ranges.raise(first), raised, "seed {seed}");
                    plain.retain(|at| *at > raised);
                } else {
                    ranges.insert(first, last);
                    plain.extend(first..=last);
                }
                let (first, last) = (rng.u64(..400), rng.u64(..900));
                let (inside, outside) = (first..=last).partition(|at| plain.contains(at));
                assert_eq!(each(ranges.within(first, last)), inside, "seed {seed}");
                assert_eq!(each(ranges.gaps(first, last)), outside, "seed {seed}");
                assert_eq!(ranges.contains(first), plain.contains(&first), "seed {seed}");
                // Equal sets have equal entries, or replicas would seem to differ.
                assert_eq!(ranges, plain.iter().map(|at| (*at, *at)).collect(), "seed {seed}");
            }
        }
    }

    #[test]
    fn scattered_sequences_take_little_memory() {
        let entries =
            |step| Ranges::from_iter((0..64_000).step_by(step).map(|at| (at, at))).0.len();
        assert_eq!((entries(2), entries(3)), (2, 1001));
    }
}
