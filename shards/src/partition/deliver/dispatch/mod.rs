//! Hands a shard's messages to the members of its groups, and acts on their ACKs and NACKs.
//!
//! Each event only changes cursors and marks them as touched. [`Dispatcher::review`] then does the
//! follow-up work once for each cursor: credit, dead letters, hand-overs, timers and new work.

mod cursors;
mod dead_lettering;
mod granting;
mod held_budget;
mod late_deletes;
mod members;
mod pollers;
mod pool;
mod requests;
mod resuming;
mod resumption;
mod roster;
mod taking;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use fnv::FnvHashMap;
use mortarmq_storage::record::Batch;

use self::cursors::Cursors;
use self::dead_lettering::move_dead_letters;
use self::held_budget::HeldBudget;
use self::members::Assignees;
use self::pool::Pool;
use self::resumption::Resumption;
use self::roster::Roster;
use super::ack_state::AckState;
use super::cursor::{Cursor, CursorContext, Ended, ReadResult, Target};
use crate::memory::Use;
use crate::model::{ConnectionId, GroupId, LEADER_EPOCH_SHIFT, Now, PartitionId, Policy, TopicId};
use crate::partition::cache::{BatchCache, Read};
use crate::partition::publish::Proposal;
use crate::shard::{CursorKey, Leadership, Outgoing, ShardState};

#[derive(Default)]
pub struct Dispatcher {
    policy: Policy,
    cursors: Cursors,
    roster: Roster,
    /// The members that own cursors.
    members: Assignees,
    /// Every group that has members or pollers has one, which is unused unless the group is shared.
    pools: FnvHashMap<GroupId, Pool>,
    /// The pools in which each connection may be waiting to take.
    waiting: BTreeSet<(ConnectionId, GroupId)>,
    pub cache: BatchCache,
    held: HeldBudget,
    context: CursorContext,
    resumption: Resumption,
    /// Whether its node is the only one.
    pub is_alone: bool,
}

impl Dispatcher {
    pub fn new(policy: Policy, seed: u64) -> Self {
        Self {
            policy,
            context: CursorContext::new(seed, policy.e2e_latency_enabled),
            ..Self::default()
        }
    }

    /// Takes the time by the shard's own clock, which is `ahead_us` past the wall clock.
    pub fn set_time(&mut self, now: Now, ahead_us: i64) {
        (self.context.now, self.context.ahead_us) = (now, ahead_us);
    }

    pub fn cursor(&self, key: CursorKey) -> Option<&Cursor> {
        self.cursors.get(key)
    }

    pub fn e2e_samples(&mut self) -> Vec<(u64, u64)> {
        self.context.e2e.as_mut().map(|e2e| e2e.samples(self.context.now.ms())).unwrap_or_default()
    }

    /// Tells `renew` what it holds for each use, and keeps to the allowance that it answers with.
    pub fn draw_on(&mut self, mut renew: impl FnMut(Use, u64) -> u64) {
        let Self { cache, held, cursors, context, .. } = self;
        cache.tail.set_budget(renew(Use::Tail, cache.tail.bytes()), self.policy.memory_max_bytes);
        let bytes = renew(Use::ReadAhead, cache.read_ahead_bytes());
        cache.set_budget(bytes, cursors.iter_mut(), context.now.ms());
        held.set_budget(renew(Use::Held, held.bytes()));
    }
}

