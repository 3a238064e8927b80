//! Which partition a message goes to when its publisher leaves the choice to the broker.

use serde::{Deserialize, Serialize};

/// How a topic turns a key into a partition. Kafka's clients do that themselves, so there is one
/// for each of their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KeyHash {
    /// That of a topic whose first keys are native or SQS's.
    #[default]
    Fnv1a32 = 0,
    /// FNV-1a as a signed number, with the remainder's sign dropped.
    Sarama = 1,
    /// librdkafka's.
    Crc32 = 2,
    /// That of Java, kafka-python, aiokafka, kafkajs and franz-go.
    Murmur2 = 3,
}

impl KeyHash {
    /// Each at the index of its number, which is stored and sent, and so can never change.
    pub const ALL: [Self; 4] = [Self::Fnv1a32, Self::Sarama, Self::Crc32, Self::Murmur2];

    /// The partition of a key.
    ///
    /// # Panics
    ///
    /// If `partitions` is 0.
    #[inline]
    pub fn partition(self, key: &[u8], partitions: u16) -> u16 {
        let hash = match self {
            Self::Fnv1a32 => fnv1a32(key),
            Self::Sarama => fnv1a32(key).cast_signed().unsigned_abs(),
            Self::Crc32 => crc32fast::hash(key),
            Self::Murmur2 => murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff,
        };
        (hash % u32::from(partitions)) as u16
    }
}

/// The 32-bit FNV-1a hash. It can never change: keys would move.
#[inline]
pub fn fnv1a32(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// The partition of a PUB to [`ANY_PARTITION`](super::ANY_PARTITION), or `None` for a message with
/// neither key nor producer id, which goes round-robin. For a key in a topic that has another
/// [`KeyHash`] than the default, use [`KeyHash::partition`].
///
/// # Panics
///
/// If `partitions` is 0.
#[inline]
pub fn route(key: &[u8], producer_id: u64, producer_seq: u64, partitions: u16) -> Option<u16> {
    if !key.is_empty() {
        Some(KeyHash::Fnv1a32.partition(key, partitions))
    } else if producer_id != 0 {
        // A retry must land where the first try did, or it would not be deduplicated.
        Some((producer_seq % u64::from(partitions)) as u16)
    } else {
        None
    }
}
