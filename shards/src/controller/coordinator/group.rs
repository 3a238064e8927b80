//! One Kafka group's members, and the rebalances that take it from one generation to the next.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::controller::outgoing::Outgoing;
use crate::messages::{
    AdminAnswer, Claim, Generation, GroupAnswer, GroupError, GroupView, MemberView, Profile,
};
use crate::model::report::MemberReport;
use crate::model::{ConnectionId, MemberId, Window};

const MEMBERS_MAX: usize = 4096;
/// An empty group waits this long for more members, since those mostly start together.
const GATHER_MS: u64 = 500;
/// The memory that a member takes besides its strings.
pub const MEMBER_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Empty,
    /// It waits for the members to join: until the first time at least, and the second at most.
    Joining(u64, u64),
    /// It waits for the leader's assignment, until this time at most.
    Syncing(u64),
    Stable,
}

#[derive(Debug)]
struct Member {
    number: MemberId,
    instance: Option<String>,
    profile: Profile,
    assignment: Bytes,
    heard_ms: u64,
    /// Who waits for the answer to its join or its sync, whichever the phase is for.
    waiting: Option<ConnectionId>,
}

impl Member {
    fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.profile.protocols.iter().find(|(name, _)| name == protocol).map(|(_, bytes)| bytes)
    }

    fn answer(&mut self, answer: GroupAnswer, on: &mut Turn<'_>) {
        if let Some(connection) = self.waiting.take() {
            self.heard_ms = on.now_ms;
            on.out.answer(connection, Ok(AdminAnswer::Coordinator(answer)));
        }
    }
}

/// The time, and where answers go.
pub struct Turn<'a> {
    pub now_ms: u64,
    pub out: &'a mut Outgoing,
}

/// An immediate answer, or `None` if the connection is answered through [`Turn::out`].
pub type Reply = Result<Option<GroupAnswer>, GroupError>;

#[derive(Debug, Default)]
pub struct Group {
    phase: Phase,
    generation: i32,
    protocol_type: String,
    protocol: String,
    leader: String,
    members: BTreeMap<String, Member>,
    /// The ids that were given out and have not joined yet, each with its deadline.
    invited: BTreeMap<String, u64>,
    /// When it last had a member or a commit.
    pub active_ms: u64,
}

pub fn weight(profile: &Profile) -> usize {
    let protocols = profile.protocols.iter().map(|(name, bytes)| 64 + name.len() + bytes.len());
    MEMBER_BYTES
        + 2 * profile.client_id.len()
        + profile.protocol_type.len()
        + protocols.sum::<usize>()
        + profile.topics.iter().map(|topic| 32 + topic.len()).sum::<usize>()
}

