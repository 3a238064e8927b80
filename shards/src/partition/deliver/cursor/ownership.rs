//! Whom a cursor delivers to, and how it passes from one owner to the next.

use super::context::CursorContext;
use crate::messages::{Subscriber, ToConnection};
use crate::model::{MemberId, PartitionId};
use crate::partition::deliver::messages::{Notice, NoticeKind};
use crate::partition::deliver::stored_leases::StoredOwner;
use crate::shard::Outgoing;

#[derive(Debug, Default)]
pub struct CursorOwnership {
    owner: Option<Owner>,
    /// In a shared group that has members, the epoch that they all deliver under.
    shared_epoch: Option<u64>,
    /// The owner under the last leader, until it has resumed or is given up. A shared group keeps
    /// its epoch here.
    pub restored: Option<StoredOwner>,
    pub target: Target,
}

/// The member that a cursor delivers to.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub subscriber: Subscriber,
    pub epoch: u64,
    /// It has been told to give the partition up, and gets nothing more from it.
    pub revoked: bool,
}

/// The owner that the controller wants a cursor to have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    pub subscriber: Option<Subscriber>,
    /// The group's membership epoch and assignment epoch when it said so.
    pub epochs: (u32, u32),
}

impl Target {
    /// Whether the controller has said anything yet. Its epochs begin above 0.
    fn is_known(self) -> bool {
        self.epochs != (0, 0)
    }

    fn is(self, member: MemberId) -> bool {
        self.subscriber.is_some_and(|subscriber| subscriber.member == member)
    }
}

impl CursorOwnership {
    /// What the log is to say of it.
    pub fn stored(&self) -> Option<StoredOwner> {
        let owner = self.owner.map(|owner| (owner.subscriber.member, owner.epoch));
        owner.or(self.shared_epoch.map(|epoch| (MemberId::NOBODY, epoch))).or(self.restored)
    }

    /// Makes the restored owner the owner, with no notice, if it is this member. One that no longer
    /// claims the partition is told to give it up.
    pub fn resume(
        &mut self,
        subscriber: Subscriber,
        is_claimed: bool,
        partition: PartitionId,
        out: &mut Outgoing,
    ) -> bool {
        let Some((_, epoch)) = self.restored.take_if(|(member, _)| *member == subscriber.member)
        else {
            return false;
        };
        let owner = Owner { subscriber, epoch, revoked: !is_claimed };
        match is_claimed {
            true => self.owner = Some(owner),
            false => self.set_owner(owner, partition, out),
        }
        if is_claimed && !self.target.is_known() {
            self.target.subscriber = Some(subscriber);
        }
        true
    }

    /// Stops waiting for a restored owner that the controller does not want.
    pub fn pass_over_restored(&mut self) {
        let target = self.target;
        self.restored.take_if(|(member, _)| {
            *member != MemberId::NOBODY && target.is_known() && !target.is(*member)
        });
    }

    pub fn owner(&self) -> Option<Owner> {
        self.owner
    }

    /// Whether some member consumes the cursor.
    #[inline]
    pub fn is_attended(&self) -> bool {
        self.owner.is_some() || self.shared_epoch.is_some()
    }

    pub fn is_revoked(&self) -> bool {
        self.owner.is_some_and(|owner| owner.revoked)
    }

    /// Whether a member is the owner or the target.
    pub fn names(&self, member: MemberId) -> bool {
        self.target.is(member) || self.stored().is_some_and(|(owner, _)| owner == member)
    }

    pub fn epoch(&self) -> u64 {
        self.owner.map(|owner| owner.epoch).or(self.shared_epoch).unwrap_or(0)
    }

    /// Whether a member may settle what was delivered under `epoch`.
    #[inline]
    pub fn accepts(&self, member: MemberId, epoch: u64) -> bool {
        self.stored()
            .is_some_and(|owner| owner == (member, epoch) || owner == (MemberId::NOBODY, epoch))
    }

