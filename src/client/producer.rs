//! Publishing, as the application sees it.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::error::Error;
use super::topic::Topic;
use crate::protocol::{
    ANY_PARTITION, DEDUP_SPAN, ErrorCode, Headers, Publish, PublishOptions, route,
};

/// The most unanswered bytes of one producer, unless one message alone is larger.
const WINDOW_BYTES: usize = 16 << 20;
/// Messages are written, answered and retried in chunks of about this size.
const CHUNK_BYTES: usize = 128 << 10;

/// A message to publish. It borrows its parts, which sending copies once.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Message<'a> {
    value: &'a [u8],
    key: &'a [u8],
    options: PublishOptions<'a>,
    partition: u16,
}

impl<'a> Message<'a> {
    /// A message with this value.
    pub fn new(value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            value: value.as_ref(),
            key: &[],
            options: PublishOptions::NONE,
            partition: ANY_PARTITION,
        }
    }

    /// Messages with the same key go to the same partition, and so stay in order.
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: key.as_ref(), ..self }
    }

    /// Adds headers, from a [`HeadersBuf`](crate::protocol::HeadersBuf).
    pub fn headers(self, headers: Headers<'a>) -> Self {
        Self { options: self.options.headers(headers), ..self }
    }

    /// Schedules it: it joins its partition only after this long, which is at most 400 days.
    pub fn delay(self, delay: Duration) -> Self {
        let delay_ms = delay.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        Self { options: self.options.delay_ms(delay_ms), ..self }
    }

    /// Stores it only if no message with this id has come within the topic's dedup window, from any
    /// producer. Without a key, the id also chooses the partition.
    pub fn dedup_id(self, id: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { options: self.options.dedup_id(id.as_ref()), ..self }
    }

    /// Chooses the partition, whatever the key.
    pub fn partition(self, partition: u16) -> Self {
        Self { partition, ..self }
    }
}

/// Proof that a message is on stable storage on a majority of the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The partition that holds it.
    pub partition: u16,
    /// Its position there, or 0 if it is scheduled.
    pub sequence: u64,
    /// An earlier try had stored it already.
    pub deduplicated: bool,
    /// Some follower is away or behind.
    pub follower_lag: bool,
    /// It joins the partition when it is due.
    pub scheduled: bool,
}

/// The results of a chunk's messages, which become known all at once.
#[derive(Debug, Default)]
pub(super) struct ChunkResults {
    results: OnceLock<Vec<SendResult>>,
    wakers: Mutex<Vec<Waker>>,
}

/// A receipt on its way. The message is sent whether or not this is awaited.
#[derive(Debug)]
pub struct PendingReceipt {
    chunk: Arc<ChunkResults>,
    at: usize,
}

impl Future for PendingReceipt {
    type Output = Result<Receipt, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.chunk.results.get().is_none() {
            let mut wakers = self.chunk.wakers.lock();
            if !wakers.last().is_some_and(|waker| waker.will_wake(context.waker())) {
                wakers.push(context.waker().clone());
            }
        }
        match self.chunk.results.get() {
            Some(results) => Poll::Ready(results[self.at].clone().map_err(|error| *error)),
            None => Poll::Pending,
        }
    }
}

/// Consecutive messages, encoded.
#[derive(Debug, Default)]
pub(super) struct Chunk {
    pub frames: Vec<u8>,
    /// Each message's partition, if the topic has the default key hash.
    pub partitions: Vec<u16>,
    /// Where each message's frame ends.
    pub ends: Vec<usize>,
    /// Whether the topic's key hash decides the partition of any of them.
    pub has_keys: bool,
    pub results: Arc<ChunkResults>,
}

#[derive(Debug, Default)]
pub(super) struct SendQueue {
    /// Not yet taken by the sender.
    pub chunks: VecDeque<Chunk>,
    last_seq: u64,
    /// The last seq that has its result, and the size of the messages after it.
    finished_seq: u64,
    unfinished_bytes: usize,
    /// The first failure of the last chunk that had any, with that chunk's last seq.
    failure: Option<(u64, Error)>,
    pub handles: usize,
    pub ended: bool,
}

#[derive(Debug, Default)]
pub(super) struct ProducerShared {
    pub queue: Mutex<SendQueue>,
    /// Wakes the sender.
    pub queued: Notify,
    finished: Notify,
}

/// What became of one message.
pub(super) type SendResult = Result<Receipt, Box<Error>>;

impl ChunkResults {
    pub fn resolve(&self, results: Vec<SendResult>) {
        _ = self.results.set(results);
        std::mem::take(&mut *self.wakers.lock()).into_iter().for_each(Waker::wake);
    }
}

