//! Routes the controller's messages, packets and ticks to its parts, in the right order.

mod asking;
mod condition;
mod contexts;
mod retention;
mod stopping;

use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use mortarmq_storage::Result;
use mortarmq_storage::disk::Disk;

use super::balancer::Balancer;
use super::catalog_feed::NodeFacts;
use super::catalog_log::CatalogLog;
use super::collector::Collector;
use super::directory::Adverts;
use super::disk_space::{DiskLimits, DiskSpace};
use super::health::HealthMonitor;
use super::leader_table::LeaderTable;
use super::membership::Memberships;
use super::nodes::{NodeOptions, Nodes};
use super::outgoing::{Audience, Outgoing};
use super::owners::Owners;
use super::quota_usage::QuotaUsage;
use super::reconcile::Reconciler;
use super::releases::Releases;
use super::remote_stats::RemoteStats;
use super::replicas::Replicas;
use super::requests::Requests;
use super::shard_views::ShardViews;
use super::snapshots::PinnedSnapshots;
use crate::groups::table::GroupTable;
use crate::messages::ToConnection;
use crate::messages::driver::{Driver, Outbox};
use crate::messages::internal::{Broadcast, ControllerMessage, Envelope, FromShard};
use crate::model::clock::Clock;
use crate::model::{GroupName, MemberPhase, Members, Now, Policy, ShardId, TICK_MS};
use crate::replica::ReplicaOptions;
use crate::state::catalog::Edit;
use crate::stored::hello::Release;
use crate::stored::peer::{Packet, PeerMessage};

const STEER_TICKS: u64 = 200 / TICK_MS;
const REMIND_TICKS: u64 = 500 / TICK_MS;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    /// It is about to stop, so another node should lead.
    HandingOver {
        since_ms: u64,
        /// Whether every connection has ended.
        drained: bool,
    },
    /// The shards and the catalog are writing their last checkpoints.
    Closing,
}

pub struct Controller {
    node_id: u64,
    policy: Policy,
    log: CatalogLog,
    requests: Requests,
    memberships: Memberships,
    groups: GroupTable,
    adverts: Adverts,
    nodes: Nodes,
    snapshots: PinnedSnapshots,
    shards: ShardViews,
    replicas: Replicas,
    leader_table: LeaderTable,
    balancer: Balancer,
    remote_stats: RemoteStats,
    monitor: HealthMonitor,
    disk: DiskSpace,
    quotas: QuotaUsage,
    releases: Releases,
    reconciler: Reconciler,
    collector: Collector,
    out: Outgoing,
    /// The catalog's entry up to which deletions have been acted on.
    reviewed: u64,
    now: Now,
    /// What the wall clock would say if it never stepped.
    steady: Clock,
    tick_ms: u64,
    ticks: u64,
    life: Life,
}

impl Controller {
    /// Recovers the catalog.
    pub async fn open(
        disk: Rc<dyn Disk>,
        options: ReplicaOptions,
        shards: u16,
        policy: Policy,
        limits: DiskLimits,
        node_options: NodeOptions,
    ) -> Result<Self> {
        let (node_id, members) = (options.node_id, options.members.clone());
        Ok(Self {
            node_id,
            policy,
            log: CatalogLog::open(disk, options.of_group(GroupName::Catalog)).await?,
            requests: Requests::default(),
            memberships: Memberships::default(),
            groups: GroupTable::default(),
            adverts: Adverts::default(),
            shards: ShardViews::new(shards.max(members.shards)),
            replicas: Replicas::new(node_id, shards),
            leader_table: LeaderTable::new(node_id),
            balancer: Balancer::default(),
            remote_stats: RemoteStats::default(),
            monitor: HealthMonitor::new(node_id, members.nodes.len() == 1),
            disk: DiskSpace::new(node_id, limits),
            quotas: QuotaUsage::default(),
            releases: Releases::default(),
            nodes: Nodes::new(node_options, members),
            snapshots: PinnedSnapshots::default(),
            reconciler: Reconciler::default(),
            collector: Collector::default(),
            out: Outgoing::default(),
            reviewed: 0,
            now: Now::default(),
            steady: Clock::default(),
            tick_ms: 0,
            ticks: 0,
            life: Life::Running,
        })
    }

