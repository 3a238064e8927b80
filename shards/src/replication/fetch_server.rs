//! Reads what other replicas need: what they fetch, and the entries of followers that are behind.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::record::{Batch, StreamId};
use mortarmq_storage::{Entry, Error, Result, View};

use super::followers::Followers;
use super::machine::Machine;
use super::node::{Packets, RaftNode};
use super::offer::Offered;
use super::pace::{FETCH_BYTES, Pace};
use super::packet::{Packet, PeerMessage, PinnedHead};
use super::repair::Repairs;
use super::tasks::{Task, Tasks};
use crate::model::TICK_MS;
use crate::stored::encode;

/// Says where an answer goes.
#[derive(Clone, Copy)]
pub(super) struct FetchId {
    pub peer: u64,
    pub serial: u64,
}

#[derive(Default)]
pub(super) struct FetchServer {
    tasks: Tasks<FinishedRead>,
    /// The first entry of each read for followers.
    reading: BTreeSet<u64>,
    /// The fetches that wait for their turn, each with its snapshot's index and where it starts.
    waiting: VecDeque<(FetchId, u64, (StreamId, u64))>,
    /// The snapshots that repairing peers are fetching.
    pinned: BTreeMap<u64, Offered>,
}

enum FinishedRead {
    Entries(u64, Result<Vec<Entry>>),
    Served { id: FetchId, blobs: Result<Vec<Bytes>>, was_paced: bool },
}

impl FetchServer {
    pub fn answer(&mut self, id: FetchId, blobs: Vec<Bytes>, node: &RaftNode) {
        self.serve(id, Box::pin(async { Ok(blobs) }), false, node);
    }

    fn serve(
        &mut self,
        id: FetchId,
        blobs: Task<Result<Vec<Bytes>>>,
        was_paced: bool,
        node: &RaftNode,
    ) {
        let served = async move { FinishedRead::Served { id, blobs: blobs.await, was_paced } };
        self.tasks.push(node.options().background.run(served));
    }

    /// Reads from the log at once, or from the snapshot with the index `offer` in its turn.
    pub fn read_batches(
        &mut self,
        id: FetchId,
        offer: Option<u64>,
        (stream, from): (StreamId, u64),
        node: &RaftNode,
    ) {
        match offer {
            Some(index) => self.waiting.push_back((id, index, (stream, from))),
            None => {
                self.serve(id, records(node.log().read(stream, from, FETCH_BYTES)), false, node)
            }
        }
    }

    /// An entry that cannot be read is no loss in itself, since it is applied.
    pub fn read_entry(&mut self, id: FetchId, index: u64, term: u64, node: &RaftNode) {
        let log = node.log().clone();
        let payload = async move {
            let entries = log.read_entries(index, 0).await.unwrap_or_default().into_iter();
            Ok(entries.filter(|entry| entry.term == term).map(|entry| entry.payload).collect())
        };
        self.serve(id, Box::pin(payload), false, node);
    }

    /// Pins a snapshot for a peer that is repairing its log. What is applied is committed, so a
    /// replica need not lead for that.
    pub fn pin_snapshot(&mut self, id: FetchId, node: &RaftNode, machine: &impl Machine) {
        let mut pinned = Offered::new(node);
        let ranges = pinned.fetch(node.now()).ranges();
        let head = PinnedHead { index: pinned.index(), index_term: node.applied_term(), ranges };
        self.pinned.insert(id.peer, pinned);
        self.answer(id, vec![encode(&head), machine.save()], node);
    }

