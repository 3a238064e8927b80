//! Reads what other replicas need: what they fetch, and the entries of followers that are behind.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::task::Context;

use bytes::Bytes;
use mortarmq_storage::record::{Batch, StreamId};
use mortarmq_storage::{Entry, Error, Log, Result};

use super::followers::Followers;
use super::machine::Machine;
use super::node::{Packets, RaftNode};
use super::offer::Offered;
use super::pace::{FETCH_BYTES, Pace};
use super::packet::{Packet, PeerMessage, Want};
use super::recovery::ReplicaRecovery;
use super::repair::Repairs;
use super::tasks::{Task, Tasks};
use crate::model::TICK_MS;
use crate::stored::encode;

#[derive(Clone, Copy)]
pub(super) struct FetchId {
    pub peer: u64,
    pub serial: u64,
}

#[derive(Default)]
pub(super) struct FetchServer {
    pub pace: Pace,
    /// What peers have asked for since the last poll.
    pub asked: Vec<(FetchId, Want)>,
    tasks: Tasks<FinishedRead>,
    /// The first entry of each read for followers.
    reading: BTreeSet<u64>,
    /// The fetches that wait for their turn, each with its snapshot's index and where it starts.
    waiting: VecDeque<(FetchId, u64, (StreamId, u64))>,
    /// The snapshots that repairing peers are fetching.
    pinned: BTreeMap<u64, Offered>,
}

type BlobsRead = Task<Result<Vec<Bytes>>>;

enum FinishedRead {
    Entries(u64, Result<Vec<Entry>>),
    Served { id: FetchId, blobs: Result<Vec<Bytes>>, was_paced: bool },
}

impl FetchServer {
    /// Starts on what peers have asked for. A snapshot's batches wait for their turn.
    pub fn serve(
        &mut self,
        node: &mut RaftNode,
        recovery: &ReplicaRecovery,
        followers: &mut Followers,
        machine: &impl Machine,
    ) {
        for (id, want) in std::mem::take(&mut self.asked) {
            let blobs = match want {
                Want::Batches { offer: Some(index), stream, from } => {
                    self.waiting.push_back((id, index, (stream, from)));
                    continue;
                }
                Want::Batches { offer: None, stream, from } => {
                    records(node.log().read(stream, from, FETCH_BYTES))
                }
                Want::Holdings { term } => {
                    recovery.move_on_to(term, node);
                    at_once(vec![encode(&recovery.holdings(node))])
                }
                Want::Entry { index, term } => match recovery.entry(index, term, node) {
                    Some(entry) => at_once(vec![entry.payload]),
                    None => Box::pin(read_entry(node.log().clone(), index, term)),
                },
                // What is applied is committed, so a replica need not lead to give a snapshot.
                Want::Snapshot => {
                    let offered = Offered::new(node, machine);
                    let head = encode(&offered.head);
                    self.pinned.insert(id.peer, offered);
                    at_once(vec![head])
                }
                Want::State { offer, from } => {
                    let offered = self.offered(id.peer, offer, followers);
                    at_once(Vec::from_iter(offered.map(|it| it.state_page(from, node.now))))
                }
            };
            self.answer(id, blobs, false, node);
        }
    }

    fn answer(&mut self, id: FetchId, blobs: BlobsRead, was_paced: bool, node: &RaftNode) {
        let served = async move { FinishedRead::Served { id, blobs: blobs.await, was_paced } };
        self.tasks.push(node.options.background.run(served));
    }

