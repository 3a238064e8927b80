//! Who owns which lane: assignments, hand-overs, and members that go away.

use super::lending::Member;
use super::review::credit;
use super::{ERA_SHIFT, Leadership, Shard};
use crate::mail::internal::{Assignment, FromShard};
use crate::mail::{Notice, NoticeKind, ToConnection};
use crate::model::{GroupId, MemberId, PartitionId, Role};
use crate::shard::lane::{Lane, Owner};
use crate::state::LaneKey;

impl Shard {
    pub(super) fn assign(&mut self, assignment: Assignment) {
        let Assignment { ticket, group, epochs, subscribers } = assignment;
        for (partition, subscriber) in subscribers
            .into_iter()
            .filter(|_| self.health.role != Role::Follower)
            .collect::<Vec<_>>()
        {
            let key = LaneKey { partition, group };
            if let Some(lane) = self.open_lane(key) {
                lane.target = (subscriber, epochs);
                self.touch(key);
            }
        }
        self.review_lanes();
        self.tell(FromShard::Assigned(ticket));
    }

    fn open_lane(&mut self, key: LaneKey) -> Option<&mut Lane> {
        if !self.lanes.contains_key(&key) {
            let ledger = self.state.partitions.get(&key.partition)?.groups.get(&key.group)?;
            let rules = self.policy.rules(self.state.groups.get(&key.group)?.rules);
            self.lanes.insert(key, Lane::new(key, ledger.clone(), rules));
            self.context.last_id = self.context.last_id.max(self.state.era << ERA_SHIFT);
        }
        self.lanes.get_mut(&key)
    }

    /// Dead letters must move even if their group has no member.
    pub(super) fn open_doomed_lanes(&mut self) {
        let ledgers = self.state.partitions.iter().flat_map(|(&partition, state)| {
            state.groups.iter().map(move |(&group, ledger)| (LaneKey { partition, group }, ledger))
        });
        let dead_letter = ledgers
            .filter(|(_, ledger)| ledger.tries.values().any(|tries| tries.dead_letter.is_some()));
        for key in dead_letter.map(|(key, _)| key).collect::<Vec<_>>() {
            self.open_lane(key);
            self.touch(key);
        }
    }

    /// Starts lanes afresh from the replicated ledgers. Their members stay, under new epochs.
    pub(super) fn rebuild_lanes(&mut self, which: impl Fn(&LaneKey) -> bool) {
        let mut keys: Vec<_> = self.lanes.keys().copied().filter(which).collect();
        keys.sort_unstable();
        keys.into_iter().for_each(|key| self.rebuild_lane(key));
    }

    pub(super) fn rebuild_lane(&mut self, key: LaneKey) {
        let Some(old) = self.close_lane(key) else { return };
        if let Some(lane) = self.open_lane(key) {
            (lane.target, lane.retries) = (old.target, old.retries);
            self.touch(key);
        }
    }

