//! The frame of a record batch: its checks, and the fields of its header.

use std::borrow::Cow;

use crc_fast::crc32_iscsi;
use mortarmq_storage::record::Batch;

use super::compression;
use super::error::{BATCH_MAX_BYTES, BadBatch};
use super::record::{Record, Records};

/// What precedes a record batch in the body of a stored batch.
pub const MARKER: [u8; 2] = [0x80, 0];

// Where the header's fields start.
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const MAGIC: usize = 16;
const CRC: usize = 17;
const ATTRIBUTES: usize = 21;
const LAST_DELTA: usize = 23;
const FIRST_TIME: usize = 27;
const MAX_TIME: usize = 35;
const PRODUCER: usize = 43;
const EPOCH: usize = 51;
const SEQUENCE: usize = 53;
const COUNT: usize = 57;
const RECORDS: usize = 61;

/// The attributes that only a broker or a transaction sets.
const RESERVED: i16 = 0x78;
/// The attributes of a batch that ends a transaction.
const TRANSACTIONAL_CONTROL: i16 = 0x30;

/// The record batch that a stored batch holds, unless it is a native one.
#[inline]
pub fn record_batch(batch: &Batch) -> Option<RecordBatch<'_>> {
    RecordBatch::stored(batch.body())
}

/// Who sent a batch idempotently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
    /// Its own number for the first record.
    pub sequence: i32,
}

/// A record batch whose header, at least, is complete.
#[derive(Clone, Copy, Debug)]
pub struct RecordBatch<'a>(&'a [u8]);

impl<'a> RecordBatch<'a> {
    /// Checks all but the records of what a producer sent for one partition.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BadBatch> {
        if bytes.get(MAGIC).is_some_and(|magic| *magic < 2) {
            return Err(BadBatch::OldFormat);
        }
        let batch = (bytes.len() >= RECORDS).then_some(Self(bytes)).ok_or(BadBatch::Corrupt)?;
        let length = u32::from_be_bytes(batch.field(LENGTH)) as usize + LEADER_EPOCH;
        let covered = bytes.get(ATTRIBUTES..length).ok_or(BadBatch::Corrupt)?;
        let count = i32::from_be_bytes(batch.field(COUNT));
        let is_incomplete = |producer: Producer| producer.epoch < 0 || producer.sequence < 0;
        let invalid = |why| Err(BadBatch::Invalid(why));
        if bytes[MAGIC] != 2 || crc32_iscsi(covered).to_be_bytes() != batch.field(CRC) {
            Err(BadBatch::Corrupt)
        } else if length != bytes.len() {
            invalid("a request takes one batch for each partition")
        } else if batch.attributes() & RESERVED != 0 {
            invalid("transactions are not supported, and a producer sets no append time")
        } else if count < 1 || i32::from_be_bytes(batch.field(LAST_DELTA)) != count - 1 {
            invalid("its count and its last offset delta differ")
        } else if batch.producer().is_some_and(is_incomplete) {
            invalid("it has a producer id, but no epoch or no sequence")
        } else {
            Ok(batch)
        }
    }

    /// Whether these bytes, which are not checked yet, name a codec.
    pub fn is_compressed(bytes: &[u8]) -> bool {
        bytes.get(ATTRIBUTES + 1).is_some_and(|low| low & 7 != 0)
    }

    #[inline]
    pub(crate) fn stored(body: &'a [u8]) -> Option<Self> {
        body.strip_prefix(&MARKER).filter(|rest| rest.len() >= RECORDS).map(Self)
    }

    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("the header is whole")
    }

    fn attributes(self) -> i16 {
        i16::from_be_bytes(self.field(ATTRIBUTES))
    }

    pub fn count(self) -> u32 {
        u32::from_be_bytes(self.field(COUNT))
    }

    pub fn max_time_ms(self) -> i64 {
        i64::from_be_bytes(self.field(MAX_TIME))
    }

    /// Its producer, if that is idempotent.
    pub fn producer(self) -> Option<Producer> {
        let id = i64::from_be_bytes(self.field(PRODUCER));
        let epoch = i16::from_be_bytes(self.field(EPOCH));
        let sequence = i32::from_be_bytes(self.field(SEQUENCE));
        (id >= 0).then_some(Producer { id, epoch, sequence })
    }

    /// The bytes of its records, unless they are compressed.
    pub fn plain(self) -> Option<&'a [u8]> {
        (self.attributes() & 7 == 0).then(|| &self.0[RECORDS..])
    }

    /// The bytes of its records. It yields to other tasks while it decompresses many.
    pub async fn decompress(self) -> Result<Cow<'a, [u8]>, BadBatch> {
        self.decompress_within(BATCH_MAX_BYTES).await
    }

    /// The same, with a lower limit. Under 128 KiB it never yields.
    pub async fn decompress_within(self, max_bytes: usize) -> Result<Cow<'a, [u8]>, BadBatch> {
        compression::expand(self.attributes() & 7, &self.0[RECORDS..], max_bytes).await
    }

    /// Walks its records, given their bytes.
    pub fn records<'b>(self, plain: &'b [u8]) -> Records<'b> {
        Records { rest: plain, first_ms: i64::from_be_bytes(self.field(FIRST_TIME)), index: 0 }
    }

    /// Checks its records, given their bytes, and returns their latest timestamp. `each_key` sees
    /// their keys on the way.
    #[inline]
    pub fn check_records<'b>(
        self,
        plain: &'b [u8],
        mut each_key: impl FnMut(Option<&'b [u8]>),
    ) -> Result<i64, BadBatch> {
        let mut records = self.records(plain);
        let (count, max_time_ms) = (records.by_ref())
            .inspect(|record| each_key(record.key))
            .fold((0, i64::MIN), |(count, latest), record| (count + 1, latest.max(record.time_ms)));
        match records.rest.is_empty() && count == self.count() {
            true => Ok(max_time_ms),
            false => Err(BadBatch::Invalid("its records are malformed, or not as many as it says")),
        }
    }

    /// Appends the body of a stored batch. Some clients leave the latest timestamp to the broker.
    pub fn store(self, max_time_ms: i64, out: &mut Vec<u8>) {
        out.reserve(MARKER.len() + self.0.len());
        out.extend_from_slice(&MARKER);
        let start = out.len();
        out.extend_from_slice(self.0);
        if max_time_ms != self.max_time_ms() {
            set(&mut out[start..], MAX_TIME, &max_time_ms.to_be_bytes());
            sign(&mut out[start..]);
        }
    }

    /// The batch as a consumer gets it: a new start, which the CRC does not cover, and the rest.
    #[inline]
    pub fn placed(self, offset: u64, leader_epoch: u32) -> ([u8; MAGIC], &'a [u8]) {
        let mut start = self.field(0);
        set(&mut start, 0, &offset.to_be_bytes());
        set(&mut start, LEADER_EPOCH, &leader_epoch.to_be_bytes());
        (start, &self.0[MAGIC..])
    }
}

