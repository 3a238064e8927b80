//! The bytes of each level. Those of level 1 are what the first release wrote for the same values.
//! Those of a level that is released must never change.

use bytes::Bytes;
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId, batches};
use mortarmq_storage::{Range, Run};
use raft::eraftpb::{Entry, Message, MessageType};

use super::backup::{Image, LogImage, Manifest, Part, Stretch};
use super::envelope::Envelope;
use super::hello::{Hello, Lineage, Process, Release};
use super::peer::{Holdings, Lent, Packet, PeerMessage, Progress, RaftMessage, Remark, Room, Want};
use super::sparse::{SparseWriter, Survivor};
use super::sqs::Annex;
use super::stamp::{Fate, LaterStamp, Stamp};
use super::{decode, encode};
use crate::mail::DedupId;
use crate::model::bootstrap::{Identity, Phase};
use crate::model::clock::Reading;
use crate::model::{
    Bookmark, Cleanup, Digest, Failure, GroupId, GroupName, GroupRules, Lags, Lead, Level, Member,
    MemberPhase, Members, Origin, PartitionId, Place, Reason, Route, Scale, Seats, Seek, ShardId,
    Start, Tier, TopicId, TopicLimits, WhenFull,
};
use crate::state::catalog::{Catalog, Edit};
use crate::state::{
    Bucket, Command, ControlRecord, LaneKey, Layer, Series, ShardState, Slot, Step, Tries,
};
use crate::stored::message::Content;

const TOPIC: TopicId = TopicId(1);
const GROUP: GroupId = GroupId(2);
const LANE: LaneKey = LaneKey { partition: PartitionId(4096), group: GROUP };
const BOOTSTRAPPED: Phase = Phase::Bootstrapped(Identity { cluster_id: 700, shards: 300 });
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
    use Failure::{Disconnect, Lease, Nack, Poison, Terminal};
    let tried = |(sequence, dead_letter)| {
        ControlRecord::Tried(
            LANE,
            sequence,
            Tries { attempts: 300, losses: 200, at_ms: 7, dead_letter },
        )
    };
    let failures = [None, Some(Nack), Some(Terminal), Some(Poison), Some(Lease), Some(Disconnect)];
    let mut records = vec![
        ControlRecord::Era(300),
        ControlRecord::Acked(LANE, vec![(1, 2), (9, 1)]),
        ControlRecord::DeadLettered(LANE, 12),
        ControlRecord::Discarded(LANE, 14),
        ControlRecord::Expire(LANE.partition, 1),
        ControlRecord::Trim(LANE.partition, 2),
        ControlRecord::Abandon(LANE.partition, 16, 17),
        ControlRecord::ForgetProducers(5),
        ControlRecord::Redriven { letter: 6, lane: LANE, sequence: 19 },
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
    batches(&batch()).for_each(|(_, batch)| state.append(&batch, super::message::origins(&batch)));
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
        RaftMessage::pack(Message {
            reject: true,
            reject_hint,
            context: "c".into(),
            entries,
            ..plain
        })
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
    let reasons = [Reason::StorageFull, Reason::ShardStalled, Reason::NoQuorum, Reason::Starting];
    let tiers = [Tier::Healthy, Tier::Soft].into_iter().chain(reasons.map(Tier::ReadOnly));
    let (stream, first, last) = (StreamId(4096), 4, 5);
    let others = [
        PeerMessage::Rejoin { nonce: 300 },
        PeerMessage::Admit { nonce: 1, term: 2, index: 3 },
        PeerMessage::Offer {
            term: 1,
            index: 2,
            index_term: 3,
            ranges: vec![Range { stream, first, last }],
        },
        PeerMessage::Fetch { serial: 1, offer: Some(2), stream, from: 3 },
        PeerMessage::Fetched { serial: 1, lost: Some(2) },
        PeerMessage::Room(Room { headroom_bytes: -300, early_trim_bytes: 2, reclaiming: true }),
    ];
    let others = others.into_iter().chain(tiers.map(PeerMessage::Tier)).map(Packet::from);
    kinds.into_iter().filter_map(raft).chain(others).collect()
}

fn frames(packets: &[Packet]) -> Vec<u8> {
    packets.iter().flat_map(|packet| [packet.head(), packet.blobs.concat()].concat()).collect()
}

