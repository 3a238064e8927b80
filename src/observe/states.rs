//! The name of each state of a topic or a group, the same in `/stats` and the ADMIN commands.

use mortarmq_shards::reports::{GroupReport, TopicReport};

pub fn topic_state(topic: &TopicReport) -> &'static str {
    if topic.ready { "active" } else { "creating" }
}

pub fn group_state(group: &GroupReport) -> &'static str {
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
