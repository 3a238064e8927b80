//! Joins the shards' figures to the catalog's names, a slice at a time. The catalog can change
//! between two slices, so the draft remembers its position by name.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::rc::Rc;
use std::sync::Arc;

use crate::catalog::{Catalog, Group, Topic};
use crate::controller::ShardViews;
use crate::groups::table::GroupTable;
use crate::groups::{Memberships, Owners};
use crate::messages::TopicFigures;
use crate::model::{MAX_PARTITIONS, MemberId, PartitionId, Policy, TopicId};
use crate::partition::deliver::Window;
use crate::reports::latency::Estimator;
use crate::reports::report::{
    Filter, GroupReport, MemberReport, PartitionReport, ProgressReport, Report, ShardReport,
    TopicReport,
};

/// How many partitions and cursors a slice holds. The controller does nothing else meanwhile.
const SLICE: usize = 8192;
/// How many of those it costs to look a topic or a group up, and to copy its name.
const NAME_WEIGHT: usize = 16;

pub struct ReportContext<'a> {
    pub catalog: &'a Catalog,
    pub memberships: &'a Memberships,
    pub groups: &'a GroupTable,
    pub shards: &'a ShardViews,
    pub policy: &'a Policy,
    /// Whether the node's figures are as new as any that it showed before.
    pub current: bool,
    pub now_ms: u64,
}

/// One shard's part of a report, put together from its slices.
pub(super) struct ShardFigures {
    /// By their first partition.
    pub topics: BTreeMap<PartitionId, TopicFigures>,
    pub shard: ShardReport,
    /// Samples of end-to-end latency, each with its count.
    pub e2e: Vec<(u64, u64)>,
}

pub(super) struct ReportDraft {
    parts: Vec<Rc<ShardFigures>>,
    pub report: Report,
    /// The name of the last topic that was looked at.
    passed: Option<Arc<str>>,
    /// That topic, while it has groups to come.
    open: Option<TopicId>,
}

impl ReportDraft {
    /// Each part comes with whether it is fresh.
    pub fn new(
        node: &ReportContext<'_>,
        parts: impl Iterator<Item = (Rc<ShardFigures>, bool)>,
        current: bool,
    ) -> Self {
        let (parts, fresh): (Vec<_>, Vec<_>) = parts.unzip();
        // The node that asks puts in its own health, and its own disk's figure.
        let mut report = Report { current, ..Report::default() };
        let mut e2e: Option<Estimator> = None;
        for (part, fresh) in parts.iter().zip(fresh) {
            let stalled = part.shard.stalled || !fresh;
            report.shards.push(ShardReport { stalled, ..part.shard.clone() });
            for &(us, count) in &part.e2e {
                e2e.get_or_insert_default().insert(us, count, node.now_ms);
            }
        }
        report.e2e_latency = e2e.and_then(|mut e2e| e2e.query(node.now_ms));
        Self { parts, report, passed: None, open: None }
    }

    /// Adds a slice, and says whether the report is complete.
    pub fn extend(&mut self, node: &ReportContext<'_>, filter: &Filter) -> bool {
        if !self.report.current {
            return true;
        }
        let mut weight = 0;
        while weight < SLICE {
            let step = self.add_group(node, filter).or_else(|| self.add_topic(node, filter));
            let Some(rows) = step else { return true };
            weight += NAME_WEIGHT + rows;
        }
        false
    }

    /// Looks at the next topic, if there is one, and returns how many partitions that added.
    fn add_topic(&mut self, node: &ReportContext<'_>, filter: &Filter) -> Option<usize> {
        self.open = None;
        let rest = remaining(filter.topic.as_deref(), self.passed.as_deref())?;
        let (name, id) = node.catalog.names.range::<str, _>(rest).next()?;
        self.passed = Some(name.clone());
        let topic = &node.catalog.topics[id];
        if filter.group.as_ref().is_some_and(|group| !topic.groups.contains_key(group)) {
            return Some(0);
        }
        let report = topic_report(topic, self.figures(*id));
        self.report.topics.push(report);
        self.open = Some(*id);
        Some(topic.route.shards.len())
    }

