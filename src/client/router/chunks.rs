//! A router's chunks, whose messages are answered in any order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::client::lock::lock;
use crate::client::producer::{Answer, Results, Shared};
use crate::client::sender::Sent;
use crate::client::{Error, Receipt};
use crate::protocol::{Frame, KeyHash, Published};

/// One message that has no result yet.
pub struct Slot {
    /// The shard in whose stream it travels.
    pub shard: u16,
    /// Its partition under the default key hash.
    usual: u16,
    chunk: u64,
    at: usize,
    frame: Range<usize>,
}

struct Open {
    frames: Bytes,
    results: Arc<Results>,
    answers: Vec<Option<Answer>>,
    left: usize,
}

pub struct Chunks {
    pub shared: Arc<Shared>,
    open: VecDeque<Open>,
    /// The number of the first of those.
    first: u64,
}

impl Chunks {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, open: VecDeque::new(), first: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Takes a chunk, and gives `each` its unanswered messages, in order. `shards` has the shard of
    /// each partition. Without a hash, they all travel with the first.
    pub fn add(
        &mut self,
        Sent { frames, partitions, results, answers, .. }: Sent,
        (shards, hash): (&[u16], Option<KeyHash>),
        mut each: impl FnMut(Slot),
    ) {
        let (chunk, answered, mut end) = (self.first + self.open.len() as u64, answers.len(), 0);
        for (at, &usual) in partitions.iter().enumerate() {
            let start = end;
            end += Frame::split(&frames[start..], usize::MAX)
                .ok()
                .flatten()
                .map_or(0, |frame| frame.wire_bytes());
            if at >= answered {
                let partition =
                    hash.map_or(0, |hash| self.shared.partition(&frames[start..end], usual, hash));
                // One that does not exist can go anywhere, for the broker to refuse.
                let shard = shards.get(usize::from(partition)).copied().unwrap_or_default();
                each(Slot { shard, usual, chunk, at, frame: start..end });
            }
        }
        let mut answers: Vec<_> = answers.into_iter().map(Some).collect();
        answers.resize(partitions.len(), None);
        self.open.push_back(Open { frames, results, answers, left: partitions.len() - answered });
    }

    pub fn frame(&self, slot: &Slot) -> &[u8] {
        &self.open[(slot.chunk - self.first) as usize].frames[slot.frame.clone()]
    }

    pub fn answer(&mut self, slot: &Slot, answer: Result<Published, Box<Error>>) {
        let answer = answer.map(|published| {
            let hash = published.options.key_hash;
            Receipt::new(self.shared.partition(self.frame(slot), slot.usual, hash), published)
        });
        let open = &mut self.open[(slot.chunk - self.first) as usize];
        open.answers[slot.at] = Some(answer);
        open.left -= 1;
        if open.left == 0 {
            open.results.resolve(open.answers.drain(..).flatten().collect());
        }
        while let Some(done) = self.open.pop_front_if(|chunk| chunk.left == 0) {
            self.shared.finish(&done.results, done.frames.len());
            self.first += 1;
        }
    }
}

/// If the runtime shuts down first, this fails the pending receipts so that nothing waits for ever.
impl Drop for Chunks {
    fn drop(&mut self) {
        lock(&self.shared.queue).ended = true;
        for Open { frames, results, answers, .. } in self.open.drain(..) {
            let gone = || Err(Box::new(Error::runtime_gone()));
            results
                .resolve(answers.into_iter().map(|answer| answer.unwrap_or_else(gone)).collect());
            self.shared.finish(&results, frames.len());
        }
    }
}
