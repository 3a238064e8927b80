//! Ranges of a stream's items, and arithmetic on lists of them.

use crate::ids::StreamId;

/// The items of a stream with sequences in `first..=last`. It is empty if `first` is past `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    pub stream: StreamId,
    pub first: u64,
    pub last: u64,
}

impl Range {
    pub fn count(&self) -> u64 {
        (self.last + 1).saturating_sub(self.first)
    }

    /// Whether it shares an item with any of `others`, which are in order and apart.
    pub fn meets(&self, others: &[Self]) -> bool {
        let at =
            others.partition_point(|other| (other.stream, other.last) < (self.stream, self.first));
        let shared = |other: &Self| other.first.max(self.first) <= other.last.min(self.last);
        others.get(at).is_some_and(|other| other.stream == self.stream && shared(other))
    }

    /// The parts of `wanted` that `held` leaves out, in the order of `wanted`.
    pub fn uncovered(wanted: &[Self], held: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let (mut held, mut gaps) = (Vec::from_iter(held), Vec::new());
        held.sort_unstable();
        for &(mut rest) in wanted {
            let of_stream = &held[held.partition_point(|part| part.stream < rest.stream)..];
            let end = (rest.stream, rest.last);
            for part in of_stream.iter().take_while(|part| (part.stream, part.first) <= end) {
                gaps.push(Self { last: part.first.saturating_sub(1), ..rest });
                rest.first = rest.first.max(part.last + 1);
            }
            gaps.push(rest);
        }
        gaps.retain(|gap| gap.count() > 0);
        gaps
    }

    /// Splits `ranges` into at most `shares` shares of equal size (the last may be smaller), in
    /// order.
    pub fn share_out(ranges: Vec<Self>, shares: u64) -> Vec<Vec<Self>> {
        let each = ranges.iter().map(Self::count).sum::<u64>().div_ceil(shares);
        let (mut all, mut room) = (Vec::new(), 0);
        for mut rest in ranges {
            while rest.count() > 0 {
                if room == 0 {
                    all.push(Vec::new());
                    room = each;
                }
                let part = Self { last: rest.first + rest.count().min(room) - 1, ..rest };
                (room, rest.first) = (room - part.count(), part.last + 1);
                all.last_mut().expect("one was just begun").push(part);
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(all: &[(u64, u64, u64)]) -> Vec<Range> {
        all.iter()
            .map(|&(stream, first, last)| Range { stream: StreamId(stream), first, last })
            .collect()
    }

    #[test]
    fn what_is_held_may_overlap_and_reach_beyond_what_is_wanted() {
        let wanted = ranges(&[(1, 5, 20), (2, 1, 3), (3, 4, 3)]);
        let held = ranges(&[(1, 9, 10), (1, 1, 6), (1, 8, 12), (1, 19, 30), (3, 1, 9)]);
        assert_eq!(
            Range::uncovered(&wanted, held.clone()),
            ranges(&[(1, 7, 7), (1, 13, 18), (2, 1, 3)])
        );
        assert_eq!(
            held.iter().map(|range| range.meets(&wanted)).collect::<Vec<_>>(),
            [true, true, true, true, false]
        );
    }

    #[test]
    fn shares_are_even_and_in_order() {
        let shares = Range::share_out(ranges(&[(1, 1, 5), (2, 9, 8), (3, 4, 5)]), 3);
        assert_eq!(
            shares,
            [ranges(&[(1, 1, 3)]), ranges(&[(1, 4, 5), (3, 4, 4)]), ranges(&[(3, 5, 5)])]
        );
    }
}
