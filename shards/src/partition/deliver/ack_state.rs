//! What one group has done with one partition's messages.

use std::collections::BTreeMap;

use bytes::Bytes;
use mortarmq_storage::layout;
use roaring::RoaringTreemap;

use super::rules::{CommittedOffset, Tries};
use super::stored_leases::{LeaseChanges, StoredHolder, StoredLease, StoredOwner};
use crate::groups::messages::GenerationId;
use crate::partition::ranges::Ranges;

/// Which of a partition's messages a group has settled, and the retry state of the rest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AckState {
    /// The group passed over everything up to here when it was made.
    pub start: u64,
    /// Everything up to here is settled.
    pub floor: u64,
    /// What is settled above the floor.
    pub settled: Ranges,
    /// The retained messages that were given up for the group. Only `explain` reads this.
    pub dropped: RoaringTreemap,
    /// The retained messages that the group dead-lettered.
    pub dead_lettered: RoaringTreemap,
    /// The unsettled messages that have failed, or were in flight when a connection was lost.
    pub tries: BTreeMap<u64, Tries>,
    /// Why some of those last failed.
    pub details: BTreeMap<u64, Bytes>,
    /// In a Kafka group, the last commit.
    pub committed_offset: Option<CommittedOffset>,
    /// Whether the group is a dead-letter subscription, which passes over the dead letters that are
    /// not for it.
    pub is_dlq_subscription: bool,
    /// What it has passed over after its start. These count as settled for this group only.
    pub passed_over: Ranges,
    /// In a Kafka group, the latest generation that has committed.
    pub generation: Option<GenerationId>,
    /// The leases that have been written, by sequence, and the owner under which members got theirs.
    pub leases: BTreeMap<u64, StoredLease>,
    pub owner: Option<StoredOwner>,
    /// When each unsettled message was first taken from a queue, by the wall clock.
    pub first_taken_ms: BTreeMap<u64, u64>,
}

layout! {
    struct AckState {
        start: u64,
        floor: u64,
        settled: Ranges,
        dropped: RoaringTreemap,
        dead_lettered: RoaringTreemap,
        tries: BTreeMap<u64, Tries>,
        details: BTreeMap<u64, Bytes>,
        committed_offset: Option<CommittedOffset>,
        is_dlq_subscription: bool,
        passed_over: Ranges,
        generation: Option<GenerationId>,
        leases: BTreeMap<u64, StoredLease>,
        owner: Option<StoredOwner>,
        first_taken_ms: BTreeMap<u64, u64>,
    }
}

impl AckState {
    /// The messages from its start to its floor, except those that it has passed over.
    pub fn passed(&self) -> impl Iterator<Item = (u64, u64)> {
        self.passed_over.gaps(self.start + 1, self.floor)
    }

    /// The messages that the group itself has settled, above its floor too.
    pub fn handled(&self) -> impl Iterator<Item = (u64, u64)> {
        let above =
            self.settled.iter().flat_map(|(first, last)| self.passed_over.gaps(first, last));
        self.passed().chain(above)
    }

    pub fn passes_over(&self, sequence: u64) -> bool {
        sequence <= self.start || self.passed_over.contains(sequence)
    }

    #[inline]
    pub fn is_settled(&self, sequence: u64) -> bool {
        sequence <= self.floor || (!self.settled.is_empty() && self.settled.contains(sequence))
    }

    #[inline]
    pub fn settle(&mut self, first: u64, last: u64) {
        if first <= self.floor + 1 {
            self.floor = self.floor.max(last);
            if !self.settled.is_empty() {
                self.floor = self.settled.raise(self.floor);
            }
        } else {
            self.settled.insert(first, last);
        }
        if !self.tries.is_empty() {
            self.tries.extract_if(first..=last, |_, _| true).for_each(drop);
            self.details.extract_if(first..=last, |_, _| true).for_each(drop);
        }
        if !self.leases.is_empty() || !self.first_taken_ms.is_empty() {
            self.leases.extract_if(first..=last, |_, _| true).for_each(drop);
            self.first_taken_ms.extract_if(first..=last, |_, _| true).for_each(drop);
        }
    }

    pub fn change_leases(&mut self, LeaseChanges { owner, leases }: LeaseChanges) {
        if std::mem::replace(&mut self.owner, owner) != owner {
            self.leases.retain(|_, lease| matches!(lease.holder, StoredHolder::Handle { .. }));
        }
        for (sequence, lease) in leases {
            let Some(lease) = lease.filter(|_| !self.is_settled(sequence)) else {
                self.leases.remove(&sequence);
                continue;
            };
            if let StoredHolder::Handle { first_taken_ms, .. } = lease.holder {
                self.first_taken_ms.insert(sequence, first_taken_ms);
            }
            self.leases.insert(sequence, lease);
        }
    }

    /// Forgets how these messages were settled.
    pub fn forget_fates(&mut self, sequences: std::ops::RangeInclusive<u64>) {
        self.dropped.remove_range(sequences.clone());
        self.dead_lettered.remove_range(sequences);
    }

    /// Ends the message's lease too.
    pub fn record(&mut self, sequence: u64, tries: Tries) {
        self.leases.remove(&sequence);
        if !self.is_settled(sequence) {
            self.tries.insert(sequence, tries);
        }
    }

    /// Stores why a message failed. Call it after `record`.
    pub fn explain(&mut self, sequence: u64, detail: Bytes) {
        match detail.is_empty() || !self.tries.contains_key(&sequence) {
            true => self.details.remove(&sequence),
            false => self.details.insert(sequence, detail),
        };
    }

    pub fn tries(&self, sequence: u64) -> Tries {
        self.tries.get(&sequence).copied().unwrap_or_default()
    }

    /// The unsettled ranges within `first..=last`.
    pub fn unsettled(&self, first: u64, last: u64) -> impl Iterator<Item = (u64, u64)> {
        self.settled.gaps(first.max(self.floor + 1), last)
    }

    pub fn count_unsettled(&self, first: u64, last: u64) -> u64 {
        self.unsettled(first, last).map(|(first, last)| last - first + 1).sum()
    }
}