#[test]
fn level_1_is_as_it_was() {
    pins(
        &encode(&commands()),
        "0a00010100ac0201070201020167000201030167010303040905010101010201030602010401ac0201060100
         070201ac02050801",
    );
    pins(
        &encode(&records()),
        "0f00ac02028020020201020901048020020c058020020e0780200106802002088020101109050a0680200213
         0380200214ac02c807000380200215ac02c80701000380200216ac02c80701010380200217ac02c807010203
         80200218ac02c80701030380200219ac02c8070104",
    );
    pins(
        &batch(),
        "02300000002999741d80201c032823000000000000000700000000000000ac0207016b016b76040476000000
         000000000000000476",
    );
    pins(
        &state().encode(),
        "ac020a02010100ac02010101020103020100ac020000000102016701010401ac02010601000280201e02031e
         0300003501010701ac021c0301020200090102000304090a0c0c0e0e1011220100000000000000000000003a
         3000000100000000000200100000000e00100011001e0100000000000000000000003a300000010000000000
         0000100000000c000614ac02c8070015ac02c807010016ac02c807010117ac02c807010218ac02c807010319
         ac02c80701041e0100000000000000000000003a3000000100000000000000100000000c0022010000000000
         0000000000003a3000000100000000000200100000000e00100011000001101101021e010000000000000000
         0000003a30000001000000000000001000000013000800000000000000008040000000000000000000000008
         00000000000000000800000000000000000000001e0100000000000000000000003a30000001000000000000
         00100000000600e401",
    );
    pins(
        &encode(&edits()),
        "0a0001ad02017401c80105010102010201670001010201030167010101030301010409010105010101010201
         0301010602010401ac02010601000101070201ac0205010108010201c80107",
    );
    pins(
        &catalog().encode(),
        "020101ad02017401c80105010101020103000202ae0205742e646c7101c80105000000000201740105742e64
         6c710202ad0201ae020202ae020301c801090208070201ac020509080101",
    );
    pins(
        &frames(&packets()),
        "1400000024d150140000010203040501060163010801016514000000cc0aabad000101020304050106016301
         0801016514000000b560d6bc00020102030405010601630108010165140000005dbb2d050003010203040501
         06016301080101651400000047b42c9e0004010203040501060163010801016514000000af6fd72700050102
         03040501060163010801016514000000d605aa3600060102030405010601630108010165140000003ede518f
         0007010203040501060163010801016514000000a31dd9db0008010203040501060163010801016508000000
         ff7eac7b01ac020009000000b544f72c02010203000e000000464afdcc030102030180200405000c000000fa
         f9ba08040101028020030009000000bd178a8505010102000a0000002a40ef0207d70402010007000000a0a5
         ccfb06000007000000e194d7e206010008000000ae54ab070602000008000000ef65b01e0602010008000000
         2c369d3506020200080000006d07862c06020300",
    );
    let phases =
        [Phase::Blank, Phase::Proposed(Identity { cluster_id: 1, shards: 2 }), BOOTSTRAPPED];
    let stamps = phases.map(|phase| {
        Stamp { node_id: 2, voters: vec![1, 2], phase, level: Level(1), later: Default::default() }
            .encode()
    });
    assert_eq!(
        stamps.each_ref().map(|stamp| stamp.trim_end()),
        [
            r#"MORTNODE 1 1f816a55 {"node_id":2,"voters":[1,2],"phase":"Blank"}"#,
            r#"MORTNODE 1 6e609283 {"node_id":2,"voters":[1,2],"phase":{"Proposed":{"cluster_id":1,"shards":2}}}"#,
            r#"MORTNODE 1 5eab5d0e {"node_id":2,"voters":[1,2],"phase":{"Formed":{"cluster_id":700,"shards":300}}}"#
        ]
    );
    pins(&encode(&phases), "0001010202bc05ac02");
    let hello = Hello {
        from: 1,
        to: 2,
        voters: vec![1, 2],
        phase: BOOTSTRAPPED,
        release: Release::default(),
        process: Process::default(),
        lineage: Lineage::default(),
    };
    pins(&encode(&hello), "010202010202bc05ac02");
    assert_eq!(Hello::decode(&encode(&hello)), Some(hello));
}

