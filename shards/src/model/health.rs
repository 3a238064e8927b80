//! The node's health tier, which the probe, the gauge, the CLI and the write path all share.

use serde::{Deserialize, Serialize};

/// How well writes are protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tier {
    /// Every node is in sync.
    Healthy,
    /// A majority is in sync.
    Soft,
    /// Writes are refused.
    ReadOnly(Reason),
}

/// Why writes are refused, from the mildest reason to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    /// A disk is at its high watermark, with nothing to reclaim.
    StorageFull,
    /// A shard's disk or core does not answer.
    ShardStalled,
    /// No majority can be reached.
    NoQuorum,
    /// The node is still recovering or joining.
    Starting,
}

impl Tier {
    /// Its word in `/healthz` and the log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Soft => "soft",
            Self::ReadOnly(_) => "read_only",
        }
    }

    /// The word for why it is read-only.
    pub fn reason(self) -> Option<&'static str> {
        let Self::ReadOnly(reason) = self else { return None };
        Some(match reason {
            Reason::StorageFull => "storage_full",
            Reason::ShardStalled => "shard_stalled",
            Reason::NoQuorum => "no_quorum",
            Reason::Starting => "starting",
        })
    }

    /// Whether writes are taken.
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

/// The node's role in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It leads the catalog. A single node always leads, once it has started.
    Leader,
    /// It sends clients to the leader, unless the cluster is spread.
    Follower,
    /// It knows of no leader, and serves consumers from what it has.
    Candidate,
}

impl Role {
    /// Its word in `/healthz` and the log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Leader => "leader",
            Self::Follower => "follower",
            Self::Candidate => "candidate",
        }
    }
}

/// Which leaders a node's clients reach through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// Only those on the node itself, since one node leads everything.
    Local,
    /// The leaders on any node, since the cluster is spread. Some shard takes writes.
    Writable,
    /// The leaders on any node, but no reachable shard takes writes.
    Unwritable,
}

/// What the node knows of itself and its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// The worst tier over the shards. A follower has its leader's.
    pub tier: Tier,
    /// The node's role.
    pub role: Role,
    /// The leader's node id, if one is known.
    pub leader_id: Option<u64>,
    /// The catalog's term.
    pub leader_epoch: u64,
    /// Which leaders the node's clients reach through it.
    pub reach: Reach,
}

impl Health {
    /// The health of a node that has not yet recovered.
    pub const STARTING: Self = Self {
        tier: Tier::ReadOnly(Reason::Starting),
        role: Role::Candidate,
        leader_id: None,
        leader_epoch: 0,
        reach: Reach::Local,
    };

    /// Whether this node acknowledges publishes.
    pub fn accepts_writes(&self) -> bool {
        match self.reach {
            Reach::Local => self.role == Role::Leader && self.tier.takes_writes(),
            reach => reach == Reach::Writable,
        }
    }

    /// Whether the cluster is spread.
    pub fn is_spread(&self) -> bool {
        self.reach != Reach::Local
    }

    /// The node that clients are sent to, if this one does not serve them.
    pub fn redirection(&self) -> Option<u64> {
        self.leader_id.filter(|_| self.role == Role::Follower && !self.is_spread())
    }

    /// Whether this node serves consumers.
    pub fn serves_reads(&self) -> bool {
        let serves =
            if self.is_spread() { self.leader_id.is_some() } else { self.role != Role::Follower };
        serves && self.tier != Tier::ReadOnly(Reason::Starting)
    }
}