    /// The snapshot that a peer is fetching.
    fn offered<'a>(
        &'a mut self,
        peer: u64,
        index: u64,
        followers: &'a mut Followers,
    ) -> Option<&'a mut Offered> {
        let mut both = followers.offered(peer).into_iter().chain(self.pinned.get_mut(&peer));
        both.find(|offered| offered.head.index == index)
    }

    /// The memory of the snapshots for repairing peers.
    pub fn pinned_bytes(&self) -> usize {
        self.pinned.values().map(|offered| offered.head.state_bytes).sum()
    }

    pub fn tick(&mut self, node: &RaftNode, followers: &mut Followers, out: &mut Packets) {
        let move_rate = node.options.members.scale.move_rate;
        self.pace.tick(node.ticks, move_rate);
        self.pinned.retain(|_, pinned| !pinned.is_abandoned(node.now));
        // Fetches that are queued behind the limit on moves would time out otherwise.
        if move_rate.is_some() && node.ticks.is_multiple_of(1000 / TICK_MS) {
            for (FetchId { peer, serial }, index, _) in self.waiting.clone() {
                self.offered(peer, index, followers).map(|offered| offered.fetch(node.now));
                out.push((peer, PeerMessage::Queued { serial }.into()));
            }
        }
    }

    /// Starts as many reads for followers that are behind as the pace allows.
    fn start_reads(&mut self, node: &RaftNode, followers: &mut Followers) {
        // A voter comes first, and is not held to the rate for moves.
        while !self.waiting.is_empty()
            && let voter = self.waiting.iter().position(|(id, ..)| node.is_voter(id.peer))
            && let Some(bytes) = self.pace.start(voter.is_none(), FETCH_BYTES)
        {
            let (id, index, (stream, from)) =
                self.waiting.remove(voter.unwrap_or(0)).expect("there is one");
            let read = match self.offered(id.peer, index, followers) {
                Some(offered) => records(offered.fetch(node.now).read(stream, from, bytes)),
                None => at_once(Vec::new()),
            };
            self.answer(id, read, true, node);
        }
        let most = (node.options.share_bytes as usize / 32).clamp(FETCH_BYTES, 4 * FETCH_BYTES);
        let wanted = &node.raw.store().wanted;
        // The follower that is nearest comes first, since it may be a voter.
        for low in wanted.take().into_iter().rev() {
            if self.reading.contains(&low) {
                continue;
            }
            let Some(bytes) = self.pace.start(is_move(low, node), most) else {
                wanted.borrow_mut().insert(low);
                continue;
            };
            let log = node.log().clone();
            self.reading.insert(low);
            let read =
                async move { FinishedRead::Entries(low, log.read_entries(low, bytes).await) };
            self.tasks.push(node.options.background.run(read));
        }
    }

    /// Passes on what has been read, and returns whether there was any.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        node: &mut RaftNode,
        followers: &mut Followers,
        repairs: &mut Repairs,
        out: &mut Packets,
    ) -> Result<bool> {
        self.start_reads(node, followers);
        let finished = self.tasks.poll(context);
        let has_finished = !finished.is_empty();
        for done in finished {
            match done {
                FinishedRead::Entries(low, entries) => {
                    self.reading.remove(&low);
                    let bytes = entries.iter().flatten().map(|entry| entry.payload.len()).sum();
                    self.pace.finished(is_move(low, node), bytes);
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
                        let bytes = blobs.iter().flatten().map(Bytes::len).sum();
                        self.pace.finished(!node.is_voter(peer), bytes);
                    }
                    let lost = match &blobs {
                        Err(Error::Corrupt(damage)) => damage.items.map(|items| items.last),
                        _ => None,
                    };
                    let blobs = repairs.tolerate(blobs, node)?.unwrap_or_default();
                    let message = PeerMessage::Fetched { serial, lost };
                    out.push((peer, Packet { message, blobs }));
                }
            }
        }
        Ok(has_finished)
    }
}

/// Whether no voter waits for this entry.
fn is_move(index: u64, node: &RaftNode) -> bool {
    node.configuration.voters.iter().all(|id| node.next_index(*id) != Some(index))
}

fn records(read: impl Future<Output = Result<Vec<Batch>>> + 'static) -> BlobsRead {
    Box::pin(async { Ok(read.await?.iter().map(|batch| batch.record().clone()).collect()) })
}

fn at_once(blobs: Vec<Bytes>) -> BlobsRead {
    Box::pin(async { Ok(blobs) })
}

/// An entry that cannot be read is no loss in itself, since it is applied.
async fn read_entry(log: Log, index: u64, term: u64) -> Result<Vec<Bytes>> {
    let entries = log.read_entries(index, 0).await.unwrap_or_default().into_iter();
    Ok(entries.filter(|entry| entry.term == term).map(|entry| entry.payload).collect())
}
