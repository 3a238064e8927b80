//! The part of the controller that runs on every node. It keeps the node's replicas, works out the
//! node's health, and tells its replicas, its connections and its peers.

use std::sync::Arc;

use super::envelopes::Envelopes;
use crate::catalog::{Catalog, SnapshotFacts};
use crate::cluster::{
    CatalogStatus, DiskLimits, DiskSpace, HealthMonitor, Heartbeat, Lead, LeaderTable, Map,
    MemberPhase, Members, NodeOptions, Nodes, Observation, Reason, Release, Replicas, Role, Tier,
};
use crate::messages::internal::Envelope;
use crate::messages::{FromReplica, NodeStatus, ShardStatus};
use crate::model::{GroupName, ShardId, TICK_MS};
use crate::replication::{ElectionPolicy, NodeProgress, PeerMessage, Room};
use crate::reports::LocalReports;

const HEARTBEAT_TICKS: u64 = 500 / TICK_MS;
/// A node with less room than this says how much it has at every tick.
const LITTLE_ROOM_BYTES: i64 = 1 << 30;

#[derive(Default)]
pub struct Agent {
    pub node_id: u64,
    pub cluster_id: u64,
    pub nodes: Nodes,
    pub replicas: Replicas,
    pub leader_table: LeaderTable,
    pub monitor: HealthMonitor,
    pub disk: DiskSpace,
    pub reports: LocalReports,
    pub out: Envelopes,
    /// The ticks until the peers get a heartbeat, unless there is news before.
    quiet_ticks: u64,
    /// It is about to stop, so other nodes should lead.
    pub is_leaving: bool,
}

impl Agent {
    pub fn new(
        node_id: u64,
        members: Arc<Members>,
        shards: u16,
        limits: DiskLimits,
        options: NodeOptions,
    ) -> Self {
        Self {
            node_id,
            replicas: Replicas::new(node_id, shards.max(members.shards)),
            leader_table: LeaderTable::new(node_id),
            monitor: HealthMonitor::new(node_id),
            disk: DiskSpace::new(node_id, limits),
            nodes: Nodes::new(options, members),
            ..Self::default()
        }
    }

    pub fn on_heartbeat(
        &mut self,
        from: u64,
        (heartbeat, room, progress): (Heartbeat, Room, NodeProgress),
        now_ms: u64,
    ) {
        self.leader_table.hear(from, heartbeat, now_ms);
        self.disk.on_peer_room(from, room);
        self.nodes.on_progress(from, progress);
    }

    /// There is a new link to a peer that runs this release, or there is none any more.
    pub fn on_link(&mut self, peer: u64, release: Option<Release>) {
        if release.is_none() {
            self.leader_table.forget(peer);
        }
        self.nodes.on_link(peer, release);
        self.quiet_ticks = 0;
    }

    /// Takes a member list that the superblock now has, and says whether it is newer.
    pub fn on_members(&mut self, members: Arc<Members>) -> bool {
        let is_newer = self.nodes.on_recorded(members);
        if is_newer {
            self.replicas.on_members(self.nodes.known().shards);
        }
        is_newer
    }

    pub fn on_replica(&mut self, shard: ShardId, message: FromReplica, catalog: &Catalog) {
        match message {
            FromReplica::Status(status) => self.replicas.on_status(shard, status),
            FromReplica::InSync(in_sync) => self.replicas.on_in_sync(shard, in_sync),
            FromReplica::Described(id, report) => self.reports.on_described(id, *report),
            FromReplica::Stopped => self.replicas.on_stopped(shard),
            FromReplica::TrimmedEarly(topics) => {
                for topic in topics.iter().filter_map(|id| catalog.topics.get(id)) {
                    tracing::warn!(
                        topic = &*topic.route.name,
                        "the disk is short, so the topic's settled messages are removed early, \
                         before the node's retention_ms; add space, or keep them with \
                         `topics configure --retention`"
                    );
                }
            }
        }
    }

    pub fn tick(&mut self) {
        self.replicas.tick();
        for peer in self.leader_table.tick() {
            self.out.push(Envelope::HangUp(peer));
        }
        let is_joining = self.members().phase(self.node_id) == Some(MemberPhase::Joining);
        let is_urgent = is_joining || self.disk.own_room().headroom_bytes < LITTLE_ROOM_BYTES;
        self.quiet_ticks = if is_urgent { 0 } else { self.quiet_ticks.saturating_sub(1) };
    }

