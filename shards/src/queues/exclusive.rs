//! Notices when a topic that was made for a queue is first used in some other way.
//!
//! Such a topic is no longer deleted with its queue. The first use is answered only once its record
//! is committed, or a failover could forget a reader who has already been served.

use std::collections::{BTreeMap, BTreeSet};

use crate::messages::{ShardMessage, ShardRequest, ToShard};
use crate::model::{PartitionId, TopicId};
use crate::partition::Partition;
use crate::partition::publish::{Op, Proposal};
use crate::partition::query::Query;
use crate::shard::{ControlRecord, ShardState};

/// How long a topic stays closed for the catalog to delete it.
const CLOSED_MS: u64 = 10_000;

/// Only a leader has any of this.
#[derive(Debug, Default)]
pub struct Exclusive {
    /// The topics whose first other use is not committed yet.
    uncommitted: BTreeSet<TopicId>,
    /// Those that are about to be deleted, each with when it opens again if it is not.
    closed: BTreeMap<TopicId, u64>,
    /// The reads that wait for either.
    held: Vec<ShardMessage>,
}

impl Exclusive {
    /// Records the use of topics by publishes that no queue sent. Says whether they may go on.
    pub fn admit_publishes(
        &mut self,
        ops: &[Op],
        state: &ShardState,
        proposal: &mut Proposal,
        now_ms: u64,
    ) -> bool {
        if state.queues.exclusive.is_empty() {
            return true;
        }
        let (mut previous, mut is_open) = (TopicId(0), true);
        let is_from_queue = |op: &Op| matches!(op, Op::Job(_, extras) if extras.queue.is_some());
        for publish in ops.iter().filter(|op| !is_from_queue(op)).filter_map(Op::publish) {
            let topic = publish.partition.topic();
            if std::mem::replace(&mut previous, topic) != topic
                && state.queues.exclusive.contains(&topic.declared())
            {
                is_open &= self.record(topic.declared(), proposal, now_ms);
            }
        }
        is_open
    }

    /// Records the use of topics by a read. Says whether it has to wait, for that record's commit.
    #[inline]
    pub fn delays_read(
        &mut self,
        message: &ShardMessage,
        state: &ShardState,
        proposal: &mut Proposal,
        now_ms: u64,
    ) -> bool {
        let ShardMessage::Client(_, request) = message else { return false };
        let mut waits = false;
        let mut uses = |id: PartitionId| {
            if state.queues.exclusive.contains(&id.topic().declared()) {
                self.record(id.topic().declared(), proposal, now_ms);
                waits = true;
            }
        };
        match request {
            _ if state.queues.exclusive.is_empty() => {}
            // A fetch of no bytes only asks where the partition ends, as lag monitors do of every
            // topic.
            ToShard::Fetch(fetch) => {
                for (id, ..) in fetch.partitions.iter().filter(|(.., bytes)| *bytes > 0) {
                    uses(*id);
                }
            }
            ToShard::Ask(_, ShardRequest::Query(id, query)) => match query {
                Query::Read(_) | Query::Explain(_) | Query::Scheduled { .. } => uses(*id),
                Query::Cancel(_) | Query::Truncate(_) => uses(*id),
                _ => {}
            },
            _ => {}
        }
        waits
    }

    /// Whether it holds no read back.
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn hold(&mut self, message: ShardMessage) {
        self.held.push(message);
    }

    /// Says whether the topic is open. If not, nothing is recorded.
    fn record(&mut self, topic: TopicId, proposal: &mut Proposal, now_ms: u64) -> bool {
        let is_open = self.closed.get(&topic).is_none_or(|until_ms| *until_ms <= now_ms);
        if is_open && self.uncommitted.insert(topic) {
            proposal.record([ControlRecord::Used(topic)]);
        }
        is_open
    }

    /// The reads that were held, to be admitted again.
    pub fn take_held(&mut self) -> Vec<ShardMessage> {
        std::mem::take(&mut self.held)
    }

    /// Whether only a deleted queue has used a topic here, and none of its dead letters waits.
    pub fn is_abandoned(&self, topic: TopicId, state: &ShardState) -> bool {
        is_spent(topic, state) && !self.uncommitted.contains(&topic)
    }

    /// Keeps other uses off a topic, which would otherwise be answered and then deleted with it.
    pub fn close(&mut self, topic: TopicId, now_ms: u64) {
        self.closed.insert(topic, now_ms + CLOSED_MS);
    }

    /// Forgets the topics that are gone, in use, or a queue's again.
    pub fn prune(&mut self, state: &ShardState) {
        self.uncommitted.retain(|topic| state.queues.exclusive.contains(topic));
        self.closed.retain(|topic, _| is_spent(*topic, state));
    }

    /// The records that were proposed may never commit.
    pub fn step_down(&mut self) {
        self.uncommitted.clear();
        self.closed.clear();
    }
}

/// Whether a topic is abandoned, by what is committed.
fn is_spent(topic: TopicId, state: &ShardState) -> bool {
    let is_idle = |id: &PartitionId| {
        state.partitions.get(id).is_some_and(|partition| partition.groups.is_empty())
            && state.partitions.get(&id.dlq()).map_or(0, Partition::waiting_letters) == 0
    };
    state.queues.exclusive.contains(&topic) && state.partitions_of(topic).iter().all(is_idle)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::ReplyTo;
    use crate::shard::Command;
    use crate::shard::fixtures::{
        CONNECTION, CURSOR, FROM, PARTITION, TOPIC, commit, publishes, state,
    };

    /// A topic whose queue has been deleted.
    fn abandoned() -> ShardState {
        let mut state = state();
        for command in [Command::SetExclusive(TOPIC, true), Command::DeleteGroup(CURSOR.group)] {
            state.apply(ControlRecord::Command(state.serial + 1, command), &mut Vec::new());
        }
        state
    }

    #[test]
    fn a_first_read_keeps_the_topic_at_once_and_is_served_when_that_is_committed() {
        let (mut exclusive, mut proposal) = (Exclusive::default(), Proposal::default());
        let peek = ToShard::Ask(
            ReplyTo::new(CONNECTION, 1),
            ShardRequest::Query(PARTITION, Query::Read(0)),
        );
        let (mut state, peek) = (abandoned(), ShardMessage::Client(FROM, peek));
        assert!(exclusive.is_abandoned(TOPIC, &state));
        assert!(exclusive.delays_read(&peek, &state, &mut proposal, 0));
        exclusive.hold(peek);
        assert!(!exclusive.is_abandoned(TOPIC, &state));
        commit(&mut state, &proposal.seal(0));
        exclusive.prune(&state);
        let peek = exclusive.take_held().remove(0);
        assert!(!exclusive.delays_read(&peek, &state, &mut proposal, 0));
        assert!(proposal.is_empty() && !exclusive.is_abandoned(TOPIC, &state));
    }

    #[test]
    fn a_topic_that_is_being_deleted_takes_no_publish_until_that_has_failed() {
        let (mut exclusive, mut proposal) = (Exclusive::default(), Proposal::default());
        let (state, ops) = (abandoned(), publishes(7, &[1]).ops);
        exclusive.close(TOPIC, 0);
        exclusive.prune(&state);
        assert!(!exclusive.admit_publishes(&ops, &state, &mut proposal, CLOSED_MS - 1));
        assert!(proposal.is_empty());
        assert!(exclusive.admit_publishes(&ops, &state, &mut proposal, CLOSED_MS));
        assert!(!exclusive.is_abandoned(TOPIC, &state));
    }
}
