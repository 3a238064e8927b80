//! Answers `/metrics` and `/stats`. Requests for the same page that wait together share one body.

use std::collections::BTreeMap;
use std::rc::Rc;

use hyper::StatusCode;
use mortarmq_shards::reports::{Filter, Report};
use mortarmq_shards::runtime::Core;
use tokio::sync::{Semaphore, oneshot};

use super::bodies::{Bodies, Body};
use super::chunks::ChunkedText;
use super::facts::ReadNodeFacts;
use super::page::{HttpPage, JSON, error};
use super::report_queue::{ReportQueue, ReportQueues};
use super::selection::{Format, StatsSelection};
use super::{exposition, metrics, stats, stats_families};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Scrape {
    Metrics,
    Stats(StatsSelection),
}

type ScrapeRequest = (Scrape, oneshot::Sender<Body>);

pub struct Scrapes {
    queues: ReportQueues<ScrapeRequest>,
    /// A request holds one until its body is ready.
    permits: Semaphore,
}

impl Scrapes {
    pub fn start(core: &Core, facts: &ReadNodeFacts, waiting_max: usize) -> Self {
        let queues = ReportQueues::new();
        queues.serve(core, |queue| serve(queue, core.clone(), facts.clone()));
        Self { queues, permits: Semaphore::new(waiting_max) }
    }

    pub async fn page(&self, scrape: Scrape) -> HttpPage {
        let busy = || {
            let message = "too many scrapes are waiting; retry shortly, and scrape less often";
            error(StatusCode::SERVICE_UNAVAILABLE, message)
        };
        let Ok(_permit) = self.permits.try_acquire() else { return busy() };
        let (content_type, filter) = match &scrape {
            Scrape::Stats(stats) if stats.format == Format::Json => (JSON, stats.filter.clone()),
            Scrape::Stats(stats) => (exposition::CONTENT_TYPE, stats.filter.clone()),
            Scrape::Metrics => (exposition::CONTENT_TYPE, Filter::default()),
        };
        let (sender, body) = oneshot::channel();
        self.queues.push(filter, (scrape, sender));
        body.await.map_or_else(|_| busy(), |body| (StatusCode::OK, content_type, body))
    }
}

async fn serve(queue: Rc<ReportQueue<ScrapeRequest>>, core: Core, facts: ReadNodeFacts) {
    let mut bodies = Bodies::default();
    loop {
        // Wait for memory before taking the requests, so that any that arrive meanwhile share this
        // report too.
        queue.arrival().await;
        bodies.room().await;
        let (requests, report) = queue.next(&core).await;
        let mut readers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (scrape, reader) in requests {
            readers.entry(scrape).or_default().push(reader);
        }
        for (scrape, readers) in readers {
            bodies.room().await;
            let body = bodies.hold(render(&scrape, &report, &core, &facts).await);
            readers.into_iter().for_each(|reader| _ = reader.send(body.clone()));
        }
    }
}

async fn render(
    scrape: &Scrape,
    report: &Report,
    core: &Core,
    facts: &ReadNodeFacts,
) -> ChunkedText {
    let node = facts(report.health);
    let Scrape::Stats(selection) = scrape else { return metrics::render(report, &node).await };
    // A shard's `produced` counts all its topics, and a filtered report has only some.
    let shards = match selection.has_shards() && !selection.filter.is_all() {
        true => &core.report(Filter::default()).await.shards.clone(),
        false => &report.shards,
    };
    match selection.format {
        Format::Json => stats::render(report, shards, selection).await,
        Format::Prometheus => stats_families::render(report, shards, selection, &node).await,
    }
}