/// Reviews, and what they add to the log.
impl Dispatcher {
    /// Does the follow-up work for the cursors that have changed since the last review. Those of a
    /// topic that `is_unsettled` are left for a later one.
    pub fn review(
        &mut self,
        state: &ShardState,
        leadership: &Leadership,
        is_unsettled: impl Fn(TopicId) -> bool,
        proposal: &mut Proposal,
        out: &mut Outgoing,
    ) {
        assert_eq!(self.context.durable, leadership.is_serving(), "cursors follow the leadership");
        // One member's credit goes back in one message, however many of its cursors have some.
        let mut ended: Option<Ended> = None;
        for _ in 0..self.cursors.touched_count() {
            let waits = |key: CursorKey| is_unsettled(key.partition.topic());
            let Some(cursor) = self.cursors.next_touched(waits) else { continue };
            let key = cursor.key;
            for credit in cursor.drain_ended(false) {
                match &mut ended {
                    Some(sum) if sum.holder == credit.holder => {
                        sum.count += credit.count;
                        sum.value_bytes += credit.value_bytes;
                    }
                    other => self.roster.return_credit(other.replace(credit), out),
                }
            }
            if cursor.next_dead_letter().is_some() && leadership.commit_error().is_none() {
                move_dead_letters(cursor, &mut self.cache, &mut self.context, state, proposal);
            }
            self.members.hand_over(cursor, &mut self.context, out);
            self.requeue(key, state, out);
        }
        self.balance_held(state, out);
        self.roster.return_credit(ended, out);
        if leadership.is_serving() {
            proposal.record(self.context.records.drain(..));
        } else {
            // ACKs that were refused must not commit, or a key's later message could be settled
            // before its earlier one.
            self.cursors.drain_acks().for_each(drop);
            self.context.records.clear();
        }
    }

    fn requeue(&mut self, key: CursorKey, state: &ShardState, out: &mut Outgoing) {
        let Some(cursor) = self.cursors.reviewed(key) else { return };
        let pool = self.pools.get_mut(&key.group).filter(|_| cursor.rules().is_shared());
        if pool.is_some() {
            cursor.ownership.set_shared(true, &mut self.context);
        }
        self.held.account(cursor);
        self.cache.tidy(cursor);
        let last = state.last_of(key.partition).unwrap_or(0);
        let Some(pool) = pool else { return self.members.offer(cursor, last, out) };
        if !cursor.read_ahead.is_loading() && (!cursor.has_turn() || cursor.read_ahead.is_fresh) {
            pool.wake_loaders(&self.roster, out);
        }
        pool.turns.offer(cursor, last);
        pool.call(&self.cursors, state, &self.roster, out);
    }

    /// Takes memory from the ordered cursors that have too much, and wakes those that now have
    /// room.
    fn balance_held(&mut self, state: &ShardState, out: &mut Outgoing) {
        for key in self.held.take_oversized() {
            if !self.cursors.get_mut(key).is_some_and(|cursor| self.held.shrink(cursor)) {
                break;
            }
            self.requeue(key, state, out);
        }
        let mut room_bytes = self.held.common_room_bytes();
        while let Some(key) = self.held.poll_resumable(&mut room_bytes) {
            self.requeue(key, state, out);
        }
    }

    /// Whether [`Dispatcher::collect`] has anything to add.
    pub fn has_records(&self) -> bool {
        self.cursors.has_acks() || self.context.leases_are_due || !self.context.records.is_empty()
    }

    /// Adds all that cursors have decided to the proposal. ACKs wait for this, so that they merge.
    pub fn collect(&mut self, proposal: &mut Proposal) {
        proposal.record(self.context.records.drain(..).chain(self.cursors.drain_acks()));
        if self.context.durable {
            proposal.record(self.cursors.drain_lease_changes());
        }
        self.context.leases_are_due = false;
    }

    /// Whether half of the leader epoch's delivery ids are used.
    pub fn needs_new_leader_epoch(&self) -> bool {
        self.context.last_id >> (LEADER_EPOCH_SHIFT - 1) & 1 == 1
    }
}

/// Following the log and the leadership.
impl Dispatcher {
    /// Wakes the cursors of a batch's partition, and caches it if any has a member or it is
    /// `followed`.
    pub fn batch_committed(&mut self, batch: Batch, readable: bool, followed: bool) {
        let (id, mut consumed) = (PartitionId(batch.header.stream.0), followed);
        self.cursors.touch_in(id, |cursor| {
            let is_attended = cursor.ownership.is_attended();
            consumed |= is_attended;
            // In a shared group, more messages may be work for more members.
            is_attended && (!cursor.has_turn() || cursor.rules().is_shared())
        });
        if consumed && readable {
            self.cache.tail.insert(id, batch);
        }
    }

