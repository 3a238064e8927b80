//! An entry as raft-rs takes it, and as it is stored and sent.
//!
//! Only the payload is stored. One that holds seats is a configuration change to raft-rs, which wants
//! bytes of its own as such an entry's data, so there the payload rides in the context.

use mortarmq_storage::Entry;
use raft::eraftpb::{self, EntryType};

use crate::model::Configuration;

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
