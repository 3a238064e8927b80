//! The members that own a shard's cursors: which they own, whose turn it is, and what they are
//! told.

use std::collections::{BTreeSet, VecDeque};

use fnv::FnvHashMap;

use crate::messages::{Subscriber, ToConnection};
use crate::model::{GroupId, MemberId, PartitionId};
use crate::partition::deliver::cursor::{Cursor, CursorContext, Target};
use crate::partition::deliver::messages::Next;
use crate::shard::{CursorKey, Outgoing};

/// A member is listed for as long as it owns a cursor.
#[derive(Debug, Default)]
pub struct Assignees {
    members: FnvHashMap<MemberId, Assignee>,
}

#[derive(Debug)]
pub struct Assignee {
    subscriber: Subscriber,
    partitions: BTreeSet<PartitionId>,
    pub turns: Turns,
    /// Whether its connection knows that there is work.
    announced: bool,
    /// Whether its connection was promised a `Ready`.
    awaits_ready: bool,
}

/// The cursors of one group that have work, in the order of their turns.
#[derive(Debug, Default)]
pub struct Turns {
    group: GroupId,
    queue: VecDeque<PartitionId>,
}

impl Turns {
    pub fn new(group: GroupId) -> Self {
        Self { group, queue: VecDeque::new() }
    }

    pub fn group(&self) -> GroupId {
        self.group
    }

    pub fn cursor(&self, partition: PartitionId) -> CursorKey {
        CursorKey { partition, group: self.group }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = CursorKey> {
        self.queue.iter().map(|partition| self.cursor(*partition))
    }

    pub fn pop(&mut self) -> Option<CursorKey> {
        self.queue.pop_front().map(|partition| self.cursor(partition))
    }

    pub fn give(&mut self, cursor: CursorKey, first: bool) {
        match first {
            true => self.queue.push_front(cursor.partition),
            false => self.queue.push_back(cursor.partition),
        }
    }

    /// Gives a cursor a turn if it has new work, and says whether it has.
    pub fn offer(&mut self, cursor: &mut Cursor, last_sequence: u64) -> bool {
        let arrived = cursor.start_turn(last_sequence);
        if arrived {
            // What was just read is used first, before it can be evicted.
            self.give(cursor.key, cursor.read_ahead.take_fresh());
        }
        arrived
    }

    pub fn withdraw(&mut self, cursor: &mut Cursor) {
        if cursor.end_turn() {
            self.queue.retain(|partition| *partition != cursor.key.partition);
        }
    }
}

impl Assignees {
    pub fn get_mut(&mut self, member: MemberId) -> Option<&mut Assignee> {
        self.members.get_mut(&member)
    }

    /// Moves a cursor towards the owner that the controller wants. The old owner is told first, and
    /// keeps the cursor until its leases have ended.
    pub fn hand_over(
        &mut self,
        cursor: &mut Cursor,
        context: &mut CursorContext,
        out: &mut Outgoing,
    ) {
        self.remove_unwanted_owner(cursor, out);
        let CursorKey { partition, group } = cursor.key;
        if !cursor.rules().is_shared()
            && let Some(subscriber) = cursor.ownership.assign(partition, context, out)
        {
            let new = || Assignee::new(subscriber, group);
            let member = self.members.entry(subscriber.member).or_insert_with(new);
            assert_eq!(member.turns.group, group, "a member belongs to one group");
            member.partitions.insert(partition);
        }
    }

    /// Takes a cursor that is being closed from its owner, and returns its target. Its leases have
    /// ended, so that happens at once.
    pub fn close(&mut self, cursor: &mut Cursor, out: &mut Outgoing) -> Target {
        let target = cursor.ownership.target;
        cursor.ownership.target.subscriber = None;
        self.remove_unwanted_owner(cursor, out);
        target
    }

    fn remove_unwanted_owner(&mut self, cursor: &mut Cursor, out: &mut Outgoing) {
        let (partition, has_leases) = (cursor.key.partition, cursor.has_leases());
        cursor.ownership.revoke(partition, out);
        if has_leases {
            return;
        }
        let Some(subscriber) = cursor.ownership.take_revoked() else { return };
        let member = self.members.get_mut(&subscriber.member).expect("an owner is listed");
        member.partitions.remove(&cursor.key.partition);
        member.turns.withdraw(cursor);
        // Its connection waits for a `Ready` after a read. If that read is for this cursor, none
        // would come now, so send one.
        if member.awaits_ready {
            member.announce(out);
        }
        if member.partitions.is_empty() {
            self.members.remove(&subscriber.member);
        }
    }

    /// Gives a cursor a turn if it has new work, and tells its owner's connection to grant credit.
    pub fn offer(&mut self, cursor: &mut Cursor, last_sequence: u64, out: &mut Outgoing) {
        let Some(owner) = cursor.ownership.owner() else { return };
        let member = self.members.get_mut(&owner.subscriber.member).expect("an owner is listed");
        let arrived = member.turns.offer(cursor, last_sequence);
        let read_in_vain =
            member.awaits_ready && !cursor.read_ahead.is_loading() && !cursor.has_turn();
        if !member.announced && (arrived || read_in_vain) {
            member.announce(out);
        }
    }
}

impl Assignee {
    fn new(subscriber: Subscriber, group: GroupId) -> Self {
        let (partitions, announced, awaits_ready) = Default::default();
        Self { subscriber, partitions, turns: Turns::new(group), announced, awaits_ready }
    }

    pub fn cursors(&self) -> impl Iterator<Item = CursorKey> {
        self.partitions.iter().map(|partition| self.turns.cursor(*partition))
    }

    /// Remembers what its connection was told at the end of a credit grant.
    pub fn told(&mut self, next: Next) {
        self.announced = !matches!(next, Next::Idle | Next::Loading);
        self.awaits_ready = next == Next::Loading;
    }

    fn announce(&mut self, out: &mut Outgoing) {
        (self.announced, self.awaits_ready) = (true, false);
        let Subscriber { member, connection } = self.subscriber;
        out.send(connection, ToConnection::Ready { member, shard: out.shard() });
    }
}
