//! What the controller says of the cluster's nodes, and what a backup asks of it.

use mortarmq_storage::Range;
use serde::{Deserialize, Serialize};

use super::scale::{MemberPhase, Scale};
use crate::model::ShardId;

/// The cluster, as one node sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterStatus {
    pub scale: Scale,
    /// How many more members may fail before writes stop.
    pub may_fail: usize,
    /// The size of the messages that this node has.
    pub held_bytes: u64,
    /// By id.
    pub members: Vec<MemberStatus>,
    /// Empty once every member is up, in sync and has its assigned replicas.
    pub waits: Vec<Wait>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberStatus {
    pub node_id: u64,
    /// It counts as joining until it has every vote.
    pub phase: MemberPhase,
    /// Whether it answers.
    pub up: bool,
    /// Whether it has all of every log.
    pub in_sync: bool,
    /// Whether writes would go on without it.
    pub may_stop: bool,
    /// With an empty disk, it would form a cluster of its own.
    pub lacks_join: bool,
    /// The size of the messages that it has, as it last said.
    pub held_bytes: Option<u64>,
    /// The release that it ran when it was last heard, if it was.
    pub version: Option<String>,
    /// How many shards it holds.
    pub shards: usize,
    pub leads: usize,
}

/// Something that keeps a cluster from being at rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Wait {
    #[error("no node leads every shard")]
    Leader,
    #[error("node {0} is down")]
    Down(u64),
    #[error("node {0} has been added, and does not answer yet; start it with `join`")]
    Absent(u64),
    #[error("node {0} is catching up")]
    Behind(u64),
    #[error("node {0} is repairing damaged messages; if no peer has them, use `topics salvage`")]
    Repairing(u64),
    #[error("node {0} is leaving")]
    Leaving(u64),
    #[error("shard {0} has no leader")]
    Leaderless(u16),
    #[error("new shards are being made")]
    NewShards,
    #[error("{0} of the replicas have yet to move")]
    Moves(usize),
    #[error("{0} of the leaders have yet to take their places")]
    Leaders(usize),
    #[error("node {0} lacks the disk space for a replica; free some there, or add a node")]
    Cramped(u64),
}

/// A step of a backup. All but the first name a pinned snapshot by its id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BackupRequest {
    /// Take a snapshot, and keep its messages for as long as it is used. Answered with
    /// `PinnedSnapshot`.
    Begin,
    /// A page of the encoded snapshot, from this offset. Answered with `Bytes`.
    ClusterSnapshot(u64, usize),
    /// The same for a shard's state, which that leaves out. The page after the last is empty.
    State(u64, ShardId, usize),
    /// A shard's batches, from the start of these ranges on: at least one, and about so many bytes.
    /// Answered with `Bytes`.
    Read(u64, ShardId, Vec<Range>, usize),
    /// Answered with `Done`.
    End(u64),
}