    /// Adds the open topic's next group, if there is one, and returns how many rows it has.
    fn add_group(&mut self, node: &ReportContext<'_>, filter: &Filter) -> Option<usize> {
        let topic = node.catalog.topics.get(&self.open?)?;
        let last = self.report.groups.last().filter(|last| *last.topic == *topic.route.name);
        let rest = remaining(filter.group.as_deref(), last.map(|last| last.name.as_str()))?;
        let (name, group) = topic.groups.range::<str, _>(rest).next()?;
        let (assignment_epoch, mut members) = match group.rules.is_kafka() {
            true => (node.groups.get(name, node.catalog))
                .map(|kafka| (kafka.generation as u32, kafka.members.clone()))
                .unwrap_or_default(),
            false => node.memberships.report(group.id),
        };
        let partitions = progress(topic, group, self.figures(topic.route.topic));
        // All pollers of a queue show as one member, which has no window.
        let is_polled = |progress: &ProgressReport| {
            progress.polled || progress.holders.iter().any(|(id, ..)| *id == MemberId::NOBODY)
        };
        if partitions.iter().any(is_polled) {
            let window = Window { count: u16::MAX, bytes: u32::MAX };
            members.push(MemberReport { id: MemberId::NOBODY, address: "sqs".to_owned(), window });
        }
        let report = GroupReport {
            name: name.clone(),
            topic: topic.route.name.to_string(),
            owner: owners(node).shown_owner(topic, name).map(str::to_owned),
            rules: node.policy.rules(group.rules),
            assignment_epoch,
            members,
            partitions,
        };
        let mut rows = report.partitions.len() + report.members.len();
        if group.rules.is_kafka() && !self.report.kafka_topics.contains_key(name) {
            let topics = owners(node).kafka_topics(name);
            rows += NAME_WEIGHT * topics.len();
            self.report.kafka_topics.insert(name.clone(), topics);
        }
        self.report.groups.push(report);
        Some(rows)
    }

    fn figures(&self, topic: TopicId) -> impl Iterator<Item = &TopicFigures> {
        let partitions = topic.partition(0)..=topic.partition(MAX_PARTITIONS - 1);
        let slices = self.parts.iter().flat_map(move |part| part.topics.range(partitions.clone()));
        slices.map(|(_, figures)| figures)
    }
}

fn owners<'a>(node: &ReportContext<'a>) -> Owners<'a> {
    Owners { catalog: node.catalog, groups: node.groups }
}

/// The names that are still to come, if there can be any.
fn remaining<'a>(
    only: Option<&'a str>,
    passed: Option<&'a str>,
) -> Option<(Bound<&'a str>, Bound<&'a str>)> {
    match (only, passed) {
        (None, None) => Some((Unbounded, Unbounded)),
        (None, Some(passed)) => Some((Excluded(passed), Unbounded)),
        (Some(only), None) => Some((Included(only), Included(only))),
        (Some(_), Some(_)) => None,
    }
}

fn topic_report<'a>(topic: &Topic, all: impl Iterator<Item = &'a TopicFigures>) -> TopicReport {
    let empty = PartitionReport { first_sequence: 1, ..PartitionReport::default() };
    let blank = |(number, &shard)| PartitionReport { number, shard, ..empty };
    let mut report = TopicReport {
        name: topic.route.name.to_string(),
        wire_id: topic.route.wire_id,
        created_epoch: topic.created_epoch,
        limits: topic.limits,
        keys: topic.keys,
        stands_alone: topic.stands_alone,
        partitions: (0..).zip(topic.route.shards.iter()).map(blank).collect(),
        ..TopicReport::default()
    };
    let mut reported = 0;
    for figures in all {
        report.counters += figures.counters;
        report.deduplicated += figures.deduplicated;
        report.disk_bytes += figures.disk_bytes;
        report.unsettled_bytes += figures.unsettled_bytes;
        report.scheduled += figures.scheduled;
        report.unread += figures.unread;
        report.damaged.extend(&figures.damaged);
        for partition in &figures.partitions {
            report.partitions[usize::from(partition.number)] = *partition;
        }
        reported += figures.partitions.len();
    }
    report.damaged.sort_unstable();
    report.ready = reported == report.partitions.len();
    report
}

fn progress<'a>(
    topic: &Topic,
    group: &Group,
    all: impl Iterator<Item = &'a TopicFigures>,
) -> Vec<ProgressReport> {
    let blank = |number| ProgressReport { number, ..Default::default() };
    let mut partitions: Vec<_> = (0..topic.route.shards.len() as u16).map(blank).collect();
    for TopicFigures { groups, .. } in all {
        let from_group = &groups[groups.partition_point(|(id, _)| *id < group.id)..];
        for (_, progress) in from_group.iter().take_while(|(id, _)| *id == group.id) {
            partitions[usize::from(progress.number)] = progress.clone();
        }
    }
    partitions
}
