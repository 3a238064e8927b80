//! The node's open client connections: gives each an id, enforces `max_connections`, and lists
//! them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;
use mortarmq_shards::model::ConnectionId;
use parking_lot::Mutex;
use sharded_slab::Slab;

use crate::observe::ConnectionFacts;

type Facts = BTreeMap<usize, Arc<ConnectionFacts>>;

pub struct ConnectionTable {
    /// A key includes a generation, so a late message cannot reach a connection that reuses its
    /// slot.
    keys: Slab<()>,
    limit: usize,
    total: AtomicUsize,
    by_executor: Vec<AtomicUsize>,
    /// For each executor, by key. Only a listing makes another core take the lock.
    facts: Vec<Mutex<Facts>>,
}

impl ConnectionTable {
    pub fn new(executors: usize, limit: usize) -> Self {
        let by_executor = (0..executors).map(|_| AtomicUsize::new(0)).collect();
        let facts = (0..executors).map(|_| Mutex::default()).collect();
        Self { keys: Slab::new(), limit, total: AtomicUsize::new(0), by_executor, facts }
    }

    /// Registers a connection on an executor, unless the limit is reached.
    pub fn open(&self, core: u16) -> Option<ConnectionId> {
        let one_more = |total| (total < self.limit).then_some(total + 1);
        self.total.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        self.by_executor[usize::from(core)].fetch_add(1, Relaxed);
        let key = self.keys.insert(()).expect("the slab is larger than max_connections");
        Some(ConnectionId::new(core, key))
    }

    /// Adds an open connection to the listing.
    pub fn describe(&self, id: ConnectionId, facts: Arc<ConnectionFacts>) {
        self.facts[usize::from(id.core)].lock().insert(id.key, facts);
    }

    /// Records the name of the token that a connection has shown.
    pub fn identify(&self, id: ConnectionId, token: &str) {
        if let Some(facts) = self.facts[usize::from(id.core)].lock().get(&id.key) {
            facts.token.get_or_init(|| token.to_owned());
        }
    }

    /// The oldest first.
    pub fn list(&self) -> Vec<Arc<ConnectionFacts>> {
        let all = self.facts.iter().flat_map(|facts| facts.lock().values().cloned().collect_vec());
        all.sorted_by_key(|facts| facts.opened).collect()
    }

    pub fn close(&self, id: ConnectionId) {
        self.facts[usize::from(id.core)].lock().remove(&id.key);
        let was_open = self.keys.remove(id.key);
        debug_assert!(was_open, "a connection is closed once");
        self.by_executor[usize::from(id.core)].fetch_sub(1, Relaxed);
        self.total.fetch_sub(1, Relaxed);
    }

    pub fn count(&self) -> usize {
        self.total.load(Relaxed)
    }

    /// Whether some other executor has over an eighth fewer connections than this one.
    pub fn is_ahead(&self, core: u16) -> bool {
        let count = self.by_executor[usize::from(core)].load(Relaxed);
        self.by_executor.iter().any(|other| other.load(Relaxed) + count / 8 < count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_slot_is_reused_under_a_new_id() {
        let table = ConnectionTable::new(2, 1);
        let first = table.open(0).unwrap();
        assert_eq!((table.open(1), table.is_ahead(0), table.is_ahead(1)), (None, true, false));
        table.close(first);
        assert_ne!(table.open(0).unwrap(), first);
        assert_eq!(table.count(), 1);
    }
}
