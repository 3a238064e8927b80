//! Which hash places a topic's keys, as far as its settings and its keys so far have decided that.
//!
//! A writer whose keys would change this has the catalog record the change before it writes. Keys
//! only ever narrow the hashes down to those that agree on every key so far. So a writer with an
//! older copy places a key where one with a newer copy would, and a retry lands where its first
//! try did.

use mortarmq_storage::layout;
use serde::{Deserialize, Serialize};

/// A set of key hashes, by their numbers. Where several remain, the highest is the likeliest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hashes(pub(crate) u8);

layout! { struct Hashes(u8) }

impl Hashes {
    pub const COUNT: usize = 4;
    pub const ALL: Self = Self((1 << Self::COUNT) - 1);
    /// The hash that native keys get if they come first.
    pub const NATIVE: Self = Self::only(0);

    pub const fn only(number: usize) -> Self {
        Self(1 << number)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn is_single(self) -> bool {
        self.0.is_power_of_two()
    }

    #[inline]
    pub fn likeliest(self) -> Option<usize> {
        self.0.checked_ilog2().map(|number| number as usize)
    }

    #[inline]
    pub fn contains(self, number: usize) -> bool {
        self.0 >> number & 1 == 1
    }

    #[inline]
    pub fn filter(self, mut test: impl FnMut(usize) -> bool) -> Self {
        let kept = (0..Self::COUNT).filter(|number| self.contains(*number) && test(*number));
        Self(kept.map(|number| 1 << number).sum())
    }

    fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// Who chooses a key's partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The client does, as Kafka's do.
    Kafka,
    /// The broker does, for native and SQS publishes.
    Native,
}

layout! { enum Side { 0 => Kafka, 1 => Native } }

/// What is known of a topic's keys. The default is that of a new topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// Rises with each change.
    pub version: u32,
    /// The hashes that can still be the topic's. There are none until something has decided.
    pub hashes: Hashes,
    /// An operator has chosen the hash.
    pub is_set: bool,
    /// The broker has placed keys, so the last hash stays whatever Kafka's clients do.
    pub has_native: bool,
    /// Kafka's clients wrote keys before the broker placed any, and so never have to yield.
    pub is_kafka_first: bool,
    /// Stored keys may lie elsewhere than the hash that an operator has set since would put them.
    pub has_moved: bool,
    /// Once Kafka's clients have put keys where none of `hashes` would: the side that has to yield.
    pub second: Option<Side>,
    /// The topic may hold keys from before any of this was recorded. Those decide, once read.
    pub is_unread: bool,
    /// The hashes by which the broker placed keys before an operator set another.
    pub former: Hashes,
    /// The Unix time until which partitions may remember dedup state for keys placed by `former`.
    pub former_until_ms: u64,
}

layout! {
    struct Keys {
        version: u32,
        hashes: Hashes,
        is_set: bool,
        has_native: bool,
        is_kafka_first: bool,
        has_moved: bool,
        second: Option<Side>,
        is_unread: bool,
        former: Hashes,
        former_until_ms: u64,
    }
}

/// What can change a topic's [`Keys`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyEvent {
    /// The broker is about to place a key, which has these partitions under the hashes.
    Native([u16; Hashes::COUNT]),
    /// A client is about to write keys where these hashes would put them.
    Kafka(Hashes),
    /// An operator chooses a single hash, at this Unix time. That `is_harmless` if the topic holds
    /// no key that another partition could get next.
    Set { hash: Hashes, now_ms: u64, is_harmless: bool },
    /// The stored keys of a topic with `is_unread` set were scanned. The oldest, if any, are of the
    /// `first` side, and the hashes in `kafka` explain those that the broker did not place.
    Read { first: Option<Side>, has_native: bool, kafka: Hashes },
}

impl Keys {
    /// What to tell whoever relies on order by key in a topic whose keys [may be
    /// split](Self::may_be_split).
    pub const SPLIT_WARNING: &str = "the topic may hold one key in two partitions, so its messages can \
        be read out of order, and a value can outlive its tombstone; to be rid of that, move to a new \
        topic with the right `--key-hash`, or purge this one and then set its `--key-hash`";

    /// The state of a topic that is older than its record in the catalog.
    pub fn unread() -> Self {
        Self { is_unread: true, ..Self::default() }
    }

    /// The state after an event. The version does not change.
    #[must_use]
    pub fn after(self, event: KeyEvent) -> Self {
        match event {
            KeyEvent::Set { hash, is_harmless, .. } => Self {
                hashes: hash,
                has_moved: !is_harmless
                    && (self.has_moved || self.second.is_some() || self.are_moved_by(hash)),
                is_set: true,
                // Keys that came second may all have been refused, and so give no claim.
                has_native: self.has_native && self.second != Some(Side::Native),
                second: None,
                is_unread: false,
                ..self
            },
            KeyEvent::Read { first, has_native, kafka } if self.is_unread => {
                let is_kafka_first = first == Some(Side::Kafka);
                let read = Self { is_unread: false, is_kafka_first, ..self };
                let disagree = kafka.common(Hashes::NATIVE).is_empty();
                match first {
                    None => read,
                    Some(_) if !has_native => read.after(KeyEvent::Kafka(kafka)),
                    // Native keys stay where they are, or later ones would overtake them.
                    Some(_) => {
                        let second = disagree.then_some(read.later_side());
                        Self { hashes: Hashes::NATIVE, has_native, second, ..read }
                    }
                }
            }
            KeyEvent::Read { .. } => self,
            _ if self.is_unread => self,
            KeyEvent::Native(partitions) => {
                let hashes = self.hashes.likeliest().map_or(Hashes::NATIVE, |likeliest| {
                    self.hashes.filter(|number| partitions[number] == partitions[likeliest])
                });
                Self { hashes, has_native: true, ..self }
            }
            KeyEvent::Kafka(_) if self.second == Some(Side::Native) => self,
            KeyEvent::Kafka(explaining) => {
                let keys = Self { is_kafka_first: self.is_kafka_first || !self.has_native, ..self };
                match keys.open().common(explaining) {
                    hashes if !hashes.is_empty() => Self { hashes, ..keys },
                    _ => Self { second: Some(keys.later_side()), ..keys },
                }
            }
        }
    }

