//! One simulated node: its disks, its superblock, and the messages between its drivers.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use fastrand::Rng;
use futures_lite::future::block_on;
use mortarmq_storage::Result;
use mortarmq_storage::disk::SimDisk;

use super::calls::End;
use super::network::Network;
use super::process::{Drivers, Turn};
use super::replica::{SimReplica, Work};
use super::settings::{SHARDS, peer_address, policy};
use super::slot::nudge;
use crate::backup::new_cluster;
use crate::catalog::Catalog;
use crate::cluster::{DiskLimits, Health, Identity, Member, Members, NodeOptions, Phase, Release};
use crate::controller::Controller;
use crate::memory::{Pool, Use};
use crate::messages::driver::{Arrival, Driver};
use crate::messages::internal::{Envelope, LifecycleCommand};
use crate::messages::remote::{Reply, RpcClientMessage};
use crate::messages::{ControllerMessage, Event, ToConnection, ToController, ToShard};
use crate::model::{ConnectionId, GroupName, Now, ShardId};
use crate::replication::{Background, Replica, ReplicaOptions, Task, create_log, found_log};
use crate::shard::{ReplicatedShard, Shard};
use crate::stored::superblock::Superblock;

/// Small enough that a short run rotates, reclaims and repacks, and reads from the disk.
const SEGMENT_BYTES: u64 = 48 << 10;

#[derive(Default)]
enum Life {
    #[default]
    Down,
    Recovering(Task<Result<Controller>>),
    Up(Box<Drivers>),
}

#[derive(Default)]
pub struct Node {
    pub id: u64,
    /// One disk for each Raft group of which it has a directory.
    pub disks: BTreeMap<GroupName, SimDisk>,
    life: Life,
    pool: Rc<Pool>,
    /// It is down, or frozen, until this time.
    pub paused_until_ms: u64,
    /// When it was told to stop.
    told_to_stop_ms: Option<u64>,
    /// Rises at each crash, which ends every connection. It is unique across nodes.
    pub incarnation: u64,
    pub health: Health,
    /// Whether its map has a leader for every shard.
    pub knows_leaders: bool,
    started_ms: u64,
    pub now: Now,
    /// How far its wall clock is ahead.
    pub skew_ms: i64,
    pub superblock: Superblock,
    /// Whether its next start makes it a cluster of one.
    pub force: bool,
    /// Whether its next start may give up what is damaged.
    pub salvage: bool,
    /// The incarnation of each peer that it is linked to.
    links: BTreeMap<u64, u64>,
    /// What its listeners have yet to take.
    pub events: Vec<Event>,
    /// The rare things that have happened, until the world counts them.
    pub noted: Vec<&'static str>,
    /// The deliveries that it has made while it could not commit, until the oracle takes them.
    pub doubtful: Vec<(u16, u64)>,
    /// The replicas that it has deleted, until the world takes them to check.
    pub deleted: Vec<GroupName>,
}

impl Node {
    /// One of the nodes that form a cluster.
    pub fn found(id: u64, voters: Vec<u64>, spreads_leaders: bool, rng: &mut Rng) -> Self {
        let phase =
            Phase::Bootstrapped(Identity { cluster_id: 1, shards: SHARDS, spreads_leaders });
        let mut node = Self::blank(Superblock::new(id, voters, phase));
        for group in BTreeSet::from_iter(GroupName::all(SHARDS)) {
            let disk = Rc::new(node.disk(group, rng));
            block_on(create_log(disk, &node.options(rng))).expect("a new disk is sound");
        }
        node
    }

    /// A node that has no logs yet.
    pub fn blank(superblock: Superblock) -> Self {
        Self {
            id: superblock.node_id,
            incarnation: superblock.node_id << 32,
            superblock,
            pool: Pool::new(policy().memory_max_bytes, 1),
            ..Self::default()
        }
    }

    pub fn disk(&mut self, group: GroupName, rng: &mut Rng) -> SimDisk {
        self.disks.entry(group).or_insert_with(|| SimDisk::new(rng.u64(..))).clone()
    }

    pub fn shard_count(&self) -> u16 {
        self.identity().shards
    }

    fn identity(&self) -> Identity {
        self.superblock.phase.identity().expect("it starts formed")
    }

