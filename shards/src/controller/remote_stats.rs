//! Makes the report of a spread cluster's leader this node's own: it adds the node's replicas, and
//! keeps every figure from going back.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::outgoing::Outgoing;
use super::replicas::Replicas;
use crate::messages::AdminAnswer;
use crate::messages::internal::{Envelope, ShardMessage};
use crate::model::report::{Filter, Report, ShardReport, TopicReport};
use crate::model::{ConnectionId, Health, ShardId};

/// A replica that takes longer is shown as it last was.
const PATIENCE_MS: u64 = 1000;

/// A topic's repeats, or the retries of one of its groups in one partition.
type Counter = (String, Option<(String, u16)>);

#[derive(Default)]
pub struct RemoteStats {
    /// By correlation id.
    waiting: BTreeMap<u64, Asked>,
    /// What each replica last said, with the correlation id that it answered.
    described: BTreeMap<ShardId, (u64, ShardReport)>,
    /// The last report that left nothing out.
    last: Option<Arc<Report>>,
    /// For the counts that only a shard's present leader keeps: by topic and cursor, the last that was
    /// heard, and what earlier leaders had counted.
    carried: BTreeMap<Counter, (u64, u64)>,
}

struct Asked {
    asker: ConnectionId,
    filter: Filter,
    heard: Option<Arc<Report>>,
    deadline_ms: u64,
}

/// What only the node knows.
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
        here: &Here<'_>,
        out: &mut Outgoing,
    ) {
        let correlation_id = out.correlation_ids(1);
        for (shard, _) in here.replicas.running().filter(|(_, own)| own.fresh().is_some()) {
            out.push(Envelope::Shard(shard, ShardMessage::Describe(correlation_id)));
        }
        self.waiting
            .insert(correlation_id, Asked { asker, filter, heard, deadline_ms: here.now_ms + PATIENCE_MS });
    }

    pub fn on_described(&mut self, correlation_id: u64, report: ShardReport) {
        self.described.insert(report.shard, (correlation_id, report));
    }

    pub fn advance(&mut self, here: &Here<'_>, out: &mut Outgoing) {
        while let Some((&correlation_id, asked)) = self.waiting.first_key_value() {
            let mut awaited = here.replicas.running().filter(|(_, own)| own.fresh().is_some());
            let has_answered =
                |shard| self.described.get(&shard).is_some_and(|(own, _)| *own >= correlation_id);
            if here.now_ms < asked.deadline_ms && !awaited.all(|(shard, _)| has_answered(shard)) {
                return;
            }
            let (_, Asked { asker, filter, heard, .. }) =
                self.waiting.pop_first().expect("there is one");
            let mut report = match heard.filter(|own| own.current) {
                Some(heard) => self.smooth(Arc::unwrap_or_clone(heard), &filter),
                None => self.recall(&filter),
            };
            let own = |(shard, _)| {
                let (answered, own) = self.described.get(&shard)?;
                let produced = report
                    .leaders
                    .iter()
                    .find(|led| led.shard == shard)
                    .map_or(0, |led| led.produced);
                Some(ShardReport {
                    stalled: own.stalled || *answered < correlation_id,
                    produced,
                    ..own.clone()
                })
            };
            report.shards = here.replicas.running().filter_map(own).collect();
            (report.health, report.disk_used_ratio) = (here.health, (here.disk_used_ratio)());
            let report = Arc::new(report);
            if filter.is_all() && report.current {
                self.last = Some(report.clone());
            }
            out.answer(asker, Ok(AdminAnswer::Report(report)));
        }
    }

    /// What it last knew, while no leader answers.
    fn recall(&self, filter: &Filter) -> Report {
        let mut report =
            self.last.as_deref().cloned().unwrap_or_else(|| Report::empty(Health::STARTING));
        let passes =
            |wanted: &Option<String>, name: &String| wanted.as_ref().is_none_or(|own| own == name);
        report
            .groups
            .retain(|own| passes(&filter.topic, &own.topic) && passes(&filter.group, &own.name));
        let has_group =
            |name: &String| report.groups.binary_search_by_key(&name, |own| &own.topic).is_ok();
        report.topics.retain(|own| {
            passes(&filter.topic, &own.name) && (filter.group.is_none() || has_group(&own.name))
        });
        report.leaders.iter_mut().for_each(|own| own.stalled = true);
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
        report
            .topics
            .iter_mut()
            .for_each(|own| own.deduplicated += carry((own.name.clone(), None), own.deduplicated));
        for group in &mut report.groups {
            for own in &mut group.partitions {
                own.retries += carry(
                    (group.topic.clone(), Some((group.name.clone(), own.number))),
                    own.retries,
                );
            }
        }
        self.carried.retain(|_, _| !filter.is_all());
        self.carried.append(&mut seen);

        // A new leader of the catalog has no figures of a shard that it cannot reach, or older ones.
        let has_stalled = report.leaders.iter().any(|own| own.stalled);
        let Some(last) = &self.last else { return report };
        for topic in report.topics.iter_mut().filter(|own| has_stalled || !own.ready) {
            let old = last
                .topics
                .binary_search_by_key(&&topic.name, |own| &own.name)
                .map(|at| &last.topics[at]);
            let Some(old) = old.ok().filter(|old| is_behind(topic, old)) else { continue };
            *topic = old.clone();
            let first = report.groups.partition_point(|own| own.topic < old.name);
            for group in report.groups[first..].iter_mut().take_while(|own| own.topic == old.name) {
                if let Ok(at) =
                    last.groups.binary_search_by_key(&(&group.topic, &group.name), |own| {
                        (&own.topic, &own.name)
                    })
                {
                    group.partitions.clone_from(&last.groups[at].partitions);
                }
            }
        }
        report
    }
}
