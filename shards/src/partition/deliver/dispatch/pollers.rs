//! The connections that wait to take from one queue, as they take turns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use itertools::Itertools;

use crate::messages::ToConnection;
use crate::model::{ConnectionId, DedupId, GroupId, PartitionId};
use crate::partition::deliver::messages::Run;
use crate::partition::deliver::stored_leases::StoredHolder;
use crate::shard::{CursorKey, Outgoing, ShardState};

/// How many takes with a retry id are remembered.
const RETRIES_MAX: usize = 1024;

/// A partition, a delivery id and a sequence.
type TakenMessage = (PartitionId, u64, u64);

#[derive(Debug, Default)]
pub struct Pollers {
    /// The waiting connections, by the number of their turn. `turns` is the reverse.
    queue: BTreeMap<u64, ConnectionId>,
    turns: BTreeMap<ConnectionId, u64>,
    last_turn: u64,
    /// Those that have been told of messages, and have yet to take them or to stop waiting.
    called: BTreeSet<ConnectionId>,
    /// Those that wait for a read.
    loaders: BTreeSet<ConnectionId>,
    recent: VecDeque<(DedupId, Vec<TakenMessage>)>,
    /// When a connection last asked for messages, in the node's uptime.
    pub seen_ms: Option<u64>,
}

impl Pollers {
    /// It remembers the takes of earlier leaders, as far as the log has their leases.
    pub fn new(cursors: &[CursorKey], state: &ShardState) -> Self {
        let ack_states =
            cursors.iter().filter_map(|key| Some((key.partition, state.ack_state(*key)?)));
        let taken = ack_states.flat_map(|(partition, ack_state)| {
            ack_state.leases.iter().filter_map(move |(&sequence, lease)| match lease.holder {
                StoredHolder::Handle { retry_id, .. } => {
                    Some((retry_id?, (partition, lease.id, sequence)))
                }
                StoredHolder::Member(_) => None,
            })
        });
        let newest_first = taken.sorted_by_key(|(_, (_, id, _))| *id).rev();
        let takes = newest_first.chunk_by(|(retry_id, _)| *retry_id);
        let recent = takes.into_iter().map(|(id, all)| (id, all.map(|(_, taken)| taken).collect()));
        Self { recent: recent.take(RETRIES_MAX).collect(), ..Self::default() }
    }

    pub fn is_waiting(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn wait(&mut self, connection: ConnectionId) {
        self.last_turn += 1;
        self.queue.insert(self.last_turn, connection);
        self.turns.insert(connection, self.last_turn);
    }

    pub fn wait_for_read(&mut self, connection: ConnectionId) {
        self.loaders.insert(connection);
    }

    pub fn leave(&mut self, connection: ConnectionId) {
        self.turns.remove(&connection).map(|turn| self.queue.remove(&turn));
        self.called.remove(&connection);
        self.loaders.remove(&connection);
    }

    /// Wakes waiting pollers until `wanted` have been woken and are yet to answer.
    pub fn call(&mut self, wanted: u64, group: GroupId, out: &mut Outgoing) {
        while (self.called.len() as u64) < wanted
            && let Some((_, connection)) = self.queue.pop_first()
        {
            self.turns.remove(&connection);
            self.called.insert(connection);
            out.send(connection, ToConnection::Available(out.shard(), group));
        }
    }

    pub fn wake_loaders(&mut self, group: GroupId, out: &mut Outgoing) {
        for connection in std::mem::take(&mut self.loaders) {
            out.send(connection, ToConnection::Available(out.shard(), group));
        }
    }

    pub fn remember(&mut self, id: DedupId, runs: &[Run]) {
        let deliveries = runs
            .iter()
            .flat_map(|run| run.deliveries().map(|(id, sequence)| (run.partition, id, sequence)));
        self.recent.retain(|(known, _)| *known != id);
        self.recent.truncate(RETRIES_MAX - 1);
        self.recent.push_front((id, deliveries.collect()));
    }

    /// What the take with this id got.
    pub fn recall(&self, id: DedupId) -> Option<Vec<TakenMessage>> {
        self.recent.iter().find(|(known, _)| *known == id).map(|(_, deliveries)| deliveries.clone())
    }
}
