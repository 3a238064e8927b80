//! Keeps each key in one partition, whichever protocol writes it.
//!
//! A listener asks its executor's [`KeyCache`] where a key goes, or whether a client has put keys
//! where they belong. If the keys would change what the catalog knows, it gets the event back, has
//! [`decide`] record that, and asks again.

mod decision;
mod retries;
pub mod stored;

use std::cell::RefCell;
use std::rc::Rc;

use mortarmq::protocol::KeyHash;
use mortarmq_shards::model::{Hashes, KeyEvent, Keys, Misplaced, Origin, Route, Side, TopicId};

pub use self::decision::{decide, for_writer, place};
pub use self::retries::Retries;

/// A client partitions all keys of a batch in the same way, so a few keys show how. Hashing them
/// all would take a tenth of the time that a record costs.
const SAMPLED_KEYS: usize = 8;

/// What the catalog knows of each topic's keys. The controller sends every change.
#[derive(Default)]
pub struct KeyCache {
    /// Indexed by the topic id that clients use.
    topics: RefCell<Vec<(TopicId, Keys)>>,
    /// Each decision that is reading a topic holds a clone.
    readers: Rc<()>,
}

/// Where the broker puts a message.
#[derive(Clone, Copy, Default)]
pub struct Placed {
    pub partition: u16,
    pub hash: KeyHash,
    pub misplaced: Misplaced,
    /// Whether the topic's hash changed recently, so that [`Retries`] must confirm the partition.
    pub is_new_hash: bool,
}

impl Placed {
    /// The origin to store. A client that assumes the default hash, or has not learned the topic's
    /// yet, sends this key's messages along with those of the shard that it expects. If that is
    /// another shard, the origin records the detour.
    #[inline]
    pub fn origin(&self, published: Origin, key: &[u8], route: &Route) -> Origin {
        if self.hash == KeyHash::default() {
            return published;
        }
        let expected = KeyHash::default().partition(key, route.shards.len() as u16);
        match route.shards[usize::from(expected)] {
            via if via == route.shards[usize::from(self.partition)] => published,
            via => published.detoured(via),
        }
    }
}

/// The first keys of a batch.
#[derive(Default)]
pub struct Sample<'a> {
    keys: [&'a [u8]; SAMPLED_KEYS],
    count: usize,
}

impl<'a> Sample<'a> {
    /// Skips empty keys, which some clients spread over partitions, and a repeat of the last key.
    #[inline]
    pub fn add(&mut self, key: Option<&'a [u8]>) {
        if self.count < SAMPLED_KEYS
            && let Some(key) = key.filter(|key| !key.is_empty())
            && key != self.keys[self.count.saturating_sub(1)]
        {
            self.keys[self.count] = key;
            self.count += 1;
        }
    }
}

impl KeyCache {
    /// An unknown topic counts as undecided, so that its first key asks the catalog.
    #[inline]
    pub fn get(&self, route: &Route) -> Keys {
        match self.topics.borrow().get(usize::from(route.wire_id)) {
            Some(&(topic, keys)) if topic == route.topic => keys,
            _ => Keys::default(),
        }
    }

    pub fn insert(&self, topic: TopicId, wire_id: u16, keys: Keys) {
        let (mut topics, at) = (self.topics.borrow_mut(), usize::from(wire_id));
        if topics.len() <= at {
            topics.resize(at + 1, Default::default());
        }
        topics[at] = (topic, keys);
    }

    /// Chooses the partition for the non-empty key of a native or SQS message.
    #[inline]
    pub fn place(&self, route: &Route, key: &[u8]) -> Result<Placed, KeyEvent> {
        let (keys, partitions) = (self.get(route), route.shards.len() as u16);
        if partitions == 1 {
            return Ok(Placed::default());
        } else if !(keys.has_native && keys.hashes.is_single()) {
            let event = KeyEvent::Native(KeyHash::ALL.map(|hash| hash.partition(key, partitions)));
            if keys.is_unread || keys.after(event) != keys {
                return Err(event);
            }
        }
        // A dead letter stays in its original partition, so keys in a dead-letter topic never count
        // as misplaced.
        let came_second = keys.second == Some(Side::Native) && !route.topic.is_dlq();
        let hash = likeliest(keys.hashes);
        let misplaced = Misplaced { count: came_second.into(), came_second };
        let (partition, is_new_hash) = (hash.partition(key, partitions), !keys.former.is_empty());
        Ok(Placed { partition, hash, misplaced, is_new_hash })
    }

    /// The earlier hashes that a retry's first try may have used. They are dropped once they
    /// expire.
    fn former_hashes(&self, route: &Route, unix_ms: u64) -> Hashes {
        let mut keys = self.get(route);
        if keys.former_until_ms <= unix_ms {
            keys.former = Hashes::default();
            self.insert(route.topic, route.wire_id, keys);
        }
        keys.former
    }

    /// Checks that a Kafka client has put a batch in the right partition. `all` iterates over its
    /// keys. The sample is usually enough, but every key is checked if a misplaced one would have
    /// to be refused, which happens only in a topic that `is_ordered` by key.
    pub fn check<'a, I: Iterator<Item = &'a [u8]>>(
        &self,
        (route, is_ordered): (&Route, bool),
        partition: u16,
        sample: &Sample<'_>,
        all: impl Fn() -> I,
    ) -> Result<Misplaced, KeyEvent> {
        let (keys, partitions) = (self.get(route), route.shards.len() as u16);
        let is_given_up = keys.second == Some(Side::Native) && !keys.is_set;
        if sample.count == 0 || partitions == 1 || route.topic.is_dlq() || is_given_up {
            return Ok(Misplaced::default());
        }
        let fits = |hash: usize, key| KeyHash::ALL[hash].partition(key, partitions) == partition;
        let sampled = &sample.keys[..sample.count];
        let is_usual = keys.has_any()
            && keys.hashes.filter(|hash| sampled.iter().all(|key| fits(hash, key))) == keys.hashes;
        if is_usual && !(is_ordered && keys.has_native) {
            return Ok(Misplaced::default());
        }
        let all = || all().filter(|key| !key.is_empty());
        let explaining = |among: Hashes| among.filter(|hash| all().all(|key| fits(hash, key)));
        let left = explaining(keys.open());
        if keys.is_unread || keys.after(KeyEvent::Kafka(left)) != keys {
            // The catalog may have hashes that this copy lacks, since an operator can set any.
            return Err(KeyEvent::Kafka(explaining(Hashes::ALL)));
        } else if !left.is_empty() {
            return Ok(Misplaced::default());
        }
        let count = all().filter(|key| !fits(likeliest(keys.hashes) as usize, key)).count() as u32;
        Ok(Misplaced { count, came_second: keys.second == Some(Side::Kafka) })
    }
}

#[inline]
fn likeliest(hashes: Hashes) -> KeyHash {
    KeyHash::ALL[hashes.likeliest().unwrap_or_default()]
}
