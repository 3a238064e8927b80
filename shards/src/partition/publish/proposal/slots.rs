//! The messages of the next entry, gathered by partition.

use bytes::Bytes;
use mortarmq_storage::record::{BatchHeader, PayloadWriter, StreamId};

use crate::model::Origin;

/// A batch is read and checked as a whole, so it is cut at about this size.
const BATCH_BYTES: usize = 64 << 10;
/// A message of this size is left where it is until the entry is sealed, which saves a copy.
const BORROWED_BYTES: usize = 512;
/// The most memory that idle buffers keep.
const POOL_BYTES: usize = 4 << 20;

/// One slot for each partition that has messages.
#[derive(Debug, Default)]
pub struct StagedStreams {
    slots: Vec<StagedStream>,
    pool: Vec<Vec<u8>>,
    bytes: usize,
}

#[derive(Debug, Default)]
struct StagedStream {
    stream: StreamId,
    first: u64,
    count: u32,
    previous: Origin,
    body: Vec<u8>,
    /// The contents that are not in `body`, each with the offset in `body` at which it belongs.
    borrowed: Vec<(usize, Bytes)>,
    /// The size of the last batch so far.
    open_bytes: usize,
    /// Where each full batch ends, as bytes of `body` and messages.
    batch_ends: Vec<(usize, u32)>,
}

impl StagedStreams {
    /// Starts a partition's slot at the sequence `first`, and returns its number.
    pub fn open(&mut self, stream: StreamId, first: u64) -> u32 {
        let body = self.pool.pop().unwrap_or_default();
        self.slots.push(StagedStream { stream, first, body, ..StagedStream::default() });
        self.slots.len() as u32 - 1
    }

    /// `owner` holds the content, if there is one.
    #[inline(always)]
    pub fn push(&mut self, number: u32, origin: Origin, content: &[u8], owner: Option<&Bytes>) {
        let slot = &mut self.slots[number as usize];
        if slot.open_bytes > 0 && slot.open_bytes + content.len() > BATCH_BYTES {
            slot.batch_ends.push((slot.body.len(), slot.count));
            (slot.previous, slot.open_bytes) = (Origin::default(), 0);
        }
        let before = slot.body.len();
        origin.encode(std::mem::replace(&mut slot.previous, origin), &mut slot.body);
        let bytes = slot.body.len() - before + content.len();
        match owner.filter(|_| content.len() >= BORROWED_BYTES) {
            Some(owner) => slot.borrowed.push((slot.body.len(), owner.slice_ref(content))),
            None => slot.body.extend_from_slice(content),
        }
        (slot.count, slot.open_bytes) = (slot.count + 1, slot.open_bytes + bytes);
        self.bytes += bytes;
    }

    /// Adds the body of a batch that stays as it is.
    pub fn push_whole(&mut self, number: u32, count: u32, body: Bytes) {
        let slot = &mut self.slots[number as usize];
        if slot.count > 0 {
            slot.batch_ends.push((slot.body.len(), slot.count));
        }
        // One byte is in `body`, so that what is borrowed lies after the previous batch's end and
        // not at it.
        slot.body.push(body[0]);
        slot.borrowed.push((slot.body.len(), body.slice(1..)));
        (slot.count, slot.open_bytes) = (slot.count + count, BATCH_BYTES);
        self.bytes += body.len();
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn streams(&self) -> impl ExactSizeIterator<Item = StreamId> {
        self.slots.iter().map(|slot| slot.stream)
    }

    /// Writes the messages out as batches, and starts afresh.
    pub fn seal(&mut self, appended_us: u64, payload: &mut PayloadWriter) {
        let batches = self.slots.iter().map(|slot| slot.batch_ends.len() + 1).sum::<usize>();
        payload.reserve(self.bytes + 28 * batches + self.bytes / 64);
        let mut pooled: usize = self.pool.iter().map(Vec::capacity).sum();
        for mut slot in self.slots.drain(..).rev() {
            let (stream, mut from) = (slot.stream, (0, 0));
            let mut borrowed = slot.borrowed.iter().peekable();
            for to in slot.batch_ends.iter().copied().chain([(slot.body.len(), slot.count)]) {
                let (first, count) = (slot.first + u64::from(from.1), to.1 - from.1);
                let header = BatchHeader { stream, first, count, appended_us };
                payload.batch(header, |out| {
                    while let Some((at, content)) = borrowed.next_if(|(at, _)| *at <= to.0) {
                        out.extend_from_slice(&slot.body[std::mem::replace(&mut from.0, *at)..*at]);
                        out.extend_from_slice(content);
                    }
                    out.extend_from_slice(&slot.body[from.0..to.0]);
                });
                from = to;
            }
            if pooled + slot.body.capacity() <= POOL_BYTES {
                pooled += slot.body.capacity();
                slot.body.clear();
                self.pool.push(slot.body);
            }
        }
        self.bytes = 0;
    }
}
