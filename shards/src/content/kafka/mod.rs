//! Kafka's record batches, which are stored as their producers sent them.
//!
//! The body of such a batch is `0x80 0x00` and then the record batch. No native body starts that
//! way, since it is a varint with a needless byte.

mod batch;
mod compression;
mod converter;
mod error;
mod record;
#[cfg(test)]
mod tests;
mod view;

pub use self::batch::{BatchWriter, MARKER, Producer, RecordBatch, record_batch, set_leader_epoch};
pub use self::converter::Converter;
pub use self::error::{BATCH_MAX_BYTES, BadBatch};
pub use self::record::{Record, Records};
pub(crate) use self::record::{put_signed, take_signed};
pub(crate) use self::view::key_and_value;
pub use self::view::{as_native, native_copy};

pub use mortarmq_storage::record::{put_varint, take_varint};
