//! The bytes of the member list, and of the entry that changes a Raft group's configuration.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use mortarmq_storage::layout;
use mortarmq_storage::record::{PayloadWriter, Record, records};

use super::decode;
use crate::model::{
    Configuration, Member, MemberPhase, Members, ReplicaAssignment, ReplicaAssignments, Scale,
};

/// The number of `Configuration` among a shard's control records and among the catalog's edits
/// alike, so that a replica can recognise it in either log.
const CONFIGURATION: u8 = 64;

layout! {
    struct Members {
        revision: u64,
        nodes: BTreeMap<u64, Member>,
        removed: BTreeSet<u64>,
        scale: Scale,
        shards: u16,
        planned: Vec<BTreeSet<u64>>,
        assignments: ReplicaAssignments as Option<ReplicaAssignments>,
    }
}
layout! { struct Scale { replicas: Option<u8>, spreads_leaders: bool, shards: u16, move_rate: Option<u64> } }
layout! { struct ReplicaAssignments { catalog: ReplicaAssignment, shards: Vec<ReplicaAssignment> } }
layout! {
    struct ReplicaAssignment { revision: u64, phases: BTreeMap<u64, MemberPhase>, retired: BTreeSet<u64>, leader: Option<u64> }
}
layout! {
    struct Member {
        peer: Option<String>,
        client: String,
        zone: Option<String>,
        phase: MemberPhase,
        former: Vec<String>,
    }
}
layout! { enum MemberPhase { 0 => Joining, 1 => Active, 2 => Leaving } }
layout! { struct Configuration { revision: u64, voters: BTreeSet<u64>, learners: BTreeSet<u64> } }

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
        payload.control(|out| *out = layout::encode(&(CONFIGURATION, self), std::mem::take(out)));
        payload.finish()
    }

    /// The configuration that an entry switches to, if it is a configuration change.
    pub fn of(payload: &Bytes) -> Option<Self> {
        let Record::Control(record) = records(payload).next()?.ok()? else { return None };
        decode(record.strip_prefix(&[CONFIGURATION])?)
    }
}
