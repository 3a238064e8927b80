//! What the first release wrote for the same values, and what may be sent beside it.

use super::{BOOTSTRAPPED, batch, catalog, commands, edits, frames, packets, pins, records, state};
use crate::model::Level;
use crate::model::bootstrap::{Identity, Phase};
use crate::stored::encode;
use crate::stored::hello::{Hello, Lineage, Process, Release};
use crate::stored::peer::{Holdings, Lent, Remark, Want};
use crate::stored::stamp::Stamp;
use mortarmq_storage::record::StreamId;
use mortarmq_storage::{Range, Run};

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
