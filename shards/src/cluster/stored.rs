//! The bytes of the member list, and of the entry that changes a Raft group's configuration.

use bytes::Bytes;
use mortarmq_storage::record::{PayloadWriter, Record, records};

use super::scale::ReplicaAssignments;
use crate::replication::Configuration;
use crate::stored::decode;

/// The number of `Configuration` among a shard's control records and among the catalog's edits
/// alike, so that a replica can recognise it in either log.
const CONFIGURATION: u8 = 64;

/// Format 2 stored none while every member held everything under a single leader.
impl From<Option<Self>> for ReplicaAssignments {
    fn from(stored: Option<Self>) -> Self {
        stored.unwrap_or_default()
    }
}

impl Configuration {
    /// The payload of the entry that switches to this configuration.
    pub fn payload(&self) -> Bytes {
        let mut payload = PayloadWriter::default();
        payload.control(&(CONFIGURATION, self));
        payload.finish()
    }

    /// The configuration that an entry switches to, if it is a configuration change.
    pub fn of(payload: &Bytes) -> Option<Self> {
        let Record::Control(record) = records(payload).next()?? else { return None };
        decode(record.strip_prefix(&[CONFIGURATION])?)
    }
}
