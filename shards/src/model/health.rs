//! The node's health tier, which the probe, the gauge, the CLI and the write path all share.

/// How well writes are protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Every node is in sync.
    Healthy,
    /// A majority is in sync.
    Soft,
    /// Writes are refused.
    ReadOnly(Reason),
}

/// Why writes are refused, from the mildest reason to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    /// The number that the gauge, the probe and the CLI print.
    pub fn quorum_state(self) -> u8 {
        match self {
            Self::Healthy => 0,
            Self::Soft => 1,
            Self::ReadOnly(_) => 2,
        }
    }
}

/// The node's part in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It serves clients. A single node always leads, once it has started.
    Leader,
    /// It sends clients to the leader.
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

/// What the node knows of itself and its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    /// The worst tier over the shards. A follower has its leader's.
    pub tier: Tier,
    /// The node's part.
    pub role: Role,
    /// The leader's node id, if one is known.
    pub leader_id: Option<u64>,
    /// The catalog's term.
    pub leader_epoch: u64,
}

impl Health {
    /// The health of a node that has not yet recovered.
    pub const STARTING: Self = Self {
        tier: Tier::ReadOnly(Reason::Starting),
        role: Role::Candidate,
        leader_id: None,
        leader_epoch: 0,
    };

    /// Whether this node acknowledges publishes.
    pub fn accepts_writes(&self) -> bool {
        self.role == Role::Leader && !matches!(self.tier, Tier::ReadOnly(_))
    }

    /// Whether this node serves consumers.
    pub fn serves_reads(&self) -> bool {
        self.role != Role::Follower && self.tier != Tier::ReadOnly(Reason::Starting)
    }
}
