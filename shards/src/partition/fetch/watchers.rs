//! The connections that wait for partitions to have more.

use std::collections::{BTreeMap, BTreeSet};

use super::readers::connections_of;
use crate::messages::ToConnection;
use crate::model::{ConnectionId, PartitionId};
use crate::shard::{Outgoing, ShardState};

#[derive(Debug, Default)]
pub struct Watchers {
    by_partition: BTreeSet<(PartitionId, ConnectionId)>,
    watches: BTreeMap<ConnectionId, Vec<(PartitionId, u64)>>,
}

impl Watchers {
    /// Each partition comes with the last sequence that the connection has `seen`.
    pub fn watch(
        &mut self,
        connection: ConnectionId,
        seen: Vec<(PartitionId, u64)>,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        self.unwatch(connection);
        if seen.iter().any(|(id, last)| state.last_of(*id) != Some(*last)) {
            return out.send(connection, ToConnection::Appended);
        }
        self.by_partition.extend(seen.iter().map(|(id, _)| (*id, connection)));
        self.watches.insert(connection, seen);
    }

    pub fn unwatch(&mut self, connection: ConnectionId) {
        for (id, _) in self.watches.remove(&connection).unwrap_or_default() {
            self.by_partition.remove(&(id, connection));
        }
    }

    /// A partition has more, or is gone.
    #[inline]
    pub fn changed(&mut self, id: PartitionId, out: &mut Outgoing) {
        while let Some(&(_, connection)) = self.by_partition.range(connections_of(id)).next() {
            self.unwatch(connection);
            out.send(connection, ToConnection::Appended);
        }
    }

    /// Wakes every watcher, to be told where the leader is.
    pub fn step_down(&mut self, out: &mut Outgoing) {
        self.by_partition.clear();
        for connection in std::mem::take(&mut self.watches).into_keys() {
            out.send(connection, ToConnection::Appended);
        }
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.watches.keys().copied()
    }
}
