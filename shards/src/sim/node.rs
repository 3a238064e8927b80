//! One simulated node: its disks, its drivers, and the mail between them.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use futures_lite::future::block_on;
use mortarmq_storage::Result;
use mortarmq_storage::disk::SimDisk;

use super::SHARDS;
use super::network::{Arrival, Network};
use crate::controller::{Controller, DiskLimits, NodeOptions};
use crate::founding;
use crate::mail::driver::{Driver, Outbox};
use crate::mail::internal::{Broadcast, ControllerMail, Envelope};
use crate::mail::{Event, ToConnection};
use crate::model::bootstrap::{Identity, Phase};
use crate::model::{Health, Level, Member, Members, Now, Policy, ShardId};
use crate::replica::{Background, Replica, ReplicaOptions, Task};
use crate::shard::ReplicatedShard;
use crate::stored::hello::Release;
use crate::stored::stamp::Stamp;

/// Small enough that a short run rotates, reclaims and repacks, and reads from the disk.
const SEGMENT_BYTES: u64 = 48 << 10;

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub struct Slot<D: Driver> {
    pub driver: D,
    inbox: VecDeque<D::Mail>,
    woken: Arc<Flag>,
}

impl<D: Driver> Slot<D> {
    fn new(driver: D) -> Self {
        Self { driver, inbox: VecDeque::new(), woken: Arc::new(Flag(AtomicBool::new(true))) }
    }

    fn receive(&mut self, from: u64, arrival: Arrival, now: Now) {
        match arrival {
            Arrival::Packet(packet) => self.driver.receive(from, packet, now),
            Arrival::Part => self.driver.receiving(from, now),
            Arrival::Lost => self.driver.link_lost(from),
        }
        self.woken.0.store(true, Relaxed);
    }

    fn step(&mut self, now: Now, outbox: &mut Outbox) -> Result<()> {
        if self.woken.0.swap(false, Relaxed)
            || !self.inbox.is_empty()
            || self.driver.due_ms() <= now.ms()
        {
            self.inbox.drain(..).for_each(|mail| self.driver.handle(mail, now));
            self.driver.poll(
                &mut Context::from_waker(&Waker::from(self.woken.clone())),
                now,
                outbox,
            )?;
        }
        Ok(())
    }
}

pub struct Running {
    pub controller: Slot<Controller>,
    pub shards: Vec<Slot<ReplicatedShard>>,
}

enum Life {
    Down,
    Recovering(Task<Result<Running>>),
    Up(Box<Running>),
}

pub struct Node {
    pub id: u64,
    /// The shards' directories, and last the catalog's.
    pub disks: Vec<SimDisk>,
    life: Life,
    /// It is down, or frozen, until this time.
    pub paused_until_ms: u64,
    /// Rises at each crash, which ends every connection. No two nodes have the same.
    pub incarnation: u64,
    pub health: Health,
    started_ms: u64,
    /// How far its wall clock is ahead.
    pub skew_ms: i64,
    /// Whether it passes for the first release, and so must be sent nothing else.
    pub is_first_release: bool,
    pub stamp: Stamp,
    /// Whether its next start makes it a cluster of one.
    pub force: bool,
    /// Whether its next start may give up what is damaged.
    pub salvage: bool,
    /// The incarnation of each peer that it is linked to.
    links: BTreeMap<u64, u64>,
    /// By connection, each with whether its sender could commit at the time.
    pub mail: BTreeMap<usize, Vec<(ToConnection, bool)>>,
}

impl Node {
    /// One of the nodes that form a cluster.
    pub fn found(id: u64, voters: Vec<u64>, level: Level, rng: &mut fastrand::Rng) -> Self {
        let phase = Phase::Bootstrapped(Identity { cluster_id: 1, shards: SHARDS });
        let mut node = Self::blank(
            Stamp { node_id: id, voters, phase, level, later: Default::default() },
            rng,
        );
        node.is_first_release = level == Level::FIRST && rng.bool();
        for disk in &node.disks {
            block_on(Replica::create(Rc::new(disk.clone()), &node.options(rng)))
                .expect("a new disk is sound");
        }
        node
    }

    /// A node that has no logs yet.
    pub fn blank(stamp: Stamp, rng: &mut fastrand::Rng) -> Self {
        Self {
            id: stamp.node_id,
            disks: (0..=SHARDS).map(|_| SimDisk::new(rng.u64(..))).collect(),
            life: Life::Down,
            paused_until_ms: 0,
            incarnation: stamp.node_id << 32,
            health: Health::STARTING,
            started_ms: 0,
            skew_ms: 0,
            is_first_release: false,
            stamp,
            force: false,
            salvage: false,
            links: BTreeMap::new(),
            mail: BTreeMap::new(),
        }
    }

