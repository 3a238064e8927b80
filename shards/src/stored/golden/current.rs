//! The bytes of format 3. Most records have those that they had in format 2.

use super::{BOOTSTRAPPED, CURSOR, READING, TOPIC, catalog, pins, state};
use crate::backup::manifest::{ClusterSnapshot, LogSnapshot, Manifest, Part, Stretch};
use crate::catalog::{Catalog, Edit};
use crate::cluster::{
    Heartbeat, Lead, Lineage, Member, MemberPhase, Members, Reason, ReplicaAssignment, Scale, Tier,
};
use crate::content::message::Content;
use crate::content::sparse::{SparseWriter, Survivor};
use crate::content::sqs::Extension;
use crate::model::{BucketId, DedupId, GroupId, GroupName, LayerId, Origin, ShardId};
use crate::partition::compact::{Layer, Step};
use crate::partition::dedup::ProducerState;
use crate::partition::deliver::{CommittedOffset, Start};
use crate::partition::schedule::{Bucket, Delayed, ScheduledSeqs, Slot};
use crate::replication::{Configuration, NodeProgress, PeerMessage, Room};
use crate::shard::{Command, ControlRecord, ShardState};
use crate::stored::encode;
use crate::stored::superblock::{NodeFate, Superblock};
use mortarmq_storage::Range;
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId, batches};

