//! An executor's cache of queues by name. Any change to the catalog empties it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use mortarmq_shards::messages::Queue;
use mortarmq_shards::model::QueueName;

/// A queue, with the id of the cluster that has it.
pub type Cached = Rc<(Queue, u64)>;

pub struct QueueCache {
    known: RefCell<HashMap<QueueName, Cached>>,
    /// The count of changes at which `known` was true.
    known_at: Cell<u64>,
    /// All executors share this count. A client that was answered by one can reach another before
    /// word of its change does, and would be served by the old settings.
    changes: Arc<AtomicU64>,
}

impl QueueCache {
    pub fn new(changes: Arc<AtomicU64>) -> Self {
        Self { known: RefCell::default(), known_at: Cell::default(), changes }
    }

    pub fn get(&self, name: &QueueName) -> Option<Cached> {
        self.changes();
        self.known.borrow().get(name).cloned()
    }

    /// How often the node has heard of a change. What was cached before the last is dropped.
    pub fn changes(&self) -> u64 {
        let changes = self.changes.load(Ordering::Acquire);
        if self.known_at.replace(changes) != changes {
            self.known.take();
        }
        changes
    }

    /// Keeps a queue that was asked for after so many changes, unless there has been another.
    pub fn insert(&self, name: &QueueName, queue: &Cached, changes: u64) {
        if changes == self.changes() {
            self.known.borrow_mut().insert(name.clone(), queue.clone());
        }
    }

    /// Empties the cache of every executor.
    pub fn clear(&self) {
        self.changes.fetch_add(1, Ordering::Release);
    }
}
