//! Passes the controller's messages, packets and ticks to the catalog's log, the agent and the
//! catalog's leader, in the right order.

use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use mortarmq_storage::Result;
use mortarmq_storage::disk::Disk;

use super::agent::Agent;
use super::catalog_leader::{CatalogLeader, HostNode};
use super::envelopes::Envelopes;
use super::shard_views::ShardViews;
use crate::catalog::{AdminAnswer, AdminRequest, CatalogLog};
use crate::cluster::{ClusterView, DiskLimits, Lead, NodeOptions, Outlook, Role};
use crate::messages::driver::{Arrival, Driver, Outbox};
use crate::messages::internal::Envelope;
use crate::messages::{ControllerMessage, ShardStatus, ToController};
use crate::model::clock::Clock;
use crate::model::{GroupName, Now, Policy, RequestError, ShardId, TICK_MS};
use crate::replication::{PeerMessage, ReplicaOptions};
use crate::rpc::Handover;

/// How long a stopping node tries to hand its leadership over.
const HAND_OVER_MS: u64 = 2000;
/// How long it stays for an election, which may be that of its successor and need its vote.
const VOTING_MS: u64 = 300;
const RECLAIM_TICKS: u64 = 1000 / TICK_MS;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ControllerLife {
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
    log: CatalogLog,
    agent: Agent,
    leader: Option<CatalogLeader>,
    handover: Handover<ControllerMessage>,
    policy: Policy,
    out: Envelopes,
    /// The catalog's entry up to which changes have been acted on.
    reviewed: u64,
    now: Now,
    /// What the wall clock would say if it never stepped.
    steady: Clock,
    tick_ms: u64,
    ticks: u64,
    life: ControllerLife,
}

