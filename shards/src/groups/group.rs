//! One group on its shard's leader: its members' sessions, and the rebalances that take it from one
//! generation to the next.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::messages::{Claim, Generation, GroupAnswer, GroupError, Profile, RebalancePhase};
use super::state::{GroupChange, GroupMember, GroupState};
use crate::messages::ReplyTo;
use crate::model::MemberId;

const MEMBERS_MAX: usize = 4096;
/// An empty group waits this long for more members, since those mostly start together.
const GATHER_MS: u64 = 500;
/// A member's id begins with no more characters of its name than this.
const ID_PREFIX_MAX: usize = 100;

/// An immediate answer, or `None` if it comes through [`GroupTurn::answers`].
pub type GroupReply = Result<Option<GroupAnswer>, GroupError>;

/// What a group is given for one request or tick, and what it leaves to be done.
pub struct GroupTurn<'a> {
    pub now_ms: u64,
    /// The last number that the shard gave to a member or a generation.
    pub last_number: &'a mut u64,
    /// For the log.
    pub changes: Vec<GroupChange>,
    /// To be sent once the changes are committed.
    pub answers: Vec<(ReplyTo, GroupAnswer)>,
}

impl GroupTurn<'_> {
    fn next_number(&mut self) -> u64 {
        *self.last_number += 1;
        *self.last_number
    }
}

#[derive(Debug, Default)]
pub struct LiveGroup {
    /// With the changes that are not committed yet. Only [`LiveGroup::change`] writes it.
    state: GroupState,
    /// One for each member and each invited id.
    sessions: BTreeMap<String, MemberSession>,
    /// The group waits for members to join until this time at least.
    gather_until_ms: u64,
    /// It waits for their joins, or for the assignment, until this time at most.
    deadline_ms: u64,
}

#[derive(Debug)]
struct MemberSession {
    timeout_ms: u64,
    heard_ms: u64,
    /// Who waits for the answer to its join or its sync, whichever the phase is for.
    waiting: Option<ReplyTo>,
}

impl MemberSession {
    fn new(timeout_ms: u64, now_ms: u64) -> Self {
        Self { timeout_ms, heard_ms: now_ms, waiting: None }
    }

    /// A member that waits for an answer cannot send heartbeats.
    fn expires_ms(&self) -> Option<u64> {
        self.waiting.is_none().then_some(self.heard_ms + self.timeout_ms)
    }

    fn answer(&mut self, answer: GroupAnswer, turn: &mut GroupTurn<'_>) {
        if let Some(reply_to) = self.waiting.take() {
            self.heard_ms = turn.now_ms;
            turn.answers.push((reply_to, answer));
        }
    }
}

impl LiveGroup {
    /// Takes a group over. Its timers start afresh, since members need time to find the new leader.
    pub fn load(state: GroupState, now_ms: u64) -> Self {
        let members = state.members.iter().map(|(id, member)| (id, &member.profile.session_ms));
        let sessions = (members.chain(&state.invited))
            .map(|(id, timeout_ms)| (id.clone(), MemberSession::new(*timeout_ms, now_ms)))
            .collect();
        let mut group = Self { state, sessions, ..Self::default() };
        group.set_deadline(now_ms);
        group
    }

    pub fn state(&self) -> &GroupState {
        &self.state
    }

    fn change(&mut self, change: GroupChange, turn: &mut GroupTurn<'_>) {
        self.state.apply(change.clone());
        turn.changes.push(change);
    }

    fn identify(&mut self, claim: &Claim) -> Result<&mut MemberSession, GroupError> {
        match self.sessions.get_mut(&claim.member) {
            Some(session) if self.state.members.contains_key(&claim.member) => Ok(session),
            _ if self.state.holder(claim.instance.as_deref()).is_some() => Err(GroupError::Fenced),
            _ => Err(GroupError::UnknownMember),
        }
    }

