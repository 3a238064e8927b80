//! Takes in the writes whose keys the client's partitioner and the broker's may put in different
//! partitions.

use super::{Destination, Intake};
use crate::model::{PartitionId, RequestError};
use crate::partition::publish::keys::Misplaced;
use crate::partition::publish::messages::Outcome;
use crate::shard::{ControlRecord, ShardState};

impl Intake {
    /// Refuses such a write, or stores it with `store` and counts its misplaced keys.
    #[cold]
    pub(super) fn misplaced(
        &mut self,
        partition: PartitionId,
        misplaced: Misplaced,
        to: &mut Destination<'_>,
        store: impl FnOnce(&mut Self, &mut Destination<'_>) -> Result<Outcome, RequestError>,
    ) -> Result<Outcome, RequestError> {
        if misplaced.came_second && relies_on_key_order(partition, to.state) {
            return Err(RequestError::KeysDisagree);
        }
        let repeats = self.deduplicated(partition);
        let outcome = store(self, to)?;
        let is_new = match outcome {
            Outcome::Stored { deduplicated, .. } | Outcome::Scheduled { deduplicated } => {
                !deduplicated
            }
            _ => self.deduplicated(partition) == repeats,
        };
        to.proposal.record(is_new.then_some(ControlRecord::Misplaced(partition, misplaced.count)));
        Ok(outcome)
    }
}

/// A FIFO queue is an ordered group too.
fn relies_on_key_order(id: PartitionId, state: &ShardState) -> bool {
    let mut groups = state.partitions.get(&id).into_iter().flat_map(|known| known.groups.keys());
    state.is_compacted(id.topic())
        || groups.any(|group| state.groups.get(group).is_some_and(|group| group.rules.ordered))
}
