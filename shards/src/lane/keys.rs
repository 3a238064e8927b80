//! Keeps an ordered group's messages of one key behind each other.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

/// Keys go by a seeded 64-bit hash. Two that collide only wait for each other.
#[derive(Debug, Default)]
pub struct Keys {
    hasher: foldhash::quality::RandomState,
    /// The unsettled messages of each busy key. Only the first may be delivered.
    queues: foldhash::HashMap<u64, VecDeque<u64>>,
    hashes: BTreeMap<u64, u64>,
}

impl Keys {
    pub fn is_busy(&self, key: &[u8]) -> bool {
        !key.is_empty() && self.queues.contains_key(&self.hasher.hash_one(key))
    }

    /// Takes note of a message, and says whether it is the first of its key.
    pub fn admit(&mut self, key: &[u8], sequence: u64) -> bool {
        if key.is_empty() {
            return true;
        }
        let hash = self.hasher.hash_one(key);
        self.hashes.insert(sequence, hash);
        let queue = self.queues.entry(hash).or_default();
        queue.push_back(sequence);
        queue.len() == 1
    }

    /// Forgets settled messages, and tells `freed` of each that comes first now.
    pub fn release(&mut self, first: u64, last: u64, mut freed: impl FnMut(u64)) {
        for (sequence, hash) in self.hashes.extract_if(first..=last, |_, _| true) {
            let Entry::Occupied(mut queue) = self.queues.entry(hash) else { continue };
            let at = queue.get().partition_point(|earlier| *earlier < sequence);
            queue.get_mut().remove(at);
            match queue.get().front() {
                None => _ = queue.remove(),
                Some(&next) if at == 0 && next > last => freed(next),
                Some(_) => {}
            }
        }
    }

    /// The message that this one waits for.
    pub fn blocker(&self, sequence: u64) -> Option<u64> {
        let first = *self.queues.get(self.hashes.get(&sequence)?)?.front()?;
        (first != sequence).then_some(first)
    }

    /// How many messages wait for another.
    pub fn held(&self) -> usize {
        self.hashes.len() - self.queues.len()
    }
}
