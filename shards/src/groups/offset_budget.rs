//! Keeps the metadata of a shard's committed offsets within its memory.

use crate::partition::deliver::CommittedOffset;
use crate::shard::{CursorKey, ShardState};

/// A count walks every partition, so it is made only this often.
const RECOUNT_MS: u64 = 2000;

#[derive(Debug, Default)]
pub struct OffsetBudget {
    pub limit_bytes: u64,
    /// What was stored at the last count.
    stored_bytes: u64,
    /// What commits have added since then, and since the count before. Those may still be on their way.
    added_bytes: [u64; 2],
    recount_ms: u64,
}

fn bytes_of(offset: Option<&CommittedOffset>) -> u64 {
    offset.map_or(0, |offset| offset.metadata.len() as u64)
}

impl OffsetBudget {
    /// At least as much as the metadata takes.
    pub fn used_bytes(&self) -> u64 {
        self.stored_bytes + self.added_bytes[0] + self.added_bytes[1]
    }

    pub fn tick(&mut self, state: &ShardState, now_ms: u64) {
        if now_ms >= self.recount_ms {
            self.stored_bytes =
                state.partitions.values().map(|it| it.groups.metadata_bytes()).sum();
            self.added_bytes = [0, self.added_bytes[0]];
            self.recount_ms = now_ms + RECOUNT_MS;
        }
    }

    /// A commit whose metadata is no longer than the last one's always passes.
    pub fn admits(
        &mut self,
        cursor: CursorKey,
        offset: &CommittedOffset,
        state: &ShardState,
    ) -> bool {
        let before = state.ack_state(cursor).and_then(|known| known.committed_offset.as_ref());
        let growth = bytes_of(Some(offset)).saturating_sub(bytes_of(before));
        if growth > 0 && self.used_bytes() + growth > self.limit_bytes {
            return false;
        }
        self.added_bytes[0] += growth;
        true
    }
}
