//! Keeps an ordered group's messages of one key behind each other.
//!
//! A key passes to its next message only when the settling of the one before is committed. If it
//! passed sooner, a failover could bring the earlier message back after the later one.
//!
//! A message that waits is held by its key and its sequence. A copy of it is only a cache.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::BuildHasher;

use super::held_copy::HeldCopy;
use crate::content::message::Message;
use crate::partition::deliver::ack_state::AckState;

/// What a held message takes, and what a copy takes besides its bytes: their entries in the trees
/// here, which may be half empty.
const HELD_BYTES: u64 = 80;
const COPY_BYTES: u64 = 64;
/// The hash of the empty key, which is never busy, and of no other.
const KEYLESS: u64 = 0;

/// The message that there was no room to hold.
#[derive(Clone, Copy, Debug)]
struct Unheld {
    sequence: u64,
    hash: u64,
}

/// Keys go by a seeded 64-bit hash. Two that collide only wait for each other.
#[derive(Debug, Default)]
pub struct BusyKeys {
    hasher: foldhash::quality::RandomState,
    /// The hash of each message that the cursor has passed, until its settling is committed.
    admitted: BTreeMap<u64, u64>,
    /// Of some messages that had to wait.
    copies: BTreeMap<u64, HeldCopy>,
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
    /// How much of that copies may take.
    copy_room_bytes: u64,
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
        self.insert(message.sequence, hash);
    }

    /// Puts a message behind the others of its key, or pauses if there is no room for it.
    pub fn hold(&mut self, message: &Message<'_>, appended_us: u64) -> bool {
        let (sequence, hash) = (message.sequence, self.hash(message.content.key));
        while self.room_bytes < HELD_BYTES {
            let Some(freed_bytes) = self.drop_newest_copy() else {
                self.unheld = Some(Unheld { sequence, hash });
                return false;
            };
            self.room_bytes += freed_bytes;
        }
        self.room_bytes -= HELD_BYTES;
        // Behind one that has no copy it is far from its turn, and nearer ones need the room.
        let before = self.held.range((hash, 0)..(hash, sequence)).next_back();
        if before.is_none_or(|(_, before)| self.copies.contains_key(before)) {
            self.keep_copy(message, appended_us);
        }
        self.held.insert((hash, sequence));
        self.insert(sequence, hash);
        true
    }

    /// Copies the messages of a batch that wait behind the one at `first`, as far as there is room.
    /// Each would otherwise have the batch read again.
    pub fn copy_followers<'a>(
        &mut self,
        first: u64,
        mut messages: impl Iterator<Item = Message<'a>>,
        appended_us: u64,
    ) {
        let Some(&hash) = self.admitted.get(&first) else { return };
        let mut from = first;
        while let Some(&(_, next)) = self.held.range((hash, from + 1)..=(hash, u64::MAX)).next()
            && !self.copies.contains_key(&next)
            && let Some(message) = messages.find(|message| message.sequence == next)
            && self.keep_copy(&message, appended_us)
        {
            from = next;
        }
    }

    /// Returns whether there was room.
    fn keep_copy(&mut self, message: &Message<'_>, appended_us: u64) -> bool {
        let bytes = COPY_BYTES + HeldCopy::bytes_for(message);
        let fits = bytes <= self.room_bytes.min(self.copy_room_bytes);
        if fits {
            let copy = HeldCopy::new(message, appended_us);
            self.room_bytes -= bytes;
            self.copy_room_bytes -= bytes;
            self.copy_bytes += weight(&copy);
            self.copies.insert(message.sequence, copy);
        }
        fits
    }

    /// Returns the memory that this frees, if there was a copy.
    fn drop_newest_copy(&mut self) -> Option<u64> {
        let bytes = weight(&self.copies.pop_last()?.1);
        self.copy_bytes -= bytes;
        Some(bytes)
    }

    fn insert(&mut self, sequence: u64, hash: u64) {
        self.admitted.insert(sequence, hash);
        self.reached = self.reached.max(sequence);
    }

    pub fn copy(&self, sequence: u64) -> Option<&HeldCopy> {
        self.copies.get(&sequence)
    }

    /// The cursor has settled a message. Unless that is `durable`, it never commits.
    pub fn settle(&mut self, sequence: u64, durable: bool) {
        match self.admitted.get(&sequence).copied() {
            Some(KEYLESS) => _ = self.admitted.remove(&sequence),
            hash if durable => {
                self.settling.push_back(sequence);
                if hash.is_none_or(|hash| self.firsts.get(&hash) != Some(&sequence)) {
                    self.out_of_turn = Some(sequence);
                }
            }
            Some(_) => self.refused_bytes += HELD_BYTES,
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
        for (sequence, hash) in self.admitted.extract_if(first..=last, |_, _| true) {
            self.copy_bytes -= self.copies.remove(&sequence).as_ref().map_or(0, weight);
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

    /// Gives up the newest copies, and then the newest held messages, until the rest fit in `bytes`.
    /// Returns the first message that it has forgotten: the cursor has to pass it again.
    pub fn shrink_to(&mut self, bytes: u64) -> Option<u64> {
        while self.held_bytes() > bytes && self.drop_newest_copy().is_some() {}
        let excess = self.held_bytes().saturating_sub(bytes).div_ceil(HELD_BYTES) as usize;
        let newest = self.admitted.iter().rev().map(|(sequence, hash)| (*hash, *sequence));
        let forgotten = Vec::from_iter(newest.filter(|held| self.held.remove(held)).take(excess));
        for (_, sequence) in &forgotten {
            self.admitted.remove(sequence);
            self.unheld = None;
        }
        forgotten.last().map(|(_, sequence)| *sequence)
    }

    /// Sets how much more it may take, and how much of that for copies. That may end a pause.
    pub fn allow(&mut self, room_bytes: u64, copy_room_bytes: u64) {
        (self.room_bytes, self.copy_room_bytes) = (room_bytes, copy_room_bytes);
        let is_free = self.unheld.is_some_and(|unheld| !self.firsts.contains_key(&unheld.hash));
        if is_free || self.wanted_bytes().is_some_and(|wanted| wanted <= room_bytes) {
            self.unheld = None;
        }
    }

    /// The room that first deliveries wait for, if they are paused.
    pub fn wanted_bytes(&self) -> Option<u64> {
        match self.unheld {
            // Going on may take a read, which room for one message would not repay.
            Some(_) => Some(HELD_BYTES.max(self.held.len() as u64 * HELD_BYTES / 4)),
            None => (self.refused_bytes > 0 && self.room_bytes == 0).then_some(1),
        }
    }

    /// The memory that counts against the shard's budget.
    pub fn bytes(&self) -> u64 {
        self.held_bytes() + self.refused_bytes
    }

    fn held_bytes(&self) -> u64 {
        self.held.len() as u64 * HELD_BYTES + self.copy_bytes
    }

    /// The message that this one waits for.
    pub fn blocker(&self, sequence: u64) -> Option<u64> {
        let first = *self.firsts.get(self.admitted.get(&sequence)?)?;
        (first != sequence).then_some(first)
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

fn weight(copy: &HeldCopy) -> u64 {
    COPY_BYTES + copy.bytes()
}
