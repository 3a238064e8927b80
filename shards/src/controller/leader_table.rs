//! Who leads what in a spread cluster, and which nodes can be trusted to.
//!
//! Each node tells every other what it leads. So writes find their shards' leaders even while the
//! catalog has none.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{GroupName, Heartbeat, Lead, Map, Reason, ReplicaAssignments, TICK_MS, Tier};

/// A node that has said nothing for this long is taken to lead nothing.
const SILENT_TICKS: u64 = 3000 / TICK_MS;
/// A node is cut off once it has lacked a leader for this long while another has had them all.
const CUT_OFF_MS: u64 = 2000;
/// A node gets its shards once it has been steady for this long, doubled for each recent time that
/// it has lost one.
const STEADY_MS: u64 = 500;
const DOUBLINGS_MAX: u32 = 5;
const RECENT_MS: u64 = 120_000;
/// The shards that it loses within this time count as one loss.
const SAME_LOSS_MS: u64 = 2000;

#[derive(Debug)]
pub struct LeaderTable {
    node_id: u64,
    /// Each node's last heartbeat, this node's included, with its age in ticks.
    heartbeats: BTreeMap<u64, (Heartbeat, u64)>,
    records: BTreeMap<u64, Record>,
    /// The last node that was seen to lead each shard as its preferred leader.
    incumbents: BTreeMap<GroupName, u64>,
    map: Arc<Map>,
    is_stale: bool,
    sees_all: bool,
    lacking_since_ms: Option<u64>,
    is_cut_off: bool,
}

#[derive(Debug, Default)]
struct Record {
    /// When it was first heard, or last lost a shard.
    steady_since_ms: u64,
    losses: u32,
    lost_ms: u64,
}

impl LeaderTable {
    pub fn new(node_id: u64) -> Self {
        let (heartbeats, records, incumbents, map) = Default::default();
        let (is_stale, sees_all, is_cut_off) = (false, false, false);
        Self {
            node_id,
            heartbeats,
            records,
            incumbents,
            map,
            is_stale,
            sees_all,
            lacking_since_ms: None,
            is_cut_off,
        }
    }

    pub fn map(&self) -> &Arc<Map> {
        &self.map
    }

    pub fn heartbeat(&self, node_id: u64) -> Option<&Heartbeat> {
        self.heartbeats.get(&node_id).map(|(heartbeat, _)| heartbeat)
    }

    pub fn sees_all(&self) -> bool {
        self.sees_all
    }

    /// Whether consumers are better served by another node.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    /// Records a heartbeat, and says whether it differs from that node's last.
    pub fn hear(&mut self, from: u64, heartbeat: Heartbeat, now_ms: u64) -> bool {
        let is_news = self.heartbeat(from) != Some(&heartbeat);
        if self.heartbeats.insert(from, (heartbeat, 0)).is_none() {
            self.records.entry(from).or_default().steady_since_ms = now_ms;
        }
        self.is_stale |= is_news;
        is_news
    }

    pub fn forget(&mut self, node_id: u64) {
        self.is_stale |= self.heartbeats.remove(&node_id).is_some();
    }

    /// Returns the nodes that have just fallen silent.
    pub fn tick(&mut self) -> Vec<u64> {
        self.heartbeats.values_mut().for_each(|(_, ticks)| *ticks += 1);
        let silent = self.heartbeats.extract_if(.., |_, (_, ticks)| *ticks >= SILENT_TICKS);
        let silent: Vec<_> = silent.map(|(id, _)| id).collect();
        self.is_stale |= !silent.is_empty() || self.lacking_since_ms.is_some();
        silent
    }

    pub fn is_ready(&self, node_id: u64, group: GroupName) -> bool {
        self.heartbeat(node_id).is_some_and(|heartbeat| heartbeat.ready.contains(&group))
    }

    /// Whether a node should be handed the shards that are meant for it.
    pub fn is_steady(&self, node_id: u64, now_ms: u64) -> bool {
        self.records
            .get(&node_id)
            .is_some_and(|record| now_ms >= record.steady_since_ms + (STEADY_MS << record.losses))
    }

    /// The worst tier of all Raft groups.
    pub fn tier(&self) -> Tier {
        let tier =
            |group| self.map.get(group).map_or(Tier::ReadOnly(Reason::NoQuorum), |lead| lead.tier);
        self.map.groups().map(tier).fold(Tier::Healthy, Tier::max)
    }

    /// Works the map out again, if need be. Says whether it has changed.
    pub fn update(&mut self, assignments: Option<&ReplicaAssignments>, now_ms: u64) -> bool {
        let count = assignments.map_or(0, |assignments| assignments.shards.len());
        if !std::mem::take(&mut self.is_stale) && self.map.shards.len() == count {
            return false;
        }
        let mut map = Map { catalog: None, shards: vec![None; count] };
        for &(group, lead) in self
            .heartbeats
            .values()
            .flat_map(|(heartbeat, _)| &heartbeat.leads)
            .filter(|_| count > 0)
        {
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
            let preferred = assignments.and_then(|assignments| assignments.get(group)?.leader);
            if let Some(lead) = map.get(group) {
                self.record_leader(group, lead, preferred, now_ms);
            }
        }
        self.sees_all = map.is_complete();
        let others_do = self
            .heartbeats
            .iter()
            .any(|(id, (heartbeat, _))| *id != self.node_id && heartbeat.sees_all);
        let is_lacking = count > 0 && !self.sees_all && others_do;
        self.lacking_since_ms = is_lacking.then(|| self.lacking_since_ms.unwrap_or(now_ms));
        self.is_cut_off =
            self.lacking_since_ms.is_some_and(|since_ms| now_ms - since_ms >= CUT_OFF_MS);
        map.catalog.take_if(|lead| self.is_cut_off && lead.node_id != self.node_id);
        let has_changed = *self.map != map;
        self.map = Arc::new(map);
        has_changed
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
    use crate::model::{ReplicaAssignment, ShardId};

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
        let mut leader_table = LeaderTable::new(1);
        let waits = [1, 2, 3, 4, 5, 6, 40].map(|round| {
            let now_ms = 20_000 * round;
            for (node_id, leader_epoch) in [(2, 2 * round), (3, 2 * round + 1)] {
                leader_table.hear(node_id, leading(node_id, leader_epoch), now_ms);
                assert!(leader_table.update(Some(&assignments), now_ms));
                assert_eq!(leader_table.map().lead(ShardId(0)).unwrap().node_id, node_id);
            }
            (0..).find(|ms| leader_table.is_steady(2, now_ms + ms)).unwrap()
        });
        assert_eq!(waits, [1000, 2000, 4000, 8000, 16_000, 16_000, 1000]);
    }
}
