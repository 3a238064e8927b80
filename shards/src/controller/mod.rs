//! The controller: the catalog, group membership, the health tier, and reports.

mod catalog;
mod collector;
mod levels;
mod membership;
mod plan;
mod reconcile;
mod requests;
mod steering;
mod tier;
mod watermark;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::task::Context;

use mortarmq_storage::Result;
use mortarmq_storage::disk::Disk;

use self::collector::Surveys;
use self::levels::Levels;
use self::membership::Memberships;
use self::reconcile::Reconciler;
use self::requests::Agenda;
use self::steering::Watch;
pub use self::watermark::DiskLimits;
use self::watermark::Watermark;
use crate::mail::ToConnection;
use crate::mail::driver::{Driver, Outbox};
use crate::mail::internal::{Broadcast, ControllerMail, Envelope, FromShard, ShardMail};
use crate::model::clock::Clock;
use crate::model::{Health, Level, Now, Policy, Role, ShardId, TICK_MS, Tier};
use crate::replica::{Replica, ReplicaOptions};
use crate::state::catalog::Catalog;
use crate::stored::hello::Release;
use crate::stored::peer::{Packet, PeerMessage, Room};

/// How long a stopping node tries to hand its leadership over.
const HAND_OVER_MS: u64 = 2000;

#[derive(Clone, Copy, Debug)]
struct Options {
    node_id: u64,
    voters: usize,
    shards: u16,
    policy: Policy,
    disk: DiskLimits,
}

pub struct Controller {
    options: Options,
    replica: Replica,
    catalog: Catalog,
    /// The term in which it believes that it leads.
    term: Option<u64>,
    /// The entry up to which deletions have been acted on.
    reviewed: u64,
    shards: Vec<Watch>,
    health: Health,
    announced: Option<Health>,
    started: bool,
    /// Whether its figures are as new as any that it showed before.
    current: bool,
    unable_since_ms: Option<u64>,
    leaders_tier: Option<(u64, Tier)>,
    rooms: BTreeMap<u64, Room>,
    watermark: Watermark,
    memberships: Memberships,
    levels: Levels,
    reconciler: Reconciler,
    agenda: Agenda,
    surveys: Surveys,
    last_ticket: u64,
    now: Now,
    /// What the wall clock would say if it never stepped.
    steady: Clock,
    tick_ms: u64,
    ticks: u64,
    stopping_since_ms: Option<u64>,
    /// Whether every connection has ended.
    drained: bool,
    closing: bool,
    outbox: Vec<Envelope>,
}

