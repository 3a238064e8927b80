//! The stored bytes of groups and of the slots. `stored/golden` pins them.

use std::collections::BTreeMap;

use bytes::Bytes;
use mortarmq_storage::layout;

use super::messages::{GenerationId, Profile, RebalancePhase};
use super::slots::CoordinatorSlots;
use super::state::{GroupChange, GroupMember, GroupState, GroupStates};
use crate::model::{MemberId, ShardId};

layout! { struct CoordinatorSlots(Vec<ShardId>) }
layout! { struct GenerationId { shard: ShardId, number: u64 } }

layout! { enum GroupChange {
    0 => Invited(id: String, session_ms: u64),
    1 => Joined { id: String, former: String, member: Box<GroupMember> },
    2 => Removed { id: String, has_left: bool },
    3 => Rebalancing,
    4 => Generation { number: u64, protocol: String, leader: String },
    5 => Assigned(assignments: Vec<(String, Bytes)>),
    6 => Forgotten,
} }

layout! { struct GroupStates { by_name: BTreeMap<String, GroupState> } skip { bytes } }
layout! {
    struct GroupState {
        phase: RebalancePhase,
        generation: i32,
        generation_number: Option<u64>,
        protocol_type: String,
        protocol: String,
        leader: String,
        members: BTreeMap<String, Box<GroupMember>>,
        invited: BTreeMap<String, u64>,
        was_left: bool,
    }
}
layout! { enum RebalancePhase { 0 => Empty, 1 => Joining, 2 => Syncing, 3 => Stable } }
layout! {
    struct GroupMember {
        number: MemberId,
        instance: Option<String>,
        profile: Profile,
        assignment: Bytes,
    }
}
layout! {
    struct Profile {
        client_id: String,
        address: String,
        session_ms: u64,
        rebalance_ms: u64,
        protocol_type: String,
        protocols: Vec<(String, Bytes)>,
        topics: Vec<String>,
        awaits_id: bool,
        can_skip_assignment: bool,
    }
}
