//! The topics, groups and messages that the clients use, and that the oracle knows.

use crate::model::Origin;

/// Every topic has this many.
pub const PARTITIONS: u16 = 3;

/// The topic of the native producers and consumers.
pub const TOPIC: &str = "t";
/// The first only reads. The second is ordered, and never gives up. The operator meddles with the
/// third.
pub const GROUPS: [&str; 3] = ["audit", "ordered", "meddled"];
/// Kafka's clients write and read its partition 0, in a group of the same name.
pub const STREAMED: &str = "streamed";
/// The topic of SQS's clients.
pub const QUEUED: &str = "queued";
/// Every replica and every backup of it must hold the same keys and values as a plain map would.
pub const COMPACTED: &str = "compacted";
/// Nobody reads this topic, so it keeps every message that has come due.
pub const TIMED: &str = "timed";
pub const DELAYS_MS: [u64; 5] = [0, 1, 90, 700, 2500];
/// Its limits are beyond what any run reaches, so it must never drop a message.
pub const AGED: &str = "aged";
/// It refuses publishes at its quota, so it must never drop a message, or grow far beyond that.
pub const CAPPED: &str = "capped";
pub const QUOTA_BYTES: u64 = 4000;

/// Each producer has this many keys, which its seqs take in turn.
pub const KEYS: u64 = 2 * PARTITIONS as u64;

pub fn key(origin: Origin) -> [u8; 2] {
    [origin.producer as u8, (origin.seq % KEYS) as u8]
}

pub fn value(origin: Origin) -> Vec<u8> {
    let repeats = [1, 2, 5, 120][(origin.seq % 4) as usize];
    [origin.producer, origin.seq].map(u64::to_le_bytes).as_flattened().repeat(repeats)
}
