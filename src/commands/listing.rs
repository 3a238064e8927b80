//! Commands that list a report, as far as their token may see it.

use std::sync::Arc;

use mortarmq::protocol::ErrorCode;
use mortarmq_shards::model::report::{Filter, GroupReport, Report, ShardReport, TopicReport};
use mortarmq_shards::model::{Health, Refusal};

use super::rejected::Rejected;
use super::step::{Outcome, Step};
use crate::auth::{Grant, Token};

/// What a token may see of a report.
pub struct View {
    report: Arc<Report>,
    token: Arc<Token>,
}

impl View {
    pub fn topics(&self) -> impl Iterator<Item = &TopicReport> {
        self.report.topics.iter().filter(|topic| self.token.allows(Grant::See, &topic.name))
    }

    pub fn groups(&self) -> impl Iterator<Item = &GroupReport> {
        self.report.groups.iter().filter(|group| self.token.allows(Grant::See, &group.topic))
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
pub fn list(
    topic: Option<String>,
    group: Option<String>,
    token: Arc<Token>,
    then: impl AsyncFnOnce(&View) -> Outcome + 'static,
) -> Outcome {
    let whole_topic = topic.is_some() && group.is_none();
    let listing = move |report: Arc<Report>| async move {
        // A recovering node's report is empty, which would read as if everything had been deleted.
        if !report.current {
            let message = "this node is still recovering; retry shortly";
            return Err(Rejected::invalid(ErrorCode::BACKPRESSURE, message));
        } else if whole_topic && report.topics.is_empty() {
            return Err(Refusal::UnknownTopic.into());
        }
        then(&View { report, token }).await
    };
    Ok(Step::List(Filter::new(topic, group), Box::new(move |report| Box::pin(listing(report)))))
}
