//! Lets a task ask peers for what they have stored, and wait for the answer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use mortarmq_storage::record::{Batch, StreamId, batches};
use mortarmq_storage::{Pack, Range, Result};

use super::packet::{Packet, PeerMessage, PinnedHead, Want};
use crate::model::TICK_MS;

/// How long a peer may send nothing at all before a fetch is given up.
const TIMEOUT_TICKS: u64 = 3000 / TICK_MS;
/// The same for a fetch that the peer can answer from memory.
const QUICK_TIMEOUT_TICKS: u64 = 600 / TICK_MS;

/// A shared handle to the fetches in flight. The replica polls its tasks after every packet and
/// tick, so they need no waker.
#[derive(Clone, Default)]
pub(super) struct Fetcher(Rc<RefCell<OpenFetches>>);

#[derive(Default)]
pub(super) struct FetchAnswer {
    /// The last of the items asked for that the peer has lost.
    pub lost: Option<u64>,
    pub blobs: Vec<Bytes>,
}

#[derive(Default)]
struct OpenFetches {
    serial: u64,
    requests: Vec<(u64, Packet)>,
    /// By peer and serial.
    open: BTreeMap<(u64, u64), OpenFetch>,
}

struct OpenFetch {
    /// How much longer to wait for the answer.
    patience_ticks: u64,
    answer: Option<FetchAnswer>,
}

/// A peer's answer to a fetch of a stream's batches, from some item on.
pub(super) enum Piece {
    /// Intact, consecutive, and starting with that item.
    Batches(Vec<Batch>),
    /// It has lost the items up to this one.
    Lost(u64),
    /// It has not got that far, or no longer retains the item.
    Nothing,
    Silence,
}

impl Fetcher {
    /// Serials start at `seed`, so that an answer to a fetch from before a restart matches none.
    pub fn new(seed: u64) -> Self {
        Self(Rc::new(RefCell::new(OpenFetches { serial: seed >> 32, ..OpenFetches::default() })))
    }

    pub fn tick(&self) {
        for open in self.0.borrow_mut().open.values_mut() {
            open.patience_ticks = open.patience_ticks.saturating_sub(1);
        }
    }

    pub fn take_requests(&self, outbox: &mut Vec<(u64, Packet)>) {
        outbox.append(&mut self.0.borrow_mut().requests);
    }

    pub fn answered(&self, peer: u64, serial: u64, answer: FetchAnswer) {
        if let Some(open) = self.0.borrow_mut().open.get_mut(&(peer, serial)) {
            open.answer = Some(answer);
        }
    }

    /// Extends the wait for a fetch that the peer has queued.
    pub fn queued(&self, peer: u64, serial: u64) {
        if let Some(open) = self.0.borrow_mut().open.get_mut(&(peer, serial)) {
            open.patience_ticks = TIMEOUT_TICKS;
        }
    }

    /// Extends the wait for a peer whose answer may be the long frame that is arriving, or ends the
    /// wait if its link has broken.
    pub fn set_patience(&self, peer: u64, is_arriving: bool) {
        for (_, open) in self.0.borrow_mut().open.range_mut((peer, 0)..=(peer, u64::MAX)) {
            open.patience_ticks = if is_arriving { TIMEOUT_TICKS } else { 0 };
        }
    }

    /// Sends the fetch at once. `None` means that the peer did not answer in time.
    pub fn ask(&self, peer: u64, want: Want) -> impl Future<Output = Option<FetchAnswer>> + use<> {
        let (this, fetches) = (self.clone(), &mut *self.0.borrow_mut());
        let is_quick = matches!(want, Want::Holdings { .. });
        let patience_ticks = if is_quick { QUICK_TIMEOUT_TICKS } else { TIMEOUT_TICKS };
        fetches.serial += 1;
        let serial = fetches.serial;
        fetches.requests.push((peer, PeerMessage::Fetch { serial, want }.into()));
        fetches.open.insert((peer, serial), OpenFetch { patience_ticks, answer: None });
        std::future::poll_fn(move |_| {
            let fetches = &mut *this.0.borrow_mut();
            let open = &fetches.open[&(peer, serial)];
            if open.answer.is_none() && open.patience_ticks > 0 {
                return Poll::Pending;
            }
            Poll::Ready(fetches.open.remove(&(peer, serial)).and_then(|open| open.answer))
        })
    }

    /// The state of a peer's snapshot, unless the peer stops answering.
    pub async fn state(&self, peer: u64, head: &PinnedHead) -> Option<Bytes> {
        let mut state = Vec::new();
        while state.len() < head.state_bytes {
            let answer =
                self.ask(peer, Want::State { offer: head.index, from: state.len() }).await?;
            state.extend_from_slice(answer.blobs.first().filter(|page| !page.is_empty())?);
        }
        Some(state.into())
    }

    pub async fn piece(&self, peer: u64, offer: Option<u64>, stream: StreamId, from: u64) -> Piece {
        let Some(answer) = self.ask(peer, Want::Batches { offer, stream, from }).await else {
            return Piece::Silence;
        };
        let mut next = from;
        let all = answer.blobs.iter().flat_map(batches).map(|(_, batch)| batch);
        let sound = all.take_while(|batch| {
            let header = batch.header;
            let follows = header.stream == stream && (header.first..=header.last()).contains(&next);
            next = header.last() + 1;
            follows && batch.is_intact()
        });
        match (sound.collect::<Vec<_>>(), answer.lost) {
            (batches, _) if !batches.is_empty() => Piece::Batches(batches),
            (_, Some(last)) if last >= from => Piece::Lost(last),
            _ => Piece::Nothing,
        }
    }

    /// Copies a range, each batch from whichever peer has it, and returns the parts that none gave.
    pub async fn gather(&self, peers: &[u64], range: Range, pack: &mut Pack) -> Result<Vec<Range>> {
        let (mut peers, mut first, mut missing) = (peers.to_vec(), range.first, Vec::new());
        'items: while first <= range.last {
            let mut last_lost = range.last;
            for peer in peers.clone() {
                match self.piece(peer, None, range.stream, first).await {
                    Piece::Batches(batches) => {
                        first = add_through(pack, &batches, range.last).await?;
                        continue 'items;
                    }
                    Piece::Lost(last) => last_lost = last_lost.min(last),
                    Piece::Nothing => {}
                    Piece::Silence => peers.retain(|other| *other != peer),
                }
            }
            missing.push(Range { first, last: last_lost, ..range });
            first = last_lost + 1;
        }
        Ok(missing)
    }
}

/// Adds the batches that start no later than `last`, and returns the item after them.
pub(super) async fn add_through(pack: &mut Pack, batches: &[Batch], last: u64) -> Result<u64> {
    let mut next = last + 1;
    for batch in batches.iter().take_while(|batch| batch.header.first <= last) {
        pack.add(batch).await?;
        next = batch.header.last() + 1;
    }
    Ok(next)
}
