//! The envelope that every kind of file starts with.
//!
//! ```text
//! envelope  magic:8 | version:u32 | length:u32 | crc:u32 | body
//! ```
//!
//! The envelope itself never changes, so that any release can tell a later format from damage.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::layout::{decode, encode};
use crate::disk::{BLOCK_BYTES, File, read_range};
use crate::{Error, Result};

/// The format that this release writes. It reads every earlier one too.
pub const FORMAT: u32 = 3;
const ENVELOPE_BYTES: usize = 20;

/// What the envelope of one kind of file holds.
pub(crate) trait Enveloped: Serialize + DeserializeOwned {
    const MAGIC: &[u8; 8];

    fn seal(&self) -> Vec<u8> {
        self.seal_as(FORMAT)
    }

    fn seal_as(&self, version: u32) -> Vec<u8> {
        let mut out = encode(self, vec![0; ENVELOPE_BYTES]);
        let length = u32::try_from(out.len() - ENVELOPE_BYTES).expect("a body is under 4 GiB");
        out[..8].copy_from_slice(Self::MAGIC);
        out[8..12].copy_from_slice(&version.to_le_bytes());
        out[12..16].copy_from_slice(&length.to_le_bytes());
        let crc = envelope_crc(&out);
        out[16..20].copy_from_slice(&crc.to_le_bytes());
        out
    }

    /// `Ok(None)` is damage, and `Err` an intact envelope, of this version, that cannot be read.
    fn unseal(bytes: &[u8]) -> Result<Option<Self>, u32> {
        let Some(bytes) = sealed_bytes(bytes).and_then(|length| bytes.get(..length)) else {
            return Ok(None);
        };
        if !bytes.starts_with(Self::MAGIC) || envelope_crc(bytes) != u32_at(bytes, 16) {
            return Ok(None);
        }
        let version = u32_at(bytes, 8);
        let known = (1..=FORMAT).contains(&version);
        known.then(|| decode(&bytes[ENVELOPE_BYTES..])).flatten().map(Some).ok_or(version)
    }

    /// Reads the envelope at the start of a file, and gives its length too. `None` is damage.
    async fn load(file: &std::rc::Rc<dyn File>, path: String) -> Result<Option<(Self, u64)>> {
        let mut bytes = read_range(file, 0, BLOCK_BYTES).await?;
        let Some(length) = sealed_bytes(&bytes) else { return Ok(None) };
        if length > bytes.len() {
            bytes = read_range(file, 0, length as u64).await?;
        }
        let body = Self::unseal(&bytes).map_err(|version| match version {
            1..=FORMAT => Error::Unknown { path, what: "a field".to_owned() },
            _ => Error::Version { path, version },
        })?;
        Ok(body.map(|body| (body, length as u64)))
    }
}

fn sealed_bytes(bytes: &[u8]) -> Option<usize> {
    (bytes.len() >= ENVELOPE_BYTES).then(|| ENVELOPE_BYTES + u32_at(bytes, 12) as usize)
}

fn envelope_crc(sealed: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    crc.update(&sealed[..16]);
    crc.update(&sealed[ENVELOPE_BYTES..]);
    crc.finalize()
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().expect("four bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::commit::SegmentHead;

    const HEAD: SegmentHead = SegmentHead { salt: 7, file: crate::ids::FileId(3), bytes: 4096 };

    #[test]
    fn any_flipped_bit_is_damage() {
        let sealed = HEAD.seal();
        assert_eq!(SegmentHead::unseal(&sealed), Ok(Some(HEAD)));
        for bit in 0..sealed.len() * 8 {
            let mut flipped = sealed.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(SegmentHead::unseal(&flipped), Ok(None), "bit {bit}");
        }
    }

    #[test]
    fn every_earlier_version_is_read_and_a_later_one_refused() {
        let read =
            [1, FORMAT, FORMAT + 1].map(|version| SegmentHead::unseal(&HEAD.seal_as(version)));
        assert_eq!(read, [Ok(Some(HEAD)), Ok(Some(HEAD)), Err(FORMAT + 1)]);
    }

    #[test]
    fn an_extra_field_is_refused() {
        let mut sealed = HEAD.seal();
        sealed.push(0);
        sealed[12] += 1;
        let crc = envelope_crc(&sealed);
        sealed[16..20].copy_from_slice(&crc.to_le_bytes());
        assert_eq!(SegmentHead::unseal(&sealed), Err(FORMAT));
    }
}
