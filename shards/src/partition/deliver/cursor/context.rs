//! What all the cursors of a shard share.

use crate::model::Now;
use crate::reports::Estimator;
use crate::shard::ControlRecord;

#[derive(Default)]
pub struct CursorContext {
    /// By the shard's own clock.
    pub now: Now,
    /// How far that is past the wall clock.
    pub ahead_us: i64,
    /// Whether control records can be committed. If not, no attempt is spent.
    pub durable: bool,
    /// What cursors have decided since their last review, apart from ACKs.
    pub records: Vec<ControlRecord>,
    /// Whether the changes to leases need an entry, and cannot wait for one.
    pub leases_are_due: bool,
    /// The last delivery id or ownership epoch that was given out.
    pub last_id: u64,
    pub rng: fastrand::Rng,
    /// The time from append to ACK, if it is measured.
    pub e2e: Option<Estimator>,
}

impl CursorContext {
    pub fn new(seed: u64, measures_e2e: bool) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            e2e: measures_e2e.then(Default::default),
            ..Self::default()
        }
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
