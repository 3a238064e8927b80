//! Shows stored batches to Kafka's readers.

use mortarmq_storage::record::Batch;

use super::record::put_field;
use super::view::as_record;
use super::{BatchWriter, Record, record_batch};
use crate::content::message::{Message, Messages, each_header};
use crate::content::sparse::Sparse;

/// What differs in a compacted topic. The default is for any other.
#[derive(Clone, Debug, Default)]
pub struct Lens {
    /// An empty native value is a tombstone, and so null.
    pub is_compacted: bool,
    /// The sequences to leave out, in order.
    pub hidden: Vec<u64>,
}

impl Lens {
    /// Appends a batch as a record batch.
    pub fn as_kafka(&self, batch: &Batch, out: &mut Vec<u8>) {
        let first = batch.header.first;
        if let Some(foreign) = record_batch(batch) {
            return foreign.copy(first - 1, out);
        }
        let mut writer = BatchWriter::new(out);
        self.each_record(batch, |sequence, record| {
            writer.skip_to((sequence - first) as u32);
            writer.push(record);
        });
        writer.skip_to(batch.header.count);
        writer.finish(first - 1, None);
    }

    /// Gives `each` the records of a batch that is not Kafka's own, with their sequences.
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
            Some(sparse) => sparse.survivors().for_each(|own| show(own.message, own.appended_us)),
            None => Messages::of(batch).for_each(|own| show(own, batch.header.appended_us)),
        }
    }
}
