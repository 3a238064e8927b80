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
    /// The value of `changes` for which `known` is valid.
    known_at: Cell<u64>,
    /// Counts catalog changes, and is shared by all executors. A client that made a change through
    /// one executor can reach another before the change's event does, and would otherwise be served
    /// with the old settings.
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

    /// How many catalog changes the node has seen. Empties the cache if that has risen.
    pub fn changes(&self) -> u64 {
        let changes = self.changes.load(Ordering::Acquire);
        if self.known_at.replace(changes) != changes {
            self.known.take();
        }
        changes
    }

    /// Caches a queue that was requested when the count was `changes`, unless it has risen since.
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
