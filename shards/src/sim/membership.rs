//! Whether the nodes are what their member list says that they should be.

use super::node::Node;
use crate::cluster::placement::{self, Site};
use crate::cluster::{Member, Members};
use crate::model::{GroupName, ShardId};
use crate::replication::Replica;

/// Whether the running nodes are exactly the members, and each has all its votes.
pub fn is_at_rest(nodes: &[Node], members: &Members) -> bool {
    let votes = |(group, replica): (GroupName, &Replica)| {
        let mut ids = members.nodes.keys().chain(&members.removed);
        ids.all(|id| replica.is_voter(*id) == members.phase_in(group, *id).is_some())
    };
    members.nodes.len() == nodes.len()
        && is_arranged(nodes, members)
        && nodes.iter().all(|node| {
            node.superblock.revision() == members.revision && node.replicas().all(votes)
        })
}

/// Whether the cluster is laid out as its settings say: no replica is left over, and every shard is
/// led by its assigned leader.
fn is_arranged(nodes: &[Node], members: &Members) -> bool {
    if members.shards < members.scale.shards {
        return false;
    }
    let assignments = &members.assignments;
    let catalog_leader = nodes.iter().find_map(|node| node.health.leader_id);
    let site = |(&node_id, member): (&u64, &Member)| Site {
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
    let replicas = members.scale.replicas_among(sites.len());
    let targets = placement::targets(&sites, &assignments.shards, replicas);
    targets.iter().zip(&assignments.shards).all(|(target, shard)| shard.phases.keys().eq(target))
        && nodes.iter().all(is_as_assigned)
}
