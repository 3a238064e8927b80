//! What a leader assumes about a partition until its messages commit.

use crate::model::Origin;

/// The uncommitted end of a partition.
#[derive(Debug)]
pub struct PendingState {
    /// The last sequence given out.
    last: u64,
    /// The highest seq of the producer that wrote last, kept out of the map to save a lookup.
    latest: Origin,
    /// The highest seqs of other producers, where they are not committed.
    others: foldhash::HashMap<u64, u64>,
}

impl PendingState {
    pub fn after(last: u64) -> Self {
        Self { last, latest: Origin::default(), others: Default::default() }
    }

    pub fn last(&self) -> u64 {
        self.last
    }

    /// Gives a message its sequence.
    #[inline]
    pub fn push(&mut self, origin: Origin) -> u64 {
        if origin.producer != 0 {
            self.raise(origin);
        }
        self.last += 1;
        self.last
    }

    /// Gives several messages their sequences, and returns the first.
    pub fn push_many(&mut self, count: u32) -> u64 {
        self.last += u64::from(count);
        self.last + 1 - u64::from(count)
    }

    /// A producer's highest seq: an uncommitted one, or else the `committed` one.
    #[inline]
    pub fn highest(
        &mut self,
        producer: u64,
        committed: impl FnOnce() -> Option<u64>,
    ) -> Option<u64> {
        if self.latest.producer != producer {
            let seq = self.others.get(&producer).copied().or_else(committed)?;
            self.raise(Origin { producer, seq });
        }
        Some(self.latest.seq)
    }

    #[inline]
    pub fn raise(&mut self, origin: Origin) {
        let before = std::mem::replace(&mut self.latest, origin);
        if before.producer != origin.producer && before.producer != 0 {
            self.others.insert(before.producer, before.seq);
        }
    }

    /// Whether all its producers' seqs are known to be committed.
    pub fn has_no_producers(&self) -> bool {
        self.latest.producer == 0 && self.others.is_empty()
    }

    /// Forgets the producers whose highest seq is `committed` now.
    pub fn prune(&mut self, committed: impl Fn(u64) -> Option<u64>) {
        self.others.retain(|producer, seq| committed(*producer) != Some(*seq));
        if committed(self.latest.producer) == Some(self.latest.seq) {
            self.others.remove(&std::mem::take(&mut self.latest).producer);
        }
    }
}