    pub fn members(&self) -> &Arc<Members> {
        self.nodes.known()
    }

    pub fn map(&self) -> &Arc<Map> {
        self.leader_table.map()
    }

    pub fn facts(&self) -> SnapshotFacts {
        SnapshotFacts {
            cluster_id: self.cluster_id,
            kafka_addresses: self.nodes.kafka_addresses(self.node_id),
            has_started: self.monitor.has_started(),
            is_recovered: self.monitor.is_current(),
            is_claimed: self.monitor.is_claimed,
        }
    }

    /// The tier of a shard, if this node leads it.
    fn tier_of(&self, shard: ShardId, status: ShardStatus) -> Tier {
        match status {
            _ if self.monitor.is_claimed => Tier::ReadOnly(Reason::NoQuorum),
            ShardStatus { stalled: true, .. } => Tier::ReadOnly(Reason::ShardStalled),
            _ if self.disk.is_full(GroupName::Shard(shard)) => Tier::ReadOnly(Reason::StorageFull),
            ShardStatus { lagging: true, .. } => Tier::Soft,
            _ => Tier::Healthy,
        }
    }

    fn heartbeat(&self, catalog: &CatalogStatus, now_ms: u64) -> Heartbeat {
        let (node_id, leaderless) = (self.node_id, self.leader_table.leaderless());
        let mut heartbeat = Heartbeat { leaderless, ..Heartbeat::default() };
        let mut is_ready = |group, applied| {
            heartbeat.ready.insert(group);
            // A single node is about to lead.
            if self.leader_table.needs_stand_in(group, now_ms) && !catalog.alone {
                heartbeat.offers.insert(group, applied);
            }
        };
        if catalog.leading {
            let lead = Lead { node_id, leader_epoch: catalog.term, tier: catalog.tier() };
            heartbeat.leads.push((GroupName::Catalog, lead));
            heartbeat.took_over.extend(catalog.took_over.then_some(GroupName::Catalog));
        }
        if !self.is_leaving && !catalog.rejoining && !catalog.stalled {
            is_ready(GroupName::Catalog, catalog.applied);
        }
        for (shard, local) in self.replicas.running() {
            let (group, Some(status)) = (GroupName::Shard(shard), local.fresh()) else { continue };
            if let Some(leader_epoch) = status.serving {
                let tier = self.tier_of(shard, status);
                heartbeat.leads.push((group, Lead { node_id, leader_epoch, tier }));
                heartbeat.took_over.extend(status.took_over.then_some(group));
            }
            if !self.is_leaving
                && !status.rejoining
                && !status.stalled
                && !self.disk.own_room().is_waiting
            {
                is_ready(group, status.applied);
            }
            heartbeat.repairing.extend(status.repairing.then_some(group));
        }
        heartbeat
    }

    /// What a shard's replica should do about leadership.
    fn election_policy(&self, shard: ShardId, status: ShardStatus, now_ms: u64) -> ElectionPolicy {
        let (members, group) = (self.members(), GroupName::Shard(shard));
        // A single leader has already shown that it is steady, by winning the catalog.
        let is_steady = |id| !members.spreads_leaders() || self.leader_table.is_steady(id, now_ms);
        let is_fit = |id| self.leader_table.is_ready(id, group) && is_steady(id);
        let lacks_room = self.disk.own_room().is_waiting;
        let is_dismissed =
            lacks_room || members.phase_in(group, self.node_id) != Some(MemberPhase::Active);
        match members.preferred_leader(shard, self.monitor.health().leader_id) {
            _ if self.is_leaving || status.stalled => ElectionPolicy::Abstain,
            Some(leader) if leader == self.node_id && !lacks_room => ElectionPolicy::Lead,
            Some(leader) if is_fit(leader) => ElectionPolicy::Favour(leader),
            _ if is_dismissed && status.role == Role::Leader => ElectionPolicy::Abstain,
            _ => ElectionPolicy::Any,
        }
    }

