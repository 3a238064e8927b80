//! Who leads what, and which nodes can be trusted to.
//!
//! Each node tells every other what it leads. So writes find their shards' leaders even while the
//! catalog has none.
//!
//! When none of the nodes that hear each other has a leader of a group, each replica among them
//! offers to *stand in*: to serve reads from what it knows to be committed. They all pick the same
//! one, which is the one that has applied most.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::health::Tier;
use super::map::{Heartbeat, Lead, Map};
use super::members::Members;
use super::scale::MemberPhase;
use crate::model::{GroupName, TICK_MS};

/// A node that has said nothing for this long is taken to lead nothing.
const SILENT_TICKS: u64 = 3000 / TICK_MS;
/// A node is cut off once it has lacked a leader for this long while another has had them all.
const CUT_OFF_MS: u64 = 2000;
/// A group gets a stand-in after this long without a leader. That is longer than an election, and
/// shorter than the time for which RPC clients hold requests back.
const STAND_IN_MS: u64 = 1350;
/// A group whose leader has given it up counts as being handed over for this long at most.
const HANDOVER_MS: u64 = 1000;
/// And only while a majority has been heard within this time. That is a little more than the time
/// between heartbeats, and about as long as a leader lasts without its majority.
const HEARD_TICKS: u64 = 700 / TICK_MS;
/// A node gets its shards once it has been steady for this long, doubled for each recent time that
/// it has lost one.
const STEADY_MS: u64 = 500;
const DOUBLINGS_MAX: u32 = 5;
const RECENT_MS: u64 = 120_000;
/// The shards that it loses within this time count as one loss.
const SAME_LOSS_MS: u64 = 2000;

#[derive(Debug, Default)]
pub struct LeaderTable {
    node_id: u64,
    /// Each node's last heartbeat, this node's included, with its age in ticks.
    heartbeats: BTreeMap<u64, (Heartbeat, u64)>,
    records: BTreeMap<u64, NodeRecord>,
    /// The last node that was seen to lead each shard as its preferred leader.
    incumbents: BTreeMap<GroupName, u64>,
    map: Arc<Map>,
    is_stale: bool,
    /// The groups of which it hears no leader, each with the time since which no node has.
    leaderless: BTreeMap<GroupName, Option<u64>>,
    handovers: BTreeMap<GroupName, PendingHandover>,
    lacking_since_ms: Option<u64>,
    is_cut_off: bool,
}

/// A leader that still runs has given up its group.
#[derive(Clone, Copy, Debug)]
struct PendingHandover {
    from: u64,
    /// The group's tier until then.
    tier: Tier,
    until_ms: u64,
}

#[derive(Debug, Default)]
struct NodeRecord {
    /// When it was first heard, or last lost a shard.
    steady_since_ms: u64,
    losses: u32,
    lost_ms: u64,
}

impl LeaderTable {
    pub fn new(node_id: u64) -> Self {
        Self { node_id, ..Self::default() }
    }

    pub fn map(&self) -> &Arc<Map> {
        &self.map
    }

    pub fn heartbeat(&self, node_id: u64) -> Option<&Heartbeat> {
        self.heartbeats.get(&node_id).map(|(heartbeat, _)| heartbeat)
    }

    /// A group's tier, unless it has no leader and is not being handed over either.
    pub fn tier(&self, group: GroupName) -> Option<Tier> {
        let before = self.handovers.get(&group).map(|handover| handover.tier);
        match self.map.get(group).map(|lead| lead.tier) {
            None => before,
            // A new leader has yet to hear from some of its followers.
            Some(Tier::Soft) if before == Some(Tier::Healthy) => before,
            tier => tier,
        }
    }

    pub fn is_handing_over(&self, group: GroupName) -> bool {
        self.handovers.contains_key(&group)
    }

    pub fn leaderless(&self) -> BTreeSet<GroupName> {
        self.leaderless.keys().copied().collect()
    }

    /// Whether this node's replica of a group should offer to stand in.
    pub fn needs_stand_in(&self, group: GroupName, now_ms: u64) -> bool {
        matches!(self.leaderless.get(&group), Some(Some(since_ms)) if now_ms >= since_ms + STAND_IN_MS)
    }

