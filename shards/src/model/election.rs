//! What a replica is told to do about leadership.

/// What a replica does about leadership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElectionPolicy {
    /// Stand when the leader falls silent.
    Any,
    /// Stand as soon as there is no leader.
    Lead,
    /// Hand over to this node. Stand only because that node may be too far behind to win.
    Favour(u64),
    /// Hand over to whoever is furthest on, and never stand.
    Abstain,
}