    /// The members, as its superblock has them.
    pub fn members(&self) -> Members {
        let founder =
            |id: &u64| (*id, Member { peer: Some(peer_address(*id)), ..Member::default() });
        let founders = || {
            let nodes = self.superblock.voters.iter().map(founder).collect();
            Members { nodes, ..Members::default() }.founding(self.identity())
        };
        self.superblock.members().cloned().unwrap_or_else(founders)
    }

    /// Adopts a newer member list, from its catalog or from a peer's handshake.
    pub fn learn(&mut self, members: Members) {
        if let Life::Up(running) = &mut self.life
            && members.revision > self.superblock.revision()
        {
            self.superblock.take_members(&members);
            running.controller.inbox.push_back(ControllerMessage::Members(members.into()));
        }
    }

    pub fn options(&self, rng: &mut Rng) -> ReplicaOptions {
        ReplicaOptions {
            node_id: self.id,
            members: self.members().into(),
            segment_bytes: SEGMENT_BYTES,
            share_bytes: 64 << 20,
            open_files: 4,
            salvage: self.salvage,
            unused_term: 100_000 * (u64::from(self.incarnation as u32) + 1),
            seed: rng.u64(..),
            background: Background::inline(),
        }
    }

    fn recover(&mut self, rng: &mut Rng) -> Task<Result<Controller>> {
        let (shards, options, is_forced) = (self.shard_count(), self.options(rng), self.force);
        let disk = Rc::new(self.disk(GroupName::Catalog, rng));
        let forced = GroupName::all(shards).filter(|_| is_forced);
        let forced = forced.map(|group| (group, Rc::new(self.disk(group, rng)) as _)).collect();
        let node_options =
            NodeOptions { own_peer: Some(peer_address(self.id)), ..NodeOptions::default() };
        let limits = DiskLimits {
            max_bytes: None,
            reserve_bytes: 0,
            shard_reserve_bytes: SEGMENT_BYTES,
            file_system_bytes: 1 << 40,
        };
        Box::pin(async move {
            new_cluster::force(forced, &options).await?;
            Controller::open(disk, options, shards, policy(), limits, node_options).await
        })
    }

    pub fn running(&self) -> Option<&Drivers> {
        if let Life::Up(running) = &self.life { Some(running) } else { None }
    }

    /// Whether it runs, and is not frozen.
    pub fn is_awake(&self, ms: u64) -> bool {
        self.running().is_some() && ms >= self.paused_until_ms
    }

    pub fn catalog(&self) -> Option<(&Replica, &Catalog)> {
        Some(self.running()?.controller.driver.parts())
    }

    pub fn shard(&self, id: ShardId) -> Option<(&Replica, &Shard)> {
        let ReplicatedShard { replica, shard, .. } = self.running()?.replicas.get(&id)?.shard()?;
        Some((replica, shard))
    }

    pub fn shards(&self) -> impl Iterator<Item = (ShardId, &Replica, &Shard)> + Clone {
        let ids = self.running().into_iter().flat_map(|running| running.replicas.keys());
        ids.filter_map(|id| self.shard(*id).map(|(replica, shard)| (*id, replica, shard)))
    }

    pub fn replica(&self, group: GroupName) -> Option<&Replica> {
        match group {
            GroupName::Catalog => Some(self.catalog()?.0),
            GroupName::Shard(id) => Some(self.shard(id)?.0),
        }
    }

    /// The replicas that are running on this node, the catalog's included.
    pub fn replicas(&self) -> impl Iterator<Item = (GroupName, &Replica)> {
        let shards = self.shards().map(|(id, replica, _)| (GroupName::Shard(id), replica));
        self.catalog().map(|(replica, _)| (GroupName::Catalog, replica)).into_iter().chain(shards)
    }

    /// Whether it runs every replica that is assigned to it.
    fn is_open(&self) -> bool {
        let members = self.members();
        let mut assigned =
            GroupName::all(self.shard_count()).filter(|group| members.hosts(*group, self.id));
        self.running().is_some() && assigned.all(|group| self.replica(group).is_some())
    }

    /// Tells it which incarnation of a peer it has a link to, if any.
    pub fn link(&mut self, peer: u64, incarnation: Option<u64>) {
        if let Life::Up(running) = &mut self.life
            && self.links.get(&peer).copied() != incarnation
        {
            self.links.remove(&peer);
            self.links.extend(incarnation.map(|incarnation| (peer, incarnation)));
            let release = incarnation.map(|_| Release::own());
            for slot in running.replicas.values_mut().filter_map(SimReplica::running) {
                slot.arrive(peer, Arrival::Linked(release.clone()), self.now);
            }
            running.controller.arrive(peer, Arrival::Linked(release), self.now);
        }
    }

