//! The retry fences that connections have at one shard, within one budget.

use fnv::FnvHashMap;

use super::fence::Fence;
use crate::messages::ToShard;
use crate::model::{ConnectionId, Origin, PartitionId, RequestError};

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

    pub fn raise(&mut self, connection: ConnectionId, (partition, origin): (PartitionId, Origin)) {
        let room = self.weight < WEIGHT_MAX;
        self.change(connection, |fence| fence.raise(partition, origin.producer, origin.seq, room));
    }

    pub fn pass(
        &mut self,
        connection: ConnectionId,
        (partition, origin): (PartitionId, Origin),
    ) -> Result<(), RequestError> {
        self.change(connection, |fence| fence.pass(partition, origin.producer, origin.seq))
    }

    pub fn close(&mut self, connection: ConnectionId) {
        self.change(connection, std::mem::take);
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.connections.keys().copied()
    }

    /// Each fence, as a message for another leader of the shard.
    pub fn hand_over(&self) -> impl Iterator<Item = (ConnectionId, ToShard)> {
        let publish = |(partition, producer, seq): (&PartitionId, _, _)| {
            (*partition, Origin { producer, seq })
        };
        self.connections.iter().map(move |(&connection, fence)| {
            (
                connection,
                ToShard::Fenced(connection, fence.refused().map(|all| all.map(publish).collect())),
            )
        })
    }

    /// Takes what [`FenceTable::hand_over`] gave.
    pub fn take_over(
        &mut self,
        connection: ConnectionId,
        refused: Option<Vec<(PartitionId, Origin)>>,
    ) {
        match refused {
            Some(all) => all.into_iter().for_each(|publish| self.raise(connection, publish)),
            None => self.change(connection, |fence| fence.raise(PartitionId(0), 1, 0, false)),
        }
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
