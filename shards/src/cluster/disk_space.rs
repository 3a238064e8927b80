//! How much more the cluster may store, and when it is full.

use std::collections::BTreeMap;

use crate::messages::ShardStatus;
use crate::model::GroupName;
use crate::replication::Room;

/// Publishes wait this long at the watermark before they are refused: briefly if nothing is being
/// reclaimed, and not for ever if something is.
const WAIT_MS: u64 = 300;
const RECLAIM_WAIT_MS: u64 = 5000;
/// Headroom is capped at this, so that the figure for a roomy disk does not change with every
/// write.
const AMPLE_BYTES: i64 = 16 << 30;

/// The limits on a node's disk use.
#[derive(Clone, Copy, Debug)]
pub struct DiskLimits {
    /// The operator's cap.
    pub max_bytes: Option<u64>,
    /// The free space that publishes leave for ACKs, dead letters, checkpoints and repacking.
    pub reserve_bytes: u64,
    /// What is added to that for each replica on the node.
    pub shard_reserve_bytes: u64,
    /// The size of the file system.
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
            headroom_bytes: limits().map(|(headroom, _)| headroom).fold(AMPLE_BYTES, i64::min),
            early_trim_bytes: limits()
                .map(|(headroom, margin)| margin as i64 - headroom)
                .fold(0, i64::max) as u64,
            reclaiming,
        }
    }
}

/// The bytes that a node's logs take, the free space beside them, and whether some is being freed.
fn usage(shards: impl Iterator<Item = ShardStatus>, catalog_bytes: u64) -> (u64, u64, bool) {
    let (mut used_bytes, mut free_bytes, mut reclaiming) = (catalog_bytes, 1 << 60, false);
    for shard in shards {
        used_bytes += shard.disk_bytes;
        free_bytes = shard.disk_free_bytes.min(free_bytes);
        reclaiming |= shard.reclaiming;
    }
    (used_bytes, free_bytes, reclaiming)
}

#[derive(Debug)]
pub struct DiskSpace {
    node_id: u64,
    limits: DiskLimits,
    /// The reserve of a node with no replicas.
    least_reserve_bytes: u64,
    /// What each node last reported, this one too.
    peers: BTreeMap<u64, Room>,
    /// The Raft groups that have reached the watermark.
    gauges: BTreeMap<GroupName, Gauge>,
}

#[derive(Debug)]
struct Gauge {
    /// When the tightest disk reached its watermark.
    reached_ms: u64,
    /// When space was last seen being reclaimed.
    reclaimed_ms: u64,
    is_full: bool,
}

impl DiskSpace {
    pub fn new(node_id: u64, limits: DiskLimits) -> Self {
        let (peers, gauges) = Default::default();
        Self { node_id, limits, least_reserve_bytes: limits.reserve_bytes, peers, gauges }
    }

    pub fn set_replicas(&mut self, count: u16) {
        self.limits.reserve_bytes =
            self.least_reserve_bytes + self.limits.shard_reserve_bytes * u64::from(count);
    }

    /// Whether publishes are refused.
    pub fn is_full(&self, group: GroupName) -> bool {
        self.gauges.get(&group).is_some_and(|gauge| gauge.is_full)
    }

    /// Whether a node could take so many more bytes, as far as it has said.
    pub fn has_room(&self, node_id: u64, bytes: u64) -> bool {
        self.peers.get(&node_id).is_none_or(|room| room.headroom_bytes > bytes as i64)
    }

    pub fn on_peer_room(&mut self, peer: u64, room: Room) {
        self.peers.insert(peer, room);
    }

    /// The room on this node.
    pub fn own_room(&self, shards: impl Iterator<Item = ShardStatus>, catalog_bytes: u64) -> Room {
        let (used_bytes, free_bytes, reclaiming) = usage(shards, catalog_bytes);
        self.limits.room(used_bytes, free_bytes, reclaiming)
    }

    /// How far this node has come towards its watermark, which is at 1.
    pub fn used_ratio(&self, shards: impl Iterator<Item = ShardStatus>, catalog_bytes: u64) -> f64 {
        let (used_bytes, free_bytes, _) = usage(shards, catalog_bytes);
        self.limits.used_ratio(used_bytes, free_bytes)
    }

    /// Returns the room on the tightest node that a write has to reach.
    pub fn update(
        &mut self,
        group: GroupName,
        local_room: Room,
        is_in_sync: impl Fn(u64) -> bool,
        now_ms: u64,
    ) -> Room {
        self.peers.insert(self.node_id, local_room);
        let peers = self.peers.iter().map(|(id, room)| (*id, *room));
        let rooms = peers
            .filter(|(id, _)| *id != self.node_id && is_in_sync(*id))
            .chain([(self.node_id, local_room)]);
        let room = rooms.clone().fold(local_room, |tightest, (_, room)| Room {
            headroom_bytes: tightest.headroom_bytes.min(room.headroom_bytes),
            early_trim_bytes: tightest.early_trim_bytes.max(room.early_trim_bytes),
            reclaiming: tightest.reclaiming || room.reclaiming,
        });
        if room.headroom_bytes > 0 {
            self.gauges.remove(&group);
            return room;
        }
        let has_warned = self.gauges.values().any(|gauge| gauge.is_full);
        let gauge = self.gauges.entry(group).or_insert(Gauge {
            reached_ms: now_ms,
            reclaimed_ms: 0,
            is_full: false,
        });
        if room.reclaiming {
            gauge.reclaimed_ms = now_ms;
        }
        gauge.is_full |= now_ms - gauge.reached_ms.max(gauge.reclaimed_ms) >= WAIT_MS
            || now_ms - gauge.reached_ms >= RECLAIM_WAIT_MS;
        if gauge.is_full && !has_warned {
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
            let full_at = (1000..9000).find(|now_ms| {
                space.update(
                    GroupName::Catalog,
                    LIMITS.room(1700, 9000, reclaiming),
                    |_| true,
                    *now_ms,
                );
                space.is_full(GroupName::Catalog)
            });
            assert_eq!(full_at, Some(1000 + wait_ms));
        }
    }

    #[test]
    fn a_full_follower_counts_only_while_it_is_in_sync() {
        let (mut space, local_room) = (DiskSpace::new(1, LIMITS), LIMITS.room(0, 9000, false));
        space.on_peer_room(2, LIMITS.room(1700, 9000, false));
        let headroom = [true, false]
            .map(|sync| space.update(GroupName::Catalog, local_room, |_| sync, 0).headroom_bytes);
        assert_eq!(headroom, [0, 1700]);
    }
}
