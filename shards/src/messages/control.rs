//! What the controller and the shards say to each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use mortarmq_storage::Range;
use serde::{Deserialize, Serialize};

use super::ask::ReplyTo;
use super::connection::{Disconnect, ToController, ToShard};
use crate::backup::LogSnapshot;
use crate::cluster::{Members, Role, Tier};
use crate::groups::messages::GroupNews;
use crate::model::{ConnectionId, GroupId, MemberId, PartitionId, RequestError, ShardId, TopicId};
use crate::replication::{ElectionPolicy, GroupStatus};
use crate::reports::{Counters, PartitionReport, ProgressReport, ShardReport};
use crate::shard::{Command, ShardGroup, ShardTopic, Tally};

/// Anything that a shard gets, but for the packets of its Raft group.
#[derive(Debug, Serialize, Deserialize)]
pub enum ShardMessage {
    /// From a connection, with where its answer is to go.
    Client(ReplyTo, ToShard),
    /// The node's state, whenever it changes.
    NodeStatus(NodeStatus),
    /// The unsettled bytes that the other shards hold, of topics that have a quota.
    UsageElsewhere(Vec<(TopicId, u64)>),
    /// For this leader epoch, the next commands in order, each with its serial.
    Commands(u64, Vec<(u64, Command)>),
    /// New owners for some of a group's partitions. Answered with [`FromShard::Assigned`].
    Assign(Assignment),
    /// Answered with [`FromShard::Figures`], for the first slice of the scope.
    Collect(u64, Scope),
    /// Answered with [`FromShard::Inventory`].
    Inventory(u64),
    /// Checkpoint, and end.
    Stop,
    /// The cluster's nodes, whenever they change.
    Members(Arc<Members>),
    /// About the pinned snapshot with this id.
    PinnedSnapshot(u64, SnapshotMessage),
    /// Answered with [`FromReplica::Described`].
    Describe(u64),
    /// A message from the controller that leads the catalog in this term. From
    /// the first such message on, the shard reports to that controller.
    FromCatalogLeader(ConnectionId, u64, Box<ShardMessage>),
    /// This Kafka group has had no members and no offsets for a while.
    ForgetGroup(String),
    /// Asks the shard to report its status again.
    ResendStatus,
    /// All the members that there are. Any other has left.
    AllMembers(BTreeSet<MemberId>),
    /// Nothing more comes over a session.
    Disconnected(Disconnect),
    /// See [`super::remote::RpcRequest::Flush`].
    Flush(ReplyTo),
}

impl ShardMessage {
    /// What the controller is told if the shard's leader is lost before it answers. The controller
    /// sends the rest again by itself, when it is [`ControllerMessage::Rerouted`].
    pub(crate) fn refusal(&self) -> Option<FromShard> {
        match *self {
            // The next leader is told of every member.
            Self::Assign(Assignment { correlation_id: id, .. }) => {
                (id != ReplyTo::NO_ID).then_some(FromShard::Assigned(id))
            }
            Self::PinnedSnapshot(
                _,
                SnapshotMessage::Read(id, ..) | SnapshotMessage::State(id, _),
            ) => Some(FromShard::Batches(id, Err(RequestError::SnapshotEnded))),
            Self::Client(..)
            | Self::NodeStatus(_)
            | Self::UsageElsewhere(_)
            | Self::Commands(..)
            | Self::Collect(..)
            | Self::Inventory(_)
            | Self::Stop
            | Self::Members(_)
            | Self::PinnedSnapshot(
                _,
                SnapshotMessage::Freeze(_) | SnapshotMessage::Thaw | SnapshotMessage::Release,
            )
            | Self::Describe(_)
            | Self::FromCatalogLeader(..)
            | Self::ResendStatus
            | Self::AllMembers(_)
            | Self::ForgetGroup(_)
            | Self::Disconnected(_)
            | Self::Flush(_) => None,
        }
    }
}

