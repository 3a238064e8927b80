//! Wakes an executor that has parked although it has tasks to run.
//!
//! Glommio 0.12 arms its preemption timer and then looks for tasks. If the thread loses its CPU in
//! between, until that timer has fired, it runs none and parks, although some are ready. Any event
//! ends that sleep, but at the start, or after a long pause, there may be none left to come.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use glommio::LocalExecutor;

use crate::model::TICK_MS;

/// How often to [`ParkWatchdog::check`]. It is longer than a tick, so it wakes no healthy executor, and
/// two periods are well short of an election timeout.
pub(super) const PERIOD: Duration = Duration::from_millis(3 * TICK_MS);

/// Watches one executor. It has cache lines of its own, since that executor writes to it often.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ParkWatchdog {
    /// The checks since the executor last ran a task.
    checks: AtomicU64,
    waker: OnceLock<Waker>,
}

impl ParkWatchdog {
    /// Must come before the executor runs, as its very first turn can be lost.
    pub fn attach(self: &Arc<Self>, executor: &LocalExecutor) {
        let this = self.clone();
        let task = std::future::poll_fn(move |context| {
            this.waker.get_or_init(|| context.waker().clone());
            this.feed();
            Poll::<()>::Pending
        });
        executor.spawn(task).detach();
    }

    /// Says that the executor runs its tasks.
    pub fn feed(&self) {
        self.checks.store(0, Relaxed);
    }

    /// Wakes the executor if it has run nothing since the last check. Wake-ups queue while it is
    /// blocked, so they grow rarer.
    pub fn check(&self) {
        if self.checks.fetch_add(1, Relaxed).is_power_of_two()
            && let Some(waker) = self.waker.get()
        {
            waker.wake_by_ref();
        }
    }
}
