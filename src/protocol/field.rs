//! Big-endian fields, read from a payload and written to a frame.

use bytes::BufMut;

/// A decoded field, or the text of the layout fault.
pub(super) type Layout<T> = Result<T, &'static str>;

const SHORT: &str = "the payload ends before its last field; check the frame's length and layout";
const TRAILING: &str = "bytes follow the last field; check the frame's length and flags";

/// The part of a payload that has not been read yet.
pub(super) struct FieldReader<'a>(pub(super) &'a [u8]);

macro_rules! integers {
    ($($int:ident)*) => {$(
        #[inline(always)]
        pub(super) fn $int(&mut self) -> Layout<$int> {
            let (bytes, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
            self.0 = rest;
            Ok($int::from_be_bytes(*bytes))
        }
    )*};
}

impl<'a> FieldReader<'a> {
    integers!(u8 u16 u32 u64);

    #[inline(always)]
    pub(super) fn take(&mut self, len: usize) -> Layout<&'a [u8]> {
        self.0.split_off(..len).ok_or(SHORT)
    }

    #[inline(always)]
    pub(super) fn str16(&mut self) -> Layout<&'a [u8]> {
        let len = self.u16()?;
        self.take(len.into())
    }

    #[inline(always)]
    pub(super) fn bytes32(&mut self) -> Layout<&'a [u8]> {
        let len = self.u32()?;
        self.take(len as usize)
    }

    /// Reads a request's flags, of which only the lowest `N` bits are defined.
    #[inline(always)]
    pub(super) fn flags<const N: usize>(&mut self) -> Layout<[bool; N]> {
        let flags = self.u16()?;
        require(flags >> N == 0, "a flag bit is unknown to this broker; clear it, or upgrade")?;
        Ok(unpack(flags))
    }

    pub(super) fn reserved(&mut self) -> Layout<()> {
        require(self.u32()? == 0, "a reserved field is not zero; send 0")
    }

    pub(super) fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    /// Runs `read` on a payload, which it must use up.
    #[inline(always)]
    pub(super) fn whole<T>(
        payload: &'a [u8],
        read: impl FnOnce(&mut Self) -> Layout<T>,
    ) -> Layout<T> {
        let mut reader = Self(payload);
        let value = read(&mut reader)?;
        require(reader.0.is_empty(), TRAILING)?;
        Ok(value)
    }
}

#[inline(always)]
pub(super) fn require(holds: bool, otherwise: &'static str) -> Layout<()> {
    if holds { Ok(()) } else { Err(otherwise) }
}

#[inline(always)]
pub(super) fn unpack<const N: usize>(flags: u16) -> [bool; N] {
    std::array::from_fn(|bit| flags >> bit & 1 == 1)
}

#[inline(always)]
pub(super) fn pack<const N: usize>(bits: [bool; N]) -> u16 {
    bits.iter().rev().fold(0, |flags, &bit| flags << 1 | u16::from(bit))
}

#[inline(always)]
pub(super) fn len16(len: usize) -> u16 {
    len.try_into().expect("a str16 field holds at most 65,535 bytes")
}

#[inline(always)]
pub(super) fn len32(len: usize) -> u32 {
    len.try_into().expect("a frame is shorter than 4 GiB")
}

#[inline]
pub(super) fn put_str16(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u16(len16(bytes.len()));
    out.extend_from_slice(bytes);
}

/// Appends integers that take `$len` bytes together, with one capacity check for them all.
macro_rules! put_fixed {
    ($out:expr, $len:expr; $($int:expr),+ $(,)?) => {{
        let mut block = [0; $len];
        let mut at = 0;
        $(
            let bytes = $int.to_be_bytes();
            block[at..at + bytes.len()].copy_from_slice(&bytes);
            at += bytes.len();
        )+
        debug_assert_eq!(at, block.len());
        $out.extend_from_slice(&block);
    }};
}
pub(super) use put_fixed;
