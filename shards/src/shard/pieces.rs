//! Asks the log about a partition, whose older part may lie in compacted layers.

use mortarmq_storage::record::StreamId;
use mortarmq_storage::{Boundary, Log, Range, Result};

use crate::content::sparse::Sparse;
use crate::model::PartitionId;
use crate::state::ShardState;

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
        let (own, layers) = self.all.split_last().expect("a partition has its own stream");
        let reaches = |piece: &&Range| {
            self.log.retained(Range { first: sequence, ..**piece }).first <= piece.last
        };
        layers.iter().find(reaches).unwrap_or(own).stream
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
        let (before, layers) =
            (self.before(time_us, now_us), self.all[..self.all.len() - 1].to_vec());
        let view = (!layers.is_empty()).then(|| self.log.view());
        async move {
            let mut boundary = before.await?;
            let layer =
                layers.iter().find(|own| own.last > boundary.last && boundary.unknown.is_none());
            if let Some((view, layer)) = view.zip(layer) {
                let batches = view.read(layer.stream, boundary.last + 1, 0).await?;
                for sparse in batches.iter().filter_map(Sparse::of) {
                    let earlier = sparse.survivors().take_while(|own| own.appended_us < time_us);
                    boundary.last =
                        earlier.map(|own| own.message.sequence).fold(boundary.last, u64::max);
                }
            }
            Ok(boundary)
        }
    }

    /// As [`Log::last_beyond`].
    pub fn last_beyond(&self, mut bytes: u64) -> impl Future<Output = Result<u64>> + use<> {
        let mut pieces = &self.all[..];
        while let [older @ .., newest] = pieces
            && let Some(left) = bytes
                .checked_sub(self.log.stream_bytes(newest.stream))
                .filter(|_| !older.is_empty())
        {
            (pieces, bytes) = (older, left);
        }
        self.log.last_beyond(pieces[pieces.len() - 1].stream, bytes)
    }
}