    /// Takes a request as a sign of life, if it is from a member of this generation.
    fn hear(&mut self, claim: &Claim, now_ms: u64) -> Result<&mut MemberSession, GroupError> {
        let generation = self.state.generation;
        let session = self.identify(claim)?;
        if claim.generation != generation {
            return Err(GroupError::IllegalGeneration);
        }
        session.heard_ms = now_ms;
        Ok(session)
    }

    /// The id of the member that a claim is about: its own, or else that of its instance.
    pub fn subject<'a>(&'a self, claim: &'a Claim) -> &'a str {
        let holder = || self.state.holder(claim.instance.as_deref());
        claim.member.is_empty().then(holder).flatten().unwrap_or(&claim.member)
    }

    fn check_join(
        &mut self,
        claim: &Claim,
        former: &str,
        profile: &Profile,
    ) -> Result<(), GroupError> {
        let others = || self.state.members.iter().filter(|(id, _)| *id != former);
        let is_common =
            |(name, _): &(String, Bytes)| others().all(|(_, other)| other.metadata(name).is_some());
        if profile.protocol_type.is_empty()
            || !profile.protocols.iter().any(is_common)
            || others().next().is_some() && profile.protocol_type != self.state.protocol_type
        {
            Err(GroupError::InconsistentProtocol)
        } else if former.is_empty() && self.sessions.len() >= MEMBERS_MAX {
            Err(GroupError::Full)
        } else if claim.member.is_empty() || self.state.invited.contains_key(&claim.member) {
            Ok(())
        } else {
            self.identify(claim).map(drop)
        }
    }

    pub fn join(
        &mut self,
        reply_to: ReplyTo,
        claim: Claim,
        profile: Profile,
        turn: &mut GroupTurn<'_>,
    ) -> GroupReply {
        let former = self.subject(&claim).to_owned();
        self.check_join(&claim, &former, &profile)?;
        let (number, mut id) = (turn.next_number(), claim.member);
        let mut session = MemberSession::new(profile.session_ms, turn.now_ms);
        if id.is_empty() {
            let name = claim.instance.as_ref().unwrap_or(&profile.client_id);
            id = format!("{name:.ID_PREFIX_MAX$}-{number:x}");
            if claim.instance.is_none() && profile.awaits_id {
                self.change(GroupChange::Invited(id.clone(), profile.session_ms), turn);
                self.sessions.insert(id.clone(), session);
                return Ok(Some(GroupAnswer::IdRequired(id)));
            }
        }

        let (before, old_leader) = (self.state.members.get(&former), self.state.leader.clone());
        let takes_over = before.is_some() && former != id;
        let is_same = before.is_some_and(|old| old.profile.protocols == profile.protocols);
        let (number, assignment) = before
            .map_or((MemberId(number), Bytes::new()), |old| (old.number, old.assignment.clone()));
        if let Some(mut old) = self.sessions.remove(&former) {
            let error = if takes_over { GroupError::Fenced } else { GroupError::Rebalancing };
            old.answer(GroupAnswer::Failed(error), turn);
        }
        let can_skip = profile.can_skip_assignment;
        let member =
            Box::new(GroupMember { number, instance: claim.instance, profile, assignment });
        self.change(GroupChange::Joined { id: id.clone(), former, member }, turn);

        let (state, leads) = (&self.state, id == self.state.leader);
        let joined = match state.phase {
            // A static member that comes back takes over what it had. Were it told that it leads,
            // an older client would assign again.
            RebalancePhase::Stable if takes_over && state.elect_protocol() == state.protocol => {
                Some(match leads && can_skip {
                    true => Generation { skips_assignment: true, ..self.generation_for(&id, &id) },
                    false => self.generation_for(&id, &old_leader),
                })
            }
            // The member only missed the answer to its last join.
            RebalancePhase::Syncing if is_same && !takes_over => {
                Some(self.generation_for(&id, &state.leader))
            }
            RebalancePhase::Stable if is_same && !leads => {
                Some(self.generation_for(&id, &state.leader))
            }
            _ => None,
        };
        if joined.is_none() {
            self.rebalance(turn);
            session.waiting = Some(reply_to);
        }
        self.sessions.insert(id, session);
        self.advance(turn);
        Ok(joined.map(GroupAnswer::Joined))
    }

