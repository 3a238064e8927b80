//! Kafka's primitive types, in their classic and their flexible forms.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{BufMut, Bytes};
use mortarmq_shards::content::kafka::{put_varint, take_varint};

use super::fault::Outcome;

/// The most array elements in one request. Each takes more memory than it does on the wire.
const ELEMENTS_MAX: usize = 262_144;
const NARROW_ELEMENTS_MAX: usize = 4096;

/// About how much of a long list is written in one turn of the executor.
const TURN_BYTES: usize = 16 << 10;

/// What a response says of authorized operations when they are not known.
pub const NO_OPERATIONS: i32 = i32::MIN;

/// A request that does not follow its schema. It ends the connection.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

pub type Parsed<T = ()> = Result<T, Malformed>;

/// Reads one request. After a failure it yields zeros, and [`Reader::finish`] returns the error.
/// Nothing is allocated for a count or a length until the bytes for it have been read.
#[derive(Clone)]
pub struct Reader<'a> {
    pub version: i16,
    pub is_flexible: bool,
    rest: &'a [u8],
    elements: usize,
    has_failed: bool,
}

macro_rules! integers {
    ($($name:ident),+) => {
        impl Reader<'_> {
            $(pub fn $name(&mut self) -> $name {
                $name::from_be_bytes(self.fixed())
            })+
        }

        impl Writer {
            $(pub fn $name(&mut self, number: $name) -> &mut Self {
                self.out.put_slice(&number.to_be_bytes());
                self
            })+
        }
    };
}
integers!(i8, i16, i32, i64, u128);

impl<'a> Reader<'a> {
    pub fn new(rest: &'a [u8]) -> Self {
        Self { version: 0, is_flexible: false, rest, elements: 0, has_failed: false }
    }

    /// A reader that also fails on a request which names very many things.
    pub fn narrow(self) -> Self {
        Self { elements: ELEMENTS_MAX - NARROW_ELEMENTS_MAX, ..self }
    }

    fn fail<T: Default>(&mut self) -> T {
        (self.rest, self.has_failed) = (&[], true);
        T::default()
    }

    fn take(&mut self, bytes: usize) -> &'a [u8] {
        self.rest.split_off(..bytes).unwrap_or_else(|| self.fail())
    }

    fn fixed<const N: usize>(&mut self) -> [u8; N] {
        self.take(N).try_into().unwrap_or([0; N])
    }

    fn varint(&mut self) -> usize {
        let number = take_varint(&mut self.rest).and_then(|number| u32::try_from(number).ok());
        number.map_or_else(|| self.fail(), |number| number as usize)
    }

    fn length(&mut self, classic: fn(&mut Self) -> i32) -> Option<usize> {
        if self.is_flexible { self.varint().checked_sub(1) } else { classic(self).try_into().ok() }
    }

    /// Reads a field that was added in `version`.
    pub fn since<T>(&mut self, version: i16, read: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (self.version >= version).then(|| read(self))
    }

    pub fn bool(&mut self) -> bool {
        self.i8() != 0
    }

    /// Null is read as empty.
    pub fn bytes(&mut self) -> &'a [u8] {
        self.length(Self::i32).map_or(&[], |length| self.take(length))
    }

    pub fn nullable_string(&mut self) -> Option<&'a str> {
        let length = self.length(|r| r.i16().into())?;
        let text = str::from_utf8(self.take(length)).ok().filter(|_| length <= i16::MAX as usize);
        text.or_else(|| self.fail())
    }

    /// Null is read as empty.
    pub fn string(&mut self) -> &'a str {
        self.nullable_string().unwrap_or_default()
    }

    fn nullable_array<T>(&mut self, mut read: impl FnMut(&mut Self) -> T) -> Option<Vec<T>> {
        let count = self.length(Self::i32)?;
        self.elements += count;
        if count > self.rest.len() || self.elements > ELEMENTS_MAX {
            return self.fail();
        }
        Some((0..count).map_while(|_| (!self.has_failed).then(|| read(self))).collect())
    }

    pub fn array<T>(&mut self, read: impl FnMut(&mut Self) -> T) -> Vec<T> {
        self.nullable_array(read).unwrap_or_default()
    }

    pub fn nullable_structs<T>(&mut self, mut read: impl FnMut(&mut Self) -> T) -> Option<Vec<T>> {
        self.nullable_array(|r| (read(r), r.tags()).0)
    }

    pub fn structs<T>(&mut self, read: impl FnMut(&mut Self) -> T) -> Vec<T> {
        self.nullable_structs(read).unwrap_or_default()
    }

    /// Topics by name, each with some of its partitions.
    pub fn topics<T>(&mut self, mut read: impl FnMut(&mut Self) -> T) -> ByTopic<'a, T> {
        self.structs(|r| (r.string(), r.structs(|r| (r.i32(), read(r)))))
    }

    /// Skips the tagged fields that end a flexible structure.
    pub fn tags(&mut self) {
        for _ in 0..if self.is_flexible { self.varint() } else { 0 } {
            let (_tag, length) = (self.varint(), self.varint());
            self.take(length);
            if self.has_failed {
                break;
            }
        }
    }

    pub fn check(&self) -> Parsed {
        if self.has_failed { Err(Malformed) } else { Ok(()) }
    }

    /// Ends a request. A handler must not act on the request until this has succeeded.
    pub fn finish(&mut self) -> Parsed {
        self.tags();
        self.check()
    }
}

