//! What the members of a Kafka group say to its coordinator, and what they are told.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::{Ownership, Route};

/// Who a request says that it is from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    /// The group's name.
    pub group: String,
    /// The generation that the member knows, or -1.
    pub generation: i32,
    /// Its id, or nothing before it has one.
    pub member: String,
    /// The id of a static member, which outlives its process.
    pub instance: Option<String>,
    /// In a commit, a hash of the name that its client gives itself, which its fetches have too.
    pub client: u64,
}

/// What a member says of itself when it joins.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    /// The name that its client gives itself.
    pub client_id: String,
    /// Where it connects from.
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

/// A request to the coordinator.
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
    /// Forget a group that has no members. Answered with [`GroupAnswer::Done`].
    Forget(String),
    /// The named groups that exist, or all. Answered with [`GroupAnswer::Groups`].
    Describe(Option<Vec<String>>),
}

/// An answer of the coordinator's.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupAnswer {
    /// The request took effect.
    Done,
    /// It did not.
    Failed(GroupError),
    /// The member is to join again, with this id.
    IdRequired(String),
    /// The member is part of a generation.
    Joined(Generation),
    /// The kind of group, its protocol, and the member's assignment.
    Assigned(String, String, Bytes),
    /// The groups.
    Groups(Vec<GroupView>),
}

/// Why the coordinator says no.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupError {
    /// The group has no such member.
    UnknownMember,
    /// The group has gone on to another generation.
    IllegalGeneration,
    /// The member has to join again.
    Rebalancing,
    /// The member shares no protocol with the others.
    InconsistentProtocol,
    /// Another member has taken over its instance id.
    Fenced,
    /// The group, or the coordinator, has no room for more.
    Full,
    /// The group has members.
    NotEmpty,
}

/// A generation, as one of its members is told of it.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of Kafka's JoinGroup response")]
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

/// A group.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of Kafka's DescribeGroups response")]
pub struct GroupView {
    pub name: String,
    pub state: String,
    pub protocol_type: String,
    pub protocol: String,
    pub members: Vec<MemberView>,
    /// The topics in which it has committed.
    pub topics: Vec<Route>,
    pub ownership: Ownership,
}

/// A member.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "as in `GroupView`")]
pub struct MemberView {
    pub id: String,
    pub instance: Option<String>,
    pub client_id: String,
    pub address: String,
    pub metadata: Bytes,
    pub assignment: Bytes,
}
