//! Works out the node's health from the state of its catalog and its shards, and whether it should
//! lead.

use super::health::{Health, Reason, Role, Tier};
use super::leader_table::LeaderTable;
use crate::model::GroupName;
use crate::replication::ElectionPolicy;

/// How long a shard that has just been added may take to get its first leader.
const FOUNDING_MS: u64 = 5000;

/// A node that starts waits this long for an election, before it takes itself to be cut off.
const ELECTION_MS: u64 = 1500;

#[derive(Clone, Copy, Debug)]
pub struct CatalogStatus {
    pub term: u64,
    pub leader_id: Option<u64>,
    /// Whether it leads, and has applied all that earlier leaders wrote.
    pub leading: bool,
    /// Whether the last leader handed over to it.
    pub took_over: bool,
    pub current: bool,
    pub rejoining: bool,
    pub lagging: bool,
    pub stalled: bool,
    /// Whether it is a cluster of one.
    pub alone: bool,
    /// Whether it is so far behind its leader that the node refuses requests.
    pub withheld: bool,
    pub applied: u64,
    pub disk_bytes: u64,
}

impl CatalogStatus {
    /// The catalog's tier, if this node leads it.
    pub fn tier(&self) -> Tier {
        match (self.stalled, self.lagging) {
            (true, _) => Tier::ReadOnly(Reason::ShardStalled),
            (_, true) => Tier::Soft,
            _ => Tier::Healthy,
        }
    }
}

/// All that the node's health depends on, at one moment.
pub struct Observation<'a> {
    pub catalog: CatalogStatus,
    /// Whether every shard has been heard from since the node started.
    pub recovered: bool,
    /// Whether the catalog and the shards are known to agree.
    pub reconciled: bool,
    /// The shards whose replica on this node does not answer, or whose disk does not.
    pub stalled: &'a [GroupName],
    pub leader_table: &'a LeaderTable,
    pub spreads_leaders: bool,
    pub is_stopping: bool,
    pub now_ms: u64,
}

#[derive(Debug, Default)]
pub struct HealthMonitor {
    node_id: u64,
    health: Health,
    /// Another cluster has it as a member, so it must take no more writes.
    pub is_claimed: bool,
    announced: Option<Health>,
    /// How many shards there are.
    shards: usize,
    /// The first shard that was added lately, and until when those need no leader.
    added: (usize, u64),
    started: bool,
    current: bool,
    /// Whether every Raft group has had a leader at once, since the node started.
    has_found_leaders: bool,
    /// When its shards had all recovered.
    recovering_until_ms: u64,
}

impl HealthMonitor {
    pub fn new(node_id: u64) -> Self {
        Self { node_id, ..Self::default() }
    }

