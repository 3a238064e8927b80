//! An entry as raft-rs takes it, and as it is stored and sent.
//!
//! Only the payload is stored. An entry that holds a configuration is a conf change to raft-rs,
//! which expects its own encoding in such an entry's data, so the payload goes in the context
//! instead.

use mortarmq_storage::Entry;
use raft::eraftpb::{self, EntryType};

use super::voters::Configuration;

pub(crate) fn to_raft(Entry { index, term, payload }: Entry) -> eraftpb::Entry {
    let blank = eraftpb::Entry { index, term, ..Default::default() };
    match Configuration::of(&payload) {
        Some(_) => {
            eraftpb::Entry { entry_type: EntryType::EntryConfChange, context: payload, ..blank }
        }
        None => eraftpb::Entry { data: payload, ..blank },
    }
}

pub(crate) fn from_raft(entry: eraftpb::Entry) -> Entry {
    let payload =
        if entry.entry_type == EntryType::EntryNormal { entry.data } else { entry.context };
    Entry { index: entry.index, term: entry.term, payload }
}
