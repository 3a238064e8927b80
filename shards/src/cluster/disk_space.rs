//! How much more the cluster may store, and when it is full.

use std::collections::BTreeMap;

use crate::messages::ShardStatus;
use crate::model::GroupName;
use crate::replication::Room;

/// Publishes wait this long at the watermark before they are refused: briefly if nothing is being
/// reclaimed, and not for ever if something is.
const WAIT_MS: u64 = 300;
const RECLAIM_WAIT_MS: u64 = 5000;
/// What a shard is told of the headroom is capped at this, so that the figure for a roomy disk does
/// not change with every write.
const AMPLE_BYTES: i64 = 16 << 30;
/// The free space counts as this much until a replica has reported it.
const UNKNOWN_FREE_BYTES: u64 = 1 << 60;

#[derive(Clone, Copy, Debug, Default)]
pub struct DiskLimits {
    /// The operator's cap.
    pub max_bytes: Option<u64>,
    /// The free space that publishes leave for ACKs, dead letters, checkpoints and repacking.
    pub reserve_bytes: u64,
    /// What is added to that for each replica on the node.
    pub shard_reserve_bytes: u64,
    pub file_system_bytes: u64,
}

impl DiskLimits {
    /// The cap's watermark.
    fn capped_bytes(&self) -> Option<u64> {
        self.max_bytes.map(|max| max / 20 * 17)
    }

    /// Whatever else fills the file system counts too, since it stops publishes just the same.
    fn used_ratio(&self, used_bytes: u64, free_bytes: u64) -> f64 {
        let less = |bytes: u64| self.file_system_bytes.saturating_sub(bytes) as f64;
        let of_cap = self.capped_bytes().map_or(0.0, |cap| used_bytes as f64 / cap as f64);
        of_cap.max(less(free_bytes) / less(self.reserve_bytes).max(1.0))
    }

    fn room(&self, used_bytes: u64, free_bytes: u64, reclaiming: bool) -> Room {
        // Each limit has a margin below it, in which settled messages are given up early.
        let free = (free_bytes as i64 - self.reserve_bytes as i64, self.reserve_bytes);
        let cap = self.capped_bytes().zip(self.max_bytes);
        let cap = cap.map(|(cap, max)| (cap as i64 - used_bytes as i64, (max / 8).min(2 << 30)));
        let limits = || cap.into_iter().chain([free]);
        Room {
            headroom_bytes: limits().map(|(headroom, _)| headroom).fold(i64::MAX, i64::min),
            early_trim_bytes: limits()
                .map(|(headroom, margin)| margin as i64 - headroom)
                .fold(0, i64::max) as u64,
            reclaiming,
            is_waiting: false,
        }
    }
}

#[derive(Debug, Default)]
pub struct DiskSpace {
    node_id: u64,
    limits: DiskLimits,
    used_ratio: f64,
    /// What each node last reported, this one too.
    rooms: BTreeMap<u64, Room>,
    /// The Raft groups that have reached the watermark.
    gauges: BTreeMap<GroupName, Gauge>,
}

#[derive(Debug, Default)]
struct Gauge {
    /// When the tightest disk reached its watermark.
    reached_ms: u64,
    /// When space was last seen being reclaimed.
    reclaimed_ms: u64,
    is_full: bool,
    /// The node that has the tightest disk.
    node_id: u64,
}

impl DiskSpace {
    pub fn new(node_id: u64, limits: DiskLimits) -> Self {
        let rooms = [(node_id, limits.room(0, UNKNOWN_FREE_BYTES, false))].into();
        Self { node_id, limits, used_ratio: 0.0, rooms, gauges: BTreeMap::new() }
    }

    /// Works out the room on this node, from what each of its replicas has last said.
    pub fn measure(
        &mut self,
        replicas: impl Iterator<Item = Option<ShardStatus>>,
        catalog_bytes: u64,
    ) {
        let (mut used_bytes, mut free_bytes, mut reclaiming) =
            (catalog_bytes, UNKNOWN_FREE_BYTES, false);
        let (mut limits, mut is_waiting) = (self.limits, false);
        for status in replicas {
            limits.reserve_bytes += limits.shard_reserve_bytes;
            let Some(status) = status else { continue };
            used_bytes += status.disk_bytes;
            free_bytes = status.disk_free_bytes.min(free_bytes);
            reclaiming |= status.reclaiming;
            is_waiting |= status.lacks_room;
        }
        self.used_ratio = limits.used_ratio(used_bytes, free_bytes);
        self.rooms.insert(
            self.node_id,
            Room { is_waiting, ..limits.room(used_bytes, free_bytes, reclaiming) },
        );
    }

    /// Whether publishes are refused.
    pub fn is_full(&self, group: GroupName) -> bool {
        self.gauges.get(&group).is_some_and(|gauge| gauge.is_full)
    }

    /// The node that refuses them.
    pub fn full_node(&self, group: GroupName) -> u64 {
        self.gauges.get(&group).map_or(0, |gauge| gauge.node_id)
    }

