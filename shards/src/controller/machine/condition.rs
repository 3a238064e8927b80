//! Works out the node's health, and tells its replicas, its connections and its peers.

use super::{Controller, Life};
use crate::controller::health::{CatalogStatus, Observation};
use crate::controller::tier::shard_tier;
use crate::messages::internal::{Broadcast, Envelope, NodeStatus, ShardStatus};
use crate::model::{
    ElectionPolicy, GroupName, Health, Heartbeat, Lead, MemberPhase, Reason, Role, ShardId, Tier,
};
use crate::stored::peer::{PeerMessage, Room};

impl Controller {
    pub(super) fn own_room(&self) -> Room {
        let catalog_bytes = self.log.replica().log().disk_bytes();
        self.disk.own_room(self.replicas.statuses().flatten(), catalog_bytes)
    }

    pub(super) fn update_health(&mut self) {
        let (now_ms, is_spread) = (self.now.ms(), self.nodes.known().is_spread());
        self.disk.set_replicas(self.replicas.running().count() as u16);
        let (local_room, catalog) = (self.own_room(), CatalogStatus::of(self.log.replica()));
        let is_in_sync = |peer| !is_spread && self.log.replica().is_in_sync(peer);
        let room = self.disk.update(GroupName::Catalog, local_room, is_in_sync, now_ms);
        let has_news =
            is_spread && self.leader_table.hear(self.node_id, self.heartbeat(catalog), now_ms);
        if self.leader_table.update(self.nodes.known().assignments.as_ref(), now_ms) {
            self.out.push(Envelope::Cores(Broadcast::Map(self.leader_table.map().clone())));
        }
        let seen = Observation {
            catalog,
            shards: &self
                .replicas
                .running()
                .filter(|_| !is_spread)
                .map(|(_, local)| local.fresh())
                .collect::<Vec<_>>(),
            recovered: self.replicas.statuses().all(|status| status.is_some()),
            reconciled: self.reconciler.is_done(),
            storage_full: self.disk.is_full(GroupName::Catalog),
            leader_table: is_spread.then_some(&self.leader_table),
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
        self.tell_replicas(local_room, room);
        let changed = self.monitor.poll_change();
        if let Some(health) = changed {
            self.out.push(Envelope::Cores(Broadcast::Health(health)));
        }
        if changed.is_some() || has_news {
            self.tell_peers();
        }
    }

    /// The tier of a shard that this node leads, in a spread cluster.
    fn tier_of(&self, shard: ShardId, status: ShardStatus) -> Tier {
        let full = self
            .disk
            .is_full(GroupName::Shard(shard))
            .then_some(Tier::ReadOnly(Reason::StorageFull));
        let claimed = self.monitor.is_claimed().then_some(Tier::ReadOnly(Reason::NoQuorum));
        // The shard knows best whether it serves.
        let tier = shard_tier(&Some(ShardStatus { serving: Some(0), ..status }));
        full.into_iter().chain(claimed).fold(tier, Tier::max)
    }

    fn heartbeat(&self, catalog: CatalogStatus) -> Heartbeat {
        let (node_id, stays) = (self.node_id, self.life == Life::Running);
        let mut heartbeat =
            Heartbeat { sees_all: self.leader_table.sees_all(), ..Heartbeat::default() };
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
        heartbeat.ready.extend(
            (stays && !catalog.rejoining && !catalog.stalled).then_some(GroupName::Catalog),
        );
        for (shard, status) in
            self.replicas.running().filter_map(|(shard, local)| Some((shard, local.fresh()?)))
        {
            let group = GroupName::Shard(shard);
            heartbeat.leads.extend(status.serving.map(|leader_epoch| {
                (group, Lead { node_id, leader_epoch, tier: self.tier_of(shard, status) })
            }));
            heartbeat
                .ready
                .extend((stays && !status.rejoining && !status.stalled).then_some(group));
            heartbeat.repairing.extend(status.repairing.then_some(group));
        }
        heartbeat
    }

    /// What a replica of a spread cluster should do about leadership.
    fn election_policy(&self, shard: ShardId, status: ShardStatus) -> ElectionPolicy {
        let (members, group) = (self.nodes.known(), GroupName::Shard(shard));
        let is_fit = |id| {
            self.leader_table.is_ready(id, group) && self.leader_table.is_steady(id, self.now.ms())
        };
        let is_leaving = members.phase_in(group, self.node_id) != Some(MemberPhase::Active);
        match members.assignments.as_ref().and_then(|assignments| assignments.get(group)?.leader) {
            _ if self.life != Life::Running || status.stalled => ElectionPolicy::Abstain,
            Some(leader) if leader == self.node_id => ElectionPolicy::Lead,
            Some(leader) if is_fit(leader) => ElectionPolicy::Favour(leader),
            _ if is_leaving && status.role == Role::Leader => ElectionPolicy::Abstain,
            _ => ElectionPolicy::Any,
        }
    }

    /// Tells each replica whom to follow, and its share of the disk space. `local_room` is the room
    /// on this node. `common` is the room on the fullest node, which applies if the cluster is not
    /// spread.
    fn tell_replicas(&mut self, local_room: Room, common: Room) {
        let (health, shards) = (self.monitor.health(), self.replicas.running().count() as u16);
        let busy = self.replicas.statuses().flatten().any(|status| status.busy);
        let mut all = Vec::new();
        for (shard, local) in self.replicas.running() {
            let Some(status) = local.status else { continue };
            let (room, health, election_policy) = match (health.role, health.leader_id) {
                _ if health.is_spread() => {
                    let is_in_sync =
                        |peer| status.role == Role::Leader && local.in_sync.contains(&peer);
                    let room = self.disk.update(
                        GroupName::Shard(shard),
                        local_room,
                        is_in_sync,
                        self.now.ms(),
                    );
                    (
                        room,
                        Health { tier: self.tier_of(shard, status), ..health },
                        self.election_policy(shard, status),
                    )
                }
                (Role::Leader, _) => (common, health, ElectionPolicy::Lead),
                (Role::Follower, Some(leader)) => (common, health, ElectionPolicy::Favour(leader)),
                _ => (common, health, ElectionPolicy::Any),
            };
            let disk_limit_bytes = match room.headroom_bytes {
                ..=0 => 0,
                headroom => status.disk_bytes + (headroom as u64).div_ceil(shards.into()),
            };
            let early_trim_bytes = room.early_trim_bytes;
            all.push((
                shard,
                NodeStatus {
                    health,
                    election_policy,
                    disk_limit_bytes,
                    early_trim_bytes,
                    busy,
                    shards,
                },
            ));
        }
        all.into_iter().for_each(|(shard, node)| self.replicas.tell(shard, node, &mut self.out));
    }

    /// A leader tells its followers its tier, and a follower tells its leader its room and its
    /// progress. In a spread cluster any node may lead something, so each tells every other.
    pub(super) fn tell_peers(&mut self) {
        let (health, room) = (self.monitor.health(), self.own_room());
        let progress = self.nodes.own_report(self.log.replica(), &self.replicas);
        let replica = self.log.replica_mut();
        let adverts = self.adverts.tell_peers(self.node_id, replica.peers());
        replica.outbox.extend(adverts);
        let for_all = match (self.leader_table.heartbeat(self.node_id), health.role) {
            (Some(heartbeat), _) if health.is_spread() => {
                vec![PeerMessage::Heartbeat(heartbeat.clone()), PeerMessage::Room(room)]
            }
            (_, Role::Leader) => vec![PeerMessage::Tier(health.tier)],
            _ => Vec::new(),
        };
        for peer in replica.peers() {
            replica.outbox.extend(for_all.iter().map(|message| (peer, message.clone().into())));
        }
        if let Some(leader) = health.leader_id.filter(|_| health.role != Role::Leader) {
            replica
                .outbox
                .extend((!health.is_spread()).then(|| (leader, PeerMessage::Room(room).into())));
            replica.outbox.push((leader, PeerMessage::Progress(progress).into()));
        }
    }
}
