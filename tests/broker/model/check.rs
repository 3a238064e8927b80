//! Compares the broker's own figures with the model, after each operation.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::backlog::Topic;
use super::operation::Name;
use super::run::Run;

/// Limits act about once a second.
const SETTLE: Duration = Duration::from_secs(10);

fn number(value: &Value) -> usize {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count")) as usize
}

fn partition_figures(stats: &Value, field: &str) -> Vec<usize> {
    let partitions = stats["topics"][0]["partitions"].as_array().expect("the topic exists");
    partitions.iter().map(|partition| number(&partition[field])).collect()
}

/// What is wrong with these figures that the broker may yet put right.
fn difference(topic: &Topic, stats: &Value) -> Option<String> {
    let ends = partition_figures(stats, "last_seq");
    if ends != topic.ends() {
        return Some(format!("the partitions end at {ends:?}, not {:?}", topic.ends()));
    }
    let mut expired = topic.messages.iter().filter(|(_, message)| message.must_go);
    if let Some(message) =
        expired.find(|((partition, offset), _)| topic.offsets[*partition].contains(offset))
    {
        return Some(format!("{message:?} is not removed"));
    }
    let groups = stats["groups"].as_array().unwrap();
    if groups.len() != topic.backlogs.len() {
        return Some(format!("the readers should be {:?}", topic.backlogs.keys()));
    }
    for (reader, expected) in &topic.backlogs {
        let group = groups.iter().find(|group| group["name"] == reader.group());
        let backlog = number(&group.expect("the group exists")["backlog"]);
        if backlog != expected.len() {
            return Some(format!(
                "{reader:?} has a backlog of {backlog}, and should have {expected:?}"
            ));
        }
    }
    None
}

/// The identity holds, and its terms claim nothing that has not happened.
fn check_counters(topic: &Topic, stats: &Value) {
    let [produced, delivered, dropped, dlq, depth] =
        ["produced", "delivered", "dropped", "dlq", "depth"]
            .map(|counter| number(&stats["topics"][0][counter]));
    assert_eq!(produced, topic.messages.len());
    assert_eq!(produced, delivered + dropped + dlq + depth, "the identity fails: {stats}");
    let (mut at_least, mut at_most) = (0, 0);
    for (&(partition, offset), message) in &topic.messages {
        if offset < topic.floors[partition] {
            assert!(message.was_done, "{message:?} has left the depth: {stats}");
            at_most += usize::from(message.is_acknowledged || message.is_browsed_and_committed);
            at_least += usize::from(!message.is_given_up);
        }
    }
    let right = at_least..=at_most;
    assert!(right.contains(&delivered), "delivered is {delivered}, not in {right:?}: {stats}");
}

impl Run {
    pub fn stats(&self, name: Name) -> Value {
        self.node.json(&format!("/stats?topic={name}"))
    }

    pub fn partition_figures(&self, name: Name, field: &str) -> Vec<usize> {
        partition_figures(&self.stats(name), field)
    }

    pub fn check(&mut self) {
        for name in self.topics.keys().copied().collect::<Vec<_>>() {
            self.check_topic(name);
        }
    }

    fn check_topic(&mut self, name: Name) {
        let (started, today) = (Instant::now(), self.today);
        self.topic(name).expire(today);
        self.topic(name).mark_removable(today, false);
        loop {
            let (stats, topic) = (self.stats(name), self.topic(name));
            for (partition, first) in partition_figures(&stats, "first_seq").iter().enumerate() {
                topic.trim(partition, first - 1);
            }
            match difference(topic, &stats) {
                Some(what) => assert!(started.elapsed() < SETTLE, "in {name}, {what}: {stats}"),
                None => {
                    topic.floors = partition_figures(&stats, "ack_floor");
                    topic.mark_removable(today, true);
                    return check_counters(topic, &stats);
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// For the end of a run, once everything is read.
    pub fn check_nothing_is_left(&self) {
        for name in self.topics.keys() {
            let stats = self.stats(name);
            assert_eq!(stats["topics"][0]["depth"], 0, "{stats}");
        }
    }
}
