use std::io::Write;

use futures_lite::future::block_on;
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId, batches};

use super::record::put_field;
use super::*;
use crate::content::message::{Messages, each_header};

fn written(records: &[Record<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = BatchWriter::new(&mut bytes);
    records.iter().for_each(|record| writer.push(record));
    writer.finish(4, None);
    bytes
}

/// The batch with other records, and a length and a CRC that fit them.
fn repacked(batch: &[u8], codec: u8, records: &[u8]) -> Vec<u8> {
    let mut bytes = [&batch[..61], records].concat();
    bytes[22] = codec;
    let (length, crc) = (bytes.len() as u32 - 12, crc_fast::crc32_iscsi(&bytes[21..]));
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    bytes[17..21].copy_from_slice(&crc.to_be_bytes());
    bytes
}

fn check(bytes: &[u8]) -> Result<i64, BadBatch> {
    let batch = RecordBatch::parse(bytes)?;
    batch.check_records(&block_on(batch.decompress())?, drop)
}

fn packings(plain: &[u8]) -> [(u8, Vec<u8>); 5] {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    gzip.write_all(plain).and(lz4.write_all(plain)).unwrap();
    let snappy = snap::raw::Encoder::new().compress_vec(plain).unwrap();
    let xerial =
        [b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01", &(snappy.len() as u32).to_be_bytes()[..], &snappy]
            .concat();
    let zstd = zstd::encode_all(plain, 3).unwrap();
    [(1, gzip.finish().unwrap()), (2, snappy), (2, xerial), (3, lz4.finish().unwrap()), (4, zstd)]
}

#[test]
fn a_record_that_native_readers_get_altered_is_whole_again_to_kafka() {
    let mut headers = Vec::new();
    for field in [Some(&b"a"[..]), None, Some(b"big"), Some(&[1; 40_000]), Some(b"a"), Some(b"1")] {
        put_field(&mut headers, field);
    }
    let records = [
        Record {
            time_ms: 9,
            key: Some(&[7; 300]),
            value: None,
            header_count: 3,
            headers: &headers,
        },
        Record { time_ms: 5, key: Some(b""), value: Some(b""), ..Record::default() },
        Record { time_ms: -1, value: Some(b"v"), ..Record::default() },
    ];
    let (sent, mut payload) = (written(&records), PayloadWriter::default());
    let header = BatchHeader { stream: StreamId(1), first: 5, count: 3, appended_us: 1000 };
    payload.batch(header, |out| RecordBatch::parse(&sent).unwrap().store(9, out));
    let stored = batches(&payload.finish()).map(|(_, batch)| batch).collect();

    let native = block_on(as_native(stored, 0, 1));
    let messages: Vec<_> = Messages::of(&native[0]).map(|message| message.content).collect();
    assert_eq!((messages[0].key.len(), messages[0].value), (255, &b""[..]));
    let shown: [(&[u8], &[u8]); 3] =
        [(b"a", b""), (b"a", b"1"), (b"mq-altered", b"key,value,headers")];
    assert_eq!(each_header(messages[0].headers).collect::<Vec<_>>(), shown);
    assert!(messages[1..].iter().all(|message| message.headers.is_empty()));
    let mut again = Vec::new();
    Converter::default().as_kafka(&native[0], &mut again);
    assert_eq!(again, sent);
}

#[test]
fn every_codec_is_read_and_held_to_the_cap() {
    let batch = written(&[Record { time_ms: 3, value: Some(&[1; 300_000]), ..Record::default() }]);
    for (codec, packed) in packings(&batch[61..]) {
        assert_eq!(check(&repacked(&batch, codec, &packed)), Ok(3), "codec {codec}");
        assert!(check(&repacked(&batch, codec, &packed[..packed.len() / 2])).is_err());
    }
    for (codec, packed) in packings(&vec![0; BATCH_MAX_BYTES + 1]) {
        assert_eq!(check(&repacked(&batch, codec, &packed)), Err(BadBatch::TooLarge));
    }
    // 32 GiB of one byte, in a zstd frame that claims a window of 128 MiB, or of 2 TiB.
    for (window, error) in [(0x88, "decompresses to over"), (0xf8, "cannot be decompressed")] {
        let frame =
            [&[0x28, 0xb5, 0x2f, 0xfd, 0, window], &[2, 0, 0x10, 7].repeat(1 << 18)[..]].concat();
        assert!(check(&repacked(&batch, 4, &frame)).unwrap_err().to_string().contains(error));
    }
    assert_eq!(check(&repacked(&batch, 5, b"")), Err(BadBatch::UnknownCodec));
}

#[test]
fn a_wrong_crc_or_count_is_refused_and_no_damage_panics() {
    let record = Record { key: Some(b"k"), value: Some(b"value"), ..Record::default() };
    let (batch, longer) = (written(&[record; 2]), written(&[record; 3]));
    assert_eq!(check(&[&batch[..batch.len() - 1], &[1]].concat()), Err(BadBatch::Corrupt));
    assert!(matches!(check(&repacked(&batch, 0, &longer[61..])), Err(BadBatch::Invalid(_))));
    assert!(matches!(check(&repacked(&longer, 0, &batch[61..])), Err(BadBatch::Invalid(_))));
    let mut rng = fastrand::Rng::with_seed(1);
    for (codec, packed) in packings(&batch[61..]).into_iter().chain([(0, batch[61..].to_vec())]) {
        let damaged = (0..300).filter(|_| {
            let mut packed = packed.clone();
            let at = rng.usize(..packed.len());
            packed[at] = rng.u8(..);
            check(&repacked(&batch, codec, &packed)).is_err()
        });
        assert!(damaged.count() > 0);
    }
}
