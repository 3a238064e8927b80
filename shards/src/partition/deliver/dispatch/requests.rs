//! What the dispatcher does for members: joining, credit grants, ACKs, NACKs and leaving.

use std::collections::BTreeSet;

use super::pool::Pool;
use super::{Dispatcher, granting};
use crate::messages::{Assignment, Disconnect, Subscriber, ToConnection};
use crate::model::{
    ConnectionId, GroupId, LEADER_EPOCH_SHIFT, MemberId, PartitionId, RequestError,
};
use crate::partition::deliver::cursor::{Cursor, Round, Target};
use crate::partition::deliver::messages::{CreditGrant, Next};
use crate::partition::publish::{AckKind, Disposition};
use crate::shard::{CursorKey, Outgoing, ShardState};

impl Dispatcher {
    /// Takes the members and the owners that the controller wants.
    pub fn assign(&mut self, assignment: Assignment, state: &ShardState, out: &mut Outgoing) {
        let Assignment { group, epochs, subscribers, joined, left, .. } = assignment;
        let owners = subscribers.iter().filter_map(|(_, owner)| *owner);
        joined.into_iter().chain(owners).for_each(|subscriber| self.join(subscriber, group, state));
        for (partition, subscriber) in subscribers {
            if let Some(cursor) = self.open(CursorKey { partition, group }, state) {
                cursor.ownership.target = Target { subscriber, epochs };
            }
        }
        if let Some(member) = left {
            self.resumption.dismiss(|awaited| awaited == member, self.context.now.ms());
            self.dismiss(member);
        }
        self.call(group, state, out);
    }

    /// The controller no longer has a member.
    fn dismiss(&mut self, member: MemberId) {
        let Some(listed) = self.roster.get(member) else { return };
        if !listed.has_granted && !self.resumption.awaits(member) {
            self.detach(member, false);
        } else if let Some(pool) = self.pools.get_mut(&listed.group) {
            // Its last ACKs and NACKs may still be on their way, followed by its `Detach`.
            pool.stop_calling(member);
        }
    }

    /// Dismisses every member that is not in the controller's list.
    pub fn retain_members(
        &mut self,
        members: &BTreeSet<MemberId>,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        self.resumption.dismiss(|member| !members.contains(&member), self.context.now.ms());
        for member in self.roster.ids(|_| true) {
            if !members.contains(&member) {
                self.dismiss(member);
            }
        }
        self.call_all(state, out);
    }

    /// Gives back what was delivered over a session that has ended, and forgets who waited there.
    pub fn handle_disconnect(
        &mut self,
        disconnect: Disconnect,
        state: &ShardState,
        out: &mut Outgoing,
    ) {
        for member in
            self.roster.ids(|listed| listed.has_granted && disconnect.covers(listed.connection))
        {
            self.detach(member, false);
        }
        let pollers = self.waiting.iter().filter(|(connection, _)| disconnect.covers(*connection));
        for (connection, _) in pollers.copied().collect::<Vec<_>>() {
            self.stop_waiting(connection, state, out);
        }
        self.call_all(state, out);
    }

    fn call_all(&mut self, state: &ShardState, out: &mut Outgoing) {
        self.pools.values_mut().for_each(|pool| pool.call(&self.cursors, state, &self.roster, out));
    }

    /// A member that is listed may have been dismissed, by a leader of the catalog that was out of
    /// date. So it is called again too.
    pub(super) fn join(&mut self, subscriber: Subscriber, group: GroupId, state: &ShardState) {
        if state.groups.contains_key(&group) {
            self.roster.add(subscriber, group);
            self.attend(group, state).join(subscriber.member);
        }
    }

    /// The pool of a group that exists. A new one has its cursors opened.
    pub(super) fn attend(&mut self, group: GroupId, state: &ShardState) -> &mut Pool {
        if !self.pools.contains_key(&group) {
            let pool = Pool::new(group, state);
            pool.cursors.iter().for_each(|key| _ = self.open(*key, state));
            self.pools.insert(group, pool);
        }
        self.pools.get_mut(&group).expect("it is there now")
    }

    /// Removes a group's pool, if nobody is left in it.
    pub(super) fn leave_if_unattended(&mut self, group: GroupId) {
        if self.pools[&group].is_empty()
            && let Some(pool) = self.pools.remove(&group)
        {
            let is_shared =
                |cursor: &Cursor| cursor.ownership.is_attended() && cursor.rules().is_shared();
            for key in pool.cursors {
                if let Some(cursor) = self.cursors.touch_if(key, is_shared) {
                    cursor.ownership.set_shared(false, &mut self.context);
                    cursor.end_turn();
                }
            }
        }
    }

    /// Spends a credit grant, and returns the deliveries.
    pub fn grant_credit(
        &mut self,
        credit_grant: CreditGrant,
        state: &ShardState,
        out: &mut Outgoing,
    ) -> ToConnection {
        let (member, mut round) = (credit_grant.member, Round::new(credit_grant));
        // One that has yet to resume grants credit again when it has.
        let is_awaited = self.resumption.awaits(member);
        let group = self.roster.get_mut(member).filter(|_| !is_awaited).map(|listed| {
            // Its credit goes back over the session that it came by.
            (listed.has_granted, listed.connection) = (true, credit_grant.connection);
            listed.group
        });
        let Self { cursors, members, pools, cache, held, context, .. } = self;
        let mut next = Next::Idle;
        if let Some(group) = group.filter(|group| state.is_shared_group(*group))
            && let Some(pool) = pools.get_mut(&group)
        {
            pool.answered(member);
            round.credit_grant.count = round.credit_grant.count.min(pool.share(cursors, state));
            next = self.spend_shared(group, &mut round, state);
            self.pools.entry(group).and_modify(|pool| pool.told(member, next));
            self.call(group, state, out);
        } else if let Some(owner) = members.get_mut(member).filter(|_| !is_awaited) {
            next =
                granting::spend(&mut round, &mut owner.turns, cursors, cache, held, context, state);
            if next == Next::Idle && cache.is_reading() && cursors.any_loads(&owner.cursors) {
                next = Next::Loading;
            }
            owner.told = next;
        }
        let (shard, Round { runs, alone, .. }) = (out.shard(), round);
        ToConnection::Delivered { member, shard, runs, alone, next }
    }

