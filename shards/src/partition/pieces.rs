//! Asks the log about a partition, whose older part may lie in compacted layers.

use std::collections::VecDeque;

use mortarmq_storage::record::{PayloadWriter, StreamId};
use mortarmq_storage::{Boundary, Log, Range, Result};

use crate::content::sparse::Sparse;
use crate::model::PartitionId;
use crate::shard::ShardState;

pub struct Pieces<'a> {
    log: &'a Log,
    all: Vec<Range>,
}

impl<'a> Pieces<'a> {
    pub fn of(id: PartitionId, state: &ShardState, log: &'a Log) -> Self {
        Self { log, all: state.layers.pieces(id).collect() }
    }

    /// The stream that has a sequence, or else the next that is retained.
    pub fn stream_at(&self, sequence: u64) -> StreamId {
        let (newest, layers) = self.all.split_last().expect("a partition has its own stream");
        let reaches = |piece: &&Range| {
            self.log.retained(Range { first: sequence, ..**piece }).first <= piece.last
        };
        layers.iter().find(reaches).unwrap_or(newest).stream
    }

    /// Gives up the messages up to `through`, and whatever lies in an earlier piece by now.
    pub fn trim(&self, through: u64) {
        self.all.iter().for_each(|piece| self.log.trim(piece.stream, through.max(piece.first - 1)));
    }

    pub fn bytes(&self) -> u64 {
        self.all.iter().map(|piece| self.log.stream_bytes(piece.stream)).sum()
    }

    /// As [`Log::file_sizes`].
    pub fn file_sizes(&self, passed: u64) -> Vec<(u64, u64)> {
        self.all.iter().flat_map(|piece| self.log.file_sizes(piece.stream, passed)).collect()
    }

    /// As [`Log::surely_before`].
    pub fn surely_before(&self, time_us: u64) -> u64 {
        self.all.iter().map(|piece| self.log.surely_before(piece.stream, time_us)).fold(0, u64::max)
    }

    /// As [`Log::before`].
    pub fn before(
        &self,
        time_us: u64,
        now_us: u64,
    ) -> impl Future<Output = Result<Boundary>> + use<> {
        let walk = |piece: &Range| (piece.last, self.log.before(piece.stream, time_us, now_us));
        let walks: Vec<_> = self.all.iter().map(walk).collect();
        async move {
            let mut boundary = Boundary { last: 0, unknown: None };
            for (end, walk) in walks {
                boundary = walk.await?;
                if boundary.last < end {
                    break;
                }
            }
            Ok(boundary)
        }
    }

    /// The same, and exact even within a batch of a layer.
    pub fn locate(
        &self,
        time_us: u64,
        now_us: u64,
    ) -> impl Future<Output = Result<Boundary>> + use<> {
        let before = self.before(time_us, now_us);
        let layers = self.all[..self.all.len() - 1].to_vec();
        let view = (!layers.is_empty()).then(|| self.log.view());
        async move {
            let mut boundary = before.await?;
            let layer = layers.iter().find(|layer| layer.last > boundary.last);
            if let (Some(view), Some(layer), None) = (view, layer, boundary.unknown) {
                let batches = view.read(layer.stream, boundary.last + 1, 0).await?;
                for sparse in batches.iter().filter_map(Sparse::of) {
                    for earlier in sparse.survivors().take_while(|kept| kept.appended_us < time_us)
                    {
                        boundary.last = boundary.last.max(earlier.message.sequence);
                    }
                }
            }
            Ok(boundary)
        }
    }

    /// As [`Log::last_beyond`], or else so that at least `bytes` stay.
    pub fn last_beyond(
        &self,
        mut bytes: u64,
        at_least: bool,
    ) -> impl Future<Output = Result<u64>> + use<> {
        let mut pieces = &self.all[..];
        while let [older @ .., newest] = pieces
            && !older.is_empty()
            && let Some(left) = bytes.checked_sub(self.log.stream_bytes(newest.stream))
        {
            (pieces, bytes) = (older, left);
        }
        let (log, stream) = (self.log.clone(), pieces[pieces.len() - 1].stream);
        async move {
            match at_least {
                true => last_spare(&log, stream, bytes).await,
                false => log.last_beyond(stream, bytes).await,
            }
        }
    }
}

/// The last sequence that can go and still leave `bytes` of a stream. It counts back from the end,
/// since the size of a file's part that has been trimmed is only an estimate.
async fn last_spare(log: &Log, stream: StreamId, mut bytes: u64) -> Result<u64> {
    if log.stream_bytes(stream) <= bytes {
        return Ok(0);
    }
    let mut files = log.file_sizes(stream, 0);
    while let Some((_, size)) = files.pop_if(|(_, size)| *size < bytes) {
        bytes -= size;
    }
    let Some((end, _)) = files.pop() else { return Ok(0) };
    let passed = files.last().map_or(0, |(last, _)| *last);
    let (mut kept, mut kept_bytes, mut spare) = (VecDeque::new(), 0, passed);
    let add = |_, last, size: u64| {
        // A client that measures what is left does not see the log's own header on each batch.
        let size = size.saturating_sub(PayloadWriter::OVERHEAD_BYTES as u64);
        kept.push_back((last, size));
        kept_bytes += size;
        while let Some((last, size)) = kept.pop_front_if(|(_, size)| kept_bytes - *size >= bytes) {
            (spare, kept_bytes) = (last, kept_bytes - size);
        }
    };
    log.batch_sizes(stream, (passed, end), add).await?;
    Ok(if kept_bytes >= bytes { spare } else { 0 })
}
