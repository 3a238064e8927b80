//! Wakes an executor's connections when they are due, with one timer for all of them. Glommio looks
//! at every timer on every turn, so with one each, idle connections would slow the busy ones.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_lite::FutureExt;
use mortarmq_shards::runtime::sleep;

#[derive(Default)]
pub struct Alarms {
    /// Keyed by the time, and then by the connection's key.
    due: RefCell<BTreeMap<(u64, usize), Waker>>,
    runner: Cell<Option<Waker>>,
}

impl Alarms {
    pub fn set(&self, due_ms: u64, key: usize, waker: &Waker) {
        let due = &mut *self.due.borrow_mut();
        if due.first_key_value().is_none_or(|((first_ms, _), _)| due_ms < *first_ms)
            && let Some(runner) = self.runner.take()
        {
            runner.wake();
        }
        due.insert((due_ms, key), waker.clone());
    }

    pub fn clear(&self, due_ms: u64, key: usize) {
        self.due.borrow_mut().remove(&(due_ms, key));
    }

    /// Wakes each connection at its time. It never returns.
    pub async fn run(&self, now_ms: impl Fn() -> u64) {
        let mut timer = None;
        std::future::poll_fn(|context| {
            self.runner.set(Some(context.waker().clone()));
            let (due, now_ms) = (&mut *self.due.borrow_mut(), now_ms());
            while let Some(first) = due.first_entry() {
                if first.key().0 > now_ms {
                    let wait = Duration::from_millis(first.key().0 - now_ms);
                    if timer.insert(sleep(wait)).poll(context).is_ready() {
                        context.waker().wake_by_ref();
                    }
                    break;
                }
                first.remove().wake();
            }
            Poll::Pending
        })
        .await
    }
}
