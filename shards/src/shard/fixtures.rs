//! What the unit tests of a shard's parts start from: one topic of one partition, with one group.

use std::rc::Rc;
use std::task::{Context, Waker};

use bytes::Bytes;
use futures_lite::future::block_on;
use mortarmq_storage::disk::SimDisk;
use mortarmq_storage::record::{Batch, BatchHeader, PayloadWriter, Record, batches, records};
use mortarmq_storage::{Entry, HardState, Log, OnDamage, Options};

use super::leadership::Leadership;
use super::record::{Command, ControlRecord, CursorKey};
use super::state::ShardState;
use crate::cluster::Tier;
use crate::content::message::{Content, origins};
use crate::messages::internal::Envelope;
use crate::messages::{Event, ReplyTo, Subscriber, ToConnection};
use crate::model::{ConnectionId, GroupId, MemberId, Origin, PartitionId, TopicId};
use crate::partition::deliver::{CreditGrant, Start};
use crate::partition::publish::{Op, Outcome, Proposal, Publish, Requests};
use crate::replication::fixtures::at;
use crate::stored::decode;

pub const TOPIC: TopicId = TopicId(1);
pub const PARTITION: PartitionId = PartitionId(4096);
pub const CURSOR: CursorKey = CursorKey { partition: PARTITION, group: GroupId(1) };
pub const CONNECTION: ConnectionId = ConnectionId::new(0, 1);
pub const FROM: ReplyTo = ReplyTo { connection: CONNECTION, correlation_id: 0 };

pub fn commands() -> Vec<(u64, Command)> {
    let (topic, group, name) = (TOPIC, CURSOR.group, "billing".to_owned());
    vec![
        (1, Command::CreateTopic { topic, numbers: vec![0], total: 1 }),
        (2, Command::CreateGroup { topic, group, name, start: Start::Earliest }),
    ]
}

pub fn state() -> ShardState {
    let mut state = ShardState::default();
    for (serial, command) in commands() {
        state.apply(ControlRecord::Command(serial, command), &mut Vec::new());
    }
    state
}

pub fn serving() -> Leadership {
    let mut leadership = Leadership::default();
    leadership.tier = Tier::Healthy;
    leadership.lead();
    leadership.leader_epoch_committed();
    leadership
}

/// Applies an entry's payload.
pub fn commit(state: &mut ShardState, payload: &Bytes) {
    for record in records(payload) {
        match record.unwrap() {
            Record::Batch(batch) => _ = state.append(&batch, origins(&batch)),
            Record::Control(bytes) => _ = state.apply(decode(&bytes).unwrap(), &mut Vec::new()),
        }
    }
}

pub fn content(value: &[u8]) -> Vec<u8> {
    let mut stored = Vec::new();
    Content { value, ..Content::default() }.encode(&mut stored);
    stored
}

pub fn batch(first: u64, values: &[&[u8]]) -> Batch {
    batch_of(first, &values.iter().map(|value| content(value)).collect::<Vec<_>>())
}

pub fn batch_of(first: u64, contents: &[Vec<u8>]) -> Batch {
    let (stream, count) = (PARTITION.stream(), contents.len() as u32);
    let mut payload = PayloadWriter::default();
    payload.batch(BatchHeader { stream, first, count, appended_us: 0 }, |out| {
        for content in contents {
            Origin::default().encode(Origin::default(), out);
            out.extend(content);
        }
    });
    batches(&payload.finish()).next().unwrap().1
}

pub fn publishes(producer: u64, seqs: &[u64]) -> Requests {
    let content = content(b"v");
    let publish = |&seq| {
        let (origin, content_bytes) = (Origin { producer, seq }, content.len() as u32);
        Op::Publish(Publish { partition: PARTITION, origin, content_bytes })
    };
    let ops = seqs.iter().map(publish).collect();
    Requests { connection: CONNECTION, ops, contents: content.repeat(seqs.len()) }
}

pub fn subscriber(member: u64) -> Subscriber {
    Subscriber { member: MemberId(member), connection: CONNECTION }
}

pub fn credit_grant(member: u64, count: u32) -> CreditGrant {
    let Subscriber { member, connection } = subscriber(member);
    let (value_bytes, first_bytes, stored_bytes, idle) = (1 << 20, 1 << 20, 1 << 20, true);
    CreditGrant { connection, member, count, value_bytes, first_bytes, idle, stored_bytes }
}

pub fn to_connections(
    envelopes: impl Iterator<Item = Envelope>,
) -> impl Iterator<Item = ToConnection> {
    envelopes.filter_map(|envelope| match envelope {
        Envelope::Core(_, Event::Message(_, message)) => Some(message),
        _ => None,
    })
}

pub fn outcomes(envelopes: impl Iterator<Item = Envelope>) -> Vec<Outcome> {
    let outcomes = to_connections(envelopes).flat_map(|message| match message {
        ToConnection::Answers { outcomes, .. } => outcomes,
        _ => Vec::new(),
    });
    outcomes.collect()
}

pub fn empty_log() -> Log {
    log_on(&SimDisk::new(0))
}

pub fn log_on(disk: &SimDisk) -> Log {
    let on_damage = OnDamage::Refuse;
    let options =
        Options { segment_bytes: 1 << 20, salt: 1, on_damage, open_files: 8, read_only: false };
    block_on(Log::open(Rc::new(disk.clone()), options)).unwrap().0
}

/// Writes an entry, and has the log apply it.
pub fn append(log: &Log, index: u64, payload: Bytes) -> Entry {
    let entry = Entry { index, term: 1, payload };
    log.append(vec![entry.clone()], HardState::default());
    while log.poll_durable(&mut Context::from_waker(Waker::noop())).unwrap() == 0 {}
    log.apply(index);
    entry
}

/// A log with one producer's message from each of these times, which `state` applies.
pub fn log_of(state: &mut ShardState, times_ms: &[u64]) -> Log {
    let (log, mut proposal) = (empty_log(), Proposal::default());
    for (index, ms) in (1..).zip(times_ms) {
        let origin = Origin { producer: 7, seq: index };
        proposal.appender(PARTITION, state).unwrap().push(origin, &content(b"v"));
        commit(state, &append(&log, index, proposal.seal(at(*ms).unix_us)).payload);
    }
    log
}
