//! A shard's part in backups: it pins snapshots of its messages, and reads from them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::{Range, Result, View};

use crate::messages::{FromShard, SnapshotMessage};
use crate::model::RequestError;
use crate::partition::Read;
use crate::replication::{Machine, Replica, Tasks, page};

const PAGE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct PinnedSnapshots {
    /// Each with its state, which stays here so that no one core has to hold those of all shards.
    views: BTreeMap<u64, (Rc<View>, Bytes)>,
    /// The snapshot that answers are held back for, its term, and until when.
    frozen: Option<(u64, u64, u64)>,
    /// The snapshot that waits for an entry, with that entry's term and index.
    confirming: Option<(u64, u64, u64)>,
    reads: Tasks<(u64, Result<Vec<Bytes>>)>,
    /// For the controller. These are sent even while the shard's other messages are held back.
    messages: Vec<FromShard>,
}

impl PinnedSnapshots {
    pub fn bytes(&self) -> u64 {
        self.views.values().map(|(_, state)| state.len() as u64).sum()
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    /// When it stops holding answers back.
    pub fn due_ms(&self) -> Option<u64> {
        self.frozen.map(|(.., until_ms)| until_ms)
    }

    pub fn handle(
        &mut self,
        id: u64,
        message: SnapshotMessage,
        replica: &mut Replica,
        machine: &impl Machine,
        now_ms: u64,
    ) {
        match message {
            SnapshotMessage::Freeze(hold_ms) => {
                self.frozen = replica.leading().map(|term| (id, term, now_ms + hold_ms));
                let snapshot = self.frozen.map(|_| {
                    let mut snapshot = replica.snapshot(machine);
                    let state = std::mem::take(&mut snapshot.state);
                    self.views.insert(id, (Rc::new(replica.log().view()), state));
                    snapshot
                });
                self.messages.push(FromShard::Frozen(id, snapshot));
            }
            SnapshotMessage::Thaw => match self.frozen.take() {
                Some((frozen_id, term, _))
                    if frozen_id == id
                        && replica.leading() == Some(term)
                        && replica.takes_proposals() =>
                {
                    self.confirming = Some((id, term, replica.propose(Bytes::new())));
                }
                _ => self.messages.push(FromShard::Confirmed(id, false)),
            },
            SnapshotMessage::Read(correlation_id, ranges, bytes) => {
                let Some((view, _)) = self.views.get(&id).cloned() else {
                    let ended = Err(RequestError::SnapshotEnded);
                    return self.messages.push(FromShard::Batches(correlation_id, ended));
                };
                let work = async move { (correlation_id, read(&view, ranges, bytes).await) };
                self.reads.push(replica.background().run(work));
            }
            SnapshotMessage::State(correlation_id, from) => {
                let page =
                    self.views.get(&id).map(|(_, state)| vec![page(state, from, PAGE_BYTES)]);
                let page = page.ok_or(RequestError::SnapshotEnded);
                self.messages.push(FromShard::Batches(correlation_id, page));
            }
            SnapshotMessage::Release => {
                self.views.remove(&id);
                self.frozen.take_if(|(frozen_id, ..)| *frozen_id == id);
            }
        }
    }

    pub fn release_all(&mut self) {
        self.views.clear();
        self.frozen = None;
    }

    /// Releases all snapshots if the files that they keep are more than the `room` that is left for
    /// writes. A backup then goes on from a new one.
    pub fn make_room(&mut self, replica: &Replica, room_bytes: u64) {
        if !self.views.is_empty() && replica.log().dead_bytes() > room_bytes {
            self.views.clear();
        }
    }

    /// Returns the messages for the controller.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        replica: &mut Replica,
        now_ms: u64,
    ) -> Result<Vec<FromShard>> {
        self.frozen.take_if(|(.., until_ms)| *until_ms <= now_ms);
        let leads_in = |term| replica.leading() == Some(term);
        if let Some((id, term, _)) = self
            .confirming
            .take_if(|(_, term, index)| !leads_in(*term) || *index <= replica.applied())
        {
            self.messages.push(FromShard::Confirmed(id, leads_in(term)));
        }
        for (correlation_id, read) in self.reads.poll(context) {
            let refusal = Read::refusal(&read);
            let batches = replica.tolerate(read)?.ok_or(refusal);
            self.messages.push(FromShard::Batches(correlation_id, batches));
        }
        Ok(std::mem::take(&mut self.messages))
    }
}

/// Reads batches from a snapshot. If a read fails after some have succeeded, it returns those.
async fn read(view: &View, ranges: Vec<Range>, max_bytes: usize) -> Result<Vec<Bytes>> {
    let (mut records, mut bytes) = (Vec::new(), 0);
    for Range { stream, mut first, last } in ranges {
        while first <= last {
            let batches = match view.read(stream, first, max_bytes - bytes).await {
                Err(_) if bytes > 0 => return Ok(records),
                batches => batches?,
            };
            let (before, wanted) =
                (bytes, batches.iter().take_while(|batch| batch.header.first <= last));
            for batch in wanted {
                (first, bytes) = (batch.header.last() + 1, bytes + batch.record().len());
                records.push(batch.record().clone());
            }
            if bytes == before || bytes >= max_bytes / 2 {
                return Ok(records);
            }
        }
    }
    Ok(records)
}
