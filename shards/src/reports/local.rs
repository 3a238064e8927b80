//! Adapts the catalog leader's report to this node: it adds the node's replicas, and keeps every
//! figure from going back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::report::{Filter, Report, ShardReport, TopicReport};
use crate::catalog::AdminAnswer;
use crate::cluster::{DiskSpace, Health, Replicas, Role};
use crate::controller::Envelopes;
use crate::messages::ShardMessage;
use crate::messages::internal::Envelope;
use crate::model::{ConnectionId, ShardId};

/// A replica that takes longer is shown as it last was.
const PATIENCE_MS: u64 = 1000;

/// Names a counter: a topic's deduplicated publishes, or the retries of one of its groups in one
/// partition.
type Counter = (String, Option<(String, u16)>);

#[derive(Default)]
pub struct LocalReports {
    /// By correlation id.
    waiting: BTreeMap<u64, PendingReport>,
    /// What each replica last said, with the correlation id that it answered.
    described: BTreeMap<ShardId, (u64, ShardReport)>,
    /// The last report that left nothing out.
    last: Option<Arc<Report>>,
    /// For the counts that only a shard's present leader keeps: by topic and cursor, the last value
    /// that was reported, and what earlier leaders had counted.
    carried: BTreeMap<Counter, (u64, u64)>,
}

struct PendingReport {
    asker: ConnectionId,
    filter: Filter,
    heard: Option<Arc<Report>>,
    deadline_ms: u64,
}

fn is_behind(new: &TopicReport, old: &TopicReport) -> bool {
    let mut both = new.partitions.iter().zip(&old.partitions);
    (new.wire_id, new.created_epoch) == (old.wire_id, old.created_epoch)
        && (!new.ready
            || both.any(|(new, old)| {
                new.last_sequence < old.last_sequence || new.ack_floor < old.ack_floor
            }))
}

impl LocalReports {
    pub fn ask(
        &mut self,
        asker: ConnectionId,
        (filter, heard): (Filter, Option<Arc<Report>>),
        replicas: &Replicas,
        now_ms: u64,
        out: &mut Envelopes,
    ) {
        let correlation_id = out.correlation_id();
        for (shard, _) in replicas.running().filter(|(_, local)| local.fresh().is_some()) {
            out.push(Envelope::Shard(shard, ShardMessage::Describe(correlation_id)));
        }
        let deadline_ms = now_ms + PATIENCE_MS;
        self.waiting.insert(correlation_id, PendingReport { asker, filter, heard, deadline_ms });
    }

    pub fn on_described(&mut self, correlation_id: u64, report: ShardReport) {
        self.described.insert(report.shard, (correlation_id, report));
    }

    pub fn advance(
        &mut self,
        replicas: &Replicas,
        health: Health,
        disk: &DiskSpace,
        now_ms: u64,
        out: &mut Envelopes,
    ) {
        while let Some(first) = self.waiting.first_entry() {
            let correlation_id = *first.key();
            let mut awaited = replicas.running().filter(|(_, local)| local.fresh().is_some());
            let has_answered = |shard| {
                self.described.get(&shard).is_some_and(|(answered, _)| *answered >= correlation_id)
            };
            if now_ms < first.get().deadline_ms && !awaited.all(|(shard, _)| has_answered(shard)) {
                return;
            }
            let PendingReport { asker, filter, heard, .. } = first.remove();
            let mut report = match heard.filter(|report| report.current) {
                Some(heard) => self.smooth(Arc::unwrap_or_clone(heard), &filter),
                None => self.recall(&filter),
            };
            let shard_report = |(shard, _)| {
                let (answered, described) = self.described.get(&shard)?;
                let stalled = described.stalled || *answered < correlation_id;
                let leader = report.leaders.iter().find(|leader| leader.shard == shard);
                let produced = leader.map_or(0, |leader| leader.produced);
                Some(ShardReport { stalled, produced, ..described.clone() })
            };
            report.shards = replicas.running().filter_map(shard_report).collect();
            (report.health, report.disk_used_ratio) = (health, disk.used_ratio());
            let report = Arc::new(report);
            if filter.is_all() && report.current {
                self.last = Some(report.clone());
            }
            out.answer(asker, Ok(AdminAnswer::Report(report)));
        }
    }

    /// The last full report, filtered. It is used while no leader answers.
    fn recall(&self, filter: &Filter) -> Report {
        let mut report = self.last.as_deref().cloned().unwrap_or_default();
        let passes = |wanted: &Option<String>, name: &String| {
            wanted.as_ref().is_none_or(|wanted| wanted == name)
        };
        report.groups.retain(|group| {
            passes(&filter.topic, &group.topic) && passes(&filter.group, &group.name)
        });
        let has_group =
            |name: &String| report.groups.binary_search_by_key(&name, |group| &group.topic).is_ok();
        report.topics.retain(|topic| {
            passes(&filter.topic, &topic.name) && (filter.group.is_none() || has_group(&topic.name))
        });
        report.leaders.iter_mut().for_each(|leader| leader.stalled = true);
        report
    }

    fn smooth(&mut self, mut report: Report, filter: &Filter) -> Report {
        report.leaders = std::mem::take(&mut report.shards);
        let mut seen = BTreeMap::new();
        let mut carry = |key: Counter, count: u64| {
            let (before, carried) = self.carried.remove(&key).unwrap_or_default();
            let carried = carried + before.saturating_sub(count);
            seen.extend((count + carried > 0).then_some((key, (count, carried))));
            carried
        };
        for topic in &mut report.topics {
            topic.deduplicated += carry((topic.name.clone(), None), topic.deduplicated);
        }
        for group in &mut report.groups {
            for progress in &mut group.partitions {
                let key = (group.topic.clone(), Some((group.name.clone(), progress.number)));
                progress.retries += carry(key, progress.retries);
            }
        }
        self.carried.retain(|_, _| !filter.is_all());
        self.carried.append(&mut seen);

        // A new leader of the catalog has no figures of a shard that it cannot reach, or older
        // ones. A stand-in may be behind the leader that it replaces.
        let has_stalled =
            report.leaders.iter().any(|leader| leader.stalled || leader.role != Role::Leader);
        let Some(last) = &self.last else { return report };
        let mut kept = BTreeSet::new();
        for topic in report.topics.iter_mut().filter(|topic| has_stalled || !topic.ready) {
            if let Ok(at) = last.topics.binary_search_by_key(&&topic.name, |old| &old.name)
                && is_behind(topic, &last.topics[at])
            {
                topic.clone_from(&last.topics[at]);
                kept.insert(&last.topics[at].name);
            }
        }
        for group in report.groups.iter_mut().filter(|group| kept.contains(&group.topic)) {
            let before = &last.groups[last.groups_of(&group.topic)];
            if let Ok(at) = before.binary_search_by_key(&&group.name, |old| &old.name) {
                group.partitions.clone_from(&before[at].partitions);
            }
        }
        report
    }
}
