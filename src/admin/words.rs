//! The word for each state, the same in `/healthz`, `/stats` and the ADMIN commands.

use mortarmq_shards::health::{Reason, Role, Tier};
use mortarmq_shards::report::{GroupReport, TopicReport};

pub(super) fn topic_state(topic: &TopicReport) -> &'static str {
    if topic.ready { "active" } else { "creating" }
}

pub(super) fn group_state(group: &GroupReport) -> &'static str {
    if group.rules.paused {
        "paused"
    } else if group.members.is_empty() {
        "empty"
    } else if group.partitions.iter().any(|partition| partition.moving) {
        "rebalancing"
    } else {
        "stable"
    }
}

pub(super) fn tier(tier: Tier) -> &'static str {
    match tier {
        Tier::Healthy => "healthy",
        Tier::Soft => "soft",
        Tier::ReadOnly(_) => "read_only",
    }
}

pub(super) fn reason(tier: Tier) -> Option<&'static str> {
    let Tier::ReadOnly(reason) = tier else { return None };
    Some(match reason {
        Reason::StorageFull => "storage_full",
        Reason::ShardStalled => "shard_stalled",
        Reason::NoQuorum => "no_quorum",
        Reason::Starting => "starting",
    })
}

pub(super) fn role(role: Role) -> &'static str {
    match role {
        Role::Leader => "leader",
        Role::Follower => "follower",
        Role::Candidate => "candidate",
    }
}
