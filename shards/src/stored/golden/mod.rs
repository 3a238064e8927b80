//! Sample values, and their bytes in each format. Those of a format that is released must never
//! change.

mod current;
mod old;
mod states;

use bytes::Bytes;
use mortarmq_storage::Range;
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId, batches};
use raft::eraftpb::{Entry, Message, MessageType};

use super::superblock::Superblock;
use super::{decode, encode};
use crate::catalog::settings::TopicLimits;
use crate::catalog::{Catalog, Edit};
use crate::cluster::{Identity, Phase};
use crate::content::message::Content;
use crate::model::clock::Reading;
use crate::model::{GroupId, Origin, PartitionId, Route, ShardId, TopicId};
use crate::partition::deliver::{FailReason, GroupRules, Seek, Start, Tries};
use crate::replication::{Packet, PeerMessage, RaftMessage, Want};
use crate::shard::{Command, ControlRecord, CursorKey, ShardState};

const TOPIC: TopicId = TopicId(1);
const GROUP: GroupId = GroupId(2);
const CURSOR: CursorKey = CursorKey { partition: PartitionId(4096), group: GROUP };
const BOOTSTRAPPED: Phase =
    Phase::Bootstrapped(Identity { cluster_id: 700, shards: 300, spreads_leaders: false });
const READING: Reading = Reading { time_us: 1 << 50, ahead_us: -300 };

#[track_caller]
fn pins(bytes: &[u8], golden: &str) {
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, golden.split_whitespace().collect::<String>());
}

fn commands() -> Vec<Command> {
    let limits = TopicLimits {
        retention_ms: Some(1),
        max_age_ms: Some(2),
        max_bytes: Some(3),
        ..Default::default()
    };
    let (lease_ms, max_attempts, backoff_ms) = (Some(4), Some(300), Some(6));
    let rules = GroupRules {
        lease_ms,
        max_attempts,
        backoff_ms,
        ordered: true,
        paused: false,
        ..GroupRules::default()
    };
    let group =
        |group, start| Command::CreateGroup { topic: TOPIC, group, name: "g".into(), start };
    vec![
        Command::CreateTopic { topic: TOPIC, numbers: vec![0], total: 300 },
        Command::DeleteTopic(TopicId(7)),
        group(GROUP, Start::Earliest),
        group(GroupId(3), Start::Latest),
        Command::DeleteGroup(GroupId(3)),
        Command::Purge(TopicId(9)),
        Command::ConfigureTopic(TOPIC, limits),
        Command::ConfigureGroup(GROUP, rules),
        Command::Seek(GROUP, Seek(vec![(300, 5)])),
        Command::Salvage(TOPIC),
    ]
}

fn records() -> Vec<ControlRecord> {
    use FailReason::{Disconnect, Lease, Nack, Poison, Terminal};
    let tried = |(sequence, dead_letter)| {
        ControlRecord::Tried(
            CURSOR,
            sequence,
            Tries { attempts: 300, losses: 200, at_ms: 7, dead_letter },
        )
    };
    let failures = [None, Some(Nack), Some(Terminal), Some(Poison), Some(Lease), Some(Disconnect)];
    let mut records = vec![
        ControlRecord::LeaderEpoch(300),
        ControlRecord::Acked(CURSOR, vec![(1, 2), (9, 1)]),
        ControlRecord::DeadLettered(CURSOR, 12),
        ControlRecord::Discarded(CURSOR, 14),
        ControlRecord::Expire(CURSOR.partition, 1),
        ControlRecord::Trim(CURSOR.partition, 2),
        ControlRecord::Abandon(CURSOR.partition.stream(), 16, 17),
        ControlRecord::ForgetWindows(5),
        ControlRecord::Redriven { letter: 6, cursor: CURSOR, sequence: 19 },
    ];
    records.extend((20..).zip(failures).map(tried));
    records
}

fn batch() -> Bytes {
    let (mut payload, mut previous) = (PayloadWriter::default(), Origin::default());
    let header = BatchHeader { stream: StreamId(4096), first: 28, count: 3, appended_us: 9000 };
    payload.batch(header, |out| {
        for (producer, seq, key) in [(7, 300, "k"), (7, 303, ""), (0, 0, "")] {
            let origin = Origin { producer, seq };
            origin.encode(std::mem::replace(&mut previous, origin), out);
            Content::new(key.as_bytes(), key.as_bytes(), b"v").encode(out);
        }
    });
    payload.finish()
}

