//! One try at completing a damaged log from the peers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use mortarmq_storage::record::{Batch, BatchHeader, batches};
use mortarmq_storage::{Entry, Remains, Run};

use super::evidence::{Chain, Evidence, Loss, Mark};
use crate::replication::fetcher::{Fetcher, Piece};
use crate::replication::offer::Offer;
use crate::replication::packet::{Holdings, PinnedHead, Want};
use crate::stored::decode;

/// A peer that has applied this many entries past the end of this log gives a snapshot instead.
const FAR_AHEAD: u64 = 64;

/// The entries that are here or were fetched. Some have damaged batches.
pub type EntryPool = Rc<RefCell<BTreeMap<Mark, Entry>>>;

pub struct RepairRound {
    pub fetcher: Fetcher,
    pub pool: EntryPool,
    pub remains: Rc<RefCell<Remains>>,
    /// Those to ask, and then those that have answered.
    pub peers: Vec<u64>,
    pub evidence: Evidence,
    /// The last applied entry.
    pub base: Mark,
    /// Whether the operator has accepted the loss of whatever cannot be had now.
    pub salvage: bool,
}

pub enum Finding {
    /// These are exactly the entries that the log had.
    Restored(Vec<Entry>),
    /// These include every entry that it can have helped to commit, apart from those given up.
    /// `stranded` are intact, but followed one of those.
    Replaced { entries: Vec<Entry>, stranded: Vec<Bytes>, gave_up: bool },
    /// The entries are gone, but a peer has their result. The batches are those of that snapshot
    /// which are intact locally.
    Snapshot(Offer, Vec<Batch>),
    /// These are the first of its entries. The rest, if any, cannot be had or given up yet.
    Stuck(Vec<Entry>),
}

/// A log, as far as it could be put together.
#[derive(Default)]
struct Assembly {
    /// Up to the first that is missing. Some may be damaged, if those are to be kept.
    entries: Vec<Entry>,
    /// That entry's term, if known, and its index.
    missing: Option<(Option<u64>, u64)>,
    /// The entries after it.
    later: Vec<Mark>,
}

/// A peer that had answered fell silent, so nothing can be concluded.
struct Silence;

impl RepairRound {
    /// Runs the round, and returns its outcome and each peer's holdings.
    pub async fn run(mut self) -> (Finding, BTreeMap<u64, Holdings>) {
        let want = Want::Holdings { term: self.evidence.fence.unwrap_or(0) };
        let ask = |peer| (peer, self.fetcher.ask(peer, want));
        for (peer, answer) in self.peers.drain(..).map(ask).collect::<Vec<_>>() {
            let Some(answer) = answer.await else { continue };
            let holdings = answer.blobs.first().and_then(|blob| decode(blob));
            self.evidence.peers.extend(holdings.map(|holdings| (peer, holdings)));
            self.peers.push(peer);
        }
        (self.conclude().await.unwrap_or(Finding::Stuck(Vec::new())), self.evidence.peers)
    }

    async fn conclude(&mut self) -> Result<Finding, Silence> {
        self.identify().await?;
        let runs = self.remains.borrow().runs();
        let is_open_ended = self.remains.borrow().is_open_ended();
        let own_end = runs.last().map_or(self.base, Run::end);
        self.evidence.local.runs.extend(runs);
        let evidence = &self.evidence;
        let own_log = self.assemble(own_end).await?;
        let applied = |index: u64| evidence.furthest().filter(|(_, applied)| *applied >= index);
        match own_log.missing {
            None if !is_open_ended => return Ok(Finding::Restored(own_log.entries)),
            Some((_, index)) if let Some((peer, _)) = applied(index) => {
                return self.request_snapshot(peer).await;
            }
            _ if !evidence.is_enough() && !self.salvage => {
                return Ok(Finding::Stuck(own_log.entries));
            }
            _ => {}
        }
        if let Some((peer, _)) = applied(own_end.1.max(self.base.1) + FAR_AHEAD) {
            return self.request_snapshot(peer).await;
        }
        // Take the newest log that can be had, as an election among all who answered would.
        let (mut ends, mut stranded, mut gave_up) = (evidence.ends(), BTreeMap::new(), false);
        let mut entries = Vec::new();
        while let Some(end) = ends.pop_last().filter(|end| *end > self.base) {
            let log = self.assemble(end).await?;
            let Some((term, index)) = log.missing else {
                entries = log.entries;
                break;
            };
            if let Some((peer, _)) = applied(index) {
                return self.request_snapshot(peer).await;
            }
            match evidence.loss(term, index) {
                Loss::Drop => {}
                _ if !self.salvage => return Ok(Finding::Stuck(own_log.entries)),
                _ => {
                    gave_up = true;
                    for mark in log.later {
                        let entry = self.obtain(mark).await?;
                        let kept = entry.filter(|e| e.is_intact() || evidence.was_written(mark));
                        if let Some(entry) = kept {
                            stranded.entry(entry.index).or_insert(entry.payload);
                        }
                    }
                }
            }
            ends.extend(log.entries.last().map(|last| (last.term, last.index)));
        }
        let stranded = stranded.split_off(&(self.base.1 + entries.len() as u64 + 1));
        let gave_up = gave_up || !evidence.is_enough();
        Ok(Finding::Replaced { entries, stranded: stranded.into_values().collect(), gave_up })
    }