    /// Whether consumers are better served by another node.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    /// Records a heartbeat, and says whether it differs from that node's last.
    pub fn hear(&mut self, from: u64, heartbeat: Heartbeat, now_ms: u64) -> bool {
        let is_news = self.heartbeat(from) != Some(&heartbeat);
        if is_news {
            self.record_handovers(from, &heartbeat, now_ms);
        }
        if self.heartbeats.insert(from, (heartbeat, 0)).is_none() {
            self.records.entry(from).or_default().steady_since_ms = now_ms;
        }
        self.is_stale |= is_news;
        is_news
    }

    fn record_handovers(&mut self, from: u64, heartbeat: &Heartbeat, now_ms: u64) {
        for group in self.map.groups() {
            if self.map.get(group).is_some_and(|lead| lead.node_id == from)
                && !heartbeat.leads.iter().any(|(led, _)| *led == group)
                && let Some(tier) = self.tier(group)
            {
                let until_ms = now_ms + HANDOVER_MS;
                self.handovers.insert(group, PendingHandover { from, tier, until_ms });
            }
        }
    }

    pub fn forget(&mut self, node_id: u64) {
        self.is_stale |= self.heartbeats.remove(&node_id).is_some();
    }

    /// Returns the nodes that have just fallen silent.
    pub fn tick(&mut self) -> Vec<u64> {
        self.heartbeats.values_mut().for_each(|(_, ticks)| *ticks += 1);
        let silent = self.heartbeats.extract_if(.., |_, (_, ticks)| *ticks >= SILENT_TICKS);
        let silent: Vec<_> = silent.map(|(id, _)| id).collect();
        self.is_stale |= !self.heard().eq(self.map.heard.iter().copied());
        self.is_stale |=
            !silent.is_empty() || self.lacking_since_ms.is_some() || !self.handovers.is_empty();
        silent
    }

    /// Whether a node's last heartbeat is not overdue.
    pub fn is_up(&self, node_id: u64) -> bool {
        self.heartbeats.get(&node_id).is_some_and(|(_, ticks)| *ticks <= HEARD_TICKS)
    }

    fn heard(&self) -> impl Iterator<Item = u64> {
        self.heartbeats.keys().copied().filter(|id| *id == self.node_id || self.is_up(*id))
    }

    pub fn is_ready(&self, node_id: u64, group: GroupName) -> bool {
        self.heartbeat(node_id).is_some_and(|heartbeat| heartbeat.ready.contains(&group))
    }

    pub fn is_repairing(&self, node_id: u64, group: GroupName) -> bool {
        self.heartbeat(node_id).is_some_and(|heartbeat| heartbeat.repairing.contains(&group))
    }

    /// Whether a node should be handed the shards that are meant for it.
    pub fn is_steady(&self, node_id: u64, now_ms: u64) -> bool {
        let record = self.records.get(&node_id);
        record.is_some_and(|record| now_ms >= record.steady_since_ms + (STEADY_MS << record.losses))
    }

