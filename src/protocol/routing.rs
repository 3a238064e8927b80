//! Which partition a message goes to when its publisher leaves the choice to the broker.

/// The 32-bit FNV-1a hash, which places keys. It can never change: keys would move.
#[inline]
pub fn fnv1a32(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// The partition of a PUB to [`ANY_PARTITION`](super::ANY_PARTITION), or `None` for a message with
/// neither key nor producer id, which goes round-robin.
///
/// # Panics
///
/// If `partitions` is 0.
#[inline]
pub fn route(key: &[u8], producer_id: u64, producer_seq: u64, partitions: u16) -> Option<u16> {
    if !key.is_empty() {
        Some((fnv1a32(key) % u32::from(partitions)) as u16)
    } else if producer_id != 0 {
        // A retry must land where the first try did, or it would not be deduplicated.
        Some((producer_seq % u64::from(partitions)) as u16)
    } else {
        None
    }
}
