//! Decides when to send a shard's status to its own node and to its catalog leader.

use crate::messages::{FromReplica, FromShard, ShardStatus};
use crate::model::{ConnectionId, TICK_MS};
use crate::replication::{GroupStatus, Replica};
use crate::shard::outgoing::Outgoing;

/// The longest time between reports to its own node. That for the catalog leader, which may have
/// hundreds of shards, is longer.
const NODE_MS: u64 = 4 * TICK_MS;
const CATALOG_LEADER_MS: u64 = 16 * TICK_MS;

#[derive(Default)]
pub struct StatusReporter {
    /// What each was last told, and when.
    node: Option<(ShardStatus, u64)>,
    catalog_leader: Option<(ShardStatus, u64)>,
    group_status: Option<Option<GroupStatus>>,
    /// The term of the last catalog leader.
    term: u64,
}

fn should_report(
    last: &mut Option<(ShardStatus, u64)>,
    status: ShardStatus,
    now_ms: u64,
    every_ms: u64,
) -> bool {
    let should_report =
        last.is_none_or(|(sent, sent_ms)| sent != status || now_ms - sent_ms >= every_ms);
    if should_report {
        *last = Some((status, now_ms));
    }
    should_report
}

impl StatusReporter {
    /// Whether to accept messages from `from`, which claims to lead the catalog in `term`.
    pub fn obeys(&mut self, from: ConnectionId, term: u64, out: &Outgoing) -> bool {
        // A salvage can lower the catalog's term. So a lower term is refused only while another
        // catalog leader's session is still open.
        let obeys = term >= self.term || out.catalog_leader.is_none_or(|leader| leader == from);
        if obeys {
            self.term = term;
        }
        obeys
    }

    /// Forgets what was sent, so that everything is reported again.
    pub fn start_over(&mut self) {
        *self = Self { term: self.term, ..Self::default() };
    }

    pub fn send(
        &mut self,
        status: ShardStatus,
        replica: &Replica,
        now_ms: u64,
        out: &mut Outgoing,
    ) {
        // The fields that change all the time are left out of each comparison.
        let steady = ShardStatus { applied: 0, disk_free_bytes: 0, ..status };
        if !should_report(&mut self.node, steady, now_ms, NODE_MS) {
            return;
        }
        let group_status = replica.group_status();
        if self.group_status.as_ref() != Some(&group_status) {
            if let Some(group_status) = &group_status {
                out.tell_node(FromReplica::InSync(group_status.in_sync.clone()));
            }
            out.tell_controller(FromShard::GroupStatus(group_status.clone()));
            self.group_status = Some(group_status);
        }
        out.tell_node(FromReplica::Status(status));
        let lasting = ShardStatus { disk_bytes: 0, busy: false, ..steady };
        let compared = ShardStatus { held_bytes: 0, ..lasting };
        if should_report(&mut self.catalog_leader, compared, now_ms, CATALOG_LEADER_MS) {
            out.tell_controller(FromShard::ShardStatus(lasting));
        }
    }
}
