//! Fetches a snapshot's batches into packs, several ranges at once.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::future::join_all;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Damage, Error, Log, Pack, Range, Result};

use super::disk_fit::Allowance;
use super::fetcher::{Fetcher, Piece, add_through};
use super::pace::FETCH_BYTES;

/// How many workers copy at once. Each has a fetch in flight, so that the peer's disk, the link and
/// this disk all have work.
const WORKERS: std::ops::RangeInclusive<usize> = 2..=8;
const WORKER_BYTES: usize = 4 * FETCH_BYTES;
const SHARES_PER_WORKER: usize = 4;
/// A worker gives up only after this many fetches in a row get no answer.
const SILENCES_MAX: u32 = 3;

/// The copying of one snapshot. Local batches are preferred, since the peer's may be damaged and
/// the local ones are about to be dropped.
pub(super) struct SnapshotCopy {
    pub fetcher: Fetcher,
    pub local_log: Option<Log>,
    /// Batches from unapplied entries, sorted by stream and sequence.
    pub spares: Vec<Batch>,
    /// The peer, and the index of its snapshot.
    pub from: (u64, u64),
    pub budget_bytes: usize,
    pub allowance: Rc<Allowance>,
}

impl SnapshotCopy {
    /// Copies `ranges`, and returns whether the peer and the disk lasted to the end. The log keeps
    /// what was fetched either way.
    pub async fn all(&self, ranges: Vec<Range>, new_pack: impl Fn() -> Pack) -> Result<bool> {
        let workers = (self.budget_bytes / WORKER_BYTES).clamp(*WORKERS.start(), *WORKERS.end());
        let shares = Range::share_out(ranges, (workers * SHARES_PER_WORKER) as u64);
        let shares = RefCell::new(shares.into_iter());
        let worker = async |_| {
            let (mut pack, mut is_whole) = (new_pack(), true);
            let next = || shares.borrow_mut().next();
            while is_whole && let Some(share) = next() {
                is_whole = self.share(share, &mut pack).await?;
            }
            pack.finish().await.map(|_| is_whole)
        };
        let outcomes: Vec<Result<bool>> = join_all((0..workers).map(worker)).await;
        outcomes.into_iter().try_fold(true, |all, is_whole| Ok(is_whole? && all))
    }

    async fn share(&self, ranges: Vec<Range>, pack: &mut Pack) -> Result<bool> {
        for Range { stream, mut first, last } in ranges {
            let mut silences = 0;
            while first <= last {
                let (local, next_local) = self.read_local(Range { stream, first, last }).await?;
                let piece = match local.is_empty() {
                    true => self.fetcher.piece(self.from.0, Some(self.from.1), stream, first).await,
                    false => Piece::Batches(local),
                };
                (first, silences) = match piece {
                    Piece::Batches(all) => {
                        let bytes = all.iter().map(|batch| batch.record().len() as u64).sum();
                        match self.allowance.write(bytes, add_through(pack, &all, last)).await {
                            Some(next) => (next?, 0),
                            None => return Ok(false),
                        }
                    }
                    // What the peer has lost is repaired later, like any other damage.
                    Piece::Lost(lost) => (next_local.min(lost.saturating_add(1)), 0),
                    Piece::Silence if silences < SILENCES_MAX => (first, silences + 1),
                    Piece::Silence | Piece::Nothing => return Ok(false),
                };
            }
        }
        Ok(true)
    }

    /// The local batches at the start of a range. If there are none, the number is the next
    /// sequence that may be held locally.
    async fn read_local(&self, Range { stream, first, .. }: Range) -> Result<(Vec<Batch>, u64)> {
        let at =
            self.spares.partition_point(|b| (b.header.stream, b.header.last()) < (stream, first));
        let spare = self.spares.get(at).filter(|batch| batch.header.stream == stream);
        let next = spare.map_or(u64::MAX, |batch| batch.header.first);
        if next <= first {
            return Ok((spare.into_iter().cloned().collect(), next));
        }
        let Some(log) = &self.local_log else { return Ok((Vec::new(), next)) };
        match log.read(stream, first, FETCH_BYTES).await {
            Ok(batches) if batches.first().is_some_and(|batch| batch.header.first <= first) => {
                Ok((batches, next))
            }
            Err(Error::Corrupt(Damage { items: Some(lost), .. })) => {
                Ok((Vec::new(), next.min(lost.last + 1)))
            }
            Ok(_) | Err(Error::Corrupt(_)) => Ok((Vec::new(), next)),
            Err(error) => Err(error),
        }
    }
}