    /// Works the map out again, if need be. Says whether it has changed.
    pub fn update(&mut self, members: &Members, shards: u16, now_ms: u64) -> bool {
        let count = usize::from(shards);
        if !std::mem::take(&mut self.is_stale) && self.map.shards.len() == count {
            return false;
        }
        let mut handovers = std::mem::take(&mut self.handovers);
        handovers.retain(|group, handover| {
            now_ms < handover.until_ms && self.hears_majority(members, *group, handover.from)
        });
        self.handovers = handovers;
        let heard = self.heard().collect();
        let mut map = Map { shards: vec![None; count], heard, ..Map::default() };
        for &(group, lead) in self.heartbeats.values().flat_map(|(heartbeat, _)| &heartbeat.leads) {
            let known = match group {
                GroupName::Catalog => Some(&mut map.catalog),
                GroupName::Shard(shard) => map.shards.get_mut(usize::from(shard.0)),
            };
            if let Some(slot) = known
                && slot.is_none_or(|known| known.leader_epoch < lead.leader_epoch)
            {
                *slot = Some(lead);
            }
        }
        for group in map.groups() {
            let leaders = map.get(group).and_then(|lead| self.heartbeat(lead.node_id));
            if self.is_handing_over(group)
                || leaders.is_some_and(|heartbeat| heartbeat.took_over.contains(&group))
            {
                map.handed_over.insert(group);
            }
            if let Some(lead) = map.get(group) {
                self.leaderless.remove(&group);
                let preferred = members.assignments.get(group).and_then(|assigned| assigned.leader);
                self.record_leader(group, lead, preferred, now_ms);
            } else if self.others().all(|heartbeat| heartbeat.leaderless.contains(&group)) {
                self.leaderless.entry(group).or_default().get_or_insert(now_ms);
                map.stand_ins.extend(self.best_offer(group).map(|node_id| (group, node_id)));
            } else {
                self.leaderless.insert(group, None);
            }
        }
        let is_lacking = !self.leaderless.is_empty()
            && self.others().any(|heartbeat| heartbeat.leaderless.is_empty());
        self.lacking_since_ms = is_lacking.then(|| self.lacking_since_ms.unwrap_or(now_ms));
        self.is_cut_off =
            self.lacking_since_ms.is_some_and(|since_ms| now_ms - since_ms >= CUT_OFF_MS);
        map.catalog.take_if(|lead| self.is_cut_off && lead.node_id != self.node_id);
        let has_changed = *self.map != map;
        self.map = Arc::new(map);
        has_changed
    }

    /// Whether enough of a group's voters are up to elect a successor to `last_leader`.
    fn hears_majority(&self, members: &Members, group: GroupName, last_leader: u64) -> bool {
        let Some(assignment) = members.assignments.get(group) else { return false };
        let voters = assignment.phases.iter().filter(|(_, phase)| **phase != MemberPhase::Joining);
        let is_up = |id: u64| self.is_up(id) && (id == last_leader || self.is_ready(id, group));
        2 * voters.clone().filter(|(id, _)| is_up(**id)).count() > voters.count()
    }

    fn others(&self) -> impl Iterator<Item = &Heartbeat> {
        let others = self.heartbeats.iter().filter(|(id, _)| **id != self.node_id);
        others.map(|(_, (heartbeat, _))| heartbeat)
    }

    fn best_offer(&self, group: GroupName) -> Option<u64> {
        let offers = self.heartbeats.iter().filter_map(|(node_id, (heartbeat, _))| {
            Some((heartbeat.offers.get(&group)?, Reverse(*node_id)))
        });
        offers.max().map(|(_, Reverse(node_id))| node_id)
    }

