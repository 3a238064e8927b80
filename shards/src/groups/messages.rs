//! What a group's coordinator is asked, what it answers, and what it reports.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::{GroupId, ShardId};
use crate::reports::MemberReport;

/// Who a request says that it is from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    pub group: String,
    /// The generation that the member knows, or -1.
    pub generation: i32,
    /// Its id, or nothing before it has one.
    pub member: String,
    /// The id of a static member, which outlives its process.
    pub instance: Option<String>,
}

/// What a member says of itself when it joins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    /// The name that its client gives itself.
    pub client_id: String,
    pub address: String,
    /// How long it may be silent.
    pub session_ms: u64,
    /// How long it may take to join again.
    pub rebalance_ms: u64,
    /// The kind of group, such as `consumer`.
    pub protocol_type: String,
    /// The protocols that it knows, the best first, each with bytes that only members understand.
    pub protocols: Vec<(String, Bytes)>,
    /// The topics that it subscribes to and may consume, if it is a consumer.
    pub topics: Vec<String>,
    /// It expects to be given its id before it is taken in.
    pub awaits_id: bool,
    /// It can lead without assigning.
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GroupRequest {
    /// Answered with [`GroupAnswer::Joined`] once the next generation is complete.
    Join(Claim, Box<Profile>),
    /// Answered with [`GroupAnswer::Assigned`] once the leader has sent each member's assignment.
    Sync(Claim, Vec<(String, Bytes)>),
    /// Answered with [`GroupAnswer::Done`].
    Heartbeat(Claim),
    /// Answered with [`GroupAnswer::Done`].
    Leave(Claim),
    /// Asks to commit offsets, as these of the catalog's groups: one for each topic. Answered with
    /// [`GroupAnswer::Admitted`].
    Commit(Claim, Vec<GroupId>),
    /// Forget a group that has no members. Answered with [`GroupAnswer::Done`].
    Forget(String),
    /// Answered with [`GroupAnswer::Described`].
    Describe(String),
    /// The named group, or all of the shard's. Answered with [`GroupAnswer::Summaries`].
    Summarize(Option<String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum GroupAnswer {
    Done,
    Failed(GroupError),
    /// The member is to join again, with this id.
    IdRequired(String),
    /// The member is part of a generation.
    Joined(Generation),
    /// The kind of group, its protocol, and the member's assignment.
    Assigned(String, String, Bytes),
    /// The commit may go to its partitions. A group that has never had members has no generation.
    Admitted(Option<GenerationId>),
    /// The group, if the coordinator knows it.
    Described(Option<GroupView>),
    /// The groups that it knows, by name.
    Summaries(BTreeMap<String, GroupSummary>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupError {
    UnknownMember,
    /// The group has gone on to another generation.
    IllegalGeneration,
    /// The member has to join again.
    Rebalancing,
    InconsistentProtocol,
    /// Another member has taken over its instance id.
    Fenced,
    /// The group, or the coordinator, has no room for more.
    Full,
    NotEmpty,
}

/// A generation, as one of its members is told of it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Generation {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member: String,
    pub skips_assignment: bool,
    /// Only the leader gets these.
    pub members: Vec<MemberView>,
}

/// Where a group is on its way from one generation to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RebalancePhase {
    #[default]
    Empty,
    /// It waits for the members to join.
    Joining,
    /// It waits for the leader's assignment.
    Syncing,
    /// Each member has its assignment.
    Stable,
}

/// Orders the generations of a group. Their own numbers cannot, since those start again when the
/// group is deleted, and after a restore or a salvage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GenerationId {
    pub shard: ShardId,
    /// It has that shard's leader epoch in its high bits, so it never goes back.
    pub number: u64,
}

/// A group, without the bytes that its members exchange.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupSummary {
    pub phase: RebalancePhase,
    pub generation: i32,
    /// The kind of group, such as `consumer`.
    pub protocol_type: String,
    /// Oldest first.
    pub members: Vec<MemberReport>,
    pub subscriptions: BTreeSet<String>,
    /// It has no members, nor any that has an id and is about to join.
    pub is_empty: bool,
    /// Its last member left it, and did not just fall silent.
    pub was_left: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GroupView {
    pub summary: GroupSummary,
    /// The protocol that the members agreed on.
    pub protocol: String,
    pub members: Vec<MemberView>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberView {
    pub id: String,
    pub instance: Option<String>,
    pub client_id: String,
    pub address: String,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

/// What a coordinator tells the catalog's leader. No member waits for it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GroupNews {
    /// Whether `groups` are all that the shard has, and not only those that changed.
    pub is_complete: bool,
    /// `None` for one that is gone.
    pub groups: Vec<(String, Option<GroupSummary>)>,
    /// The catalog's groups that have just committed.
    pub committed: Vec<GroupId>,
}
