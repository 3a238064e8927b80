//! Applies committed entries, and brings the lanes into line with them.

use mortarmq_storage::record::Batch;
use mortarmq_storage::{Entry, Log, Range, Result};

use super::{ERA_SHIFT, Leadership, Shard};
use crate::mail::internal::FromShard;
use crate::model::PartitionId;
use crate::state::{Change, Command, ControlRecord, LaneKey, ShardState};
use crate::stored::{Decoded, decode_entry};

impl Shard {
    /// Applies an entry, and has the log follow.
    pub(super) fn apply_entry(&mut self, entry: &Entry, log: &Log, suspect: bool) -> Result<()> {
        let (mut changes, mut abandoned) = (Vec::new(), 0);
        for record in decode_entry(entry, log) {
            match record? {
                Decoded::Batch(batch) => self.apply_batch(!suspect || batch.is_intact(), batch),
                Decoded::Control(record) => {
                    self.apply_record(record, &mut changes, &mut abandoned);
                    changes.drain(..).for_each(|change| self.follow(change, log));
                }
            }
        }
        self.tail.seal(entry.payload.len(), self.budget_bytes);
        self.answer_through(entry.index);
        Ok(())
    }

    /// Replaces the state with a checkpoint's or a snapshot's.
    pub(super) fn replace_state(&mut self, state: ShardState) {
        self.state = state;
        self.tail = Default::default();
        self.rebuild_lanes(|_| true);
    }

    fn apply_batch(&mut self, readable: bool, batch: Batch) {
        self.state.append(&batch, crate::stored::message::origins(&batch).take_while(|_| readable));
        let id = PartitionId(batch.header.stream.0);
        let Some(partition) = self.state.partitions.get(&id).filter(|_| !self.lanes.is_empty())
        else {
            return;
        };
        let mut consumed = false;
        for &group in partition.groups.keys() {
            let key = LaneKey { partition: id, group };
            let Some(lane) = self.lanes.get_mut(&key) else { continue };
            consumed |= lane.owner.is_some();
            if lane.owner.is_some() && !lane.status.queued {
                lane.touch(&mut self.touched);
            }
        }
        if consumed && readable {
            self.tail.insert(id, batch);
        }
    }

    fn apply_record(
        &mut self,
        record: ControlRecord,
        changes: &mut Vec<Change>,
        abandoned: &mut u64,
    ) {
        match record {
            ControlRecord::Era(era) => {
                self.state.apply(record, changes);
                self.context.last_id = self.context.last_id.max(era << ERA_SHIFT);
                if self.leadership == Leadership::Opening {
                    (self.leadership, self.context.durable) = (Leadership::Serving, true);
                    self.rebuild_lanes(|_| true);
                    self.open_doomed_lanes();
                }
            }
            ControlRecord::Command(serial, ref command) => {
                let salvage = matches!(command, Command::Salvage(_));
                let configured = match *command {
                    Command::ConfigureGroup(group, _) => Some(group),
                    _ => None,
                };
                let tally = self.state.apply(record, changes);
                let tally = if salvage { [std::mem::take(abandoned), 0] } else { tally };
                configured.into_iter().for_each(|group| self.adopt_rules(group));
                if self.leadership == Leadership::Serving {
                    self.tell(FromShard::CommandApplied(serial, tally));
                }
            }
            ControlRecord::Abandon(_, first, last) => {
                *abandoned += last - first + 1;
                self.state.apply(record, changes);
            }
            ControlRecord::Redriven { letter, lane, .. } => {
                self.redriving.committed(lane.partition.dlq(), letter);
                self.state.apply(record, changes);
            }
            // Afterwards, a forgotten producer would look like one that is not committed yet.
            ControlRecord::ForgetProducers(_) => {
                self.staging.shed(&self.state);
                self.state.apply(record, changes);
            }
            ControlRecord::Acked(key, _)
            | ControlRecord::DeadLettered(key, _)
            | ControlRecord::Discarded(key, _) => {
                self.state.apply(record, changes);
                self.settling_committed(key);
            }
            _ => _ = self.state.apply(record, changes),
        }
    }

    fn follow(&mut self, change: Change, log: &Log) {
        match change {
            Change::Settled { partition, first, last, except } => {
                let groups =
                    self.state.partitions.get(&partition).into_iter().flat_map(|p| p.groups.keys());
                for group in
                    groups.copied().filter(|group| Some(*group) != except).collect::<Vec<_>>()
                {
                    let key = LaneKey { partition, group };
                    if let Some(lane) = self.lanes.get_mut(&key) {
                        lane.withdraw(first, last);
                        self.touch(key);
                    }
                }
            }
            Change::Ledger(key) => self.rebuild_lane(key),
            Change::Removed(partition) => {
                self.staging.tips.remove(&partition);
                self.deduplicated.remove(&partition);
                log.remove_stream(partition.stream());
            }
            Change::Trimmed(partition, through) => log.trim(partition.stream(), through),
            Change::Abandoned(partition, first, last) => {
                log.abandon(Range { stream: partition.stream(), first, last });
            }
        }
    }
}
