//! Adapts the catalog leader's report to this node: it adds the node's
//! replicas, and keeps every figure from going back.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::report::{Filter, Report, ShardReport, TopicReport};
use crate::catalog::AdminAnswer;
use crate::cluster::{Health, Replicas, Role};
use crate::controller::Outgoing;
use crate::messages::ShardMessage;
use crate::messages::internal::Envelope;
use crate::model::{ConnectionId, ShardId};

/// A replica that takes longer is shown as it last was.
const PATIENCE_MS: u64 = 1000;

/// Names a counter: a topic's deduplicated publishes, or the retries of one of its groups in one
/// partition.
type Counter = (String, Option<(String, u16)>);

#[derive(Default)]
pub struct RemoteStats {
    /// By correlation id.
    waiting: BTreeMap<u64, Asked>,
    /// What each replica last said, with the correlation id that it answered.
    described: BTreeMap<ShardId, (u64, ShardReport)>,
    /// The last report that left nothing out.
    last: Option<Arc<Report>>,
    /// For the counts that only a shard's present leader keeps: by topic and cursor, the last value
    /// that was reported, and what earlier leaders had counted.
    carried: BTreeMap<Counter, (u64, u64)>,
}

struct Asked {
    asker: ConnectionId,
    filter: Filter,
    heard: Option<Arc<Report>>,
    deadline_ms: u64,
}

/// What only this node knows.
pub struct Here<'a> {
    pub replicas: &'a Replicas,
    pub health: Health,
    pub disk_used_ratio: &'a dyn Fn() -> f64,
    pub now_ms: u64,
}

fn is_behind(new: &TopicReport, old: &TopicReport) -> bool {
    let mut both = new.partitions.iter().zip(&old.partitions);
    (new.wire_id, new.created_epoch) == (old.wire_id, old.created_epoch)
        && (!new.ready
            || both.any(|(new, old)| {
                new.last_sequence < old.last_sequence || new.ack_floor < old.ack_floor
            }))
}

impl RemoteStats {
    pub fn ask(
        &mut self,
        asker: ConnectionId,
        (filter, heard): (Filter, Option<Arc<Report>>),
        replicas: &Replicas,
        now_ms: u64,
        out: &mut Outgoing,
    ) {
        let correlation_id = out.correlation_id();
        for (shard, _) in replicas.running().filter(|(_, local)| local.fresh().is_some()) {
            out.push(Envelope::Shard(shard, ShardMessage::Describe(correlation_id)));
        }
        self.waiting.insert(
            correlation_id,
            Asked { asker, filter, heard, deadline_ms: now_ms + PATIENCE_MS },
        );
    }

    pub fn on_described(&mut self, correlation_id: u64, report: ShardReport) {
        self.described.insert(report.shard, (correlation_id, report));
    }

    pub fn advance(&mut self, here: &Here<'_>, out: &mut Outgoing) {
        while let Some((&correlation_id, asked)) = self.waiting.first_key_value() {
            let mut awaited = here.replicas.running().filter(|(_, local)| local.fresh().is_some());
            let has_answered = |shard| {
                self.described.get(&shard).is_some_and(|(answered, _)| *answered >= correlation_id)
            };
            if here.now_ms < asked.deadline_ms && !awaited.all(|(shard, _)| has_answered(shard)) {
                return;
            }
            let (_, Asked { asker, filter, heard, .. }) =
                self.waiting.pop_first().expect("there is one");
            let mut report = match heard.filter(|report| report.current) {
                Some(heard) => self.smooth(Arc::unwrap_or_clone(heard), &filter),
                None => self.recall(&filter),
            };
            let shard_report = |(shard, _)| {
                let (answered, described) = self.described.get(&shard)?;
                let produced = report
                    .leaders
                    .iter()
                    .find(|led| led.shard == shard)
                    .map_or(0, |led| led.produced);
                Some(ShardReport {
                    stalled: described.stalled || *answered < correlation_id,
                    produced,
                    ..described.clone()
                })
            };
            report.shards = here.replicas.running().filter_map(shard_report).collect();
            (report.health, report.disk_used_ratio) = (here.health, (here.disk_used_ratio)());
            let report = Arc::new(report);
            if filter.is_all() && report.current {
                self.last = Some(report.clone());
            }
            out.answer(asker, Ok(AdminAnswer::Report(report)));
        }
    }

    /// The last full report, filtered. It is used while no leader answers.
    fn recall(&self, filter: &Filter) -> Report {
        let mut report =
            self.last.as_deref().cloned().unwrap_or_else(|| Report::empty(Health::STARTING));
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
        report.topics.iter_mut().for_each(|topic| {
            topic.deduplicated += carry((topic.name.clone(), None), topic.deduplicated)
        });
        for group in &mut report.groups {
            for progress in &mut group.partitions {
                progress.retries += carry(
                    (group.topic.clone(), Some((group.name.clone(), progress.number))),
                    progress.retries,
                );
            }
        }
        self.carried.retain(|_, _| !filter.is_all());
        self.carried.append(&mut seen);

        // A new leader of the catalog has no figures of a shard that it cannot reach, or older
        // ones. A stand-in may be behind the leader that it replaces.
        let has_stalled =
            report.leaders.iter().any(|leader| leader.stalled || leader.role != Role::Leader);
        let Some(last) = &self.last else { return report };
        for topic in report.topics.iter_mut().filter(|topic| has_stalled || !topic.ready) {
            let old = last
                .topics
                .binary_search_by_key(&&topic.name, |topic| &topic.name)
                .map(|at| &last.topics[at]);
            let Some(old) = old.ok().filter(|old| is_behind(topic, old)) else { continue };
            *topic = old.clone();
            let first = report.groups.partition_point(|group| group.topic < old.name);
            for group in
                report.groups[first..].iter_mut().take_while(|group| group.topic == old.name)
            {
                if let Ok(at) =
                    last.groups.binary_search_by_key(&(&group.topic, &group.name), |known| {
                        (&known.topic, &known.name)
                    })
                {
                    group.partitions.clone_from(&last.groups[at].partitions);
                }
            }
        }
        report
    }
}
