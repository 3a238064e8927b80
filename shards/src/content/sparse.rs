//! The batches of a compacted layer. Each covers a range of sequences, and holds some of them or
//! none.
//!
//! ```text
//! body      0x81 0x00 zstd:u8 survivor...
//! survivor  skipped:var later_us:zigzag kept_ms:var message
//! ```
//!
//! `skipped` counts the sequences left out before it. `later_us` is how much later it was appended
//! than the one before, or for the first than the batch says, which is the time of its last.
//! `kept_ms` is when a tombstone was first kept, and otherwise 0. One of Kafka's records is a
//! message with an extension.

use std::borrow::Cow;

use mortarmq_storage::record::{
    Batch, BatchHeader, PayloadWriter, StreamId, put_varint, take_varint,
};

use super::kafka::{put_signed, take_signed};
use super::message::{Content, Message};
use crate::model::Origin;

const MARKER: [u8; 2] = [0x81, 0];
/// A batch takes no more messages once it is this large.
const BATCH_BYTES: usize = 64 << 10;
const SEQUENCES_MAX: u64 = 1 << 30;

/// A message that compaction has kept, with its times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Survivor<'a> {
    pub message: Message<'a>,
    pub appended_us: u64,
    /// If it is a tombstone that a pass has kept, when that was, and otherwise 0.
    pub kept_ms: u64,
}

pub struct Sparse<'a> {
    header: BatchHeader,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Sparse<'a> {
    /// `None` for a batch of another kind.
    pub fn of(batch: &'a Batch) -> Option<Self> {
        let bytes = match batch.body().strip_prefix(&MARKER)?.split_first()? {
            (0, plain) => plain.into(),
            (_, packed) => zstd::decode_all(packed).ok()?.into(),
        };
        Some(Self { header: batch.header, bytes })
    }

    /// Whether it is stored compressed.
    pub fn is_packed(&self) -> bool {
        matches!(self.bytes, Cow::Owned(_))
    }

    pub fn survivors(&self) -> impl Iterator<Item = Survivor<'_>> {
        let (mut rest, mut origin) = (&self.bytes[..], Origin::default());
        let (mut sequence, mut appended_us) = (self.header.first - 1, self.header.appended_us);
        std::iter::from_fn(move || {
            let skipped = take_varint(&mut rest)
                .filter(|skipped| *skipped < self.header.last() - sequence)?;
            sequence += skipped + 1;
            appended_us = appended_us.wrapping_add_signed(take_signed(&mut rest)?);
            let kept_ms = take_varint(&mut rest)?;
            origin = Origin::take(origin, &mut rest)?;
            let message = Message { sequence, origin, content: Content::take(&mut rest)? };
            Some(Survivor { message, appended_us, kept_ms })
        })
    }
}

/// Makes consecutive batches of a layer.
#[derive(Default)]
pub(crate) struct SparseWriter {
    /// Whether to compress, because what is being copied was compressed.
    pub packs: bool,
    /// The messages of one batch are at most this far apart in time, so that they can expire
    /// together.
    pub spread_us: u64,
    /// A batch takes no more messages once it is this large, since a limit on size drops whole
    /// ones.
    pub batch_bytes: usize,
    stream: StreamId,
    payload: PayloadWriter,
    /// The first sequence of the open batch, and that after its last message.
    first: u64,
    next: u64,
    /// How many sequences are left out before its first message, and that one's time.
    head: Option<(u64, u64)>,
    body: Vec<u8>,
    previous: (Origin, u64),
    newest_us: u64,
}