    /// The members, as its stamp has them.
    pub fn members(&self) -> Members {
        let founder = |id: &u64| (*id, Member { peer: Some(id.to_string()), ..Member::default() });
        let founders = || Members {
            nodes: self.stamp.voters.iter().map(founder).collect(),
            ..Members::default()
        };
        self.stamp.later.lineage.members.clone().unwrap_or_else(founders)
    }

    pub fn revision(&self) -> u64 {
        self.stamp.later.lineage.members.as_ref().map_or(0, |own| own.revision)
    }

    pub fn has_removed(&self, id: u64) -> bool {
        self.stamp.later.lineage.members.as_ref().is_some_and(|own| own.removed.contains(&id))
    }

    /// Takes a list from its catalog, or from a peer's handshake.
    pub fn learn(&mut self, members: Members) {
        if let Life::Up(running) = &mut self.life
            && members.revision
                > self.stamp.later.lineage.members.as_ref().map_or(0, |own| own.revision)
        {
            self.stamp.take_members(&members);
            running.controller.inbox.push_back(ControllerMail::Members(members.into()));
        }
    }

    pub fn options(&self, rng: &mut fastrand::Rng) -> ReplicaOptions {
        ReplicaOptions {
            node_id: self.id,
            voters: self.stamp.voters.clone(),
            members: self.members().into(),
            segment_bytes: SEGMENT_BYTES,
            cache_bytes: 4096,
            open_files: 4,
            salvage: self.salvage,
            unused_term: 100_000 * (u64::from(self.incarnation as u32) + 1),
            seed: rng.u64(..),
            background: Background::inline(),
        }
    }

    fn recover(&self, rng: &mut fastrand::Rng) -> Task<Result<Running>> {
        let policy = Policy {
            retention_ms: 300,
            memory_max_bytes: 16 * 24_000,
            delivery_lease_ms: 600,
            delivery_max_attempts: 3,
            delivery_backoff_ms: 20,
            ..Policy::default()
        };
        let mut parts: Vec<_> =
            self.disks.iter().map(|disk| (Rc::new(disk.clone()), self.options(rng))).collect();
        let own = NodeOptions {
            stamped: self.stamp.level,
            own_peer: Some(self.id.to_string()),
            ..NodeOptions::default()
        };
        let force = self.force;
        Box::pin(async move {
            if force {
                founding::force(
                    parts.iter().map(|(disk, _)| disk.clone() as _).collect(),
                    &parts[0].1,
                )
                .await?;
            }
            let (disk, options) = parts.pop().expect("the catalog has a disk");
            let limits = DiskLimits {
                max_bytes: None,
                reserve_bytes: 2 * SEGMENT_BYTES,
                file_system_bytes: 1 << 40,
            };
            let mut running = Running {
                controller: Slot::new(
                    Controller::open(disk, options, SHARDS, policy, limits, own).await?,
                ),
                shards: Vec::new(),
            };
            for (shard, (disk, options)) in (0..).map(ShardId).zip(parts) {
                running.shards.push(Slot::new(
                    ReplicatedShard::open(disk, options, (shard, SHARDS), policy, 0).await?,
                ));
            }
            Ok(running)
        })
    }

    pub fn running(&self) -> Option<&Running> {
        if let Life::Up(running) = &self.life { Some(running) } else { None }
    }

