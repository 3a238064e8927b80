//! Fetches a snapshot's batches into packs, several stretches at once.

use std::cell::RefCell;

use futures_util::future::join_all;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Error, Log, Pack, Range, Result};

use super::fetcher::{Fetcher, Piece, add_through};
use super::transfer::FETCH_BYTES;

/// Each cursor has a fetch under way, so that the peer's disk, the link and this disk all have work.
const CURSORS: std::ops::RangeInclusive<usize> = 2..=8;
const CURSOR_BYTES: usize = 4 * FETCH_BYTES;
const SHARES_PER_CURSOR: usize = 4;
/// A cursor gives up only after this many fetches in a row get no answer.
const SILENCES_MAX: u32 = 3;

/// Batches that are here already are preferred, since the peer's may be damaged and these are about to go.
pub(super) struct Copy {
    pub fetcher: Fetcher,
    pub own: Option<Log>,
    /// In order.
    pub spares: Vec<Batch>,
    /// The peer, and the index of its snapshot.
    pub from: (u64, u64),
    pub budget_bytes: usize,
}

impl Copy {
    /// Says whether the peer went on answering to the end. The log keeps what has come either way.
    pub async fn all(&self, ranges: Vec<Range>, new_pack: impl Fn() -> Pack) -> Result<bool> {
        let cursors = (self.budget_bytes / CURSOR_BYTES).clamp(*CURSORS.start(), *CURSORS.end());
        let shares =
            RefCell::new(Range::share_out(ranges, (cursors * SHARES_PER_CURSOR) as u64).into_iter());
        let cursor = async |_| {
            let (mut pack, mut is_whole) = (new_pack(), true);
            let next = || shares.borrow_mut().next();
            while is_whole && let Some(share) = next() {
                is_whole = self.share(share, &mut pack).await?;
            }
            pack.finish().await.map(|_| is_whole)
        };
        join_all((0..cursors).map(cursor))
            .await
            .into_iter()
            .try_fold(true, |all, own: Result<bool>| Ok(own? && all))
    }

    async fn share(&self, ranges: Vec<Range>, pack: &mut Pack) -> Result<bool> {
        for Range { stream, mut first, last } in ranges {
            let mut silences = 0;
            while first <= last {
                let (own, next_own) = self.own(Range { stream, first, last }).await?;
                let piece = match own.is_empty() {
                    true => self.fetcher.piece(self.from.0, Some(self.from.1), stream, first).await,
                    false => Piece::Batches(own),
                };
                (first, silences) = match piece {
                    Piece::Batches(all) => (add_through(pack, &all, last).await?, 0),
                    // What the peer has lost is repaired later, like any other damage.
                    Piece::Lost(lost) => (next_own.min(lost.saturating_add(1)), 0),
                    Piece::Silence if silences < SILENCES_MAX => (first, silences + 1),
                    Piece::Silence | Piece::Nothing => return Ok(false),
                };
            }
        }
        Ok(true)
    }

    /// The batches here that start a range; or else the next item that may be here.
    async fn own(&self, Range { stream, first, .. }: Range) -> Result<(Vec<Batch>, u64)> {
        let at =
            self.spares.partition_point(|b| (b.header.stream, b.header.last()) < (stream, first));
        let spare = self.spares.get(at).filter(|batch| batch.header.stream == stream);
        let mut next = spare.map_or(u64::MAX, |batch| batch.header.first);
        if next <= first {
            return Ok((spare.into_iter().cloned().collect(), next));
        }
        let Some(log) = &self.own else { return Ok((Vec::new(), next)) };
        match log.read(stream, first, FETCH_BYTES).await {
            Ok(own) if own.first().is_some_and(|batch| batch.header.first <= first) => {
                return Ok((own, next));
            }
            Ok(_) => {}
            Err(Error::Corrupt(damage)) => {
                next = damage.items.map_or(next, |lost| next.min(lost.last + 1))
            }
            Err(error) => return Err(error),
        }
        Ok((Vec::new(), next))
    }
}
