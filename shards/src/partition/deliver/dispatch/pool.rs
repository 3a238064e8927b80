//! The members of one group, as they take turns while the group is shared.
//!
//! A shard does not know who has credit. So it calls idle members, no more than it has messages
//! for, and each either grants credit or passes. One that has passed, or was told of more work,
//! grants credit again by itself when it can, and is not called until one of its grants has found
//! nothing.

use std::collections::{BTreeSet, VecDeque};

use super::cursors::Cursors;
use super::members::Turns;
use super::pollers::Pollers;
use super::roster::Roster;
use crate::messages::ToConnection;
use crate::model::{GroupId, MemberId};
use crate::partition::deliver::messages::Next;
use crate::shard::{CursorKey, Outgoing, ShardState};

/// Only so many cursors are asked what they have, which is enough to share it out.
const CURSORS_ASKED: usize = 16;

#[derive(Debug, Default)]
pub struct Pool {
    group: GroupId,
    /// One for each of the group's partitions on this shard.
    pub cursors: Vec<CursorKey>,
    pub turns: Turns,
    members: BTreeSet<MemberId>,
    /// Those that wait to be called, in the order of their turns.
    queue: VecDeque<MemberId>,
    /// The same, as a set.
    idle: BTreeSet<MemberId>,
    /// Those that have been called, and have yet to grant credit or pass.
    called: BTreeSet<MemberId>,
    /// Those that were promised a `Ready` once a read has ended.
    loaders: Vec<MemberId>,
    /// It has these once it has been used as a queue.
    pub pollers: Option<Pollers>,
}

impl Pool {
    pub fn new(group: GroupId, state: &ShardState) -> Self {
        let partitions = state.partitions_of(state.groups[&group].topic).into_iter();
        let cursors = partitions.map(|partition| CursorKey { partition, group }).collect();
        Self { group, cursors, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.pollers.is_none()
    }

    pub fn join(&mut self, member: MemberId) {
        self.members.insert(member);
        self.rest(member);
    }

    pub fn leave(&mut self, member: MemberId) {
        self.members.remove(&member);
        self.stop_calling(member);
    }

    /// The member is leaving, though it may still hold leases.
    pub fn stop_calling(&mut self, member: MemberId) {
        self.called.remove(&member);
        if self.idle.remove(&member) {
            self.queue.retain(|other| *other != member);
        }
    }

    /// A member has granted credit or passed.
    pub fn answered(&mut self, member: MemberId) {
        self.called.remove(&member);
    }

    /// Remembers what a member was told at the end of a credit grant.
    pub fn told(&mut self, member: MemberId, next: Next) {
        match next {
            Next::Idle => self.rest(member),
            Next::Loading => self.loaders.push(member),
            Next::More | Next::Wants(_) | Next::Alone => {}
        }
    }

    fn rest(&mut self, member: MemberId) {
        if self.idle.insert(member) {
            self.queue.push_back(member);
        }
    }

    /// Every member waits to be called, as after a change of the group's mode.
    pub fn reset(&mut self) {
        (self.called, self.loaders) = Default::default();
        self.members.clone().into_iter().for_each(|member| self.rest(member));
    }

    /// A cursor reads nothing now, so those that waited for a read may grant credit again.
    pub fn wake_loaders(&mut self, roster: &Roster, out: &mut Outgoing) {
        if let Some(pollers) = &mut self.pollers {
            pollers.wake_loaders(self.group, out);
        }
        for member in self.loaders.drain(..) {
            roster.send(member, ToConnection::Ready { member, shard: out.shard() }, out);
        }
    }

    /// About how many messages could be delivered now.
    fn offered(&self, cursors: &Cursors, state: &ShardState) -> u64 {
        let offered =
            |key: &CursorKey| Some(cursors.get(*key)?.offered(state.last_of(key.partition)?));
        let turns = &self.turns.0;
        let asked = turns.iter().take(CURSORS_ASKED).map(|key| offered(key).unwrap_or(0).max(1));
        asked.sum::<u64>() * turns.len().div_ceil(CURSORS_ASKED) as u64
    }

    /// The most that one credit grant may take, so that the other members that were called get some
    /// too.
    pub fn share(&self, cursors: &Cursors, state: &ShardState) -> u32 {
        if self.called.is_empty() {
            return u32::MAX;
        }
        let takers = self.called.len() as u64 + 1;
        self.offered(cursors, state).div_ceil(takers).clamp(1, u32::MAX.into()) as u32
    }

    /// Calls as many idle members, and then pollers, as there may be messages for.
    pub fn call(
        &mut self,
        cursors: &Cursors,
        state: &ShardState,
        roster: &Roster,
        out: &mut Outgoing,
    ) {
        let is_awaited =
            !self.queue.is_empty() || self.pollers.as_ref().is_some_and(Pollers::is_waiting);
        let wanted = if is_awaited { self.offered(cursors, state) } else { 0 };
        while let Some(member) = self.queue.pop_front_if(|_| (self.called.len() as u64) < wanted) {
            self.idle.remove(&member);
            self.called.insert(member);
            roster.send(member, ToConnection::Called { member, shard: out.shard() }, out);
        }
        if let Some(pollers) = &mut self.pollers {
            pollers.call(wanted.saturating_sub(self.called.len() as u64), self.group, out);
        }
    }
}