impl ProducerShared {
    /// Makes room for more, once the oldest chunk is resolved.
    pub fn finish(&self, chunk: &ChunkResults, bytes: usize) {
        let results = chunk.results.get().map_or(&[][..], Vec::as_slice);
        {
            let mut queue = self.queue.lock();
            queue.finished_seq += results.len() as u64;
            queue.unfinished_bytes -= bytes;
            if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
                queue.failure = Some((queue.finished_seq, (**error).clone()));
            }
        }
        self.finished.notify_waiters();
    }
}

/// Publishes to one topic, in order, each message exactly once. Clones share the connection.
///
/// Messages that are queued when the last clone is dropped are still sent, as long as the runtime
/// runs. Call [`Producer::flush`] before the program ends.
#[derive(Debug)]
pub struct Producer {
    pub(super) shared: Arc<ProducerShared>,
    id: u64,
    topic: Topic,
    /// This handle has been told of the failures up to this seq.
    told_seq: AtomicU64,
}

impl Producer {
    pub(super) fn new(topic: Topic) -> Result<Self, Error> {
        let id = getrandom::u64()
            .map_err(|error| Error::Protocol(format!("no random producer id: {error}")))?;
        let queue = Mutex::new(SendQueue { handles: 1, ..SendQueue::default() });
        let shared = Arc::new(ProducerShared { queue, ..ProducerShared::default() });
        Ok(Self { shared, id: id.max(1), topic, told_seq: AtomicU64::new(0) })
    }

    /// Queues a message, waiting only while too many are unanswered. Send many before awaiting
    /// their receipts, and they share writes and syncs.
    pub async fn send(&self, message: Message<'_>) -> Result<PendingReceipt, Error> {
        loop {
            if let Some(pending) = self.try_send(message)? {
                return Ok(pending);
            }
            let finished = self.shared.finished.notified();
            if let Some(pending) = self.try_send(message)? {
                return Ok(pending);
            }
            finished.await;
        }
    }

    fn try_send(&self, message: Message<'_>) -> Result<Option<PendingReceipt>, Error> {
        let Message { value, key, options, partition } = message;
        let mut publish = Publish {
            topic_id: self.topic.id,
            partition,
            producer_id: self.id,
            producer_seq: 0,
            key,
            value,
            options,
        };
        publish
            .check_caps()
            .map_err(|message| Error::refused(ErrorCode::MALFORMED_PAYLOAD, message))?;

        let queue = &mut *self.shared.queue.lock();
        if queue.ended {
            return Err(Error::runtime_gone());
        } else if queue.last_seq - queue.finished_seq >= DEDUP_SPAN
            || queue.unfinished_bytes >= WINDOW_BYTES
        {
            return Ok(None);
        }
        queue.last_seq += 1;
        queue.unfinished_bytes += publish.wire_bytes();
        publish.producer_seq = queue.last_seq;
        if queue.chunks.back().is_none_or(|chunk| chunk.frames.len() >= CHUNK_BYTES) {
            // A second chunk in the queue means that the application is sending at full speed.
            let capacity =
                if queue.chunks.is_empty() { 0 } else { CHUNK_BYTES + publish.wire_bytes() };
            let frames = Vec::with_capacity(capacity);
            queue.chunks.push_back(Chunk { frames, ..Chunk::default() });
            self.shared.queued.notify_one();
        }
        let chunk = queue.chunks.back_mut().expect("one was just added");
        publish.encode(&mut chunk.frames);
        chunk.ends.push(chunk.frames.len());
        let (seq, partitions) = (publish.producer_seq, self.topic.partitions);
        let routed = || route(publish.routing_key(), self.id, seq, partitions).unwrap_or(0);
        chunk.has_keys |= partition == ANY_PARTITION && !key.is_empty();
        chunk.partitions.push(if partition == ANY_PARTITION { routed() } else { partition });
        Ok(Some(PendingReceipt { chunk: chunk.results.clone(), at: chunk.partitions.len() - 1 }))
    }

    /// Sends a message and waits for its receipt.
    pub async fn publish(&self, message: Message<'_>) -> Result<Receipt, Error> {
        self.send(message).await?.await
    }

    /// Waits for every message sent so far. It fails if any message has failed since this handle's
    /// last flush, whichever clone sent it.
    pub async fn flush(&self) -> Result<(), Error> {
        let last_seq = self.shared.queue.lock().last_seq;
        loop {
            let finished = self.shared.finished.notified();
            if let queue = self.shared.queue.lock()
                && queue.finished_seq >= last_seq
            {
                let told_seq = self.told_seq.swap(queue.finished_seq, Relaxed);
                let news = queue.failure.as_ref().filter(|(seq, _)| *seq > told_seq);
                return news.map_or(Ok(()), |(_, error)| Err(error.clone()));
            }
            finished.await;
        }
    }
}

impl Clone for Producer {
    fn clone(&self) -> Self {
        let mut queue = self.shared.queue.lock();
        queue.handles += 1;
        Self { shared: self.shared.clone(), told_seq: queue.finished_seq.into(), ..*self }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.shared.queue.lock().handles -= 1;
        self.shared.queued.notify_one();
    }
}
