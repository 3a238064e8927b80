//! Which shard coordinates a name.

use std::hash::Hasher;

use crate::model::ShardId;

const SLOTS: u16 = 256;
/// The slots lie on no more shards than this. So few have to be asked for a list of all groups.
const COORDINATOR_SHARDS_MAX: u16 = 8;

/// The shard of each slot. It is empty until a coordinator is first needed, and does not change
/// when shards are added: a slot that moved would leave its groups behind.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CoordinatorSlots(pub(super) Vec<ShardId>);

impl CoordinatorSlots {
    /// Deals the slots out in a cluster of so many shards.
    pub fn over(shards: u16) -> Self {
        Self((0..SLOTS).map(|slot| ShardId(slot % shards.min(COORDINATOR_SHARDS_MAX))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn shard_of(&self, name: &str) -> Option<ShardId> {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(name.as_bytes());
        self.0.get((hasher.finish() % u64::from(SLOTS)) as usize).copied()
    }

    pub fn shards(&self) -> std::collections::BTreeSet<ShardId> {
        self.0.iter().copied().collect()
    }
}
