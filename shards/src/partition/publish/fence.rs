//! Keeps a producer's later seqs from overtaking those that were refused.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use fnv::FnvHashMap;

use crate::messages::ToShard;
use crate::model::{ConnectionId, Origin, PartitionId, RequestError};

/// The most producers that one connection can have fenced. Past it, it publishes no more.
const PRODUCERS_MAX: usize = 65_536;
/// What a fenced producer weighs, in seqs.
const PRODUCER_WEIGHT: usize = 12;
/// The most weight of a table's fences together: 32 MiB, or 250 producers with full windows.
const WEIGHT_MAX: usize = 4 << 20;

/// The refused seqs that one connection has yet to send again, by producer and by where they go.
#[derive(Debug, Default)]
pub struct Fence<K> {
    refused: HashMap<(K, u64), VecDeque<u64>, foldhash::fast::RandomState>,
    weight: usize,
    overflowed: bool,
}

impl<K: Default + Eq + Hash> Fence<K> {
    /// Whether it lets everything through.
    pub fn is_open(&self) -> bool {
        self.weight == 0 && !self.overflowed
    }

    /// Its memory, in units of one seq.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Remembers a refused seq. If there is no `room` for it, the fence refuses every producer from
    /// then on.
    pub fn raise(&mut self, destination: K, producer: u64, seq: u64, room: bool) {
        if producer == 0 || self.overflowed {
            return;
        }
        let seqs = self.refused.entry((destination, producer)).or_default();
        let Err(at) = seqs.binary_search(&seq) else { return };
        self.weight += 1 + if seqs.is_empty() { PRODUCER_WEIGHT } else { 0 };
        seqs.insert(at, seq);
        if !room || self.refused.len() > PRODUCERS_MAX {
            *self = Self { overflowed: true, ..Self::default() };
        }
    }

    /// Lets a publish through, unless an earlier seq of its producer has yet to come again.
    pub fn pass(&mut self, destination: K, producer: u64, seq: u64) -> Result<(), RequestError> {
        if self.overflowed && producer != 0 {
            return Err(RequestError::TooManyRefused);
        }
        let key = (destination, producer);
        let Some(seqs) = self.refused.get_mut(&key) else { return Ok(()) };
        if seqs.front().is_some_and(|lowest| *lowest < seq) {
            return Err(RequestError::Overtaking);
        }
        self.weight -= usize::from(seqs.pop_front_if(|lowest| *lowest == seq).is_some());
        if seqs.is_empty() {
            self.refused.remove(&key);
            self.weight -= PRODUCER_WEIGHT;
        }
        Ok(())
    }
}

/// The fences that connections have at one shard, within one budget.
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
        self.connections.iter().map(|(&connection, fence)| {
            let refused = fence.refused.iter().flat_map(|(&(partition, producer), seqs)| {
                seqs.iter().map(move |&seq| (partition, Origin { producer, seq }))
            });
            let refused = (!fence.overflowed).then(|| refused.collect());
            (connection, ToShard::Fenced(connection, refused))
        })
    }

    /// Takes what [`FenceTable::hand_over`] gave. `None` is a fence that refuses everything.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refused_seq_has_to_come_again_in_order() {
        let mut fence = Fence::default();
        [2, 1, 2].into_iter().for_each(|seq| fence.raise((), 7, seq, true));
        let passed = [2, 1, 3, 2, 3].map(|seq| fence.pass((), 7, seq).is_ok());
        assert_eq!((passed, fence.is_open()), ([false, true, false, true, true], true));
    }

    #[test]
    fn a_refused_seq_that_cannot_be_remembered_stops_every_producer() {
        let mut fence = Fence::default();
        fence.raise((), 7, 1, false);
        assert_eq!(
            [7, 8, 0].map(|producer| fence.pass((), producer, 1).is_ok()),
            [false, false, true]
        );
    }
}