    pub fn health(&self) -> Health {
        self.health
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

    pub fn update(&mut self, seen: &Observation<'_>) {
        let &Observation { catalog, recovered, leader_table, spreads_leaders, now_ms, .. } = seen;
        let has_stand_in = leader_table.map().stand_ins.contains_key(&GroupName::Catalog);
        let role = match catalog.leader_id {
            _ if catalog.leading => Role::Leader,
            _ if leader_table.is_cut_off() || has_stand_in => Role::Candidate,
            Some(leader) if leader != self.node_id => Role::Follower,
            _ => Role::Candidate,
        };
        if !recovered {
            self.recovering_until_ms = now_ms;
        }
        self.current |= !catalog.rejoining && catalog.current;
        self.has_found_leaders |= leader_table.leaderless().is_empty();
        let is_electing = role == Role::Candidate && !has_stand_in && self.is_early(now_ms);
        let has_role = role == Role::Follower || !(catalog.rejoining || is_electing);
        self.started |=
            (role == Role::Leader && seen.reconciled) || (recovered && !catalog.alone && has_role);

        let before = std::mem::replace(&mut self.shards, leader_table.map().shards.len());
        if before > 0 && self.shards > before {
            self.added = (before, now_ms + FOUNDING_MS);
        }

        let tier = self.tier(seen);
        let leader_id = catalog.leader_id.filter(|_| role != Role::Candidate);
        // A replica that is still being filled has not heard the term, but its node has.
        let heard =
            leader_table.map().catalog.map_or(self.health.leader_epoch, |lead| lead.leader_epoch);
        let leader_epoch = catalog.term.max(if catalog.rejoining { heard } else { 0 });
        if (tier, leader_id) != (self.health.tier, self.health.leader_id) {
            let (state, reason, role) = (tier.name(), tier.reason(), role.name());
            tracing::info!(%state, reason, %role, leader_id, leader_epoch, "health changed");
        }
        let shards = leader_table.map().groups().filter(|group| *group != GroupName::Catalog);
        let mut tiers = shards.filter_map(|group| leader_table.tier(group));
        let serves = self.started && !catalog.withheld;
        let is_writable = serves && tiers.any(Tier::takes_writes);
        let is_handing_over = leader_table.is_handing_over(GroupName::Catalog);
        let serves_reads = serves && (leader_id.is_some() || has_stand_in || is_handing_over);
        self.health = Health {
            tier,
            role,
            leader_id,
            leader_epoch,
            is_writable,
            serves_reads,
            spreads_leaders,
            is_stopping: seen.is_stopping,
        };
    }

    /// Whether the first elections since its shards recovered may still be under way.
    fn is_early(&self, now_ms: u64) -> bool {
        now_ms - self.recovering_until_ms < ELECTION_MS
    }

    /// The worst tier of all Raft groups.
    fn tier(&self, seen: &Observation<'_>) -> Tier {
        let map = seen.leader_table.map();
        let is_starting = !self.has_found_leaders && self.is_early(seen.now_ms);
        let (first_new, until_ms) = self.added;
        let is_new = |group| {
            seen.now_ms < until_ms
                && matches!(group, GroupName::Shard(shard) if usize::from(shard.0) >= first_new)
        };
        let tier_of = |group| match seen.leader_table.tier(group) {
            _ if !self.started => Tier::ReadOnly(Reason::Starting),
            _ if self.is_claimed => Tier::ReadOnly(Reason::NoQuorum),
            _ if map.get(group).is_none() && seen.stalled.contains(&group) => {
                Tier::ReadOnly(Reason::ShardStalled)
            }
            Some(tier) => tier,
            // No topic is on it yet.
            None if is_new(group) => Tier::Healthy,
            None if is_starting => Tier::ReadOnly(Reason::Starting),
            None => Tier::ReadOnly(Reason::NoQuorum),
        };
        map.groups().map(tier_of).fold(Tier::Healthy, Tier::max)
    }

    /// What the catalog's replica should do about leadership, unless something else is `wanted`.
    pub fn election_policy(
        &self,
        seen: &Observation<'_>,
        wanted: Option<ElectionPolicy>,
    ) -> ElectionPolicy {
        // Unless leaders are spread, the catalog's leader is to lead every shard.
        let is_unfit = seen.catalog.stalled || (!seen.spreads_leaders && !seen.stalled.is_empty());
        match wanted {
            _ if seen.catalog.alone => ElectionPolicy::Any,
            Some(wanted) => wanted,
            None if is_unfit || seen.leader_table.is_cut_off() => ElectionPolicy::Abstain,
            None => ElectionPolicy::Any,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::map::{Heartbeat, Lead};
    use crate::cluster::members::Members;
    use crate::controller::fixtures::LEADING;
    use crate::model::ShardId;

    const SHARD: GroupName = GroupName::Shard(ShardId(0));

    /// Shows node 1 a cluster of one shard, in which these groups have leaders.
    fn observe(
        monitor: &mut HealthMonitor,
        catalog: CatalogStatus,
        tiers: &[(GroupName, Tier)],
        stalled: &[GroupName],
        now_ms: u64,
    ) -> ElectionPolicy {
        let (leader_table, node_id) = (&mut LeaderTable::new(1), catalog.leader_id.unwrap_or(1));
        let leads =
            tiers.iter().map(|&(group, tier)| (group, Lead { node_id, leader_epoch: 1, tier }));
        leader_table.hear(node_id, Heartbeat { leads: leads.collect(), ..Heartbeat::default() }, 0);
        leader_table.update(&Members::default(), 1, 0);
        let (recovered, reconciled, spreads_leaders) = (true, true, false);
        let seen = Observation {
            catalog,
            recovered,
            reconciled,
            stalled,
            leader_table,
            spreads_leaders,
            is_stopping: false,
            now_ms,
        };
        monitor.update(&seen);
        monitor.election_policy(&seen, None)
    }

    #[test]
    fn a_leader_with_a_stalled_disk_hands_over_unless_it_is_alone() {
        for (alone, expected) in [(false, ElectionPolicy::Abstain), (true, ElectionPolicy::Any)] {
            let mut monitor = HealthMonitor::new(1);
            let tiers = [(GroupName::Catalog, Tier::Healthy)];
            assert_eq!(
                observe(&mut monitor, CatalogStatus { alone, ..LEADING }, &tiers, &[SHARD], 0),
                expected
            );
            assert_eq!(monitor.health().tier, Tier::ReadOnly(Reason::ShardStalled));
        }
    }

    #[test]
    fn a_node_that_finds_no_leader_is_starting_for_one_election_and_then_cut_off() {
        let mut monitor = HealthMonitor::new(1);
        let lost = CatalogStatus { leader_id: None, leading: false, ..LEADING };
        for (now_ms, reason) in
            [(ELECTION_MS - 1, Reason::Starting), (ELECTION_MS, Reason::NoQuorum)]
        {
            observe(&mut monitor, lost, &[], &[], now_ms);
            assert_eq!(monitor.poll_change().unwrap().tier, Tier::ReadOnly(reason));
            assert_eq!(monitor.poll_change(), None);
        }
    }

    #[test]
    fn a_follower_shows_the_worst_tier_and_sends_balancers_to_a_single_leader() {
        let mut monitor = HealthMonitor::new(1);
        let following = CatalogStatus { leader_id: Some(2), leading: false, ..LEADING };
        let tiers = [(GroupName::Catalog, Tier::Healthy), (SHARD, Tier::Soft)];
        observe(&mut monitor, following, &tiers, &[], 0);
        let health = monitor.health();
        assert_eq!(
            (health.tier, health.is_writable, health.serves_reads),
            (Tier::Soft, true, true)
        );
        assert!(!health.wants_producers() && !health.wants_clients());
        assert!(Health { spreads_leaders: true, ..health }.wants_producers());
    }
}
