//! Requests that wait for a report. They are served in rounds, one survey for all that have the
//! same filter, so the reports in memory do not grow with the requests.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use mortarmq_shards::model::report::{Filter, Report};
use mortarmq_shards::runtime::Core;
use tokio::sync::Notify;

/// Two queues, so that a request for one topic does not wait behind those for everything.
pub struct Rounds<T>([Rc<Queue<T>>; 2]);

pub struct Queue<T> {
    waiting: RefCell<VecDeque<(Filter, T)>>,
    arrived: Notify,
}

impl<T> Rounds<T> {
    pub fn new() -> Self {
        Self(
            [(); 2]
                .map(|()| Rc::new(Queue { waiting: RefCell::default(), arrived: Notify::new() })),
        )
    }

    /// Runs `serve` on each queue, where it yields to the message path.
    pub fn start<F: Future<Output = ()> + 'static>(
        &self,
        core: &Core,
        serve: impl Fn(Rc<Queue<T>>) -> F,
    ) {
        for queue in &self.0 {
            let task = glommio::spawn_local_into(serve(queue.clone()), core.background_queue());
            task.expect("the queue exists").detach();
        }
    }

    /// How many requests wait for their round to begin.
    pub fn waiting(&self) -> usize {
        self.0.iter().map(|queue| queue.waiting.borrow().len()).sum()
    }

    pub fn push(&self, filter: Filter, request: T) {
        let queue = &self.0[usize::from(filter.is_all())];
        queue.waiting.borrow_mut().push_back((filter, request));
        queue.arrived.notify_one();
    }
}

impl<T> Queue<T> {
    /// Waits until there is a request, and returns the filter of the oldest.
    pub async fn arrival(&self) -> Filter {
        loop {
            if let Some((filter, _)) = self.waiting.borrow().front() {
                return filter.clone();
            }
            self.arrived.notified().await;
        }
    }

    /// The next round. Its requests are taken before its survey begins, so that the report has every
    /// OK that was sent before any of them.
    pub async fn next(&self, core: &Core) -> (Vec<T>, Arc<Report>) {
        let filter = self.arrival().await;
        let (round, rest): (VecDeque<_>, _) =
            self.waiting.take().into_iter().partition(|(own, _)| *own == filter);
        self.waiting.replace(rest);
        (round.into_iter().map(|(_, request)| request).collect(), core.report(filter).await)
    }
}
