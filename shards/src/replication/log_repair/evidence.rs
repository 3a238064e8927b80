//! What a replica with a damaged log may conclude from what its peers hold.
//!
//! An entry is the same wherever it has the same term and index, and so are all before it. So any
//! run on any node that shares a term with a log says something about that log.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_storage::Run;

use crate::replication::packet::Holdings;

/// An entry's term and index. They compare as Raft compares the ends of logs.
pub type Mark = (u64, u64);

/// What this replica and its peers reported in one round of log repair.
pub struct Evidence {
    pub node_id: u64,
    pub local: Holdings,
    pub peers: BTreeMap<u64, Holdings>,
    /// A term above any in which this replica can have acknowledged or voted, if one is known. The
    /// peers are asked to move on to it.
    pub fence: Option<u64>,
}

/// The entries of one log that follow a replica's last applied one.
#[derive(Debug, PartialEq, Eq)]
pub enum Chain {
    /// Their terms and indexes, in order.
    Known(Vec<Mark>),
    /// Nobody can tell which entry lies at this index. These follow it.
    Broken(u64, Vec<Mark>),
    /// It contradicts what is applied, so it can never commit.
    Superseded,
}

/// What to do about an entry that nobody who answered has intact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It was never committed; or every copy looks like a write that did not finish.
    Drop,
    /// It may have been acknowledged, and every copy is damaged.
    Certain,
    /// It may have been acknowledged, and a node that did not answer may have it.
    Await,
}

/// The sets of voters that may have committed something: the newest that anyone has applied, and
/// each that a log would bring. If the first set was replaced, any majority of it has the entry
/// that names its successor.
pub fn quorums<'a>(
    everyone: impl Iterator<Item = &'a Holdings> + Clone,
) -> BTreeSet<BTreeSet<u64>> {
    let furthest = everyone.clone().max_by_key(|holdings| holdings.applied);
    let later = everyone.flat_map(|holdings| holdings.voters.iter().skip(1));
    furthest
        .and_then(|holdings| holdings.voters.first())
        .into_iter()
        .chain(later)
        .cloned()
        .collect()
}

impl Evidence {
    fn everyone(&self) -> impl Iterator<Item = &Holdings> + Clone {
        self.peers.values().chain([&self.local])
    }

    fn runs(&self) -> impl Iterator<Item = &Run> {
        self.everyone().flat_map(|holdings| &holdings.runs)
    }

    /// Where each log that anyone knows of ends.
    pub fn ends(&self) -> BTreeSet<Mark> {
        self.runs().map(Run::end).collect()
    }

    /// The entries that anyone knows of at an index.
    pub fn marks_at(&self, index: u64) -> BTreeSet<Mark> {
        let reaching = self.runs().filter(|run| run.last >= index);
        reaching.map(|run| (run.terms.at(index), index)).filter(|(term, _)| *term != 0).collect()
    }

    /// Follows a log back from its `end` to the applied entry `base`.
    pub fn chain(&self, base: Mark, end: Mark) -> Chain {
        let (mut marks, (mut term, mut index)) = (Vec::new(), end);
        while index > base.1 {
            if term < base.0 {
                return Chain::Superseded;
            }
            let starts = self.runs().filter_map(|run| run.terms.first_of(term));
            let first = starts.fold(index, u64::min).max(base.1 + 1);
            marks.extend((first..=index).rev().map(|index| (term, index)));
            index = first - 1;
            let before = |run: &Run| {
                let is_same = run.last >= first && run.terms.at(first) == term;
                Some(run.terms.at(index)).filter(|before| is_same && *before != 0)
            };
            term = match self.runs().find_map(before) {
                Some(before) => before,
                // If they did not follow the applied entry, that was committed by an entry of a
                // later term, and no log that ends in these can win an election. So keeping them is
                // safe.
                None if index == base.1 || term == base.0 => base.0,
                None => return Chain::Broken(index, marks.into_iter().rev().collect()),
            };
        }
        marks.reverse();
        if marks.is_empty() || term == base.0 { Chain::Known(marks) } else { Chain::Superseded }
    }

    /// The peers that hold an entry, intact or not.
    pub fn holders(&self, (term, index): Mark) -> impl Iterator<Item = u64> {
        let holds = move |run: &Run| run.last >= index && run.terms.at(index) == term;
        self.peers.iter().filter(move |(_, peer)| peer.runs.iter().any(holds)).map(|(id, _)| *id)
    }

    /// The peer that has applied most, and how much.
    pub fn furthest(&self) -> Option<(u64, u64)> {
        self.peers.iter().map(|(id, peer)| (*id, peer.applied)).max_by_key(|(_, applied)| *applied)
    }

    /// Whether a peer can no longer help to commit what this replica once acknowledged.
    fn is_fenced(&self, peer: &Holdings) -> bool {
        self.fence.is_some_and(|fence| peer.term >= fence)
    }

    /// Whether every member answered, and none can still lead by a vote or an acknowledgement that
    /// this replica has lost. A peer that is repairing has restarted, and so does not lead.
    fn all_are_present(&self) -> bool {
        let is_present = |id: &u64| {
            self.peers.get(id).is_some_and(|peer| peer.is_repairing || self.is_fenced(peer))
        };
        let mut voters = quorums(self.everyone()).into_iter().flatten();
        self.fence.is_some() && voters.all(|id| id == self.node_id || is_present(&id))
    }

