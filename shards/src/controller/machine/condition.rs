//! Works out the node's health, and tells its replicas, its connections and its peers.

use super::{Controller, Life};
use crate::controller::health::{CatalogStatus, Observation};
use crate::messages::internal::{Broadcast, Envelope, NodeStatus, ShardStatus};
use crate::model::{
    ElectionPolicy, GroupName, Heartbeat, Lead, MemberPhase, Reason, Role, ShardId, Tier,
};
use crate::stored::peer::{PeerMessage, Room};

impl Controller {
    pub(super) fn own_room(&self) -> Room {
        let catalog_bytes = self.log.replica().log().disk_bytes();
        self.disk.own_room(self.replicas.statuses().flatten(), catalog_bytes)
    }

    pub(super) fn update_health(&mut self) {
        let now_ms = self.now.ms();
        self.disk.set_replicas(self.replicas.running().count() as u16);
        let catalog = CatalogStatus::of(self.log.replica());
        let recovered = self.replicas.statuses().all(|status| status.is_some());
        self.update_map();
        let has_news = self.leader_table.hear(self.node_id, self.heartbeat(catalog), now_ms);
        self.update_map();
        let stalled = self.replicas.running().filter(|(_, local)| local.is_stalled());
        let seen = Observation {
            catalog,
            recovered,
            reconciled: self.reconciler.is_done(),
            stalled: &stalled.map(|(shard, _)| GroupName::Shard(shard)).collect::<Vec<_>>(),
            leader_table: &self.leader_table,
            spreads_leaders: self.nodes.known().spreads_leaders(),
            now_ms,
        };
        self.monitor.update(&seen);
        let wanted = match self.life {
            Life::Running => self
                .requests
                .successor()
                .or_else(|| self.cluster().heir())
                .map(ElectionPolicy::Favour),
            Life::HandingOver { .. } | Life::Closing => Some(ElectionPolicy::Abstain),
        };
        self.log.replica_mut().set_election_policy(self.monitor.election_policy(&seen, wanted));
        self.tell_replicas();
        let changed = self.monitor.poll_change();
        if let Some(health) = changed {
            self.out.push(Envelope::Cores(Broadcast::Health(health)));
        }
        if changed.is_some() || has_news {
            self.tell_peers();
        }
    }

    fn update_map(&mut self) {
        if self.leader_table.update(self.nodes.known(), self.shards.count(), self.now.ms()) {
            self.out.push(Envelope::Cores(Broadcast::Map(self.leader_table.map().clone())));
        }
    }

    /// The tier of a shard, if this node leads it.
    fn tier_of(&self, shard: ShardId, status: ShardStatus) -> Tier {
        match status {
            _ if self.monitor.is_claimed() => Tier::ReadOnly(Reason::NoQuorum),
            ShardStatus { stalled: true, .. } => Tier::ReadOnly(Reason::ShardStalled),
            _ if self.disk.is_full(GroupName::Shard(shard)) => Tier::ReadOnly(Reason::StorageFull),
            ShardStatus { lagging: true, .. } => Tier::Soft,
            _ => Tier::Healthy,
        }
    }

    fn heartbeat(&self, catalog: CatalogStatus) -> Heartbeat {
        let (node_id, stays) = (self.node_id, self.life == Life::Running);
        let mut heartbeat =
            Heartbeat { leaderless: self.leader_table.leaderless(), ..Heartbeat::default() };
        let tier = match (catalog.stalled, catalog.lagging) {
            (true, _) => Tier::ReadOnly(Reason::ShardStalled),
            (_, true) => Tier::Soft,
            _ => Tier::Healthy,
        };
        heartbeat.leads.extend(
            catalog.leading.then_some((
                GroupName::Catalog,
                Lead { node_id, leader_epoch: catalog.term, tier },
            )),
        );
        let mut is_ready = |group, applied| {
            heartbeat.ready.insert(group);
            // A single node is about to lead.
            if self.leader_table.needs_stand_in(group, self.now.ms())
                && !self.log.replica().is_alone()
            {
                heartbeat.offers.insert(group, applied);
            }
        };
        if stays && !catalog.rejoining && !catalog.stalled {
            is_ready(GroupName::Catalog, self.log.replica().applied());
        }
        for (shard, status) in
            self.replicas.running().filter_map(|(shard, local)| Some((shard, local.fresh()?)))
        {
            let group = GroupName::Shard(shard);
            heartbeat.leads.extend(status.serving.map(|leader_epoch| {
                (group, Lead { node_id, leader_epoch, tier: self.tier_of(shard, status) })
            }));
            if stays && !status.rejoining && !status.stalled {
                is_ready(group, status.applied);
            }
            heartbeat.repairing.extend(status.repairing.then_some(group));
        }
        heartbeat
    }

