//! An operator who spreads a cluster, gathers it again, and changes its replicas and shards.

use super::clients::{Client, Link};
use super::node::Node;
use super::{SHARDS, World};
use crate::messages::{AdminRequest, ToConnection};
use crate::model::placement::{self, Site};
use crate::model::{GroupName, Members, ScaleChange, ShardId};

pub struct Arranger {
    is_active: bool,
    has_spread: bool,
    asking: bool,
}

impl Arranger {
    pub fn new(is_active: bool) -> Self {
        Self { is_active, has_spread: false, asking: false }
    }
}

impl Client for Arranger {
    fn connected(&mut self, _: &mut Link<'_>) {
        self.asking = false;
    }

    fn on_message(&mut self, message: ToConnection, _: &mut Link<'_>) {
        self.asking = false;
        self.has_spread |= matches!(message, ToConnection::Answer(Ok(_)));
    }

    fn act(&mut self, link: &mut Link<'_>) {
        let world = &mut *link.world;
        let odds = if self.has_spread { 150 } else { 3 };
        if !self.is_active || self.asking || !world.is_stormy() || !world.one_in(odds) {
            return;
        }
        let (rng, fewest, mut change) =
            (&mut world.rng, world.copies as u8, ScaleChange::default());
        let replicas = rng.choice([Some(fewest), Some(fewest), Some(fewest + 2), None]);
        match rng.u8(..5) {
            _ if !self.has_spread => {
                (change.spreads_leaders, change.replicas) = (Some(true), Some(Some(fewest)))
            }
            0 => change.replicas = replicas,
            1 => (change.spreads_leaders, change.replicas) = (Some(rng.bool()), Some(None)),
            2 => change.move_rate = Some(rng.bool().then(|| rng.u64(100_000..1_000_000))),
            _ => change.shards = Some(SHARDS + rng.u16(1..4)),
        }
        self.asking = true;
        link.ask(AdminRequest::Configure(change));
    }

    fn is_waiting(&self) -> bool {
        self.asking
    }

    fn is_done(&self) -> bool {
        !self.asking
    }
}

/// Whether the cluster is laid out as its settings say: no replica is left over, and every shard is
/// led by its assigned leader.
pub fn is_arranged(world: &World, members: &Members) -> bool {
    if members.shards < members.scale.shards {
        return false;
    }
    let assignments = &members.assignments;
    let catalog_leader = world.nodes.iter().find_map(|node| node.health.leader_id);
    let site = |(&node_id, member): (&u64, &crate::model::Member)| Site {
        node_id,
        zone: member.zone.clone(),
        is_up: true,
    };
    let sites: Vec<_> = members.nodes.iter().map(site).collect();
    let is_as_assigned = |node: &Node| {
        (0..members.shards).map(ShardId).all(|shard| {
            let group = GroupName::Shard(shard);
            let leads =
                node.replica(group).is_some_and(|replica| replica.leader() == Some(node.id));
            node.disks.contains_key(&group) == members.hosts(group, node.id)
                && leads == (members.preferred_leader(shard, catalog_leader) == Some(node.id))
        })
    };
    placement::moves(&sites, &assignments.shards, members.scale.replicas_among(sites.len()))
        .is_empty()
        && world.nodes.iter().all(is_as_assigned)
}

/// A node may delete its replica only once the shard has committed a configuration in which that
/// node is not a voter.
pub fn check_deletion(world: &World, id: u64, group: GroupName) {
    let replicas = world.nodes.iter().filter_map(|node| node.replica(group));
    let mut newest =
        replicas.filter(|replica| Some(&replica.applied()) == world.applied.get(&group));
    assert!(
        world.oracle.is_ruined || newest.all(|replica| !replica.is_voter(id)),
        "node {id} deleted {group}, where it votes"
    );
}
