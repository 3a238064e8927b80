//! Answers `/metrics` and `/stats`. Those of one round that want the same page share one body.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::model::report::{Filter, Report};
use mortarmq_shards::runtime::Core;
use tokio::sync::{Semaphore, oneshot};

use super::bodies::{Bodies, Body};
use super::rounds::{Queue, Rounds};
use super::stats::Selection;
use super::text::Text;
use super::{metrics, stats};
use crate::server::Server;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scrape {
    Metrics,
    Stats(Selection),
}

type Request = (Scrape, oneshot::Sender<Body>);

pub(super) struct Scrapes {
    rounds: Rounds<Request>,
    /// A request holds one until its body is ready.
    places: Semaphore,
}

impl Scrapes {
    pub fn start(core: &Core, server: &Arc<Server>, waiting_max: usize) -> Self {
        let rounds = Rounds::new();
        rounds.start(core, |queue| serve(queue, core.clone(), server.clone()));
        Self { rounds, places: Semaphore::new(waiting_max) }
    }

    /// The body of a page, unless too many wait already.
    pub async fn body(&self, scrape: Scrape) -> Option<Body> {
        let _place = self.places.try_acquire().ok()?;
        let filter = match &scrape {
            Scrape::Metrics => Filter::default(),
            Scrape::Stats(selection) => selection.filter.clone(),
        };
        let (sender, body) = oneshot::channel();
        self.rounds.push(filter, (scrape, sender));
        body.await.ok()
    }
}

async fn serve(queue: Rc<Queue<Request>>, core: Core, server: Arc<Server>) {
    let mut bodies = Bodies::default();
    loop {
        // Waiting for room before the round begins lets all who come meanwhile join it.
        queue.arrival().await;
        bodies.room().await;
        let (requests, report) = queue.next(&core).await;
        let mut readers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (scrape, reader) in requests {
            readers.entry(scrape).or_default().push(reader);
        }
        for (scrape, readers) in readers {
            bodies.room().await;
            let body = bodies.hold(render(&scrape, &report, &core, &server).await);
            readers.into_iter().for_each(|reader| _ = reader.send(body.clone()));
        }
    }
}

async fn render(scrape: &Scrape, report: &Report, core: &Core, server: &Server) -> Text {
    match scrape {
        Scrape::Metrics => metrics::render(report, &server.facts(report.health)).await,
        // A shard's `produced` counts all its topics, and a filtered report has only some.
        Scrape::Stats(selection) if selection.has_shards() && !selection.filter.is_all() => {
            let shards = core.report(Filter::default()).await.shards.clone();
            stats::render(report, &shards, selection).await
        }
        Scrape::Stats(selection) => stats::render(report, &report.shards, selection).await,
    }
}
