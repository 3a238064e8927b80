//! How a shard takes a committed entry: the state changes first, and then the parts that follow it.

use bytes::Bytes;
use mortarmq_storage::record::Record;
use mortarmq_storage::{Entry, Log, Range, Result};

use super::Shard;
use crate::content::kafka::record_batch;
use crate::content::message::origins;
use crate::messages::FromShard;
use crate::model::{PartitionId, StreamKind};
use crate::partition::Pieces;
use crate::partition::retain::{default_limits, salvage};
use crate::partition::schedule::ScheduledSeqs;
use crate::replication::{Configuration, Machine};
use crate::shard::record::{Command, ControlRecord};
use crate::shard::state::{Change, ShardState};
use crate::stored::decode_entry;

impl Shard {
    /// Applies a record to the state, and tells the parts that it concerns. `abandoned` counts the
    /// messages that this entry has given up since its last salvage command.
    fn apply_record(
        &mut self,
        record: ControlRecord,
        abandoned: &mut u64,
        changes: &mut Vec<Change>,
        log: &Log,
    ) {
        let Self { state, dispatcher, out, .. } = self;
        match record {
            ControlRecord::LeaderEpoch(epoch)
                if salvage::lies_between(state.leader_epoch, epoch) =>
            {
                salvage::untrim(state, log)
            }
            ControlRecord::Coordinated(ref name, _) if self.leadership.is_serving() => {
                self.coordinator.change_committed(name)
            }
            ControlRecord::CommitGeneration(cursor, generation) => {
                self.commit_fences.committed(cursor, generation)
            }
            ControlRecord::Abandon(_, first, last) => *abandoned += last - first + 1,
            ControlRecord::Redriven { letter, cursor, .. } => {
                self.queries.redrive_committed(cursor.partition.dlq(), letter)
            }
            ControlRecord::Remembered(partition, _, ref receipts) => {
                self.intake.ids_committed(partition, receipts)
            }
            // Afterwards, a forgotten producer would look like one that is not committed yet.
            ControlRecord::ForgetProducers(_) => self.proposal.prune(state),
            _ => {}
        }
        // These parts have to see the new state.
        match record {
            ControlRecord::LeaderEpoch(leader_epoch) => {
                state.apply(record, changes);
                dispatcher.leader_epoch_committed(leader_epoch);
                if self.leadership.leader_epoch_committed() {
                    dispatcher.start_serving(state, out);
                    self.scheduler.start_serving(state);
                    self.fetches.readers.start_serving(state);
                    self.coordinator.start_serving(leader_epoch, &state.coordinated, self.now.ms());
                }
            }
            ControlRecord::Command(serial, ref command) => {
                let command = command.clone();
                let mut tally = state.apply(record, changes);
                self.quotas.command_committed();
                match command {
                    Command::Salvage(_) => tally = [std::mem::take(abandoned), 0],
                    Command::ConfigureGroup(group, _) => {
                        dispatcher.rules_changed(group, state, out)
                    }
                    _ => {}
                }
                if self.leadership.is_serving() {
                    out.tell_controller(FromShard::CommandApplied(serial, tally));
                }
            }
            ControlRecord::DeadLettered(key, _) | ControlRecord::Discarded(key, _) => {
                state.apply(record, changes);
                dispatcher.settling_committed(key, state);
            }
            _ => _ = state.apply(record, changes),
        }
    }

    /// Moves the floor of each partition that has had ACKs, once.
    fn advance_floors(&mut self, acked: &mut Vec<PartitionId>, log: &Log) {
        acked.sort_unstable();
        acked.dedup();
        for partition in acked.drain(..) {
            self.state.advance_floor(partition);
            self.quotas.floor_moved(partition, &self.state, log);
        }
    }

