//! What a replica needs of the state that it replicates.

use bytes::Bytes;
use mortarmq_storage::{Entry, Error, Log, Range, Recovered, Result};

use super::voters::Configuration;

pub trait Machine {
    /// Applies a committed entry. `suspect` says that its batches' checksums have to be verified.
    fn apply(&mut self, entry: &Entry, log: &Log, suspect: bool) -> Result<()>;
    /// The state after the entries applied so far.
    fn save(&self) -> Bytes;
    /// Replaces the state, unless it is one that this release does not know. An empty slice is the
    /// state before the first entry.
    fn restore(&mut self, state: &[u8]) -> Option<()>;
    /// The Raft configuration from the last applied entry that changed it, if any.
    fn configuration(&self) -> Option<&Configuration>;
    /// Whether the state still needs some of these items, so that their loss matters.
    fn misses(&self, range: &Range) -> bool;
}

pub fn restore(machine: &mut impl Machine, state: &[u8], log: &Log) -> Result<()> {
    machine.restore(state).ok_or_else(|| unknown_state(log))
}

pub fn unknown_state(log: &Log) -> Error {
    Error::Unknown { path: log.disk().path(""), what: "a state".to_owned() }
}

/// Restores a checkpoint, and applies every entry after it, committed or not.
pub fn replay(machine: &mut impl Machine, recovered: &Recovered, log: &Log) -> Result<()> {
    restore(machine, &recovered.state, log)?;
    for entry in &recovered.entries {
        log.apply(entry.index);
        machine.apply(entry, log, true)?;
    }
    Ok(())
}
