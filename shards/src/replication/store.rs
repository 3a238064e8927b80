//! The log as raft-rs reads it: recent entries from memory, older ones after a fetch from disk.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};

use mortarmq_storage::{Entry, Log, Run, Terms};
use raft::eraftpb::{self, EntryType, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::voters::Configuration;

pub(super) struct Store {
    log: Log,
    initial: RaftState,
    pub terms: Terms,
    last: u64,
    /// The entries up to `last`: all that are not applied, and some that followers still need.
    recent: VecDeque<Entry>,
    pub recent_bytes: u64,
    /// The result of a fetch, while Raft is given the chance to use it.
    pub fetched: Vec<Entry>,
    /// Where Raft wanted to read from disk.
    pub wanted: RefCell<BTreeSet<u64>>,
    /// The followers for which Raft wanted a snapshot.
    pub stranded: RefCell<BTreeSet<u64>>,
}

fn weight(entry: &Entry) -> u64 {
    entry.payload.len() as u64 + 128
}

impl Store {
    pub fn new(log: Log, initial: RaftState, terms: Terms, applied: u64) -> Self {
        Self {
            log,
            initial,
            terms,
            last: applied,
            recent: VecDeque::new(),
            recent_bytes: 0,
            fetched: Vec::new(),
            wanted: RefCell::default(),
            stranded: RefCell::default(),
        }
    }

    /// Adds an entry, which supersedes those at or above its index.
    pub fn push(&mut self, entry: Entry) {
        while let Some(old) = self.recent.pop_back_if(|old| old.index >= entry.index) {
            self.recent_bytes -= weight(&old);
        }
        self.terms.push(entry.index, entry.term);
        self.last = entry.index;
        self.recent_bytes += weight(&entry);
        self.recent.push_back(entry);
    }

    /// The terms of all its entries.
    pub fn run(&self) -> Run {
        Run { terms: self.terms.clone(), last: self.last }
    }

    /// An entry, if it is in memory.
    pub fn recent(&self, index: u64) -> Option<&Entry> {
        self.recent.get(index.checked_sub(self.recent.front()?.index)? as usize)
    }

    /// Drops applied entries that every follower has, and more until the rest fit the budget.
    pub fn release(&mut self, applied: u64, replicated: u64, budget_bytes: u64) {
        while let Some(old) = self.recent.pop_front_if(|old| {
            old.index <= applied && (old.index <= replicated || self.recent_bytes > budget_bytes)
        }) {
            self.recent_bytes -= weight(&old);
        }
    }
}

impl raft::Storage for Store {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<eraftpb::Entry>> {
        let first_recent = self.last + 1 - self.recent.len() as u64;
        let max_bytes = max_size.into().unwrap_or(u64::MAX);
        if low >= first_recent {
            let recent = self.recent.range((low - first_recent) as usize..);
            return Ok(convert(recent, high, max_bytes));
        }
        if let Ok(at) = self.fetched.binary_search_by_key(&low, |entry| entry.index) {
            return Ok(convert(self.fetched[at..].iter(), high, max_bytes));
        }
        assert!(context.can_async(), "entry {low} is not applied, yet has left memory");
        self.wanted.borrow_mut().insert(low);
        Err(StorageError::LogTemporarilyUnavailable.into())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        Ok(self.terms.at(index))
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.log.first_index())
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last)
    }

    /// A snapshot is too large for one message, so the replica sends it on its own.
    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        self.stranded.borrow_mut().insert(to);
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}

fn convert<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    high: u64,
    max_bytes: u64,
) -> Vec<eraftpb::Entry> {
    let mut total = 0;
    let wanted = entries.take_while(|entry| {
        let first = total == 0;
        total += weight(entry);
        entry.index < high && (first || total <= max_bytes)
    });
    wanted.cloned().map(to_raft).collect()
}

/// An entry that holds a configuration is a conf change to raft-rs, which expects its own encoding
/// in such an entry's data. So that payload goes in the context instead.
pub(super) fn to_raft(Entry { index, term, payload }: Entry) -> eraftpb::Entry {
    let blank = eraftpb::Entry { index, term, ..Default::default() };
    match Configuration::of(&payload) {
        Some(_) => {
            eraftpb::Entry { entry_type: EntryType::EntryConfChange, context: payload, ..blank }
        }
        None => eraftpb::Entry { data: payload, ..blank },
    }
}

pub(super) fn from_raft(entry: eraftpb::Entry) -> Entry {
    let payload =
        if entry.entry_type == EntryType::EntryNormal { entry.data } else { entry.context };
    Entry { index: entry.index, term: entry.term, payload }
}