    pub fn sync(
        &mut self,
        reply_to: ReplyTo,
        claim: &Claim,
        mut assignments: Vec<(String, Bytes)>,
        turn: &mut GroupTurn<'_>,
    ) -> GroupReply {
        let phase = self.state.phase;
        let session = self.hear(claim, turn.now_ms)?;
        match phase {
            RebalancePhase::Empty | RebalancePhase::Joining => return Err(GroupError::Rebalancing),
            RebalancePhase::Stable => return Ok(Some(assigned(&self.state, &claim.member))),
            RebalancePhase::Syncing => {
                session.answer(GroupAnswer::Failed(GroupError::Rebalancing), turn)
            }
        }
        session.waiting = Some(reply_to);
        if claim.member == self.state.leader {
            assignments.retain(|(id, _)| self.state.members.contains_key(id));
            self.change(GroupChange::Assigned(assignments), turn);
            let waiting = self.sessions.iter_mut().filter(|(_, session)| session.waiting.is_some());
            for (id, session) in waiting {
                session.answer(assigned(&self.state, id), turn);
            }
        }
        Ok(None)
    }

    pub fn heartbeat(&mut self, claim: &Claim, now_ms: u64) -> Result<(), GroupError> {
        self.hear(claim, now_ms)?;
        self.refuse_in(RebalancePhase::Joining)
    }

    /// Checks that a commit is allowed. A non-member may commit only while the group has no
    /// members.
    pub fn admit_commit(&mut self, claim: &Claim, now_ms: u64) -> Result<(), GroupError> {
        if claim.generation >= 0 || !self.state.members.is_empty() {
            self.hear(claim, now_ms)?;
        }
        self.refuse_in(RebalancePhase::Syncing)
    }

    fn refuse_in(&self, phase: RebalancePhase) -> Result<(), GroupError> {
        if self.state.phase == phase { Err(GroupError::Rebalancing) } else { Ok(()) }
    }

    pub fn leave(&mut self, mut claim: Claim, turn: &mut GroupTurn<'_>) -> Result<(), GroupError> {
        claim.member = self.subject(&claim).to_owned();
        if !self.state.invited.contains_key(&claim.member) {
            self.identify(&claim)?.answer(GroupAnswer::Failed(GroupError::UnknownMember), turn);
        }
        self.remove(claim.member, true, turn);
        self.advance(turn);
        Ok(())
    }

    pub fn forget(&mut self, turn: &mut GroupTurn<'_>) -> Result<(), GroupError> {
        if !self.state.is_empty() {
            return Err(GroupError::NotEmpty);
        } else if !self.state.is_blank() {
            self.change(GroupChange::Forgotten, turn);
        }
        Ok(())
    }