    /// The messages of the snapshot that a peer is fetching.
    fn view<'a>(
        &'a mut self,
        peer: u64,
        index: u64,
        node: &RaftNode,
        followers: &'a mut Followers,
    ) -> Option<&'a View> {
        let mut both = followers.offered(peer).into_iter().chain(self.pinned.get_mut(&peer));
        Some(both.find(|offered| offered.index() == index)?.fetch(node.now()))
    }

    pub fn tick(&mut self, node: &RaftNode, followers: &mut Followers, out: &mut Packets) {
        self.pinned.retain(|_, pinned| !pinned.is_abandoned(node.now()));
        // Fetches that are queued behind the limit on moves would time out otherwise.
        let is_limited = node.options().members.scale.move_rate.is_some();
        if is_limited && node.ticks().is_multiple_of(1000 / TICK_MS) {
            for (FetchId { peer, serial }, index, _) in self.waiting.clone() {
                self.view(peer, index, node, followers);
                out.push((peer, PeerMessage::Queued { serial }.into()));
            }
        }
    }

    /// Starts as many reads for followers that are behind as the pace allows.
    pub fn start_reads(&mut self, node: &RaftNode, followers: &mut Followers, pace: &mut Pace) {
        // A voter comes first, and is not held to the rate for moves.
        while !self.waiting.is_empty()
            && let voter = self.waiting.iter().position(|(id, ..)| node.is_voter(id.peer))
            && let Some(bytes) = pace.start(voter.is_none(), FETCH_BYTES)
        {
            let (id, index, (stream, from)) =
                self.waiting.remove(voter.unwrap_or(0)).expect("there is one");
            let read = match self.view(id.peer, index, node, followers) {
                Some(view) => records(view.read(stream, from, bytes)),
                None => Box::pin(async { Ok(Vec::new()) }),
            };
            self.serve(id, read, true, node);
        }
        let most = (node.options().cache_bytes / 4).clamp(FETCH_BYTES, 4 * FETCH_BYTES);
        let wanted = &node.raw().store().wanted;
        // The follower that is nearest comes first, since it may be a voter.
        for low in wanted.take().into_iter().rev() {
            if self.reading.contains(&low) {
                continue;
            }
            let Some(bytes) = pace.start(is_move(low, node), most) else {
                wanted.borrow_mut().insert(low);
                continue;
            };
            let log = node.log().clone();
            self.reading.insert(low);
            let read =
                async move { FinishedRead::Entries(low, log.read_entries(low, bytes).await) };
            self.tasks.push(node.options().background.run(read));
        }
    }

    /// Passes on what has been read, and returns whether there was any.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        node: &mut RaftNode,
        followers: &Followers,
        (pace, repairs): (&mut Pace, &mut Repairs),
        out: &mut Packets,
    ) -> Result<bool> {
        let finished = self.tasks.poll(context);
        let has_finished = !finished.is_empty();
        for done in finished {
            match done {
                FinishedRead::Entries(low, entries) => {
                    self.reading.remove(&low);
                    let bytes = entries.iter().flatten().map(|entry| entry.payload.len()).sum();
                    pace.finished(is_move(low, node), bytes);
                    if let Err(Error::Corrupt(damage)) = entries {
                        tracing::error!("corrupt: {damage}; the follower gets a snapshot instead");
                    } else if let Some(entries) = repairs.tolerate(entries, node)?
                        && !entries.is_empty()
                    {
                        followers.forward(low, entries, node);
                    }
                }
                FinishedRead::Served { id: FetchId { peer, serial }, blobs, was_paced } => {
                    if was_paced {
                        pace.finished(
                            !node.is_voter(peer),
                            blobs.iter().flatten().map(Bytes::len).sum(),
                        );
                    }
                    let lost = match &blobs {
                        Err(Error::Corrupt(damage)) => damage.items.map(|items| items.last),
                        _ => None,
                    };
                    let blobs = repairs.tolerate(blobs, node)?.unwrap_or_default();
                    out.push((
                        peer,
                        Packet { message: PeerMessage::Fetched { serial, lost }, blobs },
                    ));
                }
            }
        }
        Ok(has_finished)
    }
}

/// Whether no voter waits for this entry.
fn is_move(index: u64, node: &RaftNode) -> bool {
    node.configuration().voters.iter().all(|id| node.next_index(*id) != Some(index))
}

fn records(read: impl Future<Output = Result<Vec<Batch>>> + 'static) -> Task<Result<Vec<Bytes>>> {
    Box::pin(async { Ok(read.await?.iter().map(|batch| batch.record().clone()).collect()) })
}
