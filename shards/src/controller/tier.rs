//! The one place where the health tier is computed.

use crate::messages::internal::ShardStatus;
use crate::model::{Reason, Role, Tier};

/// What the tier depends on.
pub(super) struct Signs<'a> {
    pub started: bool,
    pub role: Role,
    /// What the leader last said, if this node follows one.
    pub leaders_tier: Option<Tier>,
    /// Each shard's last status, or `None` if it has fallen silent.
    pub shards: &'a [Option<ShardStatus>],
    pub catalog_lagging: bool,
    pub catalog_stalled: bool,
    pub storage_full: bool,
}

pub(super) fn tier(signs: &Signs<'_>) -> Tier {
    match signs.role {
        _ if !signs.started => Tier::ReadOnly(Reason::Starting),
        Role::Candidate => Tier::ReadOnly(Reason::NoQuorum),
        Role::Follower => signs.leaders_tier.unwrap_or(Tier::ReadOnly(Reason::NoQuorum)),
        Role::Leader => {
            let node = match (signs.catalog_stalled, signs.storage_full, signs.catalog_lagging) {
                (true, ..) => Tier::ReadOnly(Reason::ShardStalled),
                (_, true, _) => Tier::ReadOnly(Reason::StorageFull),
                (.., true) => Tier::Soft,
                _ => Tier::Healthy,
            };
            signs.shards.iter().map(shard_tier).fold(node, Tier::max)
        }
    }
}

pub(super) fn shard_tier(status: &Option<ShardStatus>) -> Tier {
    match status {
        None | Some(ShardStatus { stalled: true, .. }) => Tier::ReadOnly(Reason::ShardStalled),
        Some(ShardStatus { serving: None, .. }) => Tier::ReadOnly(Reason::NoQuorum),
        Some(ShardStatus { lagging: true, .. }) => Tier::Soft,
        Some(_) => Tier::Healthy,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::fixtures::WELL;

    #[test]
    fn the_tier_is_the_worst_over_the_shards() {
        for (role, storage_full, other, expected) in [
            (Role::Leader, false, Some(WELL), Tier::Healthy),
            (Role::Leader, false, Some(ShardStatus { lagging: true, ..WELL }), Tier::Soft),
            (
                Role::Leader,
                true,
                Some(ShardStatus { lagging: true, ..WELL }),
                Tier::ReadOnly(Reason::StorageFull),
            ),
            (
                Role::Leader,
                true,
                Some(ShardStatus { serving: None, ..WELL }),
                Tier::ReadOnly(Reason::NoQuorum),
            ),
            (
                Role::Leader,
                false,
                Some(ShardStatus { stalled: true, ..WELL }),
                Tier::ReadOnly(Reason::ShardStalled),
            ),
            (Role::Leader, false, None, Tier::ReadOnly(Reason::ShardStalled)),
            (Role::Follower, true, None, Tier::Soft),
            (Role::Candidate, false, Some(WELL), Tier::ReadOnly(Reason::NoQuorum)),
        ] {
            let signs = Signs {
                started: true,
                role,
                leaders_tier: Some(Tier::Soft),
                shards: &[Some(WELL), other],
                catalog_lagging: false,
                catalog_stalled: false,
                storage_full,
            };
            assert_eq!(tier(&signs), expected, "{role:?} {other:?}");
            assert_eq!(tier(&Signs { started: false, ..signs }), Tier::ReadOnly(Reason::Starting));
        }
    }
}
