//! The batches that were read from disk for one cursor, and the read that it waits for.

use std::collections::VecDeque;

use mortarmq_storage::record::Batch;

use crate::model::RequestError;

const CHUNKS: usize = 4;
/// When the budget is spent, what a cursor has not used for this long is evicted.
const UNUSED_MS: u64 = 100;
/// A read that failed is tried again after this long.
const RETRY_MS: u64 = 250;

pub type ReadResult = Result<Vec<Batch>, RequestError>;

#[derive(Debug, Default)]
pub struct ReadAhead {
    /// Each is the result of one read, and so one allocation.
    chunks: VecDeque<(Vec<Batch>, u64)>,
    /// When the cursor last delivered, or a read ended.
    pub used_ms: u64,
    is_loading: bool,
    /// A read has ended since the cursor last got in line.
    pub is_fresh: bool,
    /// Whether the last read met damage.
    pub is_damaged: bool,
    /// No read starts before this.
    blocked_until_ms: Option<u64>,
}

impl ReadAhead {
    pub fn bytes(&self) -> u64 {
        self.chunks.iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn is_loading(&self) -> bool {
        self.is_loading
    }

    /// Whether it waits for a read, or for the time to try one again.
    pub fn is_waiting(&self) -> bool {
        self.is_loading || self.blocked_until_ms.is_some()
    }

    pub fn is_unused(&self, now_ms: u64) -> bool {
        now_ms - self.used_ms >= UNUSED_MS || self.is_loading
    }

    pub fn blocked_until_ms(&self) -> Option<u64> {
        self.blocked_until_ms
    }

    pub fn block(&mut self, until_ms: u64) {
        self.blocked_until_ms.get_or_insert(until_ms);
    }

    pub fn unblock(&mut self, now_ms: u64) {
        self.blocked_until_ms.take_if(|until_ms| *until_ms <= now_ms);
    }

    /// Returns whether a read may start.
    pub fn start_read(&mut self) -> bool {
        self.blocked_until_ms.is_none() && !std::mem::replace(&mut self.is_loading, true)
    }

    /// Takes the result of a read that began at `from`. The cursor now `needs` that sequence.
    pub fn finish_read(&mut self, from: u64, result: ReadResult, needs: u64, now_ms: u64) {
        (self.is_loading, self.is_fresh, self.used_ms) = (false, true, now_ms);
        self.is_damaged = matches!(result, Err(RequestError::Damaged(..)));
        match result {
            Ok(batches) if batches.first().is_some_and(|batch| batch.header.first <= from) => {
                let weight = |batch: &Batch| (batch.record().len() + size_of::<Batch>()) as u64;
                let bytes = batches.iter().map(weight).sum();
                if self.chunks.len() == CHUNKS {
                    self.chunks.pop_front();
                }
                self.chunks.push_back((batches, bytes));
            }
            // What it already holds may still be delivered.
            _ if self.find(needs).is_some() => {}
            _ => self.blocked_until_ms = Some(now_ms + RETRY_MS),
        }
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
        self.chunks.retain(|(batches, _)| {
            batches.last().is_some_and(|batch| batch.header.last() > through)
        });
    }
}
