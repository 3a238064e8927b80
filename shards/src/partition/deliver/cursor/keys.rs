//! Keeps an ordered group's messages of one key behind each other.
//!
//! A key passes to its next message only when the settling of the one before is committed. If it
//! passed sooner, a failover could bring the earlier message back after the later one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::BuildHasher;

use super::held_copy::HeldCopy;
use crate::content::message::Message;
use crate::partition::deliver::ack_state::AckState;

/// What a held message takes besides its copy: its entries in the trees here, which may be half
/// empty, and the gap that it leaves in the cursor's ack state and in the replicated one.
const OVERHEAD_BYTES: u64 = 192;
/// The hash of the empty key, which is never busy, and of no other.
const KEYLESS: u64 = 0;

#[derive(Debug)]
struct Admitted {
    hash: u64,
    /// Only a message that had to wait has one.
    copy: Option<HeldCopy>,
}

/// The message that there was no room to hold.
#[derive(Clone, Copy, Debug)]
struct Unheld {
    sequence: u64,
    hash: u64,
    bytes: u64,
}

/// Keys go by a seeded 64-bit hash. Two that collide only wait for each other.
#[derive(Debug, Default)]
pub struct BusyKeys {
    hasher: foldhash::quality::RandomState,
    /// The messages that the cursor has passed, until their settling is committed.
    admitted: BTreeMap<u64, Admitted>,
    /// The one message of each busy key that may be delivered.
    firsts: foldhash::HashMap<u64, u64>,
    /// The others, by hash and sequence.
    held: BTreeSet<(u64, u64)>,
    /// Settled by the cursor and not committed yet, oldest first.
    settling: VecDeque<u64>,
    /// The newest of those that was settled out of turn, as a queue's handle can after a failover.
    /// Its key is unknown, or busy with another message, so first deliveries wait for its commit.
    out_of_turn: Option<u64>,
    /// The highest sequence that was ever admitted.
    reached: u64,
    copy_bytes: u64,
    /// The memory of the keys whose ACK was refused. They stay busy until the cursor is rebuilt.
    refused_bytes: u64,
    room_bytes: u64,
    unheld: Option<Unheld>,
}

impl BusyKeys {
    fn hash(&self, key: &[u8]) -> u64 {
        if key.is_empty() { KEYLESS } else { self.hasher.hash_one(key) | 1 }
    }

    pub fn is_busy(&self, key: &[u8]) -> bool {
        self.firsts.contains_key(&self.hash(key))
    }

    pub fn is_admitted(&self, sequence: u64) -> bool {
        sequence <= self.reached && self.admitted.contains_key(&sequence)
    }

    pub fn reached(&self) -> u64 {
        self.reached
    }

    /// Remembers a message whose key is free.
    pub fn admit(&mut self, message: &Message<'_>) {
        let hash = self.hash(message.content.key);
        if hash != KEYLESS {
            self.firsts.insert(hash, message.sequence);
        }
        self.insert(message.sequence, Admitted { hash, copy: None });
    }

    /// Puts a message behind the others of its key, or pauses if there is no room for it.
    pub fn hold(&mut self, message: &Message<'_>, appended_us: u64) -> bool {
        let (sequence, hash) = (message.sequence, self.hash(message.content.key));
        let bytes = OVERHEAD_BYTES + HeldCopy::bytes_for(message);
        if bytes > self.room_bytes {
            self.unheld = Some(Unheld { sequence, hash, bytes });
            return false;
        }
        let copy = HeldCopy::new(message, appended_us);
        self.room_bytes -= bytes;
        self.copy_bytes += weight(&copy);
        self.held.insert((hash, sequence));
        self.insert(sequence, Admitted { hash, copy: Some(copy) });
        true
    }

    fn insert(&mut self, sequence: u64, admitted: Admitted) {
        self.admitted.insert(sequence, admitted);
        self.reached = self.reached.max(sequence);
    }

    pub fn copy(&self, sequence: u64) -> Option<&HeldCopy> {
        self.admitted.get(&sequence)?.copy.as_ref()
    }