    /// Starts, stops and makes replicas, to match the members.
    pub fn follow_members(&mut self, catalog: &Catalog, is_rejoining: bool) {
        self.replicas.follow(self.nodes.known(), &mut self.out);
        // Only a catalog that has caught up since any loss of its log can say that shards are still
        // planned.
        if let Some(members) = catalog.members.as_ref().filter(|_| !is_rejoining) {
            self.replicas.found(members, &mut self.out);
        }
        self.nodes.follow(catalog, &mut self.out);
    }

    /// Works out the leaders and the health, and returns what the catalog's replica should do about
    /// leadership. `successor` is the node that the catalog is being handed to.
    pub fn update(
        &mut self,
        catalog: &CatalogStatus,
        reconciled: bool,
        successor: Option<u64>,
        now_ms: u64,
    ) -> ElectionPolicy {
        self.disk.measure(self.replicas.statuses(), catalog.disk_bytes);
        // The heartbeat says which leaders the map lacks, and the map has those in the heartbeat.
        self.update_map(now_ms);
        if self.leader_table.hear(self.node_id, self.heartbeat(catalog, now_ms), now_ms) {
            self.quiet_ticks = 0;
            self.update_map(now_ms);
        }
        let stalled = self.replicas.running().filter(|(_, local)| local.is_stalled());
        let seen = Observation {
            catalog: *catalog,
            recovered: self.replicas.statuses().all(|status| status.is_some()),
            reconciled,
            stalled: &stalled.map(|(shard, _)| GroupName::Shard(shard)).collect::<Vec<_>>(),
            leader_table: &self.leader_table,
            spreads_leaders: self.nodes.known().spreads_leaders(),
            is_stopping: self.is_leaving,
            now_ms,
        };
        self.monitor.update(&seen);
        let wanted = match self.is_leaving {
            true => Some(ElectionPolicy::Abstain),
            false => successor.map(ElectionPolicy::Favour),
        };
        let policy = self.monitor.election_policy(&seen, wanted);
        self.tell_replicas(now_ms);
        if let Some(health) = self.monitor.poll_change() {
            self.out.push(Envelope::Health(health));
        }
        let health = self.monitor.health();
        self.reports.advance(&self.replicas, health, &self.disk, now_ms, &mut self.out);
        policy
    }

    fn update_map(&mut self, now_ms: u64) {
        if self.leader_table.update(self.nodes.known(), self.replicas.shard_count(), now_ms) {
            self.out.push(Envelope::Map(self.leader_table.map().clone()));
        }
    }

    /// Tells each replica whom to follow, and its share of the disk space.
    fn tell_replicas(&mut self, now_ms: u64) {
        let shards = self.replicas.running().count() as u16;
        let busy = self.replicas.statuses().flatten().any(|status| status.busy);
        let mut all = Vec::new();
        for (shard, local) in self.replicas.running() {
            let (group, Some(status)) = (GroupName::Shard(shard), local.status) else { continue };
            let is_in_sync = |peer| status.role == Role::Leader && local.in_sync.contains(&peer);
            let room = self.disk.update(group, is_in_sync, now_ms);
            let heartbeat = self.leader_table.heartbeat(self.node_id);
            let node = NodeStatus {
                tier: self.tier_of(shard, status),
                stands_in: heartbeat.is_some_and(|heartbeat| heartbeat.offers.contains_key(&group)),
                has_catalog_leader: self.map().catalog.is_some(),
                election_policy: self.election_policy(shard, status, now_ms),
                disk_limit_bytes: match room.headroom_bytes {
                    ..=0 => 0,
                    headroom => status.disk_bytes + (headroom as u64).div_ceil(shards.into()),
                },
                headroom_bytes: room.headroom_bytes,
                lacks_room: room.is_waiting,
                full_node: self.disk.full_node(group),
                early_trim_bytes: room.early_trim_bytes,
                busy,
            };
            all.push((shard, node));
        }
        for (shard, node) in all {
            self.replicas.tell(shard, node, &mut self.out);
        }
    }