    /// Whether a node could take so many more bytes, as far as it has said.
    pub fn has_room(&self, node_id: u64, bytes: u64) -> bool {
        self.rooms.get(&node_id).is_none_or(|room| room.headroom_bytes > bytes as i64)
    }

    pub fn on_peer_room(&mut self, peer: u64, room: Room) {
        self.rooms.insert(peer, room);
    }

    pub fn own_room(&self) -> Room {
        self.rooms[&self.node_id]
    }

    /// How far this node has come towards its watermark, which is at 1.
    pub fn used_ratio(&self) -> f64 {
        self.used_ratio
    }

    /// Returns the room on the tightest node that a write has to reach.
    pub fn update(
        &mut self,
        group: GroupName,
        is_in_sync: impl Fn(u64) -> bool,
        now_ms: u64,
    ) -> Room {
        let rooms = self
            .rooms
            .iter()
            .filter(|(id, room)| **id == self.node_id || (is_in_sync(**id) && !room.is_waiting));
        let ample = Room { headroom_bytes: AMPLE_BYTES, ..Room::default() };
        let room = rooms.clone().fold(ample, |tightest, (_, room)| Room {
            headroom_bytes: tightest.headroom_bytes.min(room.headroom_bytes),
            early_trim_bytes: tightest.early_trim_bytes.max(room.early_trim_bytes),
            reclaiming: tightest.reclaiming || room.reclaiming,
            is_waiting: tightest.is_waiting || room.is_waiting,
        });
        if room.headroom_bytes > 0 {
            self.gauges.remove(&group);
            return room;
        }
        let has_warned = self.gauges.values().any(|gauge| gauge.is_full);
        let gauge =
            self.gauges.entry(group).or_insert(Gauge { reached_ms: now_ms, ..Gauge::default() });
        let tightest = rooms.clone().min_by_key(|(_, room)| room.headroom_bytes);
        gauge.node_id = tightest.map_or(self.node_id, |(id, _)| *id);
        if room.reclaiming {
            gauge.reclaimed_ms = now_ms;
        }
        gauge.is_full |= now_ms - gauge.reached_ms.max(gauge.reclaimed_ms) >= WAIT_MS
            || now_ms - gauge.reached_ms >= RECLAIM_WAIT_MS;
        if gauge.is_full && !has_warned && !room.is_waiting {
            for (node_id, _) in rooms.filter(|(_, room)| room.headroom_bytes <= 0) {
                tracing::warn!(
                    node_id,
                    "node {node_id} is at its high watermark, so publishes are refused; free some \
                     of its disk, raise its disk_max_bytes, or consume or delete messages"
                );
            }
        }
        room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: DiskLimits = DiskLimits {
        max_bytes: Some(2000),
        reserve_bytes: 100,
        shard_reserve_bytes: 0,
        file_system_bytes: 10_100,
    };

    #[test]
    fn the_tighter_of_the_cap_and_the_reserve_counts() {
        let headroom = |used, free| LIMITS.room(used, free, false).headroom_bytes;
        assert_eq!([headroom(1000, 9000), headroom(1700, 9000), headroom(0, 90)], [700, 0, -10]);
    }

    #[test]
    fn the_used_ratio_is_one_at_whichever_watermark_comes_first() {
        let ratios = [(850, 9000), (1700, 9000), (0, 5100), (0, 100)];
        assert_eq!(ratios.map(|(used, free)| LIMITS.used_ratio(used, free)), [0.5, 1.0, 0.5, 1.0]);
    }

    #[test]
    fn publishes_wait_longer_for_a_disk_that_is_being_reclaimed_but_not_for_ever() {
        for (reclaiming, wait_ms) in [(false, WAIT_MS), (true, RECLAIM_WAIT_MS)] {
            let mut space = DiskSpace::new(1, LIMITS);
            space.on_peer_room(2, LIMITS.room(1700, 9000, reclaiming));
            let full_at = (1000..9000).find(|now_ms| {
                space.update(GroupName::Catalog, |_| true, *now_ms);
                space.is_full(GroupName::Catalog)
            });
            assert_eq!(full_at, Some(1000 + wait_ms));
        }
    }

    #[test]
    fn a_roomy_disk_takes_a_replica_of_any_size_that_fits() {
        let limits = DiskLimits { max_bytes: None, ..LIMITS };
        let mut space = DiskSpace::new(1, limits);
        space.on_peer_room(2, limits.room(0, 1 << 40, false));
        assert!(space.has_room(2, 1 << 39) && !space.has_room(2, 1 << 40));
        assert_eq!(space.update(GroupName::Catalog, |_| true, 0).headroom_bytes, AMPLE_BYTES);
    }

    #[test]
    fn a_full_follower_counts_only_while_it_is_in_sync() {
        let mut space = DiskSpace::new(1, LIMITS);
        space.on_peer_room(2, LIMITS.room(1700, 9000, false));
        let headroom =
            [true, false].map(|sync| space.update(GroupName::Catalog, |_| sync, 0).headroom_bytes);
        assert_eq!(headroom, [0, 1700]);
    }
}
