//! A shard's claims on its executor's pool: one for each use.

use std::rc::Rc;

use strum::VariantArray;

use crate::memory::{Claim, Pool, PoolReport, Use};

pub struct ShardMemory {
    pool: Rc<Pool>,
    claims: Vec<Claim>,
    /// They read ahead too, beside the cursors.
    pub sweeps: Claim,
}

impl ShardMemory {
    pub fn new(pool: Rc<Pool>) -> Self {
        let claims = Use::VARIANTS.iter().map(|kind| pool.claim(*kind)).collect();
        Self { claims, sweeps: pool.claim(Use::ReadAhead), pool }
    }

    /// Records what the shard holds for a use, and returns how much it may.
    pub fn renew(&mut self, kind: Use, bytes: u64) -> u64 {
        self.claims[kind as usize].renew(bytes)
    }

    pub fn report(&self) -> PoolReport {
        self.pool.report()
    }
}