impl Group {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.invited.is_empty()
    }

    pub fn subscriptions(&self) -> BTreeSet<&str> {
        self.members
            .values()
            .flat_map(|member| &member.profile.topics)
            .map(String::as_str)
            .collect()
    }

    pub fn bytes(&self) -> usize {
        let member_bytes = |member: &Member| {
            weight(&member.profile)
                + member.assignment.len()
                + member.instance.as_ref().map_or(0, String::len)
        };
        MEMBER_BYTES * (1 + self.invited.len())
            + self.members.values().map(member_bytes).sum::<usize>()
    }

    /// The id of the member that has the instance id in a claim.
    fn holder(&self, claim: &Claim) -> Option<&String> {
        claim.instance.as_ref()?;
        self.members.iter().find(|(_, member)| member.instance == claim.instance).map(|(id, _)| id)
    }

    fn identify(&mut self, claim: &Claim) -> Result<&mut Member, GroupError> {
        if !self.members.contains_key(&claim.member) && self.holder(claim).is_some() {
            return Err(GroupError::Fenced);
        }
        self.members.get_mut(&claim.member).ok_or(GroupError::UnknownMember)
    }

    /// Takes a request as a sign of life, if it is from a member of this generation.
    fn hear(&mut self, claim: &Claim, now_ms: u64) -> Result<&mut Member, GroupError> {
        let generation = self.generation;
        let member = self.identify(claim)?;
        if claim.generation != generation {
            return Err(GroupError::IllegalGeneration);
        }
        member.heard_ms = now_ms;
        Ok(member)
    }

    /// `fresh` is the number and the id for a new member.
    pub fn join(
        &mut self,
        (connection, claim, profile): (ConnectionId, Claim, Profile),
        (number, fresh): (MemberId, String),
        on: &mut Turn<'_>,
    ) -> Reply {
        let former = self.holder(&claim).filter(|_| claim.member.is_empty()).cloned();
        let others = || {
            self.members
                .iter()
                .filter(|(id, _)| **id != claim.member && Some(*id) != former.as_ref())
        };
        let is_common =
            |(name, _): &(String, Bytes)| others().all(|(_, other)| other.metadata(name).is_some());
        if profile.protocol_type.is_empty()
            || !profile.protocols.iter().any(is_common)
            || others().next().is_some() && profile.protocol_type != self.protocol_type
        {
            return Err(GroupError::InconsistentProtocol);
        }
        let is_new = claim.member.is_empty() || self.invited.remove(&claim.member).is_some();
        if !is_new {
            self.identify(&claim)?;
        } else if former.is_none() && self.members.len() + self.invited.len() >= MEMBERS_MAX {
            return Err(GroupError::Full);
        } else if claim.member.is_empty() && claim.instance.is_none() && profile.awaits_id {
            self.invited.insert(fresh.clone(), on.now_ms + profile.session_ms);
            return Ok(Some(GroupAnswer::IdRequired(fresh)));
        }

        let id = if claim.member.is_empty() { fresh } else { claim.member };
        let mut before = self.members.remove(former.as_ref().unwrap_or(&id));
        if let Some(before) = &mut before {
            let error = if former.is_some() { GroupError::Fenced } else { GroupError::Rebalancing };
            before.answer(GroupAnswer::Failed(error), on);
        }
        let is_same = before.as_ref().is_some_and(|old| old.profile.protocols == profile.protocols);
        let (number, assignment) =
            before.map_or((number, Bytes::new()), |old| (old.number, old.assignment));
        let can_skip = profile.can_skip_assignment;
        self.protocol_type.clone_from(&profile.protocol_type);
        let member = Member {
            number,
            instance: claim.instance,
            profile,
            assignment,
            heard_ms: on.now_ms,
            waiting: None,
        };
        self.members.insert(id.clone(), member);

        let joined = match self.phase {
            // A static member that comes back takes over what it had. Were it told that it leads,
            // an older client would assign again.
            Phase::Stable if former.is_some() && self.elect_protocol() == self.protocol => {
                let as_follower = self.generation_for(&id);
                let leads = former.as_ref() == Some(&self.leader);
                if leads {
                    self.leader.clone_from(&id);
                }
                match leads && can_skip {
                    true => Generation { skips_assignment: true, ..self.generation_for(&id) },
                    false => as_follower,
                }
            }
            // The member only missed the answer to its last join.
            Phase::Syncing(_) if is_same && former.is_none() => self.generation_for(&id),
            Phase::Stable if is_same && id != self.leader => self.generation_for(&id),
            _ => {
                self.rebalance(on);
                self.members.entry(id).and_modify(|member| member.waiting = Some(connection));
                self.advance(on);
                return Ok(None);
            }
        };
        Ok(Some(GroupAnswer::Joined(joined)))
    }

    pub fn sync(
        &mut self,
        (connection, claim): (ConnectionId, &Claim),
        assignments: Vec<(String, Bytes)>,
        on: &mut Turn<'_>,
    ) -> Reply {
        let (phase, kind, protocol) =
            (self.phase, self.protocol_type.clone(), self.protocol.clone());
        let assigned = |member: &Member| {
            GroupAnswer::Assigned(kind.clone(), protocol.clone(), member.assignment.clone())
        };
        let member = self.hear(claim, on.now_ms)?;
        match phase {
            Phase::Empty | Phase::Joining(..) => return Err(GroupError::Rebalancing),
            Phase::Stable => return Ok(Some(assigned(member))),
            Phase::Syncing(_) => member.answer(GroupAnswer::Failed(GroupError::Rebalancing), on),
        }
        member.waiting = Some(connection);
        if claim.member == self.leader {
            let mut assignments: BTreeMap<_, _> = assignments.into_iter().collect();
            self.phase = Phase::Stable;
            for (id, member) in &mut self.members {
                member.assignment = assignments.remove(id).unwrap_or_default();
                member.answer(assigned(member), on);
            }
        }
        Ok(None)
    }

    pub fn heartbeat(&mut self, claim: &Claim, now_ms: u64) -> Result<(), GroupError> {
        self.hear(claim, now_ms)?;
        if matches!(self.phase, Phase::Joining(..)) { Err(GroupError::Rebalancing) } else { Ok(()) }
    }

    /// Checks that a commit is allowed. A non-member may commit only while the group has no
    /// members.
    pub fn admit_commit(&mut self, claim: &Claim, now_ms: u64) -> Result<(), GroupError> {
        if claim.generation >= 0 || !self.members.is_empty() {
            self.hear(claim, now_ms)?;
        }
        self.active_ms = now_ms;
        if matches!(self.phase, Phase::Syncing(_)) { Err(GroupError::Rebalancing) } else { Ok(()) }
    }

    pub fn leave(&mut self, mut claim: Claim, on: &mut Turn<'_>) -> Result<(), GroupError> {
        if claim.member.is_empty() {
            claim.member = self.holder(&claim).cloned().unwrap_or_default();
        }
        if self.invited.remove(&claim.member).is_none() {
            self.identify(&claim)?.answer(GroupAnswer::Failed(GroupError::UnknownMember), on);
            self.members.remove(&claim.member);
            self.rebalance(on);
        }
        self.advance(on);
        Ok(())
    }

    /// Removes the members that have been silent or slow for too long.
    pub fn tick(&mut self, on: &mut Turn<'_>) {
        let (now_ms, before) = (on.now_ms, self.members.len());
        if !self.is_empty() {
            self.active_ms = now_ms;
        }
        let is_late = matches!(self.phase, Phase::Syncing(until_ms) if until_ms <= now_ms);
        self.invited.retain(|_, until_ms| *until_ms > now_ms);
        self.members.retain(|_, member| {
            member.waiting.is_some()
                || !is_late && now_ms < member.heard_ms + member.profile.session_ms
        });
        if self.members.len() < before {
            self.rebalance(on);
        }
        self.advance(on);
    }

    /// Every connection that waits for an answer.
    pub fn into_waiting(self) -> impl Iterator<Item = ConnectionId> {
        self.members.into_values().filter_map(|member| member.waiting)
    }

    fn deadline_ms(&self, now_ms: u64) -> u64 {
        now_ms + self.members.values().map(|member| member.profile.rebalance_ms).max().unwrap_or(0)
    }

    fn rebalance(&mut self, on: &mut Turn<'_>) {
        let gather_ms = match self.phase {
            Phase::Joining(..) => return,
            Phase::Empty => GATHER_MS,
            Phase::Syncing(_) | Phase::Stable => 0,
        };
        self.members
            .values_mut()
            .for_each(|member| member.answer(GroupAnswer::Failed(GroupError::Rebalancing), on));
        self.phase = Phase::Joining(on.now_ms + gather_ms, self.deadline_ms(on.now_ms));
    }

    /// Starts the next generation, if all have joined or the time is up.
    fn advance(&mut self, on: &mut Turn<'_>) {
        let Phase::Joining(from_ms, until_ms) = self.phase else { return };
        let are_in = || {
            self.invited.is_empty() && self.members.values().all(|member| member.waiting.is_some())
        };
        if on.now_ms < until_ms && !self.members.is_empty() && (on.now_ms < from_ms || !are_in()) {
            return;
        }
        // A static member stays in the group for as long as its session lasts.
        self.members.retain(|_, member| member.waiting.is_some() || member.instance.is_some());
        let joined = self.members.iter().filter(|(_, member)| member.waiting.is_some());
        let leader = joined.min_by_key(|(id, member)| (**id != self.leader, member.number));
        let leader = leader.map(|(id, _)| id.clone());
        if leader.is_none() && !self.members.is_empty() {
            return self.phase = Phase::Joining(0, self.deadline_ms(on.now_ms));
        }
        self.phase =
            leader.as_ref().map_or(Phase::Empty, |_| Phase::Syncing(self.deadline_ms(on.now_ms)));
        (self.generation, self.leader) =
            (self.generation.wrapping_add(1) & i32::MAX, leader.unwrap_or_default());
        self.protocol = self.elect_protocol();
        let answers: Vec<_> = self.members.keys().map(|id| self.generation_for(id)).collect();
        for (member, joined) in self.members.values_mut().zip(answers) {
            member.assignment = Bytes::new();
            member.answer(GroupAnswer::Joined(joined), on);
        }
    }

    /// Of the protocols that all know, the one that most put first.
    fn elect_protocol(&self) -> String {
        let known =
            self.members.values().next().into_iter().flat_map(|member| &member.profile.protocols);
        let common = known.filter(|(name, _)| {
            self.members.values().all(|member| member.metadata(name).is_some())
        });
        let mut votes: Vec<_> = common.map(|(name, _)| (name, 0)).collect();
        for member in self.members.values() {
            let mut preferred = member.profile.protocols.iter();
            if let Some(at) =
                preferred.find_map(|(name, _)| votes.iter().position(|vote| vote.0 == name))
            {
                votes[at].1 += 1;
            }
        }
        votes
            .into_iter()
            .rev()
            .max_by_key(|(_, count)| *count)
            .map(|(name, _)| name.clone())
            .unwrap_or_default()
    }

    fn generation_for(&self, id: &str) -> Generation {
        Generation {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            member: id.to_owned(),
            skips_assignment: false,
            members: if id == self.leader { self.member_views() } else { Vec::new() },
        }
    }

    fn member_views(&self) -> Vec<MemberView> {
        let view = |(id, member): (&String, &Member)| MemberView {
            id: id.clone(),
            instance: member.instance.clone(),
            client_id: member.profile.client_id.clone(),
            address: member.profile.address.clone(),
            metadata: member.metadata(&self.protocol).cloned().unwrap_or_default(),
            assignment: member.assignment.clone(),
        };
        self.members.iter().map(view).collect()
    }

    /// Describes the group. The caller fills in its topics.
    pub fn view(&self, name: &str) -> GroupView {
        GroupView {
            name: name.to_owned(),
            state: match self.phase {
                Phase::Empty => "Empty",
                Phase::Joining(..) => "PreparingRebalance",
                Phase::Syncing(_) => "CompletingRebalance",
                Phase::Stable => "Stable",
            }
            .to_owned(),
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            members: self.member_views(),
            ..GroupView::default()
        }
    }

    /// Its generation, and its members, oldest first.
    pub fn report(&self) -> (u32, Vec<MemberReport>) {
        let report = |member: &Member| MemberReport {
            id: member.number,
            address: member.profile.address.clone(),
            window: Window::default(),
        };
        let mut members: Vec<_> = self.members.values().map(report).collect();
        members.sort_by_key(|member| member.id);
        (self.generation as u32, members)
    }
}
