//! The bytes that format 3 has changed or added: the states, some records, and what nodes send.

use super::{BOOTSTRAPPED, CURSOR, GROUP, TOPIC, catalog, commands, frames, packets, pins, state};
use crate::catalog::{Edit, GroupKey};
use crate::cluster::{Hello, Lineage, Process, Release};
use crate::groups::messages::{GenerationId, Profile};
use crate::groups::slots::CoordinatorSlots;
use crate::groups::state::{GroupChange, GroupMember, GroupStates};
use crate::model::{MemberId, ShardId};
use crate::partition::deliver::{CommittedOffset, LeaseChanges, StoredHolder, StoredLease};
use crate::partition::publish::Keys;
use crate::replication::{PeerMessage, Want};
use crate::shard::{Command, ControlRecord, GroupReading};
use crate::stored::encode;

#[test]
fn the_bytes_of_the_states_are_pinned() {
    pins(
        &state().encode(),
        "800003ac020a02010100ac0203000101020203000000020100ac02000000000102016701010401ac02010601
         0000000000000280201e02031e0300003501000107af021d0301010000000901020003020080ac0d01002201
         00000000000000000000003a3000000100000000000200100000000e00100011001e01000000000000000000
         00003a3000000100000000000000100000000c000614ac02c8070015ac02c807010016ac02c807010117ac02
         c807010218ac02c807010319ac02c807010400000000000000001e0100000000000000000000003a30000001
         00000000000000100000000c00220100000000000000000000003a3000000100000000000200100000000e00
         1000110000020080800c010001021e0100000000000000000000003a30000001000000000000001000000013
         0008000000000000000000000008000000000000000001018040000000000000000000000000080000000000
         0000000800000000000000000000001e0100000000000000000000003a300000010000000000000010000000
         06000000000800000000000000000001a84600000000000000000000000000000000",
    );
    pins(
        &catalog().encode(),
        "800003020101ad02017401c80105 03000101020203000000 00000000000000000000010000010002
         02ae0205742e646c7101c80105 00000000 0000000000000000000001000000010201740105
         742e646c710202ad0201ae020202ae02030001c801090208070201ac0205090801010000000000",
    );
}

#[test]
fn the_bytes_of_the_records_are_pinned() {
    pins(
        &encode(&commands()),
        "0a00010100ac020107020102016700020103016701030304090d01 03000101020203000000 0e0201
         0401ac02010601000000000000070201ac02050801",
    );
    let commands = [
        Command::Noop,
        Command::SetExclusive(TOPIC, true),
        Command::BuryQueue(GROUP),
        Command::ForgetQueueIds(GROUP),
        Command::PurgeUnread(TOPIC),
        Command::DeleteSource(TOPIC),
        Command::ExtendDlq { topic: TOPIC, numbers: vec![3], total: 4 },
    ];
    pins(&encode(&commands), "0f10010111021202130114011501010304");
    let committed_offset = CommittedOffset { offset: 3, epoch: 4, metadata: "m".into() };
    let reading = GroupReading { start: Some(5), skipped: vec![(6, 7)] };
    let records = [
        ControlRecord::Used(TOPIC),
        ControlRecord::Lettered(CURSOR, 3, 4),
        ControlRecord::LetterWithdrawn(CURSOR, 3),
        ControlRecord::ForgetProducers(3),
        ControlRecord::ForgetProducerStates(3),
        ControlRecord::NewTimeline(3),
        ControlRecord::CommittedReading(CURSOR, committed_offset, reading),
        ControlRecord::KeepUnread,
        ControlRecord::Misplaced(CURSOR.partition, 3),
        ControlRecord::Began(CURSOR, 3),
    ];
    pins(
        &encode(&records),
        "18011980200203041a802002031b031c031d031e8020020608016d01050106071f208020032880200203",
    );
    let edits = [
        Edit::Owner(GroupKey::native(TOPIC, "g"), Some("o".into())),
        Edit::Timeline(ShardId(3), 4),
        Edit::Keys(TOPIC, Keys { version: 3, is_set: true, ..Keys::default() }),
        Edit::StandAlone(TOPIC.dlq(), true),
    ];
    pins(&encode(&edits), "090101016701016f0a03040b01030001000000000000000c0201");
}