impl Controller {
    /// Recovers the catalog.
    pub async fn open(
        disk: Rc<dyn Disk>,
        replica: ReplicaOptions,
        shards: u16,
        policy: Policy,
        limits: DiskLimits,
        stamped: Level,
    ) -> Result<Self> {
        let options = Options {
            node_id: replica.node_id,
            voters: replica.voters.len(),
            shards,
            policy,
            disk: limits,
        };
        let mut catalog = Catalog::default();
        Ok(Self {
            options,
            replica: Replica::open(disk, replica, &mut catalog).await?,
            catalog,
            term: None,
            reviewed: 0,
            shards: (0..shards).map(|_| Watch::default()).collect(),
            health: Health::STARTING,
            announced: None,
            started: false,
            current: false,
            unable_since_ms: Some(0),
            leaders_tier: None,
            rooms: BTreeMap::new(),
            watermark: Watermark::default(),
            memberships: Memberships::default(),
            levels: Levels::new(stamped),
            reconciler: Reconciler::default(),
            agenda: Agenda::default(),
            surveys: Surveys::default(),
            last_ticket: 0,
            now: Now::default(),
            steady: Clock::default(),
            tick_ms: 0,
            ticks: 0,
            stopping_since_ms: None,
            drained: false,
            closing: false,
            outbox: Vec::new(),
        })
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn parts(&self) -> (&Replica, &Catalog) {
        (&self.replica, &self.catalog)
    }

    /// The first of `count` new tickets.
    fn tickets(&mut self, count: u64) -> u64 {
        self.last_ticket += count;
        self.last_ticket - count + 1
    }

    fn on_shard(&mut self, shard: ShardId, mail: FromShard) {
        let watch = &mut self.shards[usize::from(shard.0)];
        match mail {
            FromShard::ShardStatus(pulse) => {
                (watch.pulse, watch.silent_ticks) = (Some(pulse), 0);
                // A replica that starts afresh may come back with another history.
                watch.applied = if pulse.rejoining { 0 } else { watch.applied }.max(pulse.serial);
            }
            FromShard::CommandApplied(serial, tally) => {
                watch.applied = watch.applied.max(serial);
                self.on_obeyed(shard, serial, tally);
            }
            FromShard::Assigned(ticket) => self.on_assigned(ticket),
            FromShard::Figures(ticket, figures) => self.on_figures(shard, ticket, *figures),
            FromShard::QueryResult(ticket, finding) => self.on_found(ticket, finding),
            FromShard::Inventory(ticket, inventory) => {
                self.reconciler.take(shard, ticket, *inventory)
            }
            FromShard::Stopped => watch.stopped = true,
        }
    }

    fn tick(&mut self) {
        (self.tick_ms, self.ticks) = (self.now.next_tick_ms(), self.ticks + 1);
        self.replica.tick(self.now);
        self.notice_clock_step();
        self.shards.iter_mut().for_each(|watch| watch.silent_ticks += 1);
        // A change of tier is told at once, and a disk that is short cannot wait.
        if self.ticks.is_multiple_of(10) || self.own_room().headroom_bytes < 1 << 30 {
            self.tell_peers();
        }
        if self.ticks.is_multiple_of(1000 / TICK_MS) {
            self.follow_leadership();
            self.prune_commands();
            self.replica.retire_dead(false);
        }
    }

    fn notice_clock_step(&mut self) {
        let before_us = self.steady.ahead_us();
        self.steady.read(self.now);
        let seconds = (before_us - self.steady.ahead_us()) as f64 / 1e6;
        if seconds.abs() >= 1.0 {
            tracing::warn!(
                "the wall clock stepped by {seconds:+.0} s; ages, leases and retries count elapsed \
                 time, so only the times that are shown change"
            );
        }
    }

    fn follow_leadership(&mut self) {
        let term = self.replica.leading();
        if std::mem::replace(&mut self.term, term) != term {
            self.abandon_edits();
        }
    }

    /// Ends the subscriptions whose topic or group is gone, or all of them on a follower.
    fn expel(&mut self) {
        let deleted = self.catalog.deleted.drain(..);
        self.outbox.extend(deleted.map(|topic| Envelope::Cores(Broadcast::TopicDeleted(topic))));
        if self.health.role == Role::Follower {
            // Their connections see the new role for themselves, and say where the leader is.
            self.memberships = Memberships::default();
        }
        if std::mem::replace(&mut self.reviewed, self.replica.applied()) != self.reviewed {
            let gone = self.memberships.dissolve(|id, route| {
                let topic = self.catalog.topics.get(&route.topic);
                topic.is_none_or(|topic| topic.groups.values().all(|group| group.id != id))
            });
            gone.into_iter().for_each(|subscriber| {
                self.send(subscriber.connection, ToConnection::Expelled(subscriber.member))
            });
        }
    }

    fn close_when_handed_over(&mut self) {
        let Some(since_ms) = self.stopping_since_ms.filter(|_| self.drained) else { return };
        let leads_a_shard = self
            .shards
            .iter()
            .filter_map(|watch| watch.pulse)
            .any(|pulse| pulse.role == Role::Leader);
        let hands_over = match self.health.role {
            Role::Leader => self.replica.successor().is_some(),
            Role::Follower | Role::Candidate => leads_a_shard,
        };
        if !hands_over || self.now.ms() - since_ms >= HAND_OVER_MS {
            self.closing = true;
            self.replica.stop();
            self.outbox.extend(
                (0..self.options.shards)
                    .map(|shard| Envelope::Shard(ShardId(shard), ShardMail::Stop)),
            );
        }
    }
}

impl Driver for Controller {
    type Mail = ControllerMail;

    fn handle(&mut self, mail: ControllerMail, now: Now) {
        self.now = now;
        match mail {
            ControllerMail::Client(mail) if !self.closing => {
                self.follow_leadership();
                self.on_client(mail);
            }
            ControllerMail::Client(_) => {}
            ControllerMail::Shard(shard, mail) => self.on_shard(shard, mail),
            ControllerMail::Stamped(level) => self.on_stamped(level),
            ControllerMail::HandOver | ControllerMail::Stop => {
                self.stopping_since_ms.get_or_insert(now.ms());
                self.drained |= matches!(mail, ControllerMail::Stop);
            }
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, now: Now) {
        match packet.message {
            _ if self.closing => {}
            PeerMessage::Tier(tier) => self.leaders_tier = Some((from, tier)),
            PeerMessage::Room(room) => _ = self.rooms.insert(from, room),
            PeerMessage::Stamped(level) => self.levels.peer_stamped(from, level),
            _ => self.replica.receive(from, packet, now),
        }
    }

    fn receiving(&mut self, from: u64, now: Now) {
        if !self.closing {
            self.replica.receiving(from, now);
        }
    }

    fn linked(&mut self, peer: u64, release: Option<Release>) {
        self.levels.linked(peer, release);
    }

    fn link_lost(&mut self, peer: u64) {
        self.replica.link_lost(peer);
    }

    fn poll(&mut self, context: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()> {
        self.now = now;
        if now.ms() >= self.tick_ms && !self.closing {
            self.tick();
        }
        // The second round carries out what the first proposed or decided.
        for round in 0..2 {
            self.follow_leadership();
            self.replica.poll(context, now, &mut self.catalog)?;
            self.follow_leadership();
            if round == 0 && !self.closing {
                self.steer();
                self.reconcile();
                self.raise_level();
                self.expel();
                self.advance_requests();
                self.advance_surveys(context);
                self.close_when_handed_over();
            }
        }
        if self.reviewed != self.replica.applied() && !self.closing {
            context.waker().wake_by_ref();
        }
        outbox.mail.append(&mut self.outbox);
        outbox.packets.append(&mut self.replica.outbox);
        Ok(())
    }

    fn due_ms(&self) -> u64 {
        if self.closing { self.now.ms() + TICK_MS } else { self.tick_ms }
    }

    fn is_stopped(&self) -> bool {
        self.replica.is_stopped() && self.shards.iter().all(|watch| watch.stopped)
    }
}
