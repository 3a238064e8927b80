//! The node's open client connections: gives each an id, and enforces `max_connections`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mortarmq_shards::model::ConnectionId;
use sharded_slab::Slab;

pub struct ConnectionTable {
    /// A key includes a generation, so late mail cannot reach a connection that reuses its slot.
    keys: Slab<()>,
    limit: usize,
    total: AtomicUsize,
    by_executor: Vec<AtomicUsize>,
}

impl ConnectionTable {
    pub fn new(executors: usize, limit: usize) -> Self {
        let by_executor = (0..executors).map(|_| AtomicUsize::new(0)).collect();
        Self { keys: Slab::new(), limit, total: AtomicUsize::new(0), by_executor }
    }

    /// Registers a connection on an executor, unless the limit is reached.
    pub fn open(&self, core: u16) -> Option<ConnectionId> {
        let one_more = |total| (total < self.limit).then_some(total + 1);
        self.total.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        self.by_executor[usize::from(core)].fetch_add(1, Relaxed);
        let key = self.keys.insert(()).expect("the slab is larger than max_connections");
        Some(ConnectionId { core, key })
    }

    pub fn close(&self, id: ConnectionId) {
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
        let own = self.by_executor[usize::from(core)].load(Relaxed);
        self.by_executor.iter().any(|other| other.load(Relaxed) + own / 8 < own)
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
