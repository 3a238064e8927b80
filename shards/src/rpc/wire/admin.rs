//! The bytes of the requests that the controller answers, and of its answers.

use std::sync::Arc;

use bytes::Bytes;
use mortarmq_storage::{Range, layout};

use crate::messages::{
    AdminAnswer, AdminRequest, BackupRequest, Claim, ClusterStatus, Definition, Generation,
    GroupAnswer, GroupError, GroupRequest, GroupView, Joined, MemberStatus, MemberView, Outline,
    OwnerRequest, Profile, Query, QueryAnswer, Queue, QueueChange, QueueRequest, Wait,
};
use crate::model::report::{Filter, Report};
use crate::model::{
    CommittedOffset, DefaultAge, GroupId, GroupRules, Hashes, KeyEvent, Keys, LimitsChange,
    MemberId, MemberPhase, Order, Ownership, PartitionId, Principal, Properties, QueueName, Route,
    RulesChange, Scale, ScaleChange, Seek, ShardId, Side, Start, TopicId, TopicLimits, WhenFull,
    Window,
};

layout! {
    enum AdminRequest {
        0 => Declare { name: String, partitions: u16 },
        1 => Lookup { name: String, partitions: u16 },
        2 => Resolve(wire_id: u16),
        3 => DeleteTopic(topic: String),
        4 => Purge(topic: String),
        5 => Join { group: String, topic: u16, start: Start, address: String, window: Window, shared: bool },
        6 => CreateGroup(topic: String, group: String, start: Start),
        7 => DeleteGroup { topic: String, group: String },
        8 => ConfigureTopic(topic: String, change: LimitsChange),
        9 => Salvage(topic: String),
        10 => ConfigureGroup(topic: String, group: String, change: RulesChange),
        11 => Seek(topic: String, group: String, to: Seek),
        12 => Outline(topic: String),
        13 => Query(queries: Vec<(PartitionId, Query)>),
        14 => Transfer(node_id: Option<u64>),
        15 => ClusterStatus,
        17 => Order(node_id: u64, order: Order),
        18 => Configure(change: ScaleChange),
        19 => Queue(request: QueueRequest),
        20 => Backup(request: BackupRequest),
        21 => Report(filter: Filter),
        22 => CreateDefined(definition: Definition, partitions: u16),
        23 => Redefine(definition: Definition),
        24 => Coordinator(request: GroupRequest),
        25 => Enrol(topic: TopicId, group: String),
        26 => Committed(group: String, partitions: Vec<PartitionId>),
        27 => Commit(claim: Claim, offsets: Vec<(PartitionId, Option<CommittedOffset>)>),
        28 => Owner(request: OwnerRequest),
        29 => By(principal: Arc<Principal>, request: Box<AdminRequest>),
        30 => PurgeUnread(topic: String),
        50 => Keys(topic: TopicId, event: KeyEvent),
        51 => KeepDlq(topic: TopicId),
        52 => TryRedefine(definition: Definition),
    } skip { Probed, Localize, Directory }
}
layout! {
    enum AdminAnswer {
        0 => Done,
        1 => Count(count: u64),
        2 => Topic { route: Route, existed: bool },
        3 => Group { existed: bool },
        4 => Leader(node_id: u64),
        5 => Route(route: Route),
        6 => Joined(joined: Joined),
        7 => Limits(limits: TopicLimits),
        8 => Rules(rules: GroupRules),
        9 => Moved(again: u64, skipped: u64),
        10 => Purged(dropped: u64, cancelled: u64),
        11 => Outline(outline: Outline),
        12 => QueryAnswers(answers: Vec<QueryAnswer>),
        13 => Report(report: Arc<Report>),
        14 => Cluster(status: ClusterStatus),
        16 => Queue(queue: Box<Queue>),
        17 => Queues(queues: Vec<(QueueName, Option<QueueName>)>),
        18 => Coordinator(answer: GroupAnswer),
        19 => PinnedSnapshot(id: u64, bytes: usize),
        20 => Bytes(pieces: Vec<Bytes>),
        50 => Keys { keys: Keys, begin_to_disagree: bool },
    } skip { Directory }
}
layout! {
    enum KeyEvent {
        0 => Native(partitions: [u16; Hashes::COUNT]),
        1 => Kafka(explaining: Hashes),
        2 => Set { hash: Hashes, now_ms: u64, is_harmless: bool },
        3 => Read { first: Option<Side>, has_native: bool, kafka: Hashes },
    }
}
layout! {
    struct LimitsChange {
        retention_ms: Option<Option<u64>>,
        max_age_ms: Option<Option<u64>>,
        max_bytes: Option<Option<u64>>,
        when_full: Option<WhenFull>,
        dedup_window_ms: Option<Option<u64>>,
        default_age: Option<DefaultAge>,
        keeps_max_bytes: bool,
        compacts: Option<bool>,
        deletes: Option<bool>,
        min_lag_ms: Option<u64>,
        max_lag_ms: Option<Option<u64>>,
        tombstone_ms: Option<Option<u64>>,
    }
}
layout! {
    struct RulesChange {
        lease_ms: Option<Option<u64>>,
        max_attempts: Option<Option<u16>>,
        backoff_ms: Option<Option<u64>>,
        ordered: Option<bool>,
        paused: Option<bool>,
        shared: Option<bool>,
        max_backoff_ms: Option<Option<u64>>,
    }
}
layout! {
    struct Definition { name: String, limits: LimitsChange, properties: Vec<(String, Option<String>)> }
}
layout! { struct Outline { route: Route, groups: Vec<(GroupId, TopicId, String)> } }
layout! {
    struct Joined {
        member: MemberId,
        group: GroupId,
        group_wire_id: u16,
        route: Route,
        membership_epoch: u32,
        assignment_epoch: u32,
    }
}
layout! {
    enum Order {
        0 => Add { peer: String, client: String, zone: Option<String> },
        1 => Remove,
        2 => SetAddress { peer: Option<String>, client: Option<String> },
    }
}
layout! {
    struct ScaleChange {
        replicas: Option<Option<u8>>,
        spreads_leaders: Option<bool>,
        shards: Option<u16>,
        move_rate: Option<Option<u64>>,
    }
}
layout! {
    struct ClusterStatus {
        scale: Scale,
        may_fail: usize,
        held_bytes: u64,
        members: Vec<MemberStatus>,
        waits: Vec<Wait>,
    }
}
layout! {
    struct MemberStatus {
        node_id: u64,
        phase: MemberPhase,
        up: bool,
        in_sync: bool,
        may_stop: bool,
        lacks_join: bool,
        held_bytes: Option<u64>,
        version: Option<String>,
        shards: usize,
        leads: usize,
    }
}
layout! {
    enum Wait {
        0 => Leader,
        1 => Down(node_id: u64),
        2 => Absent(node_id: u64),
        3 => Behind(node_id: u64),
        4 => Repairing(node_id: u64),
        5 => Leaving(node_id: u64),
        6 => Leaderless(shard: u16),
        7 => NewShards,
        8 => Moves(count: usize),
        9 => Leaders(count: usize),
        10 => Cramped(node_id: u64),
    }
}
layout! {
    enum BackupRequest {
        0 => Begin,
        1 => ClusterSnapshot(id: u64, from: usize),
        2 => Read(id: u64, shard: ShardId, ranges: Vec<Range>, bytes: usize),
        3 => End(id: u64),
    }
}
layout! {
    enum QueueRequest {
        0 => Find(name: QueueName),
        1 => List(property: Option<String>),
        2 => Create(name: QueueName, change: Box<QueueChange>),
        3 => Change(name: QueueName, change: Box<QueueChange>),
        4 => Purge(name: QueueName),
        5 => Delete(name: QueueName),
        6 => Retire(topic: TopicId),
    }
}
layout! {
    enum OwnerRequest {
        0 => Claim(topic: String, group: String),
        1 => Set(topic: String, group: String, owner: Option<String>),
        2 => Create { topic: String, group: String, start: Option<Start>, owner: Option<String> },
        3 => Release(group: String),
    }
}
layout! {
    struct Principal {
        name: Option<String>,
        publish: Vec<String>,
        consume: Vec<String>,
        admin: Vec<String>,
        groups: Vec<String>,
    }
}
layout! { struct Ownership { group: String, owner: Option<String>, topics: Vec<Arc<str>> } }
layout! { struct QueueName { topic: String, group: String } }
layout! {
    struct QueueChange {
        rules: RulesChange,
        max_age_ms: Option<u64>,
        target: Option<Option<QueueName>>,
        properties: Vec<(String, Option<String>)>,
        first_properties: Properties,
    }
}
layout! {
    struct Queue {
        sources: Vec<(Route, GroupId)>,
        rules: GroupRules,
        target: Option<QueueName>,
        properties: Properties,
        owner: Option<String>,
    }
}
layout! {
    enum GroupRequest {
        0 => Join(claim: Claim, profile: Box<Profile>),
        1 => Sync(claim: Claim, assignments: Vec<(String, Bytes)>),
        2 => Heartbeat(claim: Claim),
        3 => Leave(claim: Claim),
        4 => Forget(group: String),
        5 => Describe(groups: Option<Vec<String>>),
    }
}
layout! {
    enum GroupAnswer {
        0 => Done,
        1 => Failed(error: GroupError),
        2 => IdRequired(id: String),
        3 => Joined(generation: Generation),
        4 => Assigned(kind: String, protocol: String, assignment: Bytes),
        5 => Groups(groups: Vec<GroupView>),
    }
}
layout! {
    enum GroupError {
        0 => UnknownMember,
        1 => IllegalGeneration,
        2 => Rebalancing,
        3 => InconsistentProtocol,
        4 => Fenced,
        5 => Full,
        6 => NotEmpty,
    }
}
layout! {
    struct Claim { group: String, generation: i32, member: String, instance: Option<String>, client: u64 }
}
layout! {
    struct Profile {
        client_id: String,
        address: String,
        session_ms: u64,
        rebalance_ms: u64,
        protocol_type: String,
        protocols: Vec<(String, Bytes)>,
        topics: Vec<String>,
        awaits_id: bool,
        can_skip_assignment: bool,
    }
}
layout! {
    struct Generation {
        generation: i32,
        protocol_type: String,
        protocol: String,
        leader: String,
        member: String,
        skips_assignment: bool,
        members: Vec<MemberView>,
    }
}
layout! {
    struct GroupView {
        name: String,
        state: String,
        protocol_type: String,
        protocol: String,
        members: Vec<MemberView>,
        topics: Vec<Route>,
        ownership: Ownership,
    }
}
layout! {
    struct MemberView {
        id: String,
        instance: Option<String>,
        client_id: String,
        address: String,
        metadata: Bytes,
        assignment: Bytes,
    }
}
