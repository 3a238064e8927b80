//! Runs reports: asks each shard for its figures a slice at a time, and answers with one report.
//! All who ask for the same thing while a report runs share the next one.

mod draft;
mod part;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use self::draft::Draft;
use self::part::Part;
use super::Controller;
use crate::mail::AdminAnswer;
use crate::mail::internal::{Envelope, Figures, Scope, ShardMail};
use crate::model::report::Filter;
use crate::model::{ConnectionId, ShardId, TopicId};

/// A shard that takes longer over one slice yields its last figures.
const PATIENCE_MS: u64 = 1000;

struct Survey {
    filter: Filter,
    askers: Vec<ConnectionId>,
    /// Whether the node was current when the report began.
    current: bool,
    /// The shards that owe a slice, each with its deadline.
    awaited: BTreeMap<ShardId, (Part, u64)>,
    complete: BTreeMap<ShardId, Rc<Part>>,
    /// Begun once no shard is awaited.
    draft: Option<Draft>,
}

#[derive(Default)]
pub(super) struct Surveys {
    /// A report that has begun may have missed an OK that these have seen, so they cannot join it.
    waiting: BTreeMap<Filter, Vec<ConnectionId>>,
    /// By ticket. No two have the same filter.
    running: BTreeMap<u64, Survey>,
    /// Each shard's last unfiltered figures.
    last: BTreeMap<ShardId, Rc<Part>>,
}

impl Controller {
    pub(super) fn survey(&mut self, connection: ConnectionId, filter: Filter) {
        self.surveys.waiting.entry(filter).or_default().push(connection);
    }

    pub(super) fn on_figures(&mut self, shard: ShardId, ticket: u64, figures: Figures) {
        let Some(survey) = self.surveys.running.get_mut(&ticket) else { return };
        let Some((mut part, _)) = survey.awaited.remove(&shard) else { return };
        if let Some(rest) = part.add(figures) {
            survey.awaited.insert(shard, (part, self.now.ms() + PATIENCE_MS));
            return self.outbox.push(Envelope::Shard(shard, ShardMail::Collect(ticket, rest)));
        }
        let part = Rc::new(part);
        if survey.filter.is_all() {
            self.surveys.last.insert(shard, part.clone());
        }
        survey.complete.insert(shard, part);
    }

    /// Does a slice of work on each report, and asks to be polled again if there is more.
    pub(super) fn advance_surveys(&mut self, context: &Context<'_>) {
        let mut running = std::mem::take(&mut self.surveys.running);
        running.retain(|_, survey| !self.advance_survey(survey));
        let is_free =
            |filter: &Filter, _: &mut _| running.values().all(|own| own.filter != *filter);
        for (filter, askers) in self.surveys.waiting.extract_if(.., is_free).collect::<Vec<_>>() {
            let ticket = self.tickets(1);
            running.insert(ticket, self.begin_survey(ticket, filter, askers));
        }
        if running.values().any(|survey| survey.awaited.is_empty()) {
            context.waker().wake_by_ref();
        }
        self.surveys.running = running;
    }

    fn begin_survey(&mut self, ticket: u64, filter: Filter, askers: Vec<ConnectionId>) -> Survey {
        // Ages can take the disk, so a scrape, which covers everything, goes without them.
        let mut scope = Scope { group: filter.group.clone(), ages: !filter.is_all(), ..Scope::ALL };
        match filter.topic.as_deref().map(|name| self.catalog.names.get(name)) {
            Some(Some(id)) => (scope.from, scope.until) = (id.partition(0), TopicId(id.0 + 1)),
            Some(None) => scope.until = scope.from.topic(),
            None => {}
        }
        let mut awaited = BTreeMap::new();
        for (shard, _) in (0..).map(ShardId).zip(&self.shards).filter(|(_, own)| own.is_heard()) {
            self.outbox.push(Envelope::Shard(shard, ShardMail::Collect(ticket, scope.clone())));
            awaited.insert(shard, (Part::default(), self.now.ms() + PATIENCE_MS));
        }
        let (current, complete) = (self.current, BTreeMap::new());
        Survey { filter, askers, current, awaited, complete, draft: None }
    }

    /// Says whether the report is over.
    fn advance_survey(&mut self, survey: &mut Survey) -> bool {
        survey.awaited.retain(|_, (_, deadline_ms)| *deadline_ms > self.now.ms());
        if !survey.awaited.is_empty() {
            return false;
        }
        let mut draft = survey.draft.take().unwrap_or_else(|| {
            let parts = (0..self.options.shards).map(ShardId).filter_map(|shard| {
                let fresh = survey.complete.get(&shard);
                Some((fresh.or(self.surveys.last.get(&shard))?.clone(), fresh.is_some()))
            });
            Draft::new(self, parts, survey.current && self.current)
        });
        if !draft.extend(self, &survey.filter) {
            survey.draft = Some(draft);
            return false;
        }
        let report = Arc::new(draft.finish(self.health));
        for asker in &survey.askers {
            self.answer(*asker, Ok(AdminAnswer::Report(report.clone())));
        }
        true
    }
}
