//! Any records, under any codec, are refused or can be shown to native readers and back.

#![no_main]

use futures_lite::future::block_on;
use mortarmq_shards::content::kafka::{Converter, RecordBatch, as_native};
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId, batches};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [codec, more, records @ ..] = input else { return };
    let mut sent = [&[0; 61], records].concat();
    sent[8..12].copy_from_slice(&(49 + records.len() as u32).to_be_bytes());
    (sent[16], sent[22], sent[26], sent[60]) = (2, codec & 7, more & 3, (more & 3) + 1);
    let crc = crc_fast::crc32_iscsi(&sent[21..]);
    sent[17..21].copy_from_slice(&crc.to_be_bytes());
    let batch = RecordBatch::parse(&sent).expect("its frame is right");
    let Ok(plain) = block_on(batch.decompress()) else { return };
    let Ok(max_time_ms) = batch.check_records(&plain, drop) else { return };

    let mut payload = PayloadWriter::default();
    let header =
        BatchHeader { stream: StreamId(1), first: 1, count: batch.count(), appended_us: 0 };
    payload.batch(header, |out| batch.store(max_time_ms, out));
    let stored = batches(&payload.finish()).map(|(_, batch)| batch).collect();
    let mut originals = batch.records(&plain);
    for native in block_on(as_native(stored, 1, usize::MAX)) {
        let mut bytes = Vec::new();
        Converter::default().as_kafka(&native, &mut bytes);
        let again = RecordBatch::parse(&bytes).expect("the broker wrote it");
        for record in again.records(again.plain().expect("it is not compressed")) {
            let original = originals.next().expect("there are no more than were sent");
            assert_eq!(
                (record.time_ms, record.key, record.value),
                (original.time_ms, original.key, original.value)
            );
            assert!(record.each_header().eq(original.each_header()));
        }
    }
    assert!(originals.next().is_none());
});
