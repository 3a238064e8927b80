//! Serves cursors' reads from sweeps, when a group is behind in many partitions at once.

use std::collections::{BTreeMap, VecDeque};

use mortarmq_storage::record::Batch;

use super::reads::Read;
use super::sweeps::{SweepId, Sweeps, Want};
use crate::model::PartitionId;

/// Fewer cursors read well enough by themselves.
const CURSORS_MIN: usize = 16;
/// To plan a sweep looks at every cursor, so it is tried only this often.
const PLAN_MS: u64 = 50;

#[derive(Default)]
pub struct SweepingCursors {
    waiting: BTreeMap<SweepId, Vec<Read>>,
    /// Those whose wait has ended.
    ready: VecDeque<Read>,
    /// No sweep is planned before this.
    next_plan_ms: u64,
}

impl SweepingCursors {
    /// What a sweep has for a read, which is nothing if that must go to the disk. `None` if it has to
    /// wait. `starts` gives the sequences from which its group's cursors will read next.
    pub fn serve(
        &mut self,
        (partition, read): (PartitionId, Read),
        sweeps: &mut Sweeps,
        starts: impl FnOnce() -> Vec<(PartitionId, u64)>,
        now_ms: u64,
    ) -> Option<Vec<Batch>> {
        let mut want = Want::new(partition, read.from, read.max_bytes);
        sweeps.serve_cursor(&mut want);
        if !want.batches.is_empty() {
            return Some(want.batches);
        }
        let sweep = sweeps.urge(&[want]).or_else(|| {
            let starts = (now_ms >= self.next_plan_ms).then(starts)?;
            self.next_plan_ms = now_ms + PLAN_MS;
            (starts.len() >= CURSORS_MIN).then(|| sweeps.begin(starts, true))?
        });
        let Some(id) = sweep else { return Some(Vec::new()) };
        self.waiting.entry(id).or_default().push(read);
        None
    }

    /// A read that has waited, and is to be tried again.
    pub fn poll_read(&mut self, sweeps: &Sweeps) -> Option<Read> {
        let ended = self.waiting.extract_if(.., |id, _| !sweeps.is_busy(*id));
        self.ready.extend(ended.flat_map(|(_, reads)| reads));
        self.ready.pop_front()
    }
}
