//! Works out the node's health from the state of its catalog and its shards, and whether it should
//! lead.

use super::leader_table::LeaderTable;
use super::tier::{Signs, tier};
use crate::messages::internal::ShardStatus;
use crate::model::{ElectionPolicy, Health, Reach, Reason, Role, Tier};
use crate::replica::{Replica, STALLED_MS};

/// A node that cannot commit waits this long for an election, before it takes itself to be cut off.
const ELECTION_MS: u64 = 1500;
/// A leader that cannot lead every shard for this long hands the catalog over.
const UNFIT_MS: u64 = 3000;

/// The state of the catalog's replica.
#[derive(Clone, Copy, Debug)]
pub struct CatalogStatus {
    pub term: u64,
    pub leader_id: Option<u64>,
    /// Whether it leads, and has applied all that earlier leaders wrote.
    pub leading: bool,
    pub current: bool,
    pub rejoining: bool,
    pub lagging: bool,
    pub stalled: bool,
}

impl CatalogStatus {
    pub fn of(replica: &Replica) -> Self {
        Self {
            term: replica.term(),
            leader_id: replica.leader(),
            leading: replica.leading().is_some(),
            current: replica.is_current(),
            rejoining: replica.is_rejoining(),
            lagging: replica.has_laggard(),
            stalled: replica.stalled_ms() >= STALLED_MS,
        }
    }
}

/// All that the node's health depends on, at one moment.
pub struct Observation<'a> {
    pub catalog: CatalogStatus,
    /// Each shard's last status, or `None` if it has fallen silent.
    pub shards: &'a [Option<ShardStatus>],
    /// Whether every shard has been heard from since the node started.
    pub recovered: bool,
    /// Whether the catalog and the shards are known to agree.
    pub reconciled: bool,
    pub storage_full: bool,
    /// In a spread cluster, this is used instead of `shards` and `storage_full`.
    pub leader_table: Option<&'a LeaderTable>,
    pub now_ms: u64,
}

#[derive(Debug)]
pub struct HealthMonitor {
    node_id: u64,
    /// Whether it is a cluster of one.
    alone: bool,
    health: Health,
    /// Another cluster has it as a member, so it must take no more writes.
    is_claimed: bool,
    announced: Option<Health>,
    started: bool,
    current: bool,
    cannot_commit_since_ms: Option<u64>,
    /// The last tier that a leader sent, and which leader.
    leaders_tier: Option<(u64, Tier)>,
}

impl HealthMonitor {
    pub fn new(node_id: u64, alone: bool) -> Self {
        Self {
            node_id,
            alone,
            health: Health::STARTING,
            is_claimed: false,
            announced: None,
            started: false,
            current: false,
            cannot_commit_since_ms: Some(0),
            leaders_tier: None,
        }
    }

    pub fn health(&self) -> Health {
        self.health
    }

    pub fn set_alone(&mut self, alone: bool) {
        self.alone = alone;
    }

    pub fn claim(&mut self) {
        self.is_claimed = true;
    }

    pub fn is_claimed(&self) -> bool {
        self.is_claimed
    }

    /// The health, if it has changed since the last call.
    pub fn poll_change(&mut self) -> Option<Health> {
        (self.announced.replace(self.health) != Some(self.health)).then_some(self.health)
    }

    /// Whether the node has recovered, and found its role in the cluster.
    pub fn has_started(&self) -> bool {
        self.started
    }

    /// Whether its figures are as new as any that it showed before.
    pub fn is_current(&self) -> bool {
        self.current
    }

    /// Whether this node can commit to the catalog and to every shard.
    pub fn can_commit(&self) -> bool {
        self.cannot_commit_since_ms.is_none()
    }

    /// Whether it cannot commit, but it is too early to say that it is cut off.
    pub fn is_electing(&self, now_ms: u64) -> bool {
        self.cannot_commit_since_ms.is_some_and(|since_ms| now_ms - since_ms < ELECTION_MS)
            && self.health.role != Role::Follower
    }

    pub fn on_leaders_tier(&mut self, from: u64, tier: Tier) {
        self.leaders_tier = Some((from, tier));
    }