/// It has one partition with a producer, and so one order in which its maps can be written.
fn state() -> ShardState {
    let mut state = ShardState::default();
    let ordered =
        (1..).zip(commands()).map(|(serial, command)| ControlRecord::Command(serial, command));
    ordered.for_each(|record| _ = state.apply(record, &mut Vec::new()));
    batches(&batch())
        .for_each(|(_, batch)| _ = state.append(&batch, crate::content::message::origins(&batch)));
    records().into_iter().for_each(|record| _ = state.apply(record, &mut Vec::new()));
    state
}

fn edits() -> Vec<Edit> {
    let route =
        Route { topic: TOPIC, wire_id: 301, name: "t".into(), shards: [ShardId(200)].into() };
    let queue = commands().into_iter().skip(2).map(|command| Edit::Command(TOPIC, command));
    let applied = Edit::Applied(vec![(ShardId(200), 7)]);
    [Edit::Create { route, epoch: 5 }].into_iter().chain(queue).chain([applied]).collect()
}

fn catalog() -> Catalog {
    let mut catalog = Catalog::default();
    edits().into_iter().for_each(|edit| catalog.edit(edit));
    catalog
}

fn packets() -> Vec<Packet> {
    use MessageType::*;
    let raft = |msg_type| {
        let entries = vec![Entry { term: 8, data: "e".into(), ..Entry::new() }].into();
        let (term, log_term, index, commit, commit_term, reject_hint) = (1, 2, 3, 4, 5, 6);
        let plain =
            Message { msg_type, term, log_term, index, commit, commit_term, ..Message::new() };
        RaftMessage::pack(
            Message { reject: true, reject_hint, context: "c".into(), entries, ..plain },
            Some(9),
        )
    };
    let kinds = [
        MsgAppend,
        MsgAppendResponse,
        MsgRequestVote,
        MsgRequestVoteResponse,
        MsgHeartbeat,
        MsgHeartbeatResponse,
        MsgTimeoutNow,
        MsgRequestPreVote,
        MsgRequestPreVoteResponse,
    ];
    let (stream, first, last) = (StreamId(4096), 4, 5);
    let others = [
        PeerMessage::Rejoin { nonce: 300 },
        PeerMessage::Admit { nonce: 1, term: 2, index: 3 },
        PeerMessage::Offer {
            term: 1,
            head: crate::replication::PinnedHead {
                index: 2,
                index_term: 3,
                ranges: vec![Range { stream, first, last }],
                message_bytes: 6,
                state_bytes: 7,
            },
        },
        PeerMessage::Fetch { serial: 1, want: Want::Batches { offer: Some(2), stream, from: 3 } },
        PeerMessage::Fetched { serial: 1, lost: Some(2) },
    ];
    let others = others.map(Packet::from);
    kinds.into_iter().filter_map(raft).chain(others).collect()
}

fn frames(packets: &[Packet]) -> Vec<u8> {
    packets.iter().flat_map(|packet| [packet.head(), packet.blobs.concat()].concat()).collect()
}

#[test]
fn everything_is_read_as_it_was_written() {
    assert_eq!(decode(&encode(&commands())), Some(commands()));
    assert_eq!(decode(&encode(&records())), Some(records()));
    assert_eq!(ShardState::decode(&state().encode()), Some(state()));
    assert_eq!(Catalog::decode(&catalog().encode()), Some(catalog()));
    for packet in packets() {
        let frame = frames(std::slice::from_ref(&packet));
        assert_eq!(Packet::decode(Bytes::from(frame).slice(4..)), Ok(packet));
    }
}

#[test]
fn an_unknown_variant_field_or_format_is_refused() {
    assert_eq!(decode::<ControlRecord>(&[99, 0]), None);
    assert_eq!(
        decode::<ControlRecord>(&[&encode(&ControlRecord::LeaderEpoch(1))[..], &[0]].concat()),
        None
    );
    let mut newer = state().encode().to_vec();
    newer[2] += 1;
    assert_eq!(ShardState::decode(&newer), None);
    assert_eq!(Catalog::decode(&[&catalog().encode()[..], &[0]].concat()), None);
    let superblock = Superblock { format: 99, ..Superblock::new(2, vec![2], BOOTSTRAPPED) };
    assert_eq!(Superblock::decode(superblock.encode().as_bytes()), Err(99));
}
