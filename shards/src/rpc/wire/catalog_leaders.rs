//! The bytes of what a shard and its catalog leader say to each other.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Range, layout};

use super::forms::Batches;
use crate::messages::internal::{
    Assignment, Figures, FromShard, Inventory, Scope, ShardMessage, ShardStatus, SnapshotMessage,
    Subscriber,
};
use crate::messages::{
    Census, Committer, Disconnect, Extras, Page, Query, QueryAnswer, Rank, Scheduled, Stage,
    Standing, ToShard,
};
use crate::model::{
    CommittedOffset, Configuration, ConnectionId, GroupId, GroupStatus, MemberId, Origin,
    PartitionId, RequestError, Role, TopicId,
};
use crate::state::{Command, Group, Tally, Topic};
use crate::stored::backup::LogSnapshot;

layout! {
    enum ShardMessage {
        0 => Client(message: ToShard),
        1 => UsageElsewhere(usage: Vec<(TopicId, u64)>),
        2 => Commands(leader_epoch: u64, commands: Vec<(u64, Command)>),
        3 => Assign(assignment: Assignment),
        4 => Collect(correlation_id: u64, scope: Scope),
        5 => Query(correlation_id: u64, partition: PartitionId, query: Query),
        6 => Inventory(correlation_id: u64),
        7 => PinnedSnapshot(id: u64, message: SnapshotMessage),
        8 => FromCatalogLeader(from: ConnectionId, term: u64, message: Box<ShardMessage>),
        9 => ResendStatus,
        10 => AllMembers(members: BTreeSet<MemberId>),
        11 => Disconnected(disconnect: Disconnect),
    } skip { NodeStatus, Stop, Members, Describe }
}
layout! {
    enum FromShard {
        0 => ShardStatus(status: ShardStatus),
        1 => CommandApplied(serial: u64, tally: Tally),
        2 => Usage(usage: Vec<(TopicId, Option<u64>)>),
        3 => Assigned(correlation_id: u64),
        4 => Figures(correlation_id: u64, figures: Box<Figures>),
        5 => QueryResult(correlation_id: u64, answer: Result<QueryAnswer, RequestError>),
        6 => Inventory(correlation_id: u64, inventory: Box<Inventory>),
        7 => GroupStatus(group_status: Option<GroupStatus>),
        8 => Frozen(id: u64, snapshot: Option<LogSnapshot>),
        9 => Confirmed(id: u64, holds: bool),
        10 => Batches(correlation_id: u64, batches: Result<Vec<Bytes>, RequestError>),
        11 => WrittenNatively(topic: TopicId),
    } skip { Described, TrimmedEarly, Stopped }
}
layout! {
    enum SnapshotMessage {
        0 => Freeze,
        1 => Thaw,
        2 => Read(correlation_id: u64, ranges: Vec<Range>, bytes: usize),
        3 => Release,
    }
}
layout! {
    struct Assignment {
        correlation_id: u64,
        group: GroupId,
        epochs: (u32, u32),
        subscribers: Vec<(PartitionId, Option<Subscriber>)>,
        joined: Vec<Subscriber>,
        left: Option<MemberId>,
    }
}
layout! { struct Subscriber { member: MemberId, connection: ConnectionId } }
layout! {
    struct ShardStatus {
        role: Role,
        leader_id: Option<u64>,
        serving: Option<u64>,
        serial: u64,
        timeline: u32,
        current: bool,
        rejoining: bool,
        lagging: bool,
        stalled: bool,
        reclaiming: bool,
        repairing: bool,
        busy: bool,
        held_bytes: u64,
        disk_bytes: u64,
        disk_free_bytes: u64,
    }
}
layout! { struct GroupStatus { configuration: Configuration, in_sync: BTreeSet<u64> } }
layout! {
    struct Inventory {
        serial: u64,
        topics: BTreeMap<TopicId, Topic>,
        strays: BTreeMap<TopicId, Topic>,
        groups: BTreeMap<GroupId, Group>,
        salvages: u64,
    }
}
layout! {
    enum Query {
        0 => Read(from: u64),
        1 => Locate(unix_us: u64),
        2 => Explain(sequence: u64),
        3 => SeekEffect(group: GroupId, next: u64),
        4 => Redrive(sequences: Vec<u64>),
        5 => Scheduled { key: Option<Vec<u8>>, after: Rank, limit: usize },
        6 => Cancel(key: Vec<u8>),
        7 => Confirm,
        8 => Commit(group: GroupId, committed_offset: Option<CommittedOffset>, committer: Committer),
        9 => Committed(group: GroupId),
        10 => Truncate(through: u64),
        11 => Census(group: GroupId),
        50 => Repeat(origin: Origin, extras: Extras),
        12 => Abandoned { closes: bool },
        13 => Begin(group: GroupId, client: u64),
    }
}
layout! {
    enum QueryAnswer {
        0 => Page(page: Page),
        1 => Next(sequence: u64),
        2 => Standings(standings: Option<Vec<(GroupId, Standing)>>),
        3 => Effect(again: u64, skipped: u64),
        4 => Redriven(copied: u64, repeated: u64),
        5 => Scheduled(messages: Vec<Scheduled>),
        6 => Cancelled(count: u64),
        7 => CommittedOffset(partition: PartitionId, committed_offset: Option<CommittedOffset>),
        8 => Census(census: Census),
        9 => Done,
        50 => Repeat { is_known: bool, highest_seq: Option<u64> },
        10 => Abandoned(is_abandoned: bool),
        11 => BeganLate(partition: PartitionId, group: GroupId),
    }
}
layout! {
    struct Page {
        batches: Vec<Batch> as Batches,
        first: u64,
        last: u64,
        redriven: Vec<u64>,
        withdrawn: Vec<u64>,
    }
}
layout! { struct Standing { stage: Stage, attempts: u16, detail: Option<Bytes> } }
layout! {
    enum Stage {
        0 => Waiting,
        1 => Held(behind: u64),
        2 => Leased(member: MemberId, until_ms: u64),
        3 => Retrying(due_ms: u64),
        4 => DeadLettering,
        5 => Settling,
        6 => Acknowledged,
        7 => DeadLettered,
        8 => Dropped,
        9 => NotAddressed,
        10 => Unread,
    }
}
layout! {
    struct Scheduled {
        rank: Rank,
        partition: u16,
        key: Vec<u8>,
        value: Vec<u8>,
        value_bytes: usize,
    }
}
layout! { struct Census { visible: u64, hidden: u64, scheduled: u64 } }
layout! { struct Committer { client: u64, is_member: bool } }