/// The first release takes no notice of these, or answers that it cannot help.
#[test]
fn what_may_be_sent_at_level_1_to_a_later_release_is_as_it_was() {
    let release = Release { version: "v".to_owned(), known: Level(3), stamped: Level(2) };
    let process = Process { id: 300, sees_duplicate: true };
    pins(
        &Hello {
            from: 1,
            to: 2,
            voters: vec![],
            phase: Phase::Blank,
            release,
            process,
            lineage: Lineage::default(),
        }
        .encode(),
        "0102000001760302 ac02 01 00 00",
    );
    let wants = [Want::Holdings { term: 3 }, Want::Entry { index: 4, term: 3 }, Want::Snapshot];
    pins(
        &encode(&wants.map(|want| want.pack(1))),
        "040101ffffffffffffffffff010300 040101feffffffffffffffff010304 040101fdffffffffffffffff010000",
    );
    let mut run = Run { last: 5, ..Run::default() };
    run.terms.push(3, 4);
    let (term, has_leader, applied, runs, written) = (1, true, 2, vec![run], (6, 7));
    let holdings = Holdings {
        term,
        has_leader,
        applied,
        runs,
        written,
        mending: false,
        forgetful: true,
        voters: vec![[8].into()],
    };
    pins(&encode(&holdings), "01 01 02 0101030405 0607 00 01 010108");
    let ranges = vec![Range { stream: StreamId(3), first: 4, last: 5 }];
    pins(&encode(&Lent { index: 1, index_term: 2, ranges }), "01 02 01030405");
    pins(&encode(&[Remark::Time(300), Remark::Receiving]), "00ac02 01");
}

