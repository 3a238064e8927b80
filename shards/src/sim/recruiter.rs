//! An operator who adds, removes and replaces nodes, and who forces a cluster when nothing else
//! helps.

use super::clients::{Client, Link};
use super::node::Node;
use super::{FAULTS_MS, RECOVERY_MS, World};
use crate::messages::{AdminAnswer, AdminRequest, ToConnection};
use crate::model::{GroupName, MemberPhase, Members, Order, Role};
use crate::replica::Replica;
use crate::stored::superblock::Superblock;

const NODES_MAX: usize = 9;

pub struct Recruiter {
    is_active: bool,
    asking: bool,
}

impl Recruiter {
    pub fn new(is_active: bool) -> Self {
        Self { is_active, asking: false }
    }
}

/// The newest member list that any node has.
pub fn newest(world: &World) -> Members {
    world.nodes.iter().max_by_key(|node| node.revision()).expect("a cluster has a node").members()
}

impl Client for Recruiter {
    fn connected(&mut self, _: &mut Link<'_>) {
        self.asking = false;
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        self.asking = false;
        if let ToConnection::Answer(Ok(AdminAnswer::Cluster(_))) = message {
            link.world.count("order taken");
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        let world = &mut *link.world;
        if !self.is_active || self.asking || !world.is_stormy() || !world.one_in(25) {
            return;
        }
        let members = newest(world);
        let active: Vec<_> = members
            .nodes
            .keys()
            .filter(|id| members.phase(**id) == Some(MemberPhase::Active))
            .collect();
        let id = *world.rng.choice(members.nodes.keys()).expect("a cluster has a node");
        // An order whose answer was lost may still be carried out, so the same node is named until
        // it has been.
        let leaver = world.leaver.filter(|id| {
            matches!(members.phase(*id), Some(MemberPhase::Joining | MemberPhase::Active))
        });
        let (id, order) = match leaver {
            Some(id) => (id, Order::Remove),
            None if active.len() > world.fewest && world.rng.u8(..3) > 0 => {
                if let Some(at) =
                    world.nodes.iter().position(|node| node.id == id).filter(|_| world.rng.bool())
                {
                    world.crash(at);
                    world.nodes[at].paused_until_ms = world.ms + 4000;
                }
                (*world.leaver.insert(id), Order::Remove)
            }
            None if members.nodes.len() < (world.founders + 2).min(NODES_MAX) => {
                world.last_id += 1;
                (
                    world.last_id,
                    Order::Add {
                        peer: world.last_id.to_string(),
                        client: String::new(),
                        zone: world
                            .rng
                            .choice([None, Some("a"), Some("b")])
                            .flatten()
                            .map(str::to_owned),
                    },
                )
            }
            None => return,
        };
        self.asking = true;
        link.ask(AdminRequest::Order(id, order));
    }

    fn is_waiting(&self) -> bool {
        self.asking
    }

    fn is_done(&self) -> bool {
        !self.asking
    }
}

/// Starts the nodes that have been added, and takes away those that have been removed. A dead one
/// may come back first, and then runs until a peer tells it.
pub fn start_and_stop_nodes(world: &mut World) {
    if world.nodes.iter().all(|node| node.revision() == 0) {
        return;
    }
    let members = newest(world);
    for &node_id in members.nodes.keys() {
        if world.nodes.iter().all(|node| node.id != node_id) && world.one_in(20) {
            let mut superblock =
                Superblock::new(node_id, members.voters(), world.nodes[0].superblock.phase);
            superblock.lineage.members = Some(members.clone());
            superblock.take_members(&members);
            world.nodes.push(Node::blank(superblock));
            world.count("node added");
        }
    }
    let has_witness = |id| world.nodes.iter().any(|node| node.id != id && node.has_removed(id));
    let is_gone = |node: &Node| {
        has_witness(node.id)
            && (node.has_removed(node.id)
                || (node.running().is_none() && node.id.is_multiple_of(2)))
    };
    if let Some(at) = world.nodes.iter().position(is_gone) {
        let node = world.nodes.remove(at);
        tracing::info!(ms = world.ms, node = node.id, "removed");
        world.count(if node.running().is_some() { "node removed" } else { "dead node removed" });
        world.network.reset(node.id, world.ms);
        world.nodes.iter_mut().for_each(|other| other.link(node.id, None));
    }
}

/// Whether the running nodes are exactly the members, and each has all its votes.
pub fn is_at_rest(world: &World) -> bool {
    let members = newest(world);
    let votes = |(group, replica): (GroupName, &Replica)| {
        let mut ids = members.nodes.keys().chain(&members.removed);
        ids.all(|id| replica.is_voter(*id) == members.phase_in(group, *id).is_some())
    };
    members.nodes.values().all(|member| member.phase == MemberPhase::Active)
        && members.nodes.len() == world.nodes.len()
        && super::arranger::is_arranged(world, &members)
        && world
            .nodes
            .iter()
            .all(|node| node.revision() == members.revision && node.replicas().all(votes))
}

/// Forces a new cluster if this one is stuck: a salvage can lose the entries that changed the
/// configuration, and leave a log whose voters are gone. Now and then the operator also gives up
/// early.
pub fn force_if_stuck(world: &mut World) {
    let is_late = world.ms > FAULTS_MS + RECOVERY_MS / 2
        && world.nodes.iter().any(|node| node.revision() > 0);
    if world.is_stormy()
        || world.is_healthy()
        || world.nodes.len() == 1
        || !(is_late || world.one_in(4))
    {
        return;
    }
    let leader = world.nodes.iter().position(|node| node.health.role == Role::Leader);
    let at = leader.unwrap_or_else(|| world.rng.usize(..world.nodes.len()));
    (0..world.nodes.len()).for_each(|at| world.crash(at));
    let mut node = world.nodes.swap_remove(at);
    node.superblock = Superblock::new(node.id, vec![node.id], node.superblock.phase);
    (node.force, world.network) = (true, Default::default());
    tracing::info!(ms = world.ms, node = node.id, "forced");
    world.nodes = vec![node];
    world.count("forced a new cluster");
}
