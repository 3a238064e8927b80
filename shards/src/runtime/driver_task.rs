//! Runs one driver as a task: its inbox, its timer, and its links to peers.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use super::inbox::Inbox;
use super::peers::{Arrival, Links};
use super::timer::{Sleep, sleep};
use crate::messages::driver::{Driver, Outbox};
use crate::messages::internal::Envelope;
use crate::model::Now;

/// Once glommio has made 2^32 timers it can no longer cancel one, so none is set for longer than
/// this.
const LONGEST_WAIT_MS: u64 = 1000;

/// What a task needs of the executor that runs it.
pub(super) trait TaskHost {
    /// Shows that the executor is alive, and gives the time.
    fn start_turn(&self) -> Now;
    fn deliver(&self, envelope: Envelope);
}

pub(super) struct DriverTask<M> {
    pub inbox: Inbox<M>,
    pub links: Rc<Links>,
}

impl<M> Default for DriverTask<M> {
    fn default() -> Self {
        Self { inbox: Inbox::default(), links: Rc::default() }
    }
}

impl<M> DriverTask<M> {
    /// Runs until the driver has stopped or its disk has failed. Others may use the driver between
    /// turns, and then wake the inbox.
    pub async fn run(
        &self,
        host: &impl TaskHost,
        shared_driver: &RefCell<impl Driver<Message = M>>,
    ) -> mortarmq_storage::Result<()> {
        let (mut messages, mut arrivals, mut outbox) = (Vec::new(), Vec::new(), Outbox::default());
        let mut timer: Option<(u64, Sleep)> = None;
        std::future::poll_fn(|context| {
            let (now, mut driver) = (host.start_turn(), shared_driver.borrow_mut());
            self.links.arrivals.swap(&mut arrivals, context.waker());
            for arrival in arrivals.drain(..) {
                match arrival {
                    Arrival::Packet(from, packet) => driver.receive(from, packet, now),
                    Arrival::Lost(peer) => driver.link_lost(peer),
                    Arrival::Part(from) => driver.receiving(from, now),
                    Arrival::Linked(peer, release) => driver.linked(peer, release, now),
                }
            }
            self.inbox.swap(&mut messages, context.waker());
            messages.drain(..).for_each(|message| driver.handle(message, now));
            driver.poll(context, now, &mut outbox)?;

            for (peer, packet) in outbox.packets.drain(..) {
                if !self.links.open.borrow().get(&peer).is_some_and(|link| link.send(packet)) {
                    driver.link_lost(peer);
                }
            }
            let (is_stopped, due_ms) = (driver.is_stopped(), driver.due_ms());
            drop(driver);
            outbox.envelopes.drain(..).for_each(|envelope| host.deliver(envelope));
            if is_stopped {
                return Poll::Ready(Ok(()));
            }
            // A turn that comes early does no harm, and costs less than moving the timer.
            let due_ms = due_ms.min(now.ms() + LONGEST_WAIT_MS);
            timer.take_if(|(armed_ms, _)| *armed_ms > due_ms);
            let wait =
                Duration::from_micros((due_ms * 1000).saturating_sub(now.uptime_us).max(100));
            let (_, wait) = timer.get_or_insert_with(|| (due_ms, sleep(wait)));
            if Pin::new(wait).poll(context).is_ready() {
                timer = None;
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }
}