/// Topics by name, each with something for some of its partitions by number.
pub type ByTopic<'a, T> = Vec<(&'a str, Vec<(i32, T)>)>;

/// Like [`ByTopic`], with owned names so that it can outlive the request.
pub type ByName<T> = Vec<(String, Vec<(i32, T)>)>;

/// What every partition of every topic has.
pub fn partitions<N, T>(topics: &[(N, Vec<(i32, T)>)]) -> impl Iterator<Item = &T> {
    topics.iter().flat_map(|(_, partitions)| partitions).map(|(_, fields)| fields)
}

/// Keeps only the last entry for each partition, so that naming one again costs nothing.
pub fn drop_repeats<T>(topics: &mut ByTopic<'_, T>) {
    let mut by_topic = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, partitions) in topics.iter_mut().rev() {
        let seen = by_topic.entry(*name).or_default();
        partitions.reverse();
        partitions.retain(|(number, _)| seen.insert(*number));
        partitions.reverse();
    }
}

/// Replaces what each partition has, given its topic's name and its number.
pub fn map_partitions<'a, T, U>(
    topics: ByTopic<'a, T>,
    mut map: impl FnMut(&'a str, i32, T) -> U,
) -> ByTopic<'a, U> {
    let map_topic = |(name, partitions): (_, Vec<_>)| {
        let each = |(number, fields)| (number, map(name, number, fields));
        (name, partitions.into_iter().map(each).collect())
    };
    topics.into_iter().map(map_topic).collect()
}

/// Writes one response. The default writes bare fields, in their classic forms.
#[derive(Default)]
pub struct Writer {
    pub version: i16,
    is_flexible: bool,
    pub out: Vec<u8>,
    lent: Vec<(usize, Bytes)>,
    lent_bytes: usize,
    start: usize,
    /// Whether the struct that is being written has its tagged fields already.
    is_tagged: bool,
}

impl Writer {
    /// Appends to `out`. The header's tagged fields are left to the caller.
    pub fn new(mut out: Vec<u8>, correlation: i32, version: i16, is_flexible: bool) -> Self {
        let start = out.len();
        out.put_i32(0);
        out.put_i32(correlation);
        Self { version, is_flexible, out, lent: Vec::new(), lent_bytes: 0, start, is_tagged: false }
    }

    fn length(&mut self, length: Option<usize>, classic_bytes: usize) {
        if !self.is_flexible {
            return self.out.put_int(length.map_or(-1, |length| length as i64), classic_bytes);
        }
        put_varint(&mut self.out, length.map_or(0, |length| length as u64 + 1));
    }

    /// Writes a field that was added in `version`.
    pub fn since(&mut self, version: i16, write: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        if self.version >= version { write(self) } else { self }
    }

    /// The throttle time. A token's rate is kept by reading more slowly, so it is always 0.
    pub fn throttle(&mut self, since: i16) -> &mut Self {
        self.since(since, |w| w.i32(0))
    }

    pub fn bool(&mut self, flag: bool) -> &mut Self {
        self.i8(flag.into())
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.length(Some(bytes.len()), 4);
        self.out.put_slice(bytes);
        self
    }

