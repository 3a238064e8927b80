//! One pass over a partition: it learns the keys of what is new, and then copies all that is to
//! stay.
//!
//! After a pass no key is in the layer twice. So a tombstone that a later pass meets there has no
//! earlier message left, and can go once it is old enough.

use bytes::Bytes;
use futures_lite::future::yield_now;
use mortarmq_storage::record::Batch;
use mortarmq_storage::{Error, Log, Range, Result};

use super::keys::KeyIndex;
use super::layers::{Layer, Step};
use crate::catalog::settings::TopicLimits;
use crate::content::kafka::{as_native, key_and_value, record_batch};
use crate::content::message::{Message, Messages};
use crate::content::sparse::{Sparse, SparseWriter, Survivor};
use crate::model::{Now, PartitionId};
use crate::partition::pieces::Pieces;
use crate::shard::ShardState;

/// A step ends once it has half a read to write, or has read this much.
const STEP_READ_BYTES: usize = 16 << 20;
/// Or once it has so many ranges of removed messages to name.
const STEP_RANGES: usize = 4096;

pub struct Pass {
    /// The step that is being built.
    pub step: Step,
    keys: KeyIndex,
    /// The next message to learn the key of, and the next to copy or leave out.
    learning: u64,
    copying: u64,
    /// A pass that an earlier leader began has to reach the same end, whatever that takes.
    is_resumed: bool,
    writer: Option<SparseWriter>,
    read_bytes: usize,
    /// What the last read asked for, and what it got.
    read_max_bytes: usize,
    pub last_read_bytes: usize,
}

/// What the state says of the messages of one read.
struct ReadStretch {
    /// The sequences to look at. None of them was given up as damaged.
    range: Range,
    /// The redriven copies, which supersede nothing and do not stay.
    copies: Vec<u64>,
    ack_floor: u64,
    limits: TopicLimits,
    share_bytes: Option<u64>,
    now_ms: u64,
}

impl Pass {
    /// Goes on with the partition's pass if it has one, and otherwise begins one up to `end`.
    pub fn new(partition: PartitionId, end: u64, state: &ShardState, budget_bytes: u64) -> Self {
        let (stack, trimmed) = (state.layers.of(partition), state.partitions[&partition].trimmed);
        let learning = stack.last().max(trimmed) + 1;
        let blank = Layer { id: state.layers.next_id(state.leader_epoch), ..Layer::default() };
        let (layer, end) =
            stack.new.unwrap_or((blank, end.clamp(stack.last(), learning + u64::from(u32::MAX))));
        Self {
            step: Step { partition, layer, end, removed: Vec::new() },
            keys: KeyIndex::new(learning, end, budget_bytes),
            learning,
            copying: layer.last.max(trimmed) + 1,
            is_resumed: stack.new.is_some(),
            writer: None,
            read_bytes: 0,
            read_max_bytes: 0,
            last_read_bytes: 0,
        }
    }

    pub fn key_bytes(&self) -> u64 {
        self.keys.bytes()
    }

    /// The step and its batches, if it is complete.
    pub fn take_step(&mut self) -> Option<(Step, Bytes)> {
        let is_large =
            self.writer.as_ref().is_some_and(|writer| writer.bytes() >= self.read_max_bytes / 2)
                || self.read_bytes >= STEP_READ_BYTES
                || self.step.removed.len() >= STEP_RANGES;
        if !is_large && self.copying <= self.step.end {
            return None;
        }
        (self.step.layer.last, self.read_bytes) = (self.step.end.min(self.copying - 1), 0);
        let batches = self.writer.take().map(|writer| writer.finish(self.step.layer.last));
        let removed = std::mem::take(&mut self.step.removed);
        Some((Step { removed, ..self.step }, batches.unwrap_or_default()))
    }

    /// The work of one more read. Nothing is decided about messages that cannot be read.
    pub fn advance(
        mut self: Box<Self>,
        state: &ShardState,
        log: &Log,
        max_bytes: usize,
        now: Now,
    ) -> impl Future<Output = Result<Box<Self>>> + use<> {
        self.read_max_bytes = max_bytes.max(2);
        let (id, end) = (self.step.partition, self.step.end);
        let (partition, is_learning) = (&state.partitions[&id], self.learning <= end);
        let from =
            (if is_learning { self.learning } else { self.copying }).max(partition.trimmed + 1);
        let (first, last) = partition.abandoned.gaps(from, end).next().unwrap_or((end + 1, end));
        let stream = Pieces::of(id, state, log).stream_at(first);
        let mut stretch = ReadStretch {
            range: Range { stream, first, last },
            copies: partition.copies(first, last),
            ack_floor: partition.ack_floor,
            limits: state.topics[&id.topic()].limits.effective(),
            share_bytes: state.topics[&id.topic()].share_bytes(),
            now_ms: now.unix_ms(),
        };
        let (read, log) =
            ((first <= last).then(|| log.read(stream, first, self.read_max_bytes)), log.clone());
        async move {
            let mut batches = Vec::new();
            if let Some(read) = read {
                batches = read.await?;
                let reached = batches.last().filter(|_| batches[0].header.first <= first);
                let reached = reached.ok_or_else(|| Error::Corrupt(log.gap(stretch.range)))?;
                stretch.range.last = last.min(reached.header.last());
            }
            self.last_read_bytes = batches.iter().map(|batch| batch.record().len()).sum();
            match is_learning {
                true => self.learn(batches, &stretch).await,
                false => self.copy(batches, &stretch).await,
            }
            Ok(self)
        }
    }

