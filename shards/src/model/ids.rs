//! The identifiers that the broker assigns, as types that cannot be mixed up.

use derive_more::Display;
use mortarmq_storage::layout;
use mortarmq_storage::record::StreamId;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);
    )+};
}

ids! {
    /// A topic, never reused. Declared topics are odd, and the next number is the dead-letter
    /// topic.
    TopicId(u64);
    /// A topic, and a partition's number within it.
    PartitionId(u64);
    /// A bucket of scheduled messages. The number is that of its stream.
    BucketId(u64);
    /// A compacted layer of a partition. The number is that of its stream.
    LayerId(u64);
    /// A consumer group of one topic, never reused.
    GroupId(u64);
    /// One subscription to a group, never reused.
    #[derive(Serialize, Deserialize)]
    MemberId(u64);
    /// A shard, from 0.
    ShardId(u16);
}

/// The most partitions that a topic can have.
pub const MAX_PARTITIONS: u16 = 1 << PARTITION_BITS;
const PARTITION_BITS: u32 = 12;
/// A dead-letter topic can outlive its source and get another. An id is never used again, so the
/// bits from here up count the sources before it.
const SOURCE_SHIFT: u32 = 34;
/// The streams of buckets and of layers are numbered from here, above those of all partitions.
const BUCKETS: u64 = 1 << 63;
const LAYERS: u64 = 1 << 62;

impl MemberId {
    /// Holds the leases that belong to no connection. No member has this id.
    pub const NOBODY: Self = Self(0);
}

impl TopicId {
    /// From here on, ids are those of topics that are not their dead-letter topic's first source.
    pub(crate) const LATER_SOURCES: Self = Self(1 << SOURCE_SHIFT);

    pub fn is_dlq(self) -> bool {
        self.0.is_multiple_of(2)
    }

    /// Itself, or the first source of a dead-letter topic. That may have a later one by now.
    pub fn declared(self) -> Self {
        Self(self.0 - u64::from(self.is_dlq()))
    }

    /// The dead-letter topic of the pair that this one belongs to.
    pub fn dlq(self) -> Self {
        Self(self.declared().0 % Self::LATER_SOURCES.0 + 1)
    }

    /// The source that a dead-letter topic gets after `earlier` previous ones.
    pub(crate) fn source(self, earlier: u16) -> Self {
        Self(self.declared().0 | u64::from(earlier) << SOURCE_SHIFT)
    }

    #[inline]
    pub fn partition(self, number: u16) -> PartitionId {
        debug_assert!(number < MAX_PARTITIONS);
        PartitionId(self.0 << PARTITION_BITS | u64::from(number))
    }
}

impl PartitionId {
    #[inline]
    pub fn topic(self) -> TopicId {
        TopicId(self.0 >> PARTITION_BITS)
    }

    #[inline]
    pub fn number(self) -> u16 {
        self.0 as u16 & (MAX_PARTITIONS - 1)
    }

    /// The same partition of the dead-letter topic.
    pub fn dlq(self) -> Self {
        self.topic().dlq().partition(self.number())
    }

    /// The stream that holds its messages in the shard's log.
    pub fn stream(self) -> StreamId {
        StreamId(self.0)
    }
}

impl BucketId {
    pub(crate) fn new(number: u64) -> Self {
        Self(BUCKETS | number)
    }

    pub(crate) fn number(self) -> u64 {
        self.0 - BUCKETS
    }

    pub(crate) fn stream(self) -> StreamId {
        StreamId(self.0)
    }
}

impl LayerId {
    pub(crate) fn new(number: u64) -> Self {
        Self(LAYERS | number)
    }

    pub(crate) fn stream(self) -> StreamId {
        StreamId(self.0)
    }
}

/// What a stream of a shard's log holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamKind {
    Partition(PartitionId),
    Layer(LayerId),
    Bucket(BucketId),
}

impl StreamKind {
    #[inline]
    pub fn of(StreamId(number): StreamId) -> Self {
        match number {
            ..LAYERS => Self::Partition(PartitionId(number)),
            LAYERS..BUCKETS => Self::Layer(LayerId(number)),
            BUCKETS.. => Self::Bucket(BucketId(number)),
        }
    }

