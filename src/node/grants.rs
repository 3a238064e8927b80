//! Logs the topics that a grant only seems to cover, at the start and after each reload.

use std::sync::Arc;
use std::time::Duration;

use mortarmq_shards::reports::Filter;
use mortarmq_shards::runtime::{Core, sleep};

use crate::auth::near_misses;
use crate::listener::Shared;

/// How often it looks whether the node has recovered its topics.
const RETRY: Duration = Duration::from_millis(100);

pub async fn warn_of_near_misses(core: Core, shared: Arc<Shared>) {
    let Some(mut tokens) = shared.tokens.as_ref().map(|tokens| tokens.subscribe()) else { return };
    loop {
        let report = core.report(Filter::default()).await;
        if !report.current {
            sleep(RETRY).await;
            continue;
        }
        let topics = report.topics.iter().map(|topic| topic.name.clone()).collect();
        let misses = near_misses(&tokens.borrow_and_update(), &topics);
        drop((report, topics));
        for miss in misses {
            tracing::warn!("{miss}");
        }
        if tokens.changed().await.is_err() {
            return;
        }
    }
}
