//! What formats 1 and 2 stored is read as the same values. These bytes must never change.

use super::{BOOTSTRAPPED, CURSOR, TOPIC, batch, catalog, commands, edits, pins, records, state};
use crate::catalog::settings::{TopicLimits, WhenFull};
use crate::catalog::{Catalog, Edit};
use crate::model::{BucketId, GroupId, ShardId};
use crate::partition::compact::{Cleanup, Lags};
use crate::partition::deliver::GroupRules;
use crate::shard::{Command, ShardState};
use crate::stored::decode;
use crate::stored::superblock::Superblock;

const CATALOG_1: &str =
    "020101ad02017401c80105010101020103000202ae0205742e646c7101c80105000000000201740105742e64
         6c710202ad0201ae020202ae020301c801090208070201ac020509080101";

fn bytes(hex: &str) -> Vec<u8> {
    hex::decode(hex.split_whitespace().collect::<String>()).unwrap()
}

fn replayed(edits: Vec<Edit>) -> Catalog {
    let mut catalog = Catalog::default();
    catalog.edit(Edit::All(edits));
    catalog
}

#[test]
fn format_1_is_read() {
    let stored = bytes(
        "0a00010100ac0201070201020167000201030167010303040905010101010201030602010401ac0201060100
         070201ac02050801",
    );
    assert_eq!(decode(&stored), Some(commands()));
    let stored = bytes(
        "0f00ac02028020020201020901048020020c058020020e0780200106802002088020101109050a0680200213
         0380200214ac02c807000380200215ac02c80701000380200216ac02c80701010380200217ac02c807010203
         80200218ac02c80701030380200219ac02c8070104",
    );
    assert_eq!(decode(&stored), Some(records()));
    pins(
        &batch(),
        "02300000002999741d80201c032823000000000000000700000000000000ac0207016b016b76040476000000
         000000000000000476",
    );
    let stored = bytes(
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
    // Format 1 had no clock.
    let expected = ShardState { clock: Default::default(), ..state() };
    assert_eq!(ShardState::decode(&stored), Some(expected));
    let stored = bytes(
        "0a0001ad02017401c80105010102010201670001010201030167010101030301010409010105010101010201
         0301010602010401ac02010601000101070201ac0205010108010201c80107",
    );
    assert_eq!(decode(&stored).map(replayed), Some(replayed(edits())));
    assert_eq!(Catalog::decode(&bytes(CATALOG_1)), Some(catalog()));
    let superblock = br#"MORTNODE 1 5eab5d0e {"node_id":2,"voters":[1,2],"phase":{"Formed":{"cluster_id":700,"shards":300}}}"#;
    let expected = Superblock { format: 1, ..Superblock::new(2, vec![1, 2], BOOTSTRAPPED) };
    assert_eq!(Superblock::decode(superblock), Ok(Some(expected)));
}

#[test]
fn the_commands_of_format_2_are_read() {
    let lags = Lags { min_ms: 1, max_ms: Some(2), tombstone_ms: None };
    let limits = TopicLimits { cleanup: Cleanup::Both, lags, ..TopicLimits::default() };
    let rules =
        GroupRules { max_age_ms: Some(300), letters_to: Some(GroupId(9)), ..GroupRules::default() };
    for (stored, command) in [
        ("09 02", Command::Noop),
        ("0a 01 000000 000000 02 01 0102 00", Command::ConfigureTopic(TOPIC, limits)),
        ("0b 02 0000000000 000000 01ac02 0109", Command::ConfigureGroup(CURSOR.group, rules)),
    ] {
        assert_eq!(decode(&bytes(stored)), Some(command));
    }
}

#[test]
fn the_catalog_of_format_2_is_read() {
    let catalog = replayed(decode(&bytes("02  03 02 ac02  04 01ad02017401c801 05 ac02")).unwrap());
    let limits = catalog.topics[&TOPIC].limits;
    assert_eq!((limits.max_bytes, limits.when_full), (Some(300), WhenFull::Refuse));
    // The switch of format, the creation and the quota each took a serial.
    assert_eq!([199, 200].map(|shard| catalog.queues[&ShardId(shard)].last_serial), [1, 3]);

    let stored = bytes(&format!("{CATALOG_1} 02 0101010000 00000000 00 00 00 00"));
    let limits = Catalog::decode(&stored).unwrap().topics[&TOPIC].limits;
    assert_eq!((limits.max_bytes, limits.when_full), (Some(3), WhenFull::Refuse));
}

#[test]
fn a_shard_of_format_2_is_read() {
    let stored = bytes(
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
    let state = ShardState::decode(&stored).unwrap();
    let partition = &state.partitions[&CURSOR.partition];
    assert_eq!(state.topics[&TOPIC].limits.when_full, WhenFull::Refuse);
    assert_eq!(state.groups[&CURSOR.group].rules.max_backoff_ms, Some(300));
    assert_eq!(state.clock.last, super::READING);
    assert_eq!(state.schedule.get(BucketId::new(5)).unwrap().count(), 1);
    assert_eq!(state.ids.count(), 1);
    assert_eq!((partition.last, partition.highest_seq(7)), (30, Some(405)));
    assert_eq!(partition.groups[&CURSOR.group].details[&20], "d");
    assert_eq!(ShardState::decode(&state.encode()), Some(state));
}
