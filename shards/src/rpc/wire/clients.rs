//! The bytes of what connections and leaders say to each other.

use bytes::Bytes;
use mortarmq_storage::layout;
use mortarmq_storage::record::Batch;

use super::forms::Batches;
use crate::content::kafka::Converter;
use crate::messages::internal::{FromShard, ShardMessage};
use crate::messages::remote::{Reply, RpcRequest};
use crate::messages::{
    AckKind, AdminAnswer, AdminRequest, CreditGrant, Disconnect, Disposition, Extras, Fetch, Next,
    Notice, NoticeKind, Op, Outcome, Publish, Requests, Run, Slice, Slices, Take, Taken,
    ToConnection, ToController, ToShard,
};
use crate::model::{
    ConnectionId, DedupId, Forks, GroupId, Limit, MemberId, Misplaced, Origin, PartitionId,
    RequestError, ShardId, TopicId, Window,
};

layout! { struct MemberId(u64) }
layout! {
    enum RpcRequest {
        0 => Shard(shard: ShardId, message: ShardMessage),
        1 => Controller(controller: ToController),
    }
}
layout! { enum Reply { 0 => Client(connection: ToConnection), 1 => CatalogLeader(shard: FromShard) } }
layout! { struct ConnectionId { core: u16, key: usize, node_id: u64, session: u32 } }
layout! { struct Disconnect { node_id: u64, core: u16, session: Option<u32> } }
layout! {
    enum ToShard {
        0 => Requests(requests: Requests),
        1 => GrantCredit(credit_grant: CreditGrant),
        2 => Pass(member: MemberId),
        3 => Yield { member: MemberId, partition: PartitionId, ownership_epoch: u64 },
        4 => Unread { member: MemberId, stopped: bool },
        5 => Detach { member: MemberId, lost: bool },
        6 => Fetch(fetch: Fetch),
        7 => Watch(connection: ConnectionId, seen: Vec<(PartitionId, u64)>),
        8 => Take(take: Take),
        9 => StopWaiting(connection: ConnectionId),
        10 => Closed(connection: ConnectionId),
        11 => Fenced(connection: ConnectionId, refused: Option<Vec<(PartitionId, Origin)>>),
    }
}
layout! {
    enum ToController {
        0 => Ask(connection: ConnectionId, request: AdminRequest),
        1 => Resized(member: MemberId, window: Window),
        2 => Leave(member: MemberId),
        3 => Closed(connection: ConnectionId),
        4 => Disconnected(disconnect: Disconnect),
    } skip { Wanted }
}
layout! {
    enum ToConnection {
        0 => Answers { shard: ShardId, outcomes: Vec<Outcome> },
        1 => Ready { member: MemberId, shard: ShardId },
        2 => Called { member: MemberId, shard: ShardId },
        3 => Delivered { member: MemberId, shard: ShardId, runs: Vec<Run>, alone: bool, next: Next },
        4 => Ended { member: MemberId, shard: ShardId, count: u32, value_bytes: u64 },
        5 => Notice(notice: Notice),
        6 => Expelled(member: MemberId),
        7 => Fetched(slices: Slices),
        8 => Appended,
        9 => Taken(taken: Result<Taken, RequestError>),
        10 => Available(shard: ShardId, group: GroupId),
        11 => Answer(answer: Result<AdminAnswer, RequestError>),
    } skip { Lost, Reached, Forgotten }
}
layout! { struct Requests { connection: ConnectionId, ops: Vec<Op>, contents: Vec<u8> as Bytes } }
layout! {
    enum Op {
        0 => Publish(publish: Publish),
        1 => Disposition(disposition: Disposition),
        2 => Job(publish: Publish, extras: Extras),
        3 => Records(publish: Publish),
        4 => Failure(disposition: Disposition, bytes: u16),
        5 => MisplacedRecords(publish: Publish, misplaced: Misplaced),
    }
}
layout! { struct Publish { partition: PartitionId, origin: Origin, content_bytes: u32 } }
layout! { struct Origin { producer: u64, seq: u64 } }
layout! { struct Extras { delay_ms: u64, id: Option<DedupId>, queue: Option<GroupId>, misplaced: Misplaced } }
layout! { struct Misplaced { count: u32, came_second: bool } }
layout! {
    struct Disposition {
        member: MemberId,
        group: GroupId,
        partition: PartitionId,
        sequence: u64,
        delivery_id: u64,
        ownership_epoch: u64,
        ack_kind: AckKind,
    }
}
layout! {
    enum AckKind {
        0 => Ack { cumulative: bool },
        1 => AckSpan(earlier: u8),
        2 => Progress { cumulative: bool },
        3 => Hold(ms: u32),
        4 => Retry { delay_ms: Option<u32> },
        5 => Reject { poison: bool },
        6 => Release,
    }
}
layout! {
    enum Outcome {
        0 => Stored { sequence: u64, commit_sequence: u64, deduplicated: bool },
        1 => Scheduled { deduplicated: bool },
        2 => Appended { first: u64, trimmed: u64 },
        3 => Recorded,
        4 => Refused(error: RequestError),
    }
}
layout! {
    struct CreditGrant {
        connection: ConnectionId,
        member: MemberId,
        count: u32,
        value_bytes: u64,
        first_bytes: u64,
        idle: bool,
        stored_bytes: u64,
    }
}
layout! { enum Next { 0 => Idle, 1 => Loading, 2 => More, 3 => Wants(bytes: u32), 4 => Alone } }
layout! {
    struct Notice {
        member: MemberId,
        kind: NoticeKind,
        partition: PartitionId,
        ownership_epoch: u64,
        membership_epoch: u32,
        assignment_epoch: u32,
    }
}
layout! { enum NoticeKind { 0 => Assign, 1 => Revoke } }
layout! { struct Window { count: u16, bytes: u32 } }
layout! {
    struct Fetch {
        connection: ConnectionId,
        client: Option<u64>,
        partitions: Vec<(PartitionId, u64, usize)>,
        max_bytes: usize,
    }
}
layout! {
    struct Slice {
        trimmed: u64,
        last: u64,
        time_lead_ms: u64,
        batches: Vec<Batch> as Batches,
        converter: Converter,
        forks: Forks,
    }
}
layout! { struct Forks(Vec<(u32, u64)>) }
layout! { struct Converter { is_compacted: bool, hidden: Vec<u64> } }
layout! {
    struct Take {
        connection: ConnectionId,
        topic: TopicId,
        group: GroupId,
        count: u32,
        bytes: u64,
        takes_any: bool,
        lease_ms: u64,
        waits: bool,
        retry_id: Option<DedupId>,
    }
}
layout! { struct Taken { runs: Vec<Run>, firsts_ms: Vec<u64>, next: Next } }
layout! {
    enum RequestError {
        0 => UnknownTopic,
        1 => UnknownGroup,
        2 => PartitionsMismatch(partitions: u16),
        3 => Quota(limit: Limit),
        4 => GroupFull,
        5 => SeqGap,
        6 => SeqExpired,
        7 => StaleOwner,
        8 => UnknownDelivery,
        9 => Overtaking,
        10 => TooManyRefused,
        11 => TooManyProducers,
        12 => TooManyIds,
        13 => StorageFull,
        14 => TopicFull,
        16 => ReadOnly,
        17 => MetadataReadOnly,
        18 => NotLeader(node_id: u64),
        19 => UnknownPartition,
        20 => Damaged(first: u64, last: u64),
        21 => Busy,
        22 => NoSuccessor,
        25 => OtherProtocol,
        26 => KafkaGroup,
        27 => StaleEpoch,
        28 => IdInUse(node_id: u64),
        29 => IdRetired(node_id: u64),
        30 => AddressInUse(node_id: u64),
        31 => UnknownMember(node_id: u64),
        32 => LastMember(node_id: u64),
        33 => NeededVote(node_id: u64),
        34 => TooManyMembers,
        35 => NotJoinable,
        36 => ForeignData,
        37 => OtherNode(node_id: u64),
        38 => NoPeer,
        39 => Claimed,
        40 => SnapshotEnded,
        41 => TooManyBackups,
        42 => FewerShards(least: u16),
        43 => TooManyForAll,
        44 => KeyMissing,
        60 => KeysDisagree,
        61 => DeadLetterTopic,
        62 => ReservedName,
        63 => NameCollides,
        45 => Leaderless(shard: u16),
        46 => DeadLettered,
        47 => NotOwner,
        48 => OpenGroup,
        49 => RetentionOverLimit(retention_ms: u64, limit_ms: u64),
        50 => QueueOverLimit(retention_ms: u64, limit_ms: u64),
    }
}
layout! {
    enum Limit {
        0 => TopicPartitions,
        1 => Topics,
        2 => Partitions,
        3 => Groups,
        4 => GroupPartitions,
    }
}
