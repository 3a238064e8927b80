//! How messages are laid out in a batch.
//!
//! ```text
//! message  step:var [producer:u64 producer_seq:var] content
//! content  shape:var [key_len:u8 key] [headers_len:var headers] value
//! ```
//!
//! `step` 0 introduces a producer and its seq; otherwise the producer is the previous message's
//! (0 at the start of a batch) and its seq is `step - 1` higher. `shape` is the value's length
//! times four, plus 1 with a key and 2 with headers. A 100-byte value costs three more bytes.
//!
//! A `key_len` of 0 is followed by `extension_len:var extension`, and then by the true `key_len`.

use mortarmq_storage::record::{Batch, put_varint, take_varint};

use crate::model::Origin;

const HAS_KEY: u64 = 1;
const HAS_HEADERS: u64 = 2;

/// What a producer sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Content<'a> {
    /// At most 255 bytes.
    pub key: &'a [u8],
    /// Repeated `name_len:u8`, name, big-endian `value_len:u16`, value. Empty if there are none.
    pub headers: &'a [u8],
    pub value: &'a [u8],
    /// The parts of a copied Kafka record, or of an SQS message, that the fields above cannot hold.
    pub extension: &'a [u8],
}

/// The names and values in [`Content::headers`].
pub fn each_header(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let length = *rest.split_off_first()?;
        let name = rest.split_off(..usize::from(length))?;
        let length = u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?);
        Some((name, rest.split_off(..usize::from(length))?))
    })
}

/// Appends a header in the layout of [`Content::headers`]. Its lengths must fit their fields.
pub fn put_header(headers: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    headers.push(name.len() as u8);
    headers.extend_from_slice(name);
    headers.extend_from_slice(&(value.len() as u16).to_be_bytes());
    headers.extend_from_slice(value);
}

impl<'a> Content<'a> {
    #[inline]
    pub fn new(key: &'a [u8], headers: &'a [u8], value: &'a [u8]) -> Self {
        Self { key, headers, value, extension: &[] }
    }

    /// Appends the stored form, and returns its length.
    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) -> u32 {
        let start = out.len();
        let has_key = if self.key.is_empty() && self.extension.is_empty() { 0 } else { HAS_KEY };
        let has_headers = if self.headers.is_empty() { 0 } else { HAS_HEADERS };
        put_varint(out, (self.value.len() as u64) << 2 | has_key | has_headers);
        if has_key != 0 {
            if !self.extension.is_empty() {
                out.push(0);
                put_varint(out, self.extension.len() as u64);
                out.extend_from_slice(self.extension);
            }
            out.push(u8::try_from(self.key.len()).expect("a key is at most 255 bytes"));
            out.extend_from_slice(self.key);
        }
        if has_headers != 0 {
            put_varint(out, self.headers.len() as u64);
            out.extend_from_slice(self.headers);
        }
        out.extend_from_slice(self.value);
        (out.len() - start) as u32
    }

    #[inline(always)]
    pub(crate) fn take(input: &mut &'a [u8]) -> Option<Self> {
        let shape = take_varint(input)?;
        let mut content = Self::default();
        if shape & HAS_KEY != 0 {
            let mut length = *input.split_off_first()?;
            if length == 0 {
                let bytes = take_varint(input)?;
                content.extension = input.split_off(..bytes as usize)?;
                length = *input.split_off_first()?;
            }
            content.key = input.split_off(..usize::from(length))?;
        }
        if shape & HAS_HEADERS != 0 {
            let length = take_varint(input)?;
            content.headers = input.split_off(..length as usize)?;
        }
        content.value = input.split_off(..(shape >> 2) as usize)?;
        Some(content)
    }
}

impl Origin {
    /// Appends what precedes a message's content, given the origin of the message before it.
    #[inline(always)]
    pub fn encode(self, previous: Self, out: &mut Vec<u8>) {
        let step = self.seq.checked_sub(previous.seq).and_then(|rise| rise.checked_add(1));
        match step {
            Some(step) if self.producer == previous.producer => put_varint(out, step),
            _ => {
                out.push(0);
                out.extend_from_slice(&self.producer.to_le_bytes());
                put_varint(out, self.seq);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn take(previous: Self, input: &mut &[u8]) -> Option<Self> {
        match take_varint(input)? {
            0 => {
                let producer = u64::from_le_bytes(input.split_off(..8)?.try_into().ok()?);
                Some(Self { producer, seq: take_varint(input)? })
            }
            step => Some(Self { seq: previous.seq.checked_add(step - 1)?, ..previous }),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// Its position in the partition.
    pub sequence: u64,
    pub origin: Origin,
    pub content: Content<'a>,
}

/// A position between two messages of a batch. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// How many bytes of the body, and how many messages, precede it.
    offset: u32,
    passed: u32,
    previous: Origin,
}

impl Position {
    /// The sequence of the message of `batch` that follows.
    pub fn sequence(&self, batch: &Batch) -> u64 {
        batch.header.first + u64::from(self.passed)
    }
}

/// Iterates over the messages of a native batch. See [`super::kafka::as_native`] for the others.
#[derive(Clone, Debug)]
pub struct Messages<'a> {
    body: &'a [u8],
    first: u64,
    position: Position,
}

impl<'a> Messages<'a> {
    pub fn at(batch: &'a Batch, position: Position) -> Self {
        let body = if is_native(batch) { batch.body() } else { &[] };
        Self { body, first: batch.header.first, position }
    }

    pub fn of(batch: &'a Batch) -> Self {
        Self::at(batch, Position::default())
    }

    pub fn position(&self) -> Position {
        self.position
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Message<'a>> {
        let mut rest = self.body.get(self.position.offset as usize..)?;
        let origin = Origin::take(self.position.previous, &mut rest)?;
        let content = Content::take(&mut rest)?;
        let sequence = self.first + u64::from(self.position.passed);
        self.position = Position {
            offset: (self.body.len() - rest.len()) as u32,
            passed: self.position.passed + 1,
            previous: origin,
        };
        Some(Message { sequence, origin, content })
    }
}

/// Appends consecutive messages as the body of a native batch.
pub(crate) fn put_messages<'a>(out: &mut Vec<u8>, messages: impl Iterator<Item = Message<'a>>) {
    let mut previous = Origin::default();
    for Message { origin, content, .. } in messages {
        origin.encode(previous, out);
        content.encode(out);
        previous = origin;
    }
}

/// Who published each message of a batch.
pub(crate) fn origins(batch: &Batch) -> impl Iterator<Item = Origin> {
    Messages::of(batch).map(|message| message.origin)
}

/// Whether a batch is native. The other kinds start with a varint that has a redundant byte.
#[inline]
pub(crate) fn is_native(batch: &Batch) -> bool {
    !matches!(batch.body(), [0x80..=0xff, 0, ..])
}