    /// Whether it is up, with no replica that is rejoining, checkpointing or known to be damaged.
    pub fn is_whole(&self) -> bool {
        let is_whole = |replica: &Replica| {
            !replica.is_rejoining()
                && !replica.is_checkpointing()
                && replica.damage().next().is_none()
        };
        self.is_open() && self.replicas().all(|(_, replica)| is_whole(replica))
    }

    /// Does what SIGTERM does. It starts again a moment after it has stopped.
    pub fn begin_stop(&mut self, ms: u64) {
        if self.running().is_some() {
            self.told_to_stop_ms.get_or_insert(ms);
            self.post(Envelope::Controller(ControllerMessage::HandOver));
        }
    }

    /// Whether its listeners take no more connections, and end those that they have.
    pub fn is_draining(&self, ms: u64) -> bool {
        self.told_to_stop_ms.is_some_and(|told_ms| ms >= told_ms + Controller::NOTICE_MS)
    }

    pub fn drained(&mut self) {
        self.post(Envelope::Controller(ControllerMessage::Stop));
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.running().is_some_and(|running| running.controller.driver.is_stopped())
    }

    pub fn power_cut(&mut self, until_ms: u64) {
        self.told_to_stop_ms = None;
        (self.life, self.health, self.paused_until_ms) = (Life::Down, Health::STARTING, until_ms);
        self.incarnation += 1;
        self.events.clear();
        self.links.clear();
        self.disks.values().for_each(SimDisk::power_cut);
    }

    /// Reports damage that one of the simulator's reads has found, so that the replica repairs it.
    pub fn report(&mut self, shard: ShardId, damage: mortarmq_storage::Damage) {
        if let Life::Up(running) = &mut self.life
            && let Some(slot) = running.replicas.get_mut(&shard).and_then(SimReplica::running)
        {
            slot.driver.replica.damaged(damage);
        }
    }

    /// Sends a connection's message to a shard's leader.
    pub fn send(&mut self, from: ConnectionId, shard: ShardId, message: ToShard) {
        self.post(Envelope::for_shard(from, shard, message));
    }

    /// Sends a connection's message to the catalog's leader.
    pub fn tell(&mut self, from: ConnectionId, message: ToController) {
        self.post(Envelope::for_controller(from, message));
    }

    fn post(&mut self, envelope: Envelope) {
        let Life::Up(running) = &mut self.life else { return };
        let (rpc_client, controller) =
            (&mut running.rpc_client.inbox, &mut running.controller.inbox);
        match envelope {
            Envelope::Shard(shard, message) => {
                running.replicas.entry(shard).or_default().slot.deliver(message)
            }
            Envelope::LifecycleCommand(shard, order) => {
                running.replicas.entry(shard).or_default().slot.order(order)
            }
            Envelope::Controller(message) => controller.push_back(message),
            Envelope::RpcClient(_, message) => rpc_client.push_back(message),
            Envelope::Order(shard, term, message) => {
                rpc_client.push_back(RpcClientMessage::Order(shard, term, message))
            }
            Envelope::Reply(to, reply) if to.connection.node_id == self.id => {
                rpc_client.push_back(RpcClientMessage::Reply(to, reply))
            }
            Envelope::Reply(to, reply) => running.rpc_server.inbox.push_back((to, reply)),
            Envelope::HangUp(peer) => running.set_call(End::RpcServer, peer, None, self.now),
            Envelope::Core(_, event) => self.events.push(event),
            Envelope::Health(health) => {
                self.health = health;
                self.events.push(Event::Health(health));
            }
            Envelope::Map(map) => {
                self.knows_leaders = map.shards.iter().all(Option::is_some);
                rpc_client.push_back(RpcClientMessage::Map(map.clone()));
                self.events.push(Event::Map(map));
            }
            // The listeners take it in this step, before they read another request.
            Envelope::Catalog(snapshot) => {
                controller.push_back(ControllerMessage::Installed(snapshot.index));
                self.events.push(Event::Catalog(snapshot));
            }
            Envelope::Members(members) => self.learn(members),
            Envelope::Probe(correlation_id, ..) => {
                controller.push_back(ControllerMessage::Probed(correlation_id, Ok(())))
            }
        }
    }