    /// What every peer is to be told now. Any node may lead something, so each tells every other.
    pub fn poll_news(&mut self, catalog: &CatalogStatus) -> Vec<PeerMessage> {
        let heartbeat = self.leader_table.heartbeat(self.node_id).filter(|_| self.quiet_ticks == 0);
        let Some(heartbeat) = heartbeat.cloned() else { return Vec::new() };
        self.quiet_ticks = HEARTBEAT_TICKS;
        let progress = self.nodes.own_report(catalog.rejoining, &self.replicas);
        let address = self.nodes.advertised(self.node_id).cloned();
        let heartbeat = PeerMessage::Heartbeat(heartbeat, self.disk.own_room(), progress);
        address.map(PeerMessage::Advertised).into_iter().chain([heartbeat]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::fixtures::{self, LEADING, WELL};
    use crate::messages::ShardMessage;

    const SHARD: ShardId = ShardId(0);
    const LEADERLESS: CatalogStatus = CatalogStatus { leading: false, leader_id: None, ..LEADING };
    const CANDIDATE: ShardStatus =
        ShardStatus { role: Role::Candidate, serving: None, applied: 7, ..WELL };

    fn agent(replica: ShardStatus) -> Agent {
        let mut agent = fixtures::agent(3);
        agent.follow_members(&Catalog::default(), false);
        agent.on_replica(SHARD, FromReplica::Status(replica), &Catalog::default());
        agent
    }

    /// Updates the agent, and returns what that has told its replica.
    fn told(agent: &mut Agent, catalog: CatalogStatus, now_ms: u64) -> Option<NodeStatus> {
        agent.update(&catalog, true, None, now_ms);
        let statuses = agent.out.drain().filter_map(|envelope| match envelope {
            Envelope::Shard(SHARD, ShardMessage::NodeStatus(node)) => Some(node),
            _ => None,
        });
        statuses.last()
    }

    #[test]
    fn its_replicas_stand_in_after_an_election_and_until_a_leader_is_heard() {
        let mut agent = agent(CANDIDATE);
        assert!(!told(&mut agent, LEADERLESS, 0).unwrap().stands_in);
        assert!(told(&mut agent, LEADERLESS, 1400).unwrap().stands_in);
        assert_eq!(agent.map().stand_ins.values().collect::<Vec<_>>(), [&1, &1]);
        assert!(agent.monitor.health().serves_reads);

        let lead = Lead { node_id: 2, leader_epoch: 2, tier: Tier::Soft };
        let leads = vec![(GroupName::Shard(SHARD), lead)];
        let heartbeat = Heartbeat { leads, ..Heartbeat::default() };
        agent.on_heartbeat(2, (heartbeat, agent.disk.own_room(), NodeProgress::default()), 1450);
        assert!(!told(&mut agent, LEADERLESS, 1450).unwrap().stands_in);
        assert_eq!(agent.map().server(GroupName::Shard(SHARD)), Some(lead));
    }

    #[test]
    fn a_replica_that_may_have_lost_entries_does_not_stand_in() {
        let mut agent = agent(ShardStatus { rejoining: true, ..CANDIDATE });
        told(&mut agent, LEADERLESS, 0);
        assert_eq!(told(&mut agent, LEADERLESS, 1400), None);
        assert_eq!(agent.map().server(GroupName::Shard(SHARD)), None);
    }

    #[test]
    fn peers_hear_of_a_change_at_once_and_otherwise_twice_a_second() {
        let mut agent = agent(CANDIDATE);
        let next_news = |agent: &mut Agent| {
            (0..).find(|_| {
                agent.update(&LEADING, true, None, 0);
                let is_silent = agent.poll_news(&LEADING).is_empty();
                agent.tick();
                !is_silent
            })
        };
        // The second says that the catalog no longer lacks a leader.
        let waits = [(); 3].map(|()| next_news(&mut agent));
        assert_eq!(waits, [Some(0), Some(0), Some(HEARTBEAT_TICKS - 1)]);
        agent.on_replica(SHARD, FromReplica::Status(WELL), &Catalog::default());
        assert_eq!(next_news(&mut agent), Some(0));
    }

    #[test]
    fn a_node_that_is_leaving_gives_up_all_that_it_leads() {
        let mut agent = agent(WELL);
        assert_eq!(told(&mut agent, LEADING, 0).unwrap().election_policy, ElectionPolicy::Lead);
        agent.is_leaving = true;
        assert_eq!(told(&mut agent, LEADING, 0).unwrap().election_policy, ElectionPolicy::Abstain);
        assert_eq!(agent.update(&LEADING, true, Some(2), 0), ElectionPolicy::Abstain);
    }
}