    fn later_side(&self) -> Side {
        if self.is_kafka_first { Side::Native } else { Side::Kafka }
    }

    /// Whether a key is known to have been written.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_native || self.is_kafka_first
    }

    /// Whether `hash` may put a key elsewhere than it was put so far.
    pub fn are_moved_by(&self, hash: Hashes) -> bool {
        self.is_unread || (self.has_any() && self.open().common(hash).is_empty())
    }

    /// Whether one key may lie in two partitions, other than by the choice of Kafka's clients
    /// alone.
    pub fn may_be_split(&self) -> bool {
        self.has_moved || (self.second.is_some() && self.has_native)
    }

    /// This state, remembering for `window_ms` the hash that the broker used `before`, if it
    /// differs.
    #[must_use]
    pub fn replacing(self, before: Self, now_ms: u64, window_ms: u64) -> Self {
        // An unread topic may hold native keys.
        let used = if before.is_unread { Hashes::NATIVE } else { before.hashes };
        if used == self.hashes || !(before.has_native || before.is_unread) {
            return self;
        }
        let earlier = if now_ms < before.former_until_ms { before.former.0 } else { 0 };
        Self { former: Hashes(earlier | used.0), former_until_ms: now_ms + window_ms, ..self }
    }

    /// The hashes by which a client may place keys.
    #[inline]
    pub fn open(&self) -> Hashes {
        if self.hashes.is_empty() { Hashes::ALL } else { self.hashes }
    }

    /// Whether Kafka's clients disagree with a hash that someone relies on. Among themselves they
    /// may do as they like.
    pub fn disagree(&self) -> bool {
        self.second.is_some() && (self.has_native || self.is_set)
    }

    /// The number of the hash to show, unless nothing has decided or none explains the keys.
    pub fn hash(&self) -> Option<usize> {
        self.hashes.likeliest().filter(|_| self.second.is_none() || self.disagree())
    }
}

/// The keys of a write that may lie in another partition than the other side's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Misplaced {
    pub count: u32,
    /// Whether their side came second, and so is refused where order by key is relied on.
    pub came_second: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two partitions leave the hashes in doubt for longest.
    fn partitions(key: u8) -> [u16; Hashes::COUNT] {
        std::array::from_fn(|number| (key >> number & 1).into())
    }

    fn kafka(key: u8, partition: u16) -> KeyEvent {
        KeyEvent::Kafka(Hashes::ALL.filter(|number| partitions(key)[number] == partition))
    }

    quickcheck::quickcheck! {
        fn a_key_that_the_broker_has_placed_never_moves(writes: Vec<(u8, Option<bool>)>) -> bool {
            let (mut keys, mut placed) = (Keys::default(), Vec::new());
            let place = |keys: Keys, key| partitions(key)[keys.hashes.likeliest().unwrap()];
            writes.into_iter().all(|(key, chosen)| {
                match chosen {
                    Some(partition) => keys = keys.after(kafka(key, partition.into())),
                    None => {
                        keys = keys.after(KeyEvent::Native(partitions(key)));
                        placed.push((key, place(keys, key)));
                    }
                }
                placed.iter().all(|(key, partition)| place(keys, *key) == *partition)
            })
        }

        fn kafka_never_yields_once_it_has_come_first(writes: Vec<(u8, Option<bool>)>, set: bool) -> bool {
            let first = Keys::default();
            let setting = KeyEvent::Set { hash: Hashes::only(2), now_ms: 0, is_harmless: true };
            let first = if set { first.after(setting) } else { first };
            let write = |keys: Keys, (key, chosen): (u8, Option<bool>)| match chosen {
                Some(partition) => keys.after(kafka(key, partition.into())),
                None => keys.after(KeyEvent::Native(partitions(key))),
            };
            writes.into_iter().fold(first.after(kafka(0, 0)), write).second != Some(Side::Kafka)
        }
    }

    #[test]
    fn stored_keys_decide_before_any_new_one() {
        let (unread, murmur2) = (Keys::unread(), Hashes::only(3));
        assert_eq!(unread.after(KeyEvent::Kafka(murmur2)), unread);
        for (first, has_native, kafka, hash, second) in [
            (None, false, Hashes::ALL, None, None),
            (Some(Side::Native), true, Hashes::ALL, Some(0), None),
            (Some(Side::Kafka), false, murmur2, Some(3), None),
            (Some(Side::Kafka), true, murmur2, Some(0), Some(Side::Native)),
            (Some(Side::Native), true, murmur2, Some(0), Some(Side::Kafka)),
        ] {
            let keys = unread.after(KeyEvent::Read { first, has_native, kafka });
            assert_eq!((keys.hash(), keys.second, keys.is_unread), (hash, second, false));
        }
    }
}
