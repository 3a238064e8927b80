//! A queue with one reader on the same executor.

use std::cell::{Cell, RefCell};
use std::task::{Poll, Waker};

#[derive(smart_default::SmartDefault)]
pub struct Inbox<T> {
    items: RefCell<Vec<T>>,
    waker: Cell<Option<Waker>>,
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

    /// Takes all that there are now.
    pub fn drain(&self) -> Vec<T> {
        self.items.take()
    }

    /// Swaps the items with an empty buffer, and wakes `waker` at the next push.
    pub fn swap(&self, empty: &mut Vec<T>, waker: &Waker) {
        std::mem::swap(&mut *self.items.borrow_mut(), empty);
        self.waker.set(Some(self.waker.take().unwrap_or_else(|| waker.clone())));
    }

    /// Waits for at least one item, and takes all.
    pub fn take(&self) -> impl Future<Output = Vec<T>> {
        std::future::poll_fn(|context| {
            let mut items = Vec::new();
            self.swap(&mut items, context.waker());
            if items.is_empty() { Poll::Pending } else { Poll::Ready(items) }
        })
    }
}
