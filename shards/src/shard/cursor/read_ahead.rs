//! The batches that were read from disk for one cursor.

use std::collections::VecDeque;

use mortarmq_storage::record::Batch;

const CHUNKS: usize = 4;

/// Each chunk is the result of one read, and so one allocation.
#[derive(Debug, Default)]
pub struct ReadAhead {
    chunks: VecDeque<(Vec<Batch>, u64)>,
    bytes: u64,
}

impl ReadAhead {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn insert(&mut self, batches: Vec<Batch>) {
        let bytes =
            batches.iter().map(|batch| (batch.record().len() + size_of::<Batch>()) as u64).sum();
        if self.chunks.len() == CHUNKS {
            self.bytes -= self.chunks.pop_front().map_or(0, |(_, bytes)| bytes);
        }
        self.bytes += bytes;
        self.chunks.push_back((batches, bytes));
    }

    pub fn find(&self, sequence: u64) -> Option<&Batch> {
        self.chunks.iter().rev().find_map(|(batches, _)| {
            let at = batches.partition_point(|batch| batch.header.last() < sequence);
            batches.get(at).filter(|batch| batch.header.first <= sequence)
        })
    }

    /// The first sequence after the chunk that holds `sequence`.
    pub fn end_of(&self, sequence: u64) -> Option<u64> {
        let mut spans = self.chunks.iter().filter_map(|(batches, _)| {
            Some(batches.first()?.header.first..=batches.last()?.header.last())
        });
        spans.rfind(|span| span.contains(&sequence)).map(|span| span.end() + 1)
    }

    /// Drops the chunks that hold nothing after `through`.
    pub fn release(&mut self, through: u64) {
        self.chunks.retain(|(batches, bytes)| {
            let useful = batches.last().is_some_and(|batch| batch.header.last() > through);
            self.bytes -= if useful { 0 } else { *bytes };
            useful
        });
    }
}