    /// Whether a majority of the members, each fenced and sure that it has forgotten no entry,
    /// satisfies `says`.
    fn majority_says(&self, says: impl Fn(&Holdings) -> bool) -> bool {
        let is_witness = |peer: &Holdings| !peer.forgetful && self.is_fenced(peer) && says(peer);
        quorums(self.everyone()).iter().all(|voters| {
            let answered = voters.iter().filter_map(|id| self.peers.get(id));
            answered.filter(|peer| is_witness(peer)).count() > voters.len() / 2
        })
    }

    /// Whether the answers show every entry that this replica can have helped to commit, if any
    /// trace of it is left.
    pub fn is_enough(&self) -> bool {
        self.all_are_present() || self.majority_says(|_| true)
    }

    /// Decides what to do about the missing entry at `index`, whose term may be unknown.
    pub fn loss(&self, term: Option<u64>, index: u64) -> Loss {
        let reaches = |(own_term, own_index): Mark| {
            own_index >= index && term.is_none_or(|term| own_term >= term)
        };
        // If another entry has replaced it, it was never committed either.
        let has_other =
            |run: &Run| term.is_some_and(|term| ![0, term].contains(&run.terms.at(index)));
        let never_had =
            |peer: &Holdings| peer.runs.iter().all(|run| !reaches(run.end()) || has_other(run));
        let was_written = self.everyone().any(|holdings| reaches(holdings.written));
        match (self.majority_says(never_had), self.all_are_present(), was_written) {
            (true, ..) | (_, true, false) => Loss::Drop,
            (_, true, true) => Loss::Certain,
            (_, false, _) => Loss::Await,
        }
    }

    /// Whether anyone is sure that an entry was once written whole.
    pub fn was_written(&self, mark: Mark) -> bool {
        self.everyone().any(|holdings| holdings.written >= mark)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(runs: &[&[Mark]]) -> Holdings {
        let run = |marks: &&[Mark]| {
            let mut run = Run { last: marks[marks.len() - 1].1, ..Run::default() };
            marks.iter().for_each(|&(term, index)| run.terms.push(index, term));
            run
        };
        Holdings { term: 9, runs: runs.iter().map(run).collect(), ..Holdings::default() }
    }

    fn evidence(voters: u64, local: Holdings, peers: Vec<Holdings>) -> Evidence {
        let local = Holdings { voters: vec![(1..=voters).collect()], ..local };
        Evidence { node_id: 1, local, peers: (2..).zip(peers).collect(), fence: Some(9) }
    }

    #[test]
    fn a_hole_is_bridged_by_its_term_or_by_a_peer() {
        let local = || holding(&[&[(1, 1), (1, 2)], &[(1, 4)], &[(3, 6)]]);
        let alone = evidence(3, local(), vec![]);
        assert_eq!(alone.chain((1, 1), (1, 4)), Chain::Known(vec![(1, 2), (1, 3), (1, 4)]));
        assert_eq!(alone.chain((1, 1), (3, 6)), Chain::Broken(5, vec![(3, 6)]));
        let helped = evidence(3, local(), vec![holding(&[&[(1, 3), (2, 4), (3, 5)]])]);
        assert_eq!(
            helped.chain((1, 2), (3, 6)),
            Chain::Known(vec![(1, 3), (2, 4), (3, 5), (3, 6)])
        );
        assert_eq!(helped.chain((2, 3), (1, 4)), Chain::Superseded);
    }

    #[test]
    fn an_entry_is_dropped_only_if_nobody_can_have_it() {
        let behind = || holding(&[&[(1, 4)]]);
        let torn = || Holdings { is_repairing: true, ..holding(&[&[(1, 4), (1, 5)]]) };
        let blank = || Holdings { forgetful: true, ..holding(&[]) };
        for (voters, peers, expected) in [
            (3, vec![behind()], Loss::Await),
            (3, vec![behind(), behind()], Loss::Drop),
            (3, vec![behind(), Holdings { term: 8, ..behind() }], Loss::Await),
            (3, vec![behind(), holding(&[&[(1, 4), (2, 5)]])], Loss::Drop),
            (
                3,
                vec![
                    behind(),
                    Holdings { voters: vec![(1..=3).collect(), (1..=4).collect()], ..behind() },
                ],
                Loss::Await,
            ),
            (
                3,
                vec![
                    behind(),
                    Holdings { applied: 4, voters: vec![(1..=5).collect()], ..behind() },
                ],
                Loss::Await,
            ),
            (3, vec![torn(), blank()], Loss::Drop),
            (3, vec![Holdings { written: (1, 5), ..torn() }, behind()], Loss::Certain),
            (5, vec![behind(), behind(), behind()], Loss::Drop),
            (5, vec![behind(), behind(), blank()], Loss::Await),
            (5, vec![behind(), behind(), torn()], Loss::Await),
        ] {
            let described = format!("{peers:?}");
            assert_eq!(evidence(voters, torn(), peers).loss(Some(1), 5), expected, "{described}");
        }
    }
}