    /// The cursor has settled a message. Unless that is `durable`, it never commits.
    pub fn settle(&mut self, sequence: u64, durable: bool) {
        match self.admitted.get(&sequence).map(|admitted| admitted.hash) {
            Some(KEYLESS) => _ = self.admitted.remove(&sequence),
            hash if durable => {
                self.settling.push_back(sequence);
                if hash.is_none_or(|hash| self.firsts.get(&hash) != Some(&sequence)) {
                    self.out_of_turn = Some(sequence);
                }
            }
            Some(_) => self.refused_bytes += OVERHEAD_BYTES,
            None => {}
        }
    }

    pub fn is_settling(&self) -> bool {
        !self.settling.is_empty()
    }

    /// The next message that the cursor has settled, if the replicated ack state says so too.
    pub fn poll_committed(&mut self, committed: &AckState) -> Option<u64> {
        let done = self.settling.pop_front_if(|sequence| committed.is_settled(*sequence))?;
        self.out_of_turn.take_if(|sequence| *sequence == done);
        Some(done)
    }

    /// Whether a first delivery could overtake a message whose settling may yet be lost.
    pub fn awaits_commit(&self) -> bool {
        self.out_of_turn.is_some()
    }

    /// Forgets messages that are settled and committed, and tells `freed` of each that comes first
    /// now.
    pub fn release(&mut self, first: u64, last: u64, mut freed: impl FnMut(u64)) {
        self.unheld.take_if(|unheld| (first..=last).contains(&unheld.sequence));
        for (sequence, gone) in self.admitted.extract_if(first..=last, |_, _| true) {
            let hash = gone.hash;
            self.copy_bytes -= gone.copy.as_ref().map_or(0, weight);
            if self.held.remove(&(hash, sequence)) {
                continue;
            }
            let Some(&(_, next)) = self.held.range((hash, 0)..=(hash, u64::MAX)).next() else {
                self.firsts.remove(&hash);
                continue;
            };
            self.held.remove(&(hash, next));
            self.firsts.insert(hash, next);
            if next > last {
                freed(next);
            }
        }
        if self.firsts.capacity() > 8 * self.firsts.len() + 1024 {
            self.firsts.shrink_to(2 * self.firsts.len());
        }
    }

    /// Gives up the newest copies until the rest fit in `bytes`. It forgets those that were still
    /// held, and returns the first of them: the cursor has to pass them again.
    pub fn shrink_to(&mut self, bytes: u64) -> Option<u64> {
        let mut forgotten = Vec::new();
        for (&sequence, admitted) in self.admitted.iter_mut().rev() {
            if self.copy_bytes <= bytes {
                break;
            }
            self.copy_bytes -= admitted.copy.take().as_ref().map_or(0, weight);
            forgotten.extend(self.held.remove(&(admitted.hash, sequence)).then_some(sequence));
        }
        for sequence in &forgotten {
            self.admitted.remove(sequence);
            self.unheld = None;
        }
        forgotten.pop()
    }

    /// Sets how much more may be held, and ends a pause that is no longer needed.
    pub fn allow(&mut self, room_bytes: u64) {
        self.room_bytes = room_bytes;
        let is_free = self.unheld.is_some_and(|unheld| !self.firsts.contains_key(&unheld.hash));
        if is_free || self.wanted_bytes().is_some_and(|wanted| wanted <= room_bytes) {
            self.unheld = None;
        }
    }

    /// The room that first deliveries wait for, if they are paused.
    pub fn wanted_bytes(&self) -> Option<u64> {
        match self.unheld {
            // Going on may take a read, which room for one message would not repay.
            Some(unheld) => Some(unheld.bytes.max(self.copy_bytes / 4)),
            None => (self.refused_bytes > 0 && self.room_bytes == 0).then_some(1),
        }
    }

    /// The memory that counts against the shard's budget.
    pub fn bytes(&self) -> u64 {
        self.copy_bytes + self.refused_bytes
    }

    /// The message that this one waits for.
    pub fn blocker(&self, sequence: u64) -> Option<u64> {
        let first = *self.firsts.get(&self.admitted.get(&sequence)?.hash)?;
        (first != sequence).then_some(first)
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

fn weight(copy: &HeldCopy) -> u64 {
    OVERHEAD_BYTES + copy.bytes()
}
