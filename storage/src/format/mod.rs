//! The bytes of each kind of file.

pub(crate) mod checkpoint;
pub(crate) mod commit;
mod envelope;
#[cfg(test)]
mod golden;
pub(crate) mod index;
pub mod layout;
pub mod record;

pub(crate) use self::envelope::Enveloped;
pub use self::envelope::FORMAT;
use crate::disk::BLOCK_BYTES;

/// Runs every parser of stored bytes on `input`, as if its checksums matched. For fuzzing.
#[doc(hidden)]
pub fn parse_untrusted(input: &[u8]) {
    let bytes = bytes::Bytes::copy_from_slice(input);
    let place = commit::Place { salt: 0, file: crate::ids::FileId(1), offset: BLOCK_BYTES };
    let _ = (commit::SegmentHead::unseal(input), checkpoint::Checkpoint::unseal(input));
    let _ = postcard::from_bytes::<checkpoint::Checkpoint>(input);
    let _ = commit::Head::decode(input, place);
    let _ = commit::decode_entry(&bytes, place);
    crate::record::batches(&bytes).for_each(|(_, batch)| _ = batch.is_intact());
    if let Ok((directory, rest)) = postcard::take_from_bytes::<index::IndexHead>(input) {
        directory.rows.iter().for_each(|row| _ = row.decode(rest));
    }
}
