//! What the unit tests of the controller's parts share.

use crate::messages::internal::ShardStatus;
use crate::model::Role;

/// A shard that leads, with nothing wrong.
pub const WELL: ShardStatus = ShardStatus {
    role: Role::Leader,
    leader_id: Some(1),
    serving: Some(1),
    stands_in: false,
    applied: 0,
    serial: 0,
    timeline: 0,
    current: true,
    rejoining: false,
    lagging: false,
    stalled: false,
    reclaiming: false,
    repairing: false,
    busy: false,
    held_bytes: 0,
    disk_bytes: 0,
    disk_free_bytes: 0,
};
