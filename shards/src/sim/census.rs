//! Grows a cluster without faults, and counts what it costs while it is idle.

use super::clients::{Client, Line, Link};
use super::recruiter::newest;
use super::{Phase, STEP_MS, Tally, World};
use crate::messages::{AdminRequest, ToConnection};
use crate::model::{MemberPhase, Order, ScaleChange};
use crate::stored::encode;

const PATIENCE_MS: u64 = 600_000;
const IDLE_S: u64 = 10;

struct Builder {
    nodes: u64,
    shards: u16,
    asking: bool,
}

impl Client for Builder {
    fn connected(&mut self, _: &mut Link<'_>) {
        self.asking = false;
    }

    fn on_message(&mut self, _: ToConnection, _: &mut Link<'_>) {
        self.asking = false;
    }

    fn act(&mut self, link: &mut Link<'_>) {
        let members = newest(link.world);
        let (id, unchanged) = (members.nodes.len() as u64 + 1, ScaleChange::default());
        let request = match () {
            () if self.asking
                || members.nodes.values().any(|member| member.phase != MemberPhase::Active) =>
            {
                return;
            }
            () if members.scale.replicas.is_none() => AdminRequest::Configure(ScaleChange {
                replicas: Some(Some(3)),
                spreads_leaders: Some(true),
                ..unchanged
            }),
            () if id <= self.nodes => {
                let (peer, client) = (format!("10.0.0.{id}:7001"), format!("10.0.0.{id}:7000"));
                link.world.last_id = id;
                AdminRequest::Order(
                    id,
                    Order::Add { peer, client, zone: Some(format!("zone-{}", id % 4)) },
                )
            }
            () if members.scale.shards < self.shards => {
                AdminRequest::Configure(ScaleChange { shards: Some(self.shards), ..unchanged })
            }
            () => return,
        };
        self.asking = true;
        link.ask(request);
    }

    fn is_waiting(&self) -> bool {
        self.asking
    }

    fn is_done(&self) -> bool {
        !self.asking
    }
}

/// Counts the links, messages and catalog bytes of an idle cluster with three replicas.
pub fn census(nodes: u64, shards: u16) -> Tally {
    let mut world = World::new(3, fastrand::Rng::with_seed(0));
    let (mut builder, mut line) = (Builder { nodes, shards, asking: false }, Line::new(0));
    world.phase = Phase::Calm;
    while world.nodes.len() as u64 != nodes
        || world.nodes[0].shard_count() < shards
        || !world.ms.is_multiple_of(1000)
        || !world.is_healthy()
    {
        assert!(world.ms < PATIENCE_MS, "{}", super::oracle::describe(&world.nodes));
        world.ms += STEP_MS;
        world.step_nodes();
        line.step(&mut builder, &mut world);
    }
    world.network.start_counting();
    for _ in 0..IDLE_S * 1000 / STEP_MS {
        world.ms += STEP_MS;
        world.step_nodes();
    }
    let (_, catalog) = world.nodes[0].catalog().expect("it is healthy");
    Tally::from([
        ("Raft links", world.network.group_links() as u64),
        ("RPC links, with one executor on each node", world.network.calls.len() as u64),
        ("messages a second", world.network.sent.0 / IDLE_S),
        ("bytes a second", world.network.sent.1 / IDLE_S),
        ("catalog bytes", catalog.encode().len() as u64),
        ("bytes of the members and their assignments", encode(&newest(&world)).len() as u64),
    ])
}
