//! Collects reports: asks each shard for its figures a slice at a time, and answers with one
//! report. All who ask for the same thing while it is being collected share the next one.

mod draft;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

pub use self::draft::ReportContext;
use self::draft::{ReportDraft, ShardFigures};
use super::report::Filter;
use crate::catalog::AdminAnswer;
use crate::controller::Envelopes;
use crate::messages::{Figures, Rest, Scope, ShardMessage, TopicFigures};
use crate::model::{ConnectionId, PartitionId, ShardId, TopicId};

/// If a shard takes longer over one slice, the report uses its last figures.
const PATIENCE_MS: u64 = 1000;

#[derive(Default)]
pub struct Collector {
    /// Askers that wait for the next report. One that has begun may miss a write that they have
    /// seen acknowledged.
    waiting: BTreeMap<Filter, Vec<ConnectionId>>,
    /// By correlation id. No two have the same filter.
    running: BTreeMap<u64, Collection>,
    /// Each shard's last unfiltered figures.
    last: BTreeMap<ShardId, Rc<ShardFigures>>,
}

struct Collection {
    filter: Filter,
    askers: Vec<ConnectionId>,
    /// Whether the node was current when it began.
    current: bool,
    /// The shards that have yet to send a slice, each with what it has sent, and its deadline.
    awaited: BTreeMap<ShardId, (BTreeMap<PartitionId, TopicFigures>, u64)>,
    complete: BTreeMap<ShardId, Rc<ShardFigures>>,
    /// Begun once no shard is awaited.
    draft: Option<ReportDraft>,
}

impl Collector {
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn request(&mut self, asker: ConnectionId, filter: Filter) {
        self.waiting.entry(filter).or_default().push(asker);
    }

    pub fn on_figures(
        &mut self,
        shard: ShardId,
        correlation_id: u64,
        figures: Figures,
        now_ms: u64,
        out: &mut Envelopes,
    ) {
        let Some(collection) = self.running.get_mut(&correlation_id) else { return };
        let Some((mut topics, _)) = collection.awaited.remove(&shard) else { return };
        topics.extend(figures.topics.into_iter().map(|topic| (topic.first, topic)));
        let part = match figures.rest {
            Rest::More(rest) => {
                collection.awaited.insert(shard, (topics, now_ms + PATIENCE_MS));
                return out.tell_shard(shard, ShardMessage::Collect(correlation_id, rest));
            }
            Rest::End(mut report, e2e) => {
                report.produced = topics.values().map(|topic| topic.counters.produced).sum();
                Rc::new(ShardFigures { topics, shard: *report, e2e })
            }
        };
        if collection.filter.is_all() {
            self.last.insert(shard, part.clone());
        }
        collection.complete.insert(shard, part);
    }

    /// Does a slice of work on each report. Says whether there is more to do at once.
    pub fn advance(&mut self, node: &ReportContext<'_>, out: &mut Envelopes) -> bool {
        self.running.retain(|_, collection| !collection.advance(&self.last, node, out));
        let is_free = |filter: &Filter, _: &mut _| {
            self.running.values().all(|running| running.filter != *filter)
        };
        for (filter, askers) in self.waiting.extract_if(.., is_free).collect::<Vec<_>>() {
            let correlation_id = out.correlation_id();
            let collection = Collection::begin(correlation_id, filter, askers, node, out);
            self.running.insert(correlation_id, collection);
        }
        self.running.values().any(|collection| collection.awaited.is_empty())
    }
}

impl Collection {
    fn begin(
        correlation_id: u64,
        filter: Filter,
        askers: Vec<ConnectionId>,
        node: &ReportContext<'_>,
        out: &mut Envelopes,
    ) -> Self {
        let mut scope = Scope { group: filter.group.clone(), ages: filter.ages, ..Scope::ALL };
        match filter.topic.as_deref().map(|name| node.catalog.names.get(name)) {
            Some(Some(id)) => (scope.from, scope.until) = (id.partition(0), TopicId(id.0 + 1)),
            Some(None) => scope.until = scope.from.topic(),
            None => {}
        }
        let mut awaited = BTreeMap::new();
        for shard in node.shards.ids() {
            let status = node.shards.fresh_status(shard);
            // A replica that has ceased to lead may be behind what its successor has shown.
            if status.is_some_and(|status| status.serving.is_some() || status.stands_in) {
                out.tell_shard(shard, ShardMessage::Collect(correlation_id, scope.clone()));
                awaited.insert(shard, (BTreeMap::new(), node.now_ms + PATIENCE_MS));
            }
        }
        let mut statuses = node.shards.ids().filter_map(|shard| node.shards.status(shard));
        let current = node.current && statuses.all(|status| !status.stands_in || status.current);
        Self { filter, askers, current, awaited, complete: BTreeMap::new(), draft: None }
    }

    /// Says whether the report has been sent. A shard that is late counts with its `last` part.
    fn advance(
        &mut self,
        last: &BTreeMap<ShardId, Rc<ShardFigures>>,
        node: &ReportContext<'_>,
        out: &mut Envelopes,
    ) -> bool {
        self.awaited.retain(|_, (_, deadline_ms)| *deadline_ms > node.now_ms);
        if !self.awaited.is_empty() {
            return false;
        }
        let mut draft = self.draft.take().unwrap_or_else(|| {
            let parts = node.shards.ids().filter_map(|shard| {
                let fresh = self.complete.get(&shard);
                Some((fresh.or(last.get(&shard))?.clone(), fresh.is_some()))
            });
            ReportDraft::new(node, parts, self.current && node.current)
        });
        if !draft.extend(node, &self.filter) {
            self.draft = Some(draft);
            return false;
        }
        let report = Arc::new(draft.report);
        for asker in &self.askers {
            out.answer(*asker, Ok(AdminAnswer::Report(report.clone())));
        }
        true
    }
}
