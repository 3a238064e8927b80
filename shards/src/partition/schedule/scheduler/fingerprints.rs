//! Two bytes of each scheduled message's key, so that a search by key reads little.
//!
//! It is only a cache. Searches fill it as they read, and a step-down clears it.

use std::hash::BuildHasher;

use fnv::FnvHashMap;
use foldhash::fast::FixedState;

use crate::model::BucketId;
use crate::partition::schedule::state::Bucket;

#[derive(Debug, Default)]
pub struct Fingerprints {
    hasher: FixedState,
    /// Those of consecutive messages of each bucket, with the sequence of the first.
    buckets: FnvHashMap<BucketId, (u64, Vec<u16>)>,
    count: usize,
    max_count: usize,
}

impl Fingerprints {
    pub fn new(seed: u64) -> Self {
        Self { hasher: FixedState::with_seed(seed), ..Self::default() }
    }

    pub fn bytes(&self) -> u64 {
        (self.count * size_of::<u16>()) as u64
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.max_count = bytes as usize / size_of::<u16>();
        if self.count > self.max_count {
            self.clear();
        }
    }

    fn of(&self, key: &[u8]) -> u16 {
        self.hasher.hash_one(key) as u16
    }

    /// Takes the key of a message, if no earlier one that waits in its `bucket` is lacking.
    #[inline]
    pub fn learn(&mut self, id: BucketId, bucket: &Bucket, sequence: u64, key: &[u8]) {
        let print = self.of(key);
        let (first, prints) = self.buckets.entry(id).or_insert((sequence, Vec::new()));
        let end = *first + prints.len() as u64;
        let missing = (sequence + 1).saturating_sub(end) as usize;
        if self.count + missing <= self.max_count
            && (end..sequence).all(|skipped| !bucket.has(skipped))
        {
            prints.extend(std::iter::repeat_n(print, missing));
            self.count += missing;
        }
    }

    /// The first message at or after `from` that may have this key, and whether it is a known one.
    pub fn next_candidate(&self, bucket: BucketId, from: u64, key: &[u8]) -> (u64, bool) {
        let all = self.buckets.get(&bucket);
        let known = all.and_then(|(first, all)| all.get(from.checked_sub(*first)? as usize..));
        let (prints, print) = (known.unwrap_or_default(), self.of(key));
        // `contains` compares many at once.
        let passed: usize =
            prints.chunks(256).take_while(|chunk| !chunk.contains(&print)).map(<[_]>::len).sum();
        match prints[passed..].iter().position(|other| *other == print) {
            Some(at) => (from + (passed + at) as u64, true),
            None => (from + passed as u64, false),
        }
    }

    pub fn forget(&mut self, bucket: BucketId) {
        self.count -= self.buckets.remove(&bucket).map_or(0, |(_, prints)| prints.len());
    }

    pub fn clear(&mut self) {
        (self.buckets, self.count) = Default::default();
    }
}
