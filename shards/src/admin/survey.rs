//! Gathers the shards' figures into one report.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Admin;
use super::catalog::Topic;
use crate::ids::{ConnectionId, PartitionId, ShardId};
use crate::latency::Estimator;
use crate::mail::AdminAnswer;
use crate::mail::internal::{Envelope, Figures, PartitionFigures, ShardMail};
use crate::report::{
    Filter, GroupReport, PartitionReport, ProgressReport, Report, ShardReport, TopicReport,
};

/// A shard that takes longer yields its last figures.
const PATIENCE_MS: u64 = 1000;

struct Survey {
    connection: ConnectionId,
    filter: Filter,
    deadline_ms: u64,
    figures: Vec<Option<Rc<Figures>>>,
}

#[derive(Default)]
pub(super) struct Surveys {
    open: BTreeMap<u64, Survey>,
    /// Each shard's last unfiltered figures.
    last: BTreeMap<ShardId, Rc<Figures>>,
}

impl Filter {
    fn is_all(&self) -> bool {
        self.topic.is_none() && self.group.is_none()
    }
}

impl Admin {
    fn topics<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a Topic> {
        let named = self
            .catalog
            .names
            .iter()
            .filter(|(name, _)| filter.topic.as_deref().is_none_or(|t| t == &***name));
        let topics = named.map(|(_, id)| &self.catalog.topics[id]);
        topics.filter(|topic| {
            filter.group.as_ref().is_none_or(|group| topic.groups.contains_key(group))
        })
    }

    pub(super) fn survey(&mut self, connection: ConnectionId, filter: Filter) {
        let ticket = self.tickets(1);
        let topics = (!filter.is_all())
            .then(|| self.topics(&filter).map(|topic| topic.route.topic).collect());
        let mut patience_ms = PATIENCE_MS;
        for (shard, watch) in (0..).map(ShardId).zip(&self.shards) {
            if watch.is_heard() {
                self.outbox.push(Envelope::Shard(
                    shard,
                    ShardMail::Survey(ticket, Option::clone(&topics)),
                ));
            } else {
                patience_ms = PATIENCE_MS / 10;
            }
        }
        let (deadline_ms, figures) = (self.now.ms() + patience_ms, vec![None; self.shards.len()]);
        self.surveys.open.insert(ticket, Survey { connection, filter, deadline_ms, figures });
    }

    pub(super) fn on_figures(&mut self, shard: ShardId, ticket: u64, figures: Box<Figures>) {
        let Some(survey) = self.surveys.open.get_mut(&ticket) else { return };
        let figures = survey.figures[usize::from(shard.0)].insert(figures.into());
        if survey.filter.is_all() {
            self.surveys.last.insert(shard, figures.clone());
        }
    }

    pub(super) fn finish_surveys(&mut self) {
        let now_ms = self.now.ms();
        let done = |_: &u64, survey: &mut Survey| {
            survey.deadline_ms <= now_ms || survey.figures.iter().all(Option::is_some)
        };
        for (_, survey) in self.surveys.open.extract_if(.., done).collect::<Vec<_>>() {
            let report = self.report(&survey);
            self.answer(survey.connection, Ok(AdminAnswer::Report(Box::new(report))));
        }
    }

    fn report(&self, survey: &Survey) -> Report {
        let (mut shards, mut partitions) = (Vec::new(), BTreeMap::new());
        let mut e2e: Option<Estimator> = None;
        for (shard, fresh) in (0..).map(ShardId).zip(&survey.figures) {
            let Some(figures) = fresh.as_ref().or_else(|| self.surveys.last.get(&shard)) else {
                continue;
            };
            shards.push(ShardReport {
                stalled: figures.shard.stalled || fresh.is_none(),
                ..figures.shard.clone()
            });
            partitions.extend(figures.partitions.iter().map(|partition| (partition.id, partition)));
            if let Some(mut own) = figures.e2e.clone() {
                e2e.get_or_insert_default().merge(&mut own, self.now.ms());
            }
        }
        let (mut topics, mut groups, current) = (Vec::new(), Vec::new(), self.current);
        for topic in self.topics(&survey.filter).filter(|_| current) {
            let ids = (0..topic.route.shards.len() as u16)
                .map(|number| topic.route.topic.partition(number));
            let own: Vec<_> = ids.map(|id: PartitionId| partitions.get(&id).copied()).collect();
            topics.push(topic_report(topic, &own));
            groups.extend(self.group_reports(topic, &own, &survey.filter));
        }
        let e2e_latency = e2e.and_then(|mut e2e| e2e.query(self.now.ms()));
        Report { health: self.health, current, topics, groups, shards, e2e_latency }
    }

    fn group_reports(
        &self,
        topic: &Topic,
        partitions: &[Option<&PartitionFigures>],
        filter: &Filter,
    ) -> Vec<GroupReport> {
        let wanted = topic
            .groups
            .iter()
            .filter(|(name, _)| filter.group.as_ref().is_none_or(|group| group == *name));
        let reports = wanted.map(|(name, group)| {
            let roster = self.rosters.groups.get(&group.id);
            let progress = |(number, partition): (u16, &Option<&PartitionFigures>)| {
                let groups = partition.map_or(&[][..], |partition| &partition.groups);
                let at = groups.binary_search_by_key(&group.id, |(id, _)| *id);
                at.map_or(ProgressReport { number, ..Default::default() }, |at| groups[at].1)
            };
            GroupReport {
                name: name.clone(),
                topic: topic.route.name.to_string(),
                rules: self.options.policy.rules(group.rules),
                assignment_epoch: roster.map_or(0, |roster| roster.epochs.1),
                members: roster
                    .iter()
                    .flat_map(|roster| &roster.members)
                    .map(|(_, member)| member.clone())
                    .collect(),
                partitions: (0..).zip(partitions).map(progress).collect(),
            }
        });
        reports.collect()
    }
}

fn topic_report(topic: &Topic, partitions: &[Option<&PartitionFigures>]) -> TopicReport {
    let mut report = TopicReport {
        name: topic.route.name.to_string(),
        wire_id: topic.route.wire_id,
        created_epoch: topic.created_epoch,
        ready: partitions.iter().all(Option::is_some),
        counters: Default::default(),
        deduplicated: 0,
        disk_bytes: 0,
        limits: topic.limits,
        damaged: Vec::new(),
        partitions: Vec::new(),
    };
    for ((number, &shard), figures) in (0..).zip(topic.route.shards.iter()).zip(partitions) {
        let Some(figures) = figures else {
            report.partitions.push(PartitionReport {
                number,
                shard,
                first_seq: 1,
                ..Default::default()
            });
            continue;
        };
        report.counters += figures.counters;
        report.deduplicated += figures.deduplicated;
        report.disk_bytes += figures.disk_bytes;
        report.damaged.extend(figures.damaged.iter().map(|&(first, last)| (number, first, last)));
        report.partitions.push(figures.report);
    }
    report
}