    /// Brings the cursors and the log into line with a change of the state.
    fn follow(&mut self, change: Change, log: &Log) {
        match change {
            Change::Settled { partition, first, last, except } => {
                self.dispatcher.withdraw_from_all(partition, except, first, last)
            }
            Change::Withdrawn(key, first, last) => self.dispatcher.withdraw(key, first, last),
            Change::FloorMoved(partition) => self.quotas.floor_moved(partition, &self.state, log),
            Change::AckState(key) => self.dispatcher.rebuild(key, &self.state, &mut self.out),
            Change::Removed(stream) => {
                self.proposal.forget_stream(stream);
                match StreamKind::of(stream) {
                    StreamKind::Partition(partition) => {
                        self.intake.forget_partition(partition);
                        self.fetches.readers.forget_partition(partition);
                        self.fetches.watchers.changed(partition, &mut self.out);
                    }
                    StreamKind::Bucket(bucket) => self.scheduler.forget_bucket(bucket),
                    StreamKind::Layer(_) => {}
                }
                log.remove_stream(stream);
            }
            Change::Drained(bucket, through) => log.trim(bucket.stream(), through),
            Change::Trimmed(partition, through) => {
                Pieces::of(partition, &self.state, log).trim(through)
            }
            Change::Compacted(partition) => {
                Pieces::of(partition, &self.state, log)
                    .trim(self.state.partitions[&partition].trimmed);
                let through = self.state.layers.of(partition).last();
                self.dispatcher.cache.tail.forget_through(partition, through);
                self.quotas.compacted(partition, &self.state, log);
            }
            Change::Scheduled(topic) => self.quotas.schedule_changed(topic, &self.state),
            Change::Unscheduled(topic) => self.scheduler.clear(topic),
            Change::Abandoned(stream, first, last) => {
                if let StreamKind::Bucket(bucket) = StreamKind::of(stream) {
                    self.scheduler.abandon(bucket, first, last);
                }
                log.abandon(Range { stream, first, last });
            }
        }
    }
}

impl Machine for Shard {
    fn apply(&mut self, entry: &Entry, log: &Log, suspect: bool) -> Result<()> {
        let (mut abandoned, mut acked, mut changes) = (0, Vec::new(), Vec::new());
        let mut scheduled = ScheduledSeqs::default();
        let is_whole = !suspect || entry.is_intact();
        for record in decode_entry::<ControlRecord>(entry, log) {
            match record? {
                Record::Batch(batch)
                    if let StreamKind::Bucket(id) = StreamKind::of(batch.header.stream) =>
                {
                    let Some(topic) = self.state.append_scheduled(id, &batch) else {
                        log.remove_stream(batch.header.stream);
                        continue;
                    };
                    self.quotas.schedule_changed(topic, &self.state);
                    if !suspect || batch.is_intact() {
                        scheduled.gather(topic, &batch);
                    }
                }
                // The record that follows says all that the state needs of it.
                Record::Batch(batch)
                    if let StreamKind::Layer(_) = StreamKind::of(batch.header.stream) => {}
                Record::Batch(batch) => {
                    let readable = !suspect || batch.is_intact();
                    let is_first_native =
                        self.state.append(&batch, origins(&batch).take_while(|_| readable));
                    self.quotas.batch_committed(&batch);
                    let id = PartitionId(batch.header.stream.0);
                    if is_first_native && self.leadership.is_serving() {
                        default_limits::report(id.topic(), &self.state, &mut self.out);
                    }
                    if let Some(records) = record_batch(&batch).filter(|_| readable) {
                        self.state.note_records(&batch, records);
                        if let Some(producer) = records.producer() {
                            self.intake.records_committed(id, producer.id, batch.header.first);
                        }
                    }
                    self.fetches.watchers.changed(id, &mut self.out);
                    let followed = self.fetches.is_followed(id)
                        || (self.dispatcher.cache.tail.is_roomy() && self.leadership.is_serving());
                    self.dispatcher.batch_committed(batch, readable, followed);
                }
                Record::Control(ControlRecord::Acked(key, ranges)) => {
                    self.state.acknowledge(key, &ranges);
                    self.dispatcher.settling_committed(key, &self.state);
                    acked.push(key.partition);
                }
                // A retry has to be stored anew, not answered from a copy that nobody can read.
                Record::Control(ControlRecord::Remembered(..)) if !is_whole => {}
                Record::Control(record) => {
                    scheduled.flush(&mut self.state);
                    self.advance_floors(&mut acked, log);
                    self.apply_record(record, &mut abandoned, &mut changes, log);
                    changes.drain(..).for_each(|change| self.follow(change, log));
                }
            }
        }
        scheduled.flush(&mut self.state);
        self.advance_floors(&mut acked, log);
        self.dispatcher
            .seal(entry.payload.len(), &self.state, |id, last| self.fetches.has_passed(id, last));
        self.quotas.entry_committed(entry.index);
        // The other shards should hear of the room before a client hears of the ACK that made it.
        self.quotas.report(&mut self.out);
        self.intake.applied(entry.index, &self.state, &mut self.out);
        Ok(())
    }

    fn save(&self) -> Bytes {
        self.state.encode()
    }

    fn restore(&mut self, state: &[u8]) -> Option<()> {
        self.state = ShardState::decode(state)?;
        self.quotas.state_replaced();
        self.dispatcher.state_replaced(&self.state, &mut self.out);
        Some(())
    }

    fn configuration(&self) -> Option<&Configuration> {
        self.state.configuration.as_ref()
    }

    fn misses(&self, range: &Range) -> bool {
        salvage::is_wanted(&self.state, range)
    }
}
