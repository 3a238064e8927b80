//! Which of a cursor's leases go into the log, and how a cursor takes them from it.
//!
//! A queue's lease is written with the next entry. A member's is written only once it has lasted a
//! moment, or at a handover, since most end sooner than that. An ACK or a failed attempt ends a lease
//! in the log by itself.

use std::collections::BTreeSet;

use super::Cursor;
use super::context::CursorContext;
use super::leases::Lease;
use crate::model::{DedupId, MemberId};
use crate::partition::deliver::stored_leases::{
    LeaseChanges, StoredHolder, StoredLease, StoredOwner,
};
use crate::shard::ControlRecord;

fn stored(lease: &Lease, holder: StoredHolder) -> Option<StoredLease> {
    let &Lease { id, appended_us, value_bytes, .. } = lease;
    Some(StoredLease { id, holder, appended_us, value_bytes })
}

impl Cursor {
    /// Takes over the leases in its ack state: those of a queue, and `with_members` the others too.
    /// Returns the members that then have something.
    pub fn restore_leases(
        &mut self,
        with_members: bool,
        context: &CursorContext,
    ) -> BTreeSet<MemberId> {
        let (now, owner) = (context.now, self.ack_state.owner);
        (self.lease_log.written_id, self.lease_log.written_owner) = (context.last_id, owner);
        // The group may have changed its kind since.
        let is_shared = |(member, _): StoredOwner| member == MemberId::NOBODY;
        let with_members = with_members && owner.map(is_shared) == Some(self.rules.is_shared());
        self.ownership.restored = owner.filter(|_| with_members);
        let mut members = BTreeSet::from_iter(self.ownership.restored.map(|(member, _)| member));
        let mut all = Vec::from_iter(std::mem::take(&mut self.ack_state.leases));
        all.sort_by_key(|(_, lease)| lease.id);
        for (sequence, StoredLease { id, holder, appended_us, value_bytes }) in all {
            let (holder, deadline_ms) = match holder {
                StoredHolder::Member(member) if with_members => (member, self.lease_end_ms(now)),
                StoredHolder::Handle { until_ms, .. } if self.rules.is_shared() => {
                    (MemberId::NOBODY, now.ms() + until_ms.saturating_sub(now.unix_ms()))
                }
                StoredHolder::Member(_) | StoredHolder::Handle { .. } => continue,
            };
            let lease = Lease { id, sequence, deadline_ms, appended_us, value_bytes };
            self.leases.select(holder).push(lease);
            self.lease_log.restored.insert(sequence);
            members.insert(holder);
        }
        members.remove(&MemberId::NOBODY);
        members
    }

    /// Has the queue's lease at this index end after `lease_ms`. Returns when its message was first
    /// taken.
    pub(super) fn hide(
        &mut self,
        at: usize,
        lease_ms: u64,
        retry_id: Option<DedupId>,
        context: &CursorContext,
    ) -> u64 {
        let now = context.now;
        let lease = self.leases.select(MemberId::NOBODY).renew(at, now.ms() + lease_ms);
        let wall_ms = now.unix_us.saturating_add_signed(-context.ahead_us) / 1000;
        let first_taken_ms =
            *self.ack_state.first_taken_ms.entry(lease.sequence).or_insert(wall_ms);
        let until_ms = now.unix_us.div_ceil(1000) + lease_ms;
        let holder = StoredHolder::Handle { until_ms, first_taken_ms, retry_id };
        self.lease_log.changes.insert(lease.sequence, stored(&lease, holder));
        first_taken_ms
    }

    /// A lease has ended, and has neither settled its message nor spent an attempt.
    pub(super) fn unlease(&mut self, lease: &Lease, holder: MemberId, context: &mut CursorContext) {
        if context.durable && (holder == MemberId::NOBODY || lease.id <= self.lease_log.written_id)
        {
            self.lease_log.changes.insert(lease.sequence, None);
            context.leases_are_due = true;
        }
    }

    /// Whether [`Cursor::log_leases_through`] may find something, now or later.
    pub fn has_unlogged(&self) -> bool {
        self.has_leases() || self.ownership.stored() != self.lease_log.written_owner
    }

    /// Adds its owner, and members' leases up to this id, to the next record.
    pub fn log_leases_through(&mut self, last_id: u64) {
        let log = &mut self.lease_log;
        for (member, leases) in self.leases.iter().filter(|(holder, _)| *holder != MemberId::NOBODY)
        {
            let new = leases.after(log.written_id).take_while(|lease| lease.id <= last_id);
            let holder = StoredHolder::Member(member);
            log.changes.extend(new.map(|lease| (lease.sequence, stored(lease, holder))));
        }
        log.written_id = log.written_id.max(last_id);
        log.has_new_owner = self.ownership.stored() != log.written_owner;
    }

    pub fn has_lease_changes(&self) -> bool {
        !self.lease_log.changes.is_empty() || self.lease_log.has_new_owner
    }

    /// The control record for the changes since the last one.
    pub fn take_lease_changes(&mut self) -> Option<ControlRecord> {
        let (log, owner) = (&mut self.lease_log, self.ownership.stored());
        let mut leases = Vec::from_iter(std::mem::take(&mut log.changes));
        leases.retain(|(sequence, _)| !self.ack_state.is_settled(*sequence));
        log.has_new_owner = false;
        let is_news =
            std::mem::replace(&mut log.written_owner, owner) != owner || !leases.is_empty();
        is_news.then(|| ControlRecord::Leased(self.key, LeaseChanges { owner, leases }))
    }
}
