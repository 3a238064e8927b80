//! An executor's snapshot of the catalog, which its sessions read instead of asking anyone.

use std::cell::RefCell;
use std::rc::Rc;

use mortarmq_shards::catalog::CatalogSnapshot;

/// The snapshot is behind an `Rc`, so that taking it touches no memory that other cores write.
#[derive(Default)]
pub struct LocalCatalog(RefCell<Rc<CatalogSnapshot>>);

impl LocalCatalog {
    /// Returns whether requests may have been waiting for it.
    pub fn install(&self, snapshot: CatalogSnapshot, now_ms: u64) -> bool {
        let was_usable = self.is_usable(now_ms);
        self.0.replace(Rc::new(snapshot));
        !was_usable && self.is_usable(now_ms)
    }

    /// If not, the snapshot may lack a change that was answered, and a request that reads it has to
    /// wait. That is so while a node starts, and for a moment after it was frozen.
    #[inline]
    pub fn is_usable(&self, now_ms: u64) -> bool {
        now_ms < self.0.borrow().usable_until_ms
    }

    #[inline]
    pub fn get(&self) -> Rc<CatalogSnapshot> {
        self.0.borrow().clone()
    }
}
