//! Requests that wait for a report. All that have the same filter share one report, so memory does
//! not grow with the number of requests.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::reports::{Filter, Report};
use mortarmq_shards::runtime::Core;
use tokio::sync::Notify;

/// Two queues, so that a request for one topic does not wait behind those for everything.
pub struct ReportQueues<T>([Rc<ReportQueue<T>>; 2]);

pub struct ReportQueue<T> {
    waiting: RefCell<VecDeque<(Filter, T)>>,
    arrived: Notify,
}

impl<T> ReportQueues<T> {
    pub fn new() -> Self {
        let empty = || ReportQueue { waiting: RefCell::default(), arrived: Notify::new() };
        Self([empty(), empty()].map(Rc::new))
    }

    /// Spawns `serve` for each queue, on the background task queue.
    pub fn serve<F>(&self, core: &Core, serve: impl Fn(Rc<ReportQueue<T>>) -> F)
    where
        F: Future<Output = ()> + 'static,
    {
        for queue in &self.0 {
            let task = glommio::spawn_local_into(serve(queue.clone()), core.background_queue());
            task.expect("the queue exists").detach();
        }
    }

    pub fn waiting(&self) -> usize {
        self.0.iter().map(|queue| queue.waiting.borrow().len()).sum()
    }

    pub fn push(&self, filter: Filter, request: T) {
        let queue = &self.0[usize::from(filter.is_all())];
        queue.waiting.borrow_mut().push_back((filter, request));
        queue.arrived.notify_one();
    }
}

impl<T> ReportQueue<T> {
    /// Waits until there is a request, and returns the filter of the oldest.
    pub async fn arrival(&self) -> Filter {
        loop {
            if let Some((filter, _)) = self.waiting.borrow().front() {
                return filter.clone();
            }
            self.arrived.notified().await;
        }
    }

    /// Takes all the requests that have the oldest one's filter, and gets their report. The report
    /// is started after they are taken, so that it shows everything acknowledged before any of
    /// them.
    pub async fn next(&self, core: &Core) -> (Vec<T>, Arc<Report>) {
        let filter = self.arrival().await;
        let (taken, rest): (VecDeque<_>, _) =
            self.waiting.take().into_iter().partition(|(wanted, _)| *wanted == filter);
        self.waiting.replace(rest);
        (taken.into_iter().map(|(_, request)| request).collect(), core.report(filter).await)
    }
}
