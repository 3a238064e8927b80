//! Routes the controller's mail, packets and ticks to its parts, in the right order.

mod condition;

use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use mortarmq_storage::Result;
use mortarmq_storage::disk::Disk;

use super::catalog_log::CatalogLog;
use super::cluster::Cluster;
use super::collector::{Collector, ReportContext};
use super::coordinator::{Coordinator, Turn};
use super::cuts::{CutContext, Cuts};
use super::directory::Adverts;
use super::disk_space::{DiskLimits, DiskSpace};
use super::health::HealthMonitor;
use super::hearsay::{Hearsay, Here};
use super::levels::Levels;
use super::membership::Memberships;
use super::nodes::{NodeOptions, Nodes};
use super::outgoing::{Audience, Outgoing};
use super::quota_usage::QuotaUsage;
use super::reconcile::Reconciler;
use super::replicas::{Local, Replicas};
use super::requests::{RequestContext, Requests};
use super::shard_views::ShardViews;
use super::steward::Steward;
use super::survey::Survey;
use crate::mail::driver::{Driver, Outbox};
use crate::mail::internal::{Broadcast, ControllerMail, Envelope, FromShard};
use crate::mail::{AdminAnswer, AdminRequest, Definition, GroupAnswer, ToConnection, ToController};
use crate::model::clock::Clock;
use crate::model::{
    ConnectionId, GroupName, Level, MemberPhase, Members, Now, Policy, Refusal, Role, ShardId,
    TICK_MS,
};
use crate::replica::ReplicaOptions;
use crate::state::catalog::Edit;
use crate::stored::hello::Release;
use crate::stored::peer::{Packet, PeerMessage};

