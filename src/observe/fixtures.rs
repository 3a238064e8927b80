//! Reports for the tests to render.

use mortarmq_shards::cluster::{Health, Role, Tier};
use mortarmq_shards::model::{MemberId, ShardId};
use mortarmq_shards::partition::deliver::Window;
use mortarmq_shards::reports::{
    Counters, GroupReport, MemberReport, PartitionReport, ProgressReport, Report, TopicReport,
};

use super::facts::NodeFacts;

pub const LEADER: Health = Health {
    tier: Tier::Healthy,
    role: Role::Leader,
    leader_id: Some(1),
    leader_epoch: 7,
    ..Health::STARTING
};

pub const NODE: NodeFacts = NodeFacts {
    node_id: 1,
    uptime_s: 60,
    connections: 3,
    certificate_expires_unix_s: None,
    health: LEADER,
};

pub fn report(topics: Vec<TopicReport>, groups: Vec<GroupReport>) -> Report {
    Report { current: true, topics, groups, health: LEADER, ..Report::default() }
}

/// A topic with two partitions, of depths 4 and 6.
pub fn topic(name: &str, wire_id: u16) -> TopicReport {
    let partition = |number, last_sequence, ack_floor| PartitionReport {
        number,
        shard: ShardId(number),
        first_sequence: 1,
        last_sequence,
        ack_floor,
    };
    TopicReport {
        keys: Default::default(),
        stands_alone: wire_id % 2 == 1,
        name: name.to_owned(),
        wire_id,
        created_epoch: 2,
        ready: true,
        counters: Counters {
            misplaced_keys: 0,
            produced: 30,
            delivered: 17,
            dropped: 1,
            dlq: 2,
            bytes: 3000,
            non_idempotent: 5,
        },
        deduplicated: 8,
        disk_bytes: 2500,
        unsettled_bytes: 1000,
        scheduled: 0,
        unread: 0,
        limits: Default::default(),
        damaged: Vec::new(),
        partitions: vec![partition(0, 10, 6), partition(1, 20, 14)],
    }
}

/// A group whose one member owns the first of two partitions, and has two deliveries in flight.
pub fn group(topic: &str, name: &str, lag: u64) -> GroupReport {
    let member = MemberReport {
        id: MemberId(9),
        address: "127.0.0.1:5000".to_owned(),
        window: Window { count: 256, bytes: 2 << 20 },
    };
    let owned = ProgressReport {
        lag,
        backlog: lag,
        owner: Some(member.id),
        ownership_epoch: 11,
        in_flight: 2,
        holders: vec![(member.id, 2, 200)],
        oldest_unsettled_ms: Some(40),
        ..ProgressReport::default()
    };
    let unowned = ProgressReport { number: 1, lag: 1, backlog: 1, ..ProgressReport::default() };
    GroupReport {
        owner: None,
        name: name.to_owned(),
        topic: topic.to_owned(),
        rules: Default::default(),
        assignment_epoch: 4,
        members: vec![member],
        partitions: vec![owned, unowned],
    }
}
