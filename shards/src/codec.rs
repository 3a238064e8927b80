//! The encoding of notes, states and peer messages: postcard.
//!
//! It goes by position, so a stored enum may only gain variants at its end, and a stored struct may
//! not change at all without a new format version.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) fn extend(value: &impl Serialize, out: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, out).expect("plain data always encodes")
}

pub(crate) fn append(value: &impl Serialize, out: &mut Vec<u8>) {
    *out = extend(value, std::mem::take(out));
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    extend(value, Vec::new()).into()
}

/// Decodes bytes whose checksum has been verified. Skipping them would let replicas differ.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    postcard::from_bytes(bytes).expect("a later release wrote this data; upgrade this node")
}

/// As [`decode`], where no bytes stand for the default.
pub(crate) fn decode_state<T: DeserializeOwned + Default>(bytes: &[u8]) -> T {
    if bytes.is_empty() { T::default() } else { decode(bytes) }
}