    pub fn update(&mut self, seen: &Observation<'_>) {
        let &Observation { catalog, shards, recovered, now_ms, .. } = seen;
        let role = match catalog.leader_id {
            _ if catalog.leading => Role::Leader,
            _ if seen.leader_table.is_some_and(LeaderTable::is_cut_off) => Role::Candidate,
            Some(leader) if leader != self.node_id => Role::Follower,
            _ => Role::Candidate,
        };
        let all = |test: fn(&ShardStatus) -> bool| {
            shards.iter().all(|shard| shard.as_ref().is_some_and(test))
        };
        let commits =
            role == Role::Leader && all(|shard| shard.serving.is_some() && !shard.stalled);
        let waits_afresh = !recovered
            || role == Role::Follower
            || (role, self.health.role) == (Role::Leader, Role::Candidate);
        let since_ms = self.cannot_commit_since_ms.filter(|_| !waits_afresh).unwrap_or(now_ms);
        self.cannot_commit_since_ms = (!commits).then_some(since_ms);

        let votes = !catalog.rejoining && all(|shard| !shard.rejoining);
        // A node that was current stays so, unless a shard finds that it has lost entries.
        self.current = (votes && catalog.current && all(|shard| shard.current))
            || (self.current && shards.iter().flatten().all(|shard| !shard.rejoining));
        let has_role = role == Role::Follower || (votes && !self.is_electing(now_ms));
        self.started |= (commits && seen.reconciled) || (recovered && !self.alone && has_role);

        let leaders_tier = self.leaders_tier.filter(|(from, _)| Some(*from) == catalog.leader_id);
        let tier = tier(&Signs {
            started: self.started,
            role,
            leaders_tier: leaders_tier.map(|(_, tier)| tier),
            shards,
            catalog_lagging: catalog.lagging,
            catalog_stalled: catalog.stalled,
            storage_full: seen.storage_full,
        });
        let tier = seen.leader_table.filter(|_| self.started).map_or(tier, LeaderTable::tier);
        let tier = if self.is_claimed { tier.max(Tier::ReadOnly(Reason::NoQuorum)) } else { tier };
        let leader_id = catalog.leader_id.filter(|_| role != Role::Candidate);
        let leader_epoch = catalog.term;
        if (tier, leader_id) != (self.health.tier, self.health.leader_id) {
            let (state, reason, role) = (tier.name(), tier.reason(), role.name());
            tracing::info!(%state, reason, %role, leader_id, leader_epoch, "health changed");
        }
        let writes = |table: &LeaderTable| {
            table.map().shards.iter().flatten().any(|lead| lead.tier.takes_writes())
        };
        let reach = match seen.leader_table.map(writes) {
            None => Reach::Local,
            Some(true) if self.started => Reach::Writable,
            Some(_) => Reach::Unwritable,
        };
        self.health = Health { tier, role, leader_id, leader_epoch, reach };
    }

    /// What the catalog's replica should do about leadership, unless something else is `wanted`.
    pub fn election_policy(
        &self,
        seen: &Observation<'_>,
        wanted: Option<ElectionPolicy>,
    ) -> ElectionPolicy {
        let is_unfit = |shard: &Option<ShardStatus>| shard.is_none_or(|s| s.stalled || s.rejoining);
        let unfit = seen.shards.iter().any(is_unfit) || seen.catalog.stalled;
        let failing_ms = self.cannot_commit_since_ms.map_or(0, |since_ms| seen.now_ms - since_ms);
        // A stall has already lasted a while by the time that it shows.
        let patience_ms = if unfit { UNFIT_MS - STALLED_MS } else { UNFIT_MS };
        let abstains = match self.health.role {
            _ if let Some(leader_table) = seen.leader_table => unfit || leader_table.is_cut_off(),
            Role::Leader => failing_ms >= patience_ms,
            Role::Follower | Role::Candidate => unfit,
        };
        match wanted {
            _ if self.alone => ElectionPolicy::Any,
            Some(wanted) => wanted,
            None if abstains => ElectionPolicy::Abstain,
            None => ElectionPolicy::Any,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::fixtures::WELL;

    const LEADING: CatalogStatus = CatalogStatus {
        term: 1,
        leader_id: Some(1),
        leading: true,
        current: true,
        rejoining: false,
        lagging: false,
        stalled: false,
    };

    fn observe(
        monitor: &mut HealthMonitor,
        catalog: CatalogStatus,
        shard: ShardStatus,
        now_ms: u64,
    ) -> ElectionPolicy {
        let (shards, recovered, reconciled, storage_full) = (&[Some(shard)], true, true, false);
        let seen = Observation {
            catalog,
            shards,
            recovered,
            reconciled,
            storage_full,
            now_ms,
            leader_table: None,
        };
        monitor.update(&seen);
        monitor.election_policy(&seen, None)
    }

    #[test]
    fn a_leader_with_a_stalled_disk_hands_over_unless_it_is_alone() {
        let stalled = ShardStatus { stalled: true, ..WELL };
        for (alone, in_the_end) in [(false, ElectionPolicy::Abstain), (true, ElectionPolicy::Any)] {
            let mut monitor = HealthMonitor::new(1, alone);
            observe(&mut monitor, LEADING, WELL, 0);
            let policies = [STALLED_MS, UNFIT_MS - 1, UNFIT_MS]
                .map(|now_ms| observe(&mut monitor, LEADING, stalled, now_ms));
            assert_eq!(policies, [ElectionPolicy::Any, ElectionPolicy::Any, in_the_end]);
            assert_eq!(monitor.health().tier, Tier::ReadOnly(Reason::ShardStalled));
        }
    }

    #[test]
    fn a_node_that_finds_no_leader_is_starting_for_one_election_and_then_cut_off() {
        let (mut monitor, lost) = (
            HealthMonitor::new(1, false),
            CatalogStatus { leader_id: None, leading: false, ..LEADING },
        );
        for (now_ms, reason) in
            [(ELECTION_MS - 1, Reason::Starting), (ELECTION_MS, Reason::NoQuorum)]
        {
            observe(&mut monitor, lost, WELL, now_ms);
            assert_eq!(monitor.poll_change().unwrap().tier, Tier::ReadOnly(reason));
            assert_eq!(monitor.poll_change(), None);
        }
    }

    #[test]
    fn a_follower_takes_its_tier_from_the_present_leader_alone() {
        let mut monitor = HealthMonitor::new(1, false);
        monitor.on_leaders_tier(2, Tier::Soft);
        for (leader, tier) in [(2, Tier::Soft), (3, Tier::ReadOnly(Reason::NoQuorum))] {
            let catalog = CatalogStatus { leader_id: Some(leader), leading: false, ..LEADING };
            observe(&mut monitor, catalog, WELL, 0);
            assert_eq!(monitor.health().tier, tier);
        }
    }
}
