//! Decompresses a batch's records, up to a limit and a slice at a time.

use std::borrow::Cow;
use std::io::Read;

use futures_lite::future::yield_now;

use super::error::BadBatch;

const SLICE_BYTES: usize = 128 << 10;
const BROKEN: BadBatch = BadBatch::Invalid("its records cannot be decompressed");
/// Java's clients send Snappy as blocks, after this and two version numbers.
const XERIAL: &[u8] = b"\x82SNAPPY\0";

pub async fn expand(
    codec: i16,
    packed: &[u8],
    max_bytes: usize,
) -> Result<Cow<'_, [u8]>, BadBatch> {
    let plain = match codec {
        0 => return Ok(packed.into()),
        1 => drain(flate2::bufread::MultiGzDecoder::new(packed), max_bytes).await,
        2 => snappy(packed, max_bytes).await,
        3 => drain(lz4_flex::frame::FrameDecoder::new(packed), max_bytes).await,
        4 => drain(zstd::Decoder::with_buffer(packed).map_err(|_| BROKEN)?, max_bytes).await,
        _ => Err(BadBatch::UnknownCodec),
    };
    plain.map(Cow::from)
}

async fn drain(mut decoder: impl Read, max_bytes: usize) -> Result<Vec<u8>, BadBatch> {
    let mut plain = Vec::new();
    loop {
        let slice = decoder.by_ref().take(SLICE_BYTES as u64).read_to_end(&mut plain);
        match slice.map_err(|_| BROKEN)? {
            _ if plain.len() > max_bytes => return Err(BadBatch::TooLarge),
            SLICE_BYTES => yield_now().await,
            _ => return Ok(plain),
        }
    }
}

async fn snappy(packed: &[u8], max_bytes: usize) -> Result<Vec<u8>, BadBatch> {
    let mut plain = Vec::new();
    let Some(mut blocks) = packed.strip_prefix(XERIAL).and_then(|rest| rest.get(8..)) else {
        return snappy_block(packed, &mut plain, max_bytes).map(|()| plain);
    };
    while !blocks.is_empty() {
        let (length, rest) = blocks.split_first_chunk().ok_or(BROKEN)?;
        let (block, rest) =
            rest.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or(BROKEN)?;
        let slices = plain.len() / SLICE_BYTES;
        snappy_block(block, &mut plain, max_bytes)?;
        blocks = rest;
        if plain.len() / SLICE_BYTES > slices {
            yield_now().await;
        }
    }
    Ok(plain)
}

fn snappy_block(block: &[u8], plain: &mut Vec<u8>, max_bytes: usize) -> Result<(), BadBatch> {
    let (start, claimed) = (plain.len(), snap::raw::decompress_len(block).map_err(|_| BROKEN)?);
    if start + claimed > max_bytes {
        return Err(BadBatch::TooLarge);
    } else if claimed > 22 * block.len() {
        // Three bytes stand for at most 64.
        return Err(BROKEN);
    }
    plain.resize(start + claimed, 0);
    snap::raw::Decoder::new().decompress(block, &mut plain[start..]).map(drop).map_err(|_| BROKEN)
}
