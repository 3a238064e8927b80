//! Decompresses a batch within the memory budget. Nothing says beforehand how large it will be.

use std::borrow::Cow;

use mortarmq_shards::content::kafka::{BATCH_MAX_BYTES, BadBatch, RecordBatch};

use crate::listener::session::Port;

/// A batch this small is done within one turn of the executor, so it needs no reservation.
const SMALL_BYTES: usize = 100 << 10;
/// Twice what producers put in a batch by default.
const USUAL_BYTES: usize = 2 << 20;

/// The bytes of a batch's records. The port holds memory for them afterwards.
pub async fn decompress<'a>(
    port: &Port,
    batch: RecordBatch<'a>,
) -> Result<Cow<'a, [u8]>, BadBatch> {
    if let Some(plain) = batch.plain() {
        return Ok(plain.into());
    }
    // A buffer that grows is there twice for a moment.
    let (held_bytes, cost) = (port.held_bytes.get(), |max_bytes| 2 * max_bytes);
    let mut max_bytes = match port.reserve(held_bytes + cost(USUAL_BYTES), 0).await {
        true => USUAL_BYTES,
        false => SMALL_BYTES,
    };
    loop {
        let plain = batch.decompress_within(max_bytes).await;
        port.held_bytes.set(held_bytes + plain.as_ref().map_or(0, |plain| plain.len()));
        if !matches!(plain, Err(BadBatch::TooLarge)) || max_bytes == BATCH_MAX_BYTES {
            return plain;
        }
        max_bytes = if max_bytes == SMALL_BYTES { USUAL_BYTES } else { BATCH_MAX_BYTES };
        port.reserve(held_bytes + cost(max_bytes), u64::MAX).await;
    }
}