    pub fn partition(self) -> Option<PartitionId> {
        if let Self::Partition(id) = self { Some(id) } else { None }
    }
}

/// A Raft group, which is also the name of its directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
pub enum GroupName {
    #[display("catalog")]
    Catalog,
    #[display("shard-{:03}", _0.0)]
    Shard(ShardId),
}

impl GroupName {
    /// Each shard, and then the catalog, whose directory stands for them all.
    pub(crate) fn all(shards: u16) -> impl Iterator<Item = Self> {
        (0..shards).map(ShardId).map(Self::Shard).chain([Self::Catalog])
    }
}

/// A client connection, as an address for answers.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Default,
)]
pub struct ConnectionId {
    /// The executor that serves it.
    pub core: u16,
    /// Its generation-tagged key in the connection table.
    pub key: usize,
    /// The node that has it, if its requests came through an RPC client, and otherwise 0.
    pub node_id: u64,
    /// That RPC client's session.
    pub session: u32,
}

impl ConnectionId {
    /// A connection on this node.
    pub const fn new(core: u16, key: usize) -> Self {
        Self { core, key, node_id: 0, session: 0 }
    }

    pub(crate) fn is_remote(self) -> bool {
        self.node_id != 0
    }

    /// The id that the connection has on its own node, without the RPC fields.
    pub(crate) fn at_home(self) -> Self {
        Self::new(self.core, self.key)
    }
}

/// Who published a message. All zero for a publish that is not idempotent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub producer: u64,
    /// The producer's own number for the message.
    pub seq: u64,
}

impl Origin {
    /// The origin that an idempotently published scheduled message gets in its partition. Its seq
    /// is already in its producer's dedup window.
    pub(crate) const SCHEDULED: Self = Self { producer: 0, seq: 1 };

    /// A detoured seq has this mark in its top 16 bits, then its shard in 8, and then the original
    /// seq.
    const DETOUR_MARK: u64 = 0xD7A5;
    const DETOUR_SEQ_BITS: u32 = 40;

    /// The origin to store for a message that its producer may have routed to another shard, `via`.
    ///
    /// Messages that travel by different routes can overtake each other. So each route counts as a
    /// producer of its own, whose seqs do rise. [`Origin::shown`] undoes this.
    #[inline]
    pub fn detoured(self, via: ShardId) -> Self {
        if self.producer == 0 || self.seq >> Self::DETOUR_SEQ_BITS != 0 {
            return self;
        }
        let via = u64::from(via.0);
        let seq = (Self::DETOUR_MARK << 8 | via) << Self::DETOUR_SEQ_BITS | self.seq;
        match self.producer ^ Self::detour_mask(via) {
            0 => self,
            producer => Self { producer, seq },
        }
    }

    /// The mask flips bits all over an id, so that consecutive producer ids do not collide.
    #[inline]
    fn detour_mask(via: u64) -> u64 {
        (via + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }

    /// The origin as it was published, which is what a consumer is told.
    #[inline]
    pub fn shown(self) -> Self {
        let way = self.seq >> Self::DETOUR_SEQ_BITS;
        if self.producer == 0 {
            Self::default()
        } else if way >> 8 == Self::DETOUR_MARK {
            let seq = self.seq ^ way << Self::DETOUR_SEQ_BITS;
            Self { producer: self.producer ^ Self::detour_mask(way & 0xFF), seq }
        } else {
            self
        }
    }
}

/// Delivery ids and ownership epochs have their leader epoch above this many bits of counter.
pub const LEADER_EPOCH_SHIFT: u32 = 40;

/// The first 128 bits of the SHA-256 digest of a dedup id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DedupId(pub(crate) [u8; 16]);

layout! { struct TopicId(u64) }
layout! { struct PartitionId(u64) }
layout! { struct BucketId(u64) }
layout! { struct LayerId(u64) }
layout! { struct GroupId(u64) }
layout! { struct ShardId(u16) }
layout! { struct DedupId([u8; 16]) }

impl DedupId {
    /// Hashes the id that a client gave.
    pub fn of(id: &[u8]) -> Self {
        Self(*Sha256::digest(id).first_chunk().expect("a digest has 32 bytes"))
    }
}