    pub(super) fn spend_shared(
        &mut self,
        group: GroupId,
        round: &mut Round,
        state: &ShardState,
    ) -> Next {
        let Self { cursors, pools, cache, held, context, .. } = self;
        let pool = pools.get_mut(&group).expect("the group is attended");
        match granting::spend(round, &mut pool.turns, cursors, cache, held, context, state) {
            Next::Idle if cache.is_reading() && cursors.any_loads(&pool.cursors) => Next::Loading,
            next => next,
        }
    }

    /// A member that was called cannot grant credit now.
    pub fn pass(&mut self, member: MemberId, state: &ShardState, out: &mut Outgoing) {
        if let Some(pool) = self.group_of(member).and_then(|group| self.pools.get_mut(&group)) {
            pool.answered(member);
            pool.call(&self.cursors, state, &self.roster, out);
        }
    }

    pub(super) fn call(&mut self, group: GroupId, state: &ShardState, out: &mut Outgoing) {
        if let Some(pool) = self.pools.get_mut(&group) {
            pool.call(&self.cursors, state, &self.roster, out);
        }
    }

    /// Acts on an ACK or a NACK. If nothing can be committed, it still ends the delivery, and the
    /// member gets the `error`.
    #[inline]
    pub fn settle(
        &mut self,
        disposition: &Disposition,
        detail: Option<&[u8]>,
        error: Option<RequestError>,
        state: &ShardState,
    ) -> Result<(), RequestError> {
        if disposition.member == MemberId::NOBODY {
            return error.map_or_else(|| self.settle_hidden(disposition, state), Err);
        }
        let key = CursorKey { partition: disposition.partition, group: disposition.group };
        let cursor = self.cursors.touch(key).ok_or(error.unwrap_or(RequestError::StaleOwner))?;
        // Until a member has resumed, its leases from before this delivery's leader may be of messages
        // that never reached it. They go back, so the ACK has not done all that was asked.
        let epoch = disposition.delivery_id >> LEADER_EPOCH_SHIFT;
        let is_partial = disposition.ack_kind == AckKind::Ack { cumulative: true }
            && self.resumption.awaits(disposition.member)
            && cursor.recall_through(
                disposition.member,
                epoch.saturating_sub(1),
                &mut self.context,
            );
        let error = error.or(is_partial.then_some(RequestError::ReadOnly));
        cursor.handle_disposition(disposition, &mut self.context)?;
        if let Some(detail) = detail {
            cursor.explain(disposition.sequence, detail, &mut self.context);
        }
        error.map_or(Ok(()), Err)
    }

    /// A member gives back what it holds of a partition that is being taken from it.
    pub fn give_back(&mut self, member: MemberId, partition: PartitionId, epoch: u64) {
        let Some(group) = self.group_of(member) else { return };
        let key = CursorKey { partition, group };
        let is_revoked =
            |cursor: &Cursor| cursor.ownership.is_revoked() && cursor.ownership.epoch() == epoch;
        if let Some(cursor) = self.cursors.touch_if(key, is_revoked) {
            cursor.recall(member, false, &mut self.context);
        }
    }

    /// A member is gone. If its connection was `lost`, that spends an attempt.
    pub fn detach(&mut self, member: MemberId, lost: bool) {
        self.stop_awaiting(member, lost);
        let Some(group) = self.roster.remove(member).map(|listed| listed.group) else { return };
        let pool = self.pools.get_mut(&group).expect("a member's group has a pool");
        pool.leave(member);
        let concerns =
            |cursor: &Cursor| cursor.rules().is_shared() || cursor.ownership.names(member);
        for &key in &pool.cursors {
            let Some(cursor) = self.cursors.touch_if(key, concerns) else { continue };
            cursor.recall(member, lost, &mut self.context);
            cursor.ownership.forget(member);
        }
        self.leave_if_unattended(group);
    }

    pub fn set_unread(&mut self, member: MemberId, stopped: bool) {
        if let Some(member) = self.roster.get_mut(member) {
            member.set_unread(stopped, self.context.now.ms());
        }
    }

    /// Ends the leases that are over, and readies the retries that are due. A lease costs no
    /// attempt if the broker is to blame: if it has not read the connection, or `is_paused` says
    /// so.
    pub fn expire(&mut self, is_paused: impl Fn(ConnectionId) -> bool) {
        let now_ms = self.context.now.ms();
        self.give_up_awaited(now_ms);
        while let Some(cursor) = self.cursors.poll_due(now_ms) {
            let is_excused = |holder| {
                self.roster
                    .get(holder)
                    .is_some_and(|listed| listed.is_unread(now_ms) || is_paused(listed.connection))
            };
            cursor.expire(is_excused, &mut self.context);
        }
    }

    /// When [`Dispatcher::expire`] next has something to do.
    pub fn due_ms(&self) -> Option<u64> {
        self.cursors.due_ms().into_iter().chain(self.resumption.due_ms()).min()
    }

    pub fn connection_of(&self, member: MemberId) -> Option<ConnectionId> {
        self.roster.get(member).map(|listed| listed.connection)
    }

    pub fn group_of(&self, member: MemberId) -> Option<GroupId> {
        self.roster.get(member).map(|listed| listed.group)
    }
}