#[test]
fn level_2_is_as_it_was() {
    let (clock, level) =
        (ControlRecord::Clock(3, READING), ControlRecord::Command(99, Command::Level(Level(2))));
    pins(&encode(&[&level, &clock]), "01630902 0b03 8080808080808002 d704");
    let limits = TopicLimits { when_full: WhenFull::Refuse, ..state().topics[&TOPIC].limits };
    let quota = Command::configure_topic(TOPIC, limits);
    pins(&encode(&quota), "0a 01 010101020103 01 00 00 00 000000");
    let (bucket, slot) = (PartitionId::of_bucket(5), Slot { depth: 1, number: 300 });
    let rules = GroupRules { shared: true, max_backoff_ms: Some(300), ..GroupRules::default() };
    let records = [
        ControlRecord::Command(101, Command::configure_group(LANE.group, rules)),
        ControlRecord::Detail(LANE, 20, "d".into()),
        ControlRecord::ShortenWindows(LANE.partition, 0),
        ControlRecord::OpenBucket(bucket, TOPIC, slot),
        ControlRecord::Remembered(LANE.partition, 300, vec![(DedupId([7; 16]), 2)]),
        ControlRecord::ForgetIds(TOPIC, 3),
        ControlRecord::Drained(bucket, 1),
        ControlRecord::Cancelled(bucket, vec![2]),
    ];
    pins(
        &encode(&records),
        "01650b0200000000000101ac02000000 128020021401 64 0c802000 0d858080808080808080010101ac02
         108020ac020107070707070707070707070707070707 02 110103 0e8580808080808080800101
         0f858080808080808080010102",
    );
    let (mut later, mut payload) =
        (ShardState { partitions: Default::default(), ..state() }, PayloadWriter::default());
    later.partitions.insert(LANE.partition, state().partitions[&LANE.partition].clone());
    let (first, last) = records.split_at(6);
    for record in [level, clock, ControlRecord::Command(100, quota.clone())].iter().chain(first) {
        later.apply(record.clone(), &mut Vec::new());
    }
    payload.batch(
        BatchHeader { stream: bucket.stream(), first: 1, count: 3, appended_us: 9000 },
        |out| {
            for seq in [400, 401, 405] {
                Origin { producer: 7, seq }.encode(Origin::default(), out);
                Envelope {
                    partition: 0,
                    due_ms: 300,
                    is_idempotent: true,
                    serial: 0,
                    content: b"\x04v",
                }
                .encode(out);
            }
        },
    );
    let payload = payload.finish();
    pins(
        &payload,
        "0266000000cdb43338858080808080808080010103282300000000000000070000000000000090030a0b0000
         2c0100000000000001047600070000000000000091030a0b00002c0100000000000001047600070000000000
         000095030a0b00002c01000000000000010476",
    );
    batches(&payload).for_each(|(_, batch)| _ = later.append_scheduled(&batch, true));
    last.iter().for_each(|record| _ = later.apply(record.clone(), &mut Vec::new()));
    pins(
        &later.encode(),
        "ac026502010100ac02010101020103020100ac02000000010201670100000000000180201e02031e03000035
         01010701ac021c0301020200090102000304090a0c0c0e0e1011220100000000000000000000003a30000001
         00000000000200100000000e00100011001e0100000000000000000000003a30000001000000000000001000
         00000c000614ac02c8070015ac02c807010016ac02c807010117ac02c807010218ac02c807010319ac02c807
         01041e0100000000000000000000003a3000000100000000000000100000000c002201000000000000000000
         00003a3000000100000000000200100000000e00100011000001101101021e0100000000000000000000003a
         300000010000000000000010000000130008000000000000000000028080808080808002d7040103d7040101
         0100000000000001020101ac0200000001858080808080808080010101ac0203011e01000000000000000000
         00003a30000001000000000000001000000002002301802001070095030304010102010200000901802001ac
         02070707070707070707070707070707070201802002011401640000000000000000",
    );
    assert_eq!(ShardState::decode(&later.encode()), Some(later));

    pins(&encode(&Edit::Level { level: Level(2), shards: 300 }), "03 02 ac02");
    let route = catalog().topics[&TOPIC].route.clone();
    let create = Edit::CreateWithQuota { route, epoch: 5, max_bytes: 300 };
    pins(&encode(&create), "04 01ad02017401c801 05 ac02");
    let mut later = Catalog { level: Level(2), ..catalog() };
    later.edit(Edit::Command(TOPIC, quota));
    let first = Catalog { level: Level(1), ..later.clone() }.encode();
    pins(later.encode().strip_prefix(&first[..]).unwrap(), "02 0101010000 00 00 00 00");
    assert_eq!(Catalog::decode(&later.encode()), Some(later));
    pins(&encode(&PeerMessage::Stamped(Level(2))), "0802");
    let stamp = Stamp {
        node_id: 2,
        voters: vec![2],
        phase: BOOTSTRAPPED,
        level: Level(2),
        later: Default::default(),
    };
    assert!(stamp.encode().starts_with("MORTNODE 2 "));
    assert_eq!(Stamp::decode(stamp.encode().as_bytes()), Ok(Some(stamp)));
}

#[test]
fn what_level_2_has_for_queues_is_as_it_was() {
    let (inlet, dlq) = (GroupId(9), LANE.partition.dlq());
    let rules =
        GroupRules { max_age_ms: Some(300), letters_to: Some(inlet), ..GroupRules::default() };
    let create = Command::CreateGroup {
        topic: dlq.topic(),
        group: inlet,
        name: "i".into(),
        start: Start::Offered,
    };
    let records = [
        ControlRecord::Command(101, create),
        ControlRecord::Command(102, Command::configure_group(LANE.group, rules)),
        ControlRecord::Offered(dlq, 1, Some(inlet)),
        ControlRecord::Outlived(LANE, 3),
        ControlRecord::Unwanted(LANE, 4),
        ControlRecord::Command(103, Command::PurgeGroup(LANE.group)),
    ];
    pins(
        &encode(&records),
        "0165020209016903 01660b02 0000000000 000000 01ac020109 148040010109 1580200203 1680200204 01670c02",
    );
    let notes = Edit::GroupNotes(TOPIC, LANE.group, [("a".into(), "b".into())].into());
    pins(&encode(&(&notes, Start::Floor)), "08 01 02 01 0161 0162 02");
    let attributes = vec![("n".into(), "t".into(), Some("v".into()))];
    let annex = Annex { sent_ns: Some(300), dedup_id: Some("d".into()), trace: None, attributes };
    pins(&annex.encode(), "0002 01ac02 010164 00 01 016e 0174 010176");
    let mut envelope = Vec::new();
    Envelope { partition: 0, due_ms: 1, is_idempotent: false, serial: 300, content: b"" }
        .encode(&mut envelope);
    pins(&envelope, "02 0d 0000 0100000000000000 00 2c01");

    let mut later = ShardState { level: Level(2), ..state() };
    later.partitions.entry(dlq).or_default();
    let bucket = Bucket { last: 1, ..Bucket::new(TOPIC, Slot { depth: 0, number: 1 }) };
    later.schedule.insert(PartitionId::of_bucket(1), bucket);
    records.into_iter().for_each(|record| _ = later.apply(record, &mut Vec::new()));
    assert!(
        later.partitions[&dlq].has_inlets() && later.schedule.count_for(TOPIC, LANE.group) == 0
    );
    assert_eq!(ShardState::decode(&later.encode()), Some(later));
    let mut later = Catalog { level: Level(2), ..catalog() };
    later.edit(notes);
    assert_eq!(Catalog::decode(&later.encode()), Some(later));
}

