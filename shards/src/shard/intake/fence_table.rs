//! The retry fences of a shard's connections, within one budget.

use fnv::FnvHashMap;

use crate::mail::{Fence, Publish};
use crate::model::{ConnectionId, PartitionId, Refusal};

/// The most weight of all fences together: 32 MiB, or 250 producers with full windows.
const WEIGHT_MAX: usize = 4 << 20;

#[derive(Debug, Default)]
pub struct FenceTable {
    connections: FnvHashMap<ConnectionId, Fence<PartitionId>>,
    weight: usize,
}

impl FenceTable {
    pub fn has(&self, connection: ConnectionId) -> bool {
        self.connections.contains_key(&connection)
    }

    pub fn raise(
        &mut self,
        connection: ConnectionId,
        &Publish { partition, origin, .. }: &Publish,
    ) {
        let room = self.weight < WEIGHT_MAX;
        self.change(connection, |fence| fence.raise(partition, origin.producer, origin.seq, room));
    }

    pub fn pass(
        &mut self,
        connection: ConnectionId,
        &Publish { partition, origin, .. }: &Publish,
    ) -> Result<(), Refusal> {
        self.change(connection, |fence| fence.pass(partition, origin.producer, origin.seq))
    }

    pub fn close(&mut self, connection: ConnectionId) {
        self.change(connection, std::mem::take);
    }

    fn change<T>(
        &mut self,
        connection: ConnectionId,
        change: impl FnOnce(&mut Fence<PartitionId>) -> T,
    ) -> T {
        let fence = self.connections.entry(connection).or_default();
        let (before, result) = (fence.weight(), change(fence));
        self.weight = self.weight - before + fence.weight();
        if fence.is_open() {
            self.connections.remove(&connection);
        }
        result
    }
}