    /// Writes a bytes field that `write` appends in place, and returns its length.
    pub fn bytes_with(&mut self, write: impl FnOnce(&mut Self)) -> usize {
        self.out.put_i32(0);
        let (start, before) = (self.out.len(), self.written_bytes());
        write(self);
        let length = self.written_bytes() - before;
        // A varint may be longer than it needs to be.
        let padded = [0, 7, 14, 21]
            .map(|shift| ((length + 1) >> shift) as u8 & 0x7f | u8::from(shift < 21) << 7);
        let prefix = if self.is_flexible { padded } else { (length as u32).to_be_bytes() };
        self.out[start - 4..start].copy_from_slice(&prefix);
        length
    }

    /// Writes a `part` of a buffer. A large one is not copied.
    #[inline]
    pub fn lend(&mut self, buffer: &Bytes, part: &[u8]) {
        if part.len() < LENT_MIN_BYTES {
            return self.out.put_slice(part);
        }
        self.lent.push((self.out.len(), buffer.slice_ref(part)));
        self.lent_bytes += part.len();
    }

    pub fn written_bytes(&self) -> usize {
        self.out.len() + self.lent_bytes
    }

    pub fn nullable_string(&mut self, text: Option<&str>) -> &mut Self {
        let text = text.map(|text| &text[..text.floor_char_boundary(i16::MAX as usize)]);
        self.length(text.map(str::len), 2);
        self.out.put_slice(text.unwrap_or_default().as_bytes());
        self
    }

    pub fn string(&mut self, text: &str) -> &mut Self {
        self.nullable_string(Some(text))
    }

    pub fn code<T>(&mut self, outcome: &Outcome<T>) -> &mut Self {
        self.i16(outcome.as_ref().map_or_else(|fault| fault.code as i16, |_| 0))
    }

    pub fn reason<T>(&mut self, outcome: &Outcome<T>) -> &mut Self {
        self.nullable_string(outcome.as_ref().err().and_then(|fault| fault.reason.as_deref()))
    }

    pub fn empty_array(&mut self) -> &mut Self {
        self.length(Some(0), 4);
        self
    }

    pub fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let items = items.into_iter();
        self.length(Some(items.len()), 4);
        items.fold(self, |w, item| write(w, item))
    }

    pub fn structs<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.array(items, |w, item| write(w, item).tags())
    }

    /// As [`Writer::structs`], for a list that can be long. It lets other tasks run meanwhile.
    pub async fn many_structs<T>(
        &mut self,
        items: Vec<T>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) {
        self.length(Some(items.len()), 4);
        for item in items {
            let turns = self.out.len() / TURN_BYTES;
            write(self, item).tags();
            if self.out.len() / TURN_BYTES > turns {
                futures_lite::future::yield_now().await;
            }
        }
    }

    /// Topics by name, each with its partitions by number.
    pub fn topics<T>(
        &mut self,
        topics: Vec<(impl AsRef<str>, Vec<(i32, T)>)>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.structs(topics, |w, (name, partitions)| {
            w.string(name.as_ref())
                .structs(partitions, |w, (number, fields)| write(w.i32(number), fields))
        })
    }

    /// Ends a struct of a flexible version with one tagged field. Its tag and length must be under
    /// 128.
    pub fn tag(&mut self, tag: u8, write: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.out.extend([1, tag, 0]);
        let start = self.out.len();
        write(self);
        self.out[start - 1] = (self.out.len() - start) as u8;
        self.is_tagged = true;
        self
    }

    pub fn tags(&mut self) -> &mut Self {
        let is_tagged = std::mem::take(&mut self.is_tagged);
        self.out.extend((self.is_flexible && !is_tagged).then_some(0));
        self
    }

    /// Ends a message to which nothing was lent.
    pub fn finish(self) -> Vec<u8> {
        assert!(self.lent.is_empty(), "a part of the message would be missing");
        self.into_response().bytes
    }

    pub fn into_response(mut self) -> Response {
        self.tags();
        let length = (self.written_bytes() - self.start - 4) as u32;
        self.out[self.start..self.start + 4].copy_from_slice(&length.to_be_bytes());
        Response { bytes: self.out, lent: self.lent }
    }
}

pub struct Response {
    pub bytes: Vec<u8>,
    /// The parts that are not in `bytes`, each with the place where it belongs there.
    pub lent: Vec<(usize, Bytes)>,
}
/// To copy less than this costs less than to send it as a piece of its own.
const LENT_MIN_BYTES: usize = 512;
