//! What a shard replicates of its groups, and how a record changes it.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::messages::{GroupSummary, GroupView, MemberView, Profile, RebalancePhase};
use crate::model::MemberId;
use crate::partition::deliver::Window;
use crate::reports::MemberReport;

/// The memory that a group and a member take besides their strings.
const GROUP_BYTES: usize = 320;
const MEMBER_BYTES: usize = 1024;

/// The groups that a shard coordinates, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupStates {
    pub(super) by_name: BTreeMap<String, GroupState>,
    pub(super) bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupState {
    pub phase: RebalancePhase,
    pub generation: i32,
    /// See [`super::messages::GenerationId`]. It is `None` before the first generation.
    pub generation_number: Option<u64>,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub members: BTreeMap<String, Box<GroupMember>>,
    /// The ids that were given out and have not joined yet, each with its session timeout.
    pub invited: BTreeMap<String, u64>,
    /// Whether the last member that went had left, and not just fallen silent.
    pub was_left: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMember {
    /// Rises with the time of its first join. Reports show it.
    pub number: MemberId,
    pub instance: Option<String>,
    pub profile: Profile,
    pub assignment: Bytes,
}

/// A decision of the coordinator's. Each holds only what changes, or a rebalance would write a
/// group once for each of its members.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupChange {
    /// An id is given out, to one with this session timeout.
    Invited(String, u64),
    /// A member joins with this id, in place of the one that had the id `former`, if any did.
    Joined { id: String, former: String, member: Box<GroupMember> },
    /// A member or an invited id is gone, at its own wish or not.
    Removed { id: String, has_left: bool },
    /// The members have to join again.
    Rebalancing,
    /// The next generation begins.
    Generation { number: u64, protocol: String, leader: String },
    /// Its leader has assigned.
    Assigned(Vec<(String, Bytes)>),
    /// The group, which has no members, is deleted.
    Forgotten,
}

impl GroupStates {
    pub fn apply(&mut self, name: String, change: GroupChange) {
        let mut group = self.by_name.remove(&name).unwrap_or_default();
        self.bytes -= group.bytes(&name);
        group.apply(change);
        self.bytes += group.bytes(&name);
        if !group.is_blank() {
            self.by_name.insert(name, group);
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Counts their memory, after decoding.
    pub fn recount(&mut self) {
        self.bytes = self.by_name.iter().map(|(name, group)| group.bytes(name)).sum();
    }
}

impl GroupState {
    pub fn apply(&mut self, change: GroupChange) {
        match change {
            GroupChange::Invited(id, session_ms) => _ = self.invited.insert(id, session_ms),
            GroupChange::Joined { id, former, member } => {
                self.invited.remove(&id);
                if self.members.remove(&former).is_some() && self.leader == former {
                    self.leader.clone_from(&id);
                }
                self.protocol_type.clone_from(&member.profile.protocol_type);
                self.members.insert(id, member);
            }
            GroupChange::Removed { id, has_left } => {
                self.invited.remove(&id);
                self.members.remove(&id);
                self.was_left = has_left;
                // An emptied tree keeps its root.
                if self.is_empty() {
                    (self.members, self.invited) = Default::default();
                }
            }
            GroupChange::Rebalancing => self.phase = RebalancePhase::Joining,
            GroupChange::Generation { number, protocol, leader } => {
                self.phase = match self.members.is_empty() {
                    true => RebalancePhase::Empty,
                    false => RebalancePhase::Syncing,
                };
                self.generation = self.generation.wrapping_add(1) & i32::MAX;
                self.generation_number = Some(number);
                (self.protocol, self.leader) = (protocol, leader);
                for member in self.members.values_mut() {
                    member.assignment = Bytes::new();
                }
            }
            GroupChange::Assigned(assignments) => {
                self.phase = RebalancePhase::Stable;
                for (id, assignment) in assignments {
                    self.members.entry(id).and_modify(|member| member.assignment = assignment);
                }
            }
            GroupChange::Forgotten => *self = Self::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.invited.is_empty()
    }

    pub fn is_blank(&self) -> bool {
        self.is_empty() && self.phase == RebalancePhase::Empty && self.generation_number.is_none()
    }

    /// Its memory, which is more than it takes in a checkpoint.
    pub fn bytes(&self, name: &str) -> usize {
        if self.is_blank() {
            return 0;
        }
        let members = self.members.values().map(|member| {
            member_bytes(&member.profile, member.instance.as_deref()) + member.assignment.len()
        });
        let names = name.len() + self.protocol_type.len() + self.protocol.len();
        GROUP_BYTES + MEMBER_BYTES * self.invited.len() + names + members.sum::<usize>()
    }

    /// The id of the member that has an instance id.
    pub fn holder(&self, instance: Option<&str>) -> Option<&String> {
        let instance = Some(instance?);
        let mut members = self.members.iter();
        members.find(|(_, member)| member.instance.as_deref() == instance).map(|(id, _)| id)
    }

    /// Of the protocols that all know, the one that most put first.
    pub fn elect_protocol(&self) -> String {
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
        let winner = votes.into_iter().rev().max_by_key(|(_, count)| *count);
        winner.map(|(name, _)| name.clone()).unwrap_or_default()
    }

    pub fn member_views(&self) -> Vec<MemberView> {
        let view = |id: &String, member: &GroupMember| MemberView {
            id: id.clone(),
            instance: member.instance.clone(),
            client_id: member.profile.client_id.clone(),
            address: member.profile.address.clone(),
            metadata: member.metadata(&self.protocol).cloned().unwrap_or_default(),
            assignment: member.assignment.clone(),
        };
        self.members.iter().map(|(id, member)| view(id, member)).collect()
    }

    pub fn view(&self) -> GroupView {
        let (summary, protocol) = (self.summary(), self.protocol.clone());
        GroupView { summary, protocol, members: self.member_views() }
    }

    pub fn summary(&self) -> GroupSummary {
        let report = |member: &GroupMember| MemberReport {
            id: member.number,
            address: member.profile.address.clone(),
            window: Window::default(),
        };
        let mut members: Vec<_> = self.members.values().map(Box::as_ref).map(report).collect();
        members.sort_by_key(|member| member.id);
        let topics = self.members.values().flat_map(|member| &member.profile.topics);
        GroupSummary {
            phase: self.phase,
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            members,
            subscriptions: topics.cloned().collect(),
            is_empty: self.is_empty(),
            was_left: self.is_empty() && self.was_left,
        }
    }
}

impl GroupMember {
    /// What it says under a protocol, if it knows that one.
    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.profile.protocols.iter().find(|(name, _)| name == protocol).map(|(_, bytes)| bytes)
    }
}

/// The memory of a member, without its assignment.
pub fn member_bytes(profile: &Profile, instance: Option<&str>) -> usize {
    let protocols = profile.protocols.iter().map(|(name, bytes)| 64 + name.len() + bytes.len());
    MEMBER_BYTES
        + 2 * profile.client_id.len()
        + instance.map_or(0, str::len)
        + profile.protocol_type.len()
        + protocols.sum::<usize>()
        + profile.topics.iter().map(|topic| 32 + topic.len()).sum::<usize>()
}