impl Controller {
    /// How long a cluster's node goes on serving once it has been told to stop. Meanwhile it hands
    /// over what it leads, and its load balancer sees its probe fail.
    pub const NOTICE_MS: u64 = 750;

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
            log: CatalogLog::open(disk, options.of_group(GroupName::Catalog)).await?,
            agent: Agent::new(node_id, members, shards, limits, node_options),
            leader: None,
            handover: Handover::new(ShardId::default()),
            policy,
            out: Envelopes::default(),
            reviewed: 0,
            now: Now::default(),
            steady: Clock::default(),
            tick_ms: 0,
            ticks: 0,
            life: ControllerLife::Running,
        })
    }

    /// Says which cluster this is, and where Kafka's clients reach this node.
    pub fn advertise(&mut self, cluster_id: u64, address: Option<String>) {
        self.agent.cluster_id = cluster_id;
        if let Some(address) = address {
            self.agent.nodes.on_advertised(self.agent.node_id, address);
        }
    }

    #[cfg(feature = "sim")]
    pub fn parts(&self) -> (&crate::replication::Replica, &crate::catalog::Catalog) {
        (&self.log.replica, self.log.catalog())
    }

    /// Makes or drops the catalog's leader. It must run before every apply, or another leader's
    /// entry could pass for one that this one waits for.
    fn follow_leadership(&mut self) {
        self.log.follow_leadership();
        let stand_in = self.agent.map().stand_ins.get(&GroupName::Catalog);
        let stands_in = stand_in == Some(&self.agent.node_id);
        let epoch = self.log.replica.leading().or(stands_in.then_some(Lead::STAND_IN_EPOCH));
        if epoch != self.leader.as_ref().map(|leader| leader.epoch) {
            for envelope in self.leader.iter_mut().flat_map(CatalogLeader::drain) {
                self.out.push(envelope);
            }
            let host = HostNode { log: &mut self.log, agent: &self.agent, now: self.now };
            self.leader = epoch.map(|epoch| CatalogLeader::new(epoch, self.policy, &host));
        }
    }

    /// Does nothing unless this node leads the catalog, or stands in.
    fn as_leader<T>(
        &mut self,
        work: impl FnOnce(&mut CatalogLeader, &mut HostNode<'_>) -> T,
    ) -> Option<T> {
        self.follow_leadership();
        let host = &mut HostNode { log: &mut self.log, agent: &self.agent, now: self.now };
        self.leader.as_mut().map(|leader| work(leader, host))
    }

    fn on_client(&mut self, message: ToController) {
        self.follow_leadership();
        let (asker, answer) = match message {
            ToController::Ask(asker, AdminRequest::Localize(filter, heard)) => {
                let Agent { reports, replicas, out, .. } = &mut self.agent;
                return reports.ask(asker, (filter, heard), replicas, self.now.ms(), out);
            }
            message if self.leader.is_some() => {
                self.as_leader(|leader, host| leader.on_client(message, host));
                return;
            }
            ToController::Ask(asker, AdminRequest::ClusterStatus) => {
                let shards = ShardViews::new(self.agent.replicas.shard_count());
                let cluster = ClusterView { agent: &self.agent, log: &self.log, shards: &shards };
                (asker, Ok(AdminAnswer::Cluster(cluster.status(Outlook::default()))))
            }
            ToController::Ask(asker, _) => (asker, Err(RequestError::MetadataReadOnly)),
            ToController::Resized(..)
            | ToController::Leave(_)
            | ToController::Closed(_)
            | ToController::Disconnected(_)
            | ToController::Rejoin(..)
            | ToController::Rejoined(..) => return,
        };
        self.out.answer(asker, answer);
    }

    fn tick(&mut self) {
        (self.tick_ms, self.ticks) = (self.now.next_tick_ms(), self.ticks + 1);
        self.log.tick(self.now);
        self.notice_clock_step();
        self.agent.tick();
        self.as_leader(CatalogLeader::tick);
        if self.ticks.is_multiple_of(RECLAIM_TICKS) {
            self.log.replica.retire_dead(false);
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

    fn apply_committed(&mut self, context: &mut Context<'_>) -> Result<()> {
        self.follow_leadership();
        self.log.poll(context, self.now)?;
        self.follow_leadership();
        Ok(())
    }

    fn update_agent(&mut self) {
        let (catalog, leader) = (self.log.status(), self.leader.as_ref());
        let reconciled = leader.is_some_and(CatalogLeader::is_reconciled);
        let successor = leader.and_then(|leader| leader.successor(&self.log, &self.agent));
        self.agent.follow_members(self.log.catalog(), catalog.rejoining);
        let policy = self.agent.update(&catalog, reconciled, successor, self.now.ms());
        self.log.replica.set_election_policy(policy);
        for message in self.agent.poll_news(&catalog) {
            self.log.tell_peers(&message);
        }
    }

    /// Tells the executors and the catalog's leader what has changed in the catalog.
    fn publish_changes(&mut self) {
        if let Some(snapshot) = self.log.poll_snapshot(self.agent.facts()) {
            self.out.push(Envelope::Catalog(Arc::new(snapshot)));
        }
        if std::mem::replace(&mut self.reviewed, self.log.replica.applied()) != self.reviewed {
            self.as_leader(|leader, host| leader.on_catalog_changed(host.log.catalog()));
        }
    }

    /// Says whether it has taken a step.
    fn advance_handover(&mut self) -> bool {
        if self.handover.is_draining() && self.leader.as_ref().is_none_or(CatalogLeader::is_idle) {
            self.handover.drained(&self.log.replica);
        }
        let has_moved = self.handover.advance(&mut self.log.replica, self.now.ms());
        self.handover
            .take_released()
            .into_iter()
            .for_each(|message| self.handle(message, self.now));
        has_moved
    }

    fn begin_stop(&mut self, is_drained: bool) {
        if self.life == ControllerLife::Running {
            self.life = ControllerLife::HandingOver { since_ms: self.now.ms(), drained: false };
            self.agent.is_leaving = true;
        }
        if let ControllerLife::HandingOver { drained, .. } = &mut self.life {
            *drained |= is_drained;
        }
    }

    fn close_when_handed_over(&mut self) {
        let ControllerLife::HandingOver { since_ms, drained: true } = self.life else { return };
        let (waited_ms, catalog) = (self.now.ms() - since_ms, &self.log.replica);
        let leads = |status: ShardStatus| status.role == Role::Leader;
        let hands_over = match self.agent.monitor.health().role {
            _ if catalog.is_alone() => false,
            Role::Leader if catalog.successors().next().is_some() => true,
            Role::Candidate if waited_ms < VOTING_MS => true,
            _ => self.agent.replicas.statuses().flatten().any(leads),
        };
        if !hands_over || waited_ms >= HAND_OVER_MS {
            self.life = ControllerLife::Closing;
            self.log.stop();
            self.agent.replicas.stop_all(&mut self.agent.out);
        }
    }
}

impl Driver for Controller {
    type Message = ControllerMessage;

    fn handle(&mut self, message: ControllerMessage, now: Now) {
        self.now = now;
        let Some(message) = self.handover.admit(message) else { return };
        match message {
            ControllerMessage::Shard(shard, message) => {
                self.agent.on_replica(shard, message, self.log.catalog())
            }
            _ if self.life == ControllerLife::Closing => {}
            ControllerMessage::Client(message) | ControllerMessage::Routed(_, message) => {
                self.on_client(message)
            }
            ControllerMessage::Flush(_) => unreachable!("the handover answers this"),
            ControllerMessage::FromCatalogLeader(shard, message) => {
                self.as_leader(|leader, host| leader.on_shard(shard, message, host));
            }
            ControllerMessage::Rerouted(shard) => {
                self.as_leader(|leader, _| leader.on_rerouted(shard));
            }
            ControllerMessage::Probed(correlation_id, found) => {
                self.as_leader(|leader, _| leader.on_probed(correlation_id, found));
            }
            ControllerMessage::Members(members) => {
                if self.agent.on_members(members.clone()) {
                    self.log.replica.set_members(members.of_group(GroupName::Catalog).into());
                }
            }
            ControllerMessage::Bootstrapped(shard) => self.agent.replicas.on_bootstrapped(shard),
            ControllerMessage::Installed(index) => self.log.on_installed(index, now),
            ControllerMessage::Claimed => self.agent.monitor.is_claimed = true,
            ControllerMessage::HandOver => self.begin_stop(false),
            ControllerMessage::Stop => self.begin_stop(true),
        }
    }

    fn arrive(&mut self, peer: u64, arrival: Arrival, now: Now) {
        match arrival {
            _ if self.life == ControllerLife::Closing => {}
            Arrival::Packet(packet) => match packet.message {
                PeerMessage::Advertised(address) => self.agent.nodes.on_advertised(peer, address),
                PeerMessage::Heartbeat(heartbeat, room, progress) => {
                    self.agent.on_heartbeat(peer, (heartbeat, room, progress), now.ms())
                }
                _ => self.log.receive(peer, packet, now),
            },
            Arrival::Part => self.log.replica.receiving(peer, now),
            Arrival::Lost => self.log.replica.link_lost(peer),
            Arrival::Linked(release) => {
                if release.is_none() {
                    self.log.replica.link_closed(peer);
                }
                self.agent.on_link(peer, release)
            }
        }
    }

    fn poll(&mut self, context: &mut Context<'_>, now: Now, outbox: &mut Outbox) -> Result<()> {
        self.now = now;
        if now.ms() >= self.tick_ms && self.life != ControllerLife::Closing {
            self.tick();
        } else if now.ms() >= self.tick_ms {
            // Its last writes may be waiting for room on the disk.
            self.tick_ms = now.next_tick_ms();
            self.log.replica.log().retry_spare();
        }
        self.apply_committed(context)?;
        let mut has_more = false;
        if self.life != ControllerLife::Closing {
            self.update_agent();
            self.publish_changes();
            has_more = self.as_leader(CatalogLeader::advance) == Some(true);
            has_more |= self.advance_handover();
            self.close_when_handed_over();
        }
        // This starts the writes for what was just proposed.
        self.apply_committed(context)?;
        has_more |= self.reviewed != self.log.replica.applied();
        if has_more && self.life != ControllerLife::Closing {
            context.waker().wake_by_ref();
        }
        // The leaders and the catalog go first, so that no answer overtakes what it rests on.
        let answers = self.leader.iter_mut().flat_map(CatalogLeader::drain);
        outbox.envelopes.extend(self.agent.out.drain().chain(self.out.drain()).chain(answers));
        outbox.envelopes.extend(self.handover.drain_replies());
        outbox.packets.append(&mut self.log.replica.outbox);
        Ok(())
    }

    fn due_ms(&self) -> u64 {
        match self.life {
            ControllerLife::Closing => self.now.ms() + TICK_MS,
            _ => self.log.due_ms().map_or(self.tick_ms, |due_ms| due_ms.min(self.tick_ms)),
        }
    }

    fn is_stopped(&self) -> bool {
        self.log.replica.is_stopped() && self.agent.replicas.are_stopped()
    }
}