#[test]
fn what_level_2_has_for_kafka_is_as_it_was() {
    let bookmark = Bookmark { offset: 300, epoch: -1, metadata: "m".into() };
    let commit = ControlRecord::Committed(LANE, Some(bookmark));
    pins(&encode(&commit), "13 802002 01 d804 01 016d");
    let notes = Edit::Notes(TOPIC, [("a".into(), "b".into())].into());
    pins(&encode(&Edit::All(vec![notes.clone()])), "05 01 06 01 01 0161 0162");
    pins(
        &encode(&[PeerMessage::Advertised("a".into()), PeerMessage::Wanted("t".into())]),
        "090161 0a0174",
    );
    let series = Series { epoch: 1, written_ms: 300, batches: vec![(2, 3, 4)] };
    pins(&encode(&series), "02 ac02 01 040304");
    let mut content = Vec::new();
    Content { annex: b"a", ..Content::new(b"k", b"", b"v") }.encode(&mut content);
    pins(&content, "05 00 0161 016b 76");

    let mut later = ShardState { level: Level(2), ..state() };
    later.apply(commit, &mut Vec::new());
    let partition = later.partitions.get_mut(&LANE.partition).unwrap();
    (partition.series, partition.time_lead_ms) = ([(5, series)].into(), 6);
    later.producers.windows += 1;
    assert_eq!(ShardState::decode(&later.encode()), Some(later));
    let mut later = Catalog { level: Level(2), ..catalog() };
    later.edit(notes);
    assert_eq!(Catalog::decode(&later.encode()), Some(later));
}

