//! A driver with its inbox, polled whenever the real runtime would poll its task.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use mortarmq_storage::Result;

use crate::messages::driver::{Arrival, Driver, Outbox};
use crate::model::Now;
use crate::replication::Task;

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub struct DriverSlot<D: Driver> {
    pub driver: D,
    pub inbox: VecDeque<D::Message>,
    woken: Arc<Flag>,
}

impl<D: Driver> DriverSlot<D> {
    pub fn new(driver: D) -> Self {
        Self { driver, inbox: VecDeque::new(), woken: Arc::new(Flag(AtomicBool::new(true))) }
    }

    pub fn arrive(&mut self, from: u64, arrival: Arrival, now: Now) {
        self.driver.arrive(from, arrival, now);
        self.woken.0.store(true, Relaxed);
    }

    pub fn step(&mut self, now: Now) -> Result<Outbox> {
        let mut outbox = Outbox::default();
        if self.woken.0.swap(false, Relaxed)
            || !self.inbox.is_empty()
            || self.driver.due_ms() <= now.ms()
        {
            self.inbox.drain(..).for_each(|message| self.driver.handle(message, now));
            let waker = Waker::from(self.woken.clone());
            self.driver.poll(&mut Context::from_waker(&waker), now, &mut outbox)?;
        }
        Ok(outbox)
    }
}

/// Does a little of a task, so that a power cut can hit it midway.
pub fn nudge<T>(task: &mut Task<Result<T>>) -> Result<Option<T>> {
    let mut polls = (0..40).map(|_| task.as_mut().poll(&mut Context::from_waker(Waker::noop())));
    polls.find_map(|poll| if let Poll::Ready(done) = poll { Some(done) } else { None }).transpose()
}
