//! What a replica is told to do about leadership.

use serde::{Deserialize, Serialize};

/// What a replica does about leadership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ElectionPolicy {
    /// Campaign when the leader falls silent.
    Any,
    /// Campaign as soon as there is no leader.
    Lead,
    /// Hand over to this node. Campaign only because that node may be too far behind to win.
    Favour(u64),
    /// Hand over to the most up-to-date follower, and never campaign.
    Abstain,
}
