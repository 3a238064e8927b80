//! Runs one driver as a task: its inbox, its timer, and its links to peers.

use std::cell::RefCell;
use std::task::Poll;
use std::time::Duration;

use futures_lite::FutureExt;

use super::core::Core;
use super::error::NodeError;
use super::inputs::DriverInputs;
use super::timer::{Sleep, sleep};
use crate::messages::driver::{Arrival, Driver, Outbox};

/// Once glommio has made 2^32 timers it can no longer cancel one, so none is set for longer than
/// this.
const LONGEST_WAIT_MS: u64 = 1000;

/// Runs until the driver has stopped or its disk has failed. Others may use the driver between
/// turns, and then wake the inbox.
pub(super) async fn drive<D: Driver>(
    core: &Core,
    DriverInputs { inbox, links }: &DriverInputs<D::Message>,
    shared_driver: &RefCell<D>,
) -> Result<(), NodeError> {
    let (mut messages, mut arrivals, mut outbox) = (Vec::new(), Vec::new(), Outbox::default());
    let mut timer: Option<(u64, Sleep)> = None;
    std::future::poll_fn(|context| {
        core.shared.watchdogs[usize::from(core.index())].feed();
        let (now, mut driver) = (core.shared.now(), shared_driver.borrow_mut());
        links.arrivals.swap(&mut arrivals, context.waker());
        arrivals.drain(..).for_each(|(peer, arrival)| driver.arrive(peer, arrival, now));
        inbox.swap(&mut messages, context.waker());
        messages.drain(..).for_each(|message| driver.handle(message, now));
        driver.poll(context, now, &mut outbox)?;

        for (peer, packet) in outbox.packets.drain(..) {
            if !links.send(peer, packet) {
                driver.arrive(peer, Arrival::Lost, now);
            }
        }
        let (is_stopped, due_ms) = (driver.is_stopped(), driver.due_ms());
        drop(driver);
        outbox.envelopes.drain(..).for_each(|envelope| core.route(envelope));
        if is_stopped {
            return Poll::Ready(Ok(()));
        }
        // A turn that comes early does no harm, and costs less than moving the timer.
        let due_ms = due_ms.min(now.ms() + LONGEST_WAIT_MS);
        timer.take_if(|(armed_ms, _)| *armed_ms > due_ms);
        let wait = Duration::from_micros((due_ms * 1000).saturating_sub(now.uptime_us).max(100));
        let (_, wait) = timer.get_or_insert_with(|| (due_ms, sleep(wait)));
        if wait.poll(context).is_ready() {
            timer = None;
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}
