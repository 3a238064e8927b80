//! What a record batch is refused for.

/// The cap on a batch, and on its records once they are decompressed. Any one of them then fits in
/// a native frame.
pub const BATCH_MAX_BYTES: usize = (16 << 20) - (64 << 10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadBatch {
    #[error("the batch does not match its length or its CRC32C; send it again")]
    Corrupt,
    #[error("the batch is in a format older than Kafka 0.11's; use a newer client")]
    OldFormat,
    #[error("the batch is invalid: {0}")]
    Invalid(&'static str),
    #[error("the batch has an unknown codec; use gzip, snappy, lz4, zstd or none")]
    UnknownCodec,
    #[error("the batch decompresses to over 16 MiB less 64 KiB; send smaller batches")]
    TooLarge,
}