/// What a shard is to do for a backup.
#[derive(Debug, Serialize, Deserialize)]
pub enum SnapshotMessage {
    /// Keep what is applied now, and tell no client anything more, for this long at most. Answered
    /// with [`FromShard::Frozen`].
    Freeze(u64),
    /// Go on, and commit an entry. Answered with [`FromShard::Confirmed`].
    Thaw,
    /// With its correlation id and size. Answered with [`FromShard::Batches`].
    Read(u64, Vec<Range>, usize),
    /// A page of the state, with its correlation id and offset. Answered likewise.
    State(u64, usize),
    /// The snapshot is no longer needed.
    Release,
}

/// Anything that the controller gets from its own node.
#[derive(Debug)]
pub enum ControllerMessage {
    /// From a connection or a link of its own.
    Client(ToController),
    /// From any node's router, for the catalog's leader.
    Routed(ReplyTo, ToController),
    /// See [`super::remote::RpcRequest::Flush`].
    Flush(ReplyTo),
    /// From one of its replicas.
    Shard(ShardId, FromReplica),
    /// From a shard's leader, to the controller that leads the catalog.
    FromCatalogLeader(ShardId, FromShard),
    /// The node's superblock has this member list, durably.
    Members(Arc<Members>),
    /// What the probe with this correlation id found.
    Probed(u64, Result<(), RequestError>),
    /// Every executor has the catalog's snapshot with this index.
    Installed(u64),
    /// The log of a planned shard is made.
    Bootstrapped(ShardId),
    /// The session to a shard's leader has ended, or another has begun.
    Rerouted(ShardId),
    /// Another cluster has this node, which formed alone, as a member.
    Claimed,
    /// The node is about to stop, so another should lead.
    HandOver,
    /// No connection is left: hand over, stop the shards, and end.
    Stop,
}

/// What the controller tells each shard of their node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub tier: Tier,
    /// Whether the shard has no leader, and this replica is to serve reads to any who ask.
    pub stands_in: bool,
    /// Whether the node hears a leader of the catalog.
    pub has_catalog_leader: bool,
    pub election_policy: ElectionPolicy,
    /// Publishes wait once the shard's files reach this size.
    pub disk_limit_bytes: u64,
    /// What all its shards together may still store. It is negative beyond the watermark.
    pub headroom_bytes: i64,
    /// See [`ShardStatus::lacks_room`], which holds for one of its replicas.
    pub lacks_room: bool,
    /// The node whose disk refuses publishes, if the tier says that one does.
    pub full_node: u64,
    /// How many bytes of settled messages to give up before their time.
    pub early_trim_bytes: u64,
    /// Whether clients keep any of its shards busy.
    pub busy: bool,
}

/// A group member and its connection, as a shard knows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscriber {
    pub member: MemberId,
    pub connection: ConnectionId,
}

/// Changes to a group's members, and to the owners of its partitions.
#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub correlation_id: u64,
    pub group: GroupId,
    /// The group's membership epoch and assignment epoch.
    pub epochs: (u32, u32),
    /// Partitions, each with its new owner.
    pub subscribers: Vec<(PartitionId, Option<Subscriber>)>,
    /// Members that the shard may not know yet. In a shared group they need own nothing.
    pub joined: Vec<Subscriber>,
    /// A member that has left.
    pub left: Option<MemberId>,
}

/// From a shard's replica to its own node's agent.
#[derive(Debug)]
pub enum FromReplica {
    /// Its state, when that changes and a few times a second.
    Status(ShardStatus),
    /// The replicas that are in sync, while it leads.
    InSync(BTreeSet<u64>),
    /// Settled messages of these topics go before the node's `retention_ms`.
    TrimmedEarly(Vec<TopicId>),
    /// A report on the replica itself.
    Described(u64, Box<ShardReport>),
    Stopped,
}

/// From a shard to the catalog's leader.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromShard {
    /// Its state, when that changes and about once a second.
    ShardStatus(ShardStatus),
    /// The command with this serial is committed.
    CommandApplied(u64, Tally),
    /// The unsettled bytes that it holds, of topics that have a quota. `None` if one has no longer.
    Usage(Vec<(TopicId, Option<u64>)>),
    /// A topic whose default age is a limit has messages that are not Kafka's. It is repeated until
    /// that ends.
    WrittenNatively(TopicId),
    /// About the Kafka groups that it coordinates.
    Groups(GroupNews),
    /// The assignment with this correlation id is in effect.
    Assigned(u64),
    Figures(u64, Box<Figures>),
    Inventory(u64, Box<Inventory>),
    /// The status of its Raft group, whenever that changes.
    GroupStatus(Option<GroupStatus>),
    /// Its part of a snapshot, if it leads.
    Frozen(u64, Option<LogSnapshot>),
    /// Whether it stayed leader, and told clients nothing, until [`SnapshotMessage::Thaw`].
    Confirmed(u64, bool),
    /// The answer to a read from a pinned snapshot.
    Batches(u64, Result<Vec<Bytes>, RequestError>),
}

