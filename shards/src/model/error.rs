//! Why a shard or the controller refuses a request.

use serde::{Deserialize, Serialize};

use crate::partition::retain::Age;

/// A refused request. Its text names the cause and what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum RequestError {
    #[error(
        "there is no such topic; check `topics list`, or make it with `topics create` or DECLARE"
    )]
    UnknownTopic,
    #[error("the topic has no such group; check `groups list`, or make it with `groups create`")]
    UnknownGroup,
    #[error("the topic exists with {0} partitions; ask for that count, or for 0 to accept it")]
    PartitionsMismatch(u16),
    #[error("the limit on {0} would be passed; ask for fewer, or make room by deleting")]
    Quota(Limit),
    #[error("the group has 1024 members already; close one before adding another")]
    GroupFull,
    #[error("this producer_seq is below a stored one and was never stored; send seqs in order")]
    SeqGap,
    #[error(
        "this producer_seq is too old to tell whether it was stored; keep retries within 16384 seqs"
    )]
    SeqExpired,
    #[error("the partition has moved on from that ownership_epoch; drop the delivery")]
    StaleOwner,
    #[error("that delivery is not in flight; drop it, and settle the next one of that message")]
    UnknownDelivery,
    #[error(
        "the message has run out of receives, and its dead letter can no longer be withdrawn; \
         delete it from the dead-letter queue"
    )]
    DeadLettered,
    #[error("an earlier seq of this producer was refused; resend from that seq, in order")]
    Overtaking,
    #[error("this connection has too many refused producers; reconnect, then resend in order")]
    TooManyRefused,
    #[error("the shard remembers too many producers; reuse producer ids, or retry later")]
    TooManyProducers,
    #[error(
        "the shard remembers too many dedup ids; retry later, or shorten the topic's dedup window"
    )]
    TooManyIds,
    #[error("the topic is compacted, so every message needs a key")]
    KeyMissing,
    #[error(
        "the topic relies on order by key, and Kafka's clients put keys in other partitions than \
         its key hash does; change their partitioner, or the hash with `topics configure --key-hash`"
    )]
    KeysDisagree,
    #[error(
        "a trailing `.dlq` is reserved for dead-letter topics, which come and go with their topic; \
         name the topic itself, or empty this one with `topics purge`"
    )]
    DeadLetterTopic,
    #[error("Kafka keeps this name for a topic of its own; choose another")]
    ReservedName,
    #[error("the name differs from an existing topic's only in `.` and `_`; choose another")]
    NameCollides,
    #[error(
        "shard {0} has no leader, so the change may wait for one; start the nodes that \
         `cluster status` shows as down, and retry"
    )]
    Leaderless(u16),
    #[error(
        "the disk of node {0} is at its high watermark; consume or delete messages, or add space"
    )]
    StorageFull(u64),
    #[error(
        "the topic is full: its unsettled messages are at its max_bytes; consume them, or raise it \
         with `topics configure`"
    )]
    TopicFull,
    #[error(
        "this node cannot make writes durable on a majority now, or reach the shard's leader; \
         retry, or try another node"
    )]
    ReadOnly,
    #[error(
        "this node cannot reach a leader for topics, groups and members; retry, or try another node"
    )]
    MetadataReadOnly,
    #[error("the topic has no such partition; `topics list` shows how many it has")]
    UnknownPartition,
    #[error("sequences {0} to {1} are damaged on this node; see `corrupt` in its log")]
    Damaged(u64, u64),
    #[error("the node is too busy to answer; retry shortly")]
    Busy,
    #[error(
        "no such follower is in sync to take over; `/stats?shard=all` shows the followers, and \
         with fewer replicas than members only some vote in the catalog"
    )]
    NoSuccessor,
    #[error(
        "the topic has a group of this name for the other protocol; a group is Kafka's or native, so choose another name"
    )]
    OtherProtocol,
    #[error(
        "Kafka's clients run this group, so it has no rules and cannot be paused; stop its members instead"
    )]
    KafkaGroup,
    #[error("the producer has a newer epoch; this instance must stop")]
    StaleEpoch,
    #[error("node {0} is a member already; choose a new node_id, or use `cluster set-address`")]
    IdInUse(u64),
    #[error("node {0} was removed, and an id is never used again; choose a new node_id")]
    IdRetired(u64),
    #[error("node {0} has that address; remove it first, or give each node its own")]
    AddressInUse(u64),
    #[error("node {0} is not a member; `cluster status` lists them")]
    UnknownMember(u64),
    #[error("node {0} is the last member; add another first")]
    LastMember(u64),
    #[error(
        "without node {0}, no majority would be up and in sync; start the others, or `cluster wait`"
    )]
    NeededVote(u64),
    #[error(
        "a cluster has at most 7 members, or 64 after `cluster configure --replicas 3`, and retires at most 4096"
    )]
    TooManyMembers,
    #[error("this node takes no peers; restart it with peer_secret and listen_peer")]
    NotJoinable,
    #[error(
        "the node at that address has another cluster's data; start it with `join` and an empty data_dir"
    )]
    ForeignData,
    #[error("the node at that address has node_id {0}; correct the id or the address")]
    OtherNode(u64),
    #[error(
        "what answers at that address is no peer; check the port, and its peer_secret, TLS and release"
    )]
    NoPeer,
    #[error(
        "this node has lost its data, and another cluster lists it; ask another node, and see this one's log"
    )]
    Claimed,
    #[error("that snapshot of a backup has ended; begin another")]
    SnapshotEnded,
    #[error("4 backups are under way; wait for one to end")]
    TooManyBackups,
    #[error("the count of shards only rises, and a partition stays on its own; give {0} to 256")]
    FewerShards(u16),
    #[error(
        "at most 7 members can each hold everything; remove some first, or keep 3 or 5 replicas"
    )]
    TooManyForAll,
    #[error(
        "a retention of {} (--retention) would not hold under a limit of {} on the topic (--max-age, or \
         Kafka's retention.ms); give both, with --max-age no shorter or `none`",
        Age(*.0), Age(*.1)
    )]
    RetentionOverLimit(u64, u64),
    #[error(
        "a queue's retention of {} (MessageRetentionPeriod) would not hold under a limit of {} on the \
         topic (--max-age, or Kafka's retention.ms); shorten the first, or lengthen the second",
        Age(*.0), Age(*.1)
    )]
    QueueOverLimit(u64, u64),
    #[error(
        "this token neither owns the group nor has a grant on it; choose another name, or ask an \
         operator for a grant (`tokens new --group`) or for the group (`groups configure --owner`)"
    )]
    NotOwner,
    #[error(
        "a topic's default queue is open to whoever may consume the topic, and has no owner; use a \
         group of another name"
    )]
    OpenGroup,
    #[error("the leader's node runs a release that does not know this request; upgrade every node")]
    UnknownRequest,
}

impl RequestError {
    /// Whether a refused publish will be sent again, so that later ones must not overtake it.
    pub fn is_fencing(self) -> bool {
        matches!(
            self,
            Self::Busy
                | Self::Overtaking
                | Self::TooManyRefused
                | Self::TooManyProducers
                | Self::TooManyIds
                | Self::Quota(_)
                | Self::StorageFull(_)
                | Self::TopicFull
                | Self::ReadOnly
        )
    }
}

/// A count that is capped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Limit {
    #[error("partitions of a topic (4096)")]
    TopicPartitions,
    #[error("topics (32767)")]
    Topics,
    #[error("partitions of all topics (131072)")]
    Partitions,
    #[error("groups (65535, and 1024 of one topic)")]
    Groups,
    #[error("partitions summed over all groups (262144)")]
    GroupPartitions,
    #[error("Kafka's groups (as many as memory_max_bytes holds; delete some, or raise it)")]
    KafkaGroups,
}