    /// Ends the entry that is being applied. `is_fetched` says whether Kafka's readers have passed a
    /// message.
    pub fn seal(
        &mut self,
        payload_bytes: usize,
        state: &ShardState,
        is_fetched: impl Fn(PartitionId, u64) -> bool,
    ) {
        self.cache.tail.seal(payload_bytes, |id, last| {
            state.partitions.get(&id).is_none_or(|partition| last <= partition.ack_floor)
                || (!self.cursors.has_any_in(id) && is_fetched(id, last))
        });
    }

    /// A cursor's replicated ack state has settled more, which may free some of its keys.
    pub fn settling_committed(&mut self, key: CursorKey, state: &ShardState) {
        if let Some(committed) = state.ack_state(key)
            && let Some(cursor) = self.cursors.touch_if(key, Cursor::is_settling)
        {
            cursor.free_keys(committed);
        }
    }

    /// Takes messages out of a cursor, because a committed entry has settled them, not the cursor
    /// itself.
    pub fn withdraw(&mut self, key: CursorKey, first: u64, last: u64) {
        if let Some(cursor) = self.cursors.touch(key) {
            cursor.withdraw(first, last);
        }
    }

    /// The same for every cursor of a partition, but that of one group.
    pub fn withdraw_from_all(
        &mut self,
        partition: PartitionId,
        except: Option<GroupId>,
        first: u64,
        last: u64,
    ) {
        self.cursors.touch_in(partition, |cursor| {
            let is_concerned = Some(cursor.key.group) != except;
            if is_concerned {
                cursor.withdraw(first, last);
            }
            is_concerned
        });
    }

    pub fn leader_epoch_committed(&mut self, leader_epoch: u64) {
        self.context.last_id = self.context.last_id.max(leader_epoch << LEADER_EPOCH_SHIFT);
    }

    /// Moves on to the last quarter of the epoch's delivery ids, which its leader never reaches.
    /// That leader may still run, and would take an ACK of a stand-in's delivery for one of its own.
    pub fn skip_leaders_ids(&mut self) {
        self.context.last_id |= 0b11 << (LEADER_EPOCH_SHIFT - 2);
    }

    /// The shard can commit from now on, so what cursors did meanwhile is thrown away.
    pub fn start_serving(&mut self, state: &ShardState, out: &mut Outgoing) {
        self.context.durable = true;
        // Leases must end, and dead letters move, even if their group has no member.
        let mut keys = self.cursors.keys();
        for (&partition, known) in &state.partitions {
            let has_work = |ack_state: &AckState| {
                ack_state.owner.is_some()
                    || !ack_state.leases.is_empty()
                    || ack_state.tries.values().any(|tries| tries.dead_letter.is_some())
            };
            let groups = known.groups.iter().filter(|(_, ack_state)| has_work(ack_state));
            keys.extend(groups.map(|(&group, _)| CursorKey { partition, group }));
        }
        for key in keys {
            let (target, retries) = self.close(key, out).unwrap_or_default();
            if let Some(cursor) = self.open_with(key, true, state) {
                (cursor.ownership.target, cursor.retries) = (target, retries);
            }
        }
    }

    pub fn step_down(&mut self, out: &mut Outgoing) {
        let groups: BTreeSet<_> = self.pools.keys().copied().collect();
        groups.into_iter().for_each(|group| self.close_queue(group, out));
        self.cursors.iter_mut().for_each(|cursor| cursor.retries = 0);
        (self.context.durable, self.context.leases_are_due) = (false, false);
        self.give_up_awaited(u64::MAX);
        self.context.records.clear();
    }

    /// Another node delivers the shard's messages.
    pub fn stop_delivering(&mut self, out: &mut Outgoing) {
        self.roster.ids(|_| true).into_iter().for_each(|member| self.detach(member, false));
        self.cursors.keys().into_iter().for_each(|key| _ = self.close(key, out));
        self.cache.tail.clear();
    }

