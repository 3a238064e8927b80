//! What is left of a log that is damaged after its checkpoint, and how its pieces fit together.

use itertools::Itertools;

use crate::format::commit::{Place, entry_crc, stored_bytes};
use crate::{Entry, Run};

/// A stretch of a log.
#[derive(Debug)]
pub(crate) enum Scrap {
    /// An entry, with its offset.
    Entry(u64, Entry),
    Failed(BadEntry),
    /// Any number of lost entries.
    Gap,
}

/// Bytes where an entry starts, but fails its check. They can still identify its intact copy on a
/// peer.
#[derive(Debug)]
pub(crate) struct BadEntry {
    pub place: Place,
    /// How far they reach.
    pub bytes: u64,
    pub crc: u32,
    /// What they say, which is right if only the CRC is damaged.
    pub claimed: Option<Entry>,
}

/// What can still be read of a log that is damaged after its checkpoint.
#[derive(Debug, Default)]
pub struct Remains {
    /// The entries up to the checkpoint.
    pub(crate) base: Run,
    /// In the order written.
    pub(crate) scraps: Vec<Scrap>,
    /// The term and index of the last entry that is known to have been written whole.
    pub written: (u64, u64),
    /// Whether a later term or vote may be lost.
    pub hard_state_lost: bool,
}

impl Remains {
    /// Every entry that could be identified, in the order written. Some have damaged batches.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.scraps.iter().filter_map(|scrap| match scrap {
            Scrap::Entry(_, entry) => Some(entry),
            Scrap::Failed(_) | Scrap::Gap => None,
        })
    }

    /// The unbroken runs of entries, in the order written.
    pub fn runs(&self) -> Vec<Run> {
        let (mut runs, mut is_broken) = (vec![self.base.clone()], false);
        for scrap in &self.scraps {
            let Scrap::Entry(_, Entry { index, term, .. }) = *scrap else {
                is_broken = true;
                continue;
            };
            let follows =
                |run: &Run| index <= run.last + 1 && (index == 1 || run.terms.at(index - 1) != 0);
            // An entry below the checkpoint may be one that a snapshot has replaced.
            let is_old = index <= self.base.last && runs.len() == 1;
            if std::mem::take(&mut is_broken) || is_old || !runs.last().is_some_and(follows) {
                runs.push(Run::default());
            }
            if let Some(run) = runs.last_mut() {
                run.terms.push(index, term);
                run.last = index;
            }
        }
        runs
    }

    /// Whether entries may be lost after the last run. One that is older than another may be a
    /// stray, which hides where the log ends.
    pub fn is_open_ended(&self) -> bool {
        let ends: Vec<_> = self.runs().iter().map(Run::end).collect();
        self.hard_state_lost
            || matches!(self.scraps.last(), Some(Scrap::Failed(_) | Scrap::Gap))
            || ends.last() != ends.iter().max()
    }

    /// The indexes that the entries which fail their check may have.
    pub fn suspects(&self) -> Vec<u64> {
        let index = |at: usize| match self.scraps.get(at) {
            Some(Scrap::Entry(_, entry)) => Some(entry.index),
            Some(Scrap::Failed(failed)) => failed.claimed.as_ref().map(|entry| entry.index),
            Some(Scrap::Gap) | None => None,
        };
        let failed =
            (0..self.scraps.len()).filter(|at| matches!(self.scraps[*at], Scrap::Failed(_)));
        let guesses = failed.flat_map(|at| {
            let before = at.checked_sub(1).map_or(Some(self.base.last), index);
            let after = index(at + 1).map(|index| index.saturating_sub(1));
            [index(at), before.map(|index| index + 1), after]
        });
        guesses.flatten().sorted().dedup().collect()
    }

    /// Replaces a failed entry with `entry`, if that is its intact copy.
    pub fn identify(&mut self, entry: &Entry) {
        let found = self.scraps.iter().enumerate().find_map(|(at, scrap)| match scrap {
            Scrap::Failed(failed)
                if failed.crc == entry_crc(entry, failed.place)
                    || failed.claimed.as_ref() == Some(entry) =>
            {
                Some((at, failed.place, failed.place.offset + failed.bytes))
            }
            _ => None,
        });
        let Some((at, place, mut reach)) = found else { return };
        let end = place.offset + stored_bytes(entry) as u64;
        // A damaged length makes the entry seem to end early or late.
        while let Some(Scrap::Failed(next)) = self.scraps.get(at + 1)
            && reach < end
        {
            reach += next.bytes;
            self.scraps.remove(at + 1);
        }
        let gap = (reach != end).then_some(Scrap::Gap);
        self.scraps
            .splice(at..=at, [Scrap::Entry(place.offset, entry.clone())].into_iter().chain(gap));
    }
}