    /// What a shard's replica should do about leadership.
    fn election_policy(&self, shard: ShardId, status: ShardStatus) -> ElectionPolicy {
        let (members, group) = (self.nodes.known(), GroupName::Shard(shard));
        let is_fit = |id| {
            // A single leader already has the clients, so its shards follow at once.
            self.leader_table.is_ready(id, group)
                && (!members.spreads_leaders() || self.leader_table.is_steady(id, self.now.ms()))
        };
        let is_leaving = members.phase_in(group, self.node_id) != Some(MemberPhase::Active);
        match members.preferred_leader(shard, self.monitor.health().leader_id) {
            _ if self.life != Life::Running || status.stalled => ElectionPolicy::Abstain,
            Some(leader) if leader == self.node_id => ElectionPolicy::Lead,
            Some(leader) if is_fit(leader) => ElectionPolicy::Favour(leader),
            _ if is_leaving && status.role == Role::Leader => ElectionPolicy::Abstain,
            _ => ElectionPolicy::Any,
        }
    }

    /// Tells each replica whom to follow, and its share of the disk space.
    fn tell_replicas(&mut self) {
        let (local_room, shards) = (self.own_room(), self.replicas.running().count() as u16);
        let busy = self.replicas.statuses().flatten().any(|status| status.busy);
        let mut all = Vec::new();
        for (shard, local) in self.replicas.running() {
            let Some(status) = local.status else { continue };
            let group = GroupName::Shard(shard);
            let is_in_sync = |peer| status.role == Role::Leader && local.in_sync.contains(&peer);
            let room = self.disk.update(group, local_room, is_in_sync, self.now.ms());
            let heartbeat = self.leader_table.heartbeat(self.node_id);
            let disk_limit_bytes = match room.headroom_bytes {
                ..=0 => 0,
                headroom => status.disk_bytes + (headroom as u64).div_ceil(shards.into()),
            };
            let early_trim_bytes = room.early_trim_bytes;
            all.push((
                shard,
                NodeStatus {
                    tier: self.tier_of(shard, status),
                    stands_in: heartbeat
                        .is_some_and(|heartbeat| heartbeat.offers.contains_key(&group)),
                    has_catalog_leader: self.leader_table.map().catalog.is_some(),
                    election_policy: self.election_policy(shard, status),
                    disk_limit_bytes,
                    early_trim_bytes,
                    busy,
                    shards,
                },
            ));
        }
        all.into_iter().for_each(|(shard, node)| self.replicas.tell(shard, node, &mut self.out));
    }

    /// Any node may lead something, so each tells every other.
    pub(super) fn tell_peers(&mut self) {
        let Some(heartbeat) = self.leader_table.heartbeat(self.node_id) else { return };
        let room = self.own_room();
        let progress = self.nodes.own_report(self.log.replica(), &self.replicas);
        let replica = self.log.replica_mut();
        let adverts = self.adverts.tell_peers(self.node_id, replica.peers());
        replica.outbox.extend(adverts);
        for peer in replica.peers() {
            replica
                .outbox
                .push((peer, PeerMessage::Heartbeat(heartbeat.clone(), room, progress).into()));
        }
    }
}
