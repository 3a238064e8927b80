//! The bytes of every kind of file. They are the same in every format, but for its number.

use super::Enveloped;
use super::checkpoint::{Checkpoint, CommitLink, Terms};
use super::commit::{Commit, Entry, HardState, LogPoint, Place, SegmentHead};
use super::index::{self, Extent, IndexHead};
use crate::Range;
use crate::format::checkpoint::ListedFile;
use crate::ids::FileId;
use crate::record::{BatchHeader, PayloadWriter, StreamId};

const HARD_STATE: HardState = HardState { term: 301, vote: 2, commit: 303, rejoining: true };
const POSITION: LogPoint = LogPoint { file: FileId(4), offset: 8192 };

#[track_caller]
fn pins(bytes: &[u8], golden: &str) {
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, golden.split_whitespace().collect::<String>());
}

#[test]
fn a_segment_is_as_it_was() {
    pins(
        &SegmentHead { salt: 700, file: FileId(3), bytes: 1 << 20 }.seal_as(1),
        "4d4f52545345470a0100000006000000468d6568bc0503808040",
    );
    let mut payload = PayloadWriter::default();
    let header = BatchHeader { stream: StreamId(4097), first: 300, count: 2, appended_us: 1 << 50 };
    payload.batch(header, |out| out.extend(b"items"));
    payload.control(b"note");
    let entries = vec![Entry { index: 9, term: 8, payload: payload.finish() }];
    let commit = Commit { entries, hard_state: HARD_STATE };
    let mut bytes = vec![0xAA; commit.length() + 2];
    commit.encode(&mut bytes, Place { salt: 700, file: FileId(5), offset: 4096 }, 77, POSITION);
    pins(
        &bytes,
        "10c9c38e750000004d000000d880802e040000000000000000200000000000002d0100000000000002000000
         000000002f01000000000000011590a98424000000090000000000000008000000000000000216000000e9a7
         fa7e8120ac020200000000000004006974656d7301040000006e6f74650000",
    );
}

#[test]
fn an_index_is_as_it_was() {
    let extent = Extent { first: 300, count: 2, offset: 4177, bytes: 130, appended_us: 1 << 50 };
    let (rows, rest) = index::rows(&[(StreamId(4097), vec![extent])].into());
    let directory = IndexHead { salt: 700, file: FileId(3), entries: Some((5, 6)), rows };
    pins(
        &[directory.seal_as(1), rest].concat(),
        "4d4f52544944580a010000001e0000001433f88ebc0503010506018120ac02ad028201808080808080800200
         10f6d089ce0501ac0202d12082018080808080808002",
    );
}

#[test]
fn a_checkpoint_is_as_it_was() {
    let mut terms = Terms::default();
    terms.push(200, 301);
    let checkpoint = Checkpoint {
        serial: 1,
        salt: 700,
        applied: 202,
        terms,
        hard_state: HARD_STATE,
        replay: CommitLink { position: POSITION, previous: 77 },
        durable: LogPoint { file: FileId(5), offset: 4096 },
        files: vec![ListedFile { id: FileId::FIRST_PACK, bytes: 6, end: 7, entries: Some((8, 9)) }],
        streams: vec![Range { stream: StreamId(4097), first: 10, last: 11 }],
        state: "state".into(),
    };
    pins(
        &checkpoint.seal_as(1),
        "4d4f5254434b500a0100000032000000501a821101bc05ca0101c801ad02ad0202af02010480404d05802001
         8080808080808080800106070108090181200a0b057374617465",
    );
}
