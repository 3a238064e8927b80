//! Kafka's record batches, which are stored as their producers sent them.
//!
//! The body of such a batch is `0x80 0x00` and then the record batch. No native body starts that
//! way, since it is a varint with a needless byte.

mod batch;
mod compression;
mod converter;
mod record;
#[cfg(test)]
mod tests;
mod view;

use mortarmq_storage::record::Batch;

pub use self::batch::{
    BATCH_MAX_BYTES, BadBatch, BatchWriter, Producer, RecordBatch, set_leader_epoch,
};
pub use self::converter::Converter;
pub use self::record::{Record, Records};
pub(super) use self::record::{put_signed, take_signed};
pub use self::view::as_native;
pub(crate) use self::view::key_and_value;
pub use mortarmq_storage::record::{put_varint, take_varint};

const MARKER: [u8; 2] = [0x80, 0];

/// The record batch that a stored batch holds, unless it is a native one.
#[inline]
pub fn record_batch(batch: &Batch) -> Option<RecordBatch<'_>> {
    RecordBatch::stored(batch.body())
}
