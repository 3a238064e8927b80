//! The bytes of what a shard remembers of its queues.

use std::collections::{BTreeMap, BTreeSet};

use mortarmq_storage::layout;

use crate::model::{GroupId, PartitionId, TopicId};
use crate::state::{CursorKey, Letters, Queues, Ranges, Tombstone};

layout! {
    struct Queues {
        exclusive: BTreeSet<TopicId>,
        letters: Letters,
        tombstones: BTreeMap<GroupId, Tombstone>,
        emptied: BTreeMap<GroupId, u64>,
        heirs: BTreeSet<GroupId>,
    }
}
layout! { struct Letters(BTreeMap<CursorKey, BTreeMap<u64, u64>>) }
layout! {
    struct Tombstone { topic: TopicId, name: String, discarded: BTreeMap<PartitionId, Ranges> }
}
