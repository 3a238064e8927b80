//! Runs one driver as a task: its inbox, its timer, and its links to peers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::peers::Link;
use super::{Core, Sleep, sleep};
use crate::messages::driver::{Driver, Outbox};
use crate::stored::hello::Release;
use crate::stored::peer::Packet;

/// Once glommio has made 2^32 timers it can no longer cancel one, so none is set for longer than
/// this.
const LONGEST_WAIT_MS: u64 = 1000;

/// A queue with one reader on the same executor.
pub(super) struct Inbox<T> {
    items: RefCell<Vec<T>>,
    waker: Cell<Option<Waker>>,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self { items: RefCell::default(), waker: Cell::new(None) }
    }
}

impl<T> Inbox<T> {
    pub fn push(&self, item: T) {
        self.items.borrow_mut().push(item);
        self.wake();
    }

    pub fn wake(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn len(&self) -> usize {
        self.items.borrow().len()
    }

    pub fn clear(&self) {
        self.items.take();
    }

    /// Swaps the items with an empty buffer, and wakes `waker` at the next push.
    fn swap(&self, empty: &mut Vec<T>, waker: &Waker) {
        std::mem::swap(&mut *self.items.borrow_mut(), empty);
        self.waker.set(Some(self.waker.take().unwrap_or_else(|| waker.clone())));
    }

    /// Waits for at least one item, and takes all.
    pub async fn take(&self) -> Vec<T> {
        let mut items = Vec::new();
        let some = std::future::poll_fn(|context| {
            self.swap(&mut items, context.waker());
            if items.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        });
        some.await;
        items
    }
}

/// What comes from the links.
pub(super) enum Arrival {
    Packet(u64, Packet),
    /// Part of a long packet.
    Part(u64),
    Lost(u64),
    Linked(u64, Option<Release>),
}

/// A driver's links to its peers.
#[derive(Default)]
pub(super) struct Links {
    pub arrivals: Inbox<Arrival>,
    pub open: RefCell<BTreeMap<u64, Rc<Link>>>,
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
        core: &Core,
        shared_driver: &RefCell<impl Driver<Message = M>>,
    ) -> mortarmq_storage::Result<()> {
        let (mut messages, mut arrivals, mut outbox) = (Vec::new(), Vec::new(), Outbox::default());
        let mut timer: Option<(u64, Sleep)> = None;
        let watchdog = &core.0.shared.watchdogs[usize::from(core.index())];
        std::future::poll_fn(|context| {
            watchdog.feed();
            let (now, mut driver) = (core.now(), shared_driver.borrow_mut());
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
            outbox.envelopes.drain(..).for_each(|envelope| core.route(envelope));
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
