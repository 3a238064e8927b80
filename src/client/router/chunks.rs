//! A router's chunks, whose messages are answered in any order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::client::producer::{Chunk, ChunkResults, ProducerShared, SendResult};
use crate::client::{Error, Receipt};
use crate::protocol::{ANY_PARTITION, Frame, KeyHash, Publish, Published};

/// Consecutive messages of one chunk that have no result yet.
pub struct MessageRun {
    /// The shard in whose stream they travel. `None` if all messages travel in one.
    pub shard: Option<u16>,
    chunk: u64,
    messages: Range<usize>,
}

impl MessageRun {
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    /// Splits off the first message.
    pub fn pop(&mut self) -> Option<Self> {
        let at = self.messages.next()?;
        Some(Self { messages: at..at + 1, ..*self })
    }
}

struct OpenChunk {
    frames: Bytes,
    ends: Vec<usize>,
    /// Each message's partition under the default key hash.
    partitions: Vec<u16>,
    results: Arc<ChunkResults>,
    answers: Vec<Option<SendResult>>,
    left: usize,
}

impl OpenChunk {
    fn new(Chunk { frames, partitions, ends, results, .. }: Chunk) -> Self {
        let (answers, left) = (vec![None; ends.len()], ends.len());
        Self { frames: frames.into(), ends, partitions, results, answers, left }
    }

    fn bytes(&self, messages: &Range<usize>) -> Range<usize> {
        messages.start.checked_sub(1).map_or(0, |last| self.ends[last])..self.ends[messages.end - 1]
    }

    /// A message's partition, of so many, under a key hash.
    fn partition(&self, at: usize, hash: KeyHash, partitions: u16) -> u16 {
        if hash == KeyHash::default() {
            return self.partitions[at];
        }
        let frame = Frame::split(&self.frames[self.bytes(&(at..at + 1))], usize::MAX);
        match frame.ok().flatten().map(|frame| Publish::decode(frame.payload)) {
            Some(Ok(Publish { partition: ANY_PARTITION, key, .. })) if !key.is_empty() => {
                hash.partition(key, partitions)
            }
            _ => self.partitions[at],
        }
    }

    /// A message has no answer by now only if the runtime is shutting down.
    fn resolve(&mut self) {
        let gone = || Err(Box::new(Error::runtime_gone()));
        let answers = std::mem::take(&mut self.answers).into_iter();
        self.results.resolve(answers.map(|answer| answer.unwrap_or_else(gone)).collect());
    }
}

pub struct OpenChunks {
    pub shared: Arc<ProducerShared>,
    /// How many the topic has.
    partitions: u16,
    open: VecDeque<OpenChunk>,
    /// The number of the first of those.
    first: u64,
}

impl OpenChunks {
    pub fn new(shared: Arc<ProducerShared>, partitions: u16) -> Self {
        Self { shared, partitions, open: VecDeque::new(), first: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Takes a chunk, and gives `each` its messages, in order. `split` has the shard of each
    /// partition and the hash of keys. Without it, the chunk stays in one piece.
    pub fn add(
        &mut self,
        chunk: Chunk,
        split: Option<(&[u16], KeyHash)>,
        mut each: impl FnMut(MessageRun),
    ) {
        let (open, chunk) = (OpenChunk::new(chunk), self.first + self.open.len() as u64);
        match split {
            None => each(MessageRun { shard: None, chunk, messages: 0..open.left }),
            Some((shards, hash)) => (0..open.left).for_each(|at| {
                let partition = open.partition(at, hash, self.partitions);
                // One that does not exist can go anywhere, for the broker to refuse.
                let shard = shards.get(usize::from(partition)).copied().unwrap_or_default();
                each(MessageRun { shard: Some(shard), chunk, messages: at..at + 1 });
            }),
        }
        self.open.push_back(open);
    }

    /// A run's chunk, and the place of its frames there.
    pub fn frames(&self, run: &MessageRun) -> (&Bytes, Range<usize>) {
        let open = &self.open[(run.chunk - self.first) as usize];
        (&open.frames, open.bytes(&run.messages))
    }

    /// Gives every message of a run this answer.
    pub fn answer(&mut self, run: MessageRun, answer: Result<Published, &Error>) {
        let open = &mut self.open[(run.chunk - self.first) as usize];
        open.left -= run.len();
        for at in run.messages {
            let receipt = answer.map(|Published { sequence, options, .. }| Receipt {
                partition: open.partition(at, options.key_hash, self.partitions),
                sequence,
                deduplicated: options.deduplicated,
                follower_lag: options.follower_lag,
                scheduled: options.scheduled,
            });
            open.answers[at] = Some(receipt.map_err(|error| Box::new(error.clone())));
        }
        if open.left == 0 {
            open.resolve();
            while let Some(done) = self.open.pop_front_if(|chunk| chunk.left == 0) {
                self.shared.finish(&done.results, done.frames.len());
                self.first += 1;
            }
        }
    }
}

/// If the runtime shuts down first, this fails the pending receipts so that nothing waits for ever.
impl Drop for OpenChunks {
    fn drop(&mut self) {
        let mut queue = self.shared.queue.lock();
        queue.ended = true;
        self.open.extend(queue.chunks.drain(..).map(OpenChunk::new));
        drop(queue);
        for mut open in self.open.drain(..) {
            open.resolve();
            self.shared.finish(&open.results, open.frames.len());
        }
    }
}
