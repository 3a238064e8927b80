//! The catalog's groups by name and by id, and how many there are.

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

use crate::model::{GroupId, TopicId};
use crate::partition::deliver::GroupRules;

/// What a group, and each of its partitions, takes of a node's memory.
const GROUP_BYTES: usize = 1400;
const GROUP_PARTITION_BYTES: usize = 500;
/// How often a group's name is there.
const NAME_COPIES: usize = 4;

/// It is not stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupIndex {
    pub topics: RedBlackTreeSetSync<(String, TopicId)>,
    pub names: RedBlackTreeMapSync<GroupId, (String, TopicId)>,
    pub native: Count,
    pub kafka: Count,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub groups: usize,
    pub partitions: usize,
    name_bytes: usize,
}

impl Count {
    /// Adds a group with a `sign` of 1, and takes one away with -1.
    pub fn change(&mut self, sign: isize, name: &str, partitions: usize) {
        let by = |all: usize, own: usize| all.wrapping_add_signed(sign * own as isize);
        self.groups = by(self.groups, 1);
        self.partitions = by(self.partitions, partitions);
        self.name_bytes = by(self.name_bytes, name.len());
    }

    pub fn bytes(self) -> usize {
        self.groups * GROUP_BYTES
            + self.partitions * GROUP_PARTITION_BYTES
            + self.name_bytes * NAME_COPIES
    }
}

impl GroupIndex {
    pub fn count(&mut self, rules: GroupRules) -> &mut Count {
        if rules.is_kafka() { &mut self.kafka } else { &mut self.native }
    }
}
