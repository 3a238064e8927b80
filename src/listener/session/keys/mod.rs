//! Keeps each key in one partition, whichever protocol writes it.
//!
//! A listener asks where a key goes, or whether a client has put keys where they belong, given what
//! the catalog knows of the topic's keys. If they would change that, it gets the event back, has
//! [`decide_for_snapshot`] record it, and asks again.

mod decision;
mod retries;
pub mod stored;

use mortarmq::protocol::KeyHash;
use mortarmq_shards::catalog::Topic;
use mortarmq_shards::model::{Origin, Route};
use mortarmq_shards::partition::publish::{Hashes, KeyEvent, Keys, Misplaced, Side};

pub use self::decision::{decide_for_snapshot, for_writer, place};
pub use self::retries::{Keyed, Retries};

/// A client partitions all keys of a batch in the same way, so a few keys show how. Hashing them
/// all would take a tenth of the time that a record costs.
const SAMPLED_KEYS: usize = 8;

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

/// Chooses the partition for the non-empty key of a native or SQS message.
#[inline]
pub fn partition_of(route: &Route, keys: &Keys, key: &[u8]) -> Result<Placed, KeyEvent> {
    let partitions = route.shards.len() as u16;
    if partitions == 1 {
        return Ok(Placed::default());
    } else if !(keys.has_native && keys.hashes.is_single()) {
        let event = KeyEvent::Native(KeyHash::ALL.map(|hash| hash.partition(key, partitions)));
        if keys.is_unread || keys.after(event) != *keys {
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

/// Checks that a Kafka client has put a batch in the right partition. `all` iterates over its
/// keys. The sample is usually enough, but every key is checked if a misplaced one would have
/// to be refused, which happens only in a topic that relies on order by key.
pub fn check<'a, I: Iterator<Item = &'a [u8]>>(
    topic: &Topic,
    partition: u16,
    sample: &Sample<'_>,
    all: impl Fn() -> I,
) -> Result<Misplaced, KeyEvent> {
    let (route, keys) = (&topic.route, topic.keys);
    let partitions = route.shards.len() as u16;
    let is_given_up = keys.second == Some(Side::Native) && !keys.is_set;
    if sample.count == 0 || partitions == 1 || route.topic.is_dlq() || is_given_up {
        return Ok(Misplaced::default());
    }
    let fits = |hash: usize, key| KeyHash::ALL[hash].partition(key, partitions) == partition;
    let sampled = &sample.keys[..sample.count];
    let is_usual = keys.has_any()
        && keys.hashes.filter(|hash| sampled.iter().all(|key| fits(hash, key))) == keys.hashes;
    let is_ordered = || {
        topic.limits.cleanup.compacts()
            || topic.native_groups().any(|(_, group)| group.rules.ordered)
    };
    if is_usual && !(keys.has_native && is_ordered()) {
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

#[inline]
fn likeliest(hashes: Hashes) -> KeyHash {
    KeyHash::ALL[hashes.likeliest().unwrap_or_default()]
}