#[test]
fn the_bytes_of_jobs_and_clocks_are_pinned() {
    let clock = ControlRecord::Clock(3, READING);
    pins(&encode(&clock), "0b03 8080808080808002 d704");
    let (bucket, slot) = (BucketId::new(5), Slot { depth: 1, number: 300 });
    let records = [
        ControlRecord::Detail(CURSOR, 20, "d".into()),
        ControlRecord::ShortenWindows(CURSOR.partition, 0),
        ControlRecord::OpenBucket(bucket, TOPIC, slot),
        ControlRecord::Remembered(CURSOR.partition, 300, vec![(DedupId([7; 16]), 2)]),
        ControlRecord::ForgetIds(TOPIC, 3),
        ControlRecord::Drained(bucket, 1),
        ControlRecord::Cancelled(bucket, vec![2]),
    ];
    pins(
        &encode(&records),
        "128020021401 64 0c802000 0d858080808080808080010101ac02
         108020ac020107070707070707070707070707070707 02 110103 0e8580808080808080800101
         0f858080808080808080010102",
    );
    let (mut sample, mut payload) =
        (ShardState { partitions: Default::default(), ..state() }, PayloadWriter::default());
    sample.partitions.insert(CURSOR.partition, state().partitions[&CURSOR.partition].clone());
    let (first, last) = records.split_at(5);
    for record in [clock].iter().chain(first) {
        sample.apply(record.clone(), &mut Vec::new());
    }
    payload.batch(
        BatchHeader { stream: bucket.stream(), first: 1, count: 3, appended_us: 9000 },
        |out| {
            for seq in [400, 401, 405] {
                Origin { producer: 7, seq }.encode(Origin::default(), out);
                Delayed {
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
    let mut scheduled = ScheduledSeqs::default();
    for (_, batch) in batches(&payload) {
        scheduled.gather(sample.append_scheduled(bucket, &batch).unwrap(), &batch);
    }
    scheduled.flush(&mut sample);
    sample.apply(ControlRecord::NewTimeline(7), &mut Vec::new());
    last.iter().for_each(|record| _ = sample.apply(record.clone(), &mut Vec::new()));
    assert_eq!(ShardState::decode(&sample.encode()), Some(sample));
}

#[test]
fn the_bytes_of_queues_are_pinned() {
    let (dlq_subscription, dlq) = (GroupId(9), CURSOR.partition.dlq());
    let create = Command::CreateGroup {
        topic: dlq.topic(),
        group: dlq_subscription,
        name: "i".into(),
        start: Start::Offered,
    };
    let records = [
        ControlRecord::Command(101, create),
        ControlRecord::Offered(dlq, 1, Some(dlq_subscription)),
        ControlRecord::Outlived(CURSOR, 3),
        ControlRecord::Unwanted(CURSOR, 4),
        ControlRecord::Command(103, Command::PurgeGroup(CURSOR.group)),
    ];
    pins(&encode(&records), "0165020209016903 148040010109 1580200203 1680200204 01670c02");
    let properties = Edit::GroupProperties(TOPIC, CURSOR.group, [("a".into(), "b".into())].into());
    pins(&encode(&(&properties, Start::Floor)), "08 01 02 01 0161 0162 02");
    let attributes = vec![("n".into(), "t".into(), Some("v".into()))];
    let extension =
        Extension { sent_ns: Some(300), dedup_id: Some("d".into()), trace: None, attributes };
    pins(&extension.encode(), "0002 01ac02 010164 00 01 016e 0174 010176");
    let mut envelope = Vec::new();
    Delayed { partition: 0, due_ms: 1, is_idempotent: false, serial: 300, content: b"" }
        .encode(&mut envelope);
    pins(&envelope, "02 0d 0000 0100000000000000 00 2c01");

    let mut sample = state();
    sample.partitions.entry(dlq).or_default();
    let bucket = Bucket { last: 1, ..Bucket::new(TOPIC, Slot { depth: 0, number: 1 }) };
    sample.schedule.insert(BucketId::new(1), bucket);
    records.into_iter().for_each(|record| _ = sample.apply(record, &mut Vec::new()));
    assert!(
        sample.partitions[&dlq].has_dlq_subscriptions()
            && sample.schedule.count_for(TOPIC, CURSOR.group) == 0
    );
    assert_eq!(ShardState::decode(&sample.encode()), Some(sample));
    let mut sample = catalog();
    sample.edit(properties);
    assert_eq!(Catalog::decode(&sample.encode()), Some(sample));
}

#[test]
fn the_bytes_of_kafka_are_pinned() {
    let committed_offset = CommittedOffset { offset: 300, epoch: -1, metadata: "m".into() };
    let commit = ControlRecord::Committed(CURSOR, Some(committed_offset));
    pins(&encode(&commit), "13 802002 01 d804 01 016d");
    let properties = Edit::Properties(TOPIC, [("a".into(), "b".into())].into());
    pins(&encode(&Edit::All(vec![properties.clone()])), "05 01 06 01 01 0161 0162");
    pins(&encode(&PeerMessage::Advertised("a".into())), "070161");
    let producer_state = ProducerState { epoch: 1, written_ms: 300, batches: vec![(2, 3, 4)] };
    pins(&encode(&producer_state), "02 ac02 01 040304");
    let mut content = Vec::new();
    Content { extension: b"a", ..Content::new(b"k", b"", b"v") }.encode(&mut content);
    pins(&content, "05 00 0161 016b 76");

    let mut sample = state();
    sample.apply(commit, &mut Vec::new());
    let partition = sample.partitions.get_mut(&CURSOR.partition).unwrap();
    (partition.producer_states, partition.time_lead_ms) = ([(5, producer_state)].into(), 6);
    sample.producers.windows += 1;
    assert_eq!(ShardState::decode(&sample.encode()), Some(sample));
    let mut sample = catalog();
    sample.edit(properties);
    assert_eq!(Catalog::decode(&sample.encode()), Some(sample));
}

#[test]
fn the_bytes_of_members_and_backups_are_pinned() {
    let configuration = Configuration { revision: 3, voters: [1, 2].into(), learners: [4].into() };
    pins(&configuration.payload(), "01 07000000 40 03 020102 0104");
    for record in [
        encode(&Edit::Configuration(configuration.clone())),
        encode(&ControlRecord::Configuration(configuration.clone())),
    ] {
        assert_eq!(record, configuration.payload()[5..]);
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
        "07 03 0101 010170 0163 01017a 02 010166 0109 00000000 00 00 01 0000000000",
    );
    // Format 2 stored no assignments while one node led everything.
    let unassigned = hex::decode("030101010170016301017a02010166010900000000000000").unwrap();
    assert_eq!(crate::stored::decode(&unassigned), Some(members.clone()));
    let progress = NodeProgress {
        is_whole: true,
        is_repairing: false,
        held_bytes: 300,
        lacks_join: true,
        bootstrapped: 4,
    };
    pins(&encode(&progress), "01 00 ac02 01 04");

    let lineage = Lineage { members: Some(Members::default()), former_clusters: vec![7] };
    let (is_forced, fate) = (true, Some(NodeFate::Superseded(5)));
    let superblock =
        Superblock { lineage, is_forced, fate, ..Superblock::new(2, vec![2], BOOTSTRAPPED) };
    assert!(
        superblock
            .encode()
            .ends_with(",\"later\":\"01000000000000000000010000000000010701010205\"}\n")
    );
    assert_eq!(Superblock::decode(superblock.encode().as_bytes()), Ok(Some(superblock)));
    let sample =
        Catalog { members: Some(members), configuration: Some(configuration), ..catalog() };
    assert_eq!(Catalog::decode(&sample.encode()), Some(sample));

    let range = Range { stream: StreamId(3), first: 4, last: 5 };
    let log = LogSnapshot { index: 1, term: 2, ranges: vec![range], bytes: 6, state: "s".into() };
    let snapshot = ClusterSnapshot {
        cluster_id: 7,
        unix_ms: 8,
        catalog: LogSnapshot::default(),
        shards: vec![log],
    };
    let part = Part {
        number: 9,
        shard: ShardId(0),
        bytes: 10,
        stretches: vec![Stretch { range, last_us: 11, last_crc: 12 }],
    };
    let manifest = Manifest { snapshot, parts: vec![part] };
    pins(
        &manifest.encode()[12..],
        "03000000 0708 0000000000 01 0102 01030405 06 0173 01 09000a 01 030405 0b0c",
    );
    assert_eq!(Manifest::decode(&manifest.encode()), Ok(Some(manifest)));
}

#[test]
fn the_bytes_of_compaction_are_pinned() {
    let layer = Layer { id: LayerId::new(1), last: 1, tombstone_ms: Some(300) };
    let step = Step { partition: CURSOR.partition, layer, end: 2, removed: vec![(1, 0)] };
    let record = ControlRecord::Compacted(step);
    pins(&encode(&record), "17 8020 818080808080808040 01 01ac02 02 01 0100");

    let mut writer = SparseWriter::new(StreamId(1), 1);
    let message = crate::content::message::Message {
        sequence: 3,
        origin: Origin::default(),
        content: Content::new(b"k", b"", b""),
    };
    writer.keep(&Survivor { message, appended_us: 9, kept_ms: 5 });
    let (_, batch) = mortarmq_storage::record::batches(&writer.finish(4)).next().unwrap();
    pins(batch.body(), "8100 00 02 00 05 01 01 016b");

    let mut sample = state();
    sample.apply(record, &mut Vec::new());
    assert_eq!(ShardState::decode(&sample.encode()), Some(sample));
}

#[test]
fn the_bytes_of_spread_clusters_are_pinned() {
    let scale = Scale { replicas: Some(3), spreads_leaders: true, shards: 4, move_rate: Some(5) };
    pins(&encode(&scale), "0103 01 04 0105");
    let assignment = ReplicaAssignment {
        revision: 2,
        phases: [(1, MemberPhase::Leaving)].into(),
        retired: [3].into(),
        leader: Some(1),
    };
    pins(&encode(&assignment), "02 010102 0103 0101");
    pins(&encode(&[PeerMessage::Queued { serial: 7 }, PeerMessage::Message]), "0907 0a");
    let leads = vec![(
        GroupName::Shard(ShardId(4)),
        Lead { node_id: 1, leader_epoch: 2, tier: Tier::Soft },
    )];
    let heartbeat = Heartbeat {
        leads,
        ready: [GroupName::Catalog].into(),
        offers: [(GroupName::Catalog, 3)].into(),
        ..Heartbeat::default()
    };
    let room =
        Room { headroom_bytes: -300, early_trim_bytes: 2, reclaiming: true, is_waiting: false };
    let message = PeerMessage::Heartbeat(heartbeat, room, NodeProgress::default());
    pins(&encode(&message), "08 01 0104 010201 00 0100 00 00 010003 d704020100 0000000000");
    let reasons = [Reason::StorageFull, Reason::ShardStalled, Reason::NoQuorum, Reason::Starting];
    pins(&encode(&reasons.map(Tier::ReadOnly)), "0200 0201 0202 0203");
}