    /// A follower delivers nothing.
    pub(super) fn drop_lanes(&mut self) {
        for member in self.members.keys().copied().collect::<Vec<_>>() {
            self.detach(member, false);
        }
        self.lanes.values_mut().for_each(|lane| lane.target.0 = None);
        // While its own entries may still commit, the lanes know more than the ledgers do.
        if self.leadership == Leadership::None {
            self.lanes
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|key| drop(self.close_lane(key)));
            self.tail = Default::default();
        }
    }

    pub(super) fn adopt_rules(&mut self, group: GroupId) {
        let Some(known) = self.state.groups.get(&group).cloned() else { return };
        let rules = self.policy.rules(known.rules);
        if self
            .lanes
            .values()
            .any(|lane| lane.key.group == group && lane.rules.ordered != rules.ordered)
        {
            self.rebuild_lanes(|key| key.group == group);
        }
        for partition in self.state.partitions_of(known.topic) {
            let key = LaneKey { partition, group };
            self.lanes.entry(key).and_modify(|lane| lane.rules = rules);
            self.touch(key);
        }
    }

    fn close_lane(&mut self, key: LaneKey) -> Option<Lane> {
        let mut lane = self.lanes.remove(&key)?;
        lane.leases.end_if(|_| true);
        self.return_credit(&mut lane);
        if let Some(owner) = lane.owner.filter(|owner| !owner.revoked) {
            self.notify(&lane, owner, NoticeKind::Revoke);
        }
        self.unseat(&mut lane);
        self.loading.bytes -= lane.status.counted_bytes;
        self.holding.forget(&mut lane);
        lane.status.armed_ms.map(|armed_ms| self.timers.remove(&(armed_ms, key)));
        Some(lane)
    }

    fn return_credit(&mut self, lane: &mut Lane) {
        self.outbox.extend(lane.take_ended().map(credit));
    }

    /// Moves a lane one step towards its target, if it is not there.
    pub(super) fn hand_over(&mut self, key: LaneKey) {
        let Some(mut lane) = self.lanes.remove(&key) else { return };
        if let Some(owner) = lane
            .owner
            .as_mut()
            .filter(|owner| !owner.revoked && Some(owner.subscriber) != lane.target.0)
        {
            owner.revoked = true;
            let owner = *owner;
            self.notify(&lane, owner, NoticeKind::Revoke);
        }
        if lane.owner.is_some_and(|owner| owner.revoked) && lane.leases.is_empty() {
            self.return_credit(&mut lane);
            self.unseat(&mut lane);
        }
        if let (None, Some(subscriber)) = (lane.owner, lane.target.0) {
            let owner = Owner { subscriber, epoch: self.context.next_id(), revoked: false };
            lane.owner = Some(owner);
            self.members
                .entry(subscriber.member)
                .or_insert_with(|| Member::new(subscriber, key.group))
                .lanes
                .insert(key.partition);
            self.notify(&lane, owner, NoticeKind::Assign);
        }
        self.lanes.insert(key, lane);
    }

    fn unseat(&mut self, lane: &mut Lane) {
        let Some(owner) = lane.owner.take() else { return };
        let Some(member) = self.members.get_mut(&owner.subscriber.member) else { return };
        member.lanes.remove(&lane.key.partition);
        if std::mem::take(&mut lane.status.queued) {
            member.queue.retain(|partition| *partition != lane.key.partition);
        }
        // The read that it waits for may be this lane's, which would tell it nothing any more.
        if member.awaits_ready {
            self.outbox.push(member.announce(self.id));
        }
        if member.lanes.is_empty() {
            self.members.remove(&owner.subscriber.member);
        }
    }

    fn notify(&mut self, lane: &Lane, owner: Owner, kind: NoticeKind) {
        let (membership_epoch, assignment_epoch) = lane.target.1;
        let notice = Notice {
            member: owner.subscriber.member,
            kind,
            partition: lane.key.partition,
            ownership_epoch: owner.epoch,
            membership_epoch,
            assignment_epoch,
        };
        self.send(owner.subscriber.connection, ToConnection::Notice(notice));
    }

    pub(super) fn yield_lane(&mut self, member: MemberId, partition: PartitionId, epoch: u64) {
        let Some(&Member { group, .. }) = self.members.get(&member) else { return };
        let key = LaneKey { partition, group };
        if let Some(lane) = self.lanes.get_mut(&key)
            && lane.owner.is_some_and(|owner| owner.revoked && owner.epoch == epoch)
        {
            lane.recall(false, &mut self.context);
            self.touch(key);
        }
    }

    pub(super) fn detach(&mut self, member: MemberId, lost: bool) {
        let Some(gone) = self.members.get(&member) else { return };
        let group = gone.group;
        for partition in gone.lanes.clone() {
            let key = LaneKey { partition, group };
            let Some(lane) = self.lanes.get_mut(&key) else { continue };
            lane.recall(lost, &mut self.context);
            lane.target.0.take_if(|subscriber| subscriber.member == member);
            lane.owner.iter_mut().for_each(|owner| owner.revoked = true);
            self.touch(key);
        }
    }
}