/// Sets the leader epoch of whole batches that lie end to end. Their CRCs do not cover it.
#[inline]
pub fn set_leader_epoch(mut batches: &mut [u8], epoch: u32) {
    while !batches.is_empty() {
        set(batches, LEADER_EPOCH, &epoch.to_be_bytes());
        let length = u32::from_be_bytes(RecordBatch(batches).field(LENGTH)) as usize;
        batches = &mut batches[LEADER_EPOCH + length..];
    }
}

fn set(batch: &mut [u8], at: usize, field: &[u8]) {
    batch[at..at + field.len()].copy_from_slice(field);
}

fn sign(batch: &mut [u8]) {
    set(batch, CRC, &crc32_iscsi(&batch[ATTRIBUTES..]).to_be_bytes());
}

/// Appends an uncompressed record batch to a buffer.
pub struct BatchWriter<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    count: i32,
    /// How many offsets it covers so far. To raise it leaves some out.
    pub(super) span: u32,
    /// The first timestamp, and the latest.
    times_ms: Option<(i64, i64)>,
}

impl<'a> BatchWriter<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        let start = out.len();
        out.resize(start + RECORDS, 0);
        Self { out, start, count: 0, span: 0, times_ms: None }
    }

    /// Appends a control batch that commits no real transaction. Every consumer skips it.
    pub(super) fn marker(offset: u64, time_ms: i64, out: &'a mut Vec<u8>) {
        // The key is a version and the type COMMIT. The value is a version and a coordinator's
        // epoch.
        let (key, value) = (Some(&[0, 0, 0, 1][..]), Some(&[0; 6][..]));
        let mut writer = Self::new(out);
        set(&mut writer.out[writer.start..], ATTRIBUTES, &TRANSACTIONAL_CONTROL.to_be_bytes());
        writer.push(&Record { time_ms, key, value, ..Record::default() });
        writer.finish(offset, None);
    }

    #[inline]
    pub fn push(&mut self, record: &Record<'_>) {
        let (first, latest) = self.times_ms.get_or_insert((record.time_ms, record.time_ms));
        *latest = record.time_ms.max(*latest);
        record.encode(*first, self.span as i32, self.out);
        (self.count, self.span) = (self.count + 1, self.span + 1);
    }

    /// Fills in the header.
    pub fn finish(self, offset: u64, producer: Option<Producer>) {
        let batch = &mut self.out[self.start..];
        let (first_ms, latest_ms) = self.times_ms.unwrap_or_default();
        let producer = producer.unwrap_or(Producer { id: -1, epoch: -1, sequence: -1 });
        set(batch, 0, &offset.to_be_bytes());
        set(batch, LENGTH, &((batch.len() - LEADER_EPOCH) as u32).to_be_bytes());
        set(batch, MAGIC, &[2]);
        set(batch, LAST_DELTA, &(self.span as i32 - 1).to_be_bytes());
        set(batch, FIRST_TIME, &first_ms.to_be_bytes());
        set(batch, MAX_TIME, &latest_ms.to_be_bytes());
        set(batch, PRODUCER, &producer.id.to_be_bytes());
        set(batch, EPOCH, &producer.epoch.to_be_bytes());
        set(batch, SEQUENCE, &producer.sequence.to_be_bytes());
        set(batch, COUNT, &self.count.to_be_bytes());
        sign(batch);
    }
}
