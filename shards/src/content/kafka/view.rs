//! Converts Kafka and compacted batches to native ones, and native messages back to Kafka records.
//!
//! The parts of a record that a native message cannot hold go into its extension, so that Kafka's
//! consumers get a dead letter or a redriven copy with nothing lost:
//!
//! ```text
//! extension  time:var null_value:u8 key [shown_bytes:var header_count:var headers]
//! ```
//!
//! `key` is Kafka's nullable field, and null unless the native key differs. The rest is there if
//! the native headers differ. It stands for their first `shown_bytes`.

use mortarmq_storage::record::{
    Batch, BatchHeader, PayloadWriter, batches, put_varint, take_varint,
};

use super::batch::record_batch;
use super::record::{Record, put_field, put_signed, take_field, take_signed};
use crate::content::message::{Content, is_native, put_header, put_messages};
use crate::content::sparse::Sparse;
use crate::model::Origin;

const KEY_MAX_BYTES: usize = 255;
/// The limit on a native publish's headers, less the room for [`ALTERED`].
const HEADERS_MAX_BYTES: usize = (32 << 10) - 32;
const ALTERED: &[u8] = b"mq-altered";
/// A large record batch becomes several native ones of about this size.
const PIECE_BYTES: usize = 64 << 10;

/// Consecutive batches as native ones, from the one that holds `from`. Decompressing can make them
/// much larger, so it ends once they have reached `max_bytes`. A batch with no body stands for
/// messages that compaction has removed.
pub async fn as_native(stored: Vec<Batch>, from: u64, max_bytes: usize) -> Vec<Batch> {
    if stored.iter().all(is_native) {
        return stored;
    }
    native_copy(&stored, from, max_bytes).await
}

/// As [`as_native`], but they share no buffer with the `stored` ones.
pub async fn native_copy(stored: &[Batch], from: u64, max_bytes: usize) -> Vec<Batch> {
    let mut payload = PayloadWriter::default();
    payload.reserve(stored.iter().map(|batch| batch.record().len()).sum());
    for batch in stored {
        if payload.len() >= max_bytes {
            break;
        }
        if let Some(sparse) = Sparse::of(batch) {
            append_runs(&sparse, batch.header, from, &mut payload);
            continue;
        }
        let Some(kafka_batch) = record_batch(batch) else {
            payload.records(batch.record());
            continue;
        };
        // These were checked before they were stored. A record that is unreadable anyway is shown
        // as null.
        let plain = kafka_batch.decompress().await.unwrap_or_default();
        let records = kafka_batch.records(&plain).chain(std::iter::repeat(Record::default()));
        let mut first = from.max(batch.header.first);
        let (mut body, mut spare) = Default::default();
        for (sequence, record) in (batch.header.first..=batch.header.last()).zip(records) {
            if sequence < first {
                continue;
            }
            append_native(&record, &mut spare, &mut body);
            if body.len() >= PIECE_BYTES || sequence == batch.header.last() {
                let header =
                    BatchHeader { first, count: (sequence + 1 - first) as u32, ..batch.header };
                payload.batch(header, |out| out.append(&mut body));
                first = sequence + 1;
            }
        }
    }
    batches(&payload.finish()).map(|(_, batch)| batch).collect()
}

/// Appends a batch for each run of survivors that were appended together, and for each gap.
fn append_runs(sparse: &Sparse<'_>, whole: BatchHeader, from: u64, payload: &mut PayloadWriter) {
    let survivors: Vec<_> =
        sparse.survivors().filter(|survivor| survivor.message.sequence >= from).collect();
    let header = |first: u64, end: u64, appended_us| BatchHeader {
        first,
        count: (end - first) as u32,
        appended_us,
        ..whole
    };
    let mut next = from.max(whole.first);
    for run in survivors.chunk_by(|a, b| {
        (a.message.sequence + 1, a.appended_us) == (b.message.sequence, b.appended_us)
    }) {
        let (first, appended_us) = (run[0].message.sequence, run[0].appended_us);
        if next < first {
            payload.batch(header(next, first, appended_us), |_| ());
        }
        next = first + run.len() as u64;
        payload.batch(header(first, next, appended_us), |out| {
            put_messages(out, run.iter().map(|survivor| survivor.message));
        });
    }
    if next <= whole.last() {
        payload.batch(header(next, whole.last() + 1, whole.appended_us), |_| ());
    }
}