    /// Says whether a shared group has members.
    pub fn set_shared(&mut self, is_shared: bool, context: &mut CursorContext) {
        let epoch = self.shared_epoch.or(self.restored.map(|(_, epoch)| epoch));
        self.shared_epoch = is_shared.then(|| epoch.unwrap_or_else(|| context.next_id()));
    }

    /// Takes the cursor from a member that is gone, and so gets no notice.
    pub fn forget(&mut self, member: MemberId) {
        self.restored.take_if(|(owner, _)| *owner == member);
        self.target.subscriber.take_if(|subscriber| subscriber.member == member);
        if let Some(owner) = &mut self.owner {
            owner.revoked |= owner.subscriber.member == member;
        }
    }

    /// Tells an owner that is not the target to give the partition up, unless it has been told.
    pub fn revoke(&mut self, partition: PartitionId, out: &mut Outgoing) {
        let is_due = |owner: &Owner| !owner.revoked && !self.target.is(owner.subscriber.member);
        if let Some(owner) = self.owner.filter(is_due) {
            self.set_owner(Owner { revoked: true, ..owner }, partition, out);
        }
    }

    pub fn take_revoked(&mut self) -> Option<Subscriber> {
        Some(self.owner.take_if(|owner| owner.revoked)?.subscriber)
    }

    /// Makes the target the owner, if there is none, and returns it.
    pub fn assign(
        &mut self,
        partition: PartitionId,
        context: &mut CursorContext,
        out: &mut Outgoing,
    ) -> Option<Subscriber> {
        let subscriber =
            self.target.subscriber.filter(|_| self.owner.is_none() && self.restored.is_none())?;
        let owner = Owner { subscriber, epoch: context.next_id(), revoked: false };
        self.set_owner(owner, partition, out);
        Some(subscriber)
    }

    /// Sets the owner, and tells it that it has the partition or has to give it up.
    fn set_owner(&mut self, owner: Owner, partition: PartitionId, out: &mut Outgoing) {
        self.owner = Some(owner);
        let kind = if owner.revoked { NoticeKind::Revoke } else { NoticeKind::Assign };
        let (Subscriber { member, connection }, ownership_epoch) = (owner.subscriber, owner.epoch);
        let (membership_epoch, assignment_epoch) = self.target.epochs;
        let notice =
            Notice { member, kind, partition, ownership_epoch, membership_epoch, assignment_epoch };
        out.send(connection, ToConnection::Notice(notice));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ShardId;
    use crate::shard::fixtures::{PARTITION, subscriber, to_connections};

    #[test]
    fn a_partition_moves_only_after_its_owner_is_told_and_then_refuses_that_owners_acks() {
        let (mut ownership, mut out) = (CursorOwnership::default(), Outgoing::new(ShardId(0)));
        let mut context = CursorContext::new(0, false);
        for member in [1, 2, 2] {
            ownership.target = Target { subscriber: Some(subscriber(member)), epochs: (1, 1) };
            ownership.revoke(PARTITION, &mut out);
            ownership.assign(PARTITION, &mut context, &mut out);
            assert!(ownership.accepts(MemberId(1), 1) && !ownership.accepts(MemberId(2), 1));
        }
        assert_eq!(ownership.take_revoked(), Some(subscriber(1)));
        ownership.assign(PARTITION, &mut context, &mut out);
        assert!(ownership.accepts(MemberId(2), 2) && !ownership.accepts(MemberId(1), 1));
        let told = to_connections(out.drain()).map(|message| match message {
            ToConnection::Notice(notice) => (notice.member.0, notice.kind),
            other => panic!("{other:?} is no notice"),
        });
        assert_eq!(
            Vec::from_iter(told),
            [(1, NoticeKind::Assign), (1, NoticeKind::Revoke), (2, NoticeKind::Assign)]
        );
    }
}
