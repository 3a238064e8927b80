//! A message's header block: repeated `name_len:u8`, `name`, `value:str16`.

use std::fmt;

use super::field::{FieldReader, Layout, put_str16};

/// A header block whose layout has been checked. Names may repeat, and order is kept.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Headers<'a>(&'a [u8]);

/// Why bytes are not a header block, or a header does not fit in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeaderError {
    /// The block ends inside a header.
    #[error("the header block ends inside a header; check its lengths")]
    Truncated,
    /// A name is over 255 bytes.
    #[error("a header name is over 255 bytes; shorten it")]
    NameTooLong,
    /// The block does not fit its 16-bit length.
    #[error("the headers are too large; keep them within 32 KiB, and move the rest to the value")]
    TooLarge,
}

impl<'a> Headers<'a> {
    /// No headers.
    pub const EMPTY: Self = Self(&[]);

    /// Checks the layout of `block`, which excludes the tail's own length prefix.
    ///
    /// # Errors
    ///
    /// If the block ends inside a header, or is over 65,535 bytes.
    #[inline]
    pub fn parse(block: &'a [u8]) -> Result<Self, HeaderError> {
        if block.len() > usize::from(u16::MAX) {
            return Err(HeaderError::TooLarge);
        }
        let mut reader = FieldReader(block);
        while !reader.0.is_empty() {
            read_header(&mut reader).map_err(|_| HeaderError::Truncated)?;
        }
        Ok(Self(block))
    }

    #[inline]
    pub(super) fn read(reader: &mut FieldReader<'a>) -> Layout<Self> {
        Self::parse(reader.str16()?)
            .map_err(|_| "the header block ends inside a header; check its lengths")
    }

    /// The block as it travels.
    #[inline]
    pub fn as_bytes(&self) -> &'a [u8] {
        self.0
    }

    /// Whether the block holds no header.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each name with its value, in order.
    pub fn iter(&self) -> HeaderIter<'a> {
        HeaderIter(self.0)
    }

    /// The value of the last header with this name, so that one added later wins.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&'a [u8]> {
        self.iter().filter(|header| header.0 == name.as_ref()).last().map(|header| header.1)
    }
}

impl<'a> IntoIterator for Headers<'a> {
    type Item = (&'a [u8], &'a [u8]);
    type IntoIter = HeaderIter<'a>;

    fn into_iter(self) -> HeaderIter<'a> {
        self.iter()
    }
}

impl fmt::Debug for Headers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy;
        f.debug_map().entries(self.iter().map(|(name, value)| (text(name), text(value)))).finish()
    }
}

/// The names and values of a [`Headers`] block.
#[derive(Clone, Debug)]
pub struct HeaderIter<'a>(&'a [u8]);

impl<'a> Iterator for HeaderIter<'a> {
    type Item = (&'a [u8], &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let mut reader = FieldReader(self.0);
        let header = read_header(&mut reader).ok()?;
        self.0 = reader.0;
        Some(header)
    }
}

/// Builds a header block.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeadersBuf(Vec<u8>);

impl HeadersBuf {
    /// An empty block.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Appends a header. A PUB takes a block of up to
    /// [`MAX_HEADERS_BYTES`](super::MAX_HEADERS_BYTES); a dead letter's may be larger.
    ///
    /// # Errors
    ///
    /// If the name is over 255 bytes, or the block would pass 65,535. The block is then unchanged.
    pub fn push(
        &mut self,
        name: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<(), HeaderError> {
        let (name, value) = (name.as_ref(), value.as_ref());
        let name_len = u8::try_from(name.len()).map_err(|_| HeaderError::NameTooLong)?;
        if self.0.len() + 3 + name.len() + value.len() > usize::from(u16::MAX) {
            return Err(HeaderError::TooLarge);
        }
        self.0.push(name_len);
        self.0.extend_from_slice(name);
        put_str16(&mut self.0, value);
        Ok(())
    }

    /// Empties the block and keeps its memory.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The headers pushed so far.
    #[inline]
    pub fn as_headers(&self) -> Headers<'_> {
        Headers(&self.0)
    }
}

impl From<Headers<'_>> for HeadersBuf {
    fn from(headers: Headers<'_>) -> Self {
        Self(headers.0.to_vec())
    }
}

#[inline]
fn read_header<'a>(reader: &mut FieldReader<'a>) -> Layout<(&'a [u8], &'a [u8])> {
    let name_len = reader.u8()?;
    Ok((reader.take(name_len.into())?, reader.str16()?))
}
