//! The catalog as the state machine of its Raft group.

use bytes::Bytes;
use mortarmq_storage::{Entry, Error, Log, Range};

use crate::model::Level;
use crate::replica::Machine;
use crate::state::catalog::Catalog;
use crate::stored::{Decoded, decode_entry, unknown_record};

impl Machine for Catalog {
    fn apply(&mut self, entry: &Entry, log: &Log, _: bool) -> Result<(), Error> {
        for record in decode_entry(entry, log) {
            match record? {
                Decoded::Control(edit) => self.edit(edit),
                Decoded::Batch(_) => return Err(unknown_record(entry, log)),
            }
        }
        Ok(())
    }

    fn save(&self) -> Bytes {
        self.encode()
    }

    fn restore(&mut self, state: &[u8]) -> Option<()> {
        let before = std::mem::replace(self, Self::decode(state)?);
        let gone =
            before.topics.into_keys().filter(|id| !id.is_dlq() && !self.topics.contains_key(id));
        self.deleted = before.deleted.into_iter().chain(gone).collect();
        Some(())
    }

    fn level(&self) -> Level {
        self.level
    }

    fn misses(&self, _: &Range) -> bool {
        false
    }
}
