//! The records of a batch, which are walked in place.

use mortarmq_storage::record::{put_varint, take_varint, varint_bytes};

/// One record. A null key or value differs from an empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    pub time_ms: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub header_count: u32,
    /// Each header's name and value, as Kafka lays them out.
    pub headers: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn each_header(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || take_header(&mut rest))
    }

    #[inline]
    pub(super) fn encode(&self, first_ms: i64, index: i32, out: &mut Vec<u8>) {
        let length = |field: Option<&[u8]>| field.map_or(-1, |bytes| bytes.len() as i64);
        let since_ms = self.time_ms.wrapping_sub(first_ms);
        let numbers = [
            since_ms,
            index.into(),
            length(self.key),
            length(self.value),
            self.header_count.into(),
        ];
        let fields = [self.key, self.value, Some(self.headers)].into_iter().flatten();
        let widths = numbers.into_iter().map(zigzag).map(varint_bytes);
        let bytes = widths.chain(fields.map(<[u8]>::len)).sum::<usize>();
        put_signed(out, 1 + bytes as i64);
        out.push(0);
        put_signed(out, since_ms);
        put_signed(out, index.into());
        put_field(out, self.key);
        put_field(out, self.value);
        put_signed(out, self.header_count.into());
        out.extend_from_slice(self.headers);
    }
}

/// Iterates over records, and stops at a malformed one.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    pub(super) rest: &'a [u8],
    pub(super) first_ms: i64,
    pub(super) index: i64,
}

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let mut rest = self.rest;
        let mut body = take_field(&mut rest)??.get(1..)?;
        let time_ms = self.first_ms.wrapping_add(take_signed(&mut body)?);
        take_signed(&mut body).filter(|delta| *delta == self.index)?;
        let (key, value) = (take_field(&mut body)?, take_field(&mut body)?);
        let (header_count, headers) = (u32::try_from(take_signed(&mut body)?).ok()?, body);
        (0..header_count).try_for_each(|_| take_header(&mut body).map(drop))?;
        body.is_empty().then(|| {
            (self.rest, self.index) = (rest, self.index + 1);
            Record { time_ms, key, value, header_count, headers }
        })
    }
}

#[inline]
fn zigzag(number: i64) -> u64 {
    (number << 1 ^ number >> 63) as u64
}

#[inline]
pub(crate) fn put_signed(out: &mut Vec<u8>, number: i64) {
    put_varint(out, zigzag(number));
}

#[inline]
pub(crate) fn take_signed(input: &mut &[u8]) -> Option<i64> {
    take_varint(input).map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
}

#[inline]
pub(super) fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_signed(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}

#[inline]
pub(super) fn take_field<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take_signed(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

fn take_header<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((take_field(input)??, take_field(input)?))
}