    async fn learn(&mut self, batches: Vec<Batch>, stretch: &ReadStretch) {
        self.learning = stretch.range.last + 1;
        let learn = |Survivor { message, .. }: Survivor<'_>, _| {
            if self.keys.is_full() && !self.is_resumed {
                self.step.end = self.step.end.min(message.sequence - 1);
            } else if let (Some(key), _) = key_and_value(&message.content)
                && !stretch.is_copy(message.sequence)
            {
                self.keys.insert(key, message.sequence);
            }
        };
        stretch.each(batches, learn).await;
    }

    async fn copy(&mut self, batches: Vec<Batch>, stretch: &ReadStretch) {
        let Self { step, keys, writer, .. } = self;
        let writer =
            writer.get_or_insert_with(|| SparseWriter::new(step.layer.id.stream(), self.copying));
        writer.spread_us =
            stretch.limits.max_age_ms.map_or(u64::MAX, |ms| ms.saturating_mul(1000) / 8);
        writer.batch_bytes = stretch.share_bytes.map_or(usize::MAX, |bytes| bytes as usize / 32);
        batches.iter().for_each(|batch| writer.pass(batch.header.appended_us));
        self.read_bytes += self.last_read_bytes;
        self.copying = stretch.range.last + 1;
        let tombstone_ms = stretch.limits.lags.tombstone_ms();
        let copy = |mut survivor: Survivor<'_>, is_packed: bool| {
            let Survivor { message: Message { sequence, content, .. }, kept_ms, .. } = survivor;
            let (key, value) = key_and_value(&content);
            let is_spent = kept_ms > 0 && stretch.now_ms >= kept_ms.saturating_add(tombstone_ms);
            let is_superseded = || key.is_some_and(|key| keys.supersedes(key, sequence));
            if is_spent || stretch.is_copy(sequence) || is_superseded() {
                return match step.removed.last_mut() {
                    Some((first, more)) if *first + *more + 1 == sequence => *more += 1,
                    _ if sequence > stretch.ack_floor => step.removed.push((sequence, 0)),
                    _ => {}
                };
            }
            if key.is_some() && value.is_none() {
                survivor.kept_ms = if kept_ms > 0 { kept_ms } else { stretch.now_ms };
                let oldest_ms = step.layer.tombstone_ms.unwrap_or(u64::MAX);
                step.layer.tombstone_ms = Some(oldest_ms.min(survivor.kept_ms));
            }
            writer.packs |= is_packed;
            writer.keep(&survivor);
        };
        stretch.each(batches, copy).await;
    }
}

impl ReadStretch {
    fn is_copy(&self, sequence: u64) -> bool {
        self.copies.binary_search(&sequence).is_ok()
    }

    /// Shows `visit` each message, and whether it was stored compressed.
    async fn each(&self, batches: Vec<Batch>, mut visit: impl FnMut(Survivor<'_>, bool)) {
        let counts = |survivor: &Survivor<'_>| {
            (self.range.first..=self.range.last).contains(&survivor.message.sequence)
        };
        for batch in batches.into_iter().take_while(|batch| batch.header.first <= self.range.last) {
            if let Some(sparse) = Sparse::of(&batch) {
                for survivor in sparse.survivors().filter(counts) {
                    visit(survivor, sparse.is_packed());
                }
                yield_now().await;
                continue;
            }
            let appended_us = batch.header.appended_us;
            let is_packed = record_batch(&batch).is_some_and(|records| records.plain().is_none());
            for piece in as_native(vec![batch], self.range.first, usize::MAX).await {
                let survivor = |message| Survivor { message, appended_us, kept_ms: 0 };
                let all = Messages::of(&piece).map(survivor);
                for (survivor, number) in all.filter(counts).zip(1u32..) {
                    visit(survivor, is_packed);
                    if number.is_multiple_of(256) {
                        yield_now().await;
                    }
                }
            }
        }
    }
}