#[test]
fn what_level_2_has_for_members_and_backups_is_as_it_was() {
    let seats = Seats { revision: 3, voters: [1, 2].into(), learners: [4].into() };
    pins(&seats.payload(), "01 07000000 40 03 020102 0104");
    for record in
        [encode(&Edit::Seats(seats.clone())), encode(&ControlRecord::Seats(seats.clone()))]
    {
        assert_eq!(record, seats.payload()[5..]);
    }
    let (peer, client, zone) = (Some("p".into()), "c".into(), Some("z".into()));
    let member =
        Member { peer, client, zone, phase: MemberPhase::Leaving, former: vec!["f".into()] };
    let members = Members {
        revision: 3,
        nodes: [(1, member)].into(),
        removed: [9].into(),
        ..Members::default()
    };
    pins(
        &encode(&Edit::Members(members.clone())),
        "07 03 0101 010170 0163 01017a 02 010166 0109 00000000 00 00 00",
    );
    let progress = Progress {
        is_whole: true,
        is_repairing: false,
        held_bytes: 300,
        lacks_join: true,
        founded: 4,
    };
    pins(&encode(&PeerMessage::Progress(progress)), "0b 01 00 ac02 01 04");

    let lineage = Lineage { members: Some(Members::default()), former_clusters: vec![7] };
    let later = LaterStamp { lineage, is_forced: true, fate: Some(Fate::Superseded(5)) };
    let stamp = Stamp { node_id: 2, voters: vec![2], phase: BOOTSTRAPPED, level: Level(2), later };
    assert!(stamp.encode().ends_with(",\"later\":\"0100000000000000000000010701010205\"}\n"));
    assert_eq!(Stamp::decode(stamp.encode().as_bytes()), Ok(Some(stamp)));
    let later =
        Catalog { level: Level(2), members: Some(members), seats: Some(seats), ..catalog() };
    assert_eq!(Catalog::decode(&later.encode()), Some(later));

    let range = Range { stream: StreamId(3), first: 4, last: 5 };
    let log = LogImage { index: 1, term: 2, ranges: vec![range], bytes: 6, state: "s".into() };
    let image =
        Image { cluster_id: 7, unix_ms: 8, catalog: LogImage::default(), shards: vec![log] };
    let part = Part {
        number: 9,
        shard: ShardId(0),
        bytes: 10,
        stretches: vec![Stretch { range, last_us: 11, last_crc: 12 }],
    };
    let manifest = Manifest { image, parts: vec![part] };
    pins(
        &manifest.encode()[12..],
        "02000000 0708 0000000000 01 0102 01030405 06 0173 01 09000a 01 030405 0b0c",
    );
    assert_eq!(Manifest::decode(&manifest.encode()), Ok(Some(manifest)));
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
fn an_unknown_variant_field_or_level_is_refused() {
    assert_eq!(decode::<ControlRecord>(&[99, 0]), None);
    assert_eq!(
        decode::<ControlRecord>(&[&encode(&ControlRecord::Era(1))[..], &[0]].concat()),
        None
    );
    assert_eq!(ShardState::decode(&ShardState { level: Level(99), ..state() }.encode()), None);
    let longer = [&Catalog { level: Level(2), ..catalog() }.encode()[..], &[0]].concat();
    assert_eq!(Catalog::decode(&longer), None);
    let stamp = Stamp {
        node_id: 2,
        voters: vec![2],
        phase: BOOTSTRAPPED,
        level: Level(99),
        later: Default::default(),
    };
    assert_eq!(Stamp::decode(stamp.encode().as_bytes()), Err(Level(99)));
}

#[test]
fn what_level_2_has_for_compaction_is_as_it_was() {
    let layer = Layer { id: PartitionId::of_layer(1), last: 1, tombstone_ms: Some(300) };
    let step = Step { partition: LANE.partition, layer, end: 2, removed: vec![(1, 0)] };
    let record = ControlRecord::Compacted(step);
    pins(&encode(&record), "17 8020 818080808080808040 01 01ac02 02 01 0100");
    let lags = Lags { min_ms: 1, max_ms: Some(2), tombstone_ms: None };
    let limits = TopicLimits { cleanup: Cleanup::Both, lags, ..TopicLimits::default() };
    pins(&encode(&Command::configure_topic(TOPIC, limits)), "0a 01 000000 000000 02 01 0102 00");

    let mut writer = SparseWriter::new(StreamId(1), 1);
    let message = super::message::Message {
        sequence: 3,
        origin: Origin::default(),
        content: Content::new(b"k", b"", b""),
    };
    writer.keep(&Survivor { message, appended_us: 9, kept_ms: 5 });
    let (_, batch) = mortarmq_storage::record::batches(&writer.finish(4)).next().unwrap();
    pins(batch.body(), "8100 00 02 00 05 01 01 016b");

    let mut later = ShardState { level: Level(2), ..state() };
    later.apply(record, &mut Vec::new());
    assert_eq!(ShardState::decode(&later.encode()), Some(later));
}

#[test]
fn what_level_2_has_for_spread_clusters_is_as_it_was() {
    let scale = Scale { replicas: Some(3), spreads_leaders: true, shards: 4, move_rate: Some(5) };
    pins(&encode(&scale), "0103 01 04 0105");
    let place = Place {
        revision: 2,
        seats: [(1, MemberPhase::Leaving)].into(),
        retired: [3].into(),
        leader: Some(1),
    };
    pins(&encode(&place), "02 010102 0103 0101");
    pins(&encode(&[PeerMessage::Queued { serial: 7 }, PeerMessage::Mail]), "0d07 0e");
    let leads = vec![(GroupName::Shard(ShardId(4)), Lead { node_id: 1, era: 2, tier: Tier::Soft })];
    let digest =
        Digest { leads, ready: [GroupName::Catalog].into(), sees_all: true, ..Digest::default() };
    pins(&encode(&PeerMessage::Digest(digest)), "0c 01 0104 010201 0100 00 01");
}