    /// Those of the shards, and last the catalog's; none while it is down.
    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.running().into_iter().flat_map(|up| {
            let shards = up.shards.iter().map(|shard| shard.driver.parts().0);
            shards.chain([up.controller.driver.parts().0])
        })
    }

    /// What it says of itself in a handshake.
    pub fn release(&self) -> Release {
        if self.is_first_release { Release::default() } else { Release::own(self.stamp.level) }
    }

    /// Tells it which incarnation of a peer it has a link to, if any.
    pub fn link(&mut self, peer: u64, incarnation: Option<u64>, release: impl FnOnce() -> Release) {
        if let Life::Up(running) = &mut self.life
            && self.links.get(&peer).copied() != incarnation
        {
            self.links.remove(&peer);
            self.links.extend(incarnation.map(|incarnation| (peer, incarnation)));
            running.controller.driver.linked(peer, incarnation.map(|_| release()));
        }
    }

    /// Whether it is up, with every vote and no known damage.
    pub fn is_whole(&self) -> bool {
        let is_whole = |replica: &Replica| {
            !replica.is_rejoining()
                && !replica.is_checkpointing()
                && replica.damage().next().is_none()
        };
        self.running().is_some() && self.replicas().all(is_whole)
    }

    pub fn power_cut(&mut self, until_ms: u64) {
        (self.life, self.health, self.paused_until_ms) = (Life::Down, Health::STARTING, until_ms);
        self.incarnation += 1;
        self.mail.clear();
        self.links.clear();
        self.disks.iter().for_each(SimDisk::power_cut);
    }

    /// Repairs what a read of the simulator's own has found.
    pub fn report(&mut self, shard: usize, damage: mortarmq_storage::Damage) {
        if let Life::Up(running) = &mut self.life {
            running.shards[shard].driver.replica_mut().damaged(damage);
        }
    }

    pub fn post(&mut self, envelope: Envelope, committing: bool) {
        let Life::Up(running) = &mut self.life else { return };
        match envelope {
            Envelope::Shard(shard, mail) => {
                running.shards[usize::from(shard.0)].inbox.push_back(mail)
            }
            Envelope::Controller(mail) => running.controller.inbox.push_back(mail),
            Envelope::Core(_, Event::Mail(connection, mail)) => {
                self.mail.entry(connection.key).or_default().push((mail, committing))
            }
            Envelope::Cores(Broadcast::Health(health)) => self.health = health,
            Envelope::Stamp(level) => {
                assert!(!self.is_first_release, "the first release was asked to raise its stamp");
                self.stamp.level = level;
                running.controller.inbox.push_back(ControllerMail::Stamped(level));
            }
            Envelope::Members(members) => self.learn(members),
            Envelope::Probe(ticket, ..) => {
                running.controller.inbox.push_back(ControllerMail::Probed(ticket, Ok(())))
            }
            Envelope::Core(..) | Envelope::Cores(_) => {}
        }
    }

    pub fn step(&mut self, ms: u64, network: &mut Network, rng: &mut fastrand::Rng) -> Result<()> {
        let unix_ms = (1_800_000_000_000 + ms).saturating_add_signed(self.skew_ms);
        let now = Now { uptime_us: (ms - self.started_ms) * 1000, unix_us: unix_ms * 1000 };
        let running = match &mut self.life {
            Life::Up(_) if ms < self.paused_until_ms => return Ok(()),
            Life::Up(running) => running,
            Life::Down => {
                network.arrivals(self.id, ms);
                if ms >= self.paused_until_ms {
                    (self.life, self.started_ms) = (Life::Recovering(self.recover(rng)), ms);
                }
                return Ok(());
            }
            // Over several steps, so that a power cut can hit it too.
            Life::Recovering(recovery) => {
                let polls = (0..40)
                    .map(|_| recovery.as_mut().poll(&mut Context::from_waker(Waker::noop())));
                if let Some(Poll::Ready(running)) = { polls }.find(Poll::is_ready) {
                    (self.life, self.salvage, self.force) =
                        (Life::Up(Box::new(running?)), false, false);
                }
                return Ok(());
            }
        };
        let removed = self.stamp.later.lineage.members.as_ref().map(|own| &own.removed);
        for (from, group, packet) in network.arrivals(self.id, ms) {
            if removed.is_some_and(|all| all.contains(&from)) {
                continue;
            }
            if let Arrival::Packet(packet) = &packet {
                assert!(packet.message.since() == 1 || !self.is_first_release, "it got {packet:?}");
            }
            match running.shards.get_mut(group) {
                Some(shard) => shard.receive(from, packet, now),
                None => running.controller.receive(from, packet, now),
            }
        }
        let mut mail = Vec::new();
        for group in 0..=running.shards.len() {
            // Cores do not run in step.
            if rng.u8(..8) == 0 {
                continue;
            }
            let (mut outbox, mut committing) = (Outbox::default(), true);
            if let Some(shard) = running.shards.get_mut(group) {
                let (era, was_frozen) =
                    (shard.driver.parts().1.serving(), shard.driver.is_frozen());
                shard.step(now, &mut outbox)?;
                // What it held back for a backup can be from any time since.
                committing =
                    era.is_some() && era == shard.driver.parts().1.serving() && !was_frozen;
            } else {
                running.controller.step(now, &mut outbox)?;
            }
            outbox
                .packets
                .into_iter()
                .for_each(|(to, packet)| network.send((self.id, to, group), packet, ms, rng));
            mail.extend(outbox.mail.into_iter().map(|envelope| (envelope, committing)));
        }
        mail.into_iter().for_each(|(envelope, committing)| self.post(envelope, committing));
        Ok(())
    }
}
