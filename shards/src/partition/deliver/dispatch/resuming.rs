//! How leases pass from one leader to the next.
//!
//! A leader writes them to the log. The next one restores them, and keeps each member's for a
//! moment, until that member's connection resumes them.

use super::Dispatcher;
use crate::messages::{Subscriber, ToConnection};
use crate::model::{MemberId, TICK_MS};
use crate::partition::deliver::messages::{Notice, Resume};
use crate::shard::{CursorKey, Outgoing, ShardState};

/// A member's lease is written once it is between one and two of these old.
const AGING_TICKS: u64 = 250 / TICK_MS;
/// How long a member has to resume.
const RESUME_MS: u64 = 2000;

impl Dispatcher {
    /// Has the changes to leases written now, if no entry has taken them along.
    pub fn write_leases(&mut self) {
        self.context.leases_are_due |= self.context.durable && self.cursors.has_lease_changes();
    }

    /// The same, and every member's lease with them.
    pub fn write_all_leases(&mut self) {
        if self.context.durable {
            self.cursors.log_leases_through(self.context.last_id);
            self.write_leases();
        }
    }

    pub fn tick_leases(&mut self) {
        self.resumption.ticks += 1;
        // A single node's members end with it.
        if self.resumption.ticks.is_multiple_of(AGING_TICKS) {
            let aged_id = std::mem::replace(&mut self.resumption.aging_id, self.context.last_id);
            if !self.is_alone {
                self.cursors.log_leases_through(aged_id);
            }
        }
        self.write_leases();
    }

    /// Gives a new cursor its leases, and waits for the members among their holders.
    pub(super) fn restore_leases(&mut self, key: CursorKey, with_members: bool) {
        let Some(cursor) = self.cursors.get_mut(key) else { return };
        let until_ms = self.context.now.ms() + if self.is_alone { 0 } else { RESUME_MS };
        for member in cursor.restore_leases(with_members, &self.context) {
            self.resumption.awaited.entry(member).or_insert((Vec::new(), until_ms)).0.push(key);
            // What it granted to this node before says nothing about these leases.
            if let Some(listed) = self.roster.get_mut(member) {
                listed.has_granted = false;
            }
        }
    }

    /// Gives back what is kept for the members whose time is up by `now_ms`.
    pub(super) fn give_up_awaited(&mut self, now_ms: u64) {
        let late = self.resumption.awaited.iter().filter(|(_, (_, until_ms))| *until_ms <= now_ms);
        for member in Vec::from_iter(late.map(|(member, _)| *member)) {
            match self.resumption.dismissed.contains(&member) {
                true => self.detach(member, false),
                false => self.stop_awaiting(member, false),
            }
        }
    }

    /// A member is not going to resume. If its connection was `lost`, that spends an attempt.
    pub(super) fn stop_awaiting(&mut self, member: MemberId, lost: bool) {
        for key in self.resumption.remove(member).unwrap_or_default() {
            if let Some(cursor) = self.cursors.touch(key) {
                cursor.recall(member, lost, &mut self.context);
                cursor.ownership.restored.take_if(|(owner, _)| *owner == member);
            }
        }
    }

    /// It has to follow a review, so that no credit is still on its way back.
    pub fn resume(&mut self, resume: Resume, state: &ShardState, out: &mut Outgoing) {
        let Resume { connection, member, group, void_epoch, claims, .. } = resume;
        let (subscriber, restored) =
            (Subscriber { member, connection }, self.resumption.remove(member));
        if restored.is_some() {
            self.join(subscriber, group, state);
            if let Some(listed) = self.roster.get_mut(member) {
                (listed.has_granted, listed.connection) = (true, connection);
            }
        }
        let (mut count, mut value_bytes) = (0, 0);
        for key in self.pools.get(&group).into_iter().flat_map(|pool| &pool.cursors) {
            let totals = self.cursors.get_mut(*key).map(|cursor| cursor.totals_of(member));
            let (more, more_bytes) = totals.unwrap_or_default();
            (count, value_bytes) = (count + more as u32, value_bytes + more_bytes);
        }
        let owner_in =
            |partition| self.cursors.get(CursorKey { partition, group })?.ownership.stored();
        let is_kept =
            |claim: &Notice| owner_in(claim.partition) == Some((member, claim.ownership_epoch));
        let (kept, void): (Vec<_>, Vec<_>) = claims.into_iter().partition(is_kept);
        let shard = out.shard();
        out.send(connection, ToConnection::Resumed { member, shard, count, value_bytes, void });

        for key in restored.unwrap_or_default() {
            let Some(cursor) = self.cursors.touch(key) else { continue };
            cursor.recall_through(member, void_epoch, &mut self.context);
            let is_claimed =
                kept.binary_search_by_key(&key.partition, |claim| claim.partition).is_ok();
            if is_claimed || cursor.has_leases() {
                self.members.resume(cursor, subscriber, is_claimed, out);
            } else {
                cursor.ownership.restored.take_if(|(owner, _)| *owner == member);
            }
        }
    }
}