/// Appends a record as a native message.
fn append_native(record: &Record<'_>, [headers, extension]: &mut [Vec<u8>; 2], out: &mut Vec<u8>) {
    let (whole_key, mut are_whole) = (record.key.unwrap_or_default(), true);
    let key = &whole_key[..whole_key.len().min(KEY_MAX_BYTES)];
    headers.clear();
    for (name, value) in record.each_header() {
        let bytes = value.unwrap_or_default();
        let fits = (1..=255).contains(&name.len())
            && str::from_utf8(name).is_ok()
            && headers.len() + 3 + name.len() + bytes.len() <= HEADERS_MAX_BYTES;
        if fits {
            put_header(headers, name, bytes);
        }
        are_whole &= fits && value.is_some();
    }
    let parts =
        [("key", key != whole_key), ("value", record.value.is_none()), ("headers", !are_whole)];
    let altered: Vec<_> = parts.into_iter().filter_map(|(name, is)| is.then_some(name)).collect();

    extension.clear();
    put_signed(extension, record.time_ms);
    extension.push(record.value.is_none().into());
    put_field(extension, record.key.filter(|key| key.is_empty() || key.len() > KEY_MAX_BYTES));
    if !altered.is_empty() {
        put_header(headers, ALTERED, altered.join(",").as_bytes());
        put_varint(extension, headers.len() as u64);
        put_varint(extension, record.header_count.into());
        extension.extend_from_slice(record.headers);
    }
    Origin::default().encode(Origin::default(), out);
    Content { key, headers, value: record.value.unwrap_or_default(), extension }.encode(out);
}

/// A message's whole key and its value, as a compacted topic takes them: an empty native one is
/// null.
pub fn key_and_value<'a>(content: &Content<'a>) -> (Option<&'a [u8]>, Option<&'a [u8]>) {
    let (record, _) = as_record(content, 0, true);
    (record.key, record.value)
}

impl<'a> Content<'a> {
    /// Its whole key, if it has one and came as a record of Kafka's.
    pub fn kafka_key(&self) -> Option<&'a [u8]> {
        key_and_value(self).0.filter(|_| was_record(self))
    }
}

#[inline]
fn was_record(content: &Content<'_>) -> bool {
    !content.extension.is_empty() && !content.extension.starts_with(&crate::content::sqs::MARKER)
}

/// Converts a message to a record. Also returns how many bytes of the native headers the record
/// already includes.
#[inline]
pub(super) fn as_record<'a>(
    content: &Content<'a>,
    time_ms: i64,
    is_compacted: bool,
) -> (Record<'a>, usize) {
    let key = Some(content.key).filter(|key| !key.is_empty());
    let mut record = Record { time_ms, key, value: Some(content.value), ..Record::default() };
    if !was_record(content) {
        record.value = record.value.filter(|value| !is_compacted || !value.is_empty());
        return (record, 0);
    }
    let shown_bytes = restore(&mut record, content.extension).unwrap_or(0);
    (record, shown_bytes)
}

/// Applies an extension, and returns how much of the native headers it stands for.
#[inline]
fn restore<'a>(record: &mut Record<'a>, mut extension: &'a [u8]) -> Option<usize> {
    record.time_ms = take_signed(&mut extension)?;
    record.value = record.value.filter(|_| extension.first() == Some(&0));
    extension = extension.get(1..)?;
    record.key = take_field(&mut extension)?.or(record.key);
    let shown_bytes = take_varint(&mut extension)? as usize;
    (record.header_count, record.headers) = (take_varint(&mut extension)? as u32, extension);
    Some(shown_bytes)
}
