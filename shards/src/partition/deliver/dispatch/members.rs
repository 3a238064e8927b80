//! The members that own a shard's cursors: which they own, whose turn it is, and what they are
//! told.

use std::collections::{BTreeSet, VecDeque};

use fnv::FnvHashMap;

use crate::messages::{Subscriber, ToConnection};
use crate::model::MemberId;
use crate::partition::deliver::cursor::{Cursor, CursorContext, Target};
use crate::partition::deliver::messages::Next;
use crate::shard::{CursorKey, Outgoing};

/// A member is listed for as long as it owns a cursor.
#[derive(Debug, Default)]
pub struct Assignees(FnvHashMap<MemberId, Assignee>);

#[derive(Debug)]
pub struct Assignee {
    subscriber: Subscriber,
    pub cursors: BTreeSet<CursorKey>,
    pub turns: Turns,
    /// What its connection last heard: at the end of a credit grant, or `More` by a `Ready`.
    pub told: Next,
}

/// The cursors that have work, in the order of their turns.
#[derive(Debug, Default)]
pub struct Turns(pub VecDeque<CursorKey>);

impl Turns {
    /// Gives a cursor a turn if it has new work, and says whether it has.
    pub fn offer(&mut self, cursor: &mut Cursor, last_sequence: u64) -> bool {
        let arrived = cursor.start_turn(last_sequence);
        if arrived && std::mem::take(&mut cursor.read_ahead.is_fresh) {
            // What was just read is used first, before it can be evicted.
            self.0.push_front(cursor.key);
        } else if arrived {
            self.0.push_back(cursor.key);
        }
        arrived
    }

    pub fn withdraw(&mut self, cursor: &mut Cursor) {
        if cursor.end_turn() {
            self.0.retain(|key| *key != cursor.key);
        }
    }
}

impl Assignees {
    pub fn get_mut(&mut self, member: MemberId) -> Option<&mut Assignee> {
        self.0.get_mut(&member)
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
        if !cursor.has_leases() {
            cursor.ownership.pass_over_restored();
        }
        if !cursor.rules().is_shared()
            && let Some(subscriber) = cursor.ownership.assign(cursor.key.partition, context, out)
        {
            self.list(subscriber, cursor.key);
        }
    }

    /// Gives a cursor to the member that had it under the last leader.
    pub fn resume(
        &mut self,
        cursor: &mut Cursor,
        subscriber: Subscriber,
        is_claimed: bool,
        out: &mut Outgoing,
    ) {
        if cursor.ownership.resume(subscriber, is_claimed, cursor.key.partition, out) {
            self.list(subscriber, cursor.key);
        }
    }

    fn list(&mut self, subscriber: Subscriber, key: CursorKey) {
        let (cursors, turns) = Default::default();
        let new = Assignee { subscriber, cursors, turns, told: Next::Idle };
        let owned = &mut self.0.entry(subscriber.member).or_insert(new).cursors;
        let is_same_group = owned.first().is_none_or(|other| other.group == key.group);
        assert!(is_same_group, "a member belongs to one group");
        owned.insert(key);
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
        cursor.ownership.revoke(cursor.key.partition, out);
        if cursor.has_leases() {
            return;
        }
        let Some(subscriber) = cursor.ownership.take_revoked() else { return };
        let member = self.0.get_mut(&subscriber.member).expect("an owner is listed");
        member.cursors.remove(&cursor.key);
        member.turns.withdraw(cursor);
        // Its connection waits for a `Ready` after a read. If that read is for this cursor, none
        // would come now, so send one.
        if member.told == Next::Loading {
            member.announce(out);
        }
        if member.cursors.is_empty() {
            self.0.remove(&subscriber.member);
        }
    }

    /// Gives a cursor a turn if it has new work, and tells its owner's connection to grant credit.
    pub fn offer(&mut self, cursor: &mut Cursor, last_sequence: u64, out: &mut Outgoing) {
        let Some(owner) = cursor.ownership.owner() else { return };
        let member = self.0.get_mut(&owner.subscriber.member).expect("an owner is listed");
        let arrived = member.turns.offer(cursor, last_sequence);
        let read_in_vain = !cursor.read_ahead.is_loading() && !cursor.has_turn();
        match member.told {
            Next::Idle if arrived => member.announce(out),
            Next::Loading if arrived || read_in_vain => member.announce(out),
            _ => {}
        }
    }
}

impl Assignee {
    fn announce(&mut self, out: &mut Outgoing) {
        self.told = Next::More;
        let Subscriber { member, connection } = self.subscriber;
        out.send(connection, ToConnection::Ready { member, shard: out.shard() });
    }
}
