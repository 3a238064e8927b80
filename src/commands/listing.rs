//! Commands that list a report, as far as their token may see it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::cluster::Health;
use mortarmq_shards::model::{Ownership, RequestError};
use mortarmq_shards::queues::QueueName;
use mortarmq_shards::reports::{Filter, GroupReport, Report, ShardReport, TopicReport};

use super::rejected::{Outcome, Rejected};
use crate::auth::{Grant, Token};
use crate::listener::Port;

/// What a token may see of a report.
pub struct ReportView {
    report: Arc<Report>,
    token: Arc<Token>,
    /// The Kafka groups that the token may use. Each is in the report once for each of its topics.
    kafka_groups: BTreeSet<String>,
}

impl ReportView {
    fn new(report: Arc<Report>, token: Arc<Token>) -> Self {
        let kafka = report.groups.iter().filter(|group| group.rules.is_kafka());
        let owners: BTreeMap<_, _> = kafka.map(|group| (&group.name, &group.owner)).collect();
        let ownerships = owners.into_iter().map(|(name, owner)| Ownership {
            group: name.clone(),
            owner: owner.clone(),
            topics: report.kafka_topics.get(name).cloned().unwrap_or_default(),
        });
        let allowed = ownerships.filter(|ownership| token.principal.allows_group(ownership));
        Self { kafka_groups: allowed.map(|ownership| ownership.group).collect(), report, token }
    }

    pub fn topics(&self) -> impl Iterator<Item = &TopicReport> {
        self.report.topics.iter().filter(|topic| self.token.allows(Grant::See, &topic.name))
    }

    pub fn groups(&self) -> impl Iterator<Item = &GroupReport> {
        self.report.groups.iter().filter(|group| self.shows(group))
    }

    fn shows(&self, group: &GroupReport) -> bool {
        // A dead-letter subscription is named after the queue that it leads to, so it shows only
        // where that would.
        let dlq_subscription = QueueName::of_dlq_subscription(&group.name);
        let (topic, name) = dlq_subscription
            .as_ref()
            .map_or((&group.topic, &group.name), |queue| (&queue.topic, &queue.group));
        let ownership = || Ownership {
            group: name.clone(),
            owner: group.owner.clone(),
            topics: vec![topic.as_str().into()],
        };
        [topic, &group.topic].into_iter().all(|topic| self.token.allows(Grant::See, topic))
            && match group.rules.is_kafka() {
                true => self.kafka_groups.contains(name),
                false => self.token.principal.allows_group(&ownership()),
            }
    }

    /// Whether a group that it leaves out is in a topic that it shows, or has a name that is taken
    /// in every topic, as Kafka's are.
    pub fn withholds_group(&self) -> bool {
        let is_near = |group: &GroupReport| {
            group.rules.is_kafka() || self.token.allows(Grant::See, &group.topic)
        };
        self.report.groups.iter().any(|group| is_near(group) && !self.shows(group))
    }

    /// In a spread cluster, as their leaders have them.
    pub fn shards(&self) -> &[ShardReport] {
        if self.report.leaders.is_empty() { &self.report.shards } else { &self.report.leaders }
    }

    pub fn health(&self) -> Health {
        self.report.health
    }
}

/// Asks for a report, and goes on with what the token may see of it.
pub async fn list(
    port: &Port,
    topic: Option<String>,
    group: Option<String>,
    then: impl AsyncFnOnce(&ReportView) -> Outcome + 'static,
) -> Outcome {
    let whole_topic = topic.is_some() && group.is_none();
    let (names_group, token) = (group.is_some(), port.token());
    let listing = move |report: Arc<Report>| async move {
        // A recovering node's report is empty, which would read as if everything had been deleted.
        if !report.current {
            let message = "this node is still recovering; retry shortly";
            return Err(Rejected::invalid(ErrorCode::BACKPRESSURE, message));
        } else if whole_topic && report.topics.is_empty() {
            return Err(RequestError::UnknownTopic.into());
        }
        let view = ReportView::new(report, token);
        if names_group && view.groups().next().is_none() && view.withholds_group() {
            return Err(RequestError::NotOwner.into());
        }
        then(&view).await
    };
    port.write_listing(Filter::new(topic, group), listing).await?
}
