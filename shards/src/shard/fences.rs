//! Keeps a producer's later seqs from overtaking one that was refused.

use fnv::FnvHashMap;

use crate::ids::{ConnectionId, PartitionId};
use crate::mail::{Publish, Refusal};

/// The most fences of one connection, and of all. Past either, that connection publishes no more.
const CONNECTION_MAX: usize = 65_536;
const SHARD_MAX: usize = 262_144;

#[derive(Debug, Default)]
struct Connection {
    /// The lowest refused seq of each producer in each partition.
    refused: foldhash::HashMap<(PartitionId, u64), u64>,
    overflowed: bool,
}

#[derive(Debug, Default)]
pub struct Fences {
    connections: FnvHashMap<ConnectionId, Connection>,
    count: usize,
}

impl Fences {
    pub fn has(&self, connection: ConnectionId) -> bool {
        self.connections.contains_key(&connection)
    }

    pub fn raise(&mut self, connection: ConnectionId, publish: &Publish) {
        if publish.origin.producer == 0 {
            return;
        }
        let fences = self.connections.entry(connection).or_default();
        let (key, seq) = ((publish.partition, publish.origin.producer), publish.origin.seq);
        if let Some(lowest) = fences.refused.get_mut(&key) {
            *lowest = seq.min(*lowest);
        } else if fences.refused.len() < CONNECTION_MAX && self.count < SHARD_MAX {
            fences.refused.insert(key, seq);
            self.count += 1;
        } else {
            fences.overflowed = true;
        }
    }

    /// Lets a publish through, and lifts its fence if it is the refused one.
    pub fn pass(&mut self, connection: ConnectionId, publish: &Publish) -> Result<(), Refusal> {
        let Some(fences) = self.connections.get_mut(&connection) else { return Ok(()) };
        let key = (publish.partition, publish.origin.producer);
        match fences.refused.get(&key) {
            _ if fences.overflowed && publish.origin.producer != 0 => Err(Refusal::TooManyRefused),
            Some(&lowest) if publish.origin.seq > lowest => Err(Refusal::Overtaking),
            Some(&lowest) if publish.origin.seq == lowest => {
                fences.refused.remove(&key);
                self.count -= 1;
                if fences.refused.is_empty() {
                    self.connections.remove(&connection);
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn close(&mut self, connection: ConnectionId) {
        self.count -= self.connections.remove(&connection).map_or(0, |fences| fences.refused.len());
    }
}
