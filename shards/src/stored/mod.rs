//! Every byte that a node stores or sends to another, apart from messages and the log's own framing.
//!
//! A *level* is the set of bytes that nodes may use. What a level has is never changed: a later one
//! only adds variants, and parts at the end of a state. `golden` pins each level's bytes.

pub mod backup;
mod catalog;
pub(crate) mod entry;
#[cfg(test)]
mod golden;
pub(crate) mod hello;
mod later;
mod members;
pub mod peer;
mod shard;
pub(crate) mod stamp;
mod window;

use bytes::Bytes;
pub(crate) use mortarmq_storage::layout::decode;
use mortarmq_storage::record::{Record, records};
use mortarmq_storage::{Entry, Error, Log, layout};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::Level;

layout! { struct Level(u32) }

/// What an entry holds besides batches.
pub(crate) trait Control: Serialize + DeserializeOwned {
    /// The level that a log must be at before it may hold this.
    fn needs(&self) -> Level;

    /// Appends it to an entry of a log that is at `level`.
    fn append(&self, level: Level, out: &mut Vec<u8>) {
        assert!(self.needs() <= level, "a record of level {} at level {level}", self.needs());
        *out = layout::encode(self, std::mem::take(out));
    }
}

/// A record of an entry, decoded.
pub(crate) enum Decoded<T> {
    Batch(mortarmq_storage::record::Batch),
    Control(T),
}

/// The records of an entry. One that is not known is an error: to skip it would let replicas
/// differ.
pub(crate) fn decode_entry<'a, T: Control>(
    entry: &'a Entry,
    log: &'a Log,
) -> impl Iterator<Item = Result<Decoded<T>, Error>> + 'a {
    records(&entry.payload).map(|record| {
        let decoded = match record {
            Ok(Record::Batch(batch)) => Some(Decoded::Batch(batch)),
            Ok(Record::Control(record)) => decode(&record).map(Decoded::Control),
            Err(_) => None,
        };
        decoded.ok_or_else(|| unknown_record(entry, log))
    })
}

pub(crate) fn unknown_record(entry: &Entry, log: &Log) -> Error {
    Error::Unknown {
        path: log.disk().path(""),
        what: format!("a record, in entry {},", entry.index),
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    layout::encode(value, Vec::new()).into()
}

/// A state: what level 1 has of it, and then, from level 2, the level and `later`.
fn encode_state(first: &impl Serialize, level: Level, later: &impl Serialize) -> Bytes {
    match level {
        Level::FIRST => encode(first),
        _ => encode(&(first, level, later)),
    }
}

/// The reverse of [`encode_state`]. No bytes stand for the state before the first entry.
fn decode_state<First, Later>(bytes: &[u8]) -> Option<(First, Level, Later)>
where
    First: DeserializeOwned + Default,
    Later: DeserializeOwned + Default,
{
    let (first, rest) = match bytes {
        [] => (First::default(), bytes),
        _ => postcard::take_from_bytes(bytes).ok()?,
    };
    let (level, later) = if rest.is_empty() { Default::default() } else { decode(rest)? };
    (level <= Level::KNOWN).then_some((first, level, later))
}