impl FromShard {
    /// The id of the request that it answers, if the router tracks that request.
    pub(crate) fn correlation_id(&self) -> u64 {
        match *self {
            Self::Assigned(id) | Self::Batches(id, _) => id,
            _ => ReplyTo::NO_ID,
        }
    }
}

/// What the catalog's commands have made of a shard.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub serial: u64,
    pub topics: BTreeMap<TopicId, ShardTopic>,
    /// The topics that it has messages of, though a salvage lost the command that created them.
    pub strays: BTreeMap<TopicId, ShardTopic>,
    pub groups: BTreeMap<GroupId, ShardGroup>,
    /// How many times its log has been salvaged since this node started.
    pub salvages: u64,
}

/// What a shard tells the controller of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardStatus {
    pub role: Role,
    /// Its leader epoch, while it takes writes.
    pub serving: Option<u64>,
    /// Whether the last leader handed over to it.
    pub took_over: bool,
    /// Whether it serves reads in place of a leader.
    pub stands_in: bool,
    /// The index of the last entry that it applied, up to a few ticks ago.
    pub applied: u64,
    /// The serial of the last command that it applied.
    pub serial: u64,
    /// The timeline that its new messages belong to.
    pub timeline: u32,
    /// Whether its figures are as new as any that it showed before.
    pub current: bool,
    /// Whether it has yet to win back its vote.
    pub rejoining: bool,
    /// Whether a follower is away or behind.
    pub lagging: bool,
    /// Whether its disk does not answer.
    pub stalled: bool,
    /// Whether it is behind, and waits for room on its disk.
    pub lacks_room: bool,
    /// Whether it is freeing space.
    pub reclaiming: bool,
    /// Whether it knows of messages that it cannot read.
    pub repairing: bool,
    /// Whether clients keep it busy.
    pub busy: bool,
    /// The size of its messages, up to a second ago.
    pub held_bytes: u64,
    /// The size of its files.
    pub disk_bytes: u64,
    /// The free space of their file system.
    pub disk_free_bytes: u64,
}

/// What a report still needs of a shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scope {
    pub from: PartitionId,
    /// The topic at which to stop, which is left out.
    pub until: TopicId,
    /// Only groups of this name, and their topics.
    pub group: Option<String>,
    /// Whether to find the ages of the oldest unsettled messages, which can take the disk.
    pub ages: bool,
}

impl Scope {
    /// Every topic and group, without ages.
    pub const ALL: Self =
        Self { from: PartitionId(0), until: TopicId(u64::MAX), group: None, ages: false };
}

/// One slice of a shard's part of a report.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figures {
    /// Its partitions, in order.
    pub topics: Vec<TopicFigures>,
    pub rest: Rest,
}

/// What follows a slice of figures.
#[derive(Debug, Serialize, Deserialize)]
pub enum Rest {
    /// More, which has to be asked for.
    More(Scope),
    /// Only the shard itself, and its samples of end-to-end latency, each with its count.
    End(Box<ShardReport>, Vec<(u64, u64)>),
}

/// Some of a topic's partitions on one shard, as they were at one moment.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TopicFigures {
    /// The first of the partitions.
    pub first: PartitionId,
    pub counters: Counters,
    pub deduplicated: u64,
    pub disk_bytes: u64,
    pub unsettled_bytes: u64,
    /// The messages that are not due yet.
    pub scheduled: u64,
    pub unread: u64,
    /// Each a partition's number, or `u16::MAX` for scheduled messages, and a range of sequences.
    pub damaged: Vec<(u16, u64, u64)>,
    pub partitions: Vec<PartitionReport>,
    /// In the order of the groups.
    pub groups: Vec<(GroupId, ProgressReport)>,
}
