//! The word for each state, the same in `/healthz`, `/stats` and the ADMIN commands.

use mortarmq_shards::model::report::{GroupReport, TopicReport};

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