#[test]
fn the_bytes_of_leases_are_pinned() {
    let lease = |holder| Some(StoredLease { id: 3, holder, appended_us: 4, value_bytes: 5 });
    let handle = StoredHolder::Handle { until_ms: 6, first_taken_ms: 7, retry_id: None };
    let leases = vec![(1, lease(StoredHolder::Member(MemberId(8)))), (2, lease(handle)), (9, None)];
    let changes = LeaseChanges { owner: Some((MemberId(8), 10)), leases };
    pins(
        &encode(&ControlRecord::Leased(CURSOR, changes)),
        "2b 802002 01080a 03 0101 03 0008 0405 0201 03 01060700 0405 0900",
    );
}

#[test]
fn the_bytes_of_coordinators_are_pinned() {
    let profile = Profile {
        client_id: "c".into(),
        address: "a".into(),
        session_ms: 6,
        rebalance_ms: 7,
        protocol_type: "t".into(),
        protocols: vec![("p".into(), "x".into())],
        topics: vec!["o".into()],
        awaits_id: true,
        can_skip_assignment: false,
    };
    let (number, instance) = (MemberId(5), Some("i".into()));
    let member = GroupMember { number, instance, profile, assignment: "".into() }.into();
    let changes = [
        GroupChange::Invited("n".into(), 300),
        GroupChange::Joined { id: "m".into(), former: "f".into(), member },
        GroupChange::Removed { id: "r".into(), has_left: true },
        GroupChange::Rebalancing,
        GroupChange::Generation { number: 8, protocol: "p".into(), leader: "m".into() },
        GroupChange::Assigned(vec![("m".into(), "y".into())]),
    ];
    pins(
        &encode(&changes),
        "00016eac02 01016d0166 05 010169 0163 0161 0607 0174 0101700178 01016f 0100 00
         02017201 03 04080170016d 0501016d0179",
    );
    let mut groups = GroupStates::default();
    for change in changes {
        groups.apply("g".into(), change);
    }
    pins(
        &encode(&groups),
        "010167 03 02 0108 0174 0170 016d
         01016d 05 010169 0163 0161 0607 0174 0101700178 01016f 0100 0179 01016eac02 01",
    );
    let records = [
        ControlRecord::CommitGeneration(CURSOR, GenerationId { shard: ShardId(3), number: 4 }),
        ControlRecord::Coordinated("g".into(), GroupChange::Forgotten),
    ];
    pins(&encode(&records), "29 802002 0304 2a 0167 06");
    pins(&encode(&Edit::Slots(CoordinatorSlots::over(3)))[..7], "0d 8002 00010200");
}

#[test]
fn the_bytes_between_nodes_are_pinned() {
    pins(
        &frames(&packets()),
        "16000000ceea4cef000001020304050106016301080109010165160000008d21ea6800010102030405010601
         630108010901016516000000097a703b000201020304050106016301080109010165160000004ab1d6bc0003
         010203040501060163010801090101651600000001cd449c0004010203040501060163010801090101651600
         00004206e21b00050102030405010601630108010901016516000000c65d7848000601020304050106016301
         080109010165160000008596decf0007010203040501060163010801090101651600000050a55c0900080102
         030405010601630108010901016508000000ff7eac7b01ac020009000000b544f72c0201020300100000007a
         743f3a0301020301802004050607000d000000e166ea3804010001028020030009000000bd178a8505010102
         00",
    );
    let wants = [Want::Holdings { term: 3 }, Want::Entry { index: 4, term: 3 }, Want::Snapshot];
    pins(&encode(&(wants, PeerMessage::Receiving { term: 3 })), "0103020403030603");
    let hello = Hello {
        from: 1,
        to: 2,
        voters: vec![1, 2],
        phase: BOOTSTRAPPED,
        release: Release { version: "v".to_owned() },
        process: Process { id: 300, sees_duplicate: true },
        lineage: Lineage::default(),
    };
    pins(&encode(&hello), "010202010202bc05ac02000176ac02010000");
}