    /// Removes the members that have been silent or slow for too long.
    pub fn tick(&mut self, turn: &mut GroupTurn<'_>) {
        let now_ms = turn.now_ms;
        let is_late = self.state.phase == RebalancePhase::Syncing && self.deadline_ms <= now_ms;
        let silent = self.sessions.iter().filter(|(_, session)| {
            session.expires_ms().is_some_and(|expires_ms| is_late || expires_ms <= now_ms)
        });
        for id in silent.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.remove(id, false, turn);
        }
        self.advance(turn);
    }

    /// When [`LiveGroup::tick`] next has something to do, unless a request comes first.
    pub fn due_ms(&self) -> Option<u64> {
        let phase_ms = match self.state.phase {
            RebalancePhase::Joining if self.have_all_joined() => Some(self.gather_until_ms),
            RebalancePhase::Joining | RebalancePhase::Syncing => Some(self.deadline_ms),
            RebalancePhase::Empty | RebalancePhase::Stable => None,
        };
        self.sessions.values().filter_map(MemberSession::expires_ms).chain(phase_ms).min()
    }

    pub fn into_waiting(self) -> impl Iterator<Item = ReplyTo> {
        self.sessions.into_values().filter_map(|session| session.waiting)
    }

    fn remove(&mut self, id: String, has_left: bool, turn: &mut GroupTurn<'_>) {
        let is_member = self.state.members.contains_key(&id);
        self.sessions.remove(&id);
        if self.sessions.is_empty() {
            // An emptied tree keeps its root.
            self.sessions.clear();
        }
        self.change(GroupChange::Removed { id, has_left }, turn);
        if is_member {
            self.rebalance(turn);
        }
    }

    fn set_deadline(&mut self, now_ms: u64) {
        let timeouts = self.state.members.values().map(|member| member.profile.rebalance_ms);
        self.deadline_ms = now_ms + timeouts.max().unwrap_or(0);
    }

    fn rebalance(&mut self, turn: &mut GroupTurn<'_>) {
        self.gather_until_ms = match self.state.phase {
            RebalancePhase::Joining => return,
            RebalancePhase::Empty => turn.now_ms + GATHER_MS,
            RebalancePhase::Syncing | RebalancePhase::Stable => 0,
        };
        for session in self.sessions.values_mut() {
            session.answer(GroupAnswer::Failed(GroupError::Rebalancing), turn);
        }
        self.change(GroupChange::Rebalancing, turn);
        self.set_deadline(turn.now_ms);
    }

    fn have_all_joined(&self) -> bool {
        self.sessions.values().all(|session| session.waiting.is_some())
    }

    /// Starts the next generation, if all have joined or the time is up.
    fn advance(&mut self, turn: &mut GroupTurn<'_>) {
        let is_over = || {
            turn.now_ms >= self.deadline_ms
                || self.state.members.is_empty()
                || turn.now_ms >= self.gather_until_ms && self.have_all_joined()
        };
        if self.state.phase != RebalancePhase::Joining || !is_over() {
            return;
        }
        let (joined, absent): (Vec<_>, Vec<_>) =
            self.state.members.iter().partition(|(id, _)| self.sessions[*id].waiting.is_some());
        let leader = joined
            .into_iter()
            .min_by_key(|(id, member)| (**id != self.state.leader, member.number));
        let leader = leader.map(|(id, _)| id.clone());
        // A static member stays in the group for as long as its session lasts.
        let dropped = absent.into_iter().filter(|(_, member)| member.instance.is_none());
        for id in dropped.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.remove(id, false, turn);
        }
        self.set_deadline(turn.now_ms);
        if leader.is_none() && !self.state.members.is_empty() {
            return;
        }
        let (number, protocol) = (turn.next_number(), self.state.elect_protocol());
        let leader = leader.unwrap_or_default();
        self.change(GroupChange::Generation { number, protocol, leader }, turn);
        let ids = self.sessions.keys();
        let answers: Vec<_> = ids.map(|id| self.generation_for(id, &self.state.leader)).collect();
        for (session, joined) in self.sessions.values_mut().zip(answers) {
            session.answer(GroupAnswer::Joined(joined), turn);
        }
    }

    fn generation_for(&self, id: &str, leader: &str) -> Generation {
        Generation {
            generation: self.state.generation,
            protocol_type: self.state.protocol_type.clone(),
            protocol: self.state.protocol.clone(),
            leader: leader.to_owned(),
            member: id.to_owned(),
            skips_assignment: false,
            members: if id == leader { self.state.member_views() } else { Vec::new() },
        }
    }
}

fn assigned(state: &GroupState, id: &str) -> GroupAnswer {
    let assignment = state.members[id].assignment.clone();
    GroupAnswer::Assigned(state.protocol_type.clone(), state.protocol.clone(), assignment)
}