    fn record_leader(&mut self, group: GroupName, lead: Lead, preferred: Option<u64>, now_ms: u64) {
        if preferred == Some(lead.node_id) {
            self.incumbents.insert(group, lead.node_id);
        } else if let Some(loser) =
            self.incumbents.remove(&group).filter(|id| Some(*id) == preferred)
        {
            let record = self.records.entry(loser).or_default();
            record.losses = match now_ms - record.lost_ms {
                ..SAME_LOSS_MS => record.losses.max(1),
                SAME_LOSS_MS..RECENT_MS => DOUBLINGS_MAX.min(record.losses + 1),
                _ => 1,
            };
            (record.lost_ms, record.steady_since_ms) = (now_ms, now_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::scale::{ReplicaAssignment, ReplicaAssignments};
    use crate::model::ShardId;

    fn leading(node_id: u64, leader_epoch: u64) -> Heartbeat {
        let lead = Lead { node_id, leader_epoch, tier: Tier::Healthy };
        Heartbeat { leads: vec![(GroupName::Shard(ShardId(0)), lead)], ..Heartbeat::default() }
    }

    #[test]
    fn the_later_leader_epoch_leads_and_a_node_that_keeps_failing_waits_longer_each_time() {
        let assignments = ReplicaAssignments {
            shards: vec![ReplicaAssignment { leader: Some(2), ..ReplicaAssignment::default() }],
            ..ReplicaAssignments::default()
        };
        let members = Members { assignments, ..Members::default() };
        let mut leader_table = LeaderTable::new(1);
        let waits = [1, 2, 3, 4, 5, 6, 40].map(|round| {
            let now_ms = 20_000 * round;
            for (node_id, leader_epoch) in [(2, 2 * round), (3, 2 * round + 1)] {
                leader_table.hear(node_id, leading(node_id, leader_epoch), now_ms);
                assert!(leader_table.update(&members, 1, now_ms));
                assert_eq!(leader_table.map().lead(ShardId(0)).unwrap().node_id, node_id);
            }
            (0..).find(|ms| leader_table.is_steady(2, now_ms + ms)).unwrap()
        });
        assert_eq!(waits, [1000, 2000, 4000, 8000, 16_000, 16_000, 1000]);
    }

    const SHARD: GroupName = GroupName::Shard(ShardId(0));

    fn following() -> Heartbeat {
        Heartbeat { ready: [SHARD].into(), ..Heartbeat::default() }
    }

    /// The shard's tier among three nodes.
    fn tier(table: &mut LeaderTable, now_ms: u64) -> Option<Tier> {
        let nodes = (1..=3).map(|id| (id, Default::default())).collect();
        table.update(&Members { nodes, ..Members::default() }.completed(1), 1, now_ms);
        table.tier(SHARD)
    }

    fn led_by_node_1() -> LeaderTable {
        let mut table = LeaderTable::new(1);
        for (node_id, heartbeat) in [(1, leading(1, 1)), (2, following()), (3, following())] {
            table.hear(node_id, heartbeat, 0);
        }
        assert_eq!(tier(&mut table, 0), Some(Tier::Healthy));
        table
    }

    #[test]
    fn a_handover_keeps_the_tier_for_a_limited_time() {
        for (successor, expected) in [(None, None), (Some(2), Some(Tier::Soft))] {
            let mut table = led_by_node_1();
            table.hear(1, following(), 0);
            assert_eq!(tier(&mut table, 0), Some(Tier::Healthy));
            if let Some(node_id) = successor {
                let lead = Lead { node_id, leader_epoch: 2, tier: Tier::Soft };
                table.hear(node_id, Heartbeat { leads: vec![(SHARD, lead)], ..following() }, 10);
            }
            assert_eq!(tier(&mut table, HANDOVER_MS - 1), Some(Tier::Healthy));
            table.tick();
            assert_eq!(tier(&mut table, HANDOVER_MS), expected);
        }
    }

    #[test]
    fn a_leader_that_dies_or_loses_its_majority_is_missed_at_once() {
        let mut table = led_by_node_1();
        table.forget(1);
        assert_eq!(tier(&mut table, 0), None);

        let mut table = led_by_node_1();
        (0..=HEARD_TICKS).for_each(|_| drop(table.tick()));
        table.hear(1, following(), 0);
        assert_eq!(tier(&mut table, 0), None);
    }

    #[test]
    fn the_replica_that_has_applied_most_stands_in_until_any_node_hears_a_leader() {
        let (group, mut table) = (GroupName::Shard(ShardId(0)), LeaderTable::new(1));
        for (node_id, applied) in [(1, 7), (2, 9), (3, 9)] {
            let (leaderless, offers) = ([group].into(), [(group, applied)].into());
            table.hear(node_id, Heartbeat { leaderless, offers, ..Heartbeat::default() }, 0);
        }
        table.update(&Members::default(), 1, 0);
        assert_eq!(table.map().server(group).map(|lead| lead.node_id), Some(2));
        assert_eq!(table.map().get(group), None);
        let needs = [STAND_IN_MS - 1, STAND_IN_MS].map(|ms| table.needs_stand_in(group, ms));
        assert_eq!(needs, [false, true]);

        table.hear(3, Heartbeat::default(), STAND_IN_MS);
        table.update(&Members::default(), 1, STAND_IN_MS);
        assert_eq!(table.map().server(group), None);
        assert!(!table.needs_stand_in(group, STAND_IN_MS));
    }
}
