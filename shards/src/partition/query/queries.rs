//! The queries that wait for the disk: pages of messages, and redrives.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mortarmq_storage::record::Batch;

use super::messages::{Page, QueryAnswer};
use crate::content::message::{Message, Messages};
use crate::messages::ReplyTo;
use crate::model::{Origin, PartitionId, RequestError};
use crate::partition::cache::{Purpose, Read};
use crate::partition::deliver::ReadResult;
use crate::partition::deliver::letter::original;
use crate::partition::publish::Proposal;
use crate::partition::state::{Partition, within};
use crate::shard::{ControlRecord, CursorKey, ShardState};

const PAGE_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Queries {
    reads: VecDeque<Read>,
    /// Those that wait for a read.
    redrives: BTreeMap<ReplyTo, PendingRedrive>,
    /// Those that a step-down has ended.
    interrupted: BTreeSet<ReplyTo>,
    /// Letters whose copies are not committed yet, which a second request must not copy again.
    uncommitted: BTreeSet<(PartitionId, u64)>,
}

/// One request to copy dead letters back to their partition, each once.
#[derive(Debug)]
struct PendingRedrive {
    dlq: PartitionId,
    /// The sequences that are still to be copied.
    letters: BTreeSet<u64>,
    copied: u64,
    repeated: u64,
}

pub enum QueryReply {
    Now(QueryAnswer),
    /// The answer is true once the next entry is committed.
    OnCommit(QueryAnswer),
    /// It goes on after a read from disk.
    Reading,
}

impl Queries {
    /// Whether no redrive is under way.
    pub fn is_idle(&self) -> bool {
        self.redrives.is_empty()
    }

    pub fn read_page(
        &mut self,
        reply_to: ReplyTo,
        id: PartitionId,
        partition: &Partition,
        from: u64,
    ) -> QueryReply {
        match partition.readable_from(from) {
            Some(from) => self.read(reply_to, id, from),
            None => page(partition, from, Vec::new()),
        }
    }

    pub fn begin_redrive(
        &mut self,
        reply_to: ReplyTo,
        dlq: PartitionId,
        letters: Vec<u64>,
        state: &ShardState,
        proposal: &mut Proposal,
    ) -> QueryReply {
        let letters = letters.into_iter().collect();
        let redrive = PendingRedrive { dlq, letters, copied: 0, repeated: 0 };
        self.redrive(reply_to, redrive, &[], state, proposal)
    }

    pub fn poll_read(&mut self) -> Option<Read> {
        self.reads.pop_front()
    }

    /// `proposal` is where a redrive's copies go, or why there can be none now.
    pub fn loaded(
        &mut self,
        reply_to: ReplyTo,
        (id, from): (PartitionId, u64),
        result: ReadResult,
        state: &ShardState,
        proposal: Result<&mut Proposal, RequestError>,
    ) -> Result<QueryReply, RequestError> {
        if self.interrupted.remove(&reply_to) {
            return Err(proposal.err().unwrap_or(RequestError::Busy));
        }
        match (self.redrives.remove(&reply_to), result?) {
            (None, batches) => {
                Ok(page(state.partitions.get(&id).unwrap_or(&Partition::default()), from, batches))
            }
            (Some(_), batches) if batches.is_empty() => Err(RequestError::Busy),
            (Some(redrive), batches) => {
                Ok(self.redrive(reply_to, redrive, &batches, state, proposal?))
            }
        }
    }

    pub fn redrive_committed(&mut self, dlq: PartitionId, letter: u64) {
        self.uncommitted.remove(&(dlq, letter));
    }

    /// The copies that redrives made may never commit. One that went on would count them as done.
    pub fn step_down(&mut self) {
        self.interrupted.extend(std::mem::take(&mut self.redrives).into_keys());
        self.uncommitted.clear();
    }

    fn read(&mut self, reply_to: ReplyTo, partition: PartitionId, from: u64) -> QueryReply {
        let (stream, purpose) = (partition.stream(), Purpose::Query(reply_to, partition));
        self.reads.push_back(Read { stream, from, max_bytes: PAGE_BYTES, purpose });
        QueryReply::Reading
    }

    /// Copies the letters that `batches` hold, and asks for a read of the next one that they lack.
    fn redrive(
        &mut self,
        reply_to: ReplyTo,
        mut redrive: PendingRedrive,
        batches: &[Batch],
        state: &ShardState,
        proposal: &mut Proposal,
    ) -> QueryReply {
        let (dlq, source) = (redrive.dlq, state.source_of(redrive.dlq));
        let mut messages = batches.iter().flat_map(Messages::of);
        while let Some(&letter) = redrive.letters.first()
            && let Some(letters) = state.partitions.get(&dlq)
            && state.partitions.contains_key(&source)
        {
            if letters.redriven.contains(letter) || self.uncommitted.contains(&(dlq, letter)) {
                redrive.repeated += 1;
            } else if letters.readable_from(letter) == Some(letter) {
                let Some(message) = messages.find(|message| message.sequence == letter) else {
                    self.redrives.insert(reply_to, redrive);
                    return self.read(reply_to, dlq, letter);
                };
                if copy_back(&message, source, state, proposal).is_some() {
                    self.uncommitted.insert((dlq, letter));
                    redrive.copied += 1;
                }
            }
            redrive.letters.pop_first();
        }
        QueryReply::OnCommit(QueryAnswer::Redriven(redrive.copied, redrive.repeated))
    }
}

/// Appends a dead letter to `source`, for the group that failed it. `None` if that group is gone.
fn copy_back(
    letter: &Message<'_>,
    source: PartitionId,
    state: &ShardState,
    proposal: &mut Proposal,
) -> Option<()> {
    let ((original, name), mut content) = (original(&letter.content), Vec::new());
    original.encode(&mut content);
    // A Kafka group that has since taken the name would never be shown the copy.
    let named = |id: &_| {
        let group = &state.groups[id];
        group.name.as_bytes() == name && !group.rules.is_kafka()
    };
    let group = state.partitions[&source].groups.keys().copied().find(named)?;
    let sequence = proposal.appender(source, state)?.push(Origin::default(), &content);
    let cursor = CursorKey { partition: source, group };
    proposal.record([ControlRecord::Redriven { letter: letter.sequence, cursor, sequence }]);
    Some(())
}

fn page(partition: &Partition, first: u64, batches: Vec<Batch>) -> QueryReply {
    let end = batches.last().map_or(0, |batch| batch.header.last());
    let redriven = within(&partition.redriven, first, end).collect();
    let (withdrawn, last) = (partition.withdrawn(first, end), partition.last);
    QueryReply::Now(QueryAnswer::Page(Page { batches, first, last, redriven, withdrawn }))
}
