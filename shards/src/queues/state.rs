//! What a shard remembers of the deletions and purges of queues.
//!
//! A topic often outlives its queue, and other groups may still need the queue's messages. So a
//! deleted queue leaves a tombstone, from which a new queue of its name learns what to pass over.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_storage::layout;

use super::letters::LetterIndex;
use crate::model::{DedupId, GroupId, PartitionId, TopicId};
use crate::partition::Ranges;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queues {
    /// The topics that were made for a queue, and that nothing else has used on this shard.
    pub exclusive: BTreeSet<TopicId>,
    pub letters: LetterIndex,
    /// The deleted queues, by their former group ids.
    pub(crate) tombstones: BTreeMap<GroupId, Tombstone>,
    /// The serial of the last command that emptied each queue.
    pub(crate) emptied: BTreeMap<GroupId, u64>,
    /// The queues that have not been purged since they took over a deleted queue's purge of delayed
    /// messages. They pass over those messages, where a purge of their own would drop them.
    pub(crate) heirs: BTreeSet<GroupId>,
}

layout! {
    struct Queues {
        exclusive: BTreeSet<TopicId>,
        letters: LetterIndex,
        tombstones: BTreeMap<GroupId, Tombstone>,
        emptied: BTreeMap<GroupId, u64>,
        heirs: BTreeSet<GroupId>,
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tombstone {
    pub topic: TopicId,
    pub name: String,
    pub discarded: BTreeMap<PartitionId, Ranges>,
}

layout! {
    struct Tombstone { topic: TopicId, name: String, discarded: BTreeMap<PartitionId, Ranges> }
}

impl Queues {
    /// What a queue's dedup id is stored as. That changes whenever the queue is emptied, which
    /// forgets its ids and leaves those of the topic's other senders.
    pub fn stored_id(&self, queue: GroupId, id: DedupId) -> DedupId {
        match self.emptied.get(&queue) {
            Some(serial) => DedupId::of(&[&id.0[..], &serial.to_le_bytes()].concat()),
            None => id,
        }
    }

    pub(crate) fn forget_group(&mut self, group: GroupId) {
        self.emptied.remove(&group);
        self.heirs.remove(&group);
        self.letters.forget_group(group);
    }
}
