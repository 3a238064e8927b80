//! The records inside an entry's payload.
//!
//! A *batch* holds consecutive items of one stream and has a CRC of its own, so it can be read
//! without its neighbours. A *control record* is opaque to the log and lives only as long as its
//! entry.
//!
//! ```text
//! control 0x01 | length:u32 | body
//! batch   0x02 | length:u32 | crc:u32 | stream:var | first:var | count:var | appended_us:u64 | body
//! ```
//!
//! Integers are little-endian and `var` is LEB128. `length` and `crc` cover what follows them.

use bytes::Bytes;

use crate::Range;
pub use crate::ids::StreamId;

const CONTROL: u8 = 1;
const BATCH: u8 = 2;
const PREFIX_BYTES: usize = 5;
const CRC_BYTES: usize = 4;

/// Where a batch lies in its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub stream: StreamId,
    /// The sequence of the first item, from 1.
    pub first: u64,
    /// How many items there are, at least one.
    pub count: u32,
    /// When the items were appended, in microseconds of Unix time.
    pub appended_us: u64,
}

impl BatchHeader {
    #[inline]
    pub fn last(&self) -> u64 {
        self.first + (u64::from(self.count) - 1)
    }

    pub fn range(&self) -> Range {
        Range { stream: self.stream, first: self.first, last: self.last() }
    }
}

/// A batch record, sharing the buffer that it was parsed from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub header: BatchHeader,
    record: Bytes,
    body_at: u8,
}

impl Batch {
    /// The items, in the writer's own encoding.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.record[usize::from(self.body_at)..]
    }

    /// The bytes of the record that precede the body. They include its CRC, so they tell a true
    /// copy from any other batch.
    pub fn head(&self) -> &[u8] {
        &self.record[..usize::from(self.body_at)]
    }

    /// The whole record as stored, which is itself a valid payload.
    #[inline]
    pub fn record(&self) -> &Bytes {
        &self.record
    }

    /// Whether the record's bytes match its CRC.
    pub fn is_intact(&self) -> bool {
        let (crc, covered) = self.record[PREFIX_BYTES..].split_at(CRC_BYTES);
        crc == crc32fast::hash(covered).to_le_bytes()
    }
}

/// One record of a payload. Only the writer can decode a control record's bytes into a `C`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record<C = Bytes> {
    Control(C),
    Batch(Batch),
}

/// Iterates over the records of a payload. A malformed one is `None`, and the last. It checks no
/// CRC.
pub fn records(payload: &Bytes) -> impl Iterator<Item = Option<Record>> + '_ {
    places(payload).map(|place| {
        place.map(|place| match place.header {
            Some(header) => Record::Batch(place.batch(header, payload)),
            None => Record::Control(payload.slice(place.body..place.end)),
        })
    })
}

/// Iterates over the batches of a payload, each with its offset, up to any malformed record.
pub fn batches(payload: &Bytes) -> impl Iterator<Item = (usize, Batch)> + '_ {
    batch_places(payload).map(|(header, place)| (place.start, place.batch(header, payload)))
}

/// Where a record lies in its payload.
pub(crate) struct RecordPlace {
    pub start: usize,
    pub body: usize,
    pub end: usize,
    /// A control record has none.
    header: Option<BatchHeader>,
}

impl RecordPlace {
    #[inline]
    fn batch(&self, header: BatchHeader, payload: &Bytes) -> Batch {
        let (record, body_at) = (payload.slice(self.start..self.end), self.body - self.start);
        Batch { header, record, body_at: body_at as u8 }
    }
}

/// As [`batches`], for those who need no share of the buffer.
pub(crate) fn batch_places(payload: &[u8]) -> impl Iterator<Item = (BatchHeader, RecordPlace)> {
    places(payload).flatten().filter_map(|place| Some((place.header?, place)))
}

fn places(payload: &[u8]) -> impl Iterator<Item = Option<RecordPlace>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let place = (offset < payload.len()).then(|| parse(payload, offset))?;
        offset = place.as_ref().map_or(payload.len(), |place| place.end);
        Some(place)
    })
}

