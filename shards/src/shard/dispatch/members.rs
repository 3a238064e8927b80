//! The members that own a shard's lanes: which they own, whose turn it is, and what they are told.

use std::collections::{BTreeSet, VecDeque};

use fnv::FnvHashMap;

use crate::mail::internal::Subscriber;
use crate::mail::{Next, Notice, NoticeKind, ToConnection};
use crate::model::{GroupId, MemberId, PartitionId};
use crate::shard::lane::{Lane, LaneContext, Owner};
use crate::shard::outgoing::Outgoing;
use crate::state::LaneKey;

/// A member is listed for as long as it owns a lane.
#[derive(Debug, Default)]
pub struct Members {
    members: FnvHashMap<MemberId, Member>,
}

#[derive(Debug)]
pub struct Member {
    subscriber: Subscriber,
    partitions: BTreeSet<PartitionId>,
    pub turns: Turns,
    /// Whether its connection knows that there is work.
    announced: bool,
    /// Whether its connection was promised a `Ready`.
    awaits_ready: bool,
}

/// The lanes of one group that have work, in the order of their turns.
#[derive(Debug)]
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

    pub fn lane(&self, partition: PartitionId) -> LaneKey {
        LaneKey { partition, group: self.group }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = LaneKey> {
        self.queue.iter().map(|partition| self.lane(*partition))
    }

    pub fn pop(&mut self) -> Option<LaneKey> {
        self.queue.pop_front().map(|partition| self.lane(partition))
    }

    pub fn give(&mut self, lane: LaneKey, first: bool) {
        match first {
            true => self.queue.push_front(lane.partition),
            false => self.queue.push_back(lane.partition),
        }
    }

    /// Gives a lane a turn if it has new work, and says whether it has.
    pub fn offer(&mut self, lane: &mut Lane, last_sequence: u64) -> bool {
        let waits = lane.status.loading || lane.status.blocked_until_ms.is_some();
        let arrived = !lane.status.queued && !waits && lane.has_work(last_sequence);
        if arrived {
            lane.status.queued = true;
            // What was just read is used first, before it can be evicted.
            self.give(lane.key, std::mem::take(&mut lane.status.loaded));
        }
        arrived
    }

    pub fn withdraw(&mut self, lane: &mut Lane) {
        if std::mem::take(&mut lane.status.queued) {
            self.queue.retain(|partition| *partition != lane.key.partition);
        }
    }
}

impl Members {
    pub fn get_mut(&mut self, member: MemberId) -> Option<&mut Member> {
        self.members.get_mut(&member)
    }

    /// Moves a lane towards the owner that the controller wants. The old owner is told first, and
    /// keeps the lane until its leases have ended.
    pub fn hand_over(&mut self, lane: &mut Lane, context: &mut LaneContext, out: &mut Outgoing) {
        if lane.owner.is_some_and(|owner| Some(owner.subscriber) != lane.target.subscriber) {
            revoke(lane, out);
        }
        if lane.owner.is_some_and(|owner| owner.revoked) && lane.leases.is_empty() {
            self.remove_owner(lane, out);
        }
        if let (None, Some(subscriber), false) =
            (lane.owner, lane.target.subscriber, lane.rules.shared)
        {
            let owner = Owner { subscriber, epoch: context.next_id(), revoked: false };
            lane.owner = Some(owner);
            let new = || Member::new(subscriber, lane.key.group);
            let member = self.members.entry(subscriber.member).or_insert_with(new);
            assert_eq!(member.turns.group, lane.key.group, "a member belongs to one group");
            member.partitions.insert(lane.key.partition);
            notify(lane, owner, NoticeKind::Assign, out);
        }
    }

    /// Takes a lane that is being closed from its owner, at once.
    pub fn close(&mut self, lane: &mut Lane, out: &mut Outgoing) {
        revoke(lane, out);
        self.remove_owner(lane, out);
    }

    fn remove_owner(&mut self, lane: &mut Lane, out: &mut Outgoing) {
        let Some(Owner { subscriber, .. }) = lane.owner.take() else { return };
        assert!(lane.leases.is_empty(), "a lane with no owner has nothing in flight");
        let member = self.members.get_mut(&subscriber.member).expect("an owner is listed");
        member.partitions.remove(&lane.key.partition);
        member.turns.withdraw(lane);
        // Its connection waits for a `Ready` after a read. If that read is for this lane, none would
        // come now, so send one.
        if member.awaits_ready {
            member.announce(out);
        }
        if member.partitions.is_empty() {
            self.members.remove(&subscriber.member);
        }
    }

    /// Gives a lane a turn if it has new work, and tells its owner's connection to lend credit.
    pub fn offer(&mut self, lane: &mut Lane, last_sequence: u64, out: &mut Outgoing) {
        let Some(owner) = lane.owner else { return };
        let member = self.members.get_mut(&owner.subscriber.member).expect("an owner is listed");
        let arrived = member.turns.offer(lane, last_sequence);
        let read_in_vain = member.awaits_ready && !lane.status.loading && !lane.status.queued;
        if !member.announced && (arrived || read_in_vain) {
            member.announce(out);
        }
    }
}

impl Member {
    fn new(subscriber: Subscriber, group: GroupId) -> Self {
        let (partitions, announced, awaits_ready) = Default::default();
        Self { subscriber, partitions, turns: Turns::new(group), announced, awaits_ready }
    }

    pub fn lanes(&self) -> impl Iterator<Item = LaneKey> {
        self.partitions.iter().map(|partition| self.turns.lane(*partition))
    }

    /// Remembers what its connection was told at the end of a loan.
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

/// Tells the owner to give the lane up, unless it has been told.
fn revoke(lane: &mut Lane, out: &mut Outgoing) {
    if let Some(owner) = lane.owner.filter(|owner| !owner.revoked) {
        lane.owner = Some(Owner { revoked: true, ..owner });
        notify(lane, owner, NoticeKind::Revoke, out);
    }
}

fn notify(lane: &Lane, owner: Owner, kind: NoticeKind, out: &mut Outgoing) {
    let (membership_epoch, assignment_epoch) = lane.target.epochs;
    let notice = Notice {
        member: owner.subscriber.member,
        kind,
        partition: lane.key.partition,
        ownership_epoch: owner.epoch,
        membership_epoch,
        assignment_epoch,
    };
    out.send(owner.subscriber.connection, ToConnection::Notice(notice));
}