impl SparseWriter {
    pub fn new(stream: StreamId, first: u64) -> Self {
        let (spread_us, batch_bytes) = (u64::MAX, usize::MAX);
        Self { spread_us, batch_bytes, stream, first, next: first, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        self.payload.len() + self.body.len()
    }

    pub fn keep(&mut self, &Survivor { message, appended_us, kept_ms }: &Survivor<'_>) {
        let is_apart =
            self.head.is_some_and(|(_, first_us)| first_us.abs_diff(appended_us) > self.spread_us);
        if self.body.len() >= self.batch_bytes.clamp(1, BATCH_BYTES) || is_apart {
            self.seal(self.next - 1);
        }
        self.pass(appended_us);
        if message.sequence - self.first >= SEQUENCES_MAX {
            self.cover(message.sequence - 1);
        }
        let skipped = message.sequence - std::mem::replace(&mut self.next, message.sequence + 1);
        let (origin, previous_us) =
            std::mem::replace(&mut self.previous, (message.origin, appended_us));
        if self.head.is_some() {
            put_varint(&mut self.body, skipped);
            put_signed(&mut self.body, appended_us.wrapping_sub(previous_us) as i64);
        }
        self.head.get_or_insert((skipped, appended_us));
        put_varint(&mut self.body, kept_ms);
        message.origin.encode(origin, &mut self.body);
        message.content.encode(&mut self.body);
    }

    /// Records the append time of a message that the batch covers, whether it is kept or not.
    pub fn pass(&mut self, appended_us: u64) {
        self.newest_us = self.newest_us.max(appended_us);
    }

    /// The batches, which reach up to `last`.
    pub fn finish(mut self, last: u64) -> bytes::Bytes {
        self.cover(last);
        self.payload.finish()
    }

    fn cover(&mut self, last: u64) {
        while self.first <= last {
            self.seal(last.min(self.first + SEQUENCES_MAX - 1));
        }
    }

    fn seal(&mut self, last: u64) {
        let (count, mut plain) = ((last + 1 - self.first) as u32, Vec::new());
        // With no message, it expires when what it covers would have.
        let appended_us = if self.head.is_some() { self.previous.1 } else { self.newest_us };
        if let Some((skipped, first_us)) = self.head.take() {
            put_varint(&mut plain, skipped);
            put_signed(&mut plain, first_us.wrapping_sub(appended_us) as i64);
        }
        plain.append(&mut self.body);
        let packed =
            self.packs.then(|| zstd::bulk::compress(&plain, 1).expect("memory takes any bytes"));
        let header = BatchHeader { stream: self.stream, first: self.first, count, appended_us };
        self.payload.batch(header, |out| {
            out.extend(MARKER.into_iter().chain([self.packs.into()]));
            out.extend_from_slice(packed.as_ref().unwrap_or(&plain));
        });
        (self.first, self.next, self.previous) = (last + 1, last + 1, Default::default());
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use mortarmq_storage::record::batches;

    use super::*;
    use crate::content::kafka::as_native;
    use crate::content::message::Messages;

    #[test]
    fn survivors_keep_their_sequences_and_times_and_every_sequence_is_covered() {
        let (rng, value) = (&mut fastrand::Rng::with_seed(1), [7; 9000]);
        for packs in [false, true] {
            let (mut sequence, mut appended_us) = (4, 0);
            let survivor = |number| {
                sequence += [1, 1, 2, 70_000, 5 << 30][rng.usize(..5)];
                appended_us += [0, 0, 900][rng.usize(..3)];
                let (origin, content) = (
                    Origin { producer: rng.u64(..2), seq: number },
                    Content::new(b"k", &[], &value[..rng.usize(..9000)]),
                );
                Survivor {
                    message: Message { sequence, origin, content },
                    appended_us,
                    kept_ms: number % 3,
                }
            };
            let all: Vec<_> = (0..200).map(survivor).collect();
            let mut writer =
                SparseWriter { packs, spread_us: 1000, ..SparseWriter::new(StreamId(1), 5) };
            all.iter().for_each(|survivor| writer.keep(survivor));
            let stored: Vec<_> =
                batches(&writer.finish(sequence + 9)).map(|(_, batch)| batch).collect();
            let opened: Vec<_> = stored.iter().map(|batch| Sparse::of(batch).unwrap()).collect();
            assert!(opened.iter().flat_map(Sparse::survivors).eq(all.iter().copied()));

            let native = block_on(as_native(stored.clone(), 5, usize::MAX));
            let timed = native.iter().flat_map(|batch| {
                Messages::of(batch).map(|message| (message, batch.header.appended_us))
            });
            assert!(timed.eq(all.iter().map(|kept| (kept.message, kept.appended_us))));
            for each in [&stored, &native] {
                let end = each.iter().try_fold(4, |last, batch| {
                    (batch.header.first == last + 1).then(|| batch.header.last())
                });
                assert_eq!(end, Some(sequence + 9));
            }
        }
    }
}