/// How long a stopping node tries to hand its leadership over.
const HAND_OVER_MS: u64 = 2000;
const STEER_TICKS: u64 = 200 / TICK_MS;
const REMIND_TICKS: u64 = 500 / TICK_MS;
/// Who asks for a topic that was wanted. Its answers are dropped.
const NOBODY: ConnectionId = ConnectionId::new(0, usize::MAX);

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
    coordinator: Coordinator,
    adverts: Adverts,
    nodes: Nodes,
    cuts: Cuts,
    shards: ShardViews,
    replicas: Replicas,
    survey: Survey,
    steward: Steward,
    hearsay: Hearsay,
    monitor: HealthMonitor,
    disk: DiskSpace,
    quotas: QuotaUsage,
    levels: Levels,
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
        own: NodeOptions,
    ) -> Result<Self> {
        let (node_id, members) = (options.node_id, options.members.clone());
        Ok(Self {
            node_id,
            policy,
            log: CatalogLog::open(disk, options.of_group(GroupName::Catalog)).await?,
            requests: Requests::default(),
            memberships: Memberships::default(),
            coordinator: Coordinator::new(policy.memory_max_bytes as usize / 8),
            adverts: Adverts::default(),
            shards: ShardViews::new(shards.max(members.shards)),
            replicas: Replicas::new(node_id, shards),
            survey: Survey::new(node_id),
            steward: Steward::default(),
            hearsay: Hearsay::default(),
            monitor: HealthMonitor::new(node_id, members.nodes.len() == 1),
            disk: DiskSpace::new(node_id, limits),
            quotas: QuotaUsage::default(),
            levels: Levels::new(own.stamped),
            nodes: Nodes::new(own, members),
            cuts: Cuts::default(),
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
        self.adverts.addresses.extend(address.map(|own| (self.node_id, own)));
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn parts(&self) -> (&crate::replica::Replica, &crate::state::catalog::Catalog) {
        (self.log.replica(), self.log.catalog())
    }

    fn with_requests(&mut self, work: impl FnOnce(&mut Requests, &mut RequestContext<'_>)) {
        let mut context = RequestContext {
            node_id: self.node_id,
            policy: &self.policy,
            monitor: &self.monitor,
            shards: &self.shards,
            nodes: &self.nodes,
            replicas: &self.replicas,
            survey: &self.survey,
            disk: &self.disk,
            outlook: self.steward.outlook,
            reconciled: self.reconciler.is_done(),
            log: &mut self.log,
            levels: &mut self.levels,
            memberships: &mut self.memberships,
            collector: &mut self.collector,
            out: &mut self.out,
            now_ms: self.now.ms(),
        };
        work(&mut self.requests, &mut context);
    }

    fn with_cuts(&mut self, work: impl FnOnce(&mut Cuts, &mut CutContext<'_>)) {
        let mut context = CutContext {
            log: &mut self.log,
            shards: &self.shards,
            out: &mut self.out,
            cluster_id: self.adverts.cluster_id,
            is_ready: self.monitor.can_commit() && self.reconciler.is_done(),
            now: self.now,
        };
        work(&mut self.cuts, &mut context);
    }

    fn cluster(&self) -> Cluster<'_> {
        let Self { node_id, log, levels, shards, nodes, replicas, survey, disk, .. } = self;
        let (role, outlook) = (self.monitor.health().role, self.steward.outlook);
        Cluster {
            node_id: *node_id,
            role,
            log,
            levels,
            shards,
            nodes,
            replicas,
            survey,
            disk,
            outlook,
        }
    }

    fn with_hearsay(&mut self, work: impl FnOnce(&mut Hearsay, &Here<'_>, &mut Outgoing)) {
        let catalog_log = self.log.replica().log();
        let here = Here {
            replicas: &self.replicas,
            health: self.monitor.health(),
            disk_used_ratio: &|| {
                self.disk.used_ratio(self.replicas.statuses().flatten(), catalog_log.disk_bytes())
            },
            now_ms: self.now.ms(),
        };
        work(&mut self.hearsay, &here, &mut self.out);
    }

    fn on_client(&mut self, mail: ToController) {
        self.follow_leadership();
        match mail {
            ToController::Ask(connection, request) => self.ask(connection, request),
            ToController::Wanted(topic) => self.want(topic),
            ToController::Resized(member, window) => self.memberships.set_window(member, window),
            ToController::Leave(member) => self.memberships.leave(member, &mut self.out),
            ToController::Closed(connection) => {
                self.requests.close(|own| own == connection);
                self.memberships.close(connection, &mut self.out);
            }
            ToController::Severed(severance) => {
                self.requests.close(|own| severance.covers(own));
                let ended: Vec<_> =
                    self.memberships.connections().filter(|own| severance.covers(*own)).collect();
                ended.into_iter().for_each(|own| self.memberships.close(own, &mut self.out));
            }
        }
    }

    fn ask(&mut self, connection: ConnectionId, request: AdminRequest) {
        let (catalog, now_ms) = (self.log.catalog(), self.now.ms());
        let term = self.log.replica().leading().filter(|_| self.monitor.can_commit());
        let answer = match (request, term) {
            (AdminRequest::Backup(_), _) if self.monitor.is_claimed() => Err(Refusal::Claimed),
            (AdminRequest::Backup(request), _) => {
                return self.with_cuts(|cuts, on| cuts.ask(connection, request, on));
            }
            (AdminRequest::Localize(filter, heard), _) => {
                return self.with_hearsay(|own, here, out| {
                    own.ask(connection, (filter, heard), here, out)
                });
            }
            (AdminRequest::Directory(names), _) if self.monitor.is_current() => Ok(
                AdminAnswer::Directory(self.adverts.directory(names, catalog, self.survey.map())),
            ),
            (AdminRequest::Coordinator(request), Some(term)) => {
                let turn = &mut Turn { now_ms, out: &mut self.out };
                return self.coordinator.ask((connection, request), (catalog, term), turn);
            }
            (AdminRequest::Directory(_), _)
            | (AdminRequest::Coordinator(_) | AdminRequest::Commit(..), None) => {
                Err(Refusal::MetadataReadOnly)
            }
            // To delete offsets takes no member.
            (AdminRequest::Commit(claim, offsets), _)
                if offsets.iter().any(|(_, bookmark)| bookmark.is_some())
                    && let Err(error) = self.coordinator.admit_commit(&claim, now_ms) =>
            {
                Ok(AdminAnswer::Coordinator(GroupAnswer::Failed(error)))
            }
            (request, _) => {
                return self.with_requests(|requests, on| requests.ask(connection, request, on));
            }
        };
        self.out.answer(connection, answer);
    }

    /// The client asks again, so a wish may be lost.
    fn want(&mut self, topic: String) {
        match self.log.replica().leader() {
            Some(leader) if leader == self.node_id && self.may_edit() => {
                let partitions = self.policy.partition_default_count;
                self.ask(NOBODY, AdminRequest::CreateDefined(Definition::usual(topic), partitions));
            }
            Some(leader) if self.levels.known_by(leader) >= Some(Level::KAFKA) => {
                self.log.replica_mut().outbox.push((leader, PeerMessage::Wanted(topic).into()));
            }
            _ => {}
        }
    }

    fn expire_groups(&mut self) {
        let retention_ms = self.policy.kafka_group_retention_ms;
        let edits = self.coordinator.expire(self.log.catalog(), retention_ms, self.now.ms());
        if !edits.is_empty() {
            tracing::info!(
                count = edits.len(),
                "deleting Kafka groups that are past kafka_group_retention_ms"
            );
            self.log.propose(&edits);
        }
    }

    /// Takes mail from the node's own replica.
    fn on_replica(&mut self, shard: ShardId, mail: FromShard) {
        match &mail {
            FromShard::ShardStatus(status) => self.replicas.on_status(shard, *status),
            FromShard::Seating(seating) => self.replicas.on_seating(shard, seating.as_ref()),
            _ => {}
        }
        self.on_shard(shard, mail, self.out.audience() == Audience::Local);
    }

    /// `speaks` says whether the sender is the replica that speaks for its shard.
    fn on_shard(&mut self, shard: ShardId, mail: FromShard, speaks: bool) {
        match mail {
            FromShard::ShardStatus(_)
            | FromShard::Seating(_)
            | FromShard::Usage(_)
            | FromShard::CommandApplied(..)
                if !speaks => {}
            FromShard::ShardStatus(status) => self.shards.on_status(shard, status),
            FromShard::CommandApplied(serial, tally) => {
                self.shards.on_applied(shard, serial);
                self.requests.on_applied(shard, serial, tally);
            }
            FromShard::Usage(usage) => self.quotas.on_usage(shard, usage, self.oversees()),
            FromShard::Assigned(ticket) => self.requests.on_assigned(ticket),
            FromShard::Figures(ticket, figures) => {
                self.collector.on_figures(shard, ticket, *figures, self.now.ms(), &mut self.out);
            }
            FromShard::QueryResult(ticket, result) => {
                self.requests.on_query_result(ticket, result, &mut self.out);
            }
            FromShard::Inventory(ticket, inventory) => {
                self.reconciler.on_inventory(shard, ticket, *inventory);
            }
            FromShard::Seating(seating) => self.shards.on_seating(shard, seating),
            FromShard::Frozen(id, image) => self.cuts.on_frozen(shard, id, image),
            FromShard::Confirmed(id, holds) => self.cuts.on_confirmed(id, holds),
            FromShard::Batches(ticket, batches) => {
                self.cuts.on_batches(ticket, batches, &mut self.out)
            }
            FromShard::Described(ticket, report) => self.hearsay.on_described(ticket, *report),
            FromShard::Stopped => self.replicas.on_stopped(shard),
        }
    }

    fn tick(&mut self) {
        (self.tick_ms, self.ticks) = (self.now.next_tick_ms(), self.ticks + 1);
        self.log.replica_mut().tick(self.now);
        self.notice_clock_step();
        self.shards.tick();
        self.replicas.tick();
        self.survey.tick().into_iter().for_each(|peer| self.out.push(Envelope::HangUp(peer)));
        self.log.replica_mut().set_announcing(self.nodes.known().is_spread());
        self.coordinator.tick(&mut Turn { now_ms: self.now.ms(), out: &mut self.out });
        // A disk that is short cannot wait for the next of these, and a new member need not.
        let is_joining = self.nodes.known().phase(self.node_id) == Some(MemberPhase::Joining);
        if self.ticks.is_multiple_of(10) || is_joining || self.own_room().headroom_bytes < 1 << 30 {
            self.tell_peers();
        }
        self.follow_leadership();
        self.steer();
        if self.oversees() && self.ticks.is_multiple_of(REMIND_TICKS) {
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
            self.log.replica_mut().retire_dead(false);
        }
    }

    /// Takes the members and their replicas one step further. Every node writes each step to its stamp.
    fn steer(&mut self) {
        let is_due = match self.nodes.known().is_spread() {
            true => self.log.takes_edits() && self.ticks.is_multiple_of(STEER_TICKS),
            false => self.may_edit(),
        };
        if is_due {
            let mut steward = std::mem::take(&mut self.steward);
            let next = steward.next(&self.cluster());
            self.steward = steward;
            next.into_iter().for_each(|members| _ = self.log.propose(&[Edit::Members(members)]));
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
            self.coordinator.resign(&mut Turn { now_ms: self.now.ms(), out: &mut self.out });
        }
        let audience = match self.log.replica().leading() {
            _ if !self.nodes.known().is_spread() => Audience::Local,
            term => term.map_or(Audience::Nobody, Audience::Leader),
        };
        // What it knew of shards and of members is void. The members' connections hear so from their relays.
        if self.out.audience() != audience {
            self.out.set_audience(audience);
            (self.quotas, self.steward, self.reconciler) =
                (QuotaUsage::default(), Steward::default(), self.reconciler.restarted());
            self.memberships.clear();
            self.shards.ids().for_each(|shard| self.shards.reroute(shard, &mut self.out));
        }
    }

    /// Whether it leads the catalog of a spread cluster.
    fn oversees(&self) -> bool {
        matches!(self.out.audience(), Audience::Leader(_))
    }

    fn on_members(&mut self, members: Arc<Members>) {
        if self.nodes.on_stamped(members.clone()) {
            self.log.replica_mut().set_members(members.of_group(GroupName::Catalog).into());
            self.monitor.set_alone(self.log.replica().is_alone());
            self.shards.grow(members.shards);
            self.replicas.on_members();
            self.follow_leadership();
        }
    }

    /// Only a catalog that has caught up since any loss of its log can say that shards are still planned.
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

    /// Takes an upgrade one step further, if one is under way.
    fn raise_level(&mut self) {
        if let Some(level) = self.levels.poll_stamp(self.log.catalog().level) {
            self.out.push(Envelope::Stamp(level));
        }
        let level = self.levels.common_stamp(self.log.replica().peers());
        if level > self.log.catalog().level && self.may_edit() {
            tracing::info!(%level, "every member has the new stamp; switching the logs");
            self.log.propose(&[Edit::Level { level, shards: self.shards.count() }]);
        }
    }

    /// Ends the subscriptions whose topic or group is gone, or all of them on a follower.
    fn expel(&mut self) {
        for topic in self.log.take_deleted() {
            self.out.push(Envelope::Cores(Broadcast::TopicDeleted(topic)));
        }
        if self.monitor.health().role == Role::Follower {
            // Their connections see the new role for themselves, and say where the leader is.
            self.memberships.clear();
        }
        if std::mem::replace(&mut self.reviewed, self.log.replica().applied()) != self.reviewed {
            self.out.push(Envelope::Cores(Broadcast::CatalogChanged));
            let expelled = self.memberships.dissolve(|id, route| {
                let topic = self.log.catalog().topics.get(&route.topic);
                topic.is_none_or(|topic| topic.groups.values().all(|group| group.id != id))
            });
            for subscriber in expelled {
                self.out.send(subscriber.connection, ToConnection::Expelled(subscriber.member));
            }
        }
    }

    /// Says whether there is more to do at once.
    fn collect_reports(&mut self) -> bool {
        let context = ReportContext {
            catalog: self.log.catalog(),
            memberships: &self.memberships,
            coordinator: &self.coordinator,
            shards: &self.shards,
            replicas: &self.replicas,
            policy: &self.policy,
            health: self.monitor.health(),
            current: self.monitor.is_current(),
            disk: &self.disk,
            catalog_log: self.log.replica().log(),
            now_ms: self.now.ms(),
        };
        self.collector.advance(&context, &mut self.out)
    }

    fn begin_stop(&mut self, is_drained: bool) {
        if self.life == Life::Running {
            self.life = Life::HandingOver { since_ms: self.now.ms(), drained: false };
        }
        if let Life::HandingOver { drained, .. } = &mut self.life {
            *drained |= is_drained;
        }
    }

    fn close_when_handed_over(&mut self) {
        let Life::HandingOver { since_ms, drained: true } = self.life else { return };
        let leads =
            |(_, own): (_, &Local)| own.status.is_some_and(|status| status.role == Role::Leader);
        let hands_over = match self.monitor.health().role {
            Role::Leader if self.log.replica().successor().is_some() => true,
            Role::Leader if !self.nodes.known().is_spread() || self.log.replica().is_alone() => {
                false
            }
            _ => self.replicas.running().any(leads),
        };
        if !hands_over || self.now.ms() - since_ms >= HAND_OVER_MS {
            self.life = Life::Closing;
            self.log.replica_mut().stop();
            self.replicas.stop_all(&mut self.out);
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
    type Mail = ControllerMail;

    fn handle(&mut self, mail: ControllerMail, now: Now) {
        self.now = now;
        match mail {
            ControllerMail::Client(_) if self.life == Life::Closing => {}
            ControllerMail::Client(mail) => self.on_client(mail),
            ControllerMail::Shard(shard, mail) => self.on_replica(shard, mail),
            ControllerMail::Overseen(shard, mail) => self.on_shard(shard, mail, self.oversees()),
            ControllerMail::Rerouted(shard) if self.oversees() => {
                self.shards.reroute(shard, &mut self.out)
            }
            ControllerMail::Rerouted(_) => {}
            ControllerMail::Founded(shard) => self.replicas.on_founded(shard),
            ControllerMail::Stamped(level) => {
                self.levels.on_stamped(level);
                self.tell_peers();
            }
            ControllerMail::Members(members) => self.on_members(members),
            ControllerMail::Probed(ticket, found) => {
                self.requests.on_probed(ticket, found, &mut self.out)
            }
            ControllerMail::Claimed => self.monitor.claim(),
            ControllerMail::HandOver => self.begin_stop(false),
            ControllerMail::Stop => self.begin_stop(true),
        }
    }

    fn receive(&mut self, from: u64, packet: Packet, now: Now) {
        match packet.message {
            _ if self.life == Life::Closing => {}
            PeerMessage::Tier(tier) => self.monitor.on_leaders_tier(from, tier),
            PeerMessage::Room(room) => self.disk.on_peer_room(from, room),
            PeerMessage::Stamped(level) => self.levels.peer_stamped(from, level),
            PeerMessage::Advertised(address) => _ = self.adverts.addresses.insert(from, address),
            PeerMessage::Progress(progress) => self.nodes.set_report(from, Some(progress)),
            PeerMessage::Digest(digest) => _ = self.survey.hear(from, digest, now.ms()),
            PeerMessage::Wanted(topic) if self.may_edit() => self.want(topic),
            PeerMessage::Wanted(_) => {}
            _ => self.log.replica_mut().receive(from, packet, now),
        }
    }

    fn receiving(&mut self, from: u64, now: Now) {
        if self.life != Life::Closing {
            self.log.replica_mut().receiving(from, now);
        }
    }

    fn linked(&mut self, peer: u64, release: Option<Release>, _: Now) {
        if release.is_none() {
            self.survey.forget(peer);
            self.adverts.addresses.remove(&peer);
        }
        self.nodes.set_report(peer, None);
        self.levels.linked(peer, release);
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
            self.quotas.send_changes(&mut self.out);
            if self.monitor.health().role == Role::Leader {
                self.shards.send_commands(self.log.catalog(), &self.memberships, &mut self.out);
            }
            self.reconciler.advance(&mut self.log, &self.shards, &mut self.out);
            self.raise_level();
            self.expel();
            self.nodes.follow(self.log.catalog(), &mut self.out);
            self.with_cuts(Cuts::advance);
            self.with_requests(Requests::advance);
            self.with_hearsay(Hearsay::advance);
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
        outbox.mail.extend(self.out.drain());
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
