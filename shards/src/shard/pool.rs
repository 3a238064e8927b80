//! The memory for what the shards of one executor must remember, and so cannot give back.
//!
//! Any shard may take what the others leave, so a limit does not shrink as shards are added. An
//! eighth is divided evenly, so that none is left with nothing.

use std::cell::Cell;
use std::rc::Rc;

/// The memory for each kind of use. None can take another's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remembered {
    /// As if each one's window were as short as it can be.
    pub producers: u64,
    pub dedup_ids: u64,
    /// The metadata of Kafka's committed offsets.
    pub offsets: u64,
}

#[derive(Debug, Default)]
pub struct Pool {
    /// The limit for each kind.
    bytes: u64,
    charged: Cell<[u64; 3]>,
    shares: Cell<u64>,
}

/// One shard's part.
#[derive(Debug)]
pub struct PoolShare {
    pool: Rc<Pool>,
    charged: [u64; 3],
}

impl Pool {
    pub fn new(bytes: u64) -> Rc<Self> {
        Rc::new(Self { bytes, ..Self::default() })
    }

    pub fn share(self: &Rc<Self>) -> PoolShare {
        self.shares.update(|count| count + 1);
        PoolShare { pool: self.clone(), charged: [0; 3] }
    }
}

impl PoolShare {
    /// Records what the shard uses, and returns how much it may use in all.
    pub fn allowance(
        &mut self,
        Remembered { producers, dedup_ids, offsets }: Remembered,
    ) -> Remembered {
        let (bytes, assured) = (self.pool.bytes, self.pool.bytes / 8 / self.pool.shares.get());
        let others = self.charge([producers, dedup_ids, offsets].map(|used| used.max(assured)));
        let [producers, dedup_ids, offsets] =
            others.map(|taken| bytes.saturating_sub(taken).max(assured));
        Remembered { producers, dedup_ids, offsets }
    }

    /// Returns what the other shards are charged.
    fn charge(&mut self, charged: [u64; 3]) -> [u64; 3] {
        let (all, before) =
            (self.pool.charged.get(), std::mem::replace(&mut self.charged, charged));
        let others = std::array::from_fn(|kind| all[kind] - before[kind]);
        self.pool.charged.set(std::array::from_fn(|kind| others[kind] + charged[kind]));
        others
    }
}

impl Drop for PoolShare {
    fn drop(&mut self) {
        self.charge([0; 3]);
        self.pool.shares.update(|count| count - 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_may_take_all_but_what_the_others_use_or_are_assured_of() {
        let (pool, ids) =
            (Pool::new(1600), |dedup_ids| Remembered { dedup_ids, ..Remembered::default() });
        let (mut busy, mut idle) = (pool.share(), pool.share());
        idle.allowance(ids(0));
        assert_eq!(busy.allowance(ids(1500)).dedup_ids, 1500);
        assert_eq!(
            idle.allowance(ids(0)),
            Remembered { producers: 1500, dedup_ids: 100, offsets: 1500 }
        );
        drop(busy);
        assert_eq!(idle.allowance(ids(0)).dedup_ids, 1600);
    }
}
