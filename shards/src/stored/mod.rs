//! What all stored bytes have in common. A type's own layout stands beside the type, or in the
//! `stored.rs` of its folder.
//!
//! Only the newest format is written. `old` reads what earlier ones wrote, and `golden` pins the
//! bytes of each. A record that a release has stored keeps its number, its fields and its effect,
//! since replicas replay such records from different checkpoints. To change one, give the new
//! record a new number.

#[cfg(test)]
mod golden;
pub(crate) mod old;
pub mod superblock;

use bytes::Bytes;
pub(crate) use mortarmq_storage::layout::decode;
use mortarmq_storage::record::{Record, records};
use mortarmq_storage::{Entry, Error, FORMAT, Log, layout};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Starts a state, and is followed by its format. It is a zero in two bytes, which postcard never
/// writes, so no state of format 1 or 2 starts like this.
const STATE_MARK: [u8; 2] = [0x80, 0];

/// The records of an entry. One that is not known is an error: to skip it would let replicas
/// differ.
pub(crate) fn decode_entry<'a, T: DeserializeOwned>(
    entry: &'a Entry,
    log: &'a Log,
) -> impl Iterator<Item = Result<Record<T>, Error>> + 'a {
    records(&entry.payload).map(|record| {
        let decoded = match record {
            Some(Record::Batch(batch)) => Some(Record::Batch(batch)),
            Some(Record::Control(record)) => decode(&record).map(Record::Control),
            None => None,
        };
        decoded.ok_or_else(|| unknown_record(entry, log))
    })
}

pub(crate) fn unknown_record(entry: &Entry, log: &Log) -> Error {
    let what = format!("a record, in entry {},", entry.index);
    Error::Unknown { path: log.disk().path(""), what }
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    layout::encode(value, Vec::new()).into()
}

pub(crate) fn encode_state(state: &impl Serialize) -> Bytes {
    layout::encode(&(FORMAT, state), STATE_MARK.to_vec()).into()
}

/// The reverse of [`encode_state`]. No bytes stand for the state before the first entry.
pub(crate) fn decode_state<State: DeserializeOwned + Default>(
    bytes: &[u8],
    read_old: fn(&[u8]) -> Option<State>,
) -> Option<State> {
    match bytes.strip_prefix(&STATE_MARK) {
        Some(rest) => match decode(rest)? {
            (FORMAT, state) => Some(state),
            _ => None,
        },
        None if bytes.is_empty() => Some(State::default()),
        None => read_old(bytes),
    }
}
