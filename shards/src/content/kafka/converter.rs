//! Converts stored batches to record batches for Kafka's consumers.

use mortarmq_storage::record::Batch;
use serde::{Deserialize, Serialize};

use super::batch::{BatchWriter, record_batch};
use super::record::{Record, put_field};
use super::view::as_record;
use crate::content::message::{Message, Messages, each_header};
use crate::content::sparse::Sparse;

/// The settings for converting one partition's batches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Converter {
    /// An empty native value is a tombstone, and so null.
    pub is_compacted: bool,
    /// The sequences to leave out, in order.
    pub hidden: Vec<u64>,
}

impl Converter {
    /// Appends a batch as a record batch. Says whether its last offset has no record.
    pub fn as_kafka(&self, batch: &Batch, out: &mut Vec<u8>) -> bool {
        if let Some(kafka_batch) = record_batch(batch) {
            let (start, rest) = kafka_batch.placed(batch.header.first - 1, 0);
            out.extend_from_slice(&start);
            out.extend_from_slice(rest);
            return false;
        }
        let mut writer = self.write_records(batch, out);
        let ends_in_gap = writer.span < batch.header.count;
        writer.span = batch.header.count;
        writer.finish(batch.header.first - 1, None);
        ends_in_gap
    }

    /// Appends a batch that ends in a gap, with a control record at its last offset.
    ///
    /// Clients know that a response can end so, since a transaction's does. After a bare gap,
    /// kafkajs asks for the same offset for ever, and librdkafka commits short of the end.
    pub fn as_kafka_with_marker(&self, batch: &Batch, out: &mut Vec<u8>) {
        let start = out.len();
        match self.write_records(batch, out) {
            writer if writer.span > 0 => writer.finish(batch.header.first - 1, None),
            _ => out.truncate(start),
        }
        let time_ms = (batch.header.appended_us / 1000) as i64;
        BatchWriter::marker(batch.header.last() - 1, time_ms, out);
    }

    fn write_records<'a>(&self, batch: &Batch, out: &'a mut Vec<u8>) -> BatchWriter<'a> {
        let mut writer = BatchWriter::new(out);
        self.each_record(batch, |sequence, record| {
            writer.span = (sequence - batch.header.first) as u32;
            writer.push(record);
        });
        writer
    }

    /// Gives `each` the records of a batch that is not in Kafka's format, with their sequences.
    #[inline]
    pub fn each_record(&self, batch: &Batch, mut each: impl FnMut(u64, &Record<'_>)) {
        let mut headers = Vec::new();
        let mut show = |Message { sequence, content, .. }: Message<'_>, appended_us: u64| {
            let (mut record, shown_bytes) =
                as_record(&content, (appended_us / 1000) as i64, self.is_compacted);
            if content.headers.len() > shown_bytes {
                headers.clear();
                headers.extend_from_slice(record.headers);
                for (name, value) in each_header(&content.headers[shown_bytes..]) {
                    put_field(&mut headers, Some(name));
                    put_field(&mut headers, Some(value));
                    record.header_count += 1;
                }
                record.headers = &headers;
            }
            if self.hidden.binary_search(&sequence).is_err() {
                each(sequence, &record);
            }
        };
        match Sparse::of(batch) {
            Some(sparse) => {
                sparse.survivors().for_each(|survivor| show(survivor.message, survivor.appended_us))
            }
            None => Messages::of(batch).for_each(|message| show(message, batch.header.appended_us)),
        }
    }
}