    /// The state is a checkpoint's or a snapshot's now.
    pub fn state_replaced(&mut self, state: &ShardState, out: &mut Outgoing) {
        self.cache.tail.clear();
        self.cursors.keys().into_iter().for_each(|key| self.rebuild(key, state, out));
    }

    pub fn rules_changed(&mut self, group: GroupId, state: &ShardState, out: &mut Outgoing) {
        let Some(known) = state.groups.get(&group) else { return };
        let rules = self.policy.rules(known.rules);
        let mut changes_mode = false;
        for partition in state.partitions_of(known.topic) {
            let key = CursorKey { partition, group };
            if self.cursors.touch(key).is_some_and(|cursor| !cursor.set_rules(rules)) {
                self.rebuild(key, state, out);
                changes_mode = true;
            }
        }
        if changes_mode && let Some(pool) = self.pools.get_mut(&group) {
            pool.reset();
        }
        if let Some(pollers) = self.pollers(group) {
            pollers.call(u64::MAX, group, out);
        }
    }

    /// Starts a cursor afresh from its replicated ack state. Its member stays, under a new epoch.
    pub fn rebuild(&mut self, key: CursorKey, state: &ShardState, out: &mut Outgoing) {
        if let Some((target, retries)) = self.close(key, out) {
            if let Some(cursor) = self.open(key, state) {
                (cursor.ownership.target, cursor.retries) = (target, retries);
            }
        } else if let Some(pool) = self.pools.get_mut(&key.group)
            && !pool.cursors.contains(&key)
        {
            // A dead-letter topic has grown. A member that leaves is taken only out of these.
            pool.cursors.push(key);
            self.open(key, state);
        }
        if !state.is_shared_group(key.group) {
            self.close_queue(key.group, out);
        }
    }

    /// Touches a cursor, and first makes it if the state has its ack state.
    fn open(&mut self, key: CursorKey, state: &ShardState) -> Option<&mut Cursor> {
        self.open_with(key, false, state)
    }

    /// The same. `with_members`, a new cursor takes over the leases that members had.
    fn open_with(
        &mut self,
        key: CursorKey,
        with_members: bool,
        state: &ShardState,
    ) -> Option<&mut Cursor> {
        if self.cursors.get(key).is_none() {
            let ack_state = state.ack_state(key)?;
            let rules = self.policy.rules(state.groups.get(&key.group)?.rules);
            self.cursors.insert(Cursor::new(key, ack_state.clone(), rules));
            self.leader_epoch_committed(state.leader_epoch);
            self.restore_leases(key, with_members);
        }
        self.cursors.touch(key)
    }

    /// Returns what a cursor that replaces it takes over: its target, and its count of retries.
    fn close(&mut self, key: CursorKey, out: &mut Outgoing) -> Option<(Target, u64)> {
        let mut cursor = self.cursors.remove(key)?;
        self.roster.return_credit(cursor.drain_ended(true), out);
        let target = self.members.close(&mut cursor, out);
        if let Some(pool) = self.pools.get_mut(&key.group).filter(|_| cursor.rules().is_shared()) {
            pool.turns.withdraw(&mut cursor);
            pool.wake_loaders(&self.roster, out);
        }
        self.cache.release(u64::MAX, &mut cursor);
        self.held.forget(key);
        Some((target, cursor.retries))
    }

    /// The next read for a cursor that is behind, if there is room for it.
    pub fn poll_read(&mut self) -> Option<Read> {
        self.cache.poll_read(self.cursors.iter_mut(), self.context.now.ms())
    }

    /// Where each cursor of a group that has a member will read next.
    pub fn next_reads(&mut self, group: GroupId) -> impl Iterator<Item = (PartitionId, u64)> {
        let is_wanted = move |it: &&mut Cursor| it.key.group == group && it.ownership.is_attended();
        self.cursors.iter_mut().filter(is_wanted).map(|cursor| {
            (cursor.key.partition, cursor.prefetch().unwrap_or_else(|| cursor.next_sequence()))
        })
    }

    pub fn loaded(&mut self, key: CursorKey, from: u64, result: ReadResult) {
        self.cache.loaded(self.cursors.touch(key), from, result, self.context.now.ms());
    }
}