    /// Compares the peers' entries with those that fail their check here, to find the true copies.
    async fn identify(&self) -> Result<(), Silence> {
        let suspects = self.remains.borrow().suspects();
        for mark in suspects.into_iter().flat_map(|index| self.evidence.marks_at(index)) {
            if let Some(entry) = self.obtain(mark).await? {
                self.remains.borrow_mut().identify(&entry);
            }
        }
        Ok(())
    }

    async fn assemble(&self, end: Mark) -> Result<Assembly, Silence> {
        let marks = match self.evidence.chain(self.base, end) {
            Chain::Known(marks) => marks,
            Chain::Broken(index, later) => {
                return Ok(Assembly { entries: Vec::new(), missing: Some((None, index)), later });
            }
            Chain::Superseded => Vec::new(),
        };
        let mut log = Assembly::default();
        for (at, &(term, index)) in marks.iter().enumerate() {
            // If every copy of a batch is damaged, that costs the batch, and not its neighbours.
            let is_kept = |entry: &Entry| match self.evidence.loss(Some(term), index) {
                _ if entry.is_intact() => true,
                Loss::Drop => false,
                Loss::Certain => true,
                Loss::Await => self.salvage && self.evidence.was_written((term, index)),
            };
            match self.obtain((term, index)).await?.filter(is_kept) {
                Some(entry) => log.entries.push(entry),
                None => {
                    log.missing = Some((Some(term), index));
                    log.later = marks[at + 1..].to_vec();
                    break;
                }
            }
        }
        Ok(log)
    }

    /// An entry, with each batch from wherever it is intact.
    async fn obtain(&self, mark: Mark) -> Result<Option<Entry>, Silence> {
        let (term, index) = mark;
        let mut entry = self.pool.borrow().get(&mark).cloned();
        for peer in self.evidence.holders(mark) {
            if entry.as_ref().is_some_and(Entry::is_intact) {
                break;
            }
            let answer =
                self.fetcher.ask(peer, Want::Entry { index, term }).await.ok_or(Silence)?;
            for payload in answer.blobs {
                let copies: Vec<_> = batches(&payload).map(|(_, batch)| batch).collect();
                patch(entry.get_or_insert(Entry { index, term, payload }), &copies);
            }
        }
        let Some(mut entry) = entry else { return Ok(None) };
        // A peer that has applied it may have moved its batches, and kept no entry.
        let all = batches(&entry.payload).map(|(_, batch)| batch);
        for damaged in all.filter(|batch| !batch.is_intact()).collect::<Vec<_>>() {
            let BatchHeader { stream, first, .. } = damaged.header;
            for &peer in &self.peers {
                match self.fetcher.piece(peer, None, stream, first).await {
                    Piece::Batches(copies) if patch(&mut entry, &copies) => break,
                    Piece::Silence => return Err(Silence),
                    _ => {}
                }
            }
        }
        self.pool.borrow_mut().insert(mark, entry.clone());
        Ok(Some(entry))
    }

    async fn request_snapshot(&self, from: u64) -> Result<Finding, Silence> {
        let answer = self.fetcher.ask(from, Want::Snapshot).await.ok_or(Silence)?;
        let head = answer.blobs.first().and_then(|blob| decode::<PinnedHead>(blob));
        let head = head.filter(|head| head.index > self.base.1).ok_or(Silence)?;
        let (Chain::Known(marks) | Chain::Broken(_, marks)) =
            self.evidence.chain(self.base, (head.index_term, head.index))
        else {
            return Err(Silence);
        };
        let pool = self.pool.borrow();
        let pooled = marks.iter().filter_map(|mark| pool.get(mark));
        let spares = pooled.flat_map(|entry| batches(&entry.payload)).map(|(_, batch)| batch);
        let offer = Offer { from, term: None, head, state: Bytes::new() };
        Ok(Finding::Snapshot(offer, spares.filter(Batch::is_intact).collect()))
    }
}

/// Replaces an entry's damaged batches by their true copies among these. Says whether there was
/// any.
pub fn patch(entry: &mut Entry, copies: &[Batch]) -> bool {
    let mut patched: Option<Vec<u8>> = None;
    for (at, damaged) in batches(&entry.payload).filter(|(_, batch)| !batch.is_intact()) {
        if let Some(copy) = copies.iter().find(|c| c.head() == damaged.head() && c.is_intact()) {
            let payload = patched.get_or_insert_with(|| entry.payload.to_vec());
            payload[at..at + copy.record().len()].copy_from_slice(copy.record());
        }
    }
    patched.map(|payload| entry.payload = payload.into()).is_some()
}