    /// Advances the node to `ms`. `peers` has every node that has ever had an RPC link.
    pub fn step(
        &mut self,
        ms: u64,
        peers: &BTreeSet<u64>,
        network: &mut Network,
        rng: &mut Rng,
    ) -> Result<()> {
        let unix_ms = (1_800_000_000_000 + ms).saturating_add_signed(self.skew_ms);
        self.now = Now { uptime_us: (ms - self.started_ms) * 1000, unix_us: unix_ms * 1000 };
        // Every other second the caches have to give nearly all their memory back.
        let mut pressure = self.pool.claim(Use::Answers);
        pressure.set((ms / 1000 + self.id) % 2 * policy().memory_max_bytes / 3 * 2);
        match &mut self.life {
            Life::Up(_) if ms < self.paused_until_ms => {}
            Life::Up(_) => {
                self.carry_out_orders(rng);
                self.run(peers, &mut Turn { id: self.id, ms, now: self.now, network, rng })?;
                self.salvage = self.salvage && !self.is_open();
            }
            Life::Down => {
                network.arrivals(self.id, ms);
                if ms >= self.paused_until_ms {
                    (self.life, self.started_ms) = (Life::Recovering(self.recover(rng)), ms);
                }
            }
            Life::Recovering(recovery) => {
                if let Some(controller) = nudge(recovery)? {
                    let process = Drivers::new(controller, self.id, rng.u64(..));
                    (self.life, self.force) = (Life::Up(Box::new(process)), false);
                }
            }
        }
        Ok(())
    }

    fn carry_out_orders(&mut self, rng: &mut Rng) {
        let Life::Up(running) = &mut self.life else { return };
        let replicas = running.replicas.iter_mut();
        let orders = replicas.filter_map(|(id, replica)| Some((*id, replica.next_order()?)));
        for (id, order) in orders.collect::<Vec<_>>() {
            let group = GroupName::Shard(id);
            let work = match order {
                LifecycleCommand::Open(members) => {
                    let disk = Rc::new(self.disk(group, rng));
                    let options = ReplicaOptions { members, ..self.options(rng) };
                    let host = (0, self.pool.clone());
                    Work::Opening(Box::pin(ReplicatedShard::open(
                        disk,
                        options,
                        id,
                        policy(),
                        host,
                    )))
                }
                LifecycleCommand::Found(voters) => {
                    self.disks.remove(&group);
                    let (disk, options) = (Rc::new(self.disk(group, rng)), self.options(rng));
                    Work::Bootstrapping(Box::pin(async move {
                        found_log(disk, &options, voters, &mut Shard::new(id, policy(), 0)).await
                    }))
                }
                LifecycleCommand::Delete => {
                    self.deleted.extend(self.disks.remove(&group).map(|_| group));
                    continue;
                }
                LifecycleCommand::Rest => continue,
            };
            let Life::Up(running) = &mut self.life else { return };
            running.replicas.entry(id).or_default().work = work;
        }
    }

    fn run(&mut self, peers: &BTreeSet<u64>, turn: &mut Turn<'_>) -> Result<()> {
        let Life::Up(running) = &mut self.life else { return Ok(()) };
        for (from, group, arrival) in turn.network.arrivals(self.id, turn.ms) {
            if !self.superblock.has_removed(from) {
                running.receive(from, group, arrival, turn);
            }
        }
        for &peer in peers {
            for end in [End::RpcClient, End::RpcServer] {
                running.attend(end, peer, turn);
            }
        }
        for (envelope, committing) in running.step(turn)? {
            match &envelope {
                Envelope::HangUp(peer) => {
                    turn.network.calls.hang_up(End::RpcServer, self.id, *peer)
                }
                Envelope::Core(_, Event::Message(_, ToConnection::Delivered { runs, .. }))
                | Envelope::Reply(_, Reply::Client(ToConnection::Delivered { runs, .. }))
                    if !committing =>
                {
                    let ids = runs.iter().flat_map(|run| {
                        run.deliveries().map(|(id, _)| (run.partition.number(), id))
                    });
                    self.doubtful.extend(ids);
                }
                Envelope::Core(_, Event::Message(_, ToConnection::Called { .. })) => {
                    self.noted.push("called in a shared group")
                }
                Envelope::Core(_, Event::Message(_, ToConnection::Lost(..))) => {
                    self.noted.push("lost a shard's leader")
                }
                _ => {}
            }
            self.post(envelope);
        }
        Ok(())
    }
}
