//! Decompresses a batch within the memory budget. Nothing says beforehand how large it will be.

use std::borrow::Cow;

use mortarmq_shards::content::kafka::{BATCH_MAX_BYTES, BadBatch, RecordBatch};
use tokio::sync::SemaphorePermit;

use crate::listener::session::Port;

/// A batch this small is done within one turn of the executor, so it needs no reservation.
const SMALL_BYTES: usize = 100 << 10;
/// Twice what producers put in a batch by default.
const USUAL_BYTES: usize = 2 << 20;

/// The bytes of a batch's records, for which the port then holds memory. While the budget is spent,
/// one large batch at a time is expanded, and that comes with the permit for it.
pub async fn decompress<'a, 'p>(
    port: &'p Port,
    batch: RecordBatch<'a>,
) -> Result<(Cow<'a, [u8]>, Option<SemaphorePermit<'p>>), BadBatch> {
    if let Some(plain) = batch.plain() {
        return Ok((plain.into(), None));
    }
    let (held_bytes, mut permit) = (port.held_bytes.get(), None);
    // A buffer that grows is there twice for a moment.
    let has_room = async |max_bytes: usize| port.reserve(held_bytes + 2 * max_bytes, 0).await;
    let mut max_bytes = if has_room(USUAL_BYTES).await { USUAL_BYTES } else { SMALL_BYTES };
    loop {
        let plain = batch.decompress_within(max_bytes).await;
        port.held_bytes.set(held_bytes + plain.as_ref().map_or(0, |plain| plain.len()));
        if !matches!(plain, Err(BadBatch::TooLarge)) || max_bytes == BATCH_MAX_BYTES {
            return Ok((plain?, permit));
        }
        max_bytes = BATCH_MAX_BYTES;
        if !has_room(max_bytes).await {
            permit = Some(port.acquire(&port.expanders).await);
        }
    }
}