    /// Says which cluster this is, and where Kafka's clients reach this node.
    pub fn advertise(&mut self, cluster_id: u64, address: Option<String>) {
        self.adverts.cluster_id = cluster_id;
        self.adverts.addresses.extend(address.map(|address| (self.node_id, address)));
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn parts(&self) -> (&crate::replica::Replica, &crate::state::catalog::Catalog) {
        (self.log.replica(), self.log.catalog())
    }

    /// Handles a message from the node's own replica.
    fn on_replica(&mut self, shard: ShardId, message: FromShard) {
        match &message {
            FromShard::ShardStatus(status) => self.replicas.on_status(shard, *status),
            FromShard::GroupStatus(group_status) => {
                self.replicas.on_group_status(shard, group_status.as_ref())
            }
            _ => {}
        }
        self.on_shard(shard, message, false);
    }

    /// `speaks` says whether the sender is the replica that speaks for its shard.
    fn on_shard(&mut self, shard: ShardId, message: FromShard, speaks: bool) {
        match message {
            FromShard::ShardStatus(_)
            | FromShard::GroupStatus(_)
            | FromShard::Usage(_)
            | FromShard::Groups(_)
            | FromShard::CommandApplied(..)
                if !speaks => {}
            FromShard::ShardStatus(status) => self.shards.on_status(shard, status),
            FromShard::CommandApplied(serial, tally) => {
                self.shards.on_applied(shard, serial);
                self.requests.on_applied(shard, serial, tally);
            }
            FromShard::Usage(usage) => self.quotas.on_usage(shard, usage),
            FromShard::Groups(news) => self.groups.on_news(shard, news, self.log.catalog()),
            FromShard::WrittenNatively(topic) => self.end_default_limit(topic),
            FromShard::TrimmedEarly(topics) => self.log_early_trims(&topics),
            FromShard::Assigned(correlation_id) => self.requests.on_assigned(shard, correlation_id),
            FromShard::Figures(correlation_id, figures) => {
                self.collector.on_figures(
                    shard,
                    correlation_id,
                    *figures,
                    self.now.ms(),
                    &mut self.out,
                );
            }
            FromShard::QueryResult(correlation_id, result) => {
                self.requests.on_query_result(correlation_id, result, &mut self.out);
            }
            FromShard::Inventory(correlation_id, inventory) => {
                self.reconciler.on_inventory(shard, correlation_id, *inventory);
            }
            FromShard::GroupStatus(group_status) => {
                self.shards.on_group_status(shard, group_status)
            }
            FromShard::Frozen(id, snapshot) => self.snapshots.on_frozen(shard, id, snapshot),
            FromShard::Confirmed(id, holds) => self.snapshots.on_confirmed(id, holds),
            FromShard::Batches(correlation_id, batches) => {
                self.snapshots.on_batches(correlation_id, batches, &mut self.out)
            }
            FromShard::Described(correlation_id, report) => {
                self.remote_stats.on_described(correlation_id, *report)
            }
            FromShard::Stopped => self.replicas.on_stopped(shard),
        }
    }

    fn tick(&mut self) {
        (self.tick_ms, self.ticks) = (self.now.next_tick_ms(), self.ticks + 1);
        self.log.tick(self.now);
        self.notice_clock_step();
        self.shards.tick();
        self.replicas.tick();
        self.leader_table.tick().into_iter().for_each(|peer| self.out.push(Envelope::HangUp(peer)));
        // A nearly full disk is reported at every tick, and so is a joining member's progress.
        let is_joining = self.nodes.known().phase(self.node_id) == Some(MemberPhase::Joining);
        if self.ticks.is_multiple_of(10) || is_joining || self.own_room().headroom_bytes < 1 << 30 {
            self.tell_peers();
        }
        self.follow_leadership();
        self.list_timelines();
        self.steer();
        if self.leads_catalog() && self.ticks.is_multiple_of(REMIND_TICKS) {
            self.shards.remind(&mut self.out);
        }
        if self.ticks.is_multiple_of(1000 / TICK_MS) {
            // The catalog keeps each command only until its shard has committed it.
            let applied = self.shards.progress_beyond(self.log.catalog());
            if !applied.is_empty() && self.may_edit() {
                self.log.propose(&[Edit::Applied(applied)]);
            }
            if self.may_edit() {
                self.expire_groups();
            }
            self.end_default_limits_over_groups();
            if self.may_edit() {
                self.expire_group_names();
            }
            self.log.replica_mut().retire_dead(false);
        }
    }

    /// Kafka's consumers cannot read a shard until they have heard of its new timeline. So this
    /// does not wait for the reconciler, which needs every shard.
    fn list_timelines(&mut self) {
        let edits = self.shards.new_timelines(self.log.catalog(), self.now);
        if !edits.is_empty() && self.log.takes_edits() {
            self.log.propose(&edits);
        }
    }

    /// Takes the members and their replicas one step further. Every node writes each step to its
    /// superblock.
    fn steer(&mut self) {
        if self.log.takes_edits() && self.ticks.is_multiple_of(STEER_TICKS) {
            let mut balancer = std::mem::take(&mut self.balancer);
            let next = balancer.next(&self.cluster());
            self.balancer = balancer;
            if let Some(members) = next {
                self.log.propose(&[Edit::Members(members)]);
            }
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
        if self.log.leadership_changed() {
            self.requests.abandon_edits(&mut self.out);
        }
        let stand_in = self.leader_table.map().stand_ins.get(&GroupName::Catalog);
        let audience = match self.log.replica().leading() {
            Some(term) => Audience::Leader(term),
            None if stand_in == Some(&self.node_id) => Audience::StandIn,
            None => Audience::Nobody,
        };
        // What it knew of shards and group members is now out of date. The members' connections
        // learn that from their RPC clients.
        if self.out.audience() != audience {
            // Ids must not repeat those of an earlier leader. A stand-in has no term of its own, so it
            // takes the upper half of the last one's, from a place that the time picks.
            let within_term = match audience {
                Audience::StandIn => 1 << 31 | (self.now.unix_ms() % (1 << 30)),
                Audience::Leader(_) | Audience::Nobody => 0,
            };
            let first_id = self.log.replica().term() << 32 | within_term;
            self.out.set_audience(audience, first_id);
            (self.quotas, self.balancer, self.reconciler) =
                (QuotaUsage::default(), Balancer::default(), self.reconciler.restarted());
            (self.memberships, self.groups) = (Memberships::new(first_id), GroupTable::default());
            self.shards.ids().for_each(|shard| self.shards.reroute(shard, &mut self.out));
        }
    }

    fn share_usage(&mut self) {
        let topics = self.leads_catalog().then_some(&self.log.catalog().topics);
        let awaited =
            |id| topics.and_then(|all| all.get(&id)).map_or(&[][..], |topic| &topic.route.shards);
        self.quotas.send_changes(awaited, &mut self.out);
    }

    /// Whether it leads the catalog, or stands in for its leader.
    fn leads_catalog(&self) -> bool {
        self.out.audience() != Audience::Nobody
    }

    fn on_members(&mut self, members: Arc<Members>) {
        if self.nodes.on_recorded(members.clone()) {
            self.log.replica_mut().set_members(members.of_group(GroupName::Catalog).into());
            self.monitor.set_alone(self.log.replica().is_alone());
            self.shards.grow(members.shards);
            self.replicas.on_members();
            self.follow_leadership();
        }
    }

    /// Only a catalog that has caught up since any loss of its log can say that shards are still
    /// planned.
    fn keep_replicas(&mut self) {
        self.replicas.follow(self.nodes.known(), &mut self.out);
        if let Some(members) =
            self.log.catalog().members.as_ref().filter(|_| !self.log.replica().is_rejoining())
        {
            self.replicas.found(members, &mut self.out);
        }
    }

    fn may_edit(&self) -> bool {
        self.log.takes_edits() && self.reconciler.is_done()
    }

    /// Ends the subscriptions whose topic or group is gone or has another owner.
    fn expel(&mut self) {
        for topic in self.log.take_deleted() {
            self.out.push(Envelope::Cores(Broadcast::TopicDeleted(topic)));
        }
        if let Some(changed) = self.log.take_changed_keys() {
            self.out.push(Envelope::Cores(Broadcast::Keys(changed)));
        }
        if std::mem::replace(&mut self.reviewed, self.log.replica().applied()) != self.reviewed {
            self.out.push(Envelope::Cores(Broadcast::CatalogChanged));
            let expelled = self.memberships.dissolve(|id, route| {
                let topic = self.log.catalog().topics.get(&route.topic);
                // The members of a dead-letter topic that has grown join again, for all of it.
                topic.is_none_or(|topic| {
                    topic.route.shards.len() != route.shards.len()
                        || topic.groups.values().all(|group| group.id != id)
                })
            });
            let owners = Owners { catalog: self.log.catalog(), groups: &self.groups };
            let barred =
                self.memberships.bar(|principal, key| owners.check(principal, key).is_ok());
            for subscriber in expelled.into_iter().chain(barred) {
                self.out.send(subscriber.connection, ToConnection::Expelled(subscriber.member));
            }
        }
    }

    fn feed_executors(&mut self) {
        let (has_started, is_recovered) = (self.monitor.has_started(), self.monitor.is_current());
        let node = NodeFacts { adverts: &self.adverts, has_started, is_recovered };
        if let Some(snapshot) = self.log.poll_snapshot(node) {
            self.out.push(Envelope::Catalog(Arc::new(snapshot)));
        }
    }

    fn apply_committed(&mut self, context: &mut Context<'_>) -> Result<()> {
        self.follow_leadership();
        self.log.poll(context, self.now)?;
        self.follow_leadership();
        Ok(())
    }
}

impl Driver for Controller {
    type Message = ControllerMessage;

    fn handle(&mut self, message: ControllerMessage, now: Now) {
        self.now = now;
        match message {
            ControllerMessage::Client(_) if self.life == Life::Closing => {}
            ControllerMessage::Client(message) => self.on_client(message),
            ControllerMessage::Shard(shard, message) => self.on_replica(shard, message),
            ControllerMessage::FromCatalogLeader(shard, message) => {
                self.on_shard(shard, message, self.leads_catalog())
            }
            ControllerMessage::Rerouted(shard) if self.leads_catalog() => {
                self.shards.reroute(shard, &mut self.out)
            }
            ControllerMessage::Rerouted(_) => {}
            ControllerMessage::Bootstrapped(shard) => self.replicas.on_bootstrapped(shard),
            ControllerMessage::Members(members) => self.on_members(members),
            ControllerMessage::Probed(correlation_id, found) => {
                self.requests.on_probed(correlation_id, found, &mut self.out)
            }
            ControllerMessage::Installed(_) if self.life == Life::Closing => {}
            ControllerMessage::Installed(index) => self.log.on_installed(index, now),
            ControllerMessage::Claimed => self.monitor.claim(),
            ControllerMessage::HandOver => self.begin_stop(false),
            ControllerMessage::Stop => self.begin_stop(true),
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, now: Now) {
        match packet.message {
            _ if self.life == Life::Closing => {}
            PeerMessage::Advertised(address) => _ = self.adverts.addresses.insert(from, address),
            PeerMessage::Heartbeat(heartbeat, room, progress) => {
                self.leader_table.hear(from, heartbeat, now.ms());
                self.disk.on_peer_room(from, room);
                self.nodes.set_report(from, Some(progress));
            }
            _ => self.log.receive(from, packet, now),
        }
    }

    fn receiving(&mut self, from: u64, now: Now) {
        if self.life != Life::Closing {
            self.log.replica_mut().receiving(from, now);
        }
    }

    fn linked(&mut self, peer: u64, release: Option<Release>, _: Now) {
        if release.is_none() {
            self.leader_table.forget(peer);
            self.adverts.addresses.remove(&peer);
        }
        self.nodes.set_report(peer, None);
        self.releases.on_link(peer, release);
    }

    fn link_lost(&mut self, peer: u64) {
        self.log.replica_mut().link_lost(peer);
    }

    fn poll(&mut self, context: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()> {
        self.now = now;
        if now.ms() >= self.tick_ms && self.life != Life::Closing {
            self.tick();
        }
        self.apply_committed(context)?;
        if self.life != Life::Closing {
            self.keep_replicas();
            self.update_health();
            self.follow_leadership();
            self.share_usage();
            if self.monitor.can_commit() {
                self.shards.send_commands(self.log.catalog(), &mut self.out);
            }
            self.shards.send_members(&self.memberships, &mut self.out);
            self.reconciler.advance(&mut self.log, &self.shards, &mut self.out);
            self.feed_executors();
            self.expel();
            self.nodes.follow(self.log.catalog(), &mut self.out);
            self.with_snapshots(PinnedSnapshots::advance);
            self.with_requests(Requests::advance);
            // A stop can come before the next tick.
            if self.groups.has_news() && self.may_edit() {
                self.expire_groups();
            }
            self.with_remote_stats(RemoteStats::advance);
            if self.collect_reports() {
                context.waker().wake_by_ref();
            }
            self.close_when_handed_over();
        }
        // This starts the writes for what was just proposed.
        self.apply_committed(context)?;
        if self.reviewed != self.log.replica().applied() && self.life != Life::Closing {
            context.waker().wake_by_ref();
        }
        outbox.envelopes.extend(self.out.drain());
        outbox.packets.append(&mut self.log.replica_mut().outbox);
        Ok(())
    }

    fn due_ms(&self) -> u64 {
        match self.life {
            Life::Closing => self.now.ms() + TICK_MS,
            _ => self.log.due_ms().map_or(self.tick_ms, |due_ms| due_ms.min(self.tick_ms)),
        }
    }

    fn is_stopped(&self) -> bool {
        self.log.replica().is_stopped() && self.replicas.are_stopped()
    }
}
