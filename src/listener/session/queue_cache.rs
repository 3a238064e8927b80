//! An executor's cache of queues by name. Any change to the catalog empties it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use mortarmq_shards::mail::Queue;
use mortarmq_shards::model::QueueName;

/// A queue, with the id of the cluster that has it.
pub type Cached = Rc<(Queue, u64)>;

#[derive(Default)]
pub struct QueueCache {
    known: RefCell<HashMap<QueueName, Cached>>,
    changes: Cell<u64>,
}

impl QueueCache {
    pub fn get(&self, name: &QueueName) -> Option<Cached> {
        self.known.borrow().get(name).cloned()
    }

    /// How many times it has been emptied.
    pub fn changes(&self) -> u64 {
        self.changes.get()
    }

    /// Keeps a queue that was asked for after so many changes, unless there has been another.
    pub fn insert(&self, name: &QueueName, queue: &Cached, changes: u64) {
        if changes == self.changes() {
            self.known.borrow_mut().insert(name.clone(), queue.clone());
        }
    }

    pub fn clear(&self) {
        self.known.take();
        self.changes.update(|count| count + 1);
    }
}