#[inline]
fn parse(payload: &[u8], start: usize) -> Option<RecordPlace> {
    let (&kind, rest) = payload[start..].split_first()?;
    let (length, rest) = rest.split_first_chunk()?;
    let content = rest.get(..u32::from_le_bytes(*length) as usize)?;
    let (header, body) = match kind {
        CONTROL => (None, content),
        BATCH => {
            let mut rest = content.get(CRC_BYTES..)?;
            let stream = StreamId(take_varint(&mut rest)?);
            let first = take_varint(&mut rest).filter(|&first| first > 0)?;
            let count = u32::try_from(take_varint(&mut rest)?).ok().filter(|&count| count > 0)?;
            first.checked_add(count.into())?;
            let (appended_us, body) = rest.split_first_chunk()?;
            let appended_us = u64::from_le_bytes(*appended_us);
            (Some(BatchHeader { stream, first, count, appended_us }), body)
        }
        _ => return None,
    };
    let end = start + PREFIX_BYTES + content.len();
    Some(RecordPlace { start, body: end - body.len(), end, header })
}

/// Builds a payload, record by record.
#[derive(Debug, Default)]
pub struct PayloadWriter {
    buffer: Vec<u8>,
}

impl PayloadWriter {
    /// The most bytes that a record adds to its body.
    pub const OVERHEAD_BYTES: usize = PREFIX_BYTES + CRC_BYTES + 10 + 10 + 5 + 8;

    pub fn reserve(&mut self, bytes: usize) {
        self.buffer.reserve(bytes);
    }

    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Adds a control record, with a value that has a stored layout.
    pub fn control(&mut self, record: &impl serde::Serialize) {
        let start = self.begin(CONTROL);
        self.buffer = super::layout::encode(record, std::mem::take(&mut self.buffer));
        self.end(start);
    }

    /// Adds a batch, whose body `write` appends.
    pub fn batch(&mut self, header: BatchHeader, write: impl FnOnce(&mut Vec<u8>)) {
        assert!(header.first > 0 && header.count > 0, "an empty batch: {header:?}");
        let start = self.begin(BATCH);
        self.buffer.extend_from_slice(&[0; CRC_BYTES]);
        put_varint(&mut self.buffer, header.stream.0);
        put_varint(&mut self.buffer, header.first);
        put_varint(&mut self.buffer, header.count.into());
        self.buffer.extend_from_slice(&header.appended_us.to_le_bytes());
        write(&mut self.buffer);
        let (crc, covered) = self.buffer[start..].split_at_mut(CRC_BYTES);
        crc.copy_from_slice(&crc32fast::hash(covered).to_le_bytes());
        self.end(start);
    }

    /// Adds the records of another payload.
    pub fn records(&mut self, payload: &[u8]) {
        self.buffer.extend_from_slice(payload);
    }

    /// The payload, in an allocation at most an eighth larger, so that caches can count its length.
    pub fn finish(mut self) -> Bytes {
        if self.buffer.capacity() - self.buffer.len() > self.buffer.len() / 8 {
            self.buffer = self.buffer.as_slice().to_vec();
        }
        self.buffer.into()
    }

    fn begin(&mut self, kind: u8) -> usize {
        self.buffer.extend_from_slice(&[kind, 0, 0, 0, 0]);
        self.buffer.len()
    }

    fn end(&mut self, start: usize) {
        let length = u32::try_from(self.buffer.len() - start).expect("a record is under 4 GiB");
        self.buffer[start - 4..start].copy_from_slice(&length.to_le_bytes());
    }
}

/// Appends `value` as LEB128.
#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// How many bytes `value` takes as LEB128.
#[inline]
pub fn varint_bytes(value: u64) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

/// Takes a LEB128 number off the front of `input`.
#[inline]
pub fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let (&byte, rest) = input.split_first()?;
        *input = rest;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
