//! Decides when a shard's status is news, to its own node and to its catalog leader.

use crate::messages::internal::{FromShard, ShardStatus};
use crate::model::{ConnectionId, GroupStatus, TICK_MS};
use crate::shard::outgoing::Outgoing;

/// Its own node hears at least this often, and its catalog leader, who may have hundreds of shards, less so.
const NODE_MS: u64 = 4 * TICK_MS;
const CATALOG_LEADER_MS: u64 = 16 * TICK_MS;

#[derive(Default)]
pub struct Bulletins {
    /// What each was last told, and when.
    node: Option<(ShardStatus, u64)>,
    catalog_leader: Option<(ShardStatus, u64)>,
    group_status: Option<Option<GroupStatus>>,
    /// The term of the last catalog leader.
    term: u64,
}

fn is_news(
    last: &mut Option<(ShardStatus, u64)>,
    status: ShardStatus,
    now_ms: u64,
    every_ms: u64,
) -> bool {
    let is_news = last.is_none_or(|(own, sent_ms)| own != status || now_ms - sent_ms >= every_ms);
    if is_news {
        *last = Some((status, now_ms));
    }
    is_news
}

impl Bulletins {
    /// Whether a controller that leads the catalog in this term is, or may become, the catalog leader.
    pub fn obeys(&mut self, (from, term): (ConnectionId, u64), out: &Outgoing) -> bool {
        // A salvage can take a term back, so a later one counts only while its session lasts.
        let obeys = term >= self.term || out.catalog_leader.is_none_or(|own| own == from);
        if obeys {
            self.term = term;
        }
        obeys
    }

    /// Has everything said again.
    pub fn start_over(&mut self) {
        *self = Self { term: self.term, ..Self::default() };
    }

    pub fn send(
        &mut self,
        status: ShardStatus,
        group_status: impl FnOnce() -> Option<GroupStatus>,
        now_ms: u64,
        out: &mut Outgoing,
    ) {
        if !is_news(&mut self.node, ShardStatus { disk_free_bytes: 0, ..status }, now_ms, NODE_MS) {
            return;
        }
        let group_status = Some(group_status());
        if self.group_status != group_status {
            self.group_status.clone_from(&group_status);
            out.tell_node(FromShard::GroupStatus(group_status.clone().flatten()));
            if out.catalog_leader.is_some() {
                out.tell_controller(FromShard::GroupStatus(group_status.flatten()));
            }
        }
        out.tell_node(FromShard::ShardStatus(status));
        let lasting =
            ShardStatus { held_bytes: 0, disk_bytes: 0, disk_free_bytes: 0, busy: false, ..status };
        if out.catalog_leader.is_some() && is_news(&mut self.catalog_leader, lasting, now_ms, CATALOG_LEADER_MS) {
            out.tell_controller(FromShard::ShardStatus(ShardStatus {
                held_bytes: status.held_bytes,
                ..lasting
            }));
        }
    }
}
