//! The node's health tier, which the probe, the gauge, the CLI and the write path all share.

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use strum::IntoStaticStr;

/// How well writes are protected.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    SmartDefault,
    IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Tier {
    /// Every node is in sync.
    Healthy,
    /// A majority is in sync.
    Soft,
    /// Writes are refused.
    #[default]
    ReadOnly(#[default(Reason::Starting)] Reason),
}

/// Why writes are refused, from the mildest reason to the gravest.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    /// A disk is at its high watermark, with nothing to reclaim.
    StorageFull,
    /// A shard's disk or core does not answer.
    ShardStalled,
    NoQuorum,
    /// The node is still recovering or joining.
    Starting,
}

impl Tier {
    /// Its word in `/healthz` and the log.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The word for why it is read-only.
    pub fn reason(self) -> Option<&'static str> {
        if let Self::ReadOnly(reason) = self { Some(reason.into()) } else { None }
    }

    pub fn takes_writes(self) -> bool {
        !matches!(self, Self::ReadOnly(_))
    }

    /// The number that the gauge, the probe and the CLI print.
    pub fn quorum_state(self) -> u8 {
        match self {
            Self::Healthy => 0,
            Self::Soft => 1,
            Self::ReadOnly(_) => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    /// It leads the catalog. A single node always leads, once it has started.
    Leader,
    /// Another node leads the catalog.
    Follower,
    /// It knows of no leader.
    Candidate,
}

impl Role {
    /// Its word in `/healthz` and the log.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// What the node knows of itself and its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// The worst tier over the catalog and the shards, as their leaders report it.
    pub tier: Tier,
    pub role: Role,
    /// The leader's node id, if one is known.
    pub leader_id: Option<u64>,
    /// The catalog's term.
    pub leader_epoch: u64,
    /// Whether some shard within reach takes writes.
    pub is_writable: bool,
    /// Whether consumers can join their groups through this node.
    pub serves_reads: bool,
    /// Whether leaders are spread over the nodes. If not, clients do best to go to the leader.
    pub spreads_leaders: bool,
    /// Whether it has been told to stop. It serves for a moment more, while its clients move.
    pub is_stopping: bool,
}

impl Default for Health {
    fn default() -> Self {
        Self::STARTING
    }
}

impl Health {
    /// The health of a node that has not yet recovered.
    pub const STARTING: Self = Self {
        tier: Tier::ReadOnly(Reason::Starting),
        role: Role::Candidate,
        leader_id: None,
        leader_epoch: 0,
        is_writable: false,
        serves_reads: false,
        spreads_leaders: false,
        is_stopping: false,
    };

    /// Whether a load balancer should send producers here.
    pub fn wants_producers(&self) -> bool {
        match self.spreads_leaders {
            _ if self.is_stopping => false,
            true => self.is_writable,
            false => self.role == Role::Leader && self.tier.takes_writes(),
        }
    }

    /// Whether it can serve the clients that it has. Consumers must reach a full disk to drain it.
    pub fn serves(&self) -> bool {
        self.is_writable || self.serves_reads
    }

    /// Whether a load balancer should send any new clients here.
    pub fn wants_clients(&self) -> bool {
        self.serves() && !self.is_stopping && (self.spreads_leaders || self.role != Role::Follower)
    }
}
