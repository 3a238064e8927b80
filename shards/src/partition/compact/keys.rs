//! The last sequence of each key in a stretch of a partition, within a budget.

use std::hash::{BuildHasher, RandomState};

use fnv::FnvHashMap;

/// A key stands in as 96 bits of a hash of all its bytes. The hash is secret, so nobody can make
/// two collide.
pub struct KeyIndex {
    hashers: [RandomState; 2],
    /// Counted from `start`.
    lasts: FnvHashMap<(u32, u32, u32), u32>,
    start: u64,
    most: usize,
}

impl KeyIndex {
    /// For the messages from `start` to `end`.
    pub fn new(start: u64, end: u64, budget_bytes: u64) -> Self {
        // A table has a power of two of slots, and fills seven eighths of them.
        let most = (1 << (budget_bytes / 16).max(16).ilog2()) / 8 * 7;
        let room = most.min((end + 1).saturating_sub(start) as usize);
        let lasts = FnvHashMap::with_capacity_and_hasher(room, Default::default());
        Self { hashers: Default::default(), lasts, start, most }
    }

    pub fn bytes(&self) -> u64 {
        self.lasts.capacity() as u64 / 7 * 8 * 17
    }

    pub fn is_full(&self) -> bool {
        self.lasts.len() >= self.most
    }

    /// Its sequence is less than 2^32 past the start.
    pub fn insert(&mut self, key: &[u8], sequence: u64) {
        self.lasts.insert(self.hash(key), (sequence - self.start) as u32);
    }

    pub fn supersedes(&self, key: &[u8], sequence: u64) -> bool {
        self.lasts.get(&self.hash(key)).is_some_and(|last| self.start + u64::from(*last) > sequence)
    }

    fn hash(&self, key: &[u8]) -> (u32, u32, u32) {
        let [first, second] = self.hashers.each_ref().map(|hasher| hasher.hash_one(key));
        (first as u32, (first >> 32) as u32, second as u32)
    }
}
