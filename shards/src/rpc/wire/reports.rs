//! The bytes of reports, and of the figures that they are made of.

use std::collections::BTreeMap;
use std::sync::Arc;

use mortarmq_storage::layout;

use crate::messages::internal::{Figures, Rest, Scope, TopicFigures};
use crate::model::report::{
    Counters, DedupReport, Filter, FollowerReport, GroupReport, MemberReport, PartitionReport,
    ProgressReport, Quantiles, Report, ShardReport, TopicReport, Totals,
};
use crate::model::{
    GroupId, GroupRules, Health, Keys, MemberId, PartitionId, Reach, RequestError, Role, ShardId,
    Tier, TopicId, TopicLimits, Window,
};

layout! { struct Filter { topic: Option<String>, group: Option<String>, ages: bool } }
layout! { struct Scope { from: PartitionId, until: TopicId, group: Option<String>, ages: bool } }
layout! { struct Figures { topics: Vec<TopicFigures>, rest: Rest } }
layout! {
    enum Rest {
        0 => More(scope: Scope),
        1 => End(report: Box<ShardReport>, samples: Vec<(u64, u64)>),
    }
}
layout! {
    struct TopicFigures {
        first: PartitionId,
        counters: Counters,
        deduplicated: u64,
        disk_bytes: u64,
        unsettled_bytes: u64,
        scheduled: u64,
        unread: u64,
        damaged: Vec<(u16, u64, u64)>,
        partitions: Vec<PartitionReport>,
        groups: Vec<(GroupId, ProgressReport)>,
    }
}
layout! {
    struct Report {
        health: Health,
        current: bool,
        topics: Vec<TopicReport>,
        groups: Vec<GroupReport>,
        kafka_topics: BTreeMap<String, Vec<Arc<str>>>,
        shards: Vec<ShardReport>,
        leaders: Vec<ShardReport>,
        disk_used_ratio: f64,
        e2e_latency: Option<Quantiles>,
    }
}
layout! {
    struct Health {
        tier: Tier,
        role: Role,
        leader_id: Option<u64>,
        leader_epoch: u64,
        reach: Reach,
    }
}
layout! { enum Role { 0 => Leader, 1 => Follower, 2 => Candidate } }
layout! { enum Reach { 0 => Local, 1 => Writable, 2 => Unwritable } }
layout! {
    struct TopicReport {
        name: String,
        wire_id: u16,
        created_epoch: u64,
        ready: bool,
        counters: Counters,
        deduplicated: u64,
        disk_bytes: u64,
        unsettled_bytes: u64,
        scheduled: u64,
        unread: u64,
        limits: TopicLimits,
        keys: Keys,
        stands_alone: bool,
        damaged: Vec<(u16, u64, u64)>,
        partitions: Vec<PartitionReport>,
    }
}
layout! {
    struct PartitionReport {
        number: u16,
        shard: ShardId,
        first_sequence: u64,
        last_sequence: u64,
        ack_floor: u64,
    }
}
layout! {
    struct GroupReport {
        name: String,
        topic: String,
        owner: Option<String>,
        rules: GroupRules,
        assignment_epoch: u32,
        members: Vec<MemberReport>,
        partitions: Vec<ProgressReport>,
    }
}
layout! { struct MemberReport { id: MemberId, address: String, window: Window } }
layout! {
    struct ProgressReport {
        number: u16,
        floor: u64,
        lag: u64,
        backlog: u64,
        owner: Option<MemberId>,
        ownership_epoch: u64,
        holders: Vec<(MemberId, u64, u64)>,
        polled: bool,
        moving: bool,
        in_flight: u64,
        waiting_retries: u64,
        retries: u64,
        held: u64,
        damaged: bool,
        capped: bool,
        oldest_unsettled_ms: Option<u64>,
    }
}
layout! {
    struct ShardReport {
        shard: ShardId,
        node_id: u64,
        core: usize,
        role: Role,
        stalled: bool,
        commit_index: u64,
        followers: Vec<FollowerReport>,
        sync_latency: Option<Quantiles>,
        sync_totals: Totals,
        produced: u64,
        disk_bytes: u64,
        disk_free_bytes: u64,
        refusals: Vec<(RequestError, u64)>,
        dedup: DedupReport,
    }
}
layout! { struct DedupReport { windows: u64, bytes: u64, disk_searches: u64, ids: u64 } }
layout! { struct FollowerReport { node_id: u64, lag_entries: u64, lag_ms: u64 } }
layout! { struct Totals { count: u64, sum_us: u64 } }
layout! { struct Quantiles { p50_us: u64, p90_us: u64, p99_us: u64 } }
