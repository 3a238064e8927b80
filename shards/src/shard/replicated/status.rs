//! Decides when a shard's status is news, to its own node and to its overseer.

use crate::mail::internal::{FromShard, ShardStatus};
use crate::model::{ConnectionId, Seating, TICK_MS};
use crate::shard::outgoing::Outgoing;

/// Its own node hears at least this often, and its overseer, who may have hundreds of shards, less so.
const NODE_MS: u64 = 4 * TICK_MS;
const OVERSEER_MS: u64 = 16 * TICK_MS;

#[derive(Default)]
pub struct Bulletins {
    /// What each was last told, and when.
    node: Option<(ShardStatus, u64)>,
    overseer: Option<(ShardStatus, u64)>,
    seating: Option<Option<Seating>>,
    /// The term of the last overseer.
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
    /// Whether a controller that leads the catalog in this term is, or may become, the overseer.
    pub fn obeys(&mut self, (from, term): (ConnectionId, u64), out: &Outgoing) -> bool {
        // A salvage can take a term back, so a later one counts only while its circuit lasts.
        let obeys = term >= self.term || out.overseer.is_none_or(|own| own == from);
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
        seating: impl FnOnce() -> Option<Seating>,
        now_ms: u64,
        out: &mut Outgoing,
    ) {
        if !is_news(&mut self.node, ShardStatus { disk_free_bytes: 0, ..status }, now_ms, NODE_MS) {
            return;
        }
        let seating = Some(seating());
        if self.seating != seating {
            self.seating.clone_from(&seating);
            out.tell_node(FromShard::Seating(seating.clone().flatten()));
            if out.overseer.is_some() {
                out.tell_controller(FromShard::Seating(seating.flatten()));
            }
        }
        out.tell_node(FromShard::ShardStatus(status));
        let lasting =
            ShardStatus { held_bytes: 0, disk_bytes: 0, disk_free_bytes: 0, busy: false, ..status };
        if out.overseer.is_some() && is_news(&mut self.overseer, lasting, now_ms, OVERSEER_MS) {
            out.tell_controller(FromShard::ShardStatus(ShardStatus {
                held_bytes: status.held_bytes,
                ..lasting
            }));
        }
    }
}
