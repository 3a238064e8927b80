//! Refuses, at a partition, a commit that a later generation's has overtaken.
//!
//! The coordinator admits a commit, which then travels to the partition's shard. Meanwhile the
//! group can rebalance, and the partition's next consumer commit. The late commit would move the
//! group back, so each ack state keeps the generation of its last one.

use std::collections::BTreeMap;

use super::messages::GenerationId;
use crate::model::RequestError;
use crate::shard::{ControlRecord, CursorKey, ShardState};

/// The generations that the shard's leader has recorded, until those records are committed.
#[derive(Debug, Default)]
pub struct CommitFences(BTreeMap<CursorKey, GenerationId>);

impl CommitFences {
    /// Checks a commit's generation. If it is new here, returns the record that goes with the
    /// commit.
    pub fn pass(
        &mut self,
        cursor: CursorKey,
        generation: Option<GenerationId>,
        state: &ShardState,
    ) -> Result<Option<ControlRecord>, RequestError> {
        let Some(generation) = generation else { return Ok(None) };
        let stored = || state.ack_state(cursor)?.generation;
        match self.0.get(&cursor).copied().or_else(stored) {
            Some(last) if last == generation => Ok(None),
            // A group has another shard only if the catalog was lost. Its numbers then start anew.
            Some(last) if last.shard == generation.shard && last.number > generation.number => {
                Err(RequestError::StaleEpoch)
            }
            _ => {
                self.0.insert(cursor, generation);
                Ok(Some(ControlRecord::CommitGeneration(cursor, generation)))
            }
        }
    }

    pub fn committed(&mut self, cursor: CursorKey, generation: GenerationId) {
        if self.0.get(&cursor) == Some(&generation) {
            self.0.remove(&cursor);
        }
    }
}
